// The products of integer weights.
#include "kernels/matrix_table.h"

namespace tokenmill::TOKENMILL_ISA {

void add_integer_kernels(Kernels& kernels) {
  for_each_integer_matrix(
      kernels, []<class Codes, int kStep, Scaling kScaling>(
                   QuantizedMatrix<Codes, kStep, kScaling> matrix, MatrixKernels& entry) {
        entry = matrix_kernels<decltype(matrix), QuantizedMatrix<Codes, kStep>>();
      });
}

}  // namespace tokenmill::TOKENMILL_ISA
