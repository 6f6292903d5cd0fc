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
};

// The tail is the newest steps, which later items will need. A sink is told:
//   push(is_final)                  the event's row, or its final one, joins the tail
//   emit(length, anchor, terminal)  the whole tail makes an item
//   drop(count)                     the tail's oldest rows leave it, and some stay
//   close()                         the episode is over
class Cutter {
 public:
  u32 tail() const { return tail_; }

  // In the middle of a long episode, each plain step completes one item and lets one row go, and
  // the cutter stays as it is. This is that state, unless items start less often than at every
  // step.
  static std::optional<Cutter> steady(const ItemShape& shape) {
    Cutter cutter;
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
    if (restarts_on(event)) return nullptr;
    if (event & kStep && phase_ == Phase::unstarted)
      return "has no first observation; call start() before step()";
    if (event & kStep && phase_ == Phase::ended)
      return "has ended its episode; call start() before step()";
    if (event == kStart && phase_ == Phase::open)
      return "is in the middle of an episode; call end_episode() before start()";
    return nullptr;
  }

  // For windows and episodes, which take events in any order.
  template <class Sink>
  void advance_windows(const ItemShape& shape, u8 event, Sink& sink) {
    if (event & kStep && skip_) {
      --skip_;  // between two windows
    } else if (event & kStep) {
      push(false, sink);
      ++pending_;
      if (tail_ == shape.length) {
        sink.emit(tail_, 0, false);
        const u32 dropped = std::min(shape.stride, tail_);
        pending_ = 0;
        skip_ = shape.stride - dropped;
        drop(dropped, sink);
      }
    }
    if (event & kEnd) {
      if (pending_ && shape.pad) sink.emit(tail_, 0, false);
      close(sink);
    }
  }

  // For an event that has no objection().
  template <class Sink>
  void advance_transitions(const ItemShape& shape, u8 event, Sink& sink) {
    if (event == kStart) return start(Phase::open, sink);
    if (restarts_on(event)) return start(Phase::restarted, sink);
    if (event & kStep) {
      push(event & kRestart, sink);
      phase_ = Phase::open;
      ++pending_;
      if (pending_ == shape.length) emit_oldest(shape, event, sink);
    }
    if (event & kEnd && phase_ != Phase::unstarted) {
      while (pending_) emit_oldest(shape, event, sink);
      close(sink);
      phase_ = event & kStep ? Phase::ended : Phase::unstarted;
      if (event & kRestart) start(Phase::restarted, sink);
    }
  }

 private:
  // An episode that the environment began by itself is `restarted`, and start() may replace it.
  enum class Phase : u32 { unstarted, open, restarted, ended };

  // Whether this is the reset step of a next-step autoreset, whose other values mean nothing.
  bool restarts_on(u8 event) const {
    return phase_ == Phase::ended && event & kStart && event & kStep;
  }

  template <class Sink>
  void start(Phase phase, Sink& sink) {
    close(sink);
    push(false, sink);
    phase_ = phase;
  }

  template <class Sink>
  void emit_oldest(const ItemShape& shape, u8 event, Sink& sink) {
    sink.emit(tail_, tail_ - 1 - pending_, event & kTerminal);
    --pending_;
    if (tail_ - pending_ > shape.frame_stack) drop(1, sink);
  }

  template <class Sink>
  void push(bool is_final, Sink& sink) {
    sink.push(is_final);
    ++tail_;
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
  u32 skip_ = 0;
  Phase phase_ = Phase::unstarted;
};

}  // namespace shmreplay
