#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#ifdef __linux__
#include <sched.h>
#include <sys/auxv.h>
#include <sys/syscall.h>
#endif

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <system_error>
#include <vector>

#include "runtime/platform.h"

namespace tokenmill::platform {
namespace {

std::span<const uint8_t> (*faulted_mapping)(uintptr_t);
struct sigaction earlier_action;

bool replace_with_zeros(std::span<const uint8_t> mapping) {
  return !mapping.empty() && mmap(const_cast<uint8_t*>(mapping.data()), mapping.size(), PROT_READ,
                                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED;
}

void on_bus_error(int signal, siginfo_t* info, void*) {
  const bool is_fault = info->si_code > 0 && info->si_code != SI_USER;  // macOS's is positive.
  if (is_fault && replace_with_zeros(faulted_mapping(uintptr_t(info->si_addr)))) return;
  // The faulting instruction runs again, and meets the earlier handler.
  sigaction(signal, &earlier_action, nullptr);
  if (!is_fault) raise(signal);
}

Transfer transfer_of(ssize_t result) {
  if (result > 0) return {size_t(result), ""};
  if (result == 0) return {0, "it has closed the connection"};
  const bool would_wait = errno == EAGAIN || errno == EWOULDBLOCK || errno == EINTR;
  return {0, would_wait ? "" : std::strerror(errno)};
}

}  // namespace

size_t page_bytes() { return sysconf(_SC_PAGESIZE); }

#ifdef __EMSCRIPTEN__

// Its mmap only wraps malloc, and refuses 2 GiB or more.
void* map_zeros(size_t bytes) { return std::calloc(bytes, 1); }

void unmap(void* mapping, size_t) { std::free(mapping); }

#else

void* map_zeros(size_t bytes) {
  void* mapping = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return mapping == MAP_FAILED ? nullptr : mapping;
}

void unmap(void* mapping, size_t bytes) { munmap(mapping, bytes); }

#endif

void advise(std::span<const uint8_t> pages, Advice advice) {
  void* start = const_cast<uint8_t*>(pages.data());
  if (advice == Advice::will_need) madvise(start, pages.size(), MADV_WILLNEED);
  if (advice == Advice::wont_need) madvise(start, pages.size(), MADV_DONTNEED);
#ifdef __linux__
  if (advice == Advice::huge_pages) madvise(start, pages.size(), MADV_HUGEPAGE);
#endif
}

Handle duplicate_file(Handle file, const std::string& name) {
  const int copy = fcntl(int(file), F_DUPFD_CLOEXEC, 0);
  if (copy < 0) throw std::system_error(errno, std::generic_category(), name);
  return copy;
}

void close_file(Handle file) { close(int(file)); }

std::pair<int64_t, int64_t> file_stamp(Handle file) {
  struct stat status;
  if (fstat(int(file), &status) != 0) return {-1, -1};
#ifdef __APPLE__
  const timespec written = status.st_mtimespec;
#else
  const timespec written = status.st_mtim;
#endif
  return {status.st_size, written.tv_sec * int64_t(1'000'000'000) + written.tv_nsec};
}

void drop_from_cache([[maybe_unused]] Handle file, [[maybe_unused]] uint64_t start,
                     [[maybe_unused]] uint64_t end) {
#ifdef __linux__
  posix_fadvise(int(file), start, end - start, POSIX_FADV_DONTNEED);
#endif
}

void survive_read_faults(std::span<const uint8_t> (*mapping_at)(uintptr_t)) {
  faulted_mapping = mapping_at;
  struct sigaction action = {};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGBUS, &action, &earlier_action);
}

Handle duplicate_socket(Handle socket) { return fcntl(int(socket), F_DUPFD_CLOEXEC, 0); }

void close_socket(Handle socket) { close(int(socket)); }

Transfer send(Handle socket, std::span<const char> data) {
  return transfer_of(::send(int(socket), data.data(), data.size(), MSG_NOSIGNAL));
}

Transfer receive(Handle socket, std::span<char> into, bool only_peeks) {
  return transfer_of(recv(int(socket), into.data(), into.size(), only_peeks ? MSG_PEEK : 0));
}

void wait_for_any(std::span<const SocketWait> waits, std::chrono::milliseconds longest) {
  std::vector<pollfd> polled;
  for (const SocketWait& wait : waits) {
    const int events = (wait.to_send ? POLLOUT : 0) | (wait.to_receive ? POLLIN : 0);
    polled.push_back({int(wait.socket), short(events), 0});
  }
  poll(polled.data(), polled.size(), int(longest.count()));
}

bool pin([[maybe_unused]] std::thread& thread, [[maybe_unused]] std::span<const int> cpus) {
#if defined(__linux__) && !defined(__ANDROID__)
  cpu_set_t mask[kMaxCpus / CPU_SETSIZE] = {};
  for (int cpu : cpus) CPU_SET_S(cpu, sizeof(mask), mask);
  return pthread_setaffinity_np(thread.native_handle(), sizeof(mask), mask) == 0;
#else
  return false;
#endif
}

void sleep_briefly(std::chrono::microseconds time) { std::this_thread::sleep_for(time); }

ArmFeatures arm_features() {
#if defined(__aarch64__) && defined(__linux__)
  // HWCAP_ASIMDDP and HWCAP2_I8MM, which older headers lack
  constexpr unsigned long kDotProduct = 1 << 20, kI8mm = 1 << 13;
  return {(getauxval(AT_HWCAP) & kDotProduct) != 0, (getauxval(AT_HWCAP2) & kI8mm) != 0};
#elif defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)
  // As on every Mac with Apple silicon. i8mm is only known to gain on Arm's own cores.
  return {true, false};
#else
  return {};
#endif
}

// Linux refuses before 5.16, in some sandboxes, and if a thread's signal stack is too small for the
// tiles. Its permission outlasts a fork.
bool request_amx_tiles() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr long kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr long kTileData = 18;               // XFEATURE_XTILEDATA
  static const bool granted = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  return granted;
#else
  return false;
#endif
}

}  // namespace tokenmill::platform
