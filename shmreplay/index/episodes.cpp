#include "index/episodes.hpp"

namespace shmreplay {

void EpisodeCounter::open(EpisodeToken& token) {
  if (!token.id) token.id = ++header_.episodes_issued;
  token.record = free_.take();
  records_[token.record] = {token.id, 0, 0, 0, 0, 0};
}

u32 EpisodeCounter::leave_each(u32 head, Set to) {
  u32 ended = 0;
  walk(records_, head, [&](u32 number) {
    Episode& record = records_[number];
    if (to == kDetached) ++record.detached_items;
    if (--record.live_items) return;
    ended += record.id != 0;
    if (is_free(record)) free_.give(number);
  });
  return ended;
}

void EpisodeCounter::replace_live(const std::vector<u32>& new_records) {
  for (u32 number = 1; number <= free_.used(); ++number) {
    Episode& record = records_[number];
    if (record.live_items) record.detached_items += std::exchange(record.live_items, 0);
  }
  for (const u32 number : new_records)
    records_[number].live_items = std::exchange(records_[number].detached_items, 0);
}

void EpisodeCounter::rebuild(const EntrySet& live, const EntrySet& detached) {
  header_.counters.episodes = in_use() ? 0 : live.size();
  if (!in_use()) return;
  for (u32 number = 1; number <= free_.used(); ++number)
    records_[number].live_items = records_[number].detached_items = 0;
  live.for_each([&](u32 slot) {
    header_.counters.episodes += order_[slot].episode == 0;
    walk(records_, order_[slot].episode, [&](u32 number) { add_item(records_[number], kLive); });
  });
  detached.for_each([&](u32 slot) {
    walk(records_, order_[slot].episode,
         [&](u32 number) { add_item(records_[number], kDetached); });
  });
  free_.rebuild(is_free);
}

bool EpisodeCounter::audit(const EntrySet& live, const EntrySet& detached) const {
  std::vector<u32> live_items(free_.used() + u64{1}), detached_items(free_.used() + u64{1});
  u64 episodes = 0;
  live.for_each([&](u32 slot) {
    episodes += order_[slot].episode == 0;
    walk(records_, order_[slot].episode, [&](u32 number) { ++live_items.at(number); });
  });
  detached.for_each([&](u32 slot) {
    walk(records_, order_[slot].episode, [&](u32 number) { ++detached_items.at(number); });
  });
  for (u32 number = 1; number <= free_.used(); ++number) {
    const Episode& record = records_[number];
    if (record.live_items != live_items[number]) return false;
    if (record.detached_items != detached_items[number]) return false;
    episodes += record.id && record.live_items;
  }
  return episodes == header_.counters.episodes && free_.audit(is_free);
}

}  // namespace shmreplay
