#pragma once

#include <atomic>

#include "common/basics.hpp"

namespace shmreplay {

// A number for the calling thread, from 1. Unlike the system's ids, it does not pass to a later
// thread of the process.
inline u32 this_thread() {
  static std::atomic<u32> numbers_issued{0};
  thread_local const u32 number = ++numbers_issued;
  return number;
}

}  // namespace shmreplay
