#pragma once

#include <algorithm>

#include "storage/memory.hpp"

namespace shmreplay {

// From key to live slot. Keys count up, so their low bits spread them perfectly, and inserts walk
// through the buckets in order. Derived; needs the table's lock.
class KeyMap {
 public:
  explicit KeyMap(Memory& memory)
      : memory_(memory),
        buckets_(memory.buckets),
        items_(memory.items),
        mask_(memory.limits[kBuckets]) {}

  // Throws Shortfall unless that many new keys have their buckets.
  void require_new_keys(u64 count) {
    require_bucket(std::min(mask_, bucket(memory_.header.counters.next_key) + count));
  }
  void require_any_keys() { require_bucket(mask_); }

  void prefetch(i64 key) const { fetch_ahead(buckets_ + bucket(key)); }

  void add(u32 slot) {
    u32& head = buckets_[bucket(items_[slot].key)];
    items_[slot].chain = head;
    head = slot;
  }

  void remove(u32 slot) {
    u32* link = &buckets_[bucket(items_[slot].key)];
    while (*link != slot) link = &items_[*link].chain;
    *link = items_[slot].chain;
  }

  // 0 for a key that is not live.
  u32 find(i64 key) const { return search(head(key), key); }

  // In passes, so that the cache misses of each overlap.
  void find(const i64* keys, size_t count, u32* slots) const {
    for (size_t i = 0; i < count; ++i) fetch_ahead(buckets_ + bucket(keys[i]));
    for (size_t i = 0; i < count; ++i) {
      slots[i] = head(keys[i]);
      fetch_ahead(items_ + slots[i]);
    }
    for (size_t i = 0; i < count; ++i) slots[i] = search(slots[i], keys[i]);
  }

  void clear() { std::fill_n(buckets_, memory_.header.used[kBuckets] + 1, 0); }

 private:
  u64 bucket(i64 key) const { return static_cast<u64>(key) & mask_; }
  u32 head(i64 key) const {
    return bucket(key) <= memory_.header.used[kBuckets] ? buckets_[bucket(key)] : 0;
  }

  u32 search(u32 slot, i64 key) const {
    while (slot && items_[slot].key != key) slot = items_[slot].chain;
    return slot;
  }

  void require_bucket(u64 last) {
    if (last <= memory_.header.used[kBuckets]) return;
    memory_.require_entry(kBuckets, last);
    memory_.header.used[kBuckets] = last;
  }

  Memory& memory_;
  u32* const buckets_;
  Item* const items_;
  const u64 mask_;
};

}  // namespace shmreplay
