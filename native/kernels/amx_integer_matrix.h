// Products of integer weights with many tokens, on AMX. A block's quads are rows of a register.
#pragma once

#include "kernels/amx_registers.h"
#include "kernels/many_tokens.h"

namespace tokenmill::TOKENMILL_ISA {

// Calls body(side, block, the block's quads).
template <class Codes, class Body>
TOKENMILL_INLINE void for_each_block(const Stretch& stretch, Body body) {
  const Codes codes(stretch);
  for (int side = 0; side < 2; ++side) {
    const uint8_t* lanes = stretch.codes[side];
    for (int block = 0; block < stretch.blocks; ++block, lanes += Codes::kStoredBits * kLineBytes) {
      U32 quads[kQuads];
      TOKENMILL_UNROLL
      for (int quad = 0; quad < kQuads; ++quad) quads[quad] = codes.quad(lanes, quad);
      body(side, block, quads);
    }
  }
}

// Tokens' codes as [pair of blocks][token][64 inputs], which a register loads in whole lines.
template <int kTokens>
class AmxInputs {
 public:
  // Rows past the last token keep what they held, and their sums are not read.
  template <class Inputs>
  TOKENMILL_INLINE void gather(const TokenInputs<Inputs>* inputs, int count, int blocks) {
    for (int token = 0; token < count; ++token) {
      const TokenInputs<Inputs> own = inputs[token];
      TOKENMILL_UNROLL
      for (int block = 0; block < kStretchBlocks; ++block) {
        store(at(block, token), block < blocks ? load<BlockCodes>(own[block].codes) : BlockCodes{});
      }
    }
  }

  TOKENMILL_INLINE int8_t* at(int block, int token) {
    return codes_[block / 2][token] + block % 2 * kBlockColumns;
  }

 private:
  typedef int8_t BlockCodes __attribute__((vector_size(kBlockColumns)));

  alignas(64) int8_t codes_[kStretchBlocks / 2][kTokens][kTmmRowBytes];
};

// For Scaling::integers. Each code is multiplied by its sub-scale beforehand, and the 16-bit result
// is split into a low and a high byte. So sums stay in the registers for a whole stretch.
template <class Codes, int kStep>
class AmxSubscaled {
 public:
  using Matrix = QuantizedMatrix<Codes, kStep, Scaling::integers>;
  static constexpr int kTokens = 2 * kTmmRows;
  static constexpr int kFewestTokens = 24;
  static constexpr int kPrefetchSteps = kStretchBlocks;

  AmxSubscaled() { shapes_.set(kTmmRows, kTmmRowBytes); }

  void take_weights(const Stretch& stretch) {
    for_each_block<Codes>(stretch, [&](int side, int block, const U32* quads) {
      TOKENMILL_UNROLL
      for (int step = 0; step < Matrix::kSteps; ++step) {
        const int32_t* scales = stretch.subscales[block * Matrix::kSteps + step] + side * kTileRows;
        const int quad = step * Matrix::kStepQuads;
        fold(quads + quad, load<U32>(scales), side, block * kQuads + quad);
      }
    });
  }

  void multiply(Stretch& stretch, const TokenInputs<typename Matrix::Inputs>* inputs, int count,
                float* products) {
    inputs_.gather(inputs, count, stretch.blocks);
    with_constant<2>(count > kTmmRows ? 2 : 1, [&](auto sets) {
      for (int side = 0; side < 2; ++side) multiply_side<sets.value>(stretch, side);
    });
    for (int token = 0; token < count; ++token) {
      const auto total_at = [&](int row) {
        const auto& sums = sums_[row / kTileRows];
        return (I32)(load<U32>(sums[kLow][token]) + (load<U32>(sums[kHigh][token]) << 8));
      };
      finish_token<Matrix>(stretch, inputs[token], total_at, products + token * kPanelRows);
    }
  }

 private:
  static constexpr int kLow = 0, kHigh = 1;

  // Folds the sub-scales of one step, which fit signed bytes, into its quads.
  TOKENMILL_INLINE void fold(const U32* quads, U32 scales, int side, int line) {
    const U16 for_even = (U16)((scales & 0xff) | (scales & 0xff) << 16);
    const U16 for_odd = for_even << 8;
    const U16 middle = (U16)multiply_byte_pairs(U32{} + 0x10001 * Matrix::kMiddle, (I32)for_even);
    TOKENMILL_UNROLL
    for (int quad = 0; quad < Matrix::kStepQuads; ++quad) {
      U16 even = (U16)multiply_byte_pairs(quads[quad], (I32)for_even);
      U16 odd = (U16)multiply_byte_pairs(quads[quad], (I32)for_odd);
      if constexpr (Matrix::kMiddle != 0) {
        even -= middle;
        odd -= middle;
      }
      store(planes_[side][kLow][line + quad], ((U32)even & 0x00ff00ff) | (U32)(odd << 8));
      store(planes_[side][kHigh][line + quad], (U32)(even >> 8) | ((U32)odd & 0xff00ff00));
    }
  }

