// How one environment's steps are cut into items. Pure arithmetic: it touches no table.
#pragma once

#include <algorithm>
#include <optional>

#include "storage/layout.hpp"

namespace shmreplay {

// What happens to one environment at one moment. 0 is nothing.
enum Event : u8 {
  kStep = 1,
  kEnd = 2,       // alone, or after the step
  kTerminal = 4,  // with kEnd: nothing follows to bootstrap from
  // A first observation. With kStep: whichever of the two the episode's state calls for.
  kStart = 8,
  // With kStep and kEnd: the step has a final observation of its own, and the event's observation
  // is the first of the next episode.
  kRestart = 16,
  // With kStep: the step comes with the observation before it, which starts an episode. One that is
  // open ends first, as truncated.
  kBegin = 32,
};

// Which of an event's observations is meant: its own, a kRestart's final one or a kBegin's first.
enum class Brought { own, final, first };

// The tail is the rows of the newest steps, which later items will need. A sink is told:
//   push(brought, starts_episode)  that observation joins the tail; returns how many rows it takes
//   emit(length, anchor, steps, terminal)  the whole tail makes an item
//   leave_step(pending)  the oldest pending step has its item; returns how many rows it took
//   drop(count)          the tail's oldest rows leave it, and some stay
//   close()              the episode is over
class Cutter {
 public:
  u32 tail() const { return tail_; }
  // For transitions: whether an episode is open, and has a step.
  bool is_under_way() const { return phase_ == Phase::open; }

  // In the middle of a long episode, each plain step completes one item and lets one row go, and
  // the cutter stays as it is. This is that state, unless items start less often than at every
  // step.
  static std::optional<Cutter> steady(const ItemShape& shape) {
    Cutter cutter;
    if (shape.future) return std::nullopt;
    if (shape.kind == ItemKind::transitions) {
      cutter.tail_ = shape.frame_stack + shape.length - 1;
      cutter.pending_ = shape.length - 1;
      cutter.phase_ = Phase::open;
      return cutter;
    }
    if (shape.stride != 1 || shape.length == 1) return std::nullopt;
    cutter.tail_ = shape.length - 1;
    return cutter;
  }
  bool operator==(const Cutter& other) const {
    return std::memcmp(this, &other, sizeof other) == 0;
  }

  // Says how the event is out of order, or returns null.
  const char* objection(u8 event) const {
    if (restarts_on(event) || event & kBegin) return nullptr;
    if (event & kStep && phase_ == Phase::unstarted)
      return "has no first observation; call start() before step()";
    if (event & kStep && phase_ == Phase::ended)
      return "has ended its episode; call start() before step()";
    if (event == kStart && (phase_ == Phase::started || phase_ == Phase::open))
      return "is in the middle of an episode; call end_episode() before start()";
    return nullptr;
  }

  // For windows and episodes, which take events in any order.
  template <class Sink>
  void advance_windows(const ItemShape& shape, u8 event, Sink& sink) {
    if (event & kStep && skip_) {
      --skip_;  // between two windows
    } else if (event & kStep) {
      tail_ += sink.push(Brought::own, false);
      ++pending_;
      if (tail_ == shape.length) {
        sink.emit(tail_, 0, 0, false);
        const u32 dropped = std::min(shape.stride, tail_);
        pending_ = 0;
        skip_ = shape.stride - dropped;
        drop(dropped, sink);
      }
    }
    if (event & kEnd) {
      if (pending_ && shape.pad && !shape.tails) sink.emit(tail_, 0, 0, false);
      while (tail_ && shape.tails) {
        sink.emit(tail_, 0, 0, false);
        drop(std::min(shape.stride, tail_), sink);
      }
      close(sink);
    }
  }

  // For an event that has no objection().
  template <class Sink>
  void advance_transitions(const ItemShape& shape, u8 event, Sink& sink) {
    if (event == kStart) return start(Phase::started, Brought::own, sink);
    if (restarts_on(event)) return start(Phase::restarted, Brought::own, sink);
    if (event & kBegin) {
      while (pending_) emit_oldest(shape, false, sink);
      start(Phase::started, Brought::first, sink);
    }
    if (event & kStep) {
      const u32 rows = sink.push(event & kRestart ? Brought::final : Brought::own, false);
      tail_ += rows;
      extra_rows_ += rows - 1;
      phase_ = Phase::open;
      ++pending_;
      if (pending_ == shape.length && !shape.future) emit_oldest(shape, event & kTerminal, sink);
    }
    if (event & kEnd && phase_ != Phase::unstarted) {
      while (pending_) emit_oldest(shape, event & kTerminal, sink);
      close(sink);
      phase_ = event & kStep ? Phase::ended : Phase::unstarted;
      if (event & kRestart) start(Phase::restarted, Brought::own, sink);
    }
  }

 private:
  // An episode is `open` from its first step on. Before that, one that the environment began by
  // itself is `restarted`, and start() may replace it.
  enum class Phase : u32 { unstarted, started, restarted, open, ended };

  // Whether this is the reset step of a next-step autoreset, whose other values mean nothing.
  bool restarts_on(u8 event) const {
    return phase_ == Phase::ended && event & kStart && event & kStep;
  }

  template <class Sink>
  void start(Phase phase, Brought brought, Sink& sink) {
    close(sink);
    tail_ = sink.push(brought, true);
    phase_ = phase;
  }

  template <class Sink>
  void emit_oldest(const ItemShape& shape, bool has_terminated, Sink& sink) {
    const u32 anchor = tail_ - 1 - pending_ - extra_rows_;
    const u32 steps = std::min(pending_, shape.length);
    sink.emit(tail_, anchor, steps, has_terminated && steps == pending_);
    const u32 rows = sink.leave_step(pending_);
    --pending_;
    extra_rows_ -= rows - 1;
    const u32 frames = anchor + 1 + rows;  // up to the next item's observation
    if (frames > shape.frame_stack) drop(frames - shape.frame_stack, sink);
  }

  template <class Sink>
  void drop(u32 count, Sink& sink) {
    tail_ -= count;
    if (tail_) sink.drop(count);
  }

  template <class Sink>
  void close(Sink& sink) {
    sink.close();
    tail_ = pending_ = skip_ = 0;
  }

  u32 tail_ = 0;
  u32 pending_ = 0;  // the newest steps, which no item covers yet
  union {
    u32 skip_ = 0;    // windows: the steps until the next one starts
    u32 extra_rows_;  // transitions: what the pending steps take beyond a row each
  };
  Phase phase_ = Phase::unstarted;
};

}  // namespace shmreplay
