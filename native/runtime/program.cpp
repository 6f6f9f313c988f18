#include "runtime/program.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "runtime/require.h"

namespace tokenmill {
namespace {

// Fewer rows than this are not worth handing to another core.
constexpr int kRowsPerTask = 4;
constexpr int kMaxStateGroups = 256;

int count(RowSet rows, const Batch& batch) {
  return static_cast<int>(rows == RowSet::tokens ? batch.tokens.size() : batch.out_rows.size());
}

void require_below(const std::vector<int32_t>& values, int limit, const char* what) {
  for (int32_t value : values) {
    require(value >= 0 && value < limit, what, " ", value, " is outside 0 to ", limit - 1);
  }
}

}  // namespace

void Program::use(RowSet rows, Rows operand, int width) {
  require(operand.width == width && width > 0, "an operand has ", operand.width,
          " columns where the operation needs ", width);
  int& limit = rows == RowSet::tokens ? limits_.tokens : limits_.outputs;
  limit = std::min(limit, operand.capacity);
}

template <class Body>
void Program::each_row(RowSet rows, Body body) {
  instructions_.push_back({[=, this](const Batch& batch) {
    const int total = count(rows, batch);
    device_.pool.run(ceil_div(total, kRowsPerTask), [&](int task, int) {
      const int end = std::min(total, (task + 1) * kRowsPerTask);
      for (int row = task * kRowsPerTask; row < end; ++row) body(batch, row);
    });
  }});
}

void Program::embed(PackedMatrix table, Rows out) {
  use(RowSet::tokens, out, table.layout.columns);
  limits_.vocabulary = std::min(limits_.vocabulary, table.rows);
  each_row(RowSet::tokens, [=](const Batch& batch, int row) {
    const int token = batch.tokens[row];
    table.kernels.read_row(table.layout, table.tile(token / kTileRows), token % kTileRows,
                           out[row]);
  });
}

void Program::linear(RowSet rows, const Linear& op, size_t bias_size) {
  require(op.order.empty() || op.order.size() == size_t(op.input.width), "an order of ",
          op.order.size(), " does not fit ", op.input.width, " columns");
  require_below(op.order, op.input.width, "column");
  require(!op.gated || (op.matrix.rows % kPanelRows == 0 && !op.bias),
          "a gated product needs a multiple of ", kPanelRows, " rows and no bias");
  require(!op.bias || bias_size == size_t(op.matrix.rows), "a bias of ", bias_size,
          " values does not fit ", op.matrix.rows, " rows");
  use(rows, op.input, op.matrix.layout.columns);
  use(rows, op.out, op.gated ? op.matrix.rows / 2 : op.matrix.rows);
  if (op.residual.data) use(rows, op.residual, op.out.width);
  instructions_.push_back(
      {[=, this](const Batch& batch) { op.run(device_, scratch_, count(rows, batch)); }});
}

void Program::add(RowSet rows, Rows a, Rows b, Rows out) {
  for (const Rows& operand : {a, b, out}) use(rows, operand, out.width);
  each_row(rows, [=, this](const Batch&, int row) {
    device_.kernels.add(a[row], b[row], out.width, out[row]);
  });
}

void Program::swiglu(RowSet rows, Rows input, Rows out) {
  use(rows, input, 2 * out.width);
  use(rows, out, out.width);
  each_row(rows, [=, this](const Batch&, int row) {
    device_.kernels.swiglu(input[row], input[row] + out.width, out.width, out[row]);
  });
}

void Program::rms_norm(RowSet rows, Rows input, std::span<const float> weight, float epsilon,
                       Rows out) {
  const int group = static_cast<int>(weight.size());
  require(group > 0 && out.width % group == 0, "a norm of ", group, " values does not divide ",
          out.width, " columns");
  for (const Rows& operand : {input, out}) use(rows, operand, out.width);
  each_row(rows, [=, this](const Batch&, int row) {
    for (int start = 0; start < out.width; start += group) {
      device_.kernels.rms_norm(input[row] + start, weight.data(), group, epsilon, out[row] + start);
    }
  });
}

void Program::rotation(std::vector<float> frequencies, float scale, Rows out) {
  const int half = static_cast<int>(frequencies.size());
  use(RowSet::tokens, out, 2 * half);
  each_row(RowSet::tokens, [=](const Batch& batch, int row) {
    for (int i = 0; i < half; ++i) {
      const float angle = static_cast<float>(batch.positions[row]) * frequencies[i];
      out[row][i] = std::cos(angle) * scale;
      out[row][half + i] = std::sin(angle) * scale;
    }
  });
}

void Program::rope(Rows input, Rows rotation, Rows out) {
  use(RowSet::tokens, rotation, rotation.width);
  require(rotation.width % 2 == 0 && out.width % rotation.width == 0, "heads of ", rotation.width,
          " values cannot be rotated in ", out.width, " columns");
  for (const Rows& operand : {input, out}) use(RowSet::tokens, operand, out.width);
  each_row(RowSet::tokens, [=, this](const Batch&, int row) {
    for (int start = 0; start < out.width; start += rotation.width) {
      device_.kernels.rope(input[row] + start, rotation[row], rotation.width, out[row] + start);
    }
  });
}

void Program::attention(const Attention& op) {
  require(op.head_size > 0 && op.kv_heads() > 0 && op.heads() % op.kv_heads() == 0, "queries of ",
          op.queries.width, " columns and keys of ", op.keys.width, " do not make heads of ",
          op.head_size);
  for (const Rows& operand : {op.queries, op.out}) {
    use(RowSet::tokens, operand, op.heads() * op.head_size);
  }
  for (const Rows& operand : {op.keys, op.values}) {
    use(RowSet::tokens, operand, op.kv_heads() * op.head_size);
  }
  const size_t page_width = size_t(op.kv_heads()) * op.head_share();
  require(op.cache.width == page_width, "a cache page needs ", page_width, " bytes a layer, not ",
          op.cache.width);
  require(op.state_group >= 0 && op.state_group < kMaxStateGroups, "there is no state group ",
          op.state_group);
  limits_.pages.resize(std::max<size_t>(limits_.pages.size(), op.state_group + 1), INT_MAX);
  limits_.pages[op.state_group] = std::min(limits_.pages[op.state_group], op.cache.pages);
  instructions_.push_back({[=, this](const Batch& batch) { op.run(device_, scratch_, batch); }});
}

void Program::output_rows(Rows input, Rows out) {
  use(RowSet::tokens, input, out.width);
  use(RowSet::outputs, out, out.width);
  each_row(RowSet::outputs, [=](const Batch& batch, int row) {
    std::copy_n(input[batch.out_rows[row]], out.width, out[row]);
  });
}

void Program::check(const Batch& batch) const {
  const size_t rows = batch.tokens.size();
  require(rows > 0 && rows <= size_t(limits_.tokens), "a batch takes 1 to ", limits_.tokens,
          " tokens, not ", rows);
  require(batch.out_rows.size() <= size_t(limits_.outputs), "a batch takes up to ", limits_.outputs,
          " output rows, not ", batch.out_rows.size());
  require(batch.positions.size() == rows, rows, " tokens have ", batch.positions.size(),
          " positions");
  require(batch.row_starts.size() == batch.past_lens.size() + 1 && batch.row_starts.front() == 0 &&
              size_t(batch.row_starts.back()) == rows &&
              std::ranges::adjacent_find(batch.row_starts, std::greater_equal()) ==
                  batch.row_starts.end(),
          "row_starts must rise from 0 to the number of tokens, one step for each sequence");
  require_below(batch.tokens, limits_.vocabulary, "token id");
  require_below(batch.positions, INT_MAX, "position");
  require_below(batch.past_lens, INT_MAX / 2, "past length");
  require_below(batch.out_rows, static_cast<int>(rows), "output row");

  require(batch.page_tables.size() >= limits_.pages.size(), "the program needs ",
          limits_.pages.size(), " page tables, not ", batch.page_tables.size());
  for (size_t group = 0; group < limits_.pages.size(); ++group) {
    const PageTable& table = batch.page_tables[group];
    require(table.pages.size() == size_t(batch.sequences()) * table.columns,
            "a page table needs a row for each of ", batch.sequences(), " sequences");
    require_below(table.pages, limits_.pages[group], "page");
    for (int sequence = 0; sequence < batch.sequences(); ++sequence) {
      const int length = batch.past_lens[sequence] + batch.rows_of(sequence);
      require(ceil_div(length, kPageTokens) <= table.columns, "a sequence of ", length,
              " tokens does not fit ", table.columns, " pages");
    }
  }
}

void Program::run(const Batch& batch) {
  using Clock = std::chrono::steady_clock;
  check(batch);
  std::lock_guard turn(device_.pool.turn());
  Clock::time_point start = Clock::now();
  for (Instruction& instruction : instructions_) {
    instruction.run(batch);
    const Clock::time_point end = Clock::now();
    instruction.seconds += std::chrono::duration<double>(end - start).count();
    start = end;
  }
}

std::vector<double> Program::seconds() const {
  std::lock_guard turn(device_.pool.turn());
  std::vector<double> seconds;
  for (const Instruction& instruction : instructions_) seconds.push_back(instruction.seconds);
  return seconds;
}

}  // namespace tokenmill
