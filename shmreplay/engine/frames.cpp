#include "engine/frames.hpp"

#include <algorithm>

namespace shmreplay {
namespace {

template <u64 kBytes>
using MoveOf = std::integral_constant<u64, kBytes>;

// Gives the loop the size of a move that covers a stretch. A short stretch goes in one instruction,
// which may reach into the next stretch, but no further.
template <class Loop>
void with_move_for(u64 stretch_bytes, Loop loop) {
  if (stretch_bytes == 1) return loop(MoveOf<1>{});
  if (stretch_bytes == 2) return loop(MoveOf<2>{});
  if (stretch_bytes <= 4) return loop(MoveOf<4>{});
  if (stretch_bytes <= 8) return loop(MoveOf<8>{});
  if (stretch_bytes <= 16) return loop(MoveOf<16>{});
  loop(stretch_bytes);
}

// Grey frames with the channels last. With a fixed count, the compiler makes vector shuffles of it.
void join_four_bytes(const char* __restrict frames, u64 pixels, char* __restrict stack) {
  for (u64 pixel = 0; pixel < pixels; ++pixel) {
    for (u64 frame = 0; frame < 4; ++frame)
      stack[4 * pixel + frame] = frames[frame * pixels + pixel];
  }
}

}  // namespace

void FrameLayout::join(const char* whole_frames, char* stack) const {
  if (frame_bytes() == 0) return;
  if (frames == 4 && stretch_bytes == 1) return join_four_bytes(whole_frames, stretches, stack);
  const auto copy_stretches = [=, layout = *this](u64 begin, u64 end, auto move) {
    char* to = stack + begin * layout.frames * layout.stretch_bytes;
    for (u64 stretch = begin; stretch < end; ++stretch) {
      const char* from = whole_frames + stretch * layout.stretch_bytes;
      for (u32 frame = 0; frame < layout.frames; ++frame) {
        std::memcpy(to, from, move);
        to += layout.stretch_bytes;
        from += layout.frame_bytes();
      }
    }
  };
  with_move_for(stretch_bytes, [&](auto move) { copy_stretches(0, stretches - 1, move); });
  copy_stretches(stretches - 1, stretches, stretch_bytes);
}

void FrameLayout::copy_frame(const char* stack, u32 frame, char* whole_frame) const {
  if (frame_bytes() == 0) return;
  const auto copy_stretches = [=, layout = *this](u64 begin, u64 end, auto move) {
#pragma GCC unroll 4
    for (u64 stretch = begin; stretch < end; ++stretch) {
      std::memcpy(whole_frame + stretch * layout.stretch_bytes,
                  stack + (stretch * layout.frames + frame) * layout.stretch_bytes, move);
    }
  };
  with_move_for(stretch_bytes, [&](auto move) { copy_stretches(0, stretches - 1, move); });
  copy_stretches(stretches - 1, stretches, stretch_bytes);
}

ShiftCheck::ShiftCheck(const FrameLayout& layout) : layout_(layout) {
  if (layout.stretches == 1) return;
  is_shared_.resize(layout.stack_bytes());
  const u64 turn = layout.frames * layout.stretch_bytes;
  for (u64 at = 0; at < layout.stack_bytes(); at += turn)
    std::fill_n(&is_shared_[at], turn - layout.stretch_bytes, ~char{0});
}

bool ShiftCheck::continues(const char* earlier, const char* later) const {
  if (layout_.frame_bytes() == 0) return true;
  const char* const shifted = earlier + layout_.stretch_bytes;
  const u64 bytes = layout_.stack_bytes() - layout_.stretch_bytes;
  if (layout_.stretches == 1) return std::memcmp(shifted, later, bytes) == 0;
  const char* const is_shared = is_shared_.data();
  char differences = 0;
  for (u64 at = 0; at < bytes; ++at)
    differences = static_cast<char>(differences | ((shifted[at] ^ later[at]) & is_shared[at]));
  return differences == 0;
}

}  // namespace shmreplay
