// Which matrix serves each entry of Kernels::matrix.
#pragma once

#include "kernels/panel.h"
#include "kernels/quantized_matrix.h"

namespace tokenmill::TOKENMILL_ISA {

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

// Calls body(a QuantizedMatrix, its entry of the table), in the order of Coding and then of
// kSubscaledCodings.
template <class Body>
constexpr void for_each_integer_matrix(Kernels& kernels, Body body) {
  constexpr Scaling kSubscaled = Scaling::integers;
  MatrixKernels* entry = kernels.matrix + static_cast<int>(Coding::u2_by_16);
  body(QuantizedMatrix<Planes<2>, 16>{}, *entry++);
  body(QuantizedMatrix<Planes<2, 1>, 16>{}, *entry++);
  body(QuantizedMatrix<Planes<2, 1>, 8>{}, *entry++);
  body(QuantizedMatrix<Planes<4>>{}, *entry++);
  body(QuantizedMatrix<Planes<4, 1>>{}, *entry++);
  body(QuantizedMatrix<Planes<4, 2>, 16>{}, *entry++);
  body(QuantizedMatrix<ByteCodes<8>>{}, *entry++);
  body(QuantizedMatrix<Levels<8>>{}, *entry++);
  body(QuantizedMatrix<Levels<8>, 16>{}, *entry++);
  body(QuantizedMatrix<SmallLevels>{}, *entry++);
  body(QuantizedMatrix<Planes<2>, 16, kSubscaled>{}, *entry++);
  body(QuantizedMatrix<Planes<2, 1>, 16, kSubscaled>{}, *entry++);
  body(QuantizedMatrix<Planes<4>, 32, kSubscaled>{}, *entry++);
  body(QuantizedMatrix<Planes<4, 1>, 32, kSubscaled>{}, *entry++);
  body(QuantizedMatrix<Planes<4, 2>, 16, kSubscaled>{}, *entry++);
  body(QuantizedMatrix<Levels<8>, 32, kSubscaled>{}, *entry++);
  body(QuantizedMatrix<Levels<8>, 16, kSubscaled>{}, *entry++);
  body(QuantizedMatrix<SmallLevels, 32, kSubscaled>{}, *entry++);
}

}  // namespace tokenmill::TOKENMILL_ISA
