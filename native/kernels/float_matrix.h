// Products of 16-bit or 32-bit float weights with float32 activations.
#pragma once

#include "kernels/kernels.h"
#include "kernels/streaming.h"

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
  static TOKENMILL_INLINE F32 widen(const uint8_t* from) { return load_bf16(from); }
};

// A tile is [column][16 rows].
template <class Element>
struct FloatMatrix {
  static constexpr int kColumnBytes = kTileRows * Element::kBytes;
  static constexpr int kBlockBytes = kBlockColumns * kColumnBytes;
  static constexpr int kPreparedBlockBytes = kBlockColumns * sizeof(float);
  static constexpr int kGroupTokens = kRegisters == 32 ? 12 : 6;

  // Laid out [column][token]: rows a power of two apart would evict each other from the cache.
  static void prepare(const float* input, ptrdiff_t stride, int tokens, int columns, void* out) {
    float* prepared = static_cast<float*>(out);
    for (int column = 0; column < columns || column % kBlockColumns != 0; ++column) {
      for (int token = 0; token < tokens; ++token) {
        *prepared++ = column < columns ? input[token * stride + column] : 0.0f;
      }
    }
  }

  // Multiplies kLanes rows of each tile, starting at `row`.
  template <int kTokens>
  static void multiply_lanes(const uint8_t* first_tile, const uint8_t* second_tile, int row,
                             int blocks, const void* prepared, float* products) {
    const float* inputs = static_cast<const float*>(prepared);
    F32 sums[kTokens][2] = {};
    for (int column = 0; column < blocks * kBlockColumns; ++column, inputs += kTokens) {
      const F32 first = Element::widen(first_tile + row * Element::kBytes);
      const F32 second = Element::widen(second_tile + row * Element::kBytes);
      TOKENMILL_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        sums[t][0] = fma(first, splat(inputs[t]), sums[t][0]);
        sums[t][1] = fma(second, splat(inputs[t]), sums[t][1]);
      }
      prefetch_ahead<kColumnBytes, kTokens>(first_tile);
      prefetch_ahead<kColumnBytes, kTokens>(second_tile);
      first_tile += kColumnBytes;
      second_tile += kColumnBytes;
    }
    store_panel_lanes<kTokens>(sums, products + row);
  }

  static void read_row(const uint8_t* tile, int row, int columns, float* out) {
    const uint8_t* lanes = tile + row / kLanes * kLanes * Element::kBytes;
    for (int column = 0; column < columns; ++column) {
      out[column] = Element::widen(lanes + column * kColumnBytes)[row % kLanes];
    }
  }
};

}  // namespace tokenmill::TOKENMILL_ISA
