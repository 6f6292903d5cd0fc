#include "index/leases.hpp"

namespace shmreplay {

u64 Leases::count_unreleased(const Lease& lease) {
  const u64 entries = lease.held & ~lease.released;
  if (lease.purpose != Purpose::inserting) return static_cast<u64>(__builtin_popcountll(entries));
  u64 count = 0;
  for_each_bit(entries, [&](u32 entry) { count += span_of(lease, entry % Lease::kSpans).count; });
  return count;
}

void Leases::release_all_of(u32 owner) {
  for (u32 lease = 1; lease <= free_.used(); ++lease) {
    if (leases_[lease].owner == owner) release(lease, ~u64{0});
  }
}

void Leases::rebuild() {
  for (u32 lease = 1; lease <= free_.used(); ++lease) {
    if (!leases_[lease].held) {
      leases_[lease].owner = 0;
    } else if (leases_[lease].released) {
      mark(lease);  // the dead process may have cleared the mark and no more
    }
  }
  memory_.header.words_to_sweep = ~u64{0};  // or only this
  free_.rebuild(is_free);
}

bool Leases::audit() const {
  for (u32 lease = 1; lease <= free_.used(); ++lease) {
    if (is_free(leases_[lease]) != (leases_[lease].held == 0)) return false;
  }
  return free_.audit(is_free);
}

}  // namespace shmreplay
