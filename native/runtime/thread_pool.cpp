#include "runtime/thread_pool.h"

#include <algorithm>
#include <chrono>

#include "runtime/require.h"

namespace tokenmill {
namespace {

constexpr int kMaxThreads = 1024;
// Long enough to bridge the Python between two steps, after which an idle pool costs nothing.
constexpr auto kSpinTime = std::chrono::microseconds(500);
constexpr int kSpinsPerYield = 128;
constexpr uint64_t kLargestClaim = 16;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Yields now and then, in case the thread that is awaited needs this core.
template <class Condition>
bool spin_until(Condition condition) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int spin = 0; spin < kSpinsPerYield; ++spin) {
      if (condition()) return true;
      relax();
    }
    std::this_thread::yield();
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

int checked_size(int size) {
  require(size >= 1 && size <= kMaxThreads, "threads must be from 1 to ", kMaxThreads, ", not ",
          size);
  return size;
}

}  // namespace

ThreadPool::ThreadPool(int size) : shares_(checked_size(size)) {
  try {
    for (int worker = 1; worker < size; ++worker) {
      helpers_.emplace_back([this, worker] { help(worker); });
    }
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  {
    std::lock_guard lock(sleep_mutex_);
    stopping_ = true;
    ++generation_;
  }
  wake_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

void ThreadPool::run_job(int tasks, Job job) {
  job_ = job;
  unfinished_.store(tasks, std::memory_order_relaxed);
  for (int worker = 0; worker < size(); ++worker) {
    const uint64_t begin = uint64_t(tasks) * worker / size();
    const uint64_t end = uint64_t(tasks) * (worker + 1) / size();
    shares_[worker].range.store(end << 32 | begin, std::memory_order_release);
  }
  ++generation_;
  if (sleepers_ > 0) {
    std::lock_guard lock(sleep_mutex_);
    wake_.notify_all();
  }
  work(0);
  while (!spin_until([&] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
}

void ThreadPool::work(int worker) {
  int finished = 0;
  for (int offset = 0; offset < size(); ++offset) {
    std::atomic<uint64_t>& share = shares_[(worker + offset) % size()].range;
    uint64_t range = share.load(std::memory_order_relaxed);
    while (uint32_t(range) < range >> 32) {
      const uint64_t begin = uint32_t(range), end = range >> 32;
      // A claim stalls the memory pipeline, so they start large and shrink towards the end.
      // Others take from the back, which leaves the owner's stream unbroken.
      const bool own = offset == 0;
      const uint64_t count = std::min(kLargestClaim, (end - begin + 2) / 3);
      const uint64_t left = own ? range + count : range - (count << 32);
      if (!share.compare_exchange_weak(range, left, std::memory_order_acquire)) continue;
      // Read only after the claim: an unfinished task keeps its job in place.
      const Job job = job_;
      const int first = static_cast<int>(own ? begin : end - count);
      for (int task = first; task < first + int(count); ++task) job.call(job.context, task, worker);
      finished += int(count);
      range = left;
    }
  }
  if (finished > 0) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void ThreadPool::help(int worker) {
  while (true) {
    const uint64_t seen = generation_;
    if (stopping_) return;
    work(worker);
    await_job_after(seen);
  }
}

void ThreadPool::await_job_after(uint64_t seen) {
  const auto has_come = [&] { return generation_ != seen; };
  if (spin_until(has_come)) return;
  std::unique_lock lock(sleep_mutex_);
  ++sleepers_;
  wake_.wait(lock, has_come);
  --sleepers_;
}

}  // namespace tokenmill
