// Numbered places at which a test build kills its own process. A release build has none.
#pragma once

#ifdef SHMREPLAY_CRASH_POINTS
#include <csignal>
#endif

namespace shmreplay {

#ifdef SHMREPLAY_CRASH_POINTS
inline long points_until_signal = 0;  // 0: never
inline int crash_signal = SIGKILL;

inline void crash_point() {
  if (points_until_signal > 0 && --points_until_signal == 0) raise(crash_signal);
}
#else
inline void crash_point() {}
#endif

// A signal stops a process between two instructions, and all its earlier stores land. So to order
// stores against SIGKILL, only the compiler has to be held back.
inline void order_stores() {
  asm volatile("" ::: "memory");
  crash_point();
}

}  // namespace shmreplay
