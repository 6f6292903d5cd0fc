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

u32 EpisodeCounter::follow(u32 first_before, Span rows) {
  const LinkWord* const links = words_of(memory_.links) + first_before;
  if (first_before > memory_.header.used[kRows] || !live_.contains(first_before)) return 0;
  if (links[0] != rows.first) return 0;
  const u32 count = count_consecutive(links, live_.consecutive(first_before, rows.count));
  std::copy_n(memory_.item_episodes + first_before, count, memory_.item_episodes + rows.first);
  following_.add({rows.first, count});
  return count;
}

u32 EpisodeCounter::leave_with_followers(Span rows) {
  fetch_ahead(memory_.links + rows.first, rows.count * sizeof(Link));
  fetch_ahead(memory_.item_episodes + rows.first, rows.count * sizeof(u32));
  u32 ended = 0;
  for (u32 row = rows.first; row < rows.end();) {
    const Link link = memory_.links[row];
    const bool has_follower = link.leads_on() && following_.contains(link.row);
    u32 count = 1;
    if (following_.contains(row)) {
      following_.remove({row, 1});
      if (has_follower) ++records_[memory_.item_episodes[row]].live_items;
    } else if (!has_follower) {
      ended += leave(memory_.item_episodes[row]);
    } else if (!link.terminates) {
      // It goes together with the next ones that are counted, and whose followers lie side by side.
      const u32 uncounted = following_.next_within({row, rows.end() - row});
      count = following_.consecutive(link.row, (uncounted ? uncounted : rows.end()) - row);
      count = count_consecutive(words_of(memory_.links) + row, count);
    }
    if (has_follower) following_.remove({link.row, count});
    row += count;
  }
  return ended;
}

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
u64 EpisodeCounter::recount(CountOf count_of) const {
  if (!memory_.has(kEpisodeColumn)) return live_.size();
  u64 episodes = 0;
  live_.for_each([&](u32 row) {
    if (following_.contains(row)) return;
    const u32 head = memory_.item_episodes[row];
    episodes += head == 0;
    walk(records_, links_, head, [&](u32 number) { ++count_of(number); });
  });
  for (u32 number = 1; number <= free_.used(); ++number)
    episodes += records_[number].id && count_of(number);
  return episodes;
}

void EpisodeCounter::rebuild() {
  following_.clear();
  for (u32 number = 1; number <= free_.used(); ++number) records_[number].live_items = 0;
  memory_.header.counters.episodes =
      recount([&](u32 number) -> u32& { return records_[number].live_items; });
  free_.rebuild([this](u32 record) { return is_free(record); });
}

bool EpisodeCounter::audit() const {
  u64 followers = 0;
  live_.for_each([&](u32 row) {
    if (!following_.size() || !memory_.links[row].leads_on()) return;
    const u32 next = memory_.links[row].row;
    followers += following_.contains(next) && live_.contains(next) &&
                 memory_.item_episodes[next] == memory_.item_episodes[row];
  });
  if (followers != following_.size() || !following_.audit()) return false;

  std::vector<u32> counts(free_.used() + u64{1});
  const u64 episodes = recount([&](u32 number) -> u32& { return counts.at(number); });
  for (u32 number = 1; number <= free_.used(); ++number) {
    if (records_[number].live_items != counts[number]) return false;
  }
  return episodes == memory_.header.counters.episodes &&
         free_.audit([this](u32 record) { return is_free(record); });
}

}  // namespace shmreplay
