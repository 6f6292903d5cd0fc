#pragma once

#include <sys/random.h>

#include <cerrno>

#include "common/basics.hpp"

namespace shmreplay {

inline u64 system_random_bits() {
  u64 bits;
  while (getrandom(&bits, sizeof bits, 0) < 0) {
    if (errno != EINTR) fail_call("getrandom", errno);
  }
  return bits;
}

// SplitMix64. Each handle has its own, and uses it under the table's lock.
class Random {
 public:
  explicit Random(u64 seed) : state_(seed) { state_ = bits(); }

  u64 bits() {
    u64 mixed = state_ += 0x9e3779b97f4a7c15;
    mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9;
    mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111eb;
    return mixed ^ mixed >> 31;
  }

  u32 below(u32 bound) {
    __extension__ using Wide = unsigned __int128;
    return static_cast<u32>(static_cast<Wide>(bits()) * bound >> 64);
  }

  // In [0, 1).
  double fraction() { return static_cast<double>(static_cast<i64>(bits() >> 11)) * 0x1p-53; }

 private:
  u64 state_;
};

}  // namespace shmreplay
