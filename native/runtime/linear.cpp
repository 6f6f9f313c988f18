#include "runtime/linear.h"

#include <algorithm>

namespace tokenmill {
namespace {

// A pass multiplies every panel with as many tokens as stay in the second-level cache.
constexpr size_t kPassBytes = 256 << 10;
constexpr int kMinPassGroups = 4;

TileOutput tile_output(const Linear& linear, int tile, int token) {
  const int column = tile * kTileRows;
  return {
      .columns = std::min(kTileRows, linear.out.width - column),
      .bias = linear.bias ? linear.bias + column : nullptr,
      .residual = linear.residual.data ? linear.residual[token] + column : nullptr,
      .residual_stride = linear.residual.stride,
      .out = linear.out[token] + column,
      .out_stride = linear.out.stride,
  };
}

}  // namespace

void Linear::run(Device& device, Scratch& scratch, int tokens) const {
  if (tokens == 0) return;
  const MatrixKernels& kernels = matrix.kernels(device);
  const int groups = ceil_div(tokens, kernels.group_tokens);
  // Groups of even size: a last group of one token would unpack the weights for itself alone.
  const auto first_token = [&](int group) { return int(int64_t(tokens) * group / groups); };
  const size_t token_bytes = size_t(matrix.blocks()) * kernels.prepared_block_bytes;
  uint8_t* prepared = scratch.reserve<uint8_t>(tokens * token_bytes);

  device.pool.run(groups, [&](int group, int) {
    const int token = first_token(group);
    kernels.prepare(input[token], input.stride, first_token(group + 1) - token, matrix.columns,
                    prepared + token * token_bytes);
  });

  const int fitting_groups = static_cast<int>(kPassBytes / (token_bytes * kernels.group_tokens));
  const int passes = ceil_div(groups, std::max(kMinPassGroups, fitting_groups));
  const int panels = matrix.panels();
  const size_t tile_bytes = matrix.tile_bytes(device);
  device.pool.run(passes * panels, [&](int task, int) {
    // A tile is paired with its twin in the matrix's second half. That makes two long streams,
    // and brings each gate together with the values that it multiplies.
    const int tile = task % panels;
    const int twin = tile + panels;
    const int pass = task / panels;
    alignas(64) float products[kMaxGroupTokens * kPanelRows];
    for (int group = groups * pass / passes; group < groups * (pass + 1) / passes; ++group) {
      const int token = first_token(group);
      const int count = first_token(group + 1) - token;
      kernels.multiply(matrix.data + tile * tile_bytes, matrix.data + twin * tile_bytes,
                       matrix.blocks(), prepared + token * token_bytes, count, products);
      if (gated) {
        device.kernels.store_gated(products, count, tile_output(*this, tile, token));
        continue;
      }
      device.kernels.store_tile(products, count, tile_output(*this, tile, token));
      if (twin * kTileRows < out.width) {
        device.kernels.store_tile(products + kTileRows, count, tile_output(*this, twin, token));
      }
    }
  });
}

}  // namespace tokenmill
