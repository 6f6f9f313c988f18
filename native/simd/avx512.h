// Primitives for AVX-512, with or without VNNI.
#pragma once

#include <immintrin.h>

#include "simd/vector.h"

namespace tokenmill::TOKENMILL_ISA {

constexpr int kRegisters = 32;

TOKENMILL_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
TOKENMILL_INLINE F32 load_f16(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
TOKENMILL_INLINE LaneU16 to_f16(F32 value) {
  return (LaneU16)_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}
TOKENMILL_INLINE U32 load_u16(const void* from) {
  return (U32)_mm512_cvtepu16_epi32(load<__m256i>(from));
}
TOKENMILL_INLINE I32 load_i8(const void* from) {
  return (I32)_mm512_cvtepi8_epi32(load<__m128i>(from));
}
TOKENMILL_INLINE LaneU16 load_i8_as_u16(const void* from) {
  return (LaneU16)_mm256_cvtepi8_epi16(load<__m128i>(from));
}
TOKENMILL_INLINE U32 load_byte_table(const void* from) {
  return (U32)_mm512_broadcast_i32x4(load<__m128i>(from));
}
TOKENMILL_INLINE U32 look_up_bytes(U32 table, U32 indices) {
  return (U32)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
}
TOKENMILL_INLINE LaneI8 to_bytes(I32 value) { return (LaneI8)_mm512_cvtepi32_epi8((__m512i)value); }
TOKENMILL_INLINE bool any(I32 mask) { return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask); }

TOKENMILL_INLINE I16 multiply_byte_pairs(U32 unsigned_bytes, I32 signed_bytes) {
  return (I16)_mm512_maddubs_epi16((__m512i)unsigned_bytes, (__m512i)signed_bytes);
}
TOKENMILL_INLINE I32 multiply_word_pairs(I16 a, I16 b) {
  return (I32)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}

TOKENMILL_INLINE U16 permute_words(U16 words, U16 order) {
  return (U16)_mm512_permutexvar_epi16((__m512i)order, (__m512i)words);
}

// The low 6 bits of each index choose among the words of both vectors.
TOKENMILL_INLINE U16 permute_words(U16 first, U16 second, U16 order) {
  return (U16)_mm512_permutex2var_epi16((__m512i)first, (__m512i)order, (__m512i)second);
}

#ifdef TOKENMILL_VNNI
#define TOKENMILL_HAS_BYTE_DOT 1
constexpr bool kDotTakesUnsignedCodes = true;
TOKENMILL_INLINE I32 byte_dot(I32 sum, U32 unsigned_bytes, I32 signed_bytes) {
#ifdef __OPTIMIZE__
  // With the intrinsic, GCC copies the accumulator before and after every use.
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(unsigned_bytes), "v"(signed_bytes));
  return sum;
#else
  return (I32)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)unsigned_bytes, (__m512i)signed_bytes);
#endif
}

TOKENMILL_INLINE I32 word_dot(I32 sum, I16 a, I16 b) {
#ifdef __OPTIMIZE__
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return (I32)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
#endif
}
#endif

}  // namespace tokenmill::TOKENMILL_ISA
