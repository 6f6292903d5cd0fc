#pragma once

#include <algorithm>
#include <numeric>
#include <utility>

#include "storage/layout.hpp"

namespace shmreplay {

// The unused entries of a pool, linked through a field of their own. Derived; needs the table's
// lock.
template <Pool kPool, class Record, u32 Record::* kLink>
class FreeList {
 public:
  FreeList(Header& header, Record* records) : header_(header), records_(records) {}

  // Memory::require_spare() comes first.
  void take(size_t count, u32* entries) {
    const size_t reused = std::min<size_t>(count, header_.derived.free_count[kPool]);
    u32 entry = header_.derived.free_head[kPool];
    for (size_t i = 0; i < reused; ++i, entry = follow(records_[entry].*kLink, entry + 1))
      entries[i] = entry;
    header_.derived.free_head[kPool] = entry;
    header_.derived.free_count[kPool] -= static_cast<u32>(reused);
    if (reused == count) return;
    std::iota(entries + reused, entries + count, used() + 1);
    header_.used[kPool] += count - reused;
    order_stores();  // repair looks no further than used
  }

  u32 take() {
    u32 entry;
    take(1, &entry);
    return entry;
  }

  void give(u32 entry) {
    records_[entry].*kLink = header_.derived.free_head[kPool];
    header_.derived.free_head[kPool] = entry;
    ++header_.derived.free_count[kPool];
  }

  // Gives the entries of a list that is linked through the same field, and calls visit(record).
  template <class Visit>
  void give_all(u32 entry, Visit visit) {
    u32 head = header_.derived.free_head[kPool], count = 0;
    for (; entry; ++count) {
      visit(records_[entry]);
      entry = follow(std::exchange(records_[entry].*kLink, std::exchange(head, entry)), entry - 1);
    }
    header_.derived.free_head[kPool] = head;
    header_.derived.free_count[kPool] += count;
  }

  u32 used() const { return static_cast<u32>(header_.used[kPool]); }

  template <class IsFree>
  void rebuild(IsFree is_free) {
    header_.derived.free_head[kPool] = header_.derived.free_count[kPool] = 0;
    for (u32 entry = used(); entry > 0; --entry) {
      if (is_free(records_[entry])) give(entry);
    }
    crash_point();
  }

  // Whether it lists each free entry once, and no other.
  template <class IsFree>
  bool audit(IsFree is_free) const {
    u64 missing = 0;
    for (u32 entry = 1; entry <= used(); ++entry) missing += is_free(records_[entry]);
    if (missing != header_.derived.free_count[kPool]) return false;
    for (u32 entry = header_.derived.free_head[kPool]; entry; entry = records_[entry].*kLink) {
      if (missing-- == 0 || entry > used() || !is_free(records_[entry])) return false;
    }
    return missing == 0;
  }

 private:
  Header& header_;
  Record* const records_;
};

}  // namespace shmreplay
