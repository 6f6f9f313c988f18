// The instruction that joins the results of tensor-parallel ranks.
#include <algorithm>
#include <functional>

#include "runtime/program.h"
#include "runtime/require.h"

namespace tokenmill {

void Program::exchange(RowSet rows, Communicator* ranks, Rows input, std::vector<int32_t> edges,
                       bool only_to_first, Rows out) {
  require(ranks, "an exchange needs a communicator");
  const bool sums = edges.empty();
  require(sums || (int(edges.size()) == ranks->size + 1 && edges.front() == 0 &&
                   edges.back() == out.width && std::ranges::is_sorted(edges)),
          "the edges must rise from 0 to the result's width, one step for each rank");
  std::vector<int> widths(ranks->size, out.width);
  for (int rank = 0; rank < ranks->size && !sums; ++rank) {
    widths[rank] = edges[rank + 1] - edges[rank];
  }
  use(rows, input, widths[ranks->rank]);
  use(rows, out, out.width);
  limits_.reads_batch = true;

  // A round takes a block of whole rows, or a piece of one row that is wider than a round.
  constexpr int kRoundFloats = Communicator::kRoundBytes / sizeof(float);
  const int widest = std::ranges::max(widths);
  const int round_columns = std::min(widest, kRoundFloats);
  const int round_rows = kRoundFloats / round_columns;

  const auto round = [=, this](int first_row, int row_count, int first_column) {
    const auto columns_of = [&](int rank) {
      return std::clamp(widths[rank] - first_column, 0, round_columns);
    };
    std::vector<size_t> counts;
    for (int rank = 0; rank < ranks->size; ++rank) counts.push_back(row_count * columns_of(rank));

    float* outbox = ranks->outbox();
    const int own = columns_of(ranks->rank);
    for_rows(row_count, [&](int row) {
      std::copy_n(input[first_row + row] + first_column, own, outbox + row * own);
    });
    ranks->exchange(counts, only_to_first);
    if (only_to_first && ranks->rank != 0) return;
    for_rows(row_count, [&](int row) {
      for (int rank = 0; rank < ranks->size; ++rank) {
        const int columns = columns_of(rank);
        const float* part = ranks->part(rank) + row * columns;
        float* target = out[first_row + row] + (sums ? 0 : edges[rank]) + first_column;
        if (sums && rank > 0) {
          std::transform(target, target + columns, part, target, std::plus());
        } else {
          std::copy_n(part, columns, target);
        }
      }
    });
  };
  add([=](const Batch& batch) {
    const int total = batch.count(rows);
    for (int row = 0; row < total; row += round_rows) {
      for (int column = 0; column < widest; column += round_columns) {
        round(row, std::min(round_rows, total - row), column);
      }
    }
  });
}

}  // namespace tokenmill
