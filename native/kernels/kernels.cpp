// Compiled once for each instruction set, into that set's namespace.
#include "kernels/kernels.h"

#include "kernels/attention.h"
#include "kernels/float_matrix.h"
#include "kernels/logits.h"
#include "kernels/quantized_matrix.h"
#include "kernels/rowwise.h"

namespace tokenmill::TOKENMILL_ISA {
namespace {

template <class Matrix>
void multiply(const uint8_t* first_tile, const uint8_t* second_tile, int blocks,
              const void* prepared, int tokens, float* products) {
  with_constant<Matrix::kGroupTokens>(tokens, [&](auto count) {
    for (int row = 0; row < kTileRows; row += kLanes) {
      Matrix::template multiply_lanes<count.value>(first_tile, second_tile, row, blocks, prepared,
                                                   products);
    }
  });
}

template <class Matrix>
constexpr MatrixKernels matrix_kernels() {
  static_assert(Matrix::kGroupTokens <= kMaxGroupTokens);
  return {
      .block_bytes = Matrix::kBlockBytes,
      .prepared_block_bytes = Matrix::kPreparedBlockBytes,
      .group_tokens = Matrix::kGroupTokens,
      .prepare = Matrix::prepare,
      .multiply = multiply<Matrix>,
      .read_row = Matrix::read_row,
  };
}

}  // namespace

// Constant data: nothing of this file runs until the processor is known to support it.
extern constinit const Kernels kKernels = {
    // In the order of WeightFormat.
    .matrix =
        {
            matrix_kernels<FloatMatrix<Float32>>(),
            matrix_kernels<FloatMatrix<Float16>>(),
            matrix_kernels<FloatMatrix<BFloat16>>(),
            matrix_kernels<QuantizedMatrix<Q8>>(),
            matrix_kernels<QuantizedMatrix<Q4>>(),
        },
    .store_tile = store_tile,
    .store_gated = store_gated,
    .add = add,
    .swiglu = swiglu,
    .rms_norm = rms_norm,
    .rope = rope,
    .cache_token = cache_token,
    .attend = attend,
    .merge_partial = merge_partial,
    .finish_attention = finish_attention,
    .peak = peak,
    .exponentiate = exponentiate,
    .find_at_least = find_at_least,
    .read_memory = read_memory,
};

}  // namespace tokenmill::TOKENMILL_ISA
