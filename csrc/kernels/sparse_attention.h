// Attention over the chosen groups of positions, and those after the last complete group.
//
// Their keys and values are copied side by side, a segment at a time, and attended to as if they
// were the whole sequence. Nothing else of the cache is read.
#pragma once

#include "attention.h"
#include "sparse_index.h"

namespace wt::WT_ISA {

// Copies neighbouring tokens of one chunk, from one head's block to another's.
template <Format F, int Tokens>
WT_INLINE void copy_tokens(const Cache& cache, char* to, int to_slot, const char* from,
                           int from_slot) {
  constexpr int kSquare = chunk_bytes(F), kTokenBytes = kSquare / kChunk;
  const int chunks = cache.chunks();
  const auto key = [&](int slot) { return slot / kPanel * chunks * kSquare + slot % kPanel * 4; };
  const char* keys = from + key(from_slot);
  char* out = to + key(to_slot);
  _Pragma("GCC unroll 8") for (int at = 0; at < chunks * kSquare; at += kLine) {
    std::memcpy(out + at, keys + at, Tokens * 4);
  }
  for (int at = cache.side_bytes(); at < 2 * cache.side_bytes(); at += 2 * kSquare) {
    if constexpr (F == Format::bf16 && Tokens == 1) {  // It shares each word with its neighbour.
      for (int k = 0; k < kLine; k += 4) {
        std::memcpy(to + at + to_slot / 2 * kLine + to_slot % 2 * 2 + k,
                    from + at + from_slot / 2 * kLine + from_slot % 2 * 2 + k, 2);
      }
    } else {
      std::memcpy(to + at + to_slot * kTokenBytes, from + at + from_slot * kTokenBytes,
                  Tokens * kTokenBytes);
    }
  }
}

WT_INLINE int count_visible(const Index& index, int position) {
  return least(complete_groups(index, position), index.chosen) * index.group +
         (position + 1) % index.group;
}

// What one row sees through one KV head, as a sequence whose last token is that row.
template <Format F>
class SparseView {
 public:
  SparseView(const AttendSparse& op, const Step& step, int row, int head, char* room)
      : attend(op.attend),
        span{row, count_visible(op.index, step.position(row)) - 1, 1, -1, &table_},
        op_(op),
        real_table_(step.span(row).tables[op.attend.cache.group]),
        table_(real_table_),
        chosen_(op.chosen + ptrdiff_t(row) * op.index.chosen),
        dropped_(step.position(row) - span.start),
        head_(head) {
    Cache& cache = attend.cache;
    cache.group = 0;
    if (!dropped_) return;  // It sees everything, so the cache serves as it is.
    cache.block_bytes = 2 * cache.side_bytes();
    cache.data = room - head * cache.block_bytes;
    int* table = reinterpret_cast<int*>(room + kSegmentBlocks * cache.block_bytes);
    for (int i = 0; i <= span.start / kBlock; ++i) table[i] = i % kSegmentBlocks;
    table_ = table;
  }

  // Makes a segment ready to be attended to, in place of the one before.
  void fetch(int segment) const {
    if (!dropped_) return;
    const int end = least((segment + 1) * kSegment, span.start + 1);
    if (end % kBlock) {  // A masked value is multiplied by zero, so it must be finite.
      std::memset(attend.cache.values(table_[end / kBlock], head_), 0, attend.cache.side_bytes());
    }
    copy_positions<kChunk>(segment * kSegment, end);
  }

  Attend attend;
  Span span;

 private:
  static constexpr int kSegmentBlocks = kSegment / kBlock;

  int real_position(int position) const {
    const int group = op_.index.group, index = position / group;
    return index < op_.index.chosen ? chosen_[index] * group + position % group
                                    : position + dropped_;
  }

  template <int Tokens>
  void copy_positions(int begin, int end) const {
    if constexpr (Tokens > 1) {
      if (Tokens > op_.index.group) return copy_positions<Tokens / 2>(begin, end);
    }
    const Cache& cache = op_.attend.cache;
    for (int position = begin; position < end; position += Tokens) {
      const int real = real_position(position);
      copy_tokens<F, Tokens>(cache, attend.cache.keys(table_[position / kBlock], head_),
                             position % kBlock, cache.keys(real_table_[real / kBlock], head_),
                             real % kBlock);
    }
  }

