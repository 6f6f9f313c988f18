// Products of integer weights with activations quantized to int8.
#pragma once

#include <type_traits>

#include "kernels/codes.h"
#include "kernels/panel.h"
#include "simd/byte_dot.h"

namespace tokenmill::TOKENMILL_ISA {

// A dot product instruction is no faster with narrow codes, so it needs no second kernel.
using SmallLevels = Levels<ByteDot<8>::kRegistersUsed == 1 ? 8 : 5>;

// Few processors run the portable kernels, and browsers download theirs, so both are kept few.
constexpr bool kIsPortable = kVectorBytes == 16 && kRegisters == 16;

// A token's 32 inputs, for weights whose scale changes kSteps times within them.
template <int kSteps>
struct InputBlock {
  int8_t codes[kBlockColumns];
  float scale;
  int32_t starts[kSteps];  // take the middle of the weights' codes out of the integer sum
  float sums[kSteps];
};

// With Scaling::floats, each block of inputs has a scale, and each step's sum becomes a float. With
// Scaling::integers, the inputs of a whole stretch share one scale, as llama.cpp's Q8_K has it. The
// steps' sums are then multiplied by their sub-scales as integers, and converted once.
template <class Codes, int kStepColumns = kBlockColumns, Scaling kHow = Scaling::floats>
struct QuantizedMatrix {
  using Dot = ByteDot<Codes::kBits>;

  static constexpr Scaling kScaling = kHow;
  static constexpr int kStep = kStepColumns;
  static constexpr int kSteps = kBlockColumns / kStep;
  static constexpr int kStepQuads = kStep / 4;
  // Q4_K has offsets anyway, and its sums fit 16 bits as they are.
  static constexpr bool kCountsFromZero = kScaling == Scaling::integers && Codes::kBits == 4;
  static constexpr int kMiddle = kCountsFromZero ? 0 : 1 << (Codes::kBits - 1);
  static constexpr bool kHasLevels = Codes::kHasLevels;
  static_assert(kStepQuads <= Dot::kMostQuads);

  using Inputs = InputBlock<kSteps>;
  using StepScale = std::conditional_t<kScaling == Scaling::integers, I32, F32>;
  static constexpr int kBlockBytes = Codes::kStoredBits * kLineBytes;
  static constexpr int kPreparedBlockBytes = sizeof(Inputs);

  // Each token needs its integer sums in registers, for each of two vectors. Its other sums are
  // touched once a step, and may lie in memory.
  static constexpr int kGroupTokens =
      kIsPortable ? 2 : (kRegisters == 32 ? 8 : 6) / Dot::kRegistersUsed;
  // Up to so many tokens are multiplied with the codes as they are stored. Each count is a kernel
  // to compile, so the rare formats have only one.
  static constexpr bool kIsRare =
      kIsPortable || (kStep < kBlockColumns && kScaling == Scaling::floats);
  // With 512-bit VNNI, splitting nibbles for two groups costs less than storing them once.
  static constexpr bool kSplitsCheaply =
      kVectorBytes == 64 && ByteDot<8>::kRegistersUsed == 1 && Codes::kBits == 4;
  static constexpr int kPackedTokens =
      kIsRare ? 1 : (kSplitsCheaply ? 2 * kGroupTokens : 4 / Dot::kRegistersUsed);
  // For more tokens the codes are unpacked once, and widths that are summed alike share a kernel.
  using Unpacked =
      QuantizedMatrix<ByteCodes<kCountsFromZero ? 4 : Dot::kLikeBits>, kStep, kScaling>;
  static TOKENMILL_INLINE void unpack(Stretch& stretch) { unpack_codes<Codes>(stretch); }

  static constexpr int vectors_a_walk(int tokens) {
    // Without prefetches, memory keeps up only with a walk that reads each line whole.
    if (kIsWasm && tokens * Dot::kRegistersUsed == 1) return kTileRows / kLanes;
    return kLanes < kTileRows && tokens * Dot::kRegistersUsed <= 2 ? 2 : 1;
  }

  // [step][row] of the scales or the sub-scales, whichever the steps' sums are multiplied by.
  static TOKENMILL_INLINE const auto* step_scales(const Stretch& stretch) {
    if constexpr (kScaling == Scaling::integers) {
      return stretch.subscales;
    } else {
      return stretch.scales;
    }
  }

