#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <utility>

#include "runtime/platform.h"

namespace tokenmill {

// Watches a file of weights that the caller has mapped.
//
// Reading beyond the end of a file that was truncated, or from a failing disk, raises SIGBUS. The
// mapping then turns into zeros, so that the run can finish and report the loss as an error.
class MappedFile {
 public:
  // The mapping starts at a page. It must outlive this object, and `file` need not.
  MappedFile(std::span<const uint8_t> mapping, platform::Handle file, std::string name);
  MappedFile(const MappedFile&) = delete;
  ~MappedFile();

  std::span<const uint8_t> bytes() const { return mapping_; }

  // Frees the whole pages between these offsets that no process has mapped.
  void drop_from_cache(uint64_t start, uint64_t end) const;

  // Throws std::runtime_error if any read so far may have seen other bytes than the file had at
  // first. Deleting the file, or renaming another over it, does no harm.
  void require_intact() const;

 private:
  std::span<const uint8_t> mapping_;
  platform::Handle file_;
  std::string name_;
  std::pair<int64_t, int64_t> first_stamp_;
  struct WatchedRange* watched_;
};

}  // namespace tokenmill
