// The passes over a whole vocabulary that sampling needs.
#pragma once

#include "simd/simd.h"

namespace tokenmill::TOKENMILL_ISA {

inline float peak(const float* values, int count) {
  F32 peaks = splat(-kInfinity);
  I32 valid = splat(-1);
  for (int i = 0; i < count; i += kLanes) {
    const F32 value = load_up_to(values + i, count - i, -kInfinity);
    peaks = max(peaks, value);
    valid &= value < kInfinity;
  }
  return any(~valid) ? __builtin_nanf("") : max_lane(peaks);
}

inline double exponentiate(const float* values, int count, float peak, float factor, float* out) {
  // Short float sums, added in double: a long float sum would drop the tail of the distribution.
  constexpr int kRun = 512;
  double total = 0;
  for (int start = 0; start < count; start += kRun) {
    F32 sum{};
    for (int i = start; i < min(count, start + kRun); i += kLanes) {
      const F32 weights = exp((load_up_to(values + i, count - i, -kInfinity) - peak) * factor);
      store_up_to(out + i, weights, count - i);
      sum += weights;
    }
    total += sum_lanes(sum);
  }
  return total;
}

inline int find_at_least(const float* values, int count, float floor, int32_t* indices) {
  int found = 0;
  for (int start = 0; start < count; start += kLanes) {
    if (!any(load_up_to(values + start, count - start, -kInfinity) >= floor)) continue;
    for (int i = start; i < min(count, start + kLanes); ++i) {
      if (values[i] >= floor) indices[found++] = i;
    }
  }
  return found;
}

}  // namespace tokenmill::TOKENMILL_ISA