  // Laid out [block][token], so that the inner loop addresses every token from one pointer.
  static void prepare(const float* input, ptrdiff_t stride, int tokens, int columns, void* out) {
    constexpr int kScaleColumns = kScaling == Scaling::integers ? kStretchColumns : kBlockColumns;
    for (int token = 0; token < tokens; ++token, input += stride) {
      Inputs* block = static_cast<Inputs*>(out) + token;
      for (int first = 0; first < columns; first += kScaleColumns) {
        const int count = min(kScaleColumns, columns - first);
        const ByteScale scale = scale_of(input + first, count);
        for (int column = 0; column < count; column += kBlockColumns, block += tokens) {
          quantize(input + first + column, count - column, scale, *block);
        }
      }
    }
  }

  static TOKENMILL_INLINE ByteScale scale_of(const float* input, int count) {
    I32 largest_bits{};
    for (int column = 0; column < count; column += kLanes) {
      largest_bits = max(largest_bits, magnitude_bits(load_up_to(input + column, count - column)));
    }
    return ByteScale(max_lane(largest_bits));
  }

  static TOKENMILL_INLINE void quantize(const float* input, int count, ByteScale scale,
                                        Inputs& block) {
    alignas(64) int32_t codes[kBlockColumns];
    TOKENMILL_UNROLL
    for (int column = 0; column < kBlockColumns; column += kLanes) {
      const I32 rounded = scale.round(load_up_to(input + column, count - column));
      store(codes + column, rounded);
      store(block.codes + column, to_bytes(rounded));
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

  // Adds the products of a walk's rows of each tile, starting at `row`, to products[token][row].
  template <int kTokens, int kSums>
  static TOKENMILL_INLINE void multiply_lanes(Stretch& stretch, int row, const void* prepared,
                                              float* products) {
    const Inputs* inputs = static_cast<const Inputs*>(prepared);
    const Codes codes(stretch);
    const uint8_t* lanes[2] = {stretch.codes[0] + 4 * row, stretch.codes[1] + 4 * row};
    const auto* scales = step_scales(stretch)[0] + row;
    products += row;
    const auto product = [&](int t, int place) { return products + t * kPanelRows + place; };
    I32 total_memory[kTokens][kSums];
    auto* totals = total_memory;
    if constexpr (kScaling == Scaling::integers) {
      for_each_sum<kTokens, kSums>([&](int t, int sum, int) { totals[t][sum] = I32{}; });
    }
    WeightPrefetcher prefetcher = stretch.prefetcher;
    for (int blocks = stretch.blocks; blocks > 0; --blocks, inputs += kTokens) {
      TOKENMILL_UNROLL
      for (int step = 0; step < kSteps; ++step, scales += kPanelRows) {
        if constexpr (2 * kTokens * kSums * Dot::kRegistersUsed > kRegisters - 4) {
          kScaling == Scaling::integers ? keep_in_memory(totals) : keep_in_memory(products);
        }
        Dot dots[kTokens][kSums];
        multiply_step(codes, lanes, inputs, step, dots);
        StepScale own_scales[kSums];
        for_each_sum<1, kSums>(
            [&](int, int sum, int place) { own_scales[sum] = load<StepScale>(scales + place); });
        for_each_sum<kTokens, kSums>([&](int t, int sum, int place) {
          if constexpr (kScaling == Scaling::integers) {
            const I32 dot = dots[t][sum].finish_times(own_scales[sum]);
            totals[t][sum] = wrapping_sum(totals[t][sum], dot);
          } else {
            const F32 scale = own_scales[sum] * inputs[t].scale;
            const F32 dot = to_float(dots[t][sum].finish());
            store(product(t, place), fma(dot, scale, load<F32>(product(t, place))));
          }
        });
      }
      prefetcher.template advance<kTokens>();
      lanes[0] += kBlockBytes;
      lanes[1] += kBlockBytes;
    }
    stretch.prefetcher.next = prefetcher.next;
    stretch.prefetcher.goal = prefetcher.goal;
    if (kScaling == Scaling::floats && !stretch.has_offsets) return;

    inputs = static_cast<const Inputs*>(prepared);
    F32 sums[kTokens][kSums];
    for_each_sum<kTokens, kSums>([&](int t, int sum, int place) {
      sums[t][sum] = load<F32>(product(t, place));
      if constexpr (kScaling == Scaling::integers) {
        const F32 scale = load<F32>(stretch.superscales + row + place) * inputs[t].scale;
        sums[t][sum] = fma(to_float(totals[t][sum]), scale, sums[t][sum]);
      }
    });
    if (stretch.has_offsets) add_offsets(stretch, row, inputs, sums);
    for_each_sum<kTokens, kSums>(
        [&](int t, int sum, int place) { store(product(t, place), sums[t][sum]); });
  }

  // Hides where a pointer leads. Short of registers, the compiler would otherwise give them to the
  // sums that change once a step, and spill those that change all the time.
  template <class T>
  static TOKENMILL_INLINE void keep_in_memory(T*& pointer) {
    asm volatile("" : "+r"(pointer));
  }

  template <int kTokens, int kSums>
  static TOKENMILL_INLINE void multiply_step(const Codes& codes, const uint8_t* const (&lanes)[2],
                                             const Inputs* inputs, int step,
                                             Dot (&dots)[kTokens][kSums]) {
    constexpr int kVectors = kSums / 2;
    for_each_sum<kTokens, kSums>([&](int t, int sum, int) {
      dots[t][sum].start(kCountsFromZero ? 0 : inputs[t].starts[step]);
    });
    if constexpr (kIsWasm && kTokens == 1)
      return add_by_lines(codes, lanes, *inputs, step, dots[0]);
    TOKENMILL_UNROLL
    for (int quad = step * kStepQuads; quad < (step + 1) * kStepQuads; ++quad) {
      U32 weights[kSums];
      TOKENMILL_UNROLL
      for (int sum = 0; sum < kSums; ++sum) {
        weights[sum] = codes.quad(lanes[sum / kVectors] + sum % kVectors * kVectorBytes, quad);
      }
      TOKENMILL_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        const I32 bytes = splat(load<int32_t>(inputs[t].codes + 4 * quad));
        TOKENMILL_UNROLL
        for (int sum = 0; sum < kSums; ++sum) dots[t][sum].add(weights[sum], bytes);
      }
    }
  }

  // Uses both nibbles of a vector as soon as it is loaded, which leaves the registers to the sums.
  template <int kSums>
  static TOKENMILL_INLINE void add_by_lines(const Codes& codes, const uint8_t* const (&lanes)[2],
                                            const Inputs& input, int step, Dot (&dots)[kSums]) {
    constexpr int kVectors = kSums / 2;
    TOKENMILL_UNROLL
    for (int quad = step * kStepQuads; quad < (step + 1) * kStepQuads; quad += 2) {
      const I32 first = splat(load<int32_t>(input.codes + 4 * quad));
      const I32 second = splat(load<int32_t>(input.codes + 4 * quad + 4));
      TOKENMILL_UNROLL
      for (int sum = 0; sum < kSums; ++sum) {
        const uint8_t* own = lanes[sum / kVectors] + sum % kVectors * kVectorBytes;
        dots[sum].add(codes.quad(own, quad), first);
        dots[sum].add(codes.quad(own, quad + 1), second);
      }
    }
  }

  template <int kTokens, int kSums>
  static TOKENMILL_INLINE void add_offsets(const Stretch& stretch, int row, const Inputs* inputs,
                                           F32 (&sums)[kTokens][kSums]) {
    const float* offsets = stretch.offsets[0] + row;
    for (int block = 0; block < stretch.blocks; ++block, inputs += kTokens) {
      for (int step = 0; step < kSteps; ++step, offsets += kPanelRows) {
        for_each_sum<kTokens, kSums>([&](int t, int sum, int place) {
          sums[t][sum] = fma(load<F32>(offsets + place), splat(inputs[t].sums[step]), sums[t][sum]);
        });
      }
    }
  }

  // The weights of one input, for kLanes rows of the first tile. Needs Scaling::floats.
  static TOKENMILL_INLINE F32 read_column(const Stretch& stretch, int row, int column) {
    const uint8_t* lanes = stretch.codes[0] + column / kBlockColumns * kBlockBytes + 4 * row;
    const U32 quad = Codes(stretch).quad(lanes, column % kBlockColumns / 4);
    const I32 code = (I32)(quad >> (column % 4 * 8) & 0xff) - kMiddle;
    const F32 value = to_float(code) * load<F32>(stretch.scales[column / kStep] + row);
    return stretch.has_offsets ? value + load<F32>(stretch.offsets[column / kStep] + row) : value;
  }
};

}  // namespace tokenmill::TOKENMILL_ISA
