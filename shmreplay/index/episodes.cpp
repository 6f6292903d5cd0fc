#include "index/episodes.hpp"

namespace shmreplay {

void EpisodeCounter::open(EpisodeToken& token) {
  memory_.header.counters.cut_episodes += token.id != 0;
  u32& issued = memory_.header.episodes_issued;
  if (++issued == 0) ++issued;
  token = {issued, free_.take()};
  records_[token.record] = {token.id, 0};
  ++memory_.header.counters.episodes;
}

u32 EpisodeCounter::join_another(u32 episodes_so_far, EpisodeToken& token) {
  const u32 record = join(token, 1);
  if (!episodes_so_far) return record;
  const u32 cell = free_.take();
  records_[cell] = {0, 1};
  links_[cell] = {record, episodes_so_far, 0};
  return cell;
}

// Returns how many episodes the item was the last of.
u32 EpisodeCounter::leave_each(u32 head) {
  u32 ended = head == 0;
  walk(records_, links_, head, [&](u32 number) {
    if (--records_[number].live_items) return;
    ended += records_[number].id != 0;
    free_.give(number);
  });
  return ended;
}

// Adds each record's live items to count_of(its number), and returns how many episodes there are.
template <class CountOf>
u64 EpisodeCounter::recount(const EntrySet& live, CountOf count_of) const {
  if (!memory_.has(kEpisodeColumn)) return live.size();
  u64 episodes = 0;
  live.for_each([&](u32 row) {
    const u32 head = memory_.item_episodes[row];
    episodes += head == 0;
    walk(records_, links_, head, [&](u32 number) { ++count_of(number); });
  });
  for (u32 number = 1; number <= free_.used(); ++number)
    episodes += records_[number].id && count_of(number);
  return episodes;
}

void EpisodeCounter::rebuild(const EntrySet& live) {
  for (u32 number = 1; number <= free_.used(); ++number) records_[number].live_items = 0;
  memory_.header.counters.episodes =
      recount(live, [&](u32 number) -> u32& { return records_[number].live_items; });
  free_.rebuild([this](u32 record) { return is_free(record); });
}

bool EpisodeCounter::audit(const EntrySet& live) const {
  std::vector<u32> counts(free_.used() + u64{1});
  const u64 episodes = recount(live, [&](u32 number) -> u32& { return counts.at(number); });
  for (u32 number = 1; number <= free_.used(); ++number) {
    if (records_[number].live_items != counts[number]) return false;
  }
  return episodes == memory_.header.counters.episodes &&
         free_.audit([this](u32 record) { return is_free(record); });
}

}  // namespace shmreplay
