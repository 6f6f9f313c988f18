// What the integer kernels for matrix instructions (AMX, i8mm) share. They take over from a
// QuantizedMatrix when there are many tokens, and read the inputs that it prepared. Integer sums
// are exact in any order, and their floats follow its order, so both give the same bits.
#pragma once

#include "kernels/kernels.h"
#include "kernels/quantized_matrix.h"

namespace tokenmill::TOKENMILL_ISA {

// One token's blocks of a stretch, which lie between those of the other tokens in its group.
template <class Inputs>
struct TokenInputs {
  const Inputs* first;
  ptrdiff_t stride;

  TOKENMILL_INLINE const Inputs& operator[](int block) const { return first[block * stride]; }
};

// Yields each token's inputs for one stretch, across the groups.
template <class Inputs>
class TokenCursor {
 public:
  TokenCursor(const TokenGroups& groups, int stretch)
      : groups_(groups), starts_(groups.starts), first_block_(stretch * kStretchBlocks) {}

  TOKENMILL_INLINE TokenInputs<Inputs> next() {
    if (left_ == 0) {
      left_ = starts_[1] - starts_[0];
      const uint8_t* group = groups_.prepared + *starts_++ * groups_.token_bytes;
      next_ = {reinterpret_cast<const Inputs*>(group) + first_block_ * left_, left_};
    }
    --left_;
    return {next_.first++, next_.stride};
  }

 private:
  const TokenGroups& groups_;
  const int* starts_;
  int first_block_;
  int left_ = 0;
  TokenInputs<Inputs> next_{};
};

// Codes less the middle of their range, as signed bytes.
template <class Matrix>
TOKENMILL_INLINE U32 centered(U32 codes) {
  typedef uint8_t Bytes __attribute__((vector_size(kVectorBytes)));
  return (U32)((Bytes)codes - uint8_t{Matrix::kMiddle});
}

// Ends a stretch for one token: adds its integer totals, if it has those, and then the offsets.
// total_at(row) gives a vector of totals.
template <class Matrix, class TotalAt>
TOKENMILL_INLINE void finish_token(const Stretch& stretch,
                                   TokenInputs<typename Matrix::Inputs> inputs, TotalAt total_at,
                                   float* products) {
  constexpr int kVectors = kPanelRows / kLanes;
  F32 sums[kVectors];
  TOKENMILL_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    sums[v] = load<F32>(products + v * kLanes);
    if constexpr (Matrix::kScaling == Scaling::integers) {
      const F32 scale = load<F32>(stretch.superscales + v * kLanes) * inputs[0].scale;
      sums[v] = fma(to_float(total_at(v * kLanes)), scale, sums[v]);
    }
  }
  const int blocks = stretch.has_offsets ? stretch.blocks : 0;
  for (int block = 0; block < blocks; ++block) {
    for (int step = 0; step < Matrix::kSteps; ++step) {
      const float* offsets = stretch.offsets[block * Matrix::kSteps + step];
      const F32 input_sum = splat(inputs[block].sums[step]);
      TOKENMILL_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sums[v] = fma(load<F32>(offsets + v * kLanes), input_sum, sums[v]);
      }
    }
  }
  TOKENMILL_UNROLL
  for (int v = 0; v < kVectors; ++v) store(products + v * kLanes, sums[v]);
}

using Multiply = decltype(MatrixKernels::multiply);

// The kernel that a unit took the place of.
template <class Unit>
inline Multiply multiply_few;

// A `Unit` lays out a stretch's codes for its instructions once, and then multiplies them with up
// to kTokens tokens at a time.
template <class Unit>
void multiply_many(const TileLayout& tile, const uint8_t* first_tile, const uint8_t* second_tile,
                   const TokenGroups& groups, float* products) {
  using Inputs = typename Unit::Matrix::Inputs;
  const int tokens = groups.starts[groups.count] - groups.starts[0];
  if (tokens < Unit::kFewestTokens) {
    return multiply_few<Unit>(tile, first_tile, second_tile, groups, products);
  }
  __builtin_memset(products, 0, tokens * kPanelRows * sizeof(float));
  const int prefetch_steps = (tokens + Unit::kTokens - 1) / Unit::kTokens * Unit::kPrefetchSteps;
  Stretch stretch;
  stretch.prefetcher = {first_tile, first_tile, second_tile - first_tile,
                        tile.whole.bytes / prefetch_steps + 1};
  Unit unit;
  for (int index = 0; index < tile.stretches; ++index) {
    stretch.prefetcher.goal = first_tile + size_t(index) * tile.whole.bytes;
    open_stretch<typename Unit::Matrix>(tile, first_tile, second_tile, index, stretch);
    unit.take_weights(stretch);
    TokenCursor<Inputs> cursor(groups, index);
    for (int first = 0; first < tokens; first += Unit::kTokens) {
      const int count = min(Unit::kTokens, tokens - first);
      TokenInputs<Inputs> inputs[Unit::kTokens];
      for (int token = 0; token < count; ++token) inputs[token] = cursor.next();
      unit.multiply(stretch, inputs, count, products + first * kPanelRows);
    }
  }
}

template <class Unit>
void take_over(MatrixKernels& kernels) {
  multiply_few<Unit> = kernels.multiply;
  kernels.multiply = multiply_many<Unit>;
}

}  // namespace tokenmill::TOKENMILL_ISA
