// All-reduce and all-gather, which join the results of tensor-parallel ranks.
#include <algorithm>
#include <functional>

#include "ops/operations.h"

namespace tokenmill {
namespace {

struct Collective {
  Communicator& ranks;
  Rows x;
  Rows out;
  // For each rank, the columns of the result that its x covers.
  std::vector<int> starts;
  std::vector<int> widths;
  bool sums;
  bool root_only;

  // A round takes a block of whole rows, or a piece of one row that is wider than a round.
  void run(ThreadPool& pool, int rows) const {
    constexpr int kRoundFloats = Communicator::kRoundBytes / sizeof(float);
    const int widest = std::ranges::max(widths);
    const int round_columns = std::min(widest, kRoundFloats);
    const int round_rows = kRoundFloats / round_columns;
    for (int row = 0; row < rows; row += round_rows) {
      for (int column = 0; column < widest; column += round_columns) {
        run_round(pool, row, std::min(round_rows, rows - row), column, round_columns);
      }
    }
  }

  void run_round(ThreadPool& pool, int first_row, int rows, int first_column, int columns) const {
    const auto columns_of = [&](int rank) {
      return std::clamp(widths[rank] - first_column, 0, columns);
    };
    std::vector<size_t> counts;
    for (int rank = 0; rank < ranks.size; ++rank) counts.push_back(rows * columns_of(rank));

    float* outbox = ranks.outbox();
    const int own = columns_of(ranks.rank);
    pool.for_rows(rows, [&](int row) {
      std::copy_n(x[first_row + row] + first_column, own, outbox + row * own);
    });
    ranks.exchange(counts, root_only);
    if (root_only && ranks.rank != 0) return;
    pool.for_rows(rows, [&](int row) {
      for (int rank = 0; rank < ranks.size; ++rank) {
        const int count = columns_of(rank);
        const float* part = ranks.part(rank) + row * count;
        float* target = out[first_row + row] + starts[rank] + first_column;
        if (sums && rank > 0) {
          std::transform(target, target + count, part, target, std::plus());
        } else {
          std::copy_n(part, count, target);
        }
      }
    });
  }
};

Collective read_collective(InstructionReader& in, bool sums) {
  require(in.communicator, "a collective operation needs a communicator");
  const bool root_only = in.fields.flag("root_only");
  return {*in.communicator, in.value("x"), in.value("out"), {}, {}, sums, root_only};
}

Instruction instruction_of(InstructionReader& in, const Collective& op) {
  require(op.x.width == op.widths[op.ranks.rank], "this rank must give ", op.widths[op.ranks.rank],
          " columns, not ", op.x.width);
  return [op, rows = in.rows, &pool = in.device.pool](const Batch& batch) {
    op.run(pool, batch.count(rows));
  };
}

Instruction load_all_reduce(InstructionReader& in) {
  Collective op = read_collective(in, true);
  op.starts.assign(op.ranks.size, 0);
  op.widths.assign(op.ranks.size, op.out.width);
  return instruction_of(in, op);
}

Instruction load_all_gather(InstructionReader& in) {
  Collective op = read_collective(in, false);
  const std::vector<int32_t> edges = in.fields.integers("edges");
  require(int(edges.size()) == op.ranks.size + 1 && edges.front() == 0 &&
              edges.back() == op.out.width && std::ranges::is_sorted(edges),
          "the edges must rise from 0 to the result's width, one step for each rank");
  for (int rank = 0; rank < op.ranks.size; ++rank) {
    op.starts.push_back(edges[rank]);
    op.widths.push_back(edges[rank + 1] - edges[rank]);
  }
  return instruction_of(in, op);
}

}  // namespace

const Operations kCollectiveOperations = {{"all_reduce", load_all_reduce},
                                          {"all_gather", load_all_gather}};

}  // namespace tokenmill
