#include "ops/linear.h"

#include <algorithm>

#include "ops/operations.h"

namespace tokenmill {
namespace {

TileOutput tile_output(const Linear& linear, int tile, int token) {
  const int column = tile * kTileRows;
  return {
      .columns = std::min(kTileRows, linear.out.width - column),
      .activation = linear.activation,
      .bias = linear.bias ? linear.bias + column : nullptr,
      .residual = linear.residual.data ? linear.residual[token] + column : nullptr,
      .residual_stride = linear.residual.stride,
      .out = linear.out[token] + column,
      .out_stride = linear.out.stride,
  };
}

// `spare` has room for the tokens' inputs, if they must be put in order.
void prepare(const Linear& linear, int token, int count, float* spare, uint8_t* prepared) {
  const MatrixKernels& kernels = linear.matrix.kernels;
  const int columns = linear.input.width;
  if (linear.order.empty()) {
    return kernels.prepare(linear.input[token], linear.input.stride, count, columns, prepared);
  }
  for (int t = 0; t < count; ++t) {
    const float* input = linear.input[token + t];
    std::ranges::transform(linear.order, spare + size_t(t) * columns,
                           [&](int i) { return input[i]; });
  }
  kernels.prepare(spare, columns, count, columns, prepared);
}

Linear from_token(Linear linear, int token) {
  linear.input = linear.input.from_row(token);
  linear.out = linear.out.from_row(token);
  if (linear.residual.data) linear.residual = linear.residual.from_row(token);
  return linear;
}

// A slice is a range of tokens: whole passes, so that it reads the weights no more often.
SlicedInstruction sliced(const std::vector<Linear>& products, const Matrix& matrix, RowSet rows,
                         Device& device) {
  const int64_t pass_work = int64_t(kMaxPassTokens) * matrix.rows * matrix.columns;
  const int64_t most_tokens = kMaxPassTokens * (kSliceWork * device.pool.size() / pass_work + 1);
  return [=, &device](const Batch& batch, int slice) {
    const int64_t tokens = batch.count(rows), slices = (tokens + most_tokens - 1) / most_tokens;
    if (slice >= slices) return false;
    const int first = tokens * slice / slices, end = tokens * (slice + 1) / slices;
    for (const Linear& product : products) from_token(product, first).run(device, end - first);
    return end < tokens;
  };
}

// Each part of the matrix is a product of its own, over its share of the result's columns.
Instruction load_linear(InstructionReader& in) {
  const Matrix& matrix = in.matrix("weight");
  const Activation function = in.activation("function");
  const bool gated = in.fields.flag("gated");
  const Vector bias = in.optional_vector("bias");
  require(!gated || (can_fuse_gate(matrix) && bias.empty()),
          "a gated product needs one part with a multiple of ", kPanelRows, " rows, and no bias");
  require(bias.empty() || bias.size() == size_t(matrix.rows), "a bias of ", bias.size(),
          " values does not fit ", matrix.rows, " rows");
  const Rows x = in.value("x", matrix.columns);
  const Rows out = in.value("out", gated ? matrix.rows / 2 : matrix.rows);
  const Rows residual = in.optional_value("residual", out.width);

  std::vector<Linear> products;
  for (const auto& [packed, first_row, order] : matrix.parts) {
    const int width = gated ? out.width : packed.rows;
    products.push_back({x, packed, order, bias.empty() ? nullptr : &bias[first_row], function,
                        gated, residual.columns(first_row, width), out.columns(first_row, width)});
  }
  in.sliced = sliced(products, matrix, in.rows, in.device);
  return [products, rows = in.rows, &device = in.device](const Batch& batch) {
    for (const Linear& product : products) product.run(device, batch.count(rows));
  };
}

}  // namespace

const Operations kLinearOperations = {{"linear", load_linear},
                                      {"grouped_linear", load_grouped_linear}};

int groups_per_pass(const PackedMatrix& matrix) {
  // Integer kernels have more to prepare for each pass, and read their narrow inputs slowly enough
  // for the third-level cache.
  const size_t pass_bytes = matrix.has_integer_codes ? 1152 << 10 : 256 << 10;
  constexpr int kMinPassGroups = 4;
  const int group_tokens = matrix.kernels.group_tokens;
  const int fitting = static_cast<int>(pass_bytes / (matrix.token_bytes() * group_tokens));
  return std::min(std::max(fitting, kMinPassGroups), kMaxPassTokens / group_tokens);
}

void Linear::run(Device& device, int tokens) const {
  if (tokens == 0) return;
  const MatrixKernels& kernels = matrix.kernels;
  const int groups = ceil_div(tokens, kernels.group_tokens);
  const size_t token_bytes = matrix.token_bytes();
  const size_t spare_floats = order.size() * kernels.group_tokens;
  const int preparers = device.workers_for(spare_floats * sizeof(float));
  const size_t extra_words = preparers * spare_floats + groups + 1;
  uint8_t* prepared = device.scratch.reserve<uint8_t>(tokens * token_bytes + 4 * extra_words);
  float* spare = reinterpret_cast<float*>(prepared + tokens * token_bytes);
  int* starts = reinterpret_cast<int*>(spare + preparers * spare_floats);
  // Groups of even size: a last group of one token would unpack the weights for itself alone.
  for (int group = 0; group <= groups; ++group) starts[group] = int64_t(tokens) * group / groups;

  device.pool.run(groups, preparers, [&](int group, int worker) {
    const int token = starts[group];
    prepare(*this, token, starts[group + 1] - token, spare + worker * spare_floats,
            prepared + token * token_bytes);
  });

  const int passes = ceil_div(groups, groups_per_pass(matrix));
  const int panels = matrix.panels();
  device.pool.run(passes * panels, [&](int task, int) {
    const int pass = task / panels;
    const int first_group = groups * pass / passes;
    const int end_group = groups * (pass + 1) / passes;
    run_panel(device.kernels, task % panels,
              {starts + first_group, end_group - first_group, prepared, token_bytes});
  });
}

void Linear::run_panel(const Kernels& kernels, int panel, const TokenGroups& groups) const {
  // A tile is paired with its twin in the matrix's second half. That makes two long streams,
  // and brings each gate together with the values that it multiplies.
  const int twin = panel + matrix.panels();
  alignas(64) float products[kMaxPassTokens * kPanelRows];
  matrix.kernels.multiply(matrix.layout, matrix.tile(panel), matrix.tile(twin), groups, products);

  const int token = groups.starts[0];
  const int count = groups.starts[groups.count] - token;
  if (gated) return kernels.store_gated(products, count, tile_output(*this, panel, token));
  kernels.store_tile(products, count, tile_output(*this, panel, token));
  if (twin * kTileRows < out.width) {
    kernels.store_tile(products + kTileRows, count, tile_output(*this, twin, token));
  }
}

}  // namespace tokenmill
