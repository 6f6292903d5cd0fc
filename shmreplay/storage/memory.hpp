#pragma once

#include <array>
#include <vector>

#include "storage/copy.hpp"
#include "storage/layout.hpp"
#include "storage/segment.hpp"

namespace shmreplay {

// Thrown under the lock, between transactions: the pool must be backed up to this entry first.
struct Shortfall {
  Pool pool;
  u64 entry;
  u64 more = 0;  // entries that the same call is likely to need next
};

// Work on several slots goes in passes, each a short loop with its decisions made beforehand.
struct Slots {
  const u32* first;
  size_t count;

  const u32* begin() const { return first; }
  const u32* end() const { return first + count; }
};

// A tree kept as one array to a level, leaves first. The top level is a single group.
template <class Node>
struct Levels {
  std::array<Node*, 12> level{};
  u32 count = 0;
};

// The winner of a subtree in a MinHeap or MaxHeap.
struct HeapNode {
  double score;
  u64 stamp;
  u32 slot;
};

// Where the arrays of a control segment lie. Each starts on its own huge page.
struct Arrays {
  // An array's part in the growth of a pool: one unit of bytes to 2^shift entries.
  struct Region {
    Pool pool;
    u64 offset;
    u32 shift;
    u64 unit;
  };

  // With a null base, only bytes and regions are of use.
  Arrays(const EngineConfig& config, char* base);

  u64 bytes_when_full() const;

  char* signature = nullptr;
  Item* items = nullptr;
  Order* order = nullptr;
  Run* runs = nullptr;
  u64* blobs = nullptr;  // logged; by row
  RowLink* row_links = nullptr;
  Lease* leases = nullptr;
  std::atomic<u64>* leases_to_sweep = nullptr;  // a bit for each
  Episode* episodes = nullptr;

  // The rest is derived, but for the stamps.
  u32* buckets = nullptr;
  u32* members = nullptr;
  u32* member_places = nullptr;
  u64* stamps = nullptr;  // when an item was last inserted or updated
  u32* by_draws_left = nullptr;
  Levels<double> weights[2];  // the sampler's, the remover's
  Levels<HeapNode> heap_nodes[2];
  Levels<double> priority_bounds;

  u32 most_draws_left = 0;  // items with more are counted here too
  u64 limits[kPoolCount];
  u64 entries_when_full[kPoolCount] = {};  // 0 where nobody can tell
  std::vector<Region> regions;
  u64 bytes;
};

// A table's three segments, and the allocation of their pages.
class Memory : private std::array<Segment, 3>, public Arrays {
 public:
  Memory(int control_fd, int rows_fd, int arena_fd);

  // Makes an empty table of a new segment that has Arrays::bytes.
  static void format(int control_fd, const EngineConfig& config, u64 random_bits);

  Segment& control() { return (*this)[0]; }
  Segment& row_data() { return (*this)[1]; }
  Segment& arena_data() { return (*this)[2]; }
  RowRing ring() { return {row_data().data(), header.row_bytes}; }

  // Under the lock. Each throws Shortfall unless the memory is there.
  void require_entry(Pool pool, u64 entry) {
    if (entry > header.used[pool] && (entry > header.backed[pool] || entry > ceiling(pool))) {
      throw Shortfall{pool, entry};
    }
  }
  void require_spare(Pool pool, u64 count) {
    const u64 spare = header.derived.free_count[pool];
    if (count > spare) require_entry(pool, header.used[pool] + count - spare);
  }

  // The highest entry that the table's limits allow just now.
  u64 ceiling(Pool pool);
  // Without the lock. False if the file system is full.
  [[nodiscard]] bool back(Pool pool, u64 entry);
  // The same, with some to spare where there is room.
  [[nodiscard]] bool back_generously(Pool pool, u64 entry, u64 more);
  u64 bytes_to_back(Pool pool, u64 entry);
  Segment& segment_of(Pool pool);

  // Best effort, for a new table: the memory of its first items, in the rows or the arena.
  void give_head_start(bool in_arena);
  // The coordinator's work between calls. True while there is more to do.
  bool allocate_ahead();

  Header& header;
  const EngineConfig config;

 private:
  struct Extent {
    Segment& segment;
    u64 offset, bytes;
  };
  std::vector<Extent> extents(Pool pool, u64 entry);
  u64 entries_in(Pool pool, u64 bytes);
  bool make_huge_pages();

  std::array<u64, kPoolCount> used_before_{};
  std::vector<u64> huge_bytes_;  // by extent
};

// A fresh first key that lands in the bucket after the last one used.
i64 draw_key_base(const EngineConfig& config, u64 bucket_mask, i64 next_key, u64 random_bits);

}  // namespace shmreplay