  template <int kSets>
  TOKENMILL_INLINE void multiply_side(Stretch& stretch, int side) {
    for_sets<kSets>([](auto set) {
      TmmSums<set.value, kLow>::zero();
      TmmSums<set.value, kHigh>::zero();
    });
    for (int block = 0; block < stretch.blocks; block += 2) {
      TmmWeights<kLow>::load(planes_[side][kLow][block * kQuads], kLineBytes);
      TmmWeights<kHigh>::load(planes_[side][kHigh][block * kQuads], kLineBytes);
      for_sets<kSets>([&](auto set) {
        using Inputs = TmmInputs<set.value>;
        Inputs::load(inputs_.at(block, set.value * kTmmRows), kTmmRowBytes);
        TmmSums<set.value, kLow>::add_unsigned_product(Inputs{}, TmmWeights<kLow>{});
        TmmSums<set.value, kHigh>::add_byte_product(Inputs{}, TmmWeights<kHigh>{});
      });
      stretch.prefetcher.advance<kTokens>();
    }
    for_sets<kSets>([&](auto set) {
      TmmSums<set.value, kLow>::store(sums_[side][kLow][set.value * kTmmRows], kTmmRowBytes);
      TmmSums<set.value, kHigh>::store(sums_[side][kHigh][set.value * kTmmRows], kTmmRowBytes);
    });
  }

  TmmShapes shapes_;
  AmxInputs<kTokens> inputs_;
  alignas(64) uint8_t planes_[2][2][kStretchBlocks * kQuads][kLineBytes];  // [side][low or high]
  alignas(64) int32_t sums_[2][2][kTokens][kTileRows];                     // the same
};

// For Scaling::floats with one scale in a block. Each block's sums leave the registers to be
// scaled, so even and odd blocks take turns in the two sets of registers.
template <class Codes>
class AmxBlockScaled {
 public:
  using Matrix = QuantizedMatrix<Codes>;
  static constexpr int kTokens = kTmmRows;
  static constexpr int kFewestTokens = kTmmRows;
  static constexpr int kPrefetchSteps = kStretchBlocks;

  AmxBlockScaled() { shapes_.set(kTmmRows, kBlockColumns); }

  void take_weights(const Stretch& stretch) {
    for_each_block<Codes>(stretch, [&](int side, int block, const U32* quads) {
      TOKENMILL_UNROLL
      for (int quad = 0; quad < kQuads; ++quad) {
        store(weights_[block][side][quad], centered<Matrix>(quads[quad]));
      }
    });
  }

  // While AMX multiplies one block, the one before is stored, and the one before that is scaled.
  void multiply(Stretch& stretch, const TokenInputs<typename Matrix::Inputs>* inputs, int count,
                float* products) {
    const int blocks = stretch.blocks;
    inputs_.gather(inputs, count, blocks);
    for (int block = 0; block < blocks + 2; ++block) {
      with_constant<2>(block % 2 + 1, [&](auto turn) {
        constexpr int kSet = turn.value - 1;
        if (block < blocks) multiply_block<kSet>(block);
        if (block >= 1 && block <= blocks) store_sums<1 - kSet>();
      });
      if (block < 2) continue;
      scale_block(stretch, block - 2, inputs, count, products);
      stretch.prefetcher.advance<kTokens>();
    }
    for (int token = 0; stretch.has_offsets && token < count; ++token) {
      finish_token<Matrix>(stretch, inputs[token], nullptr, products + token * kPanelRows);
    }
  }

 private:
  template <int kSet>
  TOKENMILL_INLINE void multiply_block(int block) {
    TmmInputs<kSet>::load(inputs_.at(block, 0), kTmmRowBytes);
    for_sets<2>([&](auto side) {
      TmmSums<kSet, side.value>::zero();
      TmmWeights<side.value>::load(weights_[block][side.value], kLineBytes);
      TmmSums<kSet, side.value>::add_byte_product(TmmInputs<kSet>{}, TmmWeights<side.value>{});
    });
  }

  template <int kSet>
  TOKENMILL_INLINE void store_sums() {
    TmmSums<kSet, 0>::store(sums_[kSet][0], sizeof sums_[kSet][0]);
    TmmSums<kSet, 1>::store(sums_[kSet][0] + kTileRows, sizeof sums_[kSet][0]);
  }

  TOKENMILL_INLINE void scale_block(const Stretch& stretch, int block,
                                    const TokenInputs<typename Matrix::Inputs>* inputs, int count,
                                    float* products) const {
    const float* own = stretch.scales[block];
    const F32 scales[2] = {load<F32>(own), load<F32>(own + kTileRows)};
    const int32_t* sums = sums_[block % 2][0];
    for (int token = 0; token < count; ++token) {
      const float input_scale = inputs[token][block].scale;
      TOKENMILL_UNROLL
      for (int side = 0; side < 2; ++side, sums += kTileRows, products += kTileRows) {
        const F32 sum = to_float(load<I32>(sums));
        store(products, fma(sum, scales[side] * input_scale, load<F32>(products)));
      }
    }
  }

  TmmShapes shapes_;
  AmxInputs<kTokens> inputs_;
  alignas(64) uint8_t weights_[kStretchBlocks][2][kQuads][kLineBytes];
  alignas(64) int32_t sums_[2][kTokens][kPanelRows];
};

}  // namespace tokenmill::TOKENMILL_ISA
