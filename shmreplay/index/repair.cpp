// What follows the death of the lock's holder: roll back its transaction, then derive the rest
// anew.
#include "index/index.hpp"
#include "storage/transaction.hpp"

namespace shmreplay {

void Index::repair() {
  Transaction::roll_back_if_open(header, log);
  const u32 used = free_.used();
  derived_ = {};
  key_map.clear();
  if (memory.by_draws_left) std::fill_n(memory.by_draws_left, memory.most_draws_left + 1, 0);
  for (u32 slot = 1; slot <= used; ++slot) items_[slot].pins = 0;
  crash_point();
  leases.for_each_pin([this](u32 slot) { ++items_[slot].pins; });
  leases.rebuild();

  u32 reserved = 0;
  for (u32 slot = 1; slot <= used; ++slot) {
    const Item& item = items_[slot];
    key_map.prefetch(items_[std::min(slot + 32, used)].key);  // a random remover scatters keys
    reserved += item.state == State::reserved;
    derived_.lingering += item.state == State::removed;
    if (item.state == State::live) {
      key_map.add(slot);
      count_item(item, +1);
    } else if (item.state != State::free && item.pins == 0) {
      queue_to_free(slot);
    }
  }
  counters_.reserved = reserved;
  free_.rebuild(is_free);
  selectors.rebuild();
  episodes.rebuild();
  if (memory.runs) rows.rebuild();
  free_queued();

  Random random(header.transaction);
  carry_out_replacement(random);
}

}  // namespace shmreplay
