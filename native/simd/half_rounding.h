// Rounds floats to half floats, for instruction sets that cannot.
#pragma once

#include "simd/vector.h"

namespace tokenmill::TOKENMILL_ISA {

TOKENMILL_INLINE LaneU16 to_f16(F32 value) {
  const U32 magnitude = (U32)value & 0x7fffffff;
  const U32 normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Adding 0.5 leaves the multiple of 2^-24, rounded to even, in the low bits.
  const U32 subnormal = (U32)((F32)magnitude + 0.5f) - (126u << 23);
  U32 half = magnitude < (113u << 23) ? subnormal : normal;
  half = magnitude >= (143u << 23) ? U32{} + 0x7c00 : half;
  half = magnitude > 0x7f800000 ? U32{} + 0x7e00 : half;
  return __builtin_convertvector(half | ((U32)value >> 16 & 0x8000), LaneU16);
}

}  // namespace tokenmill::TOKENMILL_ISA
