// Matrix products, with their bias, adapters and gate.
#pragma once

#include "tile.h"

namespace wt::WT_ISA {

// How far ahead of a product that reads its weights only once to fetch them.
constexpr int kStreamAhead = 4096;

// Activations that stay in the second-level cache while the weights pass by.
constexpr int kRowBlockBytes = 384 * 1024;

// Calls f(first, count, slot) for each run of a tile's rows that one adapter changes.
template <class F>
WT_INLINE void for_adapted_rows(const Step& step, const LoraSlot* slots, int first_row, int rows,
                                F f) {
  for (int first = 0, end; first < rows; first = end) {
    const int adapter = step.span(first_row + first).adapter;
    for (end = first + 1; end < rows && step.span(first_row + end).adapter == adapter;) ++end;
    if (adapter >= 0 && slots[adapter].chunks) f(first, end - first, slots[adapter]);
  }
}

// The rows of x from `first_row` on, times one panel of an adapter's f32 matrix.
WT_INLINE void multiply_adapter(const Packed& x, int first_row, int rows, const char* matrix,
                                int chunks, int panel, Strip* out, bool accumulate) {
  const char* weights = matrix + ptrdiff_t(panel) * chunks * chunk_bytes(Format::f32);
  Prefetch prefetch = spread_prefetch(weights + kStreamAhead, Format::f32, rows);
  multiply_tile<Format::f32>(
      {cell_at(x, first_row, 0), weights, chunks, out, &prefetch, accumulate}, rows);
}

inline int count_items(const LoraDown& op, const Step& step) {
  return step.adapted ? ceil_div(step.rows, kTile) * op.out.chunks : 0;
}

inline void run(const LoraDown& op, const Step& step, Item item) {
  const int first_row = item.index / op.out.chunks * kTile, panel = item.index % op.out.chunks;
  const int rows = least(kTile, step.rows - first_row);
  for_adapted_rows(
      step, op.slots, first_row, rows, [&](int first, int count, const LoraSlot& slot) {
        if (panel >= slot.chunks) return;
        Strip* out = reinterpret_cast<Strip*>(cell_at(op.out, first_row + first, panel));
        multiply_adapter(op.x, first_row + first, count, slot.down, op.x.chunks, panel, out, false);
      });
}

// An item is one strip of outputs for one block of rows.
WT_INLINE int panels_per_strip(const Linear& op) { return op.gate == Activation::none ? 1 : 2; }

WT_INLINE int block_rows(const Linear& op, int rows) {
  if (rows <= 4 * kTile) return rows;
  const int fitting = most(4, kRowBlockBytes / (op.x.chunks * kTile * cell_bytes(op.x.format)));
  const int tiles = ceil_div(rows, kTile);
  return ceil_div(tiles, ceil_div(tiles, fitting)) * kTile;
}

inline int count_items(const Linear& op, const Step& step) {
  if (step.rows == 0) return 0;
  return ceil_div(step.rows, block_rows(op, step.rows)) *
         (op.weights.panels / panels_per_strip(op));
}

inline void finish_tile(const Linear& op, const Step& step, int strip, int first_row, int rows,
                        Strip (&sums)[2][kTile]) {
  const int sides = panels_per_strip(op);
  for (int side = 0; side < sides; ++side) {
    const int panel = strip * sides + side;
    for (int r = 0; op.bias && r < rows; ++r) {
      for (int v = 0; v < kPanelVectors; ++v)
        sums[side][r].v[v] += load(op.bias + panel * kPanel + v * kLanes);
    }
    if (!step.adapted || !op.slots) continue;
    for_adapted_rows(step, op.slots, first_row, rows,
                     [&](int first, int count, const LoraSlot& slot) {
                       multiply_adapter(op.lora, first_row + first, count, slot.up, slot.chunks,
                                        panel, sums[side] + first, true);
                     });
  }
  // Separate loops, so that the long chains of neighbouring rows overlap.
  for (int r = 0; sides == 2 && r < rows; ++r) {
    for (int v = 0; v < kPanelVectors; ++v) {
      const Floats gate = sums[0][r].v[v], up = sums[1][r].v[v];
      sums[0][r].v[v] = op.limit != 0 ? clamped_swiglu(gate, up, op.alpha, op.limit)
                                      : activate(gate, op.gate) * up;
    }
  }
  for (int r = 0; op.out.data && r < rows; ++r) {
    store_strip(op.out.row(first_row + r) + strip * kPanel, sums[0][r],
                op.out.width - strip * kPanel);
  }
  const auto pack = [&](const Packed& to, bool adapted_only) {
    char* cell = cell_at(to, first_row, strip);
    for (int r = 0; r < rows; ++r, cell += cell_bytes(to.format)) {
      if (!adapted_only || step.span(first_row + r).adapter >= 0)
        write_cell(cell, to.format, sums[0][r]);
    }
  };
  if (op.packed.data) pack(op.packed, false);
  if (op.packed_if_adapted.data && step.adapted) pack(op.packed_if_adapted, true);
}

// One strip of outputs, for rows that begin a tile.
template <Format F>
void multiply_strip(const Linear& op, const Step& step, int strip, int begin, int end,
                    char* scratch) {
  constexpr bool kNarrow = bits_of(F) < 8;
  const Matrix& matrix = op.weights;
  const int sides = panels_per_strip(op), chunks = matrix.chunks(), rows = end - begin;
  const char* panels = matrix.panel(strip * sides);
  const ptrdiff_t panel_bytes = matrix.panel_bytes();
  const ptrdiff_t wide_bytes = ptrdiff_t(chunks) * (8 * kLine + scale_bytes(F));

  const bool read_once = rows <= rows_at_once(F), widened = kNarrow && rows >= 2 * kTile;
  Prefetch prefetch =
      spread_prefetch(panels + (read_once ? kStreamAhead : sides * panel_bytes), F, rows);
  if constexpr (kNarrow) {
    if (widened) widen_panel<F>(scratch, panels, sides * chunks, matrix.table);
  }
  for (int row = begin; row < end; row += kTile) {
    const int count = least(kTile, end - row);
    for (int r = 0; op.out.data && r < count; ++r) {
      __builtin_prefetch(op.out.row(row + r) + strip * kPanel, 1);
      __builtin_prefetch(op.out.row(row + r) + strip * kPanel + kPanel / 2, 1);
    }
    Strip sums[2][kTile];
    for (int side = 0; side < sides; ++side) {
      Product p{
          cell_at(op.x, row, 0), panels + side * panel_bytes, chunks, sums[side], &prefetch, false,
          matrix.table};
      if constexpr (kNarrow) {
        if (widened && count == kTile) {
          p.weights = scratch + side * wide_bytes;
          multiply_widened_tile<F>(p);
          continue;
        }
      }
      multiply_tile<F>(p, count);
    }
    finish_tile(op, step, strip, row, count, sums);
  }
}

inline void run(const Linear& op, const Step& step, Item item) {
  const int strips = op.weights.panels / panels_per_strip(op), rows = block_rows(op, step.rows);
  const int begin = item.index / strips * rows, end = least(step.rows, begin + rows);
  with_format(op.weights.format, [&](auto format) {
    multiply_strip<decltype(format)::value>(op, step, item.index % strips, begin, end,
                                            item.scratch);
  });
}

}  // namespace wt::WT_ISA
