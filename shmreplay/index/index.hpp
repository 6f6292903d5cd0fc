#pragma once

#include "index/episodes.hpp"
#include "index/key_map.hpp"
#include "index/leases.hpp"
#include "index/limiter.hpp"
#include "index/selectors/selectors.hpp"
#include "storage/chunks.hpp"

namespace shmreplay {

constexpr u32 kMostDrawsOfAnItem = 0x7fffffff;  // that are counted

// Arrays that receive the SampleInfo of a batch.
struct Infos {
  i64* key;
  double* probability;
  i64* table_size;
  double* priority;
  i32* times_sampled;
};

// The slots of items that go in together.
struct SlotSpans {
  static constexpr u32 kMostSlots = 1024;

  Span spans[Lease::kSpans];
  u32 span_count = 0;
  u32 slot_count = 0;

  const Span* begin() const { return spans; }
  const Span* end() const { return spans + span_count; }
};

// What the index keeps of new items, but for their keys.
struct NewFields {
  Priorities priorities;
  Form form = Form::fitting;
  const u32* episodes = nullptr;  // one each, from EpisodeCounter::join(); or none at all
  u32 pins = 0;
  const u64* versions = nullptr;  // of runs, a rank each; a plain item's is read from its row
};

// The detached items that are to take the place of all live ones.
struct NewContents {
  Counters counters{};  // with their number and their oldest and newest, which their links join
  std::vector<Span> slots;
  WeighedPriorities priorities;
  std::vector<u32> episode_records;
  bool has_foreign_items = false;
  u32 signature_bytes = 0;  // of a signature that is written, and is to be published with them
};

// The life of a table's items. Every call needs the table's lock, and none waits or copies data.
// Those that can throw Shortfall do so before they change anything.
//
//   free  --take-->  being filled  --publish-->  live  --remove-->  free
//                                                 |                  ^
//                                                 +--> detached -----+   while it is pinned
class Index {
 public:
  explicit Index(Memory& memory);

  // Throws unless the selectors can take the priorities of that many items. Needs no lock.
  void check(Priorities priorities, size_t count) const {
    if (priorities.values)
      selectors.check_priorities(priorities.values, priorities.stride ? count : 1);
  }

  // Entering: insertion.cpp.

  // These only fetch memory ahead, all at once where the work would miss line after line.
  // For a holder that follows another process.
  [[gnu::noinline]] void fetch_shared_lines() const;
  // Without the lock, for a writer that will soon publish `count` items, after `earlier` items of
  // other writers.
  void fetch_for_publishing(u32 count, u32 earlier) const;
  // Without the lock, for slots that this process is filling.
  void touch(Span taken);

  // How many slots take() could give without breaking a limit; at least 1.
  size_t room_for(size_t wanted) const;
  void require_slots(size_t count);
  void require_chunks(size_t count);
  // Gives from 1 to `most` slots. Publish, lease or discard them before the lock is released.
  void take(size_t most, SlotSpans& taken);
  void discard(Span taken);
  // Takes slots as blank, detached items. Leases::require_pins() comes first too.
  void take_pinned(size_t count, Pins& pins, u32 client);
  // Makes the limiter count a detached item as an insert, or stop.
  void set_reserved(u32 slot, bool reserved);
  // Inserts filled slots, in order, evicting as it goes. KeyMap::require_new_keys() comes first.
  void publish(const SlotSpans& taken, const NewFields& fields, Random& random, i64* keys);
  // The same for one slot, which is the short way for a single insert.
  i64 publish_one(u32 slot, const NewFields& fields, Random& random);
  i64 publish_pinned(u32 slot, Priorities priority, Random& random);

  // Reading: draw.cpp.

  // Samples and pins a batch that the limiter admits.
  void draw(size_t count, bool fitting_only, Random& random, const Infos& infos, Pins& pins,
            u32 client);
  // Pins the live ones among these keys, which is not a sample.
  void look_up(const i64* keys, size_t count, bool fitting_only, const Infos& infos, Pins& pins,
               u32 client);
  void pin(Pins& pins, u32 client, const u32* slots, size_t count);

  // Claiming: claims.cpp.

  // As draw(), but the items stay in the table, and infos.times_sampled receives their deliveries.
  // Releasing the pins abandons the claim.
  void claim(size_t count, Random& random, const Infos& infos, Pins& pins, u32 client);
  // Consumes the items of some more of the claim's leases. Returns how many were live.
  size_t commit_claim(const Pins& pins, size_t& leases_done);
  void abandon_all_claims();
  // How many claimed items the lease's owner holds by it. Without the lock, it is approximate.
  u32 count_claimed(const Lease& lease) const;

