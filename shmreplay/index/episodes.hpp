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
// While items leave oldest first, an episode lasts as long as its newest item. So the earlier ones
// can stay uncounted, and a step of many environments touches no record. They are counted when an
// item first leaves out of turn.
class EpisodeCounter {
 public:
  explicit EpisodeCounter(Memory& memory)
      : memory_(memory),
        uncounted_(memory.row_sets, kUncounted, memory.header.derived.row_counts,
                   memory.header.used[kRows]),
        records_(memory.episodes),
        links_(memory.episode_links),
        free_(memory, memory.episode_links) {}

  // Throws Shortfall unless there are that many records to take.
  void require(u64 records) const { free_.require(records); }

  // Counts one more item, which is about to be published, in the token's episode. Returns its
  // record, which it may have to take.
  u32 join(EpisodeToken& token) {
    const Episode& known = records_[token.record];  // record 0 has no items
    if (__builtin_expect(!known.live_items || known.id != token.id, 0)) open(token);
    ++records_[token.record].live_items;
    return token.record;
  }

  // For the next items of one episode.
  void join_along(EpisodeToken& token, Span rows) {
    std::fill_n(memory_.item_episodes + rows.first, rows.count, join(token));
    if (rows.count > 1) uncounted_.add({rows.first, rows.count - 1});
  }

  // For the next item each of several episodes. Their newest live ones lie from `before` on.
  void join_across(u32 before, Span rows) {
    std::copy_n(memory_.item_episodes + before, rows.count, memory_.item_episodes + rows.first);
    uncounted_.add({before, rows.count});
  }

  // For one item that is in `episodes_so_far` too. Takes up to two records.
  u32 join_another(u32 episodes_so_far, EpisodeToken& token);

  // In a transaction, for items that leave the table.
  void remove(Span rows, bool are_oldest) {
    const u64 ended = memory_.has(kEpisodeColumn) ? leave(rows, are_oldest) : rows.count;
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
  [[gnu::noinline]] u32 leave(Span rows, bool are_oldest);
  void count_all();
  template <class CountOf>
  u64 recount(const EntrySet& live, CountOf count_of) const;

  Memory& memory_;
  EntrySet uncounted_;
  Episode* const records_;
  EpisodeLinks* const links_;
  FreeList<kEpisodes, EpisodeLinks> free_;
};

}  // namespace shmreplay
