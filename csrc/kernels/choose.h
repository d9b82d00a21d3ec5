// Choosing the highest of some scores.
#pragma once

#include "functions.h"

namespace wt::WT_ISA {

// Integers in the same order as the floats. NaN gets a place too, so a choice always exists.
WT_INLINE Ints rank_of(Floats score) {
  const Ints bits = Ints(score + 0.0f);  // Minus zero ties with zero.
  return bits ^ (bits >> 31 & 0x7fffffff);
}

WT_INLINE int count_above(const int32_t* ranks, int count, int32_t bound) {
  Ints found{};
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) found -= load<Ints>(ranks + i) > bound;
  int total = sum_of(found);
  for (; i < count; ++i) total += ranks[i] > bound;
  return total;
}

// Calls take(index), in rising order, for the `wanted` highest ranks. The earlier wins a tie.
template <class Take>
WT_INLINE void choose_best(const int32_t* ranks, int count, int wanted, Take take) {
  // Bisects for a bound that no more than `wanted` ranks exceed, and no fewer reach.
  int64_t low = INT32_MIN, bound = INT32_MAX;
  int above = 0;
  while (low < bound && above < wanted) {
    const int32_t middle = int32_t((low + bound) >> 1);
    if (const int found = count_above(ranks, count, middle); found > wanted) {
      low = int64_t(middle) + 1;
    } else {
      bound = middle;
      above = found;
    }
  }
  for (int i = 0, ties = wanted - above; i < count; ++i) {
    if (ranks[i] > bound || (ranks[i] == bound && ties-- > 0)) take(i);
  }
}

}  // namespace wt::WT_ISA
