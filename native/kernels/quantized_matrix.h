// Products of integer weights with activations quantized to int8 per block of 32 inputs.
#pragma once

#include "kernels/scales.h"
#include "simd/byte_dot.h"

namespace tokenmill::TOKENMILL_ISA {

// A block is lines of 64 bytes. Each 32-bit lane of a line belongs to one row, and each of its
// bytes to one of four consecutive inputs: a "quad".
constexpr int kQuads = kBlockColumns / 4;
constexpr int kLineBytes = 4 * kTileRows;

// A plane has kBits of every code of a block, in kBits lines. Quads fill a byte from its low end.
template <int kBits, int kToBit = 0>
TOKENMILL_INLINE U32 plane_quad(const uint8_t* lanes, int quad) {
  constexpr uint32_t kMask = 0x01010101u * ((1 << kBits) - 1) << kToBit;
  const U32 word = load<U32>(lanes + quad * kBits / 8 * kLineBytes);
  const int shift = quad * kBits % 8 - kToBit;
  return (shift >= 0 ? word >> shift : word << -shift) & kMask;
}

// Codes of kLow + kHigh bits, as two planes.
template <int kLow, int kHigh = 0>
struct Planes {
  static constexpr int kStoredBits = kLow + kHigh;
  static constexpr int kBits = kStoredBits;
  static constexpr bool kHasLevels = false;

  explicit Planes(const Stretch&) {}
  TOKENMILL_INLINE U32 quad(const uint8_t* lanes, int index) const {
    const U32 low = plane_quad<kLow>(lanes, index);
    if constexpr (kHigh > 0) return low | plane_quad<kHigh, kLow>(lanes + kLow * kLineBytes, index);
    return low;
  }
};

// Four bits that choose one of 16 codes of kLevelBits.
template <int kLevelBits>
struct Levels {
  static constexpr int kStoredBits = 4;
  static constexpr int kBits = kLevelBits;
  static constexpr bool kHasLevels = true;

  explicit Levels(const Stretch& stretch)
      : table(load_byte_table(stretch.levels) - 0x01010101u * (128 - (1 << (kBits - 1)))) {}
  TOKENMILL_INLINE U32 quad(const uint8_t* lanes, int index) const {
    return look_up_bytes(table, plane_quad<4>(lanes, index));
  }
  U32 table;
};

// A dot product instruction is no faster with narrow codes, so it needs no second kernel.
using SmallLevels = Levels<ByteDot<8>::kRegistersUsed == 1 ? 8 : 5>;

template <class Codes, int kStepColumns = kBlockColumns>
struct QuantizedMatrix {
  using Dot = ByteDot<Codes::kBits>;

  static constexpr int kStep = kStepColumns;
  static constexpr int kSteps = kBlockColumns / kStep;
  static constexpr int kStepQuads = kStep / 4;
  static constexpr int kMiddle = 1 << (Codes::kBits - 1);
  static constexpr bool kHasLevels = Codes::kHasLevels;
  static_assert(kStepQuads <= Dot::kMostQuads);

  struct InputBlock {
    int8_t codes[kBlockColumns];
    float scale;
    int32_t starts[kSteps];  // take the middle of the weights' codes out of the integer sum
    float sums[kSteps];
  };

  static constexpr int kBlockBytes = Codes::kStoredBits * kLineBytes;
  static constexpr int kPreparedBlockBytes = sizeof(InputBlock);
  // Each token needs its integer sums in registers, for each of two vectors. The float sums are
  // touched once a step, so unpacking for more tokens at once is worth spilling a few of them.
  static constexpr int kGroupTokens =
      kRegisters == 32 ? 8 / Dot::kRegistersUsed : 6 / (1 + Dot::kRegistersUsed);

  static constexpr int vectors_a_walk(int) { return 1; }

  static TOKENMILL_INLINE void quantize(const float* input, int count, InputBlock& block) {
    constexpr int kVectors = kBlockColumns / kLanes;
    F32 values[kVectors];
    for (int v = 0; v < kVectors; ++v)
      values[v] = load_up_to(input + v * kLanes, count - v * kLanes);
    I32 largest_bits{};
    for (const F32& value : values) largest_bits = max(largest_bits, magnitude_bits(value));
    const ByteScale scale(max_lane(largest_bits));
    alignas(64) int32_t codes[kBlockColumns];
    for (int v = 0; v < kVectors; ++v) {
      const I32 rounded = scale.round(values[v]);
      store(codes + v * kLanes, rounded);
      store(block.codes + v * kLanes, to_bytes(rounded));
    }
    block.scale = scale.step;
    for (int step = 0; step < kSteps; ++step) {
      QuadSums sums{};
      for (int quad = 0; quad < kStepQuads; ++quad) {
        sums += load<QuadSums>(codes + step * kStep + 4 * quad);
      }
      block.starts[step] = Dot::start_for(sums);
      block.sums[step] = static_cast<int32_t>(sum_lanes(sums)) * scale.step;
    }
  }

