// One token of one head of a linear attention. ir/ops/recurrence.py has the equations.
#pragma once

#include "kernels/kernels.h"
#include "simd/simd.h"

namespace tokenmill::TOKENMILL_ISA {

// Several vectors of values at once, since each sum over the keys is one long chain.
template <int kVectors>
void recur_columns(const RecurrentStep& given, int column) {
  const RecurrentStep step = given;  // A copy, which no store to the state can alias.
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

  // recalled = probe S
  F32 recalled[kVectors] = {};
  const auto recall = [&](const float* probe) {
    for (int i = 0; i < step.key_size; ++i) {
      for_vectors([&](int v) {
        recalled[v] = fma(splat(probe[i]), load<F32>(state_at(i, v)), recalled[v]);
      });
    }
  };
  // S = decay S + key' values, and sums += query S
  const auto write_and_read = [&](float decay) {
    for (int i = 0; i < step.key_size; ++i) {
      const F32 key = splat(step.key[i]), query = splat(step.query[i]);
      for_vectors([&](int v) {
        const F32 state = fma(key, values[v], load<F32>(state_at(i, v)) * decay);
        store(state_at(i, v), state);
        sums[v] = fma(query, state, sums[v]);
      });
    }
  };

  switch (step.rule) {
    case RecurrentRule::rwkv6:
      for (int i = 0; i < step.key_size; ++i) {
        for_vectors([&](int v) {
          const F32 state = load<F32>(state_at(i, v)), news = values[v] * step.key[i];
          sums[v] = fma(splat(step.query[i]), fma(news, splat(step.bonus[i]), state), sums[v]);
          store(state_at(i, v), fma(state, splat(step.decay[i]), news));
        });
      }
      break;
    case RecurrentRule::rwkv7:
      recall(step.removal);
      for (int i = 0; i < step.key_size; ++i) {
        const F32 removed = splat(-step.removal[i] * step.strength[i]), key = splat(step.key[i]);
        const F32 decay = splat(step.decay[i]), query = splat(step.query[i]);
        for_vectors([&](int v) {
          const F32 news = fma(removed, recalled[v], key * values[v]);
          const F32 state = fma(load<F32>(state_at(i, v)), decay, news);
          store(state_at(i, v), state);
          sums[v] = fma(query, state, sums[v]);
        });
      }
      break;
    case RecurrentRule::delta:
      recall(step.key);
      for_vectors(
          [&](int v) { values[v] = (values[v] - recalled[v] * *step.decay) * *step.strength; });
      write_and_read(*step.decay);
      break;
    case RecurrentRule::mamba2:
      for_vectors([&](int v) {
        sums[v] = values[v] * *step.bonus;
        values[v] = values[v] * *step.strength;
      });
      write_and_read(*step.decay);
      break;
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
