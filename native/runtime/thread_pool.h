#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "runtime/ticket_lock.h"

namespace tokenmill {

// Runs numbered tasks on the calling thread (worker 0) and `size - 1` helpers.
//
// Each worker starts on a contiguous share of the tasks, so that it streams through memory, and
// then takes what the others have left. The caller waits for tasks and never for workers: a helper
// that is asleep, or loses its core before it claims a task, delays nobody.
class ThreadPool {
 public:
  static constexpr int kMaxThreads = 1024;

  explicit ThreadPool(int size);
  ~ThreadPool();

  int size() const { return static_cast<int>(shares_.size()); }

  // How many times `run` has forked and joined. A single task, or a single thread, does neither.
  uint64_t parallel_regions() const { return generation_; }

  // How many times a worker has looked for tasks in another's share.
  uint64_t steal_attempts() const;

  // Keeps a helper, which is a worker above 0, on these CPUs. Returns whether the system agreed.
  bool pin(int worker, std::span<const int> cpus);

  // Whoever calls `run` must hold this.
  TicketLock& turn() { return turn_; }

  // Calls body(task, worker) for every task below `tasks`. The body must not throw.
  template <class Body>
  void run(int tasks, const Body& body) {
    run(tasks, size(), body);
  }

  // The same on only the first `workers`, for a body whose memory for each worker is large.
  template <class Body>
  void run(int tasks, int workers, const Body& body) {
    if (tasks <= 1 || workers == 1) {
      for (int task = 0; task < tasks; ++task) body(task, 0);
      return;
    }
    const auto call = [](const void* context, int task, int worker) {
      (*static_cast<const Body*>(context))(task, worker);
    };
    run_job(tasks, workers, {call, &body});
  }

  // Calls body(row) for every row below `rows`.
  template <class Body>
  void for_rows(int rows, const Body& body) {
    // Fewer rows than this are not worth handing to another core.
    constexpr int kRowsPerTask = 4;
    run((rows + kRowsPerTask - 1) / kRowsPerTask, [&](int task, int) {
      const int end = std::min(rows, (task + 1) * kRowsPerTask);
      for (int row = task * kRowsPerTask; row < end; ++row) body(row);
    });
  }

 private:
  struct Job {
    void (*call)(const void* context, int task, int worker);
    const void* context;
  };
  // The unclaimed tasks of a share. It names the job's workers, so that a helper that is late for
  // one job cannot claim tasks of the next, which may have no memory for it.
  struct Range {
    uint64_t begin : 27, end : 27, last_worker : 10;
  };
  struct alignas(128) Share {
    std::atomic<Range> range{};
    alignas(64) std::atomic<uint64_t> steal_attempts{0};  // by its owner
  };
  static constexpr int kMaxTasks = (1 << 27) - 1;

  void run_job(int tasks, int workers, Job job);
  int next_open_share(int first, int end) const;
  bool drain(int share, int worker, int& finished);
  void work(int worker);
  void help(int worker);
  void await_job_after(uint64_t seen);
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> helpers_;
  TicketLock turn_;
  std::mutex sleep_mutex_;
  std::condition_variable wake_;
  alignas(128) std::atomic<uint64_t> generation_{0};
  Job job_{};
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  alignas(128) std::atomic<int> unfinished_{0};
  // A bit for each share that has unclaimed tasks, so that a worker need not look into them all.
  std::array<std::atomic<uint64_t>, kMaxThreads / 64> open_shares_{};
};

}  // namespace tokenmill
