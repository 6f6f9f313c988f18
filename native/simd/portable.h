// Primitives in the compiler's generic 128-bit vectors, for any little-endian processor.
#pragma once

#include "simd/half_rounding.h"

namespace tokenmill::TOKENMILL_ISA {

constexpr int kRegisters = 16;

// Rounds twice: a fused form would be a slow library call on processors without FMA.
TOKENMILL_INLINE F32 fma(F32 a, F32 b, F32 c) { return a * b + c; }

TOKENMILL_INLINE U32 load_u16(const void* from) {
  return __builtin_convertvector(load<LaneU16>(from), U32);
}

TOKENMILL_INLINE F32 load_f16(const void* from) {
  const U32 half = load_u16(from);
  const U32 magnitude = half & 0x7fff;
  const U32 normal = (magnitude << 13) + (112u << 23);
  const U32 subnormal = (U32)(to_float((I32)magnitude) * 0x1p-24f);
  U32 bits = magnitude < 0x0400 ? subnormal : normal;
  bits = magnitude >= 0x7c00 ? bits | 0x7f800000 : bits;
  return (F32)(bits | (half & 0x8000) << 16);
}

TOKENMILL_INLINE I32 load_i8(const void* from) {
  return __builtin_convertvector(load<LaneI8>(from), I32);
}
TOKENMILL_INLINE LaneU16 load_i8_as_u16(const void* from) {
  return __builtin_convertvector(load<LaneI8>(from), LaneU16);
}
TOKENMILL_INLINE U32 load_byte_table(const void* from) { return load<U32>(from); }
inline U32 look_up_bytes(U32 table, U32 indices) {
  typedef uint8_t Bytes __attribute__((vector_size(kVectorBytes)));
  Bytes found;
  for (int i = 0; i < kVectorBytes; ++i) found[i] = ((Bytes)table)[((Bytes)indices)[i]];
  return (U32)found;
}
TOKENMILL_INLINE LaneI8 to_bytes(I32 value) { return __builtin_convertvector(value, LaneI8); }
TOKENMILL_INLINE bool any(I32 mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }

TOKENMILL_INLINE I16 multiply_byte_pairs(U32 unsigned_bytes, I32 signed_bytes) {
  const I16 even = (I16)((U16)unsigned_bytes & 0xff) * ((I16)((U16)signed_bytes << 8) >> 8);
  const I16 odd = (I16)((U16)unsigned_bytes >> 8) * ((I16)signed_bytes >> 8);
  return even + odd;
}
TOKENMILL_INLINE I32 multiply_word_pairs(I16 a, I16 b) {
  const I32 even = ((I32)((U32)a << 16) >> 16) * ((I32)((U32)b << 16) >> 16);
  return even + ((I32)a >> 16) * ((I32)b >> 16);
}

}  // namespace tokenmill::TOKENMILL_ISA
