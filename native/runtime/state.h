#pragma once

#include <map>
#include <span>
#include <vector>

#include "kernels/kernels.h"
#include "runtime/capacity.h"
#include "runtime/memory.h"
#include "runtime/operands.h"
#include "runtime/records.h"

namespace tokenmill {

// Reads a field that names a format. "auto" is this processor's fastest beside integer weights.
CacheFormat read_cache_format(Record& record, std::string_view field);

// The pages of the layers that share a block table. A page is one run of memory, so only the pages
// in use are ever committed.
//
// A package stores no layout, so that the kernels may change theirs. Each layer then gets its own
// memory, of the size that its first instruction asks for, and no whole page can be moved.
class StateGroup {
 public:
  StateGroup(int index, Record& record);
  StateGroup(int index, Record& record, Capacity& capacity);

  // Throws unless the layer takes `bytes` of each page.
  StateLayer layer(int number, size_t bytes);

  std::span<uint8_t> all_pages() const { return {memory_.data(), pages * page_bytes_}; }
  std::span<const uint8_t> export_page(int number) const { return page(number); }
  void import_page(int number, std::span<const uint8_t> bytes);
  void copy_page(int source, int target) { import_page(target, page(source)); }

  // A recurrent page is a sequence's whole state at one position. Any other page has the keys and
  // values of kPageTokens tokens.
  const bool is_recurrent;
  const CacheFormat format;
  // Only a package states these. Without a sliding window, both are 0.
  const int window = 0;
  const int sink_pages = 0;
  const int pages;

 private:
  struct OwnLayer {
    size_t bytes;
    Memory memory;
  };

  StateLayer own_layer(int number, size_t bytes);
  std::span<uint8_t> page(int number) const;

  int index_;
  size_t page_bytes_;
  std::vector<int64_t> layer_starts_;
  std::vector<int64_t> layer_bytes_;
  Memory memory_;
  Capacity* capacity_ = nullptr;
  std::map<int, OwnLayer> own_layers_;
};

}  // namespace tokenmill
