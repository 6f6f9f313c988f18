// Matrix products, and the branches that give different rows different ones.
#include <algorithm>
#include <cmath>

#include "runtime/program.h"
#include "runtime/require.h"

namespace tokenmill {
namespace {

struct Visit {
  int row;
  float weight;
};
using Routes = std::vector<std::vector<Visit>>;  // by branch

// Of equal scores the first wins. A NaN reaches the result through the weights.
void route_by_scores(const float* scores, int chosen, bool normalizes, int row, Routes& routes) {
  const int count = static_cast<int>(routes.size());
  const float peak = *std::max_element(scores, scores + count);
  std::vector<float> weights(count);
  float total = 0;
  for (int branch = 0; branch < count; ++branch)
    total += weights[branch] = std::exp(scores[branch] - peak);
  std::vector<int> best;
  float best_total = 0;
  for (int turn = 0; turn < chosen; ++turn) {
    const auto found = std::max_element(weights.begin(), weights.end());
    if (!(*found >= 0) && turn > 0) break;
    best.push_back(static_cast<int>(found - weights.begin()));
    routes[best.back()].push_back({row, *found});
    best_total += *found;
    *found = -1;
  }
  for (int branch : best) {
    routes[branch].back().weight /= normalizes && !std::isnan(total) ? best_total : total;
  }
}

}  // namespace

void Program::linear(RowSet rows, Rows input, PackedMatrix matrix, std::vector<int32_t> order,
                     Weights bias, Activation function, bool gated, Rows residual, Rows out) {
  require(order.empty() || order.size() == size_t(input.width), "an order of ", order.size(),
          " does not fit ", input.width, " columns");
  require_within(order, 0, input.width, "column");
  require(!gated || (matrix.rows % kPanelRows == 0 && bias.empty()),
          "a gated product needs a multiple of ", kPanelRows, " rows and no bias");
  require(bias.empty() || bias.size() == size_t(matrix.rows), "a bias of ", bias.size(),
          " values does not fit ", matrix.rows, " rows");
  use(rows, input, matrix.layout.columns);
  use(rows, out, gated ? matrix.rows / 2 : matrix.rows);
  if (residual.data) use(rows, residual, out.width);
  const Linear op{input, matrix, order, bias.data(), function, gated, residual, out};
  add([=, this](const Batch& batch) { op.run(device_, batch.count(rows)); });
}

void Program::branches(RowSet rows, Rows input, Rows base, Rows scores, int chosen, bool normalizes,
                       std::vector<Program*> branches, Rows branch_in, Rows branch_out, Rows out) {
  const int count = static_cast<int>(branches.size());
  for (const Rows& operand : {input, branch_in}) use(rows, operand, input.width);
  for (const Rows& operand : {branch_out, out}) use(rows, operand, out.width);
  if (base.data) use(rows, base, out.width);
  if (scores.data) use(rows, scores, count);
  require(!scores.data || (chosen > 0 && chosen <= count), chosen, " of ", count,
          " cannot be chosen");
  // Copies, so that nothing which is added to a branch later can escape these checks.
  std::vector<std::vector<Instruction>> bodies(count);
  for (int index = 0; index < count; ++index) {
    if (!branches[index]) continue;
    const Limits& own = branches[index]->limits_;
    require(&branches[index]->device_ == &device_ && !own.reads_batch && own.outputs == INT_MAX,
            "a branch must be on this device, and treat each row alone");
    int& limit = rows == RowSet::tokens ? limits_.tokens : limits_.outputs;
    limit = std::min(limit, own.tokens);
    bodies[index] = branches[index]->instructions_;
  }
  limits_.reads_batch = true;

  add([=, this](const Batch& batch) {
    Routes routes(count);
    for (int row = 0; row < batch.count(rows); ++row) {
      if (scores.data) {
        route_by_scores(scores[row], chosen, normalizes, row, routes);
      } else if (!batch.adapters.empty()) {
        const int adapter = batch.adapters[rows == RowSet::tokens ? row : batch.out_rows[row]];
        if (adapter >= 0 && adapter < count) routes[adapter].push_back({row, 1});
      }
    }
    for_rows(batch.count(rows), [&](int row) {
      base.data ? std::copy_n(base[row], out.width, out[row])
                : std::fill_n(out[row], out.width, 0.0f);
    });
    // Each row adds up its branches in their order, whatever other rows there are.
    Batch gathered;
    for (int index = 0; index < count; ++index) {
      const std::vector<Visit>& visits = routes[index];
      if (visits.empty() || bodies[index].empty()) continue;
      const int size = static_cast<int>(visits.size());
      for_rows(size, [&](int i) { std::copy_n(input[visits[i].row], input.width, branch_in[i]); });
      gathered.tokens.resize(size);
      for (const Instruction& instruction : bodies[index]) instruction.run(gathered);
      for_rows(size, [&](int i) {
        device_.kernels.add_product(branch_out[i], &visits[i].weight, true, out.width,
                                    out[visits[i].row]);
      });
    }
  });
}

}  // namespace tokenmill
