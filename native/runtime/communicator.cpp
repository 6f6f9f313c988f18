#include "runtime/communicator.h"

#include <algorithm>
#include <cstring>
#include <thread>

#include "runtime/require.h"

namespace tokenmill {
namespace {

using namespace std::chrono_literals;

// A counter has two cache lines to itself, since processors fetch them in pairs.
constexpr size_t kCounterBytes = 128;
constexpr size_t kRankBytes = kCounterBytes + 2 * Communicator::kRoundBytes;

// No frame of parallel/link.py, which shares the leader's sockets, starts with this byte.
constexpr char kMarker = 'X';
// Further bytes wait for the peer's marker: if a busy peer left them unread, TCP would time out.
constexpr size_t kLargestUnaskedBytes = 1 << 15;
constexpr auto kPollTime = 50ms;

[[noreturn]] void lose(int peer, const std::string& cause) {
  throw PeerLost("Rank " + std::to_string(peer) + " is lost: " + cause + ".");
}

size_t transferred(const platform::Transfer& transfer, int peer) {
  if (!transfer.failure.empty()) lose(peer, transfer.failure);
  return transfer.bytes;
}

}  // namespace

Communicator::Communicator(int rank, int size, double timeout_seconds)
    : rank(rank), size(size), timeout_(timeout_seconds) {
  require(rank >= 0 && rank < size, "there is no rank ", rank, " among ", size);
}

void Communicator::check_wait(int peer, Clock::time_point since) const {
  if (is_aborted_) lose(peer, "the ranks have parted");
  if (Clock::now() - since > timeout_) lose(peer, "it has been silent for too long");
}

bool Communicator::should_spin(Clock::time_point since) { return Clock::now() - since < 2ms; }

SharedMemoryCommunicator::SharedMemoryCommunicator(int rank, int size, double timeout_seconds,
                                                   std::span<uint8_t> memory)
    : Communicator(rank, size, timeout_seconds), memory_(memory.data()) {
  static_assert(std::atomic<uint64_t>::is_always_lock_free);
  const bool is_aligned = reinterpret_cast<uintptr_t>(memory_) % alignof(uint64_t) == 0;
  require(memory.size() >= bytes_for(size) && is_aligned, size, " ranks need ", bytes_for(size),
          " aligned bytes of shared memory");
}

size_t SharedMemoryCommunicator::bytes_for(int size) { return size * kRankBytes; }

std::atomic<uint64_t>& SharedMemoryCommunicator::counter(int rank) const {
  return *reinterpret_cast<std::atomic<uint64_t>*>(memory_ + rank * kRankBytes);
}

// Two slots are enough: a rank that has joined round n + 1 has finished reading round n.
float* SharedMemoryCommunicator::slot(int rank, uint64_t round) const {
  const size_t start = rank * kRankBytes + kCounterBytes + round % 2 * kRoundBytes;
  return reinterpret_cast<float*>(memory_ + start);
}

void SharedMemoryCommunicator::exchange(std::span<const size_t>, bool) {
  counter(rank).store(++rounds_, std::memory_order_release);
  const Clock::time_point since = Clock::now();
  for (int peer = 0; peer < size; ++peer) {
    while (counter(peer).load(std::memory_order_acquire) < rounds_) {
      check_wait(peer, since);
      if (should_spin(since)) {
        std::this_thread::yield();
      } else {
        platform::sleep_briefly(100us);
      }
    }
  }
}

SocketCommunicator::SocketCommunicator(int rank, double timeout_seconds,
                                       const std::vector<platform::Handle>& sockets)
    : Communicator(rank, static_cast<int>(sockets.size()), timeout_seconds),
      frames_(size, std::vector<float>(kHeaderFloats + kRoundBytes / sizeof(float))) {
  std::memset(frames_[rank].data(), kMarker, kHeaderFloats * sizeof(float));
  for (int peer = 0; peer < size; ++peer) {
    sockets_.push_back(peer == rank ? platform::kNoHandle
                                    : platform::duplicate_socket(sockets[peer]));
  }
}

SocketCommunicator::~SocketCommunicator() {
  for (platform::Handle socket : sockets_) {
    if (socket != platform::kNoHandle) platform::close_socket(socket);
  }
}

void SocketCommunicator::exchange(std::span<const size_t> counts, bool root_only) {
  const auto frame_bytes = [&](int from, int to) {
    const bool has_part = !root_only || to == 0;
    return sizeof(float) * (kHeaderFloats + (has_part ? counts[from] : 0));
  };
  std::vector<Progress> progress(size);
  for (int peer = 0; peer < size; ++peer) {
    if (peer == rank) continue;
    progress[peer].to_send = frame_bytes(rank, peer);
    progress[peer].to_receive = frame_bytes(peer, rank);
  }
  const auto is_pending = [](const Progress& own) {
    return own.sent < own.to_send || own.received < own.to_receive;
  };
  Clock::time_point since = Clock::now();
  while (true) {
    bool has_advanced = false;
    for (int peer = 0; peer < size; ++peer) {
      has_advanced |= send_some(peer, progress[peer]);
      has_advanced |= receive_some(peer, progress[peer]);
    }
    const auto pending = std::ranges::find_if(progress, is_pending);
    if (pending == progress.end()) return;
    if (has_advanced) since = Clock::now();
    check_wait(static_cast<int>(pending - progress.begin()), since);
    if (should_spin(since)) {
      std::this_thread::yield();
    } else {
      sleep_until_ready(progress);
    }
  }
}

size_t SocketCommunicator::sendable(const Progress& progress) {
  const size_t allowed = progress.received ? progress.to_send : kLargestUnaskedBytes;
  return std::min(progress.to_send, allowed) - progress.sent;
}

bool SocketCommunicator::send_some(int peer, Progress& progress) {
  if (sendable(progress) == 0) return false;
  const char* next = reinterpret_cast<const char*>(frames_[rank].data()) + progress.sent;
  const size_t count =
      transferred(platform::send(sockets_[peer], {next, sendable(progress)}), peer);
  progress.sent += count;
  return count > 0;
}

bool SocketCommunicator::receive_some(int peer, Progress& progress) {
  if (progress.received == progress.to_receive) return false;
  char* next = reinterpret_cast<char*>(frames_[peer].data()) + progress.received;
  if (progress.received == 0) {
    // Anything else is the peer's report of a failure, which stays in the socket for Python.
    if (!transferred(platform::receive(sockets_[peer], {next, 1}, true), peer)) return false;
    if (*next != kMarker) lose(peer, "it has left the step");
  }
  const size_t wanted = progress.to_receive - progress.received;
  const size_t count = transferred(platform::receive(sockets_[peer], {next, wanted}, false), peer);
  progress.received += count;
  return count > 0;
}

void SocketCommunicator::sleep_until_ready(const std::vector<Progress>& progress) const {
  std::vector<platform::SocketWait> waits;
  for (int peer = 0; peer < size; ++peer) {
    const Progress& own = progress[peer];
    const bool to_send = sendable(own) > 0, to_receive = own.received < own.to_receive;
    if (to_send || to_receive) waits.push_back({sockets_[peer], to_send, to_receive});
  }
  platform::wait_for_any(waits, kPollTime);
}

}  // namespace tokenmill
