// Kernels that treat each token's row alone.
#pragma once

#include "kernels/activations.h"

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
    F32 product = load<F32>(products + index);
    if (output.bias) product += load_up_to(output.bias + column, output.columns - column);
    return activated(output.activation, product);
  });
}

inline void store_gated(const float* products, int tokens, const TileOutput& output) {
  store_tile_values(tokens, output, [&](int index, int) {
    const F32 gate = activated(output.activation, load<F32>(products + index));
    return gate * load<F32>(products + index + kTileRows);
  });
}

// out = value(lanes), where lanes(array) loads the same places of any array.
template <class Value>
TOKENMILL_INLINE void map_lanes(int count, float* out, Value value) {
  for (int i = 0; i < count; i += kLanes) {
    const auto lanes = [&](const float* array) { return load_up_to(array + i, count - i); };
    store_up_to(out + i, value(lanes), count - i);
  }
}

inline void activate(Activation function, const float* x, int count, float before, float after,
                     float* out) {
  map_lanes(count, out, [&](auto lanes) { return activated(function, lanes(x) * before) * after; });
}

inline void gate(Activation function, const float* gates, const float* up, int count, float* out) {
  map_lanes(count, out, [&](auto lanes) { return activated(function, lanes(gates)) * lanes(up); });
}

// NaN stays NaN, since `min` and `max` then give their second argument.
inline void clamped_gate(ClampedGate how, const float* gates, const float* up, int count,
                         float* out) {
  const F32 limit = splat(how.limit);
  map_lanes(count, out, [&](auto lanes) {
    const F32 gate = activated(how.function, min(limit, lanes(gates) * how.factor));
    return gate * (max(-limit, min(limit, lanes(up) * how.factor)) + how.up_offset);
  });
}

inline void combine(Combination how, const float* a, const float* b, bool b_is_one_number,
                    int count, float* out) {
  map_lanes(count, out, [&](auto lanes) {
    const F32 first = lanes(a), second = b_is_one_number ? splat(*b) : lanes(b);
    if (how == Combination::multiply) return first * second;
    return how == Combination::add ? first + second : first - second;
  });
}

inline void add_product(const float* a, const float* b, bool b_is_one_number, int count,
                        float* sum) {
  map_lanes(count, sum, [&](auto lanes) {
    return fma(lanes(a), b_is_one_number ? splat(*b) : lanes(b), lanes(sum));
  });
}

inline void norm(const float* x, const float* weight, const float* bias, int count, float epsilon,
                 bool centers, float* out) {
  float mean = 0;
  if (centers) {
    F32 sums{};
    for (int i = 0; i < count; i += kLanes) sums += load_up_to(x + i, count - i);
    mean = sum_lanes(sums) / count;
  }
  F32 squares{};
  for (int i = 0; i < count; i += kLanes) {
    const F32 value = load_up_to(x + i, count - i, mean) - mean;
    squares = fma(value, value, squares);
  }
  const float factor = 1.0f / __builtin_sqrtf(sum_lanes(squares) / count + epsilon);
  map_lanes(count, out, [&](auto lanes) {
    F32 value = (lanes(x) - mean) * factor;
    if (weight) value *= lanes(weight);
    return bias ? value + lanes(bias) : value;
  });
}

// Element i is paired with element i + dim / 2, or else with its neighbour.
inline void rope(const float* head, const float* cosines, int dim, bool pairs_neighbours,
                 float* out) {
  const int half = dim / 2;
  const float* sines = cosines + half;
  if (pairs_neighbours) {
    for (int i = 0; i < half; ++i) {
      out[2 * i] = head[2 * i] * cosines[i] - head[2 * i + 1] * sines[i];
      out[2 * i + 1] = head[2 * i + 1] * cosines[i] + head[2 * i] * sines[i];
    }
    return;
  }
  const float* second = head + half;
  map_lanes(half, out, [&](auto lanes) {
    return lanes(head) * lanes(cosines) - lanes(second) * lanes(sines);
  });
  map_lanes(half, out + half, [&](auto lanes) {
    return lanes(second) * lanes(cosines) + lanes(head) * lanes(sines);
  });
}

}  // namespace tokenmill::TOKENMILL_ISA
