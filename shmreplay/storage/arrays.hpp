// Where the arrays of a control segment lie.
#pragma once

#include <array>
#include <vector>

#include "storage/layout.hpp"

namespace shmreplay {

// A tree kept as one array to a level, leaves first. The top level is a single group.
template <class Node>
struct Levels {
  std::array<Node*, 12> level{};
  u32 count = 0;
};

// The best item of a subtree in a MinHeap or MaxHeap.
struct HeapNode {
  double score;
  u64 stamp;
  u32 slot;
};

// The sets of one pool: a bit for each entry, and counts by which a search skips ahead.
struct SetArrays {
  static constexpr u32 kBlockBits = 12, kRegionBits = 18;

  u64* words[kSetCount] = {};
  SetCounts* blocks = nullptr;
  SetCounts* regions = nullptr;
};

// Each array starts on its own huge page, and has address space for its pool's limit.
struct Arrays {
  // An array's part in the growth of a pool: one unit of bytes to 2^shift entries.
  struct Region {
    Pool pool;
    u64 offset;
    u32 shift;
    u64 unit;

    u64 bytes_up_to(u64 entry) const { return ((entry >> shift) + 1) * unit; }
  };

  // With a null base, only bytes, limits and regions are of use.
  Arrays(const EngineConfig& config, char* base);

  // Enough to pin every item of a table that has that many slots, and a few batches besides. They
  // are allocated with the slots, so that a table on a full file system can be read and saved.
  static u64 leases_for(u64 slots) { return slots / Lease::kPins + 64; }
  u64 bytes_when_full() const;

  char* signature = nullptr;
  char* journal = nullptr;  // the old bytes of the row that is being updated
  Item* items = nullptr;
  Order* order = nullptr;
  Run* runs = nullptr;  // null in a plain table
  Chunk* chunks = nullptr;
  SetArrays slot_sets, chunk_sets;
  u64* blobs = nullptr;               // logged; by row
  u64* hollow_arena_pages = nullptr;  // a bit for each huge page that may have been given back
  Lease* leases = nullptr;
  std::atomic<u64>* leases_to_sweep = nullptr;  // a bit for each
  Episode* episodes = nullptr;
  u64* versions = nullptr;  // by slot, as ranks; null unless the table has a version

  // The rest is derived, but for the stamps.
  u32* buckets = nullptr;
  u32* members = nullptr;
  u32* member_places = nullptr;
  u64* stamps = nullptr;  // when an item was last inserted or updated
  u32* by_draws_left = nullptr;
  u64* version_bounds = nullptr;  // for each 64 slots: no live item there has a lower version
  Levels<double> weights[2];      // the sampler's, the remover's
  Levels<HeapNode> heap_nodes[2];
  Levels<double> priority_bounds;

  u32 most_draws_left = 0;  // items with more are counted here too
  u64 limits[kPoolCount];
  u64 entries_when_full[kPoolCount] = {};  // 0 where the configuration alone does not tell
  std::vector<Region> regions;
  u64 bytes;
};

}  // namespace shmreplay
