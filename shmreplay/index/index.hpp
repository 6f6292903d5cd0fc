#pragma once

#include "index/episodes.hpp"
#include "index/key_map.hpp"
#include "index/leases.hpp"
#include "index/limiter.hpp"
#include "index/selectors/selectors.hpp"
#include "storage/rows.hpp"

namespace shmreplay {

// Arrays that receive the SampleInfo of a batch.
struct Infos {
  i64* key;
  double* probability;
  i64* table_size;
  double* priority;
  i32* times_sampled;
};

// The priorities of new items: one each, one for all, or none, for the highest in the table.
struct Priorities {
  const double* values = nullptr;
  size_t stride = 0;

  Priorities from(size_t first) const {
    return {values ? values + first * stride : nullptr, stride};
  }
};

// The life of a table's items. Every call needs the table's lock, and none waits or copies data.
// Those that can throw Shortfall do so before they change anything.
class Index {
 public:
  explicit Index(Memory& memory);

  // Throws unless the selectors can take the priorities of that many items. Needs no lock.
  void check(Priorities priorities, size_t count) const {
    if (priorities.values)
      selectors.check_priorities(priorities.values, priorities.stride ? count : 1);
  }

  // How many slots take() could give without breaking a limit; at least 1.
  size_t room_for(size_t wanted);
  void require_slots(size_t count);
  // Gives slots that are held or reserved. Publish or pin them before the lock is released.
  void take(State state, size_t count, u32* slots);
  void pin(Pins& pins, u32 client, const u32* slots, size_t count);
  // For slots that were taken, and will be neither published nor pinned.
  void discard(const u32* slots, size_t count);

  // Inserts filled slots, in order, evicting as it goes. KeyMap::require_new_keys() comes first.
  void publish(const u32* slots, size_t count, Priorities priorities, Random& random, i64* keys);

  // Samples and pins a batch that the limiter admits.
  void draw(size_t count, bool fitting_only, Random& random, const Infos& infos, Pins& pins,
            u32 client);
  // Pins the live ones among these keys, which is not a sample.
  void look_up(const i64* keys, size_t count, bool fitting_only, const Infos& infos, Pins& pins,
               u32 client);

  // Each returns how many of the keys were live.
  size_t update(const i64* keys, const double* priorities, size_t count);
  size_t erase(const i64* keys, size_t count);

  // Puts the held slots listed from `first` in place of all items. Once begun, it is completed even
  // if this process dies.
  void replace_contents(u32 first, const Counters& counters, Random& random);

  // Applies the released pins of this process, given its number, or with 0 of all. True if there
  // were any.
  bool sweep(u32 client);

  // After the lock's holder died. Can be repeated.
  void repair();
  // Checks every invariant. Returns the faults found.
  std::vector<std::string> audit();

  u32 age_clock() const {
    return static_cast<u32>((coarse_now() - header.created_at) / (kSecond / 10));
  }

  Memory& memory;
  Header& header;
  UndoLog log;
  const Limiter limiter;
  Selectors selectors;
  KeyMap key_map;
  EpisodeCounter episodes;
  Rows rows;
  Leases leases;

 private:
  static bool is_free(const Item& item) { return item.state == State::free; }

  // In a transaction.
  void admit(Slots slots, Random& random);
  void remove(u32 slot) { remove_neighbours({&slot, 1}); }
  void remove_oldest(size_t count);
  void remove_neighbours(Slots slots);  // that follow each other in the order of insertion
  void set_states(Slots slots, State state);
  void count_sample(u32 slot, size_t index, const Infos& infos);

  size_t most_to_admit_together() const;
  void count_item(const Item& item, int change);
  void queue_to_free(u32 slot);
  // Outside a transaction, since it opens its own.
  void free_queued();
  void carry_out_replacement(Random& random);
  void draw_independently(size_t count, bool fitting_only, Random& random, const Infos& infos,
                          Pins& pins, u32 client);
  void draw_one_by_one(size_t count, bool fitting_only, Random& random, const Infos& infos,
                       Pins& pins, u32 client);
  std::string audit_items();
  std::string audit_order();

  Item* const items_;
  Order* const order_;
  Counters& counters_;
  Derived& derived_;
  FreeList<kSlots, Item, &Item::chain> free_;
};

}  // namespace shmreplay
