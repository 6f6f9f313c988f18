// Kernels that treat each token's row alone.
#pragma once

#include "kernels/activations.h"

namespace tokenmill::TOKENMILL_ISA {

// out = value(lanes), where lanes(array) loads the same places of any array.
template <class Value>
TOKENMILL_INLINE void map_lanes(int count, float* out, Value value) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    store(out + i, value([i](const float* array) { return load<F32>(array + i); }));
  }
  if (i == count) return;
  const auto rest = [=](const float* array) { return load_up_to(array + i, count - i); };
  store_up_to(out + i, value(rest), count - i);
}

// Stores value(lanes, a token's products), plus the residual. `output` is a copy, which no store
// can alias.
template <class Value>
TOKENMILL_INLINE void store_tile_values(const float* products, int tokens, const TileOutput output,
                                        Value value) {
  const auto store_columns = [&](int columns) {
    for (int t = 0; t < tokens; ++t) {
      map_lanes(columns, output.out + t * output.out_stride, [&](auto lanes) {
        const F32 own = value(lanes, products + t * kPanelRows);
        return output.residual ? own + lanes(output.residual + t * output.residual_stride) : own;
      });
    }
  };
  // With a constant width, the loop over a token's columns vanishes.
  if (output.columns == kTileRows) return store_columns(kTileRows);
  store_columns(output.columns);
}

TOKENMILL_FLATTEN void store_tile(const float* products, int tokens, const TileOutput& output) {
  with_activation(output.activation, [&, bias = output.bias](auto activate) {
    store_tile_values(products, tokens, output, [&](auto lanes, const float* own) {
      return activate(bias ? lanes(own) + lanes(bias) : lanes(own));
    });
  });
}

TOKENMILL_FLATTEN void store_gated(const float* products, int tokens, const TileOutput& output) {
  with_activation(output.activation, [&](auto activate) {
    store_tile_values(products, tokens, output, [&](auto lanes, const float* own) {
      return activate(lanes(own)) * lanes(own + kTileRows);
    });
  });
}

TOKENMILL_FLATTEN void activate(Activation function, const float* x, int count, float before,
                                float after, float* out) {
  with_activation(function, [&](auto activate) {
    map_lanes(count, out, [&](auto lanes) { return activate(lanes(x) * before) * after; });
  });
}

TOKENMILL_FLATTEN void gate(Activation function, const float* gates, const float* up, int count,
                            float* out) {
  with_activation(function, [&](auto activate) {
    map_lanes(count, out, [&](auto lanes) { return activate(lanes(gates)) * lanes(up); });
  });
}

// NaN stays NaN, since `min` and `max` then give their second argument.
TOKENMILL_FLATTEN void clamped_gate(ClampedGate how, const float* gates, const float* up, int count,
                                    float* out) {
  const F32 limit = splat(how.limit);
  map_lanes(count, out, [&](auto lanes) {
    const F32 gate = activated(how.function, min(limit, lanes(gates) * how.factor));
    return gate * (max(-limit, min(limit, lanes(up) * how.factor)) + how.up_offset);
  });
}

TOKENMILL_FLATTEN void combine(Combination how, const float* a, const float* b,
                               bool b_is_one_number, int count, float* out) {
  map_lanes(count, out, [&](auto lanes) {
    const F32 first = lanes(a), second = b_is_one_number ? splat(*b) : lanes(b);
    if (how == Combination::multiply) return first * second;
    return how == Combination::add ? first + second : first - second;
  });
}

TOKENMILL_FLATTEN void add_product(const float* a, const float* b, bool b_is_one_number, int count,
                                   float* sum) {
  map_lanes(count, sum, [&](auto lanes) {
    return fma(lanes(a), b_is_one_number ? splat(*b) : lanes(b), lanes(sum));
  });
}

TOKENMILL_FLATTEN void add_taps(const float* start, const float* const* rows,
                                Strided<const float> weights, int taps, int count, float* out) {
  with_constant<kTapsAtOnce>(taps, [&](auto constant) {
    constexpr int kTaps = decltype(constant)::value;
    const float* own_rows[kTaps];  // A copy, which no store can alias.
    for (int tap = 0; tap < kTaps; ++tap) own_rows[tap] = rows[tap];
    map_lanes(count, out, [=](auto lanes) {
      F32 sum = lanes(start);
      for (int tap = 0; tap < kTaps; ++tap)
        sum = fma(lanes(own_rows[tap]), lanes(weights[tap]), sum);
      return sum;
    });
  });
}

// Sums with add(values, sum), in four chains so that no addition waits for the one before. `filler`
// must add nothing.
template <class Add>
TOKENMILL_INLINE float accumulate(const float* x, int count, float filler, Add add) {
  constexpr int kChains = 4;
  F32 sums[kChains] = {};
  int i = 0;
  for (; i + kChains * kLanes <= count; i += kChains * kLanes) {
    TOKENMILL_UNROLL
    for (int chain = 0; chain < kChains; ++chain) {
      sums[chain] = add(load<F32>(x + i + chain * kLanes), sums[chain]);
    }
  }
  for (; i < count; i += kLanes) sums[0] = add(load_up_to(x + i, count - i, filler), sums[0]);
  return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

TOKENMILL_FLATTEN void norm(const float* x, const float* weight, const float* bias, int count,
                            float epsilon, bool centers, float* out) {
  const auto add = [](F32 value, F32 sum) { return sum + value; };
  const float mean = centers ? accumulate(x, count, 0, add) / count : 0;
  const float squares = accumulate(
      x, count, mean, [&](F32 value, F32 sum) { return fma(value - mean, value - mean, sum); });
  const float factor = 1.0f / __builtin_sqrtf(squares / count + epsilon);
  map_lanes(count, out, [&](auto lanes) {
    F32 value = (lanes(x) - mean) * factor;
    if (weight) value *= lanes(weight);
    return bias ? value + lanes(bias) : value;
  });
}

// Element i is paired with element i + dim / 2, or else with its neighbour.
TOKENMILL_FLATTEN void rope(const float* head, const float* cosines, int dim, bool pairs_neighbours,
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
