// Products of integer weights with activations quantized to int8 per block of 32 inputs.
#pragma once

#include "kernels/kernels.h"
#include "kernels/streaming.h"
#include "simd/byte_dot.h"

namespace tokenmill::TOKENMILL_ISA {

// A block is lines of 64 bytes, then 16 half-float scales. Each 32-bit lane of a line holds four
// consecutive inputs of one row: a "quad".
constexpr int kQuads = kBlockColumns / 4;
constexpr int kLineBytes = 4 * kTileRows;

struct Q8 {
  static constexpr int kBits = 8;
  static constexpr int kZero = 128;
  static TOKENMILL_INLINE U32 quad(const uint8_t* lanes, int index) {
    return load<U32>(lanes + index * kLineBytes);
  }
};

// Even quads are the low nibbles of a line, and odd quads the high ones.
struct Q4 {
  static constexpr int kBits = 4;
  static constexpr int kZero = 8;
  static TOKENMILL_INLINE U32 quad(const uint8_t* lanes, int index) {
    return load<U32>(lanes + index / 2 * kLineBytes) >> (index % 2 * 4) & 0x0f0f0f0f;
  }
};

struct InputBlock {
  int8_t codes[kBlockColumns];
  float scale;
  int32_t offset;  // takes the weights' zero point out of the integer sum
};

template <class Format>
struct QuantizedMatrix {
  using Dot = ByteDot<Format::kBits>;

  static constexpr int kCodeBytes = kTileRows * kBlockColumns * Format::kBits / 8;
  static constexpr int kBlockBytes = kCodeBytes + 2 * kTileRows;
  static constexpr int kPreparedBlockBytes = sizeof(InputBlock);
  // Each token needs a float sum and an integer sum in registers for each of two vectors.
  static constexpr int kGroupTokens = (kRegisters == 32 ? 12 : 6) / (1 + Dot::kRegistersUsed);

  static TOKENMILL_INLINE void quantize(const float* input, int count, InputBlock& block) {
    constexpr int kVectors = kBlockColumns / kLanes;
    F32 values[kVectors];
    I32 largest_bits{};
    for (int v = 0; v < kVectors; ++v) {
      values[v] = load_up_to(input + v * kLanes, count - v * kLanes);
      // Compared as integers, a NaN beats every number, and so reaches the result by the scale.
      largest_bits = max(largest_bits, (I32)abs(values[v]));
    }
    const int32_t bits = max_lane(largest_bits);
    const float largest = load<float>(&bits);
    const float factor = largest > 1e-30f ? 127.0f / largest : 0.0f;
    U32 sum{};
    for (int v = 0; v < kVectors; ++v) {
      const I32 codes = round_to_int(values[v] * factor);
      store(block.codes + v * kLanes, to_bytes(codes));
      sum += (U32)codes;
    }
    block.scale = largest / 127.0f;
    block.offset = static_cast<int32_t>(0u - Format::kZero * sum_lanes(sum));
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

  // Multiplies kLanes rows of each tile, starting at `row`.
  template <int kTokens>
  static void multiply_lanes(const uint8_t* first_tile, const uint8_t* second_tile, int row,
                             int blocks, const void* prepared, float* products) {
    const InputBlock* inputs = static_cast<const InputBlock*>(prepared);
    const uint8_t* tiles[2] = {first_tile, second_tile};
    F32 sums[kTokens][2] = {};
    for (int block = 0; block < blocks; ++block, inputs += kTokens) {
      Dot dots[kTokens][2];
      TOKENMILL_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        dots[t][0].start(inputs[t].offset);
        dots[t][1].start(inputs[t].offset);
      }
      TOKENMILL_UNROLL
      for (int quad = 0; quad < kQuads; ++quad) {
        const U32 first = Format::quad(tiles[0] + 4 * row, quad);
        const U32 second = Format::quad(tiles[1] + 4 * row, quad);
        TOKENMILL_UNROLL
        for (int t = 0; t < kTokens; ++t) {
          const I32 bytes = splat(load<int32_t>(inputs[t].codes + 4 * quad));
          dots[t][0].add(first, bytes);
          dots[t][1].add(second, bytes);
        }
      }
      TOKENMILL_UNROLL
      for (int side = 0; side < 2; ++side) {
        const F32 scales = load_f16(tiles[side] + kCodeBytes + 2 * row);
        TOKENMILL_UNROLL
        for (int t = 0; t < kTokens; ++t) {
          const F32 dot = to_float(dots[t][side].finish(inputs[t].offset));
          sums[t][side] = fma(dot, scales * inputs[t].scale, sums[t][side]);
        }
        prefetch_ahead<kBlockBytes, kTokens>(tiles[side]);
        tiles[side] += kBlockBytes;
      }
    }
    store_panel_lanes<kTokens>(sums, products + row);
  }

  static void read_row(const uint8_t* tile, int row, int columns, float* out) {
    const int first_row = row / kLanes * kLanes;
    const int lane = row % kLanes;
    for (int column = 0; column < columns; ++column) {
      const uint8_t* block = tile + column / kBlockColumns * kBlockBytes;
      const uint32_t quad = Format::quad(block + 4 * first_row, column % kBlockColumns / 4)[lane];
      const int code = quad >> (column % 4 * 8) & 0xff;
      out[column] = (code - Format::kZero) * load_f16(block + kCodeBytes + 2 * first_row)[lane];
    }
  }
};

}  // namespace tokenmill::TOKENMILL_ISA
