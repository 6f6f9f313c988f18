// The ways in which one number is stored, each with a load of a whole vector.
#pragma once

#include "simd/simd.h"

namespace tokenmill::TOKENMILL_ISA {

struct Float32 {
  static constexpr int kBytes = 4;
  static TOKENMILL_INLINE F32 widen(const uint8_t* from) { return load<F32>(from); }
};

struct Float16 {
  static constexpr int kBytes = 2;
  static TOKENMILL_INLINE F32 widen(const uint8_t* from) { return load_f16(from); }
};

struct BFloat16 {
  static constexpr int kBytes = 2;
  static TOKENMILL_INLINE F32 widen(const uint8_t* from) { return (F32)(load_u16(from) << 16); }
};

struct Int8 {
  static constexpr int kBytes = 1;
  static TOKENMILL_INLINE F32 widen(const uint8_t* from) { return to_float(load_i8(from)); }
};

// The 8-bit floats are moved into half floats, and come out smaller by kFactor.
struct FloatE5M2 {
  static constexpr int kBytes = 1;
  static constexpr float kFactor = 1;
  static TOKENMILL_INLINE F32 widen(const uint8_t* from) {
    const LaneU16 halves = load_i8_as_u16(from) << 8;
    return load_f16(&halves);
  }
};

// An e4m3 NaN would come out as a number, so the loader refuses weights that hold one.
struct FloatE4M3 {
  static constexpr int kBytes = 1;
  static constexpr float kFactor = 256;
  static TOKENMILL_INLINE F32 widen(const uint8_t* from) {
    const LaneU16 halves = load_i8_as_u16(from) << 7 & 0xbf80;
    return load_f16(&halves);
  }
};

}  // namespace tokenmill::TOKENMILL_ISA