  // Expiring: expiry.cpp.

  // Begins a pass that removes the unclaimed items below the floor, which is a version's rank.
  void set_floor(u64 floor);
  bool is_expiring() const { return header.expiry.next_slot != 0; }
  // Does a piece of that pass. Returns how many items it removed.
  size_t expire_some();
  // Gives keys to items that are below the floor, and counts them, without storing them.
  void pass_over_late(size_t count, i64* keys);

  // Changing and leaving: removal.cpp.

  // Each returns how many of the keys were live.
  size_t update(const i64* keys, const double* priorities, size_t count);
  size_t erase(const i64* keys, size_t count);
  // Takes back some of what this process, given its number, or with 0 any process has released.
  // True if there was anything.
  [[gnu::noinline]] bool sweep(u32 client);

  // Starting afresh: replacement.cpp.

  // Once begun, it is completed even if this process dies. The old items are left detached.
  void replace_contents(const NewContents& contents, Random& random);
  // Frees some of those old items. True while there are more.
  [[gnu::noinline]] bool free_replaced();

  // Does some of both for every process. True while there is more to do.
  bool clear_up() {
    sweep(0);
    return free_replaced() || leases.sweep_is_due(0);
  }

  // After the lock's holder died. Can be repeated.
  [[gnu::noinline]] void repair();
  // Checks every invariant. Returns the faults found.
  std::vector<std::string> audit();

  u32 age_clock() const {
    return static_cast<u32>((coarse_now() - header.created_at) / (kSecond / 10));
  }
  Allocator& row_owners() { return memory.runs ? chunks.allocator : slots; }

  Memory& memory;
  Header& header;
  UndoLog log;
  const Limiter limiter;
  Allocator slots;
  EntrySet live, detached, claimed;
  const Unclaimed unclaimed;
  Selectors selectors;
  KeyMap key_map;
  EpisodeCounter episodes;
  Blobs blobs;
  Chunks chunks;
  Leases leases;

 private:
  // So that their removal fits into one transaction.
  static constexpr size_t kLeasesCommittedAtOnce = 16;

  [[noreturn]] static void refuse_foreign_item();

  // In a transaction, after which Blobs::release_queued() is due.
  void admit(Span group, const NewFields& fields, size_t first, i64* keys);
  void evict(u32 count, Random& random);
  [[gnu::noinline]] void remove(Span neighbours);
  void remove_oldest(u32 count);
  u32 free_oldest(u32 first, u32 most);
  [[gnu::noinline]] void take_out(Span group);
  void count_out(Span group);

  u32 ring_gap() const;
  u32 most_to_admit_together() const;
  [[gnu::noinline]] void count_items(Span group, int change);
  void free_rows_and_slots(Span group);
  void free_detached(Span group);
  void unpin(const Lease& lease, u64 entries);

  void count_samples(const u32* drawn, size_t count, size_t first, const Infos& infos);
  void consume_oldest(size_t count, u32* drawn, size_t first, const Infos& infos);
  void draw_one_by_one(size_t count, Random& random, u32* drawn, size_t first, const Infos& infos);

  void choose_to_claim(size_t count, Random& random, u32* chosen, double* probabilities);
  void mark_claimed(Span group);
  size_t list_claimed(const Lease& lease, u32* found) const;
  [[gnu::noinline]] void abandon_claim(Lease& lease);
  void forget_claims();
  void rebuild_claims();

  bool is_below_floor(u32 slot) const {
    return memory.versions && memory.versions[slot] < counters_.floor;
  }
  [[gnu::noinline]] void check_versions(Span group, const NewFields& fields, size_t first);
  void count_late(u64 count);
  void remove_expired(u32 slot);
  void expire_word(u64 word);
  void expire_afresh();

  void switch_counters();
  void finish_replacement();
  void recount_items();
  void trim_to_size(Random& random);
  void rebuild_slots();
  void rebuild_chunks();
  bool row_is_in_use(u32 row) const;

  std::string audit_slots();
  std::string audit_items();
  std::string audit_order();
  std::string audit_chunks();
  std::string audit_claims();
  std::string audit_versions();

  Item* const items_;
  Order* const order_;
  Counters& counters_;
  Derived& derived_;
};

}  // namespace shmreplay
