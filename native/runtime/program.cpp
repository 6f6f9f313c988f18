// Checking a batch, and running the instructions on it.
#include "runtime/program.h"

#include <algorithm>
#include <chrono>

#include "runtime/require.h"

namespace tokenmill {

void Program::use(RowSet rows, Rows operand, int width) {
  require(operand.width == width && width > 0, "an operand has ", operand.width,
          " columns where the operation needs ", width);
  int& limit = rows == RowSet::tokens ? limits_.tokens : limits_.outputs;
  limit = std::min(limit, operand.capacity);
}

void Program::check(const Batch& batch) const {
  const size_t rows = batch.tokens.size();
  require(rows > 0 && rows <= size_t(limits_.tokens), "a batch takes 1 to ", limits_.tokens,
          " tokens, not ", rows);
  require(batch.out_rows.size() <= size_t(limits_.outputs), "a batch takes up to ", limits_.outputs,
          " output rows, not ", batch.out_rows.size());
  require(batch.positions.size() == rows, rows, " tokens have ", batch.positions.size(),
          " positions");
  for (const auto* optional : {&batch.token_types, &batch.adapters}) {
    require(optional->empty() || optional->size() == rows,
            "each token needs a type and an adapter");
  }
  require(batch.row_starts.size() == batch.past_lens.size() + 1 && batch.row_starts.front() == 0 &&
              size_t(batch.row_starts.back()) == rows &&
              std::ranges::adjacent_find(batch.row_starts, std::greater_equal()) ==
                  batch.row_starts.end(),
          "row_starts must rise from 0 to the number of tokens, one step for each sequence");
  require(batch.features.capacity == 0 || batch.features.width == limits_.feature_width,
          "features need ", limits_.feature_width, " columns, not ", batch.features.width);
  const auto [vocabulary, positions, types] = limits_.indices;
  require_within(batch.tokens, -batch.features.capacity, vocabulary, "token id");
  require_within(batch.positions, 0, positions, "position");
  require_within(batch.token_types, 0, types, "token type");
  require_within(batch.past_lens, 0, limits_.needs_whole_sequences ? 1 : INT_MAX / 2,
                 "past length");
  require_within(batch.out_rows, 0, int(rows) - limits_.output_span + 1, "output row");
  require(!limits_.needs_output_a_sequence || batch.out_rows.size() == batch.past_lens.size(),
          "each sequence needs one output row");
  check_state(batch);
}

void Program::check_state(const Batch& batch) const {
  require(batch.source_lens.empty() || std::ranges::equal(batch.source_lens, batch.past_lens,
                                                          [](int source, int past) {
                                                            return source >= 0 && source <= past;
                                                          }),
          "each sequence's source must lie in its past");
  require(batch.page_tables.size() >= limits_.state.size(), "the program needs ",
          limits_.state.size(), " page tables, not ", batch.page_tables.size());
  require(batch.extra_pages.empty() || batch.extra_pages.size() >= limits_.state.size(),
          "each state group needs its extra pages");
  for (size_t group = 0; group < limits_.state.size(); ++group) {
    const PageTable& table = batch.page_tables[group];
    require(table.columns > 0 && table.pages.size() == size_t(batch.sequences()) * table.columns,
            "a page table needs a row for each of ", batch.sequences(), " sequences");
    require_within(table.pages, 0, limits_.state[group].pages, "page");
    if (!limits_.state[group].has_page_a_token) continue;
    if (!batch.extra_pages.empty()) {
      const PageTable& extra = batch.extra_pages[group];
      require(extra.pages.size() == batch.tokens.size() * extra.columns,
              "each token needs a row of extra pages");
      require_within(extra.pages, -1, limits_.state[group].pages, "extra page");
    }
    for (int sequence = 0; sequence < batch.sequences(); ++sequence) {
      const int length = batch.past_lens[sequence] + batch.rows_of(sequence);
      require(ceil_div(length, kPageTokens) <= table.columns, "a sequence of ", length,
              " tokens does not fit ", table.columns, " pages");
    }
  }
}

int Program::run(const Batch& batch, int first, double seconds) {
  using Clock = std::chrono::steady_clock;
  const int count = static_cast<int>(instructions_.size());
  if (count == 0) return 0;  // What follows a rank's last exchange may be only the sampling.
  require(first >= 0 && first < count, "there is no instruction ", first);
  check(batch);
  std::lock_guard turn(device_.pool.turn());
  Clock::time_point start = Clock::now();
  int next = first;
  do {
    Instruction& instruction = instructions_[next++];
    instruction.run(batch);
    const Clock::time_point end = Clock::now();
    const double spent = std::chrono::duration<double>(end - start).count();
    instruction.seconds += spent;
    seconds -= spent;
    start = end;
  } while (next < count && seconds > 0);
  return next % count;
}

std::vector<double> Program::seconds() const {
  std::lock_guard turn(device_.pool.turn());
  std::vector<double> seconds;
  for (const Instruction& instruction : instructions_) seconds.push_back(instruction.seconds);
  return seconds;
}

}  // namespace tokenmill
