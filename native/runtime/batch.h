#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "runtime/operands.h"

namespace tokenmill {

// A row of page numbers for each sequence, in position order, or for each token.
struct PageTable {
  std::vector<int32_t> pages;
  int columns;

  const int32_t* operator[](int row) const { return pages.data() + size_t(row) * columns; }
};

// Whether an instruction has a row for each token of the batch, or only for its output rows.
enum class RowSet { tokens, outputs };

// One step's input. contracts/batch.py describes the fields; the last five may be empty.
struct Batch {
  std::vector<int32_t> tokens;
  std::vector<int32_t> positions;
  std::vector<int32_t> row_starts;
  std::vector<int32_t> past_lens;
  std::vector<PageTable> page_tables;
  std::vector<int32_t> out_rows;
  Rows features;
  std::vector<int32_t> token_types;
  std::vector<int32_t> adapters;
  std::vector<int32_t> source_lens;
  std::vector<PageTable> extra_pages;  // for each state group, with a row for each token

  int sequences() const { return static_cast<int>(past_lens.size()); }
  int rows_of(int sequence) const { return row_starts[sequence + 1] - row_starts[sequence]; }
  int count(RowSet rows) const {
    return static_cast<int>(rows == RowSet::tokens ? tokens.size() : out_rows.size());
  }
};

}  // namespace tokenmill
