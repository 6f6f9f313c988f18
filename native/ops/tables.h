// Matrices that are read a row at a time, such as embedding tables.
#pragma once

#include "runtime/require.h"
#include "runtime/weights.h"

namespace tokenmill {

inline const PackedMatrix& as_table(const Matrix& matrix, int columns) {
  require(matrix.parts.size() == 1 && matrix.parts[0].order.empty() && matrix.columns == columns,
          "an embedding table needs one part, with ", columns, " columns in order");
  return matrix.parts[0].packed;
}

inline void read_table_row(const PackedMatrix& table, int row, float* out) {
  table.kernels.read_row(table.layout, table.tile(row / kTileRows), row % kTileRows, out);
}

}  // namespace tokenmill
