// Products of float weights with float32 activations. A block is [column][16 rows].
#pragma once

#include "kernels/panel.h"

namespace tokenmill::TOKENMILL_ISA {

template <int kTokens>
void transpose(const float* rows, ptrdiff_t stride, int columns, float* __restrict out) {
  int column = 0;
  // The compiler would call memcpy for one row, which is very slow on Zen 3 at some alignments.
  for (; kTokens == 1 && column + kLanes <= columns; column += kLanes, out += kLanes) {
    F32 values = load<F32>(rows + column);
    keep_in_register(values);
    store(out, values);
  }
  for (; column < columns; ++column) {
    TOKENMILL_UNROLL
    for (int token = 0; token < kTokens; ++token) *out++ = rows[token * stride + column];
  }
}

template <class Element>
struct FloatMatrix {
  static constexpr bool kScaled = Element::kBytes == 1;
  static constexpr int kStep = kScaled ? kBlockColumns : 0;
  static constexpr Scaling kScaling = Scaling::floats;
  static constexpr int kMiddle = 0;
  static constexpr bool kHasLevels = false;
  static constexpr int kColumnBytes = kTileRows * Element::kBytes;
  static constexpr int kBlockBytes = kBlockColumns * kColumnBytes;
  static constexpr int kPreparedBlockBytes = kBlockColumns * sizeof(float);
  static constexpr int kGroupTokens = kRegisters == 32 ? 12 : kScaled ? 5 : 6;
  // Floats are always multiplied as they are stored.
  static constexpr int kPackedTokens = kGroupTokens;
  using Unpacked = FloatMatrix;
  static TOKENMILL_INLINE void unpack(Stretch&) {}

  // Only the first walk reads from memory, which then idles. With few tokens, the two sums of each
  // would also wait on the latency of their additions.
  static constexpr int vectors_a_walk(int tokens) {
    return kLanes < kTileRows && tokens <= 2 ? 2 : 1;
  }

  // Laid out [column][token]: rows a power of two apart would evict each other from the cache.
  static void prepare(const float* input, ptrdiff_t stride, int tokens, int columns, void* out) {
    float* prepared = static_cast<float*>(out);
    with_constant<kGroupTokens>(
        tokens, [&](auto count) { transpose<count.value>(input, stride, columns, prepared); });
    const int padding = -columns & (kBlockColumns - 1);
    __builtin_memset(prepared + columns * tokens, 0, padding * tokens * sizeof(float));
  }

  static TOKENMILL_INLINE F32 scale(const Stretch& stretch, int block, int side, int row) {
    if constexpr (kScaled) {
      return load<F32>(stretch.scales[block] + side * kTileRows + row) * Element::kFactor;
    }
    return splat(1.0f);
  }

  static TOKENMILL_INLINE F32 weights(const uint8_t* column, int row, F32 scale) {
    const F32 values = Element::widen(column + row * Element::kBytes);
    return kScaled ? values * scale : values;
  }

  // Adds the products of a walk's rows of each tile, starting at `row`, to products[token][row].
  template <int kTokens, int kSums>
  static TOKENMILL_INLINE void multiply_lanes(const Stretch& stretch, int row, const void* prepared,
                                              float* products) {
    const auto product = [&](int t, int place) { return products + t * kPanelRows + row + place; };
    F32 sums[kTokens][kSums];
    for_each_sum<kTokens, kSums>(
        [&](int t, int sum, int place) { sums[t][sum] = load<F32>(product(t, place)); });
    const float* inputs = static_cast<const float*>(prepared);
    const uint8_t* codes[2] = {stretch.codes[0], stretch.codes[1]};
    constexpr int kLineColumns = kCacheLine / kColumnBytes;
    constexpr int kVectors = kSums / 2;
    for (int block = 0; block < stretch.blocks; ++block) {
      F32 scales[kSums];
      TOKENMILL_UNROLL
      for (int sum = 0; sum < kSums; ++sum) {
        scales[sum] = scale(stretch, block, sum / kVectors, row + sum % kVectors * kLanes);
      }
      for (int line = 0; line < kBlockBytes / kCacheLine; ++line) {
        prefetch_ahead<kCacheLine, kTokens>(codes[0]);
        prefetch_ahead<kCacheLine, kTokens>(codes[1]);
        for (int column = 0; column < kLineColumns; ++column, inputs += kTokens) {
          TOKENMILL_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            const F32 first = weights(codes[0], row + v * kLanes, scales[v]);
            const F32 second = weights(codes[1], row + v * kLanes, scales[kVectors + v]);
            TOKENMILL_UNROLL
            for (int t = 0; t < kTokens; ++t) {
              sums[t][v] = fma(first, splat(inputs[t]), sums[t][v]);
              sums[t][kVectors + v] = fma(second, splat(inputs[t]), sums[t][kVectors + v]);
            }
          }
          codes[0] += kColumnBytes;
          codes[1] += kColumnBytes;
        }
      }
    }
    for_each_sum<kTokens, kSums>(
        [&](int t, int sum, int place) { store(product(t, place), sums[t][sum]); });
  }

  // The weights of one input, for kLanes rows of the first tile.
  static TOKENMILL_INLINE F32 read_column(const Stretch& stretch, int row, int column) {
    return weights(stretch.codes[0] + column * kColumnBytes, row,
                   scale(stretch, column / kBlockColumns, 0, row));
  }
};

}  // namespace tokenmill::TOKENMILL_ISA