  const AttendSparse& op_;
  const int *real_table_, *table_, *chosen_;
  int dropped_, head_;
};

WT_INLINE int tiles_per_head(const AttendSparse& op) {
  return ceil_div(heads_per_kv(op.attend), kTile);
}

WT_INLINE int rows_in_tile(const AttendSparse& op, int tile) {
  return least(kTile, heads_per_kv(op.attend) - tile * kTile);
}

// An item is one KV head of one row or, if those are too few to go round, one segment of that.
WT_INLINE int items_per_head(const AttendSparse& op, const Step& step) {
  const int segments = ceil_div((op.index.chosen + 1) * op.index.group - 1, kSegment);
  const int heads = step.rows * op.attend.cache.heads;
  const bool fits = int64_t(heads) * segments * tiles_per_head(op) <= op.attend.max_partials;
  return step.threads > 1 && heads < 4 * step.threads && fits ? segments : 1;
}

inline int count_items(const AttendSparse& op, const Step& step) {
  return step.rows * op.attend.cache.heads * items_per_head(op, step);
}

// Merges partial(segment, tile) of each segment in order, after calling prepare(segment).
template <class Prepare, class Part>
WT_INLINE void merge_segments(const AttendSparse& op, const Span& span, int head, char* room,
                              Prepare prepare, Part partial) {
  const int chunks = op.attend.cache.chunks(), tiles = tiles_per_head(op);
  const auto all = [&](int tile) { return Partial::at(room, tile, chunks); };
  for (int tile = 0; tile < tiles; ++tile) {
    begin_rows(op.attend, all(tile), head, tile * kTile, 0, rows_in_tile(op, tile));
  }
  for (int segment = 0; segment <= span.start / kSegment; ++segment) {
    prepare(segment);
    for (int tile = 0; tile < tiles; ++tile) {
      merge_rows(all(tile), partial(segment, tile), chunks, 0, rows_in_tile(op, tile));
    }
  }
  for (int tile = 0; tile < tiles; ++tile) {
    finish_rows(op.attend, span, all(tile), head, tile * kTile, 0, rows_in_tile(op, tile));
  }
}

template <Format F>
void attend_sparse_item(const AttendSparse& op, const Step& step, Item item) {
  const int parts = items_per_head(op, step), heads = op.attend.cache.heads;
  const int row = item.index / parts / heads, head = item.index / parts % heads;
  const int chunks = op.attend.cache.chunks(), tiles = tiles_per_head(op);
  char* cells = item.scratch + (tiles + 1) * Partial::bytes(chunks);
  const SparseView<F> view(op, step, row, head, cells + tiles * Partial::bytes(chunks));
  const Queries<F> queries(view.attend, view.span, head, 0, heads_per_kv(op.attend), cells);

  if (parts == 1) {
    const Partial latest = Partial::at(item.scratch, tiles, chunks);
    merge_segments(
        op, view.span, head, item.scratch, [&](int segment) { view.fetch(segment); },
        [&](int segment, int tile) {
          queries.attend(tile, segment, latest);
          return latest;
        });
  } else if (const int segment = item.index % parts; segment <= view.span.start / kSegment) {
    view.fetch(segment);
    for (int tile = 0; tile < tiles; ++tile) {
      queries.attend(tile, segment,
                     Partial::at(op.attend.partials, item.index * tiles + tile, chunks));
    }
  }
}

inline void run(const AttendSparse& op, const Step& step, Item item) {
  op.attend.cache.format == Format::f32 ? attend_sparse_item<Format::f32>(op, step, item)
                                        : attend_sparse_item<Format::bf16>(op, step, item);
}

inline void run(const MergeSparse& merge, const Step& step, Item row) {
  const AttendSparse& op = merge.attend;
  const Cache& cache = op.attend.cache;
  const int parts = items_per_head(op, step);
  const Span span{row.index, count_visible(op.index, step.position(row.index)) - 1, 1, -1, nullptr};
  for (int head = 0; parts > 1 && head < cache.heads; ++head) {
    const int first = (row.index * cache.heads + head) * parts;
    merge_segments(
        op, span, head, row.scratch, [](int) {},
        [&](int segment, int tile) {
          return Partial::at(op.attend.partials, (first + segment) * tiles_per_head(op) + tile,
                             cache.chunks());
        });
  }
}

}  // namespace wt::WT_ISA
