#include "runtime/mapped_file.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <mutex>
#include <stdexcept>
#include <system_error>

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
struct sigaction earlier_action;

bool replace_with_zeros(uintptr_t address) {
  for (WatchedRange* range = all_ranges; range; range = range->next) {
    const uintptr_t start = range->start;
    if (start == 0 || address - start >= range->bytes) continue;
    range->is_lost = true;
    return mmap(reinterpret_cast<void*>(start), range->bytes, PROT_READ,
                MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED;
  }
  return false;
}

void on_bus_error(int signal, siginfo_t* info, void*) {
  const bool is_fault = info->si_code > 0;
  if (is_fault && replace_with_zeros(reinterpret_cast<uintptr_t>(info->si_addr))) return;
  // The faulting instruction runs again, and meets the earlier handler.
  sigaction(signal, &earlier_action, nullptr);
  if (!is_fault) raise(signal);
}

WatchedRange* watch(std::span<const uint8_t> mapping) {
  static std::mutex mutex;
  std::lock_guard lock(mutex);
  if (!all_ranges) {
    struct sigaction action = {};
    action.sa_sigaction = on_bus_error;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGBUS, &action, &earlier_action);
  }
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

MappedFile::MappedFile(std::span<const uint8_t> mapping, int descriptor, std::string name)
    : mapping_(mapping), name_(std::move(name)) {
  require(reinterpret_cast<uintptr_t>(mapping.data()) % getpagesize() == 0,
          "a mapping starts at a page");
  descriptor_ = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
  if (descriptor_ < 0) throw std::system_error(errno, std::generic_category(), name_);
  first_stamp_ = stamp();
  watched_ = watch(mapping);
}

MappedFile::~MappedFile() {
  watched_->start = 0;
  close(descriptor_);
}

std::pair<int64_t, int64_t> MappedFile::stamp() const {
  struct stat status;
  if (fstat(descriptor_, &status) != 0) return {-1, -1};
#ifdef __APPLE__
  const timespec written = status.st_mtimespec;
#else
  const timespec written = status.st_mtim;
#endif
  return {status.st_size, written.tv_sec * int64_t(1'000'000'000) + written.tv_nsec};
}

void MappedFile::drop_from_cache([[maybe_unused]] uint64_t start,
                                 [[maybe_unused]] uint64_t end) const {
#ifdef POSIX_FADV_DONTNEED
  posix_fadvise(descriptor_, start, end - start, POSIX_FADV_DONTNEED);
#endif
}

void MappedFile::require_intact() const {
  if (!watched_->is_lost && stamp() == first_stamp_) return;
  throw std::runtime_error(name_ +
                           " was changed, or could no longer be read, while the model ran from "
                           "it. Load the model again.");
}

}  // namespace tokenmill
