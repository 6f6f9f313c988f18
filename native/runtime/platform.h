// All that the runtime asks of the operating system. platform_posix.cpp has it for Linux, macOS and
// WebAssembly, and platform_windows.cpp for Windows. No other file includes a system's headers.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <thread>
#include <utility>

namespace tokenmill::platform {

// A descriptor, or on Windows a HANDLE or a SOCKET.
using Handle = intptr_t;
constexpr Handle kNoHandle = -1;

// Memory

size_t page_bytes();
// Zeroed pages that take no memory until they are touched, or null.
void* map_zeros(size_t bytes);
void unmap(void* mapping, size_t bytes);

enum class Advice { huge_pages, will_need, wont_need };
// `pages` starts at a page. Advice that the system refuses or lacks only costs speed.
void advise(std::span<const uint8_t> pages, Advice advice);

// Files

// Throws std::system_error, which names the file.
Handle duplicate_file(Handle file, const std::string& name);
void close_file(Handle file);
// The size, and the time of the last write in the system's finest unit.
std::pair<int64_t, int64_t> file_stamp(Handle file);
// Frees the whole pages between these offsets that no process has mapped. Only Linux can.
void drop_from_cache(Handle file, uint64_t start, uint64_t end);

// From now on a failed read of a mapped file calls `mapping_at`, in a signal handler. If that
// returns a mapping, it turns into zeros and the read goes on. Call this only once.
// Windows lets nobody truncate a mapped file, and ends the process if its disk fails.
void survive_read_faults(std::span<const uint8_t> (*mapping_at)(uintptr_t address));

// Non-blocking sockets

// Returns kNoHandle on failure, with which every transfer then fails.
Handle duplicate_socket(Handle socket);
void close_socket(Handle socket);

struct Transfer {
  size_t bytes = 0;     // 0 if it would have had to wait
  std::string failure;  // empty unless the connection is lost
};
Transfer send(Handle socket, std::span<const char> data);
Transfer receive(Handle socket, std::span<char> into, bool only_peeks);

struct SocketWait {
  Handle socket;
  bool to_send, to_receive;
};
void wait_for_any(std::span<const SocketWait> waits, std::chrono::milliseconds longest);

// Threads

constexpr int kMaxCpus = 8192;  // Linux's limit
// Returns whether the system agreed. Only Linux does.
bool pin(std::thread& thread, std::span<const int> cpus);
// As std::this_thread::sleep_for, which on Windows takes up to 16 ms.
void sleep_briefly(std::chrono::microseconds time);

// The processor

struct ArmFeatures {
  bool has_dot_product = false, has_i8mm = false;
};
ArmFeatures arm_features();
// Asks the system to let all threads of this process use AMX's tiles. Returns whether they may.
bool request_amx_tiles();

}  // namespace tokenmill::platform
