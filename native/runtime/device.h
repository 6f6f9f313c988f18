#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "kernels/kernels.h"
#include "runtime/memory.h"
#include "runtime/thread_pool.h"

namespace tokenmill {

// Names of the instruction sets that this processor and system can run, from lowest to highest.
std::vector<std::string> supported_instruction_sets();

constexpr int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }
constexpr int padded(int head_size) { return ceil_div(head_size, kHeadPadding) * kHeadPadding; }

// Working memory that grows to the largest size asked of it, aligned to a cache line. It is not
// cleared, so each page lies on the NUMA node of the worker that first writes it.
class Scratch {
 public:
  ~Scratch() { release(); }

  template <class T>
  T* reserve(size_t count) {
    if (!memory_ || count * sizeof(T) > bytes_) grow(count * sizeof(T));
    return reinterpret_cast<T*>(memory_->data());
  }

  size_t bytes() const { return bytes_; }

 private:
  void grow(size_t bytes);
  void release();

  std::optional<Memory> memory_;
  size_t bytes_ = 0;
};

// One instruction set's kernels and the threads that run them. Programs can share a device; they
// then take turns.
struct Device {
  Device(const std::string& instruction_set, int threads);

  // Reads `data` once on all threads, to measure memory bandwidth. Returns its sum as words.
  uint32_t read_memory(const uint8_t* data, size_t bytes);

  // The scratch memory that an operation may give each thread, by which it sizes its tasks.
  size_t scratch_per_thread() const;
  // How many workers may run tasks that need so many bytes each. It is all of them unless that
  // exceeds `scratch_per_thread`.
  int workers_for(size_t bytes) const;

  const Kernels& kernels;
  ThreadPool pool;
  // The holder of the pool's turn may use these within one instruction.
  Scratch scratch;
  Scratch temporary_kv_cache;  // for attention that keeps nothing beyond its batch
};

}  // namespace tokenmill
