// Primitives for AVX2 with FMA and F16C, with or without AVX-VNNI.
#pragma once

#include <immintrin.h>

#include "simd/vector.h"

namespace tokenmill::TOKENMILL_ISA {

constexpr int kRegisters = 16;

TOKENMILL_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
TOKENMILL_INLINE F32 load_f16(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
TOKENMILL_INLINE LaneU16 to_f16(F32 value) {
  return (LaneU16)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}
TOKENMILL_INLINE U32 load_u16(const void* from) {
  return (U32)_mm256_cvtepu16_epi32(load<__m128i>(from));
}
TOKENMILL_INLINE I32 load_i8(const void* from) {
  return (I32)_mm256_cvtepi8_epi32(_mm_loadu_si64(from));
}
TOKENMILL_INLINE LaneU16 load_i8_as_u16(const void* from) {
  return (LaneU16)_mm_cvtepi8_epi16(_mm_loadu_si64(from));
}
TOKENMILL_INLINE U32 load_byte_table(const void* from) {
  return (U32)_mm256_broadcastsi128_si256(load<__m128i>(from));
}
TOKENMILL_INLINE U32 look_up_bytes(U32 table, U32 indices) {
  return (U32)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
}
TOKENMILL_INLINE LaneI8 to_bytes(I32 value) {
  const __m128i words = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)value),
                                        _mm256_extracti128_si256((__m256i)value, 1));
  const __m128i bytes = _mm_packs_epi16(words, words);
  return load<LaneI8>(&bytes);
}
TOKENMILL_INLINE bool any(I32 mask) { return _mm256_movemask_ps((__m256)mask); }

TOKENMILL_INLINE I16 multiply_byte_pairs(U32 unsigned_bytes, I32 signed_bytes) {
  return (I16)_mm256_maddubs_epi16((__m256i)unsigned_bytes, (__m256i)signed_bytes);
}
TOKENMILL_INLINE I32 multiply_word_pairs(I16 a, I16 b) {
  return (I32)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

#ifdef TOKENMILL_VNNI
#define TOKENMILL_HAS_BYTE_DOT 1
constexpr bool kDotTakesUnsignedCodes = true;

TOKENMILL_INLINE I32 byte_dot(I32 sum, U32 unsigned_bytes, I32 signed_bytes) {
  return (I32)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)unsigned_bytes, (__m256i)signed_bytes);
}

TOKENMILL_INLINE I32 word_dot(I32 sum, I16 a, I16 b) {
#ifdef __OPTIMIZE__
  // With the intrinsic, GCC copies the accumulator before and after every use.
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
#else
  return (I32)_mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b);
#endif
}
#endif

}  // namespace tokenmill::TOKENMILL_ISA
