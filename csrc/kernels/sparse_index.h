// Choosing the groups of positions that a query attends to.
//
// A block holds its tokens' keys as [token][dimension], then its groups' pooled keys as
// [dimension, or pair of them in bf16][group], so that one lane owns one group's score.
#pragma once

#include "choose.h"
#include "rows.h"

namespace wt::WT_ISA {

// How many groups are scored before all but the best are dropped, which bounds the memory.
constexpr int kScoresAtOnce = 4096;

WT_INLINE int value_bytes(const Index& index) { return bits_of(index.format) / 8; }
WT_INLINE int padded_dim(const Index& index) { return ceil_div(index.dim, kChunk) * kChunk; }
WT_INLINE int groups_per_block(const Index& index) { return kBlock / index.group; }
WT_INLINE int pooled_line_bytes(const Index& index) {
  return most(16, groups_per_block(index)) * 4;
}

WT_INLINE char* key_at(const Index& index, const Span& span, int position) {
  return index.state.of<char>(span, position / kBlock) +
         position % kBlock * padded_dim(index) * value_bytes(index);
}

WT_INLINE char* pooled_key_at(const Index& index, const Span& span, int group) {
  return index.state.of<char>(span, group / groups_per_block(index)) +
         kBlock * padded_dim(index) * value_bytes(index) + group % groups_per_block(index) * 4;
}

WT_INLINE int complete_groups(const Index& index, int position) {
  return (position + 1) / index.group;
}

inline void write_key(char* to, const Index& index, const float* key) {
  for (int i = 0; i < padded_dim(index); i += kLanes) {
    const Floats v = load_some(key + i, index.dim - i);
    index.format == Format::f32 ? store(to + i * 4, v)
                                : store(to + i * 2, __builtin_convertvector(bf16_bits(v), Halves));
  }
}

inline void run(const StoreIndex& op, const Step& step, Item row) {
  write_key(key_at(op.index, step.span(row.index), step.position(row.index)), op.index,
            op.keys.row(row));
}

inline int count_items(const PoolKeys&, const Step& step) { return step.rows; }

inline void run(const PoolKeys& op, const Step& step, Item row) {
  const Index& index = op.index;
  const Span& span = step.span(row.index);
  const int first = step.position(row.index) + 1 - index.group, dim = padded_dim(index);
  if (first % index.group) return;

  float* mean = reinterpret_cast<float*>(row.scratch);
  for (int i = 0; i < dim; i += kLanes) {
    Floats sum{};
    for (int position = first; position < first + index.group; ++position) {
      const char* key = key_at(index, span, position);
      sum += index.format == Format::f32
                 ? load(key + i * 4)
                 : Floats(__builtin_convertvector(load<Halves>(key + i * 2), Words) << 16);
    }
    store(mean + i, sum / float(index.group));
  }
  float *angles = mean + dim, *pooled = angles + dim;
  normalize(mean, mean, op.norm, index.dim, op.eps);
  write_angles(angles, first, op.frequencies, op.pairs, op.magnitude);
  rotate_head(pooled, mean, index.dim, angles, op.pairs);

  write_key(row.scratch, index, pooled);
  char* to = pooled_key_at(index, span, first / index.group);
  for (int line = 0; line < dim * value_bytes(index) / 4; ++line) {
    std::memcpy(to + line * pooled_line_bytes(index), row.scratch + line * 4, 4);
  }
}

// Adds what these probes make of one vector of pooled keys.
template <Format F, int Heads>
WT_INLINE Floats add_scores(Floats total, const Index& index, const float* probes, const char* keys,
                            const char* upcoming) {
  const int dim = padded_dim(index), line = pooled_line_bytes(index);
  const int step = F == Format::f32 ? 2 * line : line;
  Floats even[Heads] = {}, odd[Heads] = {};
  for (int i = 0; i < index.dim; i += 2, keys += step, upcoming += step) {
    __builtin_prefetch(upcoming, 0, 2);
    const Words words = load<Words>(keys);
    const Floats low = Floats(F == Format::f32 ? words : words << 16);
    const Floats high = F == Format::f32 ? load(keys + line) : Floats(words & 0xffff0000);
    WT_UNROLL for (int h = 0; h < Heads; ++h) {
      even[h] = fma(low, splat(probes[h * dim + i]), even[h]);
      odd[h] = fma(high, splat(probes[h * dim + i + 1]), odd[h]);
    }
  }
  WT_UNROLL for (int h = 0; h < Heads; ++h)
    total += max(even[h] + odd[h], Floats{});
  return total;
}

template <Format F>
Floats score_groups(const Index& index, const float* probes, int heads, const char* keys,
                    const char* upcoming) {
  constexpr int kHeads = 4;
  Floats total{};
  for (int first = 0; first < heads; first += kHeads) {
    with_count<kHeads>(heads - first, [&](auto count) {
      total = add_scores<F, decltype(count)::value>(
          total, index, probes + first * padded_dim(index), keys, upcoming);
    });
  }
  return total;
}

// Groups in rising order, with the ranks of their scores.
struct Candidates {
  int32_t *ranks, *groups;
  int count;

