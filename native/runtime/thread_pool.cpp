#include "runtime/thread_pool.h"

#include <algorithm>
#include <bit>
#include <chrono>

#include "runtime/platform.h"
#include "runtime/require.h"

namespace tokenmill {
namespace {

// Long enough to bridge the Python between two steps, after which an idle pool costs nothing.
constexpr auto kSpinTime = std::chrono::microseconds(500);
constexpr int kSpinsPerYield = 128;
constexpr int kLargestClaim = 16;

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
  require(size >= 1 && size <= ThreadPool::kMaxThreads, "threads must be from 1 to ",
          ThreadPool::kMaxThreads, ", not ", size);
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

uint64_t ThreadPool::steal_attempts() const {
  uint64_t sum = 0;
  for (const Share& share : shares_) sum += share.steal_attempts;
  return sum;
}

bool ThreadPool::pin(int worker, std::span<const int> cpus) {
  require_index(worker, 1, size(), "helper");
  for (int cpu : cpus) require_index(cpu, 0, platform::kMaxCpus, "CPU");
  return platform::pin(helpers_[worker - 1], cpus);
}

void ThreadPool::run_job(int tasks, int workers, Job job) {
  require(tasks <= kMaxTasks, "an operation has too many tasks: ", tasks);
  job_ = job;
  unfinished_.store(tasks, std::memory_order_relaxed);
  // Each of these shares has a task. Its bit is set before anyone can claim that and clear it.
  const int shares = std::min(tasks, workers);
  for (int first = 0; first < shares; first += 64) {
    const uint64_t bits = ~uint64_t(0) >> std::max(0, first + 64 - shares);
    open_shares_[first / 64].store(bits, std::memory_order_relaxed);
  }
  for (int share = 0; share < shares; ++share) {
    const Range range{uint64_t(tasks) * share / shares, uint64_t(tasks) * (share + 1) / shares,
                      uint64_t(workers - 1)};
    shares_[share].range.store(range, std::memory_order_release);
  }
  ++generation_;
  if (sleepers_ > 0) {
    std::lock_guard lock(sleep_mutex_);
    wake_.notify_all();
  }
  work(0);
  while (!spin_until([&] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
    platform::sleep_briefly(std::chrono::microseconds(50));
  }
}

// Returns `end` if no share from `first` up to there is open.
int ThreadPool::next_open_share(int first, int end) const {
  for (; first < end; first += 64 - first % 64) {
    const uint64_t bits = open_shares_[first / 64].load(std::memory_order_relaxed) >> first % 64;
    if (bits) return std::min(end, first + std::countr_zero(bits));
  }
  return end;
}

// Runs tasks of a share until it has none. Returns false if the job is not for this worker.
bool ThreadPool::drain(int share, int worker, int& finished) {
  std::atomic<Range>& unclaimed = shares_[share].range;
  Range range = unclaimed.load(std::memory_order_relaxed);
  while (range.begin < range.end) {
    if (worker > int(range.last_worker)) return false;
    // A claim stalls the memory pipeline, so they start large and shrink towards the end.
    // Others take from the back, which leaves the owner's stream unbroken.
    const int count = std::min(kLargestClaim, int(range.end - range.begin + 2) / 3);
    Range left = range;
    if (share == worker) {
      left.begin += count;
    } else {
      left.end -= count;
    }
    if (!unclaimed.compare_exchange_weak(range, left, std::memory_order_acquire)) continue;
    // Only after the claim: an unfinished task keeps its job, and the job's bits, in place.
    if (left.begin == left.end) {
      open_shares_[share / 64].fetch_and(~(uint64_t(1) << share % 64), std::memory_order_relaxed);
    }
    const Job job = job_;
    const int first = share == worker ? range.begin : left.end;
    for (int task = first; task < first + count; ++task) job.call(job.context, task, worker);
    finished += count;
    range = left;
  }
  return true;
}

void ThreadPool::work(int worker) {
  int finished = 0;
  const auto steal = [&](int first, int end) {
    for (int share = first; (share = next_open_share(share, end)) < end; ++share) {
      shares_[worker].steal_attempts.fetch_add(1, std::memory_order_relaxed);
      if (!drain(share, worker, finished)) return false;
    }
    return true;
  };
  // Each starts after its own share, which spreads the workers over those that are left.
  if (drain(worker, worker, finished) && steal(worker + 1, size())) steal(0, worker);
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
