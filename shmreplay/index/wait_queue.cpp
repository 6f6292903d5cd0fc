#include "index/wait_queue.hpp"

#include <algorithm>

namespace shmreplay {
namespace {

constexpr i64 kClaimLife = 4 * WaitQueue::kSlice;
constexpr u32 kAllPlaces = (1 << WaitQueue::kPlaces) - 1;

}  // namespace

WaitQueue::WaitQueue(Header& header, const Limiter& limiter,
                     const std::vector<std::string>& bell_names)
    : header_(header), limiter_(limiter), bells_(bell_names.begin(), bell_names.end()) {
  if (bells_.size() != kBells) fail(Fault::value, "a table has ", kBells, " semaphores");
}

template <class Goes>
void WaitQueue::remove_if(Side side, Goes goes) {
  Waiter* const first = header_.wait_queues[side].waiters;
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

u64 WaitQueue::sum_claims(Side side, u64 ticket) {
  remove_lapsed(side);
  u64 claims = 0;
  for (u32 i = 0; i < header_.derived.waiting[side]; ++i) {
    Waiter& waiter = header_.wait_queues[side].waiters[i];
    if (waiter.bell != kLobby) {
      if (waiter.ticket == ticket) break;
      claims += waiter.need;
    } else if (ticket) {
      waiter.rung = false;  // the lobby's ring may have woken this caller instead
    }
  }
  return claims;
}

Semaphore& WaitQueue::join(Side side, u64& ticket, u32 client, u64 need) {
  Line& line = header_.wait_queues[side];
  u32& count = header_.derived.waiting[side];
  const bool newcomer = ticket == 0;
  Waiter* own = nullptr;
  u32 taken = 0;
  bool lobby_in_use = false;
  for (Waiter* waiter = line.waiters; waiter != line.waiters + count; ++waiter) {
    if (waiter->ticket == ticket) own = waiter;
    if (waiter->bell == kLobby) {
      lobby_in_use = true;
    } else {
      taken |= 1u << waiter->bell;
    }
  }
  u32 bell = own ? own->bell : kLobby;
  if (bell == kLobby && taken != kAllPlaces && !(newcomer && lobby_in_use)) {
    bell = static_cast<u32>(__builtin_ctz(~taken));
    if (own) leave(side, ticket);  // a claim starts at the back
    own = nullptr;
  }
  if (!own && count < kMaxWaiters) {
    own = &line.waiters[count++];
    own->ticket = ticket = ++line.tickets_issued;
    crash_point();
  }
  if (own) *own = {ticket, coarse_now() + kClaimLife, static_cast<u32>(need), client, bell, false};
  Semaphore& chosen = bells_[side * (kPlaces + 1) + bell];
  if (bell != kLobby) chosen.forget_rings();
  return chosen;
}

u32 WaitQueue::bells_due(Side side) {
  u32 due = 0, places = 0;
  u64 claims = 0;
  Waiter* first_in_lobby = nullptr;
  for (u32 i = 0; i < header_.derived.waiting[side]; ++i) {
    Waiter& waiter = header_.wait_queues[side].waiters[i];
    if (waiter.bell == kLobby) {
      if (!first_in_lobby) first_in_lobby = &waiter;
      continue;
    }
    ++places;
    claims += waiter.need;
    if (waiter.rung) continue;
    waiter.rung =
        header_.finished || limiter_.admits(side, header_.counters, claims) ||
        (side == kSampling && places == 1 && limiter_.deadlocks(header_.counters, claims));
    due |= u32{waiter.rung} << waiter.bell;
  }
  if (first_in_lobby && places < kPlaces && !first_in_lobby->rung) {
    first_in_lobby->rung = true;
    due |= 1 << kLobby;
  }
  return due << side * (kPlaces + 1);
}

u32 WaitQueue::bells_due() { return bells_due(kInserting) | bells_due(kSampling); }

void WaitQueue::ring(u32 bells) {
  for (; bells; bells &= bells - 1) bells_[static_cast<u32>(__builtin_ctz(bells))].ring();
}

}  // namespace shmreplay
