#pragma once

#include "storage/entry_set.hpp"
#include "storage/free_list.hpp"

namespace shmreplay {

// A writer's name for one episode in one table. It holds nothing there, so it needs no clean-up.
struct EpisodeToken {
  u32 id = 0;
  u32 record = 0;  // where the episode was last seen
};

// Counts the distinct episodes that live items belong to. An item's entry in `item_episodes` is its
// record, the head of a list of several, or 0 for an episode of its own. Needs the table's lock.
//
// A record need not count an item that *follows* a live one, as the next step of its episode. So a
// vector step's items come and go with no look at the records, which all writers would contend for.
// An item that leaves hands its place in the count on to its follower.
class EpisodeCounter {
 public:
  EpisodeCounter(Memory& memory, const EntrySet& live)
      : memory_(memory),
        live_(live),
        following_(memory.row_sets, kFollowing, memory.header.derived.row_counts,
                   memory.header.used[kRows]),
        records_(memory.episodes),
        links_(memory.episode_links),
        free_(memory, memory.episode_links) {}

  // Throws Shortfall unless there are that many records to take.
  void require(u64 records) const { free_.require(records); }

  // Counts that many more items, which are about to be published, in the token's episode. Returns
  // its record, which it may have to take.
  u32 join(EpisodeToken& token, u32 items) {
    const Episode& known = records_[token.record];  // record 0 has no items
    if (__builtin_expect(!known.live_items || known.id != token.id, 0)) open(token);
    records_[token.record].live_items += items;
    return token.record;
  }

  // Makes transitions that are about to be published the followers of the items from that row on,
  // as far as those are live and lead to them. Returns how many those are.
  u32 follow(u32 first_before, Span rows);

  // For one item that is in `episodes_so_far` too. Takes up to two records.
  u32 join_another(u32 episodes_so_far, EpisodeToken& token);

  // In a transaction, for items that leave the table.
  void remove(Span rows) {
    u64 ended = rows.count;
    if (following_.size()) {
      ended = leave_with_followers(rows);
    } else if (memory_.has(kEpisodeColumn)) {
      ended = 0;
      const u32* const heads = memory_.item_episodes + rows.first;
#pragma GCC unroll 4
      for (u32 i = 0; i < rows.count; ++i) ended += leave(heads[i]);
    }
    memory_.header.counters.episodes -= ended;
    memory_.header.counters.deleted_episodes += ended;
  }

  void rebuild();
  bool audit() const;

  // Visits the episodes and the list cells that start at head.
  template <class Visit>
  static void walk(const Episode* records, const EpisodeLinks* links, u32 head, Visit visit) {
    for (; head && !records[head].id; head = links[head].rest) {
      visit(links[head].first);
      visit(head);
    }
    if (head) visit(head);
  }

 private:
  bool is_free(u32 record) const { return records_[record].live_items == 0; }

  [[gnu::noinline]] void open(EpisodeToken& token);
  // Each returns how many episodes have lost their last item.
  u32 leave(u32 head) {
    if (__builtin_expect(records_[head].live_items <= 1, 0)) return leave_each(head);
    --records_[head].live_items;  // which is no list cell
    return 0;
  }
  [[gnu::noinline]] u32 leave_each(u32 head);
  [[gnu::noinline]] u32 leave_with_followers(Span rows);
  template <class CountOf>
  u64 recount(CountOf count_of) const;

  Memory& memory_;
  const EntrySet& live_;
  EntrySet following_;
  Episode* const records_;
  EpisodeLinks* const links_;
  FreeList<kEpisodes, EpisodeLinks> free_;
};

}  // namespace shmreplay
