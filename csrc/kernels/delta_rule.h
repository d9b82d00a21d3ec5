// Gated DeltaNet, token by token, so that where a chunk ends cannot matter.
//
// The columns of a head's memory are independent. It lies as [strip of columns][key dimension],
// and an item keeps one strip in the first-level cache for all of a span's tokens.
#pragma once

#include "cells.h"

namespace wt::WT_ISA {

// max(x, 0) + log(1 + u), where u = exp(-|x|), by the series of 2 atanh(u / (2 + u)).
WT_INLINE Floats softplus(Floats x) {
  const Floats u = exp(-abs(x)), z = u / (2.0f + u);
  Floats series{};
  WT_UNROLL for (int k = 15; k > 0; k -= 2)
    series = fma(series, z * z, splat(2.0f / k));
  return fma(series, z, max(Floats{}, x));
}

inline void run(const Decay& op, const Step&, Item row) {
  const auto decay = [](Floats step, Floats bias, Floats rate) {
    return exp(rate * softplus(step + bias));
  };
  map(op.out.row(row), op.out.width, decay, op.steps.row(row), op.bias, op.rates);
}

// What the memory holds for a key.
WT_INLINE Strip recall(const Strip* memory, const float* key, int key_dim) {
  Strip sum{};
  for (int i = 0; i < key_dim; ++i) {
    prefetch_floats(reinterpret_cast<const float*>(memory + i + 32), kPanel);
    WT_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      sum.v[v] = fma(memory[i].v[v], splat(key[i]), sum.v[v]);
    }
  }
  return sum;
}

struct MemoryUpdate {
  const float *query, *key, *next_key;
  float decay;
  Strip change;
};

// One pass writes the memory, reads it with the query, and recalls the next token's key. That
// sum is the very one `recall` would make.
WT_INLINE Strip update_memory(Strip* memory, int key_dim, const MemoryUpdate& u, Strip& recalled) {
  constexpr int kVectors = 2;
  Strip out;
  WT_UNROLL for (int first = 0; first < kPanelVectors; first += kVectors) {
    Floats read[kVectors] = {}, next[kVectors] = {};
    _Pragma("GCC unroll 4") for (int i = 0; i < key_dim; ++i) {
      const Floats key = splat(u.key[i]), query = splat(u.query[i]);
      const Floats next_key = splat(u.next_key[i]);
      WT_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats cell = fma(key, u.change.v[first + v], memory[i].v[first + v] * u.decay);
        memory[i].v[first + v] = cell;
        read[v] = fma(cell, query, read[v]);
        next[v] = fma(cell, next_key, next[v]);
      }
    }
    WT_UNROLL for (int v = 0; v < kVectors; ++v) {
      out.v[first + v] = read[v];
      recalled.v[first + v] = next[v];
    }
  }
  return out;
}

WT_INLINE int strips_per_head(const DeltaRule& op) { return ceil_div(op.value_dim, kPanel); }

inline int count_items(const DeltaRule& op, const Step& step) {
  return step.num_spans * op.writes.width * strips_per_head(op);
}

inline void run(const DeltaRule& op, const Step& step, Item item) {
  const int heads = op.writes.width, strips = strips_per_head(op), key_dim = op.key_dim;
  const Span& span = step.spans[item.index / (heads * strips)];
  const int index = item.index % (heads * strips), head = index / strips;
  const int first_key = head / (heads / (op.keys.width / key_dim)) * key_dim;
  const int first = head * op.value_dim + index % strips * kPanel;
  const int count = least(kPanel, (head + 1) * op.value_dim - first);
  const int last_row = span.first_row + span.count - 1;

  Strip* memory = op.state.of<Strip>(span) + ptrdiff_t(index) * key_dim;
  if (span.start == 0) std::memset(memory, 0, key_dim * sizeof(Strip));
  Strip recalled = recall(memory, op.keys.row(span.first_row) + first_key, key_dim);
  for (int row = span.first_row; row <= last_row; ++row) {
    if (const int ahead = row + 3; ahead <= last_row) {
      prefetch_floats(op.queries.row(ahead) + first_key, key_dim);
      prefetch_floats(op.keys.row(ahead) + first_key, key_dim);
      prefetch_floats(op.values.row(ahead) + first, kPanel);
      prefetch_floats(op.out.row(ahead) + first, kPanel);
    }
    MemoryUpdate update{op.queries.row(row) + first_key, op.keys.row(row) + first_key,
                        op.keys.row(least(row + 1, last_row)) + first_key, op.decays.row(row)[head],
                        load_strip(op.values.row(row) + first, count)};
    WT_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      Floats& change = update.change.v[v];
      change = (change - recalled.v[v] * update.decay) * op.writes.row(row)[head];
    }
    store_strip(op.out.row(row) + first, update_memory(memory, key_dim, update, recalled), count);
  }
}

}  // namespace wt::WT_ISA