  // Laid out [block][token], so that the inner loop addresses every token from one pointer.
  static void prepare(const float* input, ptrdiff_t stride, int tokens, int columns, void* out) {
    InputBlock* block = static_cast<InputBlock*>(out);
    for (int column = 0; column < columns; column += kBlockColumns) {
      for (int token = 0; token < tokens; ++token) {
        quantize(input + token * stride + column, columns - column, *block++);
      }
    }
  }

  // Adds the products of kLanes rows of each tile, starting at `row`.
  template <int kTokens>
  static TOKENMILL_INLINE void multiply_lanes(const Stretch& stretch, int row, const void* prepared,
                                              F32 (&sums)[kTokens][2]) {
    const InputBlock* inputs = static_cast<const InputBlock*>(prepared);
    const Codes codes(stretch);
    const uint8_t* lanes[2] = {stretch.codes[0] + 4 * row, stretch.codes[1] + 4 * row};
    const float* scales = stretch.scales[0] + row;
    for (int block = 0; block < stretch.blocks; ++block, inputs += kTokens) {
      TOKENMILL_UNROLL
      for (int step = 0; step < kSteps; ++step, scales += kPanelRows) {
        multiply_step(codes, lanes, scales, inputs, step, sums);
      }
      TOKENMILL_UNROLL
      for (int side = 0; side < 2; ++side) {
        prefetch_ahead<kBlockBytes, kTokens>(lanes[side]);
        lanes[side] += kBlockBytes;
      }
    }
    if (stretch.has_offsets)
      add_offsets(stretch, row, static_cast<const InputBlock*>(prepared), sums);
  }

  template <int kTokens>
  static TOKENMILL_INLINE void multiply_step(const Codes& codes, const uint8_t* const (&lanes)[2],
                                             const float* scales, const InputBlock* inputs,
                                             int step, F32 (&sums)[kTokens][2]) {
    Dot dots[kTokens][2];
    TOKENMILL_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      dots[t][0].start(inputs[t].starts[step]);
      dots[t][1].start(inputs[t].starts[step]);
    }
    TOKENMILL_UNROLL
    for (int quad = step * kStepQuads; quad < (step + 1) * kStepQuads; ++quad) {
      const U32 first = codes.quad(lanes[0], quad);
      const U32 second = codes.quad(lanes[1], quad);
      TOKENMILL_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        const I32 bytes = splat(load<int32_t>(inputs[t].codes + 4 * quad));
        dots[t][0].add(first, bytes);
        dots[t][1].add(second, bytes);
      }
    }
    TOKENMILL_UNROLL
    for (int side = 0; side < 2; ++side) {
      const F32 scale = load<F32>(scales + side * kTileRows);
      TOKENMILL_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        sums[t][side] =
            fma(to_float(dots[t][side].finish()), scale * inputs[t].scale, sums[t][side]);
      }
    }
  }

  template <int kTokens>
  static TOKENMILL_INLINE void add_offsets(const Stretch& stretch, int row,
                                           const InputBlock* inputs, F32 (&sums)[kTokens][2]) {
    const float* offsets = stretch.offsets[0] + row;
    for (int block = 0; block < stretch.blocks; ++block, inputs += kTokens) {
      for (int step = 0; step < kSteps; ++step, offsets += kPanelRows) {
        TOKENMILL_UNROLL
        for (int t = 0; t < kTokens; ++t) {
          const F32 sum = splat(inputs[t].sums[step]);
          sums[t][0] = fma(load<F32>(offsets), sum, sums[t][0]);
          sums[t][1] = fma(load<F32>(offsets + kTileRows), sum, sums[t][1]);
        }
      }
    }
  }

  // The weights of one input, for kLanes rows of the first tile.
  static TOKENMILL_INLINE F32 read_column(const Stretch& stretch, int row, int column) {
    const uint8_t* lanes = stretch.codes[0] + column / kBlockColumns * kBlockBytes + 4 * row;
    const U32 quad = Codes(stretch).quad(lanes, column % kBlockColumns / 4);
    const I32 code = (I32)(quad >> (column % 4 * 8) & 0xff) - kMiddle;
    const F32 value = to_float(code) * load<F32>(stretch.scales[column / kStep] + row);
    return stretch.has_offsets ? value + load<F32>(stretch.offsets[column / kStep] + row) : value;
  }
};

}  // namespace tokenmill::TOKENMILL_ISA
