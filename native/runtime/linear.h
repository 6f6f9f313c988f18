#pragma once

#include <vector>

#include "runtime/device.h"
#include "runtime/matrix.h"
#include "runtime/operands.h"

namespace tokenmill {

// out = activation(input x matrix^T + bias) + residual. When gated, only the product's first half
// is activated, and it multiplies the second half.
struct Linear {
  Rows input;
  PackedMatrix matrix;
  std::vector<int32_t> order;  // the input of each of the matrix's columns; empty if in order
  const float* bias;
  Activation activation;
  bool gated;
  Rows residual;
  Rows out;

  void run(Device& device, int tokens) const;
};

}  // namespace tokenmill
