// The primitives of simd.h for any processor, in 128-bit vectors.
#pragma once

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace wt::WT_ISA {

constexpr int kFloatRows = 4;
constexpr int kIntRows = 3;
constexpr int kNibbleRows = kIntRows;
constexpr int tile_vectors(int rows, bool) { return rows == 1 ? 4 : 2; }

constexpr bool kFusedMultiplyAdd = false;
WT_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
WT_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
WT_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }

// Finite values only, which is all that scales are.
WT_INLINE Floats from_f16(Halves h) {
  const Words bits = __builtin_convertvector(h, Words), size = bits & 0x7fff;
  const Floats subnormal = __builtin_convertvector(Ints(size), Floats) * 0x1p-24f;
  const Floats normal = Floats((size << 13) + (112 << 23));
  return Floats(Words(size < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
}

WT_INLINE Halves to_f16(Floats v) {
  const Words size = Words(v) & 0x7fffffff;
  const Words subnormal = Words(Floats(size) + 0.5f) - Words(splat(0.5f));
  const Words normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Words bits = size < (113 << 23) ? subnormal : normal;
  return __builtin_convertvector(bits | (Words(v) >> 16 & 0x8000), Halves);
}

WT_INLINE void store_bytes(int8_t* to, Ints v) {
  for (int i = 0; i < kLanes; ++i) to[i] = int8_t(v[i]);
}

WT_INLINE Words look_up(const uint8_t* table, Words indices) {
  uint8_t bytes[sizeof indices];
  store(bytes, indices);
  for (uint8_t& byte : bytes) byte = table[byte];
  return load<Words>(bytes);
}

template <int Bits>
struct QuadDot {
  using Shorts = int16_t __attribute__((vector_size(WT_VECTOR_BYTES)));
  Shorts even, odd;

  WT_INLINE void set(Words value) {
    even = Shorts(value & 0x00ff00ff);
    odd = Shorts(value >> 8 & 0x00ff00ff);
  }
  WT_INLINE static Ints begin(int32_t start) { return start + Ints{}; }
  WT_INLINE static Ints end(Ints sum, int32_t) { return sum; }
  WT_INLINE Ints add(Ints sum, Words x) const {
    return sum + pairs(even, Shorts(x << 8) >> 8) + pairs(odd, Shorts(x) >> 8);
  }
  WT_INLINE static Ints pairs(Shorts a, Shorts b) {
#ifdef __SSE2__
    return Ints(_mm_madd_epi16(__m128i(a), __m128i(b)));
#else
    const Words products = Words(a * b);
    return (Ints(products << 16) >> 16) + (Ints(products) >> 16);
#endif
  }
};

}  // namespace wt::WT_ISA
