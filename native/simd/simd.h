// What kernels include: one instruction set's primitives, and the arithmetic built on them.
#pragma once

#include <utility>

#if TOKENMILL_VECTOR_BYTES == 64
#include "simd/avx512.h"
#elif TOKENMILL_VECTOR_BYTES == 32
#include "simd/avx2.h"
#elif defined(TOKENMILL_NEON)
#include "simd/neon.h"
#elif defined(TOKENMILL_WASM)
#include "simd/wasm.h"
#else
#include "simd/portable.h"
#endif

namespace tokenmill::TOKENMILL_ISA {

constexpr float kInfinity = __builtin_inff();

template <class T>
TOKENMILL_INLINE T min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
TOKENMILL_INLINE T max(T a, T b) {
  return a > b ? a : b;
}

TOKENMILL_INLINE F32 abs(F32 value) { return (F32)((U32)value & 0x7fffffff); }

// Loads the first `count` floats, or a whole vector if there are that many.
TOKENMILL_INLINE F32 load_up_to(const float* from, int count, float filler = 0) {
  if (count >= kLanes) return load<F32>(from);
  F32 value = splat(filler);
  for (int lane = 0; lane < count; ++lane) value[lane] = from[lane];
  return value;
}

TOKENMILL_INLINE void store_up_to(float* to, F32 value, int count) {
  if (count >= kLanes) return store(to, value);
  for (int lane = 0; lane < count; ++lane) to[lane] = value[lane];
}

// A whole initializer, since lanes that are set one by one become a slow chain of masked moves.
template <int... kLane>
TOKENMILL_INLINE U32 look_up_lanes(const uint32_t* table, const uint16_t* indices,
                                   std::integer_sequence<int, kLane...>) {
  return U32{table[load<uint32_t>(indices + kLane / 2 * 2) >> kLane % 2 * 16 & 0xffff]...};
}

// Plain loads, with one for every two indices. A gather instruction is a third slower on Zen 3.
TOKENMILL_INLINE U32 look_up_words(const uint32_t* table, const uint16_t* indices) {
  return look_up_lanes(table, indices, std::make_integer_sequence<int, kLanes>{});
}

// Combines the lanes by halves, which is short and has one fixed order.
template <class Vector, class Combine>
TOKENMILL_INLINE auto reduce(Vector value, Combine combine) {
  if constexpr (sizeof(Vector) == 16) {
    return combine(combine(value[0], value[2]), combine(value[1], value[3]));
  } else {
    typedef decltype(+value[0]) Half __attribute__((vector_size(sizeof(Vector) / 2)));
    // Taking the vector's address instead would keep a loop's sum in memory.
    struct Halves {
      Half low, high;
    };
    const Halves halves = __builtin_bit_cast(Halves, value);
    return reduce(combine(halves.low, halves.high), combine);
  }
}

template <class Vector>
TOKENMILL_INLINE auto sum_lanes(Vector value) {
  return reduce(value, [](auto a, auto b) { return a + b; });
}

template <class Vector>
TOKENMILL_INLINE auto max_lane(Vector value) {
  return reduce(value, [](auto a, auto b) { return max(a, b); });
}

// Adding this to a small float leaves its nearest integer in the low bits of the sum.
constexpr float kRounder = 0x1.8p23f;

TOKENMILL_INLINE I32 round_to_int(F32 value) {
  return (I32)((U32)(value + kRounder) - (U32)splat(kRounder));
}

// Compared as integers, a NaN beats every number.
TOKENMILL_INLINE I32 magnitude_bits(F32 value) { return (I32)abs(value); }

// Maps values to -127..127. A NaN among them reaches every result through `step`.
struct ByteScale {
  TOKENMILL_INLINE explicit ByteScale(int32_t largest_bits) {
    const float largest = load<float>(&largest_bits);
    factor = largest > 1e-30f ? 127.0f / largest : 0.0f;
    step = largest / 127.0f;
  }
  TOKENMILL_INLINE I32 round(F32 value) const { return round_to_int(value * factor); }

  float factor;
  float step;
};

// e^x within 2 ulp. Exactly 0 below -87, capped at e^88, and NaN stays NaN.
TOKENMILL_INLINE F32 exp(F32 x) {
  const F32 bounded = max(splat(-87.0f), min(splat(88.0f), x));
  const F32 shifted = fma(bounded, splat(1.44269504f), splat(kRounder));
  const F32 exponent = shifted - kRounder;
  // ln 2 in two parts, so that the remainder stays exact.
  F32 remainder = fma(exponent, splat(-0.693359375f), bounded);
  remainder = fma(exponent, splat(2.12194440e-4f), remainder);
  constexpr float kTaylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  F32 series = splat(1.0f / 5040);
  for (float coefficient : kTaylor) series = fma(series, remainder, splat(coefficient));
  const F32 power_of_two = (F32)(((U32)shifted + 127) << 23);
  return x < -87.0f ? F32{} : series * power_of_two;
}

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

// Turns a run-time count in 1..kMost into a compile-time one.
template <int kMost, class Body>
TOKENMILL_INLINE void with_constant(int count, Body body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_constant<kMost - 1>(count, body);
  }
  body(Constant<kMost>{});
}

}  // namespace tokenmill::TOKENMILL_ISA
