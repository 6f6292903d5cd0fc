#pragma once

#include <semaphore.h>

#include <cerrno>
#include <memory>

#include "common/basics.hpp"

// Null before glibc 2.30. Wheels are built for an older one, but must use this where it exists: a
// wait by the time of day grows when somebody sets the clock back.
extern "C" [[gnu::weak]] int sem_clockwait(sem_t*, clockid_t, const timespec*);

namespace shmreplay {

// A named semaphore used as a wake-up signal. A signal can be lost or stale, so waiters recheck.
class Semaphore {
 public:
  explicit Semaphore(const std::string& name) : semaphore_(sem_open(name.c_str(), 0)) {
    if (semaphore_.get() == SEM_FAILED) fail_call("sem_open", errno);
  }

  void post() { sem_post(semaphore_.get()); }

  void forget_posts() {
    while (sem_trywait(semaphore_.get()) == 0) {
    }
  }

  // False if the time ran out or a signal arrived.
  bool wait(i64 nanoseconds) {
    const timespec until =
        time_after(sem_clockwait ? CLOCK_MONOTONIC : CLOCK_REALTIME, nanoseconds);
    if (!sem_clockwait) return sem_timedwait(semaphore_.get(), &until) == 0;
    return sem_clockwait(semaphore_.get(), CLOCK_MONOTONIC, &until) == 0;
  }

 private:
  struct Close {
    void operator()(sem_t* semaphore) const { sem_close(semaphore); }
  };
  std::unique_ptr<sem_t, Close> semaphore_;
};

}  // namespace shmreplay
