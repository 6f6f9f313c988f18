#include "runtime/linear.h"

#include <algorithm>

namespace tokenmill {
namespace {

// A pass multiplies every panel with as many tokens as stay in the second-level cache, and as
// have their sums stay in the first.
constexpr size_t kPassBytes = 256 << 10;
constexpr int kMinPassGroups = 4;
constexpr int kMaxPassTokens = 96;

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

}  // namespace

void Linear::run(Device& device, int tokens) const {
  if (tokens == 0) return;
  const MatrixKernels& kernels = matrix.kernels;
  const int groups = ceil_div(tokens, kernels.group_tokens);
  const size_t token_bytes = size_t(matrix.blocks()) * kernels.prepared_block_bytes;
  const size_t spare_floats = order.size() * kernels.group_tokens;
  const size_t extra_words = device.pool.size() * spare_floats + groups + 1;
  uint8_t* prepared = device.scratch.reserve<uint8_t>(tokens * token_bytes + 4 * extra_words);
  float* spare = reinterpret_cast<float*>(prepared + tokens * token_bytes);
  int* starts = reinterpret_cast<int*>(spare + device.pool.size() * spare_floats);
  // Groups of even size: a last group of one token would unpack the weights for itself alone.
  for (int group = 0; group <= groups; ++group) starts[group] = int64_t(tokens) * group / groups;

  device.pool.run(groups, [&](int group, int worker) {
    const int token = starts[group];
    prepare(*this, token, starts[group + 1] - token, spare + worker * spare_floats,
            prepared + token * token_bytes);
  });

  const int fitting_groups = static_cast<int>(kPassBytes / (token_bytes * kernels.group_tokens));
  const int passes = ceil_div(
      groups, std::clamp(fitting_groups, kMinPassGroups, kMaxPassTokens / kernels.group_tokens));
  const int panels = matrix.panels();
  device.pool.run(passes * panels, [&](int task, int) {
    // A tile is paired with its twin in the matrix's second half. That makes two long streams,
    // and brings each gate together with the values that it multiplies.
    const int tile = task % panels;
    const int twin = tile + panels;
    const int pass = task / panels;
    const int first_group = groups * pass / passes;
    const int end_group = groups * (pass + 1) / passes;
    alignas(64) float products[kMaxPassTokens * kPanelRows];
    kernels.multiply(matrix.layout, matrix.tile(tile), matrix.tile(twin),
                     {starts + first_group, end_group - first_group, prepared, token_bytes},
                     products);

    const int token = starts[first_group];
    const int count = starts[end_group] - token;
    if (gated) return device.kernels.store_gated(products, count, tile_output(*this, tile, token));
    device.kernels.store_tile(products, count, tile_output(*this, tile, token));
    if (twin * kTileRows < out.width) {
      device.kernels.store_tile(products + kTileRows, count, tile_output(*this, twin, token));
    }
  });
}

}  // namespace tokenmill
