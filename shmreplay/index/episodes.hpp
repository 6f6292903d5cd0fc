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
class EpisodeCounter {
 public:
  explicit EpisodeCounter(Memory& memory)
      : memory_(memory),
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

  // The same for one item each of that many episodes, whose records it writes.
  void join_each(EpisodeToken* tokens, u32 count, u32* __restrict joined) {
    Episode* const records = records_;
#pragma GCC unroll 4
    for (size_t i = 0; i < count; ++i) {
      Episode& known = records[tokens[i].record];
      if (__builtin_expect(known.live_items && known.id == tokens[i].id, 1)) {
        ++known.live_items;
      } else {
        join(tokens[i], 1);
      }
    }
    for (size_t i = 0; i < count; ++i) joined[i] = tokens[i].record;
  }

  // For one item that is in `episodes_so_far` too. Takes up to two records.
  u32 join_another(u32 episodes_so_far, EpisodeToken& token);

  // In a transaction, for items that leave the table.
  void remove(Span rows) {
    u64 ended = rows.count;
    if (memory_.has(kEpisodeColumn)) {
      ended = 0;
      Episode* const records = records_;
      const u32* const heads = memory_.item_episodes + rows.first;
#pragma GCC unroll 4
      for (u32 i = 0; i < rows.count; ++i) {
        Episode& record = records[heads[i]];
        if (__builtin_expect(record.live_items > 1, 1)) {  // so it is no list cell
          --record.live_items;
        } else {
          ended += leave_each(heads[i]);
        }
      }
    }
    memory_.header.counters.episodes -= ended;
    memory_.header.counters.deleted_episodes += ended;
  }

  void rebuild(const EntrySet& live);
  bool audit(const EntrySet& live) const;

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
  [[gnu::noinline]] u32 leave_each(u32 head);
  template <class CountOf>
  u64 recount(const EntrySet& live, CountOf count_of) const;

  Memory& memory_;
  Episode* const records_;
  EpisodeLinks* const links_;
  FreeList<kEpisodes, EpisodeLinks> free_;
};

}  // namespace shmreplay
