#pragma once

#include <span>
#include <vector>

#include "kernels/kernels.h"
#include "runtime/memory.h"
#include "runtime/operands.h"
#include "runtime/records.h"

namespace tokenmill {

// The pages of the layers that share a block table. A page is one run of memory, so only the pages
// in use are ever committed.
class StateGroup {
 public:
  StateGroup(int index, Record& record);

  // Throws unless the layer takes `bytes` of each page.
  StateLayer layer(int number, size_t bytes) const;

  std::span<uint8_t> all_pages() const { return {memory_.data(), pages * page_bytes_}; }
  std::span<const uint8_t> export_page(int number) const { return page(number); }
  void import_page(int number, std::span<const uint8_t> bytes);
  void copy_page(int source, int target) { import_page(target, page(source)); }

  // A recurrent page is a sequence's whole state at one position. Any other page has the keys and
  // values of kPageTokens tokens.
  const bool is_recurrent;
  const CacheFormat format;
  const int pages;

 private:
  std::span<uint8_t> page(int number) const;

  int index_;
  size_t page_bytes_;
  std::vector<int64_t> layer_starts_;
  std::vector<int64_t> layer_bytes_;
  Memory memory_;
};

}  // namespace tokenmill
