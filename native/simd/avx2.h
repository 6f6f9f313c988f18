// Primitives for AVX2 with FMA and F16C.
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
TOKENMILL_INLINE F32 load_bf16(const void* from) {
  return (F32)((U32)_mm256_cvtepu16_epi32(load<__m128i>(from)) << 16);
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
TOKENMILL_INLINE I32 add_pairs(I16 value, int16_t factor) {
  return (I32)_mm256_madd_epi16((__m256i)value, _mm256_set1_epi16(factor));
}

}  // namespace tokenmill::TOKENMILL_ISA
