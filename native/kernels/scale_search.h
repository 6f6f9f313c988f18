// The arithmetic of the quantizer. Each group has a lane and nothing is fused, so every
// instruction set finds the same scales.
#pragma once

#include "kernels/kernels.h"
#include "simd/simd.h"

namespace tokenmill::TOKENMILL_ISA {

inline F32 best_scales(const ScaleSearch& search, const F32* values, const F32* importance) {
  F32 largest{};
  for (int i = 0; i < search.size; ++i)
    largest = abs(values[i]) > abs(largest) ? values[i] : largest;
  F32 best_scale{}, best_gain{};
  for (int candidate = 0; candidate < search.target_count; ++candidate) {
    const F32 factor = abs(largest) > 1e-30f ? search.targets[candidate] / largest : F32{};
    F32 overlap{}, energy{};
    for (int i = 0; i < search.size; ++i) {
      const F32 rounded = values[i] * factor + kRounder - kRounder;
      const F32 code = min(splat(search.highest), max(splat(search.lowest), rounded));
      const F32 weighted = importance[i] * code;
      overlap += weighted * values[i];
      energy += weighted * code;
    }
    // The least-squares scale for these codes, and the error that it takes away.
    const F32 scale = energy > 0 ? overlap / energy : F32{};
    const I32 is_better = scale * overlap > best_gain;
    best_gain = is_better ? scale * overlap : best_gain;
    best_scale = is_better ? scale : best_scale;
  }
  return best_scale;
}

inline void search_scales(const ScaleSearch& search) {
  F32 values[kLargestSearchGroup] = {}, importance[kLargestSearchGroup] = {};
  for (size_t first = 0; first < search.groups; first += kLanes) {
    const int count = static_cast<int>(min<size_t>(kLanes, search.groups - first));
    for (int lane = 0; lane < count; ++lane) {
      for (int i = 0; i < search.size; ++i) {
        values[i][lane] = search.values[(first + lane) * search.size + i];
        importance[i][lane] = search.importance[(first + lane) * search.size + i];
      }
    }
    store_up_to(search.scales + first, best_scales(search, values, importance), count);
  }
}

}  // namespace tokenmill::TOKENMILL_ISA
