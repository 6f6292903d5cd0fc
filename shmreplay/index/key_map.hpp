#pragma once

#include <algorithm>

#include "storage/entry_set.hpp"
#include "storage/memory.hpp"

namespace shmreplay {

// From key to slot, for live and detached items. Derived; needs the table's lock.
//
// Keys count up, so they take the buckets in order, and a ring's never collide. Each lap of the
// buckets starts a little further on, by an irregular distance, so that a table which keeps every
// nth key spreads them too.
class KeyMap {
 public:
  KeyMap(Memory& memory, const EntrySet& live)
      : memory_(memory),
        live_(live),
        buckets_(memory.buckets),
        items_(memory.items),
        first_key_(static_cast<u64>(memory.header.first_key)),
        mask_(memory.limits[kBuckets]),
        lap_bits_(static_cast<u32>(__builtin_popcountll(mask_))) {}

  // Throws Shortfall unless that many new keys have their buckets.
  void require_new_keys(u64 count) {
    const u64 issued = static_cast<u64>(memory_.header.counters.next_key) - first_key_;
    memory_.use_up_to(kBuckets, std::min(mask_, issued + count));
  }
  void require_any_keys() { memory_.use_up_to(kBuckets, mask_); }

  // The buckets of consecutive keys, as far as they lie side by side.
  struct Buckets {
    u32* heads;
    u32 count;
  };
  Buckets buckets_from(i64 key, u32 most) const {
    const u64 first = bucket(key);
    const u64 place_in_lap = (static_cast<u64>(key) - first_key_) & mask_;
    const u64 left = mask_ + 1 - std::max(first, place_in_lap);
    return {buckets_ + first, static_cast<u32>(std::min<u64>(most, left))};
  }

  void prefetch(i64 key) const { fetch_ahead(buckets_ + bucket(key)); }

  void add(u32 slot) {
    items_[slot].chain = std::exchange(buckets_[bucket(items_[slot].key)], slot);
  }

  void remove(Span slots) {
    for (u32 slot = slots.first; slot < slots.end(); ++slot) {
      if (items_[slot].key != kNoKey) unlink(buckets_ + bucket(items_[slot].key), slot);
    }
  }
  // Removes the slot, given its bucket.
  void unlink(u32* link, u32 slot) {
    while (__builtin_expect(*link != slot, 0)) link = &items_[*link].chain;
    *link = items_[slot].chain;
  }

  // 0 for a key that is not live.
  u32 find(i64 key) const { return search(head(key), key); }

  // In passes, so that the cache misses of each overlap.
  void find(const i64* keys, size_t count, u32* slots) const {
    for (size_t i = 0; i < count; ++i) prefetch(keys[i]);
    for (size_t i = 0; i < count; ++i) {
      slots[i] = head(keys[i]);
      fetch_ahead(items_ + slots[i]);
    }
    for (size_t i = 0; i < count; ++i) slots[i] = search(slots[i], keys[i]);
  }

  void clear() { std::fill_n(buckets_, memory_.header.used[kBuckets] + 1, 0); }

 private:
  u64 bucket(i64 key) const {
    const u64 number = static_cast<u64>(key) - first_key_;
    const u64 lap = number >> lap_bits_;
    const u64 irregular = lap * 0x9e3779b97f4a7c15 >> 54;  // below 1,024
    return (number + 1024 * lap + irregular) & mask_;
  }
  u32 head(i64 key) const {
    const u64 number = bucket(key);
    return number <= memory_.header.used[kBuckets] ? buckets_[number] : 0;
  }

  // After a load, a detached item can have the key of a live one.
  u32 search(u32 slot, i64 key) const {
    while (slot && (items_[slot].key != key || !live_.contains(slot))) slot = items_[slot].chain;
    return slot;
  }

  Memory& memory_;
  const EntrySet& live_;
  u32* const buckets_;
  Item* const items_;
  const u64 first_key_;
  const u64 mask_;
  const u32 lap_bits_;
};

}  // namespace shmreplay
