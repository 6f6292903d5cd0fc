// What an item of a sequenced table is. This is part of the shared layout: see layout.hpp.
#pragma once

#include "common/basics.hpp"

namespace shmreplay {

enum class ItemKind : u32 { plain, windows, episodes, transitions };

// How a stream cuts steps into items.
struct ItemShape {
  ItemKind kind;
  u32 length;  // of a window; the longest episode item; n_step
  u32 stride;
  bool pad;
  u32 frame_stack;
  bool zero_padding;
  bool tails;   // windows start all the way to an episode's last step
  bool future;  // a transition's run goes on to the end of its episode
  double discount;
};

// The steps of an item in a sequenced table: row `first`, and those after it in its stream.
struct Run {
  u32 first, length;
  // Transitions only. The run ends with the next observation or, with `future`, its episode's last.
  u32 anchor;    // the observation's place in the run
  float reward;  // 0 where samples read rewards from the rows
  // 0.0 if the transition's last step terminated. One that is zero for another reason is -0.0.
  float bootstrap_discount;
};

// A window or an episode has no use for those two floats. They keep the number of its first step in
// its stream, 16 bits each and counted from 1, which tells episodes() whether two items adjoin.
inline void number_window(Run& run, u32 step_number) {
  run.reward = static_cast<float>(static_cast<i32>(step_number & 0xffff) + 1);
  run.bootstrap_discount = static_cast<float>(static_cast<i32>(step_number >> 16) + 1);
}

}  // namespace shmreplay
