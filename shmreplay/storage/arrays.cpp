#include "storage/arrays.hpp"

#include <algorithm>

#include "storage/segment.hpp"

namespace shmreplay {
namespace {

constexpr u64 kMostBuckets = 1 << 26;
constexpr u32 kMostDrawsCounted = 1 << 16;
constexpr u32 kHugePageBits = 21;

// Gives each array its place, one after the other.
class RegionAllocator {
 public:
  RegionAllocator(Arrays& arrays, char* base) : arrays_(arrays), base_(base) {}

  // An array with one element to 2^shift entries, allocated in groups of 2^group_bits elements.
  template <class Element>
  void array(Element*& place, Pool pool, u32 shift = 0, u32 group_bits = 0) {
    const Arrays::Region region{pool, arrays_.bytes, shift + group_bits,
                                sizeof(Element) << group_bits};
    arrays_.regions.push_back(region);
    reserve(place, region.bytes_up_to(arrays_.limits[pool]));
  }

  template <class Node>
  void tree(Levels<Node>& levels, u32 leaf_shift, u32 fan_bits) {
    for (u32 shift = leaf_shift;; shift += fan_bits) {
      array(levels.level[levels.count++], kSlots, shift, fan_bits);
      if (arrays_.limits[kSlots] >> (shift + fan_bits) == 0) return;
    }
  }

  void sets(SetArrays& sets, Pool pool, u32 count) {
    for (u32 set = 0; set < count; ++set) array(sets.words[set], pool, 6);
    array(sets.blocks, pool, SetArrays::kBlockBits);
    array(sets.regions, pool, SetArrays::kRegionBits);
  }

  template <class Element>
  void reserve(Element*& place, u64 bytes) {
    if (base_) place = reinterpret_cast<Element*>(base_ + arrays_.bytes);
    arrays_.bytes += round_up(bytes, kHugePage);
  }

 private:
  Arrays& arrays_;
  char* base_;
};

u64 bucket_count(const EngineConfig& config) {
  const u64 least = std::min<u64>({config.max_size, config.slot_limit, kMostBuckets});
  u64 count = 64;
  while (count < least) count *= 2;
  return count;
}

}  // namespace

Arrays::Arrays(const EngineConfig& config, char* base)
    : bytes(round_up(sizeof(Header), kHugePage)) {
  limits[kSlots] = config.slot_limit;
  limits[kChunks] = config.row_limit;
  limits[kRowBytes] = limits[kArena] = config.max_bytes;
  limits[kBlobRows] = config.row_limit;
  limits[kLeases] = std::max<u64>(1 << 16, config.slot_limit / 16);
  limits[kEpisodes] = config.slot_limit;
  limits[kBuckets] = bucket_count(config) - 1;
  entries_when_full[kSlots] = config.max_size + u64{1};
  entries_when_full[kLeases] = leases_for(config.max_size);
  entries_when_full[kBuckets] = limits[kBuckets];

  RegionAllocator allocator(*this, base);
  allocator.reserve(signature, kMaxSignatureBytes);
  if (config.has_mutable_leaves) allocator.reserve(journal, kMostMutableBytes);
  allocator.array(items, kSlots);
  allocator.array(order, kSlots);
  allocator.sets(slot_sets, kSlots, kSetCount);
  if (config.sequenced()) {
    allocator.array(runs, kSlots);
    allocator.array(chunks, kChunks);
    allocator.sets(chunk_sets, kChunks, kHollow + 1);
  }
  allocator.array(blobs, kBlobRows);
  allocator.array(hollow_arena_pages, kArena, kHugePageBits + 6);
  allocator.array(leases, kLeases);
  allocator.array(leases_to_sweep, kLeases, 6);
  allocator.array(episodes, kEpisodes);
  allocator.array(buckets, kBuckets);
  allocator.tree(priority_bounds, 5, 5);

  for (const u32 role : {0, 1}) {
    const SelectorKind kind = (role == 0 ? config.sampler : config.remover).kind;
    if (kind == SelectorKind::prioritized) allocator.tree(weights[role], 0, 3);
    if (kind == SelectorKind::min_heap || kind == SelectorKind::max_heap)
      allocator.tree(heap_nodes[role], 3, 3);
  }
  if (heap_nodes[0].count || heap_nodes[1].count) allocator.array(stamps, kSlots);
  if (config.sampler.kind == SelectorKind::without_replacement) {
    allocator.array(members, kSlots);
    allocator.array(member_places, kSlots);
  }
  if (config.versioned) {
    allocator.array(versions, kSlots);
    allocator.array(version_bounds, kSlots, 6);
  }
  if (config.max_times_sampled > 1) {
    most_draws_left = std::min(config.max_times_sampled, kMostDrawsCounted);
    regions.push_back({kSlots, bytes, 63, (most_draws_left + 1) * sizeof(u32)});
    allocator.reserve(by_draws_left, regions.back().unit);
  }
}

u64 Arrays::bytes_when_full() const {
  u64 total = sizeof(Header);
  for (const Region& region : regions) total += region.bytes_up_to(entries_when_full[region.pool]);
  return total;
}

}  // namespace shmreplay
