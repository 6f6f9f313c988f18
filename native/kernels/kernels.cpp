// Compiled once for each instruction set, into that set's namespace.
#include "kernels/kernels.h"

#include "kernels/attention_kernels.h"
#include "kernels/block_keys.h"
#include "kernels/float_matrix.h"
#include "kernels/logits.h"
#include "kernels/panel.h"
#include "kernels/quantized_matrix.h"
#include "kernels/recurrence.h"
#include "kernels/rowwise.h"
#include "kernels/scale_search.h"

namespace tokenmill::TOKENMILL_ISA {
namespace {

// `Rows` is the matrix that reads single rows.
template <class Matrix, class Rows = Matrix>
constexpr MatrixKernels matrix_kernels() {
  return {
      .block_bytes = Matrix::kBlockBytes,
      .step = Matrix::kStep,
      .prepared_block_bytes = Matrix::kPreparedBlockBytes,
      .group_tokens = Matrix::kGroupTokens,
      .prepare = Matrix::prepare,
      .multiply = multiply<Matrix>,
      .read_row = read_row<Rows>,
  };
}

template <class Codes, int kStep = kBlockColumns>
constexpr MatrixKernels subscaled_kernels() {
  return matrix_kernels<QuantizedMatrix<Codes, kStep, Scaling::integers>,
                        QuantizedMatrix<Codes, kStep>>();
}

}  // namespace

// Constant data: nothing of this file runs until the processor is known to support it.
extern constinit const Kernels kKernels = {
    .matrix =
        {
            matrix_kernels<FloatMatrix<Float32>>(),
            matrix_kernels<FloatMatrix<Float16>>(),
            matrix_kernels<FloatMatrix<BFloat16>>(),
            matrix_kernels<FloatMatrix<FloatE4M3>>(),
            matrix_kernels<FloatMatrix<FloatE5M2>>(),
            matrix_kernels<QuantizedMatrix<Planes<2>, 16>>(),
            matrix_kernels<QuantizedMatrix<Planes<2, 1>, 16>>(),
            matrix_kernels<QuantizedMatrix<Planes<2, 1>, 8>>(),
            matrix_kernels<QuantizedMatrix<Planes<4>>>(),
            matrix_kernels<QuantizedMatrix<Planes<4, 1>>>(),
            matrix_kernels<QuantizedMatrix<Planes<4, 2>, 16>>(),
            matrix_kernels<QuantizedMatrix<ByteCodes<8>>>(),
            matrix_kernels<QuantizedMatrix<Levels<8>>>(),
            matrix_kernels<QuantizedMatrix<Levels<8>, 16>>(),
            matrix_kernels<QuantizedMatrix<SmallLevels>>(),
            subscaled_kernels<Planes<2>, 16>(),
            subscaled_kernels<Planes<2, 1>, 16>(),
            subscaled_kernels<Planes<4>>(),
            subscaled_kernels<Planes<4, 1>>(),
            subscaled_kernels<Planes<4, 2>, 16>(),
            subscaled_kernels<Levels<8>>(),
            subscaled_kernels<Levels<8>, 16>(),
            subscaled_kernels<SmallLevels>(),
        },
    .store_tile = store_tile,
    .store_gated = store_gated,
    .activate = activate,
    .gate = gate,
    .clamped_gate = clamped_gate,
    .combine = combine,
    .add_product = add_product,
    .add_taps = add_taps,
    .norm = norm,
    .rope = rope,
    // In the order of CacheFormat.
    .cache = {kF16CacheKernels, integer_cache_kernels<Q16Cache>(), integer_cache_kernels<Q8Cache>(),
              kQ4CacheKernels},
    .add_small_product = add_small_product,
    .merge_partial = merge_partial,
    .recur = recur,
    .peak = peak,
    .exponentiate = exponentiate,
    .find_at_least = find_at_least,
    .search_scales = search_scales,
    .read_memory = read_memory,
};

}  // namespace tokenmill::TOKENMILL_ISA
