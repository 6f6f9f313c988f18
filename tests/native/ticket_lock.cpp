// Prints the order in which eight waiters get a TicketLock, and its first holder, who asks again
// at once. Built with -fno-access-control, so that it sees when a waiter has taken its ticket.

#include "runtime/ticket_lock.h"

#include <cstdio>
#include <thread>
#include <vector>

namespace {

uint64_t tickets_issued(tokenmill::TicketLock& lock) {
  std::lock_guard guard(lock.mutex_);
  return lock.issued_;
}

}  // namespace

int main() {
  tokenmill::TicketLock lock;
  std::vector<std::thread> waiters;
  lock.lock();
  for (int waiter = 0; waiter < 8; ++waiter) {
    const uint64_t issued = tickets_issued(lock);
    waiters.emplace_back([&lock, waiter] {
      std::lock_guard turn(lock);
      std::printf("%d ", waiter);
    });
    while (tickets_issued(lock) == issued) std::this_thread::yield();
  }
  std::printf("holder ");
  lock.unlock();
  lock.lock();
  std::printf("holder");
  lock.unlock();
  for (std::thread& waiter : waiters) waiter.join();
}
