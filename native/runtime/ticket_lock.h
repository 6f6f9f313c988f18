#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>

namespace tokenmill {

// A lock that serves its waiters in order. A std::mutex lets a thread that works in slices take it
// again before any waiter has woken, so another model's stream would stand still.
class TicketLock {
 public:
  void lock() {
    std::unique_lock guard(mutex_);
    const uint64_t ticket = issued_++;
    served_changed_.wait(guard, [&] { return served_ == ticket; });
  }

  void unlock() {
    std::lock_guard guard(mutex_);
    ++served_;
    served_changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable served_changed_;
  uint64_t issued_ = 0;
  uint64_t served_ = 0;
};

}  // namespace tokenmill
