#include "runtime/mapped_file.h"

#include <atomic>
#include <mutex>
#include <stdexcept>

#include "runtime/require.h"

namespace tokenmill {

// The signal handler walks these without a lock, so they are reused and never freed.
struct WatchedRange {
  std::atomic<uintptr_t> start{0};  // 0 while it is unused
  std::atomic<size_t> bytes{0};
  std::atomic<bool> is_lost{false};
  WatchedRange* next = nullptr;
};

namespace {

std::atomic<WatchedRange*> all_ranges{nullptr};

std::span<const uint8_t> give_up_mapping_at(uintptr_t address) {
  for (WatchedRange* range = all_ranges; range; range = range->next) {
    const uintptr_t start = range->start;
    if (start == 0 || address - start >= range->bytes) continue;
    range->is_lost = true;
    return {reinterpret_cast<const uint8_t*>(start), range->bytes};
  }
  return {};
}

WatchedRange* watch(std::span<const uint8_t> mapping) {
  static std::mutex mutex;
  std::lock_guard lock(mutex);
  if (!all_ranges) platform::survive_read_faults(give_up_mapping_at);
  WatchedRange* range = all_ranges;
  while (range && range->start != 0) range = range->next;
  if (!range) {
    range = new WatchedRange;
    range->next = all_ranges;
    all_ranges = range;
  }
  range->is_lost = false;
  range->bytes = mapping.size();
  range->start = reinterpret_cast<uintptr_t>(mapping.data());
  return range;
}

}  // namespace

MappedFile::MappedFile(std::span<const uint8_t> mapping, platform::Handle file, std::string name)
    : mapping_(mapping), name_(std::move(name)) {
  require(reinterpret_cast<uintptr_t>(mapping.data()) % platform::page_bytes() == 0,
          "a mapping starts at a page");
  file_ = platform::duplicate_file(file, name_);
  first_stamp_ = platform::file_stamp(file_);
  watched_ = watch(mapping);
}

MappedFile::~MappedFile() {
  watched_->start = 0;
  platform::close_file(file_);
}

void MappedFile::drop_from_cache(uint64_t start, uint64_t end) const {
  platform::drop_from_cache(file_, start, end);
}

void MappedFile::require_intact() const {
  if (!watched_->is_lost && platform::file_stamp(file_) == first_stamp_) return;
  throw std::runtime_error(name_ +
                           " was changed, or could no longer be read, while the model ran from "
                           "it. Load the model again.");
}

}  // namespace tokenmill
