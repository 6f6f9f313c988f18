// Exact sums of products of 16-bit integers. A lane takes two products at a time.
#pragma once

#include "simd/simd.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace tokenmill::TOKENMILL_ISA {

// Sign-extends as many bytes as a vector has words.
TOKENMILL_INLINE I16 load_i8_as_words(const void* from) {
#if TOKENMILL_VECTOR_BYTES == 64
  return (I16)_mm512_cvtepi8_epi16(load<__m256i>(from));
#elif TOKENMILL_VECTOR_BYTES == 32
  return (I16)_mm256_cvtepi8_epi16(load<__m128i>(from));
#elif defined(TOKENMILL_NEON)
  return (I16)vmovl_s8(load<int8x8_t>(from));
#elif defined(TOKENMILL_WASM)
  return (I16)wasm_i16x8_load8x8(from);
#else
  typedef int8_t Bytes __attribute__((vector_size(kVectorBytes / 2)));
  return __builtin_convertvector(load<Bytes>(from), I16);
#endif
}

// Rounds to the nearest words. The values must lie within 32767 of zero.
TOKENMILL_INLINE LaneU16 round_to_words(F32 value) {
#if TOKENMILL_VECTOR_BYTES == 32
  const __m256i whole = _mm256_cvtps_epi32(value);
  return (LaneU16)_mm_packs_epi32(_mm256_castsi256_si128(whole),
                                  _mm256_extracti128_si256(whole, 1));
#else
  return __builtin_convertvector((U32)(value + kRounder), LaneU16);
#endif
}

#ifdef TOKENMILL_NEON

struct WordDot {
  static constexpr int kRegistersUsed = 2;
  int32x4_t low, high;

  TOKENMILL_INLINE void add(I16 a, I16 b) {
    low = vmlal_s16(low, vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b));
    high = vmlal_high_s16(high, (int16x8_t)a, (int16x8_t)b);
  }
  TOKENMILL_INLINE I32 finish() const { return (I32)vpaddq_s32(low, high); }
};

#else

struct WordDot {
  static constexpr int kRegistersUsed = 1;
  U32 sum;

  TOKENMILL_INLINE void add(I16 a, I16 b) {
#ifdef TOKENMILL_VNNI
    sum = (U32)word_dot((I32)sum, a, b);
#else
    sum += multiply_pairs(a, b);
    keep_in_register(sum);
#endif
  }
  TOKENMILL_INLINE I32 finish() const { return (I32)sum; }

 private:
  static TOKENMILL_INLINE U32 multiply_pairs(I16 a, I16 b) {
#if TOKENMILL_VECTOR_BYTES == 64
    return (U32)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif TOKENMILL_VECTOR_BYTES == 32
    return (U32)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(TOKENMILL_WASM)
    return (U32)multiply_word_pairs(a, b);
#elif defined(__SSE2__)
    return (U32)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
    const auto even = [](I16 words) { return (I32)((U32)words << 16) >> 16; };
    return (U32)(even(a) * even(b)) + (U32)(((I32)a >> 16) * ((I32)b >> 16));
#endif
  }
};

#endif

}  // namespace tokenmill::TOKENMILL_ISA
