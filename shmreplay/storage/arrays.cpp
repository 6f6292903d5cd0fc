#include "storage/arrays.hpp"

#include <algorithm>

#include "storage/segment.hpp"

namespace shmreplay {
namespace {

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

  template <class Element>
  void column(Element*& place, Pool pool = kRows) {
    array(place, pool);
    arrays_.regions.back().may_be_hollow = true;
  }

  template <class Node>
  void tree(Levels<Node>& levels, Pool pool, u32 leaf_shift, u32 fan_bits) {
    for (u32 shift = leaf_shift;; shift += fan_bits) {
      array(levels.level[levels.count++], pool, shift, fan_bits);
      if (arrays_.limits[pool] >> (shift + fan_bits) == 0) return;
    }
  }

  void sets(SetArrays& sets, Pool pool, std::initializer_list<Set> wanted) {
    for (const Set set : wanted) array(sets.words[set], pool, 6);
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

}  // namespace

Arrays::Arrays(const EngineConfig& config, char* base)
    : bytes(round_up(sizeof(Header), kHugePage)) {
  std::fill_n(limits, kPoolCount, config.row_limit);
  limits[kRowBytes] = limits[kArena] = config.max_bytes;
  // Items, and spans that wait to be dropped. A load puts its own after them.
  const u64 most_items = std::min<u64>(config.row_limit, 4 * u64{config.max_size} + (1 << 22));
  limits[kSpans] = std::min<u64>(2 * most_items, 0xfffffffe);
  limits[kEpisodes] = most_items;
  limits[kLeases] = std::max<u64>(1 << 16, most_items / 32);
  entries_when_full[kRows] = std::min<u64>(config.full_rows, config.row_limit);
  entries_when_full[kLeases] = leases_for(config.full_rows);
  if (config.needs_priorities()) entries_when_full[kPriorityColumn] = entries_when_full[kRows];
  if (config.sequenced()) entries_when_full[kEpisodeColumn] = entries_when_full[kRows];
  if (!traits_of(config.remover.kind).takes_oldest) entries_when_full[kSpans] = config.max_size;

  RegionAllocator allocator(*this, base);
  allocator.reserve(signature, kMaxSignatureBytes);
  if (config.has_mutable_leaves) allocator.reserve(journal, kMostMutableBytes);
  allocator.sets(row_sets, kRows,
                 {kLive, kDetached, kPinned, kClaimed, kFar, kFollowing, kFree, kHollow});
  allocator.array(spans, kSpans);
  allocator.array(hollow_arena_pages, kArena, kHugePageBits + 6);
  allocator.array(leases, kLeases);
  allocator.array(episodes, kEpisodes);
  allocator.array(episode_links, kEpisodes);
  allocator.column(items);
  allocator.array(blobs, kBlobRows);
  allocator.column(priorities, kPriorityColumn);
  allocator.tree(priority_bounds, kPriorityColumn, 5, 5);
  allocator.column(forms, kFormColumn);
  allocator.column(item_episodes, kEpisodeColumn);
  if (config.sequenced()) {
    allocator.array(chunks, kChunks);
    allocator.sets(chunk_sets, kChunks, {kFree, kHollow, kHeld});
    allocator.column(links);
  }
  if (config.items.reaches_back()) allocator.column(previous);
  if (config.items.records_steps_ahead()) allocator.column(steps_ahead);
  if (config.items.future) allocator.column(jumps);
  for (const u32 role : {0, 1}) {
    const SelectorTraits& traits = traits_of((role == 0 ? config.sampler : config.remover).kind);
    if (traits.has_ages) allocator.column(births);
    if (traits.has_weights || traits.has_ages) allocator.tree(weights[role], kRows, 0, 3);
    if (traits.has_ranks) allocator.tree(heap_nodes[role], kRows, 3, 3);
  }
  if (heap_nodes[0].count || heap_nodes[1].count) allocator.column(stamps);
  if (traits_of(config.sampler.kind).has_epochs) {
    allocator.column(epoch_marks);
    allocator.array(members, kRows);
    allocator.array(member_places, kRows);
  }
  if (config.versioned) {
    allocator.column(versions);
    allocator.array(version_bounds, kRows, 6);
  }
  if (config.max_times_sampled > 1) {
    most_draws_left = std::min(config.max_times_sampled, kMostDrawsCounted);
    regions.push_back({kRows, bytes, 63, (most_draws_left + 1) * sizeof(u32)});
    allocator.reserve(by_draws_left, regions.back().unit);
  }
}

u64 Arrays::bytes_when_full() const {
  u64 total = sizeof(Header);
  for (const Region& region : regions) total += region.bytes_up_to(entries_when_full[region.pool]);
  return total;
}

}  // namespace shmreplay
