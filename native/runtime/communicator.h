// All-reduce and all-gather between the ranks of tensor parallelism. Every rank sends its part to
// every other and adds the parts in the order of the ranks, so all get the same bits.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "runtime/platform.h"

namespace tokenmill {

// Another rank has closed its connection, sent something else, or stayed silent for too long.
struct PeerLost : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Communicator {
 public:
  Communicator(int rank, int size, double timeout_seconds);
  virtual ~Communicator() = default;

  // The most bytes that one rank contributes to one round.
  static constexpr size_t kRoundBytes = 1 << 20;

  // Where this rank writes its part of the next round.
  virtual float* outbox() = 0;
  // Runs a round in which rank r contributes counts[r] floats. With `root_only`, only rank 0
  // may read the parts afterwards.
  virtual void exchange(std::span<const size_t> counts, bool root_only) = 0;
  // A rank's part of the last round.
  virtual const float* part(int rank) const = 0;

  // Makes the present wait, and every later one, throw. Any thread may call it.
  void abort() { is_aborted_ = true; }

  const int rank;
  const int size;

 protected:
  using Clock = std::chrono::steady_clock;

  // Throws if the wait for `peer`, which began at `since`, must end.
  void check_wait(int peer, Clock::time_point since) const;
  // Waking a sleeping process takes longer than most waits between two layers.
  static bool should_spin(Clock::time_point since);

 private:
  const std::chrono::duration<double> timeout_;
  std::atomic<bool> is_aborted_{false};
};

// For ranks on one host. Each has a counter and two alternating slots in zeroed shared memory.
class SharedMemoryCommunicator : public Communicator {
 public:
  SharedMemoryCommunicator(int rank, int size, double timeout_seconds, std::span<uint8_t> memory);

  static size_t bytes_for(int size);

  float* outbox() override { return slot(rank, rounds_ + 1); }
  void exchange(std::span<const size_t> counts, bool root_only) override;
  const float* part(int rank) const override { return slot(rank, rounds_); }

 private:
  std::atomic<uint64_t>& counter(int rank) const;
  float* slot(int rank, uint64_t round) const;

  uint8_t* memory_;
  uint64_t rounds_ = 0;
};

// For ranks on several hosts, with a connected, non-blocking TCP socket between each pair.
class SocketCommunicator : public Communicator {
 public:
  // `sockets` has a handle for each rank, and anything for this one. They are duplicated.
  SocketCommunicator(int rank, double timeout_seconds,
                     const std::vector<platform::Handle>& sockets);
  ~SocketCommunicator() override;

  float* outbox() override { return frames_[rank].data() + kHeaderFloats; }
  void exchange(std::span<const size_t> counts, bool root_only) override;
  const float* part(int rank) const override { return frames_[rank].data() + kHeaderFloats; }

 private:
  // The bytes of one round that have passed between this rank and another.
  struct Progress {
    size_t sent = 0, to_send = 0, received = 0, to_receive = 0;
  };

  // A frame is a marker and then the part.
  static constexpr size_t kHeaderFloats = 1;

  static size_t sendable(const Progress& progress);
  bool send_some(int peer, Progress& progress);
  bool receive_some(int peer, Progress& progress);
  void sleep_until_ready(const std::vector<Progress>& progress) const;

  std::vector<platform::Handle> sockets_;
  std::vector<std::vector<float>> frames_;
};

}  // namespace tokenmill
