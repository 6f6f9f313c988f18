#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace tokenmill {

// The pages of each sequence, in position order.
struct PageTable {
  std::vector<int32_t> pages;
  int columns;

  const int32_t* operator[](int sequence) const {
    return pages.data() + size_t(sequence) * columns;
  }
};

// One step's input. contracts/batch.py describes the fields.
struct Batch {
  std::vector<int32_t> tokens;
  std::vector<int32_t> positions;
  std::vector<int32_t> row_starts;
  std::vector<int32_t> past_lens;
  std::vector<PageTable> page_tables;
  std::vector<int32_t> out_rows;

  int sequences() const { return static_cast<int>(past_lens.size()); }
  int rows_of(int sequence) const { return row_starts[sequence + 1] - row_starts[sequence]; }
};

}  // namespace tokenmill
