// Kernels that treat each token's row alone.
#pragma once

#include "kernels/kernels.h"
#include "simd/simd.h"

namespace tokenmill::TOKENMILL_ISA {

template <class Value>
TOKENMILL_INLINE void store_tile_values(int tokens, const TileOutput& output, Value value_at) {
  for (int t = 0; t < tokens; ++t) {
    for (int i = 0; i < output.columns; i += kLanes) {
      const int left = output.columns - i;
      F32 value = value_at(t * kPanelRows + i, i);
      if (output.residual) {
        value += load_up_to(output.residual + t * output.residual_stride + i, left);
      }
      store_up_to(output.out + t * output.out_stride + i, value, left);
    }
  }
}

inline void store_tile(const float* products, int tokens, const TileOutput& output) {
  store_tile_values(tokens, output, [&](int index, int column) {
    const F32 product = load<F32>(products + index);
    if (!output.bias) return product;
    return product + load_up_to(output.bias + column, output.columns - column);
  });
}

inline void store_gated(const float* products, int tokens, const TileOutput& output) {
  store_tile_values(tokens, output, [&](int index, int) {
    return silu(load<F32>(products + index)) * load<F32>(products + index + kTileRows);
  });
}

inline void add(const float* a, const float* b, int count, float* out) {
  for (int i = 0; i < count; i += kLanes) {
    const int left = count - i;
    store_up_to(out + i, load_up_to(a + i, left) + load_up_to(b + i, left), left);
  }
}

inline void swiglu(const float* gate, const float* up, int count, float* out) {
  for (int i = 0; i < count; i += kLanes) {
    const int left = count - i;
    store_up_to(out + i, silu(load_up_to(gate + i, left)) * load_up_to(up + i, left), left);
  }
}

inline void rms_norm(const float* x, const float* weight, int count, float epsilon, float* out) {
  F32 squares{};
  for (int i = 0; i < count; i += kLanes) {
    const F32 value = load_up_to(x + i, count - i);
    squares = fma(value, value, squares);
  }
  const float factor = 1.0f / __builtin_sqrtf(sum_lanes(squares) / count + epsilon);
  for (int i = 0; i < count; i += kLanes) {
    const int left = count - i;
    store_up_to(out + i, load_up_to(x + i, left) * factor * load_up_to(weight + i, left), left);
  }
}

// Element i is paired with element i + dim / 2.
inline void rope(const float* head, const float* cosines_then_sines, int dim, float* out) {
  const int half = dim / 2;
  for (int i = 0; i < half; i += kLanes) {
    const int left = half - i;
    const F32 cosine = load_up_to(cosines_then_sines + i, left);
    const F32 sine = load_up_to(cosines_then_sines + half + i, left);
    const F32 first = load_up_to(head + i, left);
    const F32 second = load_up_to(head + half + i, left);
    store_up_to(out + i, first * cosine - second * sine, left);
    store_up_to(out + half + i, second * cosine + first * sine, left);
  }
}

}  // namespace tokenmill::TOKENMILL_ISA
