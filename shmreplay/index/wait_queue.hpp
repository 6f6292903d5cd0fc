#pragma once

#include <string>
#include <vector>

#include "index/limiter.hpp"
#include "sync/semaphore.hpp"

namespace shmreplay {

// What a call waits for: that many inserts or samples, or 0 for nothing.
struct Need {
  u64 count = 0;
  bool piecewise = false;  // a sampler that takes less if it must
};

// The callers that wait for the limiter, on each side, oldest first. The first few each have a
// semaphore and a booking: nobody behind them goes unless there is enough for their bookings too.
// The others share one semaphore, which is posted when a place with a booking is free.
//
// A booking counts on the other side to go on. While that side is stalled too, a booking that
// cannot be met holds nobody back, and a sampler that can take a piece of its batch does. So if any
// order of the waiting calls would let one proceed, one does.
//
// Needs the table's lock, but for wake().
class WaitQueue {
 public:
  static constexpr u32 kPlaces = 8;
  static constexpr u32 kShared = kPlaces;  // the number of a side's shared semaphore
  static constexpr u32 kSemaphores = 2 * (kPlaces + 1);
  static constexpr i64 kSlice = 100 * kMillisecond;

  WaitQueue(Header& header, const Limiter& limiter, const std::vector<std::string>& names);

  bool anyone_waits() const {
    return header_.derived.waiting[kInserting] | header_.derived.waiting[kSampling];
  }

  // The sum of the bookings that come first. Ticket 0 is a caller that has not waited.
  u64 booked_ahead(Side side, u64 ticket) {
    return header_.derived.waiting[side] ? sum_bookings(side, ticket) : 0;
  }
  // Whether a batch that is not admitted might never be, so that a piece of it should go.
  bool must_split(u64 batch);
  // Whether a write that must go in whole is held up, and has been tried since that time.
  bool whole_write_is_stalled(i64 since);

  // Whether that thread waits, with no timeout, for samples that only the end of a claim can bring.
  bool holds_up_for_good(u32 client, u32 thread);

  // Joins the queue or renews a booking, and returns the semaphore to wait on. `thread` is 0 for a
  // caller that has a timeout.
  Semaphore& join(Side side, u64& ticket, u32 client, u32 thread, Need need);
  void leave(Side side, u64 ticket);
  void remove_client(u32 client);
  // A caller that retries after timeouts may never wait, and must be served as if it did.
  void note_refusal(Side side, u64 need);
  void forget_refusal(Side side);

  // Marks the waiters that could go now, and returns a bit for each of their semaphores.
  [[gnu::noinline]] u32 wake_ups_due();
  void wake(u32 semaphores);
  void wake_all() { wake((u32{1} << kSemaphores) - 1); }

 private:
  template <class Goes>
  void remove_if(Side side, Goes goes);
  void remove_lapsed(Side side);
  bool admits(Side side, u64 ahead, u64 need) const {
    return limiter_.admits_whole(side, header_.counters, ahead, need);
  }
  bool is_stalled(Side side);
  u64 could_take(Side side, const Waiter& waiter, u64 ahead);
  u64 booking_of(Side side, const Waiter& waiter, u64 ahead);
  u64 sum_bookings(Side side, u64 ticket);
  bool may_be_refused(Side side, const Waiter& waiter) const;
  u32 wake_ups_due(Side side);

  Header& header_;
  const Limiter& limiter_;
  std::vector<Semaphore> semaphores_;
};

}  // namespace shmreplay
