#include "sync/client_lock.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

namespace shmreplay {
namespace {

constexpr i64 kSpinTime = 40'000;
constexpr int kFirstBackOff = 1, kLongestBackOff = 8;

}  // namespace

bool ClientLock::spin(u32 name) {
  const i64 give_up = now() + kSpinTime;
  int pauses = kFirstBackOff;
  while (now() < give_up) {
    for (int i = 0; i < pauses; ++i) relax_cpu();
    if (holder() == 0 && try_take(name)) return true;
    // Backing off lets the holder run several calls while the table's lines are in its cache.
    pauses = std::min(2 * pauses, kLongestBackOff);
  }
  return false;
}

bool ClientLock::take_within(u32 name, i64 nanoseconds) {
  // Whoever has slept takes the lock as contended, since others may still be asleep.
  if (try_take(name | kSleepers)) return true;
  u32 seen = word_.load(std::memory_order_relaxed);
  if (seen != 0 && word_.compare_exchange_strong(seen, seen | kSleepers)) {
    const timespec longest{nanoseconds / kSecond, nanoseconds % kSecond};
    syscall(SYS_futex, &word_, FUTEX_WAIT, seen | kSleepers, &longest);
  }
  return try_take(name | kSleepers);
}

bool ClientLock::take_from_dead(u32 dead_holder, u32 name) {
  u32 seen = word_.load(std::memory_order_relaxed);
  while ((seen & ~kSleepers) == dead_holder) {
    if (word_.compare_exchange_weak(seen, name | kSleepers, std::memory_order_acquire)) return true;
  }
  return false;
}

void ClientLock::wake_one() { syscall(SYS_futex, &word_, FUTEX_WAKE, 1); }

}  // namespace shmreplay
