#pragma once

#include "storage/free_list.hpp"
#include "storage/memory.hpp"

namespace shmreplay {

// A writer's name for one episode in one table. It holds nothing there, so it needs no clean-up.
struct EpisodeToken {
  u64 id = 0;
  u32 record = 0;  // where the episode was last seen
};

// Counts the distinct episodes that live items belong to. An item with no record is an episode of
// its own. Needs the table's lock.
class EpisodeCounter {
 public:
  explicit EpisodeCounter(Memory& memory)
      : header_(memory.header),
        records_(memory.episodes),
        order_(memory.order),
        items_(memory.items),
        free_(memory.header, memory.episodes) {}

  bool in_use() const { return free_.used() != 0; }

  // For a slot that is not yet live. Takes up to two spare records.
  void join(u32 slot, EpisodeToken& token) {
    if (!token.id) token.id = ++header_.episodes_issued;
    if (!token.record || !records_[token.record].slots || records_[token.record].id != token.id) {
      token.record = free_.take();
      records_[token.record] = {token.id, 0, 0, 0, 0};
    }
    u32 head = token.record;
    ++records_[head].slots;
    if (const u32 rest = order_[slot].episode) {
      head = free_.take();
      records_[head] = {0, 1, 0, token.record, rest};
    }
    order_stores();
    order_[slot].episode = head;
  }

  // In a transaction.
  void count_inserts(Slots slots) {
    u64 begun = slots.count;
    for (size_t i = 0; in_use() && i < slots.count; ++i) {
      begun -= order_[slots.first[i]].episode != 0;
      for_each(slots.first[i], [&](u32 record) {
        begun += records_[record].id && records_[record].live_items++ == 0;
      });
    }
    header_.counters.episodes += begun;
  }

  void count_removals(Slots slots) {
    u64 ended = slots.count;
    for (size_t i = 0; in_use() && i < slots.count; ++i) {
      ended -= order_[slots.first[i]].episode != 0;
      for_each(slots.first[i], [&](u32 record) {
        ended += records_[record].id && --records_[record].live_items == 0;
      });
    }
    header_.counters.episodes -= ended;
    header_.counters.deleted_episodes += ended;
  }

  // When the slot is freed.
  void leave(u32 slot) {
    for_each(slot, [&](u32 record) {
      if (--records_[record].slots == 0) free_.give(record);
    });
    order_[slot].episode = 0;
  }

  void rebuild() {
    for (u32 record = 1; record <= free_.used(); ++record)
      records_[record].slots = records_[record].live_items = 0;
    for (u32 slot = 1; free_.used() && slot <= header_.used[kSlots]; ++slot) {
      for_each(slot, [&](u32 record) {
        ++records_[record].slots;
        records_[record].live_items += records_[record].id && items_[slot].state == State::live;
      });
    }
    free_.rebuild(is_free);
  }

  bool audit() const {
    std::vector<u32> slots(free_.used() + 1), live_items(free_.used() + 1);
    u64 episodes = 0;
    for (u32 slot = 1; slot <= header_.used[kSlots]; ++slot) {
      const bool live = items_[slot].state == State::live;
      episodes += live && !order_[slot].episode;
      for_each(slot, [&](u32 record) {
        ++slots[record];
        if (live && records_[record].id) episodes += live_items[record]++ == 0;
      });
    }
    for (u32 record = 1; record <= free_.used(); ++record) {
      if (slots[record] != records_[record].slots) return false;
      if (slots[record] && live_items[record] != records_[record].live_items) return false;
    }
    return episodes == header_.counters.episodes && free_.audit(is_free);
  }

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
  static bool is_free(const Episode& record) { return record.slots == 0; }

  template <class Visit>
  void for_each(u32 slot, Visit visit) const {
    walk(records_, order_[slot].episode, visit);
  }

  Header& header_;
  Episode* const records_;
  Order* const order_;
  const Item* const items_;
  FreeList<kEpisodes, Episode, &Episode::live_items> free_;
};

}  // namespace shmreplay
