// Arm's product of byte matrices, and the moves that lay out its operands.
#pragma once

#include "simd/neon.h"

namespace tokenmill::TOKENMILL_ISA {

// int32 [2][2] += int8 [2][8] times the transpose of int8 [2][8].
TOKENMILL_INLINE I32 byte_matrix_product(I32 sums, I32 left, I32 right) {
  return (I32)vmmlaq_s32((int32x4_t)sums, (int8x16_t)left, (int8x16_t)right);
}

TOKENMILL_INLINE U32 zip_low_lanes(U32 a, U32 b) {
  return (U32)vzip1q_u32((uint32x4_t)a, (uint32x4_t)b);
}

TOKENMILL_INLINE U32 zip_high_lanes(U32 a, U32 b) {
  return (U32)vzip2q_u32((uint32x4_t)a, (uint32x4_t)b);
}

template <class Vector>
TOKENMILL_INLINE Vector low_halves(Vector a, Vector b) {
  return (Vector)vzip1q_u64((uint64x2_t)a, (uint64x2_t)b);
}

template <class Vector>
TOKENMILL_INLINE Vector high_halves(Vector a, Vector b) {
  return (Vector)vzip2q_u64((uint64x2_t)a, (uint64x2_t)b);
}

TOKENMILL_INLINE I32 load_half_twice(const void* from) {
  return (I32)vdupq_n_u64(load<uint64_t>(from));
}

}  // namespace tokenmill::TOKENMILL_ISA