  WT_INLINE static Candidates in(void* room, int capacity, int count = 0) {
    return {static_cast<int32_t*>(room), static_cast<int32_t*>(room) + capacity, count};
  }
  WT_INLINE void append(const Candidates& more) {
    std::memcpy(ranks + count, more.ranks, more.count * sizeof(int32_t));
    std::memcpy(groups + count, more.groups, more.count * sizeof(int32_t));
    count += more.count;
  }
  WT_INLINE void keep_best(int wanted) {
    if (count <= wanted) return;
    int kept = 0;
    choose_best(ranks, count, wanted, [&](int i) {
      ranks[kept] = ranks[i];
      groups[kept++] = groups[i];
    });
    count = kept;
  }
};

// With fewer rows than threads, a row's blocks are shared out, and each part names its own best.
WT_INLINE int parts_per_row(const Step& step) { return ceil_div(step.threads, most(1, step.rows)); }

struct GroupRange {
  int begin, end;
};

WT_INLINE GroupRange groups_of_part(const Index& index, const Step& step, int row, int part) {
  const int groups = complete_groups(index, step.position(row)), each = groups_per_block(index);
  const int share = ceil_div(ceil_div(groups, each), parts_per_row(step)) * each;
  return {least(groups, part * share), least(groups, (part + 1) * share)};
}

WT_INLINE Candidates nominees_of(const ScoreGroups& op, int item, int count) {
  return Candidates::in(op.nominees + ptrdiff_t(item) * 2 * op.index.chosen, op.index.chosen,
                        count);
}

inline int count_items(const ScoreGroups&, const Step& step) {
  return step.rows * parts_per_row(step);
}

inline void run(const ScoreGroups& op, const Step& step, Item item) {
  const Index& index = op.index;
  const int row = item.index / parts_per_row(step), heads = op.probes.width / index.dim;
  if (complete_groups(index, step.position(row)) <= index.chosen) return;
  const auto [begin, end] = groups_of_part(index, step, row, item.index % parts_per_row(step));

  float* probes = reinterpret_cast<float*>(item.scratch);
  std::memset(probes, 0, heads * padded_dim(index) * sizeof(float));
  for (int head = 0; head < heads; ++head) {
    std::memcpy(probes + head * padded_dim(index), op.probes.row(row) + head * index.dim,
                index.dim * sizeof(float));
  }
  const int capacity = index.chosen + kScoresAtOnce, lanes = least(kLanes, groups_per_block(index));
  const auto score =
      index.format == Format::f32 ? score_groups<Format::f32> : score_groups<Format::bf16>;
  Candidates found = Candidates::in(probes + heads * padded_dim(index), capacity);
  for (int group = begin; group < end; group += lanes) {
    if (found.count + kLanes > capacity) found.keep_best(index.chosen);
    const int upcoming = group + lanes < end ? group + lanes : group;
    const Floats scores = score(index, probes, heads, pooled_key_at(index, step.span(row), group),
                                pooled_key_at(index, step.span(row), upcoming));
    store(found.ranks + found.count, rank_of(scores));
    store(found.groups + found.count, lane_numbers() + group);
    found.count += least(lanes, end - group);
  }
  found.keep_best(index.chosen);
  nominees_of(op, item.index, 0).append(found);
}

inline void run(const ChooseGroups& op, const Step& step, Item row) {
  const Index& index = op.scores.index;
  if (complete_groups(index, step.position(row.index)) <= index.chosen) return;
  Candidates found = Candidates::in(row.scratch, 2 * index.chosen);
  for (int part = 0; part < parts_per_row(step); ++part) {
    const auto [begin, end] = groups_of_part(index, step, row.index, part);
    found.append(nominees_of(op.scores, row.index * parts_per_row(step) + part,
                             least(index.chosen, end - begin)));
    found.keep_best(index.chosen);
  }
  std::memcpy(op.out + ptrdiff_t(row.index) * index.chosen, found.groups,
              index.chosen * sizeof(int));
}

}  // namespace wt::WT_ISA
