#pragma once

#include <pthread.h>

#include "common/basics.hpp"

#ifndef __GLIBC__
#error "shmreplay needs Linux with glibc"
#endif

namespace shmreplay {

// A mutex in shared memory whose next taker learns that its holder died.
class RobustLock {
 public:
  // After from_dead, repair and call mark_repaired() before release(), or the lock is ruined.
  enum class Taken { no, yes, from_dead };

  void initialise();

  Taken try_take() { return outcome(pthread_mutex_trylock(&mutex_)); }
  // Retries for about as long as a large batch holds the lock.
  Taken spin();
  // Sleeps. A waiter killed just after its wake-up takes the wake-up along, so keep this short.
  Taken take_within(i64 nanoseconds);

  void mark_repaired() { pthread_mutex_consistent(&mutex_); }
  void release() { pthread_mutex_unlock(&mutex_); }

  // The holder's process id, or 0. Takes nothing.
  int holder() const;
  bool holder_died() const;

 private:
  static Taken outcome(int result);
  u32 futex_word() const;

  pthread_mutex_t mutex_;
};

}  // namespace shmreplay
