// How one environment's steps are cut into items. Pure arithmetic: it touches no table.
#pragma once

#include <algorithm>

#include "common/basics.hpp"

namespace shmreplay {

enum class ItemKind : u32 { windows, episodes, transitions };

struct ItemShape {
  ItemKind kind;
  u32 length;  // of a window; the longest episode item; n_step
  u32 stride;
  bool pad;
  u32 frame_stack;
  double discount;
};

// What happens to one environment. All but kEnd bring a row; 0 is nothing.
enum Event : u8 {
  kStep = 1,
  kEnd = 2,       // alone, or after the step
  kTerminal = 4,  // with kEnd: nothing follows to bootstrap from
  kStart =
      8,  // a first observation. With kStep: whichever of the two the episode's state calls for
};

// The tail is the steps that later items will need. A sink keeps it:
//   push()                        adds the event's row to the tail
//   emit(anchor, terminal)        makes an item of the whole tail
//   drop(count)                   forgets the tail's oldest rows
//   close()                       the episode is over
class Cutter {
 public:
  enum class Phase : u8 { unstarted, open, restarted, ended };

  Phase phase() const { return phase_; }
  u32 tail() const { return tail_; }

  // Whether this is the reset step of a next-step autoreset, whose other values mean nothing.
  bool restarts_on(u8 event) const {
    return event & kStart && event & kStep && phase_ == Phase::ended;
  }

  // The call is out of order, or null.
  const char* objection(const ItemShape& shape, u8 event) const {
    if (shape.kind != ItemKind::transitions || restarts_on(event)) return nullptr;
    if (event & kStep && phase_ == Phase::unstarted)
      return "has no first observation; call start() before step()";
    if (event & kStep && phase_ == Phase::ended)
      return "has ended its episode; call start() before step()";
    if (event == kStart && phase_ == Phase::open)
      return "is in the middle of an episode; call end_episode() before start()";
    return nullptr;
  }

  template <class Sink>
  void advance(const ItemShape& shape, u8 event, Sink& sink) {
    if (shape.kind == ItemKind::transitions) return advance_transitions(shape, event, sink);
    if (event & kStep) {
      push(sink);
      if (skip_) {  // between two windows
        --skip_;
        drop(1, sink);
      } else if (++pending_, tail_ == shape.length) {
        sink.emit(0, false);
        pending_ = 0;
        skip_ = shape.stride - std::min(shape.stride, tail_);
        drop(std::min(shape.stride, tail_), sink);
      }
    }
    if (event & kEnd) {
      if (pending_ && shape.pad) sink.emit(0, false);
      close(sink);
    }
  }

 private:
  template <class Sink>
  void advance_transitions(const ItemShape& shape, u8 event, Sink& sink) {
    if (restarts_on(event) || (event & kStart && !(event & kStep))) {
      close(sink);
      push(sink);
      // One that the environment began by itself may be replaced by start().
      phase_ = event == kStart ? Phase::open : Phase::restarted;
      return;
    }
    const auto emit_oldest = [&] {
      sink.emit(tail_ - 1 - pending_, event & kTerminal);
      if (tail_ - --pending_ > shape.frame_stack) drop(1, sink);
    };
    if (event & kStep) {
      push(sink);
      phase_ = Phase::open;
      if (++pending_ == shape.length) emit_oldest();
    }
    if (event & kEnd && phase_ != Phase::unstarted) {
      while (pending_) emit_oldest();
      close(sink);
      phase_ = event & kStep ? Phase::ended : Phase::unstarted;
    }
  }

  template <class Sink>
  void push(Sink& sink) {
    sink.push();
    ++tail_;
  }

  template <class Sink>
  void drop(u32 count, Sink& sink) {
    sink.drop(count);
    tail_ -= count;
  }

  template <class Sink>
  void close(Sink& sink) {
    drop(tail_, sink);
    sink.close();
    pending_ = skip_ = 0;
  }

  u32 tail_ = 0;
  u32 pending_ = 0;  // the newest steps, which no item covers yet
  u32 skip_ = 0;
  Phase phase_ = Phase::unstarted;
};

}  // namespace shmreplay
