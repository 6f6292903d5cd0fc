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
  const u32 record = join(token);
  if (!episodes_so_far) return record;
  const u32 cell = free_.take();
  records_[cell] = {0, 1};
  links_[cell] = {record, episodes_so_far, 0};
  return cell;
}

void EpisodeCounter::count_all() {
  for (u32 first = 1; uncounted_.size();) {
    first = uncounted_.next(first);
    const Span rows{first, uncounted_.consecutive(first, uncounted_.size())};
    for (u32 row = first; row < rows.end(); ++row)
      ++records_[memory_.item_episodes[row]].live_items;
    uncounted_.remove(rows);
  }
}

// Returns how many episodes end with these items.
u32 EpisodeCounter::leave(Span rows, bool are_oldest) {
  if (!are_oldest) count_all();
  u32 ended = 0;
  for (u32 row = rows.first; row < rows.end();) {
    if (uncounted_.contains(row)) {
      const Span passed{row, uncounted_.consecutive(row, rows.end() - row)};
      uncounted_.remove(passed);
      row = passed.end();
      continue;
    }
    const u32 head = memory_.item_episodes[row++];
    ended += head == 0;
    walk(records_, links_, head, [&](u32 number) {
      if (--records_[number].live_items) return;
      ended += records_[number].id != 0;
      free_.give(number);
    });
  }
  return ended;
}

// Adds each record's live items to count_of(its number), and returns how many episodes there are.
template <class CountOf>
u64 EpisodeCounter::recount(const EntrySet& live, CountOf count_of) const {
  if (!memory_.has(kEpisodeColumn)) return live.size();
  u64 episodes = 0;
  live.for_each([&](u32 row) {
    if (uncounted_.contains(row)) return;
    const u32 head = memory_.item_episodes[row];
    episodes += head == 0;
    walk(records_, links_, head, [&](u32 number) { ++count_of(number); });
  });
  for (u32 number = 1; number <= free_.used(); ++number)
    episodes += records_[number].id && count_of(number);
  return episodes;
}

void EpisodeCounter::rebuild(const EntrySet& live) {
  uncounted_.clear();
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
  bool each_is_in_a_counted_episode = uncounted_.audit();
  uncounted_.for_each([&](u32 row) {
    each_is_in_a_counted_episode &= live.contains(row) && counts.at(memory_.item_episodes[row]);
  });
  return each_is_in_a_counted_episode && episodes == memory_.header.counters.episodes &&
         free_.audit([this](u32 record) { return is_free(record); });
}

}  // namespace shmreplay
