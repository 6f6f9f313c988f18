#pragma once

#include <climits>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "runtime/operands.h"

namespace tokenmill {

// A row of page numbers for each sequence, in position order, or for each token.
struct BlockTable {
  std::vector<int32_t> pages;
  int columns = 0;

  const int32_t* operator[](int row) const { return pages.data() + size_t(row) * columns; }
};

struct PageCopy {
  int32_t group;
  int32_t source;
  int32_t target;
};

// After `row`, the recurrent state of its sequence is also written to `page`.
struct StateWrite {
  int32_t group;
  int32_t row;
  int32_t page;
};

// Whether a value has a row for each token of the batch, or only for its output rows.
enum class RowSet { tokens, outputs };

// One step's input. contracts/batch.py describes the fields; those from `copies` on may be empty.
struct Batch {
  std::vector<int32_t> tokens;
  std::vector<int32_t> positions;
  std::vector<int32_t> row_starts;
  std::vector<int32_t> past_lens;
  std::vector<BlockTable> block_tables;
  std::vector<int32_t> out_rows;
  std::vector<PageCopy> copies;
  Rows features;
  std::vector<int32_t> token_types;
  std::vector<int32_t> adapters;
  std::vector<int32_t> source_lens;
  std::vector<BlockTable> extra_pages;  // for each state group, with a row for each token
  BlockTable state_reads;               // [state group][sequence]
  std::vector<StateWrite> state_writes;

  int sequences() const { return static_cast<int>(past_lens.size()); }
  int rows_of(int sequence) const { return row_starts[sequence + 1] - row_starts[sequence]; }
  int count(RowSet rows) const {
    return static_cast<int>(rows == RowSet::tokens ? tokens.size() : out_rows.size());
  }

  // The page that gets a sequence's recurrent state after its last row.
  int final_state_page(int group, int sequence) const { return *block_tables[group][sequence]; }
  // The page that holds a sequence's recurrent state before its first row.
  int initial_state_page(int group, int sequence) const {
    const int page = state_reads.pages.empty() ? -1 : state_reads[group][sequence];
    return page < 0 ? final_state_page(group, sequence) : page;
  }
  // The state writes of all groups that follow the rows from `first_row` up to `end_row`.
  std::span<const StateWrite> writes_after(int first_row, int end_row) const;
};

// What a program allows a batch to hold. Its instructions narrow this as they are loaded.
struct BatchLimits {
  struct Group {
    int pages;
    bool is_recurrent;
  };

  int tokens = 0;
  int outputs = 0;
  int vocabulary = INT_MAX;
  int positions = INT_MAX;
  int token_types = INT_MAX;
  int feature_width = 0;  // of the embedding of tokens; 0 if there is none
  int output_span = 1;    // consecutive rows that are read for each output row
  bool needs_whole_sequences = false;
  std::map<int, Group> state;  // the groups that the program uses

  // Throws unless every index in the batch keeps the kernels within their memory.
  void check(const Batch& batch) const;
};

}  // namespace tokenmill
