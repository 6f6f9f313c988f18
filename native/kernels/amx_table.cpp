// The kernels that AMX replaces in the table of AVX-512 VNNI.
#include "kernels/amx_bf16_matrix.h"
#include "kernels/amx_integer_matrix.h"
#include "kernels/matrix_table.h"

namespace tokenmill::TOKENMILL_ISA {

void add_matrix_unit_kernels(Kernels& kernels) {
  MatrixKernels& bf16 = kernels.matrix[static_cast<int>(Coding::bf16)];
  bf16.prepared_block_bytes = AmxBf16Matrix::kPreparedBlockBytes;
  bf16.group_tokens = AmxBf16Matrix::kGroupTokens;
  bf16.prepare = AmxBf16Matrix::prepare;
  bf16.multiply = AmxBf16Matrix::multiply;

  // With a float scale for every 8 or 16 inputs, moving the sums would cost what AMX saves.
  for_each_integer_matrix(
      kernels, []<class Codes, int kStep, Scaling kScaling>(QuantizedMatrix<Codes, kStep, kScaling>,
                                                            MatrixKernels& entry) {
        if constexpr (kScaling == Scaling::integers) {
          take_over<AmxSubscaled<Codes, kStep>>(entry);
        } else if constexpr (kStep == kBlockColumns) {
          take_over<AmxBlockScaled<Codes>>(entry);
        }
      });
}

}  // namespace tokenmill::TOKENMILL_ISA
