// The kernels that i8mm replaces in the table of Arm's dot product.
#include "kernels/i8mm_matrix.h"
#include "kernels/matrix_table.h"

namespace tokenmill::TOKENMILL_ISA {

void add_matrix_unit_kernels(Kernels& kernels) {
  // With a scale for every 8 inputs, the scaling would outweigh the products.
  for_each_integer_matrix(
      kernels, []<class Codes, int kStep, Scaling kScaling>(QuantizedMatrix<Codes, kStep, kScaling>,
                                                            MatrixKernels& entry) {
        if constexpr (kStep >= 16) take_over<I8mmProduct<Codes, kStep, kScaling>>(entry);
      });
}

}  // namespace tokenmill::TOKENMILL_ISA
