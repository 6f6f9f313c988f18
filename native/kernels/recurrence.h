// One token of one head of a linear attention. ir/ops.py has the equations.
#pragma once

#include "kernels/kernels.h"
#include "simd/simd.h"

namespace tokenmill::TOKENMILL_ISA {

// Several vectors of values at once, since each sum over the keys is one long chain.
template <int kVectors>
void recur_columns(const RecurrentStep& step, int column) {
  const auto state_at = [&](int key, int v) {
    return step.state + key * step.dim + column + v * kLanes;
  };
  const auto left = [&](int v) { return step.value_size - column - v * kLanes; };
  const auto for_vectors = [](auto body) {
    TOKENMILL_UNROLL
    for (int v = 0; v < kVectors; ++v) body(v);
  };
  F32 values[kVectors], sums[kVectors] = {};
  for_vectors([&](int v) { values[v] = load_up_to(step.value + column + v * kLanes, left(v)); });

  if (step.bonus) {
    for (int i = 0; i < step.key_size; ++i) {
      for_vectors([&](int v) {
        const F32 state = load<F32>(state_at(i, v)), news = values[v] * step.key[i];
        sums[v] = fma(splat(step.query[i]), fma(news, splat(step.bonus[i]), state), sums[v]);
        store(state_at(i, v), fma(state, splat(step.decay[i]), news));
      });
    }
  } else {
    const float decay = *step.decay;
    F32 recalled[kVectors] = {};
    for (int i = 0; i < step.key_size; ++i) {
      for_vectors([&](int v) {
        recalled[v] = fma(splat(step.key[i]), load<F32>(state_at(i, v)), recalled[v]);
      });
    }
    for_vectors([&](int v) { values[v] = (values[v] - recalled[v] * decay) * step.strength; });
    for (int i = 0; i < step.key_size; ++i) {
      for_vectors([&](int v) {
        const F32 state = fma(splat(step.key[i]), values[v], load<F32>(state_at(i, v)) * decay);
        store(state_at(i, v), state);
        sums[v] = fma(splat(step.query[i]), state, sums[v]);
      });
    }
  }
  for_vectors([&](int v) { store_up_to(step.out + column + v * kLanes, sums[v], left(v)); });
}

inline void recur(const RecurrentStep& step) {
  constexpr int kVectors = 4;
  int column = 0;
  for (; column + kVectors * kLanes <= step.value_size; column += kVectors * kLanes) {
    recur_columns<kVectors>(step, column);
  }
  for (; column < step.value_size; column += kLanes) recur_columns<1>(step, column);
}

}  // namespace tokenmill::TOKENMILL_ISA
