// Copying a few bytes many times, where a call of memcpy would take longer than the copy.
#pragma once

#include <algorithm>

#include "common/basics.hpp"

namespace shmreplay {

// Moves kHead bytes and then, unless that is all, the last kTail.
template <u64 kHead, u64 kTail>
struct Moves {
  [[gnu::always_inline]] void operator()(char* to, const char* from, u64 bytes) const {
    move<kHead>(to, from);
    if constexpr (kTail != 0) move<kTail>(to + bytes - kTail, from + bytes - kTail);
  }

  // As vectors, since GCC splits a memcpy into halves of what AVX2 can move.
  template <u64 kBytes>
  [[gnu::always_inline]] static void move(char* to, const char* from) {
    using Vector = char __attribute__((vector_size(32), aligned(1), may_alias));
    if constexpr (kBytes < sizeof(Vector)) std::memcpy(to, from, kBytes);
    for (u64 i = 0; i < kBytes / sizeof(Vector); ++i)
      reinterpret_cast<Vector*>(to)[i] = reinterpret_cast<const Vector*>(from)[i];
  }
};

struct AnySize {
  void operator()(char* to, const char* from, u64 bytes) const { std::memcpy(to, from, bytes); }
};

// Chooses the fewest moves for that many bytes, once for a whole loop.
template <u64 kHead = 1, class Loop>
[[gnu::always_inline]] inline void with_copy_for(u64 bytes, Loop loop) {
  constexpr u64 kShortTail = std::min<u64>(kHead, 16);
  if constexpr (kHead > 64) {
    loop(AnySize{});
  } else if (bytes >= 2 * kHead) {
    with_copy_for<2 * kHead>(bytes, loop);
  } else if (bytes == kHead) {
    loop(Moves<kHead, 0>{});
  } else if (bytes > kHead + kShortTail) {
    loop(Moves<kHead, kHead>{});
  } else if (bytes > kHead) {
    loop(Moves<kHead, kShortTail>{});
  }
}

}  // namespace shmreplay
