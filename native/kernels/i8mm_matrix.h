// Products of integer weights with many tokens, on Arm's i8mm. One instruction multiplies 8 inputs
// of two tokens with those of two rows, and its sums are [token][row].
#pragma once

#include "kernels/many_tokens.h"
#include "simd/i8mm.h"

namespace tokenmill::TOKENMILL_ISA {

template <class Codes, int kStep, Scaling kScaling>
class I8mmProduct {
 public:
  using Matrix = QuantizedMatrix<Codes, kStep, kScaling>;
  static constexpr int kTokens = 4;
  static constexpr int kFewestTokens = 8;
  static constexpr int kPrefetchSteps = 4;

  void take_weights(const Stretch& stretch) {
    const Codes codes(stretch);
    for (int row = 0; row < kPanelRows; row += kLanes) {
      const uint8_t* lanes = stretch.codes[row / kTileRows] + row % kTileRows * 4;
      for (int block = 0; block < stretch.blocks; ++block, lanes += Matrix::kBlockBytes) {
        U32 quads[kQuads];
        TOKENMILL_UNROLL
        for (int quad = 0; quad < kQuads; ++quad) {
          quads[quad] = centered<Matrix>(codes.quad(lanes, quad));
        }
        TOKENMILL_UNROLL
        for (int octet = 0; octet < kOctets; ++octet) {
          I32* pairs = weights_[row / kWalkRows][block][octet] + row % kWalkRows / 2;
          pairs[0] = (I32)zip_low_lanes(quads[2 * octet], quads[2 * octet + 1]);
          pairs[1] = (I32)zip_high_lanes(quads[2 * octet], quads[2 * octet + 1]);
        }
      }
    }
  }

  void multiply(Stretch& stretch, const TokenInputs<typename Matrix::Inputs>* inputs, int count,
                float* products) {
    with_constant<kTokenPairs>((count + 1) / 2, [&](auto pairs) {
      for (int pair = 0; pair < pairs.value; ++pair) {
        gather(pair, inputs[2 * pair], inputs[second_of(pair, count)], stretch.blocks);
      }
      for (int row = 0; row < kPanelRows; row += kWalkRows) {
        walk<pairs.value>(stretch, row, count, products);
        stretch.prefetcher.advance<kFewestTokens>();
      }
    });
    if (kScaling == Scaling::floats && !stretch.has_offsets) return;
    for (int token = 0; token < count; ++token) {
      const auto total_at = [&](int row) { return load<I32>(totals_ + token * kPanelRows + row); };
      finish_token<Matrix>(stretch, inputs[token], total_at, products + token * kPanelRows);
    }
  }

 private:
  using Sum = typename Matrix::StepScale;

  static constexpr int kOctets = kBlockColumns / 8;
  static constexpr int kWalkRows = kPanelRows / kPrefetchSteps;
  static constexpr int kRowPairs = kWalkRows / 2;
  static constexpr int kTokenPairs = kTokens / 2;

  // A last token without a partner is paired with itself.
  static TOKENMILL_INLINE int second_of(int pair, int count) {
    return min(2 * pair + 1, count - 1);
  }

  TOKENMILL_INLINE void gather(int pair, TokenInputs<typename Matrix::Inputs> first,
                               TokenInputs<typename Matrix::Inputs> second, int blocks) {
    for (int block = 0; block < blocks; ++block) {
      TOKENMILL_UNROLL
      for (int octet = 0; octet < kOctets; octet += 2) {
        const I32 a = load<I32>(first[block].codes + 8 * octet);
        const I32 b = load<I32>(second[block].codes + 8 * octet);
        inputs_[block][octet][pair] = low_halves(a, b);
        inputs_[block][octet + 1][pair] = high_halves(a, b);
      }
      if constexpr (kScaling == Scaling::floats) {
        input_scales_[block][pair] =
            low_halves(splat(first[block].scale), splat(second[block].scale));
      }
    }
  }

  // Adds floats to `products`, or writes integer totals to `totals_`.
  template <int kPairs>
  TOKENMILL_INLINE void walk(const Stretch& stretch, int row, int count, float* products) {
    Sum sums[kPairs][kRowPairs] = {};
    // Calls body(two vectors of sums, the place of their four rows for each of their two tokens).
    const auto for_each_square = [&](auto body) {
      TOKENMILL_UNROLL
      for (int pair = 0; pair < kPairs; ++pair) {
        TOKENMILL_UNROLL
        for (int r = 0; r < kRowPairs; r += 2) {
          body(sums[pair][r], sums[pair][r + 1], 2 * pair * kPanelRows + row + 2 * r,
               second_of(pair, count) * kPanelRows + row + 2 * r);
        }
      }
    };
    if constexpr (kScaling == Scaling::floats) {
      for_each_square([&](F32& low, F32& high, int first, int second) {
        low = low_halves(load<F32>(products + first), load<F32>(products + second));
        high = high_halves(load<F32>(products + first), load<F32>(products + second));
      });
    }
    for (int block = 0; block < stretch.blocks; ++block) {
      TOKENMILL_UNROLL
      for (int step = 0; step < Matrix::kSteps; ++step) add_step(stretch, row, block, step, sums);
    }
    const auto store_sums = [&](auto* out) {
      for_each_square([&](Sum low, Sum high, int first, int second) {
        store(out + first, low_halves(low, high));
        store(out + second, high_halves(low, high));
      });
    };
    kScaling == Scaling::floats ? store_sums(products) : store_sums(totals_);
  }

  template <int kPairs>
  TOKENMILL_INLINE void add_step(const Stretch& stretch, int row, int block, int step,
                                 Sum (&sums)[kPairs][kRowPairs]) const {
    constexpr int kStepOctets = kStep / 8;
    const auto* scales = Matrix::step_scales(stretch)[block * Matrix::kSteps + step] + row;
    TOKENMILL_UNROLL
    for (int r = 0; r < kRowPairs; ++r) {
      const I32 scale = load_half_twice(scales + 2 * r);
      TOKENMILL_UNROLL
      for (int pair = 0; pair < kPairs; ++pair) {
        I32 dots{};
        TOKENMILL_UNROLL
        for (int octet = step * kStepOctets; octet < (step + 1) * kStepOctets; ++octet) {
          dots = byte_matrix_product(dots, inputs_[block][octet][pair],
                                     weights_[row / kWalkRows][block][octet][r]);
        }
        Sum& sum = sums[pair][r];
        if constexpr (kScaling == Scaling::integers) {
          sum += dots * scale;
        } else {
          sum = fma(to_float(dots), (F32)scale * input_scales_[block][pair], sum);
        }
      }
    }
  }

  I32 weights_[kPanelRows / kWalkRows][kStretchBlocks][kOctets][kRowPairs];
  I32 inputs_[kStretchBlocks][kOctets][kTokenPairs];
  F32 input_scales_[kStretchBlocks][kTokenPairs];
  int32_t totals_[kTokens * kPanelRows];
};

}  // namespace tokenmill::TOKENMILL_ISA
