// Matrix products.
#pragma once

#include <span>

#include "runtime/device.h"
#include "runtime/instruction.h"
#include "runtime/operands.h"
#include "runtime/weights.h"

namespace tokenmill {

// A pass multiplies every panel with as many tokens as stay in the processor's caches, and as
// have their sums stay in the first. Its tokens come in groups, which share the unpacking of
// weights.
constexpr int kMaxPassTokens = 96;
int groups_per_pass(const PackedMatrix& matrix);

// Whether each gate lies in the same panel as the value that it multiplies.
inline bool can_fuse_gate(const Matrix& matrix) {
  return matrix.parts.size() == 1 && matrix.rows % kPanelRows == 0;
}

// out = activation(input x matrix^T + bias) + residual. When gated, only the product's first half
// is activated, and it multiplies the second half.
struct Linear {
  Rows input;
  const PackedMatrix& matrix;
  std::span<const int32_t> order;  // the input of each of the matrix's columns; empty if in order
  const float* bias;
  Activation activation;
  bool gated;
  Rows residual;
  Rows out;

  void run(Device& device, int tokens) const;
  // One task of `run`: a panel of the matrix times one pass of prepared tokens.
  void run_panel(const Kernels& kernels, int panel, const TokenGroups& groups) const;
};

// The product with a block-diagonal matrix, in grouped_linear.cpp.
Instruction load_grouped_linear(InstructionReader& in);

}  // namespace tokenmill
