#pragma once

#include <atomic>

#include "common/basics.hpp"

namespace shmreplay {

// For each turn of a loop that waits without sleeping.
inline void relax_cpu() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

// A mutex in shared memory whose word names its holder, so that anyone can ask whether the holder
// lives, and take the lock from one that does not.
//
// A robust pthread mutex would not do. The kernel marks that through a list in the dead process's
// own memory, which the OOM reaper and process_mrelease may have freed first. It also names its
// holder by thread id, which means nothing in another PID namespace.
class ClientLock {
 public:
  // A holder's name is never 0, and fits this many bits.
  static constexpr u32 kNameBits = 31;

  bool try_take(u32 name) {
    u32 vacant = 0;
    return word_.compare_exchange_strong(vacant, name, std::memory_order_acquire);
  }
  // Retries for about as long as a large batch holds the lock.
  bool spin(u32 name);
  // Sleeps once. A waiter killed just after its wake-up takes the wake-up along, so keep it short.
  bool take_within(u32 name, i64 nanoseconds);
  // False if the lock is no longer that holder's.
  bool take_from_dead(u32 dead_holder, u32 name);

  // Returns whether anyone may have been asleep on it.
  bool release() {
    const bool sleepers = word_.exchange(0, std::memory_order_release) & kSleepers;
    if (sleepers) wake_one();
    return sleepers;
  }

  // The holder's name, or 0.
  u32 holder() const { return word_.load(std::memory_order_relaxed) & ~kSleepers; }

 private:
  static constexpr u32 kSleepers = u32{1} << kNameBits;

  void wake_one();

  std::atomic<u32> word_;
};

}  // namespace shmreplay
