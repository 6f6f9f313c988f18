#include "runtime/batch.h"

#include <algorithm>
#include <functional>

#include "runtime/device.h"
#include "runtime/require.h"

namespace tokenmill {
namespace {

void check_rows(const Batch& batch, const BatchLimits& limits) {
  const size_t rows = batch.tokens.size();
  require(rows > 0 && rows <= size_t(limits.tokens), "a batch takes 1 to ", limits.tokens,
          " tokens, not ", rows);
  require(batch.out_rows.size() <= size_t(limits.outputs), "a batch takes up to ", limits.outputs,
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
  require(batch.features.capacity == 0 || batch.features.width == limits.feature_width,
          "features need ", limits.feature_width, " columns, not ", batch.features.width);
  // A program that reads no features, such as a later pipeline stage, is not given them.
  const int lowest = limits.feature_width == 0 ? INT_MIN : -batch.features.capacity;
  require_within(batch.tokens, lowest, limits.vocabulary, "token id");
  require_within(batch.positions, 0, limits.positions, "position");
  require_within(batch.token_types, 0, limits.token_types, "token type");
  require_within(batch.past_lens, 0, limits.needs_whole_sequences ? 1 : INT_MAX / 4, "past length");
  require_within(batch.out_rows, 0, int(rows) - limits.output_span + 1, "output row");
  const auto lies_in_past = [](int source, int past) { return source >= 0 && source <= past; };
  require(batch.source_lens.empty() ||
              std::ranges::equal(batch.source_lens, batch.past_lens, lies_in_past),
          "each sequence's source must lie in its past");
}

void check_kv_pages(const Batch& batch, int group, int pages) {
  const int columns = batch.block_tables[group].columns;
  for (int sequence = 0; sequence < batch.sequences(); ++sequence) {
    const int length = batch.past_lens[sequence] + batch.rows_of(sequence);
    require(ceil_div(length, kPageTokens) <= columns, "a sequence of ", length,
            " tokens does not fit ", columns, " pages");
  }
  if (batch.extra_pages.empty()) return;
  require(size_t(group) < batch.extra_pages.size(), "each state group needs its extra pages");
  const BlockTable& extra = batch.extra_pages[group];
  require(extra.pages.size() == batch.tokens.size() * extra.columns,
          "each token needs a row of extra pages");
  require_within(extra.pages, -1, pages, "extra page");
}

// Sequences run on different threads, so none may touch a page that another one writes.
void check_recurrent_pages(const Batch& batch, int group, int pages) {
  const BlockTable& reads = batch.state_reads;
  if (reads.pages.empty() && batch.state_writes.empty()) return;
  require(reads.pages.empty() || (reads.columns == batch.sequences() &&
                                  reads.pages.size() > size_t(group) * reads.columns),
          "state_reads needs a page for each state group and sequence");

  std::map<int, int> writers;  // the sequence that writes each page
  const auto claim = [&](int page, int sequence) {
    require_index(page, 0, pages, "written state page");
    require(writers.emplace(page, sequence).second, "state page ", page, " is written twice");
  };
  for (int sequence = 0; sequence < batch.sequences(); ++sequence) {
    claim(batch.final_state_page(group, sequence), sequence);
    for (const StateWrite& write :
         batch.writes_after(batch.row_starts[sequence], batch.row_starts[sequence + 1])) {
      if (write.group == group) claim(write.page, sequence);
    }
  }
  for (int sequence = 0; sequence < batch.sequences() && !reads.pages.empty(); ++sequence) {
    const int page = reads[group][sequence];
    require_index(page, -1, pages, "read state page");
    const auto writer = writers.find(page);
    require(writer == writers.end() || writer->second == sequence, "state page ", page,
            " is read by one sequence and written by another");
  }
}

void check_state_writes(const Batch& batch, const BatchLimits& limits) {
  require(std::ranges::is_sorted(batch.state_writes, {}, &StateWrite::row),
          "state_writes must be sorted by row");
  for (const StateWrite& write : batch.state_writes) {
    require_index(write.row, 0, batch.tokens.size(), "written state row");
    require_index(write.group, 0, batch.block_tables.size(), "written state group");
    // A pipeline stage may have no layer in the group.
    const auto used = limits.state.find(write.group);
    require(used == limits.state.end() || used->second.is_recurrent, "state group ", write.group,
            " is not recurrent");
  }
}

}  // namespace

std::span<const StateWrite> Batch::writes_after(int first_row, int end_row) const {
  return {std::ranges::lower_bound(state_writes, first_row, {}, &StateWrite::row),
          std::ranges::lower_bound(state_writes, end_row, {}, &StateWrite::row)};
}

void BatchLimits::check(const Batch& batch) const {
  check_rows(batch, *this);
  check_state_writes(batch, *this);
  for (const auto& [index, group] : state) {
    require(size_t(index) < batch.block_tables.size(), "the program needs ", index + 1,
            " block tables, not ", batch.block_tables.size());
    const BlockTable& table = batch.block_tables[index];
    require(table.columns > 0 && table.pages.size() == size_t(batch.sequences()) * table.columns,
            "a block table needs a row for each of ", batch.sequences(), " sequences");
    require_within(table.pages, 0, group.pages, "page");
    if (group.is_recurrent) {
      check_recurrent_pages(batch, index, group.pages);
    } else {
      check_kv_pages(batch, index, group.pages);
    }
  }
}

}  // namespace tokenmill
