// Primitives for 64-bit Arm with the dot product extension.
#pragma once

#include <arm_neon.h>

#include "simd/vector.h"

namespace tokenmill::TOKENMILL_ISA {

constexpr int kRegisters = 32;

TOKENMILL_INLINE F32 fma(F32 a, F32 b, F32 c) {
  return (F32)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

TOKENMILL_INLINE F32 load_f16(const void* from) {
  return (F32)vcvt_f32_f16(load<float16x4_t>(from));
}

TOKENMILL_INLINE LaneU16 to_f16(F32 value) { return (LaneU16)vcvt_f16_f32((float32x4_t)value); }

TOKENMILL_INLINE U32 load_u16(const void* from) { return (U32)vmovl_u16(load<uint16x4_t>(from)); }

TOKENMILL_INLINE LaneU16 load_i8_as_u16(const void* from) {
  return (LaneU16)vget_low_s16(vmovl_s8((int8x8_t)vdup_n_s32(load<int32_t>(from))));
}

TOKENMILL_INLINE I32 load_i8(const void* from) {
  return (I32)vmovl_s16((int16x4_t)load_i8_as_u16(from));
}

TOKENMILL_INLINE U32 load_byte_table(const void* from) { return load<U32>(from); }

TOKENMILL_INLINE U32 look_up_bytes(U32 table, U32 indices) {
  return (U32)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
}

TOKENMILL_INLINE LaneI8 to_bytes(I32 value) { return __builtin_convertvector(value, LaneI8); }

TOKENMILL_INLINE bool any(I32 mask) { return vmaxvq_u32((uint32x4_t)mask); }

#define TOKENMILL_HAS_BYTE_DOT 1
constexpr bool kDotTakesUnsignedCodes = false;

TOKENMILL_INLINE I32 byte_dot(I32 sum, U32 codes, I32 signed_bytes) {
  return (I32)vdotq_s32((int32x4_t)sum, (int8x16_t)codes, (int8x16_t)signed_bytes);
}

}  // namespace tokenmill::TOKENMILL_ISA
