#include "index/wait_queue.hpp"

#include <algorithm>

namespace shmreplay {
namespace {

constexpr i64 kBookingLife = 4 * WaitQueue::kSlice;
constexpr u32 kAllPlaces = (1 << WaitQueue::kPlaces) - 1;

Side opposite(Side side) { return side == kInserting ? kSampling : kInserting; }

}  // namespace

WaitQueue::WaitQueue(Header& header, const Limiter& limiter, const std::vector<std::string>& names)
    : header_(header), limiter_(limiter), semaphores_(names.begin(), names.end()) {
  // A table that only one thread ever uses needs none.
  if (semaphores_.size() != kSemaphores && !names.empty())
    fail(Fault::value, "a table has ", kSemaphores, " semaphores");
}

template <class Goes>
void WaitQueue::remove_if(Side side, Goes goes) {
  Waiter* const first = header_.waiters[side].in_order;
  u32& count = header_.derived.waiting[side];
  count = static_cast<u32>(std::remove_if(first, first + count, goes) - first);
}

void WaitQueue::remove_lapsed(Side side) {
  remove_if(side, [time = coarse_now()](const Waiter& waiter) { return waiter.lapses_at < time; });
}

void WaitQueue::leave(Side side, u64 ticket) {
  remove_if(side, [=](const Waiter& waiter) { return waiter.ticket == ticket; });
}

void WaitQueue::remove_client(u32 client) {
  for (const Side side : {kInserting, kSampling}) {
    remove_if(side, [=](const Waiter& waiter) { return waiter.client == client; });
  }
}

void WaitQueue::note_refusal(Side side, u64 need) {
  header_.derived.refusals[side] = {static_cast<u32>(need), coarse_now()};
}

void WaitQueue::forget_refusal(Side side) {
  if (header_.derived.refusals[side].need) header_.derived.refusals[side].need = 0;
}

// Whether the limiter itself holds up a call of that side, so that only the other side can help.
bool WaitQueue::is_stalled(Side side) {
  if (side == kInserting) {
    if (header_.counters.reserved) return false;  // items are on their way
    if (!admits(side, 0, 1)) return true;
  }
  const u32 refused = header_.derived.refusals[side].need;
  if (refused && !admits(side, 0, refused)) return true;
  const Waiter* const first = header_.waiters[side].in_order;
  return std::any_of(first, first + header_.derived.waiting[side],
                     [&](const Waiter& waiter) { return !admits(side, 0, waiter.need); });
}

bool WaitQueue::must_split(u64 batch) {
  return batch > limiter_.largest_batch() || header_.finished ||
         limiter_.leaves_to_chance(header_.counters, batch) || is_stalled(kInserting);
}

bool WaitQueue::whole_write_is_stalled(i64 since) {
  remove_lapsed(kInserting);
  const bool is_tried =
      header_.derived.waiting[kInserting] || header_.derived.refusals[kInserting].at >= since;
  return is_tried && is_stalled(kInserting);
}

bool WaitQueue::holds_up_for_good(u32 client, u32 thread) {
  const Waiter* const first = header_.waiters[kSampling].in_order;
  return std::any_of(first, first + header_.derived.waiting[kSampling], [&](const Waiter& waiter) {
    if (waiter.client != client || waiter.thread != thread) return false;
    const u64 least = waiter.piecewise ? 1 : waiter.need;
    if (admits(kSampling, 0, least)) return false;
    return header_.finished || !limiter_.inserts_could_fill(header_.counters, least);
  });
}

u64 WaitQueue::could_take(Side side, const Waiter& waiter, u64 ahead) {
  if (admits(side, ahead, waiter.need)) return waiter.need;
  if (!waiter.piecewise || !must_split(waiter.need)) return 0;
  return limiter_.admitted(side, header_.counters, ahead, waiter.need);
}

u64 WaitQueue::booking_of(Side side, const Waiter& waiter, u64 ahead) {
  const u64 at_once = could_take(side, waiter, ahead);
  if (at_once) return at_once;
  // Those behind may hold the very claims whose end it waits for.
  const Counters& counters = header_.counters;
  if (side == kSampling && counters.claimed && !limiter_.inserts_could_fill(counters, waiter.need))
    return 0;
  return is_stalled(opposite(side)) ? 0 : waiter.need;
}

u64 WaitQueue::sum_bookings(Side side, u64 ticket) {
  remove_lapsed(side);
  u64 booked = 0;
  for (u32 i = 0; i < header_.derived.waiting[side]; ++i) {
    Waiter& waiter = header_.waiters[side].in_order[i];
    if (waiter.semaphore != kShared) {
      if (waiter.ticket == ticket) break;
      booked += booking_of(side, waiter, booked);
    } else if (ticket) {
      waiter.woken = false;  // the shared semaphore may have woken this caller instead
    }
  }
  return booked;
}

Semaphore& WaitQueue::join(Side side, u64& ticket, u32 client, u32 thread, Need need) {
  Waiters& waiters = header_.waiters[side];
  u32& count = header_.derived.waiting[side];
  const bool newcomer = ticket == 0;
  Waiter* own = nullptr;
  u32 places_taken = 0;
  bool some_share = false;
  for (Waiter* waiter = waiters.in_order; waiter != waiters.in_order + count; ++waiter) {
    if (waiter->ticket == ticket) own = waiter;
    if (waiter->semaphore == kShared) {
      some_share = true;
    } else {
      places_taken |= 1u << waiter->semaphore;
    }
  }
  u32 number = own ? own->semaphore : kShared;
  if (number == kShared && places_taken != kAllPlaces && !(newcomer && some_share)) {
    number = static_cast<u32>(__builtin_ctz(~places_taken));
    if (own) leave(side, ticket);  // a booking starts at the back
    own = nullptr;
  }
  if (!own && count < kMaxWaiters) {
    own = &waiters.in_order[count++];
    ticket = ++waiters.tickets_issued;
    crash_point();
  }
  const i64 lapses_at = coarse_now() + kBookingLife;
  if (own) {
    const u32 claimed_at_end = header_.finished ? header_.counters.claimed : Waiter::kNotFinished;
    *own = {ticket,         lapses_at,      static_cast<u32>(need.count),
            client,         number,         thread,
            claimed_at_end, need.piecewise, false};
  }
  Semaphore& chosen = semaphores_[side * (kPlaces + 1) + number];
  if (number != kShared) chosen.forget_posts();
  return chosen;
}

bool WaitQueue::may_be_refused(Side side, const Waiter& waiter) const {
  // In a finished table, samplers wait only for claims to end.
  if (header_.finished) return waiter.claimed_at_end != header_.counters.claimed;
  return side == kSampling && !waiter.piecewise &&
         limiter_.deadlocks(header_.counters, waiter.need);
}

u32 WaitQueue::wake_ups_due(Side side) {
  u32 due = 0, places = 0;
  u64 booked = 0;
  Waiter* first_sharer = nullptr;
  for (u32 i = 0; i < header_.derived.waiting[side]; ++i) {
    Waiter& waiter = header_.waiters[side].in_order[i];
    if (waiter.semaphore == kShared) {
      if (!first_sharer) first_sharer = &waiter;
      continue;
    }
    ++places;
    if (!waiter.woken) {
      waiter.woken = may_be_refused(side, waiter) || could_take(side, waiter, booked);
      due |= u32{waiter.woken} << waiter.semaphore;
    }
    booked += booking_of(side, waiter, booked);
  }
  if (first_sharer && places < kPlaces && !first_sharer->woken) {
    first_sharer->woken = true;
    due |= 1 << kShared;
  }
  return due << side * (kPlaces + 1);
}

u32 WaitQueue::wake_ups_due() { return wake_ups_due(kInserting) | wake_ups_due(kSampling); }

void WaitQueue::wake(u32 semaphores) {
  for (; semaphores; semaphores &= semaphores - 1)
    semaphores_[static_cast<u32>(__builtin_ctz(semaphores))].post();
}

}  // namespace shmreplay
