#pragma once

#include <string>
#include <vector>

#include "index/limiter.hpp"
#include "sync/semaphore.hpp"

namespace shmreplay {

// The callers that wait for the limiter, on each side, oldest first. The first few each have a bell
// and a claim: nobody behind them goes unless there is enough for their claims too. The others
// share the lobby's bell, which rings when a place with a claim is free.
// Needs the table's lock, but for the bells.
class WaitQueue {
 public:
  static constexpr u32 kPlaces = 8;
  static constexpr u32 kLobby = kPlaces;
  static constexpr u32 kBells = 2 * (kPlaces + 1);
  static constexpr i64 kSlice = 100 * kMillisecond;

  WaitQueue(Header& header, const Limiter& limiter, const std::vector<std::string>& bell_names);

  bool anyone_waits() const {
    return header_.derived.waiting[kInserting] | header_.derived.waiting[kSampling];
  }

  // The sum of the claims that come first. Ticket 0 is a caller that has not waited.
  u64 claims_ahead(Side side, u64 ticket) {
    return header_.derived.waiting[side] ? sum_claims(side, ticket) : 0;
  }
  // Joins the line or renews a claim, and returns the bell to wait on.
  Semaphore& join(Side side, u64& ticket, u32 client, u64 need);
  void leave(Side side, u64 ticket);
  void remove_client(u32 client);

  // Marks the waiters that could go now, and returns a bit for each of their bells.
  u32 bells_due();
  void ring(u32 bells);

 private:
  template <class Goes>
  void remove_if(Side side, Goes goes);
  void remove_lapsed(Side side);
  u64 sum_claims(Side side, u64 ticket);
  u32 bells_due(Side side);

  Header& header_;
  const Limiter& limiter_;
  std::vector<Semaphore> bells_;
};

}  // namespace shmreplay
