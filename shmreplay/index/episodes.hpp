#pragma once

#include "storage/entry_set.hpp"
#include "storage/free_list.hpp"

namespace shmreplay {

// A writer's name for one episode in one table. It holds nothing there, so it needs no clean-up.
struct EpisodeToken {
  u64 id = 0;
  u32 record = 0;  // where the episode was last seen
};

// Counts the distinct episodes that live items belong to. An item's `episode` is its record, the
// head of a list of several, or 0 for an episode of its own. Needs the table's lock.
class EpisodeCounter {
 public:
  explicit EpisodeCounter(Memory& memory)
      : header_(memory.header),
        records_(memory.episodes),
        order_(memory.order),
        free_(memory, memory.episodes) {}

  bool in_use() const { return free_.used() != 0; }
  // Throws Shortfall unless there are that many records to take.
  void require(u64 records) const { free_.require(records); }

  // Counts one more item in the token's episode, and returns what the item's `episode` becomes. An
  // item that is about to be published counts as live. Takes up to two records.
  [[gnu::noinline]] u32 join(u32 episode_so_far, EpisodeToken& token, Set set) {
    if (!is_current(token)) open(token);
    add_item(records_[token.record], set);
    if (!episode_so_far) return token.record;
    const u32 cell = free_.take();
    records_[cell] = {0, 0, 0, token.record, episode_so_far, 0};
    add_item(records_[cell], set);
    return cell;
  }

  // The same for a live item of one episode, which is quick if the episode has another.
  u32 join_live(EpisodeToken& token) {
    Episode& record = records_[token.record];  // record 0 has no items
    if (!record.live_items || record.id != token.id) return join(0, token, kLive);
    ++record.live_items;
    return token.record;
  }
  void prefetch(u32 record) const { fetch_to_write(records_ + record); }

  // An item with that `episode` leaves the table, for that set. Returns how many episodes it was
  // the last of, which count_ended() then takes in a transaction.
  u32 remove_live(u32 head, Set to) {
    if (!head) return 1;
    Episode& first = records_[head];
    if (to != kFree || first.live_items < 2 || !first.id) return leave_each(head, to);
    --first.live_items;  // a stream's item, and not its episode's last
    return 0;
  }
  void count_ended(u64 episodes) {
    header_.counters.episodes -= episodes;
    header_.counters.deleted_episodes += episodes;
  }

  void remove_detached(Span slots) {
    for (u32 slot = slots.first; in_use() && slot < slots.end(); ++slot) {
      walk(records_, order_[slot].episode, [&](u32 number) {
        --records_[number].detached_items;
        if (is_free(records_[number])) free_.give(number);
      });
    }
  }

  // All live items become detached, and the items of these records, which were, become live.
  void replace_live(const std::vector<u32>& new_records);

  void rebuild(const EntrySet& live, const EntrySet& detached);
  bool audit(const EntrySet& live, const EntrySet& detached) const;

  // Visits the episodes and the list cells that start at head.
  template <class Visit>
  static void walk(const Episode* records, u32 head, Visit visit) {
    for (; head && !records[head].id; head = records[head].rest) {
      visit(records[head].first);
      visit(head);
    }
    if (head) visit(head);
  }

 private:
  static bool is_free(const Episode& record) {
    return record.live_items == 0 && record.detached_items == 0;
  }
  bool is_current(const EpisodeToken& token) const {
    const Episode& record = records_[token.record];
    return token.record && record.id == token.id && !is_free(record);
  }
  [[gnu::noinline]] u32 leave_each(u32 head, Set to);
  [[gnu::noinline]] void open(EpisodeToken& token);
  void add_item(Episode& record, Set set) {
    if (set == kDetached) {
      ++record.detached_items;
    } else if (record.live_items++ == 0) {
      header_.counters.episodes += record.id != 0;
    }
  }

  Header& header_;
  Episode* const records_;
  const Order* const order_;
  FreeList<kEpisodes, Episode> free_;
};

}  // namespace shmreplay
