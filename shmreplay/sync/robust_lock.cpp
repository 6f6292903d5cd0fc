#include "sync/robust_lock.hpp"

#include <linux/futex.h>

#include <algorithm>
#include <cerrno>
#include <fstream>

namespace shmreplay {
namespace {

constexpr i64 kSpinTime = 40'000;
constexpr int kLongestBackOff = 64;

void relax_cpu() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

}  // namespace

void RobustLock::initialise() {
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  const int result = pthread_mutex_init(&mutex_, &attributes);
  pthread_mutexattr_destroy(&attributes);
  if (result != 0) fail_call("pthread_mutex_init", result);
}

RobustLock::Taken RobustLock::outcome(int result) {
  if (result == 0) return Taken::yes;
  if (result == EBUSY || result == ETIMEDOUT) return Taken::no;
  if (result == EOWNERDEAD) return Taken::from_dead;
  fail_call("locking a table", result);
}

RobustLock::Taken RobustLock::spin() {
  const i64 give_up = now() + kSpinTime;
  // Backing off lets the holder run several calls while the table's lines are in its cache.
  for (int pauses = 8; now() < give_up; pauses = std::min(2 * pauses, kLongestBackOff)) {
    for (int i = 0; i < pauses; ++i) relax_cpu();
    if (futex_word() & FUTEX_TID_MASK) continue;
    if (const Taken taken = try_take(); taken != Taken::no) return taken;
  }
  return Taken::no;
}

RobustLock::Taken RobustLock::take_within(i64 nanoseconds) {
#if __GLIBC_PREREQ(2, 30)
  const timespec until = time_after(CLOCK_MONOTONIC, nanoseconds);
  return outcome(pthread_mutex_clocklock(&mutex_, CLOCK_MONOTONIC, &until));
#else
  const timespec until = time_after(CLOCK_REALTIME, nanoseconds);
  return outcome(pthread_mutex_timedlock(&mutex_, &until));
#endif
}

// The kernel's robust-futex ABI fixes this word: the holder's thread id and two flags.
u32 RobustLock::futex_word() const {
  return static_cast<u32>(__atomic_load_n(&mutex_.__data.__lock, __ATOMIC_RELAXED));
}

bool RobustLock::holder_died() const { return futex_word() & FUTEX_OWNER_DIED; }

int RobustLock::holder() const {
  const u32 thread = futex_word() & FUTEX_TID_MASK;
  if (thread == 0) return 0;
  std::ifstream status(text("/proc/", thread, "/status"));
  for (std::string line; std::getline(status, line);) {
    if (line.rfind("Tgid:", 0) == 0) return std::stoi(line.substr(5));
  }
  return 0;
}

}  // namespace shmreplay
