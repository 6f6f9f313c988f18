#pragma once

#include <cstdint>
#include <functional>
#include <set>
#include <span>
#include <vector>

#include "runtime/mapped_file.h"
#include "runtime/weights.h"

namespace tokenmill {

// Keeps the most used experts of a mapped file resident, within a number of bytes.
//
// It only advises the kernel. An expert that is not resident is still at its address, so no result
// depends on what is kept. Callers hold the turn of their thread pool.
class ExpertPager {
 public:
  // Bytes of the mapping that hold one matrix of one expert.
  struct Range {
    uint64_t start, end;
    uint64_t size() const { return end - start; }
  };

  // `ranges` ascend. `verify` gets the index of each before its first use, and throws if it is
  // damaged. Up to `most_cached_bytes` of evicted experts stay in the page cache, unmapped. The
  // file must outlive the pager.
  ExpertPager(const MappedFile& file, std::span<const Range> ranges, size_t most_bytes,
              size_t most_cached_bytes, std::function<void(int)> verify);

  // Registers a layer's experts, in the order in which layers run. Returns the layer's number.
  int add_layer(const Stack& gate_up, const Stack& down);

  // Starts to read the experts that the tokens have chosen, all at once. A page fault would
  // read one small piece at a time, and wait for each.
  void fetch(int layer, IntegerRows expert_ids, int tokens);

  size_t resident_bytes() const { return resident_bytes_; }
  // All that was ever fetched without being resident.
  size_t fetched_bytes() const { return fetched_bytes_; }

 private:
  struct Entry {
    Range range;
    // log2 of the sum, over its uses, of 2^(time / half-life). The order by this is that by a
    // count of uses that decays (LRFU; Lee et al., 2001), and never needs an update.
    double score;
    bool is_resident = false;
    bool is_verified = false;
  };
  // The entries of each expert's first matrix, then those of each one's second.
  using Layer = std::vector<int>;

  int entry_holding(const Matrix& matrix) const;
  void read_ahead(Range range) const;
  void evict(int entry);

  const MappedFile& file_;
  std::span<const uint8_t> mapping_;
  size_t most_bytes_;
  size_t most_cached_bytes_;
  std::function<void(int)> verify_;
  std::vector<Entry> entries_;
  std::vector<Layer> layers_;
  std::set<std::pair<double, int>> by_score_;  // the resident entries
  std::set<std::pair<double, int>> cached_by_score_;
  size_t cached_bytes_ = 0;
  size_t resident_bytes_ = 0;
  size_t fetched_bytes_ = 0;
  double steps_ = 0;
};

}  // namespace tokenmill
