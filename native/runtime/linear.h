#pragma once

#include <vector>

#include "runtime/device.h"
#include "runtime/matrix.h"
#include "runtime/operands.h"

namespace tokenmill {

// out = input x matrix^T + bias + residual. When gated, the product's first half goes through
// SiLU and multiplies its second half.
struct Linear {
  Rows input;
  PackedMatrix matrix;
  std::vector<int32_t> order;  // the input of each of the matrix's columns; empty if in order
  const float* bias;
  Rows residual;
  bool gated;
  Rows out;

  void run(Device& device, Scratch& scratch, int tokens) const;
};

}  // namespace tokenmill
