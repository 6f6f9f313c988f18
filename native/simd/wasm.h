// Primitives for WebAssembly's 128-bit SIMD, with or without relaxed SIMD.
#pragma once

#include <wasm_simd128.h>

#include "simd/half_rounding.h"

namespace tokenmill::TOKENMILL_ISA {

// The browser allocates the registers, and x86 has no more.
constexpr int kRegisters = 16;

// A relaxed instruction may differ between machines, but not between two uses on one.
TOKENMILL_INLINE F32 fma(F32 a, F32 b, F32 c) {
#ifdef __wasm_relaxed_simd__
  return (F32)wasm_f32x4_relaxed_madd((v128_t)a, (v128_t)b, (v128_t)c);
#else
  return a * b + c;
#endif
}

TOKENMILL_INLINE U32 load_u16(const void* from) { return (U32)wasm_u32x4_load16x4(from); }

// The product corrects the exponent's bias, also of subnormal halves.
TOKENMILL_INLINE F32 load_f16(const void* from) {
  const U32 shifted = (U32)wasm_i32x4_load16x4(from) << 13;
  const U32 is_special = (shifted & 0x0f800000) == 0x0f800000;
  return (F32)((shifted & 0x8fffffff) | (is_special & 0x70000000)) * 0x1p112f;
}

TOKENMILL_INLINE v128_t load_four_i8_as_words(const void* from) {
  return wasm_i16x8_extend_low_i8x16(wasm_v128_load32_zero(from));
}
TOKENMILL_INLINE I32 load_i8(const void* from) {
  return (I32)wasm_i32x4_extend_low_i16x8(load_four_i8_as_words(from));
}
TOKENMILL_INLINE LaneU16 load_i8_as_u16(const void* from) {
  const U16 words = (U16)load_four_i8_as_words(from);
  return __builtin_shufflevector(words, words, 0, 1, 2, 3);
}
TOKENMILL_INLINE U32 load_byte_table(const void* from) { return load<U32>(from); }
TOKENMILL_INLINE U32 look_up_bytes(U32 table, U32 indices) {
#ifdef __wasm_relaxed_simd__
  return (U32)wasm_i8x16_relaxed_swizzle((v128_t)table, (v128_t)indices);
#else
  return (U32)wasm_i8x16_swizzle((v128_t)table, (v128_t)indices);
#endif
}
TOKENMILL_INLINE LaneI8 to_bytes(I32 value) {
  const v128_t words = wasm_i16x8_narrow_i32x4((v128_t)value, (v128_t)value);
  return __builtin_bit_cast(LaneI8, wasm_i8x16_narrow_i16x8(words, words)[0]);
}
TOKENMILL_INLINE bool any(I32 mask) { return wasm_v128_any_true((v128_t)mask); }

TOKENMILL_INLINE I32 multiply_word_pairs(I16 a, I16 b) {
  return (I32)wasm_i32x4_dot_i16x8((v128_t)a, (v128_t)b);
}

#ifdef __wasm_relaxed_simd__

#define TOKENMILL_HAS_BYTE_DOT 1
constexpr bool kDotTakesUnsignedCodes = true;

// The codes must be below 128: x86 takes larger ones as unsigned, and Arm as signed.
TOKENMILL_INLINE I32 byte_dot(I32 sum, U32 codes, I32 signed_bytes) {
  sum =
      (I32)wasm_i32x4_relaxed_dot_i8x16_i7x16_add((v128_t)signed_bytes, (v128_t)codes, (v128_t)sum);
  keep_in_register(sum);
  return sum;
}

#else

TOKENMILL_INLINE I16 multiply_byte_pairs(U32 unsigned_bytes, I32 signed_bytes) {
  const U16 even = ((U16)unsigned_bytes & 0xff) * (U16)((I16)((U16)signed_bytes << 8) >> 8);
  const U16 odd = ((U16)unsigned_bytes >> 8) * (U16)((I16)signed_bytes >> 8);
  return (I16)(even + odd);
}

#endif

}  // namespace tokenmill::TOKENMILL_ISA
