#undef _WIN32_WINNT
#define _WIN32_WINNT 0x0A00  // Windows 10
#include <winsock2.h>
// This has to follow winsock2.h.
#include <windows.h>

#include <system_error>
#include <vector>

#include "runtime/platform.h"

namespace tokenmill::platform {
namespace {

// CREATE_WAITABLE_TIMER_HIGH_RESOLUTION and PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE, which older
// headers lack
constexpr DWORD kHighResolutionTimer = 2, kArmDotProduct = 43;

HANDLE handle_of(Handle file) { return reinterpret_cast<HANDLE>(file); }

int64_t joined(DWORD high, DWORD low) { return int64_t(high) << 32 | low; }

Transfer transfer_of(int result) {
  if (result > 0) return {size_t(result), ""};
  if (result == 0) return {0, "it has closed the connection"};
  const int error = WSAGetLastError();
  // The system's own text would be in the user's code page, and not in UTF-8.
  return {0, error == WSAEWOULDBLOCK ? "" : "Winsock error " + std::to_string(error)};
}

}  // namespace

size_t page_bytes() {
  SYSTEM_INFO system;
  GetSystemInfo(&system);
  return system.dwPageSize;
}

void* map_zeros(size_t bytes) {
  return VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}

void unmap(void* mapping, size_t) { VirtualFree(mapping, 0, MEM_RELEASE); }

// Large pages would need a privilege that users do not have.
void advise(std::span<const uint8_t> pages, Advice advice) {
  WIN32_MEMORY_RANGE_ENTRY range{const_cast<uint8_t*>(pages.data()), pages.size()};
  if (advice == Advice::will_need) PrefetchVirtualMemory(GetCurrentProcess(), 1, &range, 0);
  // Unlocking pages that are not locked takes them out of the working set.
  if (advice == Advice::wont_need) VirtualUnlock(range.VirtualAddress, range.NumberOfBytes);
}

Handle duplicate_file(Handle file, const std::string& name) {
  HANDLE process = GetCurrentProcess(), copy;
  if (!DuplicateHandle(process, handle_of(file), process, &copy, 0, FALSE, DUPLICATE_SAME_ACCESS)) {
    throw std::system_error(EBADF, std::generic_category(), name);
  }
  return reinterpret_cast<Handle>(copy);
}

void close_file(Handle file) { CloseHandle(handle_of(file)); }

std::pair<int64_t, int64_t> file_stamp(Handle file) {
  BY_HANDLE_FILE_INFORMATION status;
  if (!GetFileInformationByHandle(handle_of(file), &status)) return {-1, -1};
  return {joined(status.nFileSizeHigh, status.nFileSizeLow),
          joined(status.ftLastWriteTime.dwHighDateTime, status.ftLastWriteTime.dwLowDateTime)};
}

void drop_from_cache(Handle, uint64_t, uint64_t) {}

void survive_read_faults(std::span<const uint8_t> (*)(uintptr_t)) {}

Handle duplicate_socket(Handle socket) {
  WSAPROTOCOL_INFOW protocol;
  if (WSADuplicateSocketW(socket, GetCurrentProcessId(), &protocol) != 0) return kNoHandle;
  const SOCKET copy = WSASocketW(FROM_PROTOCOL_INFO, FROM_PROTOCOL_INFO, FROM_PROTOCOL_INFO,
                                 &protocol, 0, WSA_FLAG_OVERLAPPED | WSA_FLAG_NO_HANDLE_INHERIT);
  u_long is_non_blocking = 1;
  ioctlsocket(copy, FIONBIO, &is_non_blocking);
  return Handle(copy);
}

void close_socket(Handle socket) { closesocket(socket); }

Transfer send(Handle socket, std::span<const char> data) {
  return transfer_of(::send(socket, data.data(), int(data.size()), 0));
}

Transfer receive(Handle socket, std::span<char> into, bool only_peeks) {
  return transfer_of(recv(socket, into.data(), int(into.size()), only_peeks ? MSG_PEEK : 0));
}

void wait_for_any(std::span<const SocketWait> waits, std::chrono::milliseconds longest) {
  std::vector<WSAPOLLFD> polled;
  for (const SocketWait& wait : waits) {
    const int events = (wait.to_send ? POLLOUT : 0) | (wait.to_receive ? POLLIN : 0);
    polled.push_back({SOCKET(wait.socket), short(events), 0});
  }
  WSAPoll(polled.data(), ULONG(polled.size()), int(longest.count()));
}

bool pin(std::thread&, std::span<const int>) { return false; }

void sleep_briefly(std::chrono::microseconds time) {
  HANDLE timer = CreateWaitableTimerExW(nullptr, nullptr, kHighResolutionTimer, TIMER_ALL_ACCESS);
  if (!timer) return std::this_thread::yield();
  LARGE_INTEGER due;
  due.QuadPart = -10 * time.count();  // A negative time counts from now, in units of 100 ns.
  if (SetWaitableTimer(timer, &due, 0, nullptr, nullptr, FALSE)) {
    WaitForSingleObject(timer, INFINITE);
  }
  CloseHandle(timer);
}

ArmFeatures arm_features() { return {IsProcessorFeaturePresent(kArmDotProduct) != 0, false}; }

// A Windows that saves the tiles gives a thread room for them at their first use.
bool request_amx_tiles() { return true; }

}  // namespace tokenmill::platform
