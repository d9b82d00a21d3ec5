// Embeddings of hashed n-grams. The state is a ring: position p's token is at p % longest.
#pragma once

#include "weights.h"

namespace wt::WT_ISA {

inline int count_items(const HashNgrams&, const Step& step) { return step.num_spans; }

inline void run(const HashNgrams& op, const Step& step, Item item) {
  const Span& span = step.spans[item.index];
  int* tokens = op.state.of<int>(span);
  uint64_t* hashes = reinterpret_cast<uint64_t*>(item.scratch);  // By length, less one.
  for (int row = span.first_row; row < span.first_row + span.count; ++row) {
    const int position = step.position(row);
    tokens[position % op.longest] = step.tokens[row];
    hashes[0] = step.tokens[row] * op.multipliers[0];
    bool ended = false;
    for (int back = 1; back < op.longest; ++back) {
      const int token =
          ended || back > position ? op.separator : tokens[(position - back) % op.longest];
      ended = token == op.separator;
      hashes[back] = hashes[back - 1] ^ token * op.multipliers[back];
    }
    int64_t* out = op.out + ptrdiff_t(row) * op.num_heads;
    for (const NgramHead* head = op.heads; head < op.heads + op.num_heads; ++head) {
      *out++ = head->first_row + hashes[head->length - 1] % head->rows;
    }
  }
}

inline void run(const EmbedRows& op, const Step&, Item row) {
  const int count = op.out.width / op.table.inputs;
  for (int i = 0; i < count; ++i) {
    const int64_t index = op.rows[ptrdiff_t(row.index) * count + i];
    Matrix panel = op.table;  // The whole table may have more rows than an int can count.
    panel.data = op.table.panel(int(index / kPanel));
    read_column(op.out.row(row) + i * op.table.inputs, panel, int(index % kPanel));
  }
}

}  // namespace wt::WT_ISA
