#include "storage/memory.hpp"

#include <algorithm>

#include "sync/liveness.hpp"

namespace shmreplay {
namespace {

constexpr u64 kMostBuckets = 1 << 26;
constexpr u32 kMostDrawsCounted = 1 << 16;
constexpr u64 kSmallestGrowth = 64 << 10;
constexpr u64 kLargestLead = 256 << 20;
constexpr u64 kHeadStartEntries = 1024;
constexpr int kHugePagesAtOnce = 16;
constexpr u64 kNeverHuge = ~u64{0};

u64 region_bytes(const Arrays::Region& region, u64 entry) {
  return ((entry >> region.shift) + 1) * region.unit;
}

class RegionAllocator {
 public:
  RegionAllocator(Arrays& arrays, char* base) : arrays_(arrays), base_(base) {}

  // An array with one element to 2^shift entries, allocated in groups of 2^group_bits elements.
  template <class Element>
  void array(Element*& place, Pool pool, u32 shift = 0, u32 group_bits = 0) {
    arrays_.regions.push_back(
        {pool, arrays_.bytes, shift + group_bits, sizeof(Element) << group_bits});
    reserve(place, region_bytes(arrays_.regions.back(), arrays_.limits[pool]));
  }

  template <class Node>
  void tree(Levels<Node>& levels, u32 leaf_shift, u32 fan_bits) {
    for (u32 shift = leaf_shift;; shift += fan_bits) {
      array(levels.level[levels.count++], kSlots, shift, fan_bits);
      if (arrays_.limits[kSlots] >> (shift + fan_bits) == 0) return;
    }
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

Header& checked_header(const Segment& control) {
  Header& header = *reinterpret_cast<Header*>(control.data());
  if (header.magic != kMagic) fail(Fault::system, "the segment does not hold a shmreplay table");
  if (header.layout_version != kLayoutVersion || header.header_bytes != sizeof(Header)) {
    fail(Fault::order, "the table has layout version ", header.layout_version, " (",
         header.header_bytes, " header bytes), but this shmreplay has version ", kLayoutVersion,
         " (", sizeof(Header), "); run the same release of shmreplay in every process");
  }
  if (header.pid_namespace != pid_namespace()) {
    fail(Fault::order, "the table was made in another PID namespace, where its lock cannot tell ",
         "processes apart; share the namespace (docker run --pid=container:NAME)");
  }
  return header;
}

}  // namespace

Arrays::Arrays(const EngineConfig& config, char* base)
    : bytes(round_up(sizeof(Header), kHugePage)) {
  u64 bucket_count = 64;
  while (bucket_count < std::min<u64>({config.max_size, config.slot_limit, kMostBuckets})) {
    bucket_count *= 2;
  }
  limits[kSlots] = config.slot_limit;
  limits[kRows] = config.row_limit;
  limits[kLeases] = std::max<u64>(1 << 20, config.slot_limit / 64);
  limits[kEpisodes] = config.slot_limit;
  limits[kBuckets] = bucket_count - 1;
  limits[kArena] = config.max_bytes;
  entries_when_full[kSlots] = config.max_size + u64{1};
  entries_when_full[kRows] = config.full_rows;
  entries_when_full[kBuckets] = limits[kBuckets];

  RegionAllocator allocator(*this, base);
  allocator.reserve(signature, kMaxSignatureBytes);
  allocator.array(items, kSlots, 0, 5);  // the trees read whole groups
  allocator.array(order, kSlots);
  allocator.array(blobs, kRows);
  if (config.sequenced) {
    allocator.array(runs, kSlots);
    allocator.array(row_links, kRows);
  }
  allocator.array(leases, kLeases);
  allocator.array(leases_to_sweep, kLeases, 6);
  allocator.array(episodes, kEpisodes);
  allocator.array(buckets, kBuckets);
  allocator.tree(priority_bounds, 5, 5);

  bool random = false, heap = false;
  for (const u32 role : {0, 1}) {
    const SelectorKind kind = (role == 0 ? config.sampler : config.remover).kind;
    if (kind == SelectorKind::min_heap || kind == SelectorKind::max_heap) {
      heap = true;
      allocator.tree(heap_nodes[role], 3, 3);
    } else if (kind != SelectorKind::fifo && kind != SelectorKind::lifo) {
      random = true;
      if (kind == SelectorKind::prioritized) allocator.tree(weights[role], 0, 3);
    }
  }
  if (heap) allocator.array(stamps, kSlots);
  if (random) {
    allocator.array(members, kSlots);
    allocator.array(member_places, kSlots);
  }
  if (config.max_times_sampled > 1) {
    most_draws_left = std::min(config.max_times_sampled, kMostDrawsCounted);
    regions.push_back({kSlots, bytes, 63, (most_draws_left + 1) * sizeof(u32)});
    allocator.reserve(by_draws_left, regions.back().unit);
  }
}

u64 Arrays::bytes_when_full() const {
  u64 total = sizeof(Header);
  for (const Region& region : regions)
    total += region_bytes(region, entries_when_full[region.pool]);
  return total;
}

Memory::Memory(int control_fd, int rows_fd, int arena_fd)
    : std::array<Segment, 3>{Segment(control_fd), Segment(rows_fd), Segment(arena_fd)},
      Arrays(checked_header(control()).config, control().data()),
      header(*reinterpret_cast<Header*>(control().data())),
      config(header.config) {}

void Memory::format(int control_fd, const EngineConfig& config, u64 random_bits) {
  const Segment control(control_fd);
  const Arrays arrays(config, nullptr);
  u64 needed = sizeof(Header);
  bool fits = control.allocate(0, sizeof(Header));
  for (const Region& region : arrays.regions) {
    needed += region.unit;
    fits = fits && control.allocate(region.offset, region.offset + region.unit);
  }
  if (!fits) {
    fail(Fault::out_of_space, "an empty table needs ", needed, " bytes, and /dev/shm has ",
         control.free_bytes(), " bytes free; enlarge it (docker run --shm-size) or run ",
         "`shmreplay clean`");
  }
  Header& header = *reinterpret_cast<Header*>(control.data());
  header.layout_version = kLayoutVersion;
  header.header_bytes = sizeof(Header);
  header.pid_namespace = pid_namespace();
  header.created_at = coarse_now();
  header.config = config;
  header.lock.initialise();
  header.counters.next_key = draw_key_base(config, arrays.limits[kBuckets], 0, random_bits);
  order_stores();
  header.magic = kMagic;
}

i64 draw_key_base(const EngineConfig& config, u64 bucket_mask, i64 next_key, u64 random_bits) {
  // The upper half of the span is room to count up in.
  const u64 base = (config.key_floor + random_bits % (config.key_span / 2)) & ~bucket_mask;
  return static_cast<i64>(base | (static_cast<u64>(next_key) & bucket_mask));
}

u64 Memory::ceiling(Pool pool) {
  const auto left_after = [&](u64 taken) {
    return config.max_bytes - std::min(config.max_bytes, taken);
  };
  if (pool == kArena) {
    return std::min(arena_data().size(), left_after(header.used[kRows] * header.row_bytes));
  }
  if (pool != kRows || header.row_bytes == 0) return limits[pool];
  const u64 room = std::min(row_data().size(), left_after(header.used[kArena]));
  return std::min(limits[kRows], room / header.row_bytes);
}

Segment& Memory::segment_of(Pool pool) {
  if (pool == kArena) return arena_data();
  return pool == kRows && header.row_bytes ? row_data() : control();
}

std::vector<Memory::Extent> Memory::extents(Pool pool, u64 entry) {
  std::vector<Extent> found;
  if (pool == kArena) found.push_back({arena_data(), 0, entry});
  if (pool == kRows) found.push_back({row_data(), 0, entry * header.row_bytes});
  for (const Region& region : regions) {
    if (region.pool == pool)
      found.push_back({control(), region.offset, region_bytes(region, entry)});
  }
  return found;
}

u64 Memory::bytes_to_back(Pool pool, u64 entry) {
  const auto total = [&](u64 up_to) {
    u64 sum = 0;
    for (const Extent& extent : extents(pool, up_to)) sum += extent.bytes;
    return sum;
  };
  return total(entry) - total(std::min<u64>(entry, header.backed[pool]));
}

u64 Memory::entries_in(Pool pool, u64 amount) {
  constexpr u64 kSample = 1024;
  u64 sample_bytes = 0;
  for (const Extent& extent : extents(pool, kSample)) sample_bytes += extent.bytes;
  return amount * kSample / sample_bytes;
}

bool Memory::back(Pool pool, u64 entry) {
  // In steps, so that other processes can use the first entries while the last are being backed.
  const u64 step = std::max<u64>(1, entries_in(pool, 4 * kHugePage));
  for (u64 backed; (backed = header.backed[pool]) < entry;) {
    const u64 goal = std::min(entry, backed + step);
    const std::vector<Extent> before = extents(pool, backed), after = extents(pool, goal);
    for (size_t i = 0; i < after.size(); ++i) {
      const u64 offset = after[i].offset;
      if (!after[i].segment.allocate(offset + before[i].bytes, offset + after[i].bytes))
        return false;
    }
    crash_point();
    while (backed < goal && !header.backed[pool].compare_exchange_weak(backed, goal)) {
    }
  }
  return true;
}

bool Memory::back_generously(Pool pool, u64 entry, u64 more) {
  const u64 extra =
      std::clamp(entry / 128, entries_in(pool, kSmallestGrowth), entries_in(pool, kHugePage));
  return back(pool, std::max(entry, std::min(entry + more + extra, ceiling(pool)))) ||
         back(pool, entry);
}

void Memory::give_head_start(bool in_arena) {
  for (const Pool pool : {kSlots, kBuckets})
    (void)back(pool, std::min(kHeadStartEntries, ceiling(pool)));
  // By bytes, since the size of a row may not be known yet. Backing them later finds them there.
  (void)(in_arena ? arena_data() : row_data()).allocate(0, kHugePage);
}

bool Memory::allocate_ahead() {
  if (header.signature_bytes == 0) return false;  // the size of a row is not known yet
  for (const Pool pool : {kSlots, kRows, kBuckets, kArena}) {
    const u64 used = header.used[pool];
    // Twice the latest growth, and little beyond what is in use or what a full table needs.
    u64 lead = std::min(2 * (used - used_before_[pool]), entries_in(pool, kLargestLead));
    const u64 full = entries_when_full[pool];
    lead = std::min(lead, used < full ? full - used : used / 32);
    used_before_[pool] = used;
    // A full file system is for the writer to report.
    if (lead) (void)back(pool, std::min(used + lead, ceiling(pool)));
  }
  return make_huge_pages();
}

bool Memory::make_huge_pages() {
  int allowance = kHugePagesAtOnce;
  u64 due = 0;
  size_t number = 0;
  for (u32 pool = 0; pool < kPoolCount; ++pool) {
    for (const Extent& extent : extents(Pool{pool}, header.backed[pool])) {
      if (number == huge_bytes_.size()) huge_bytes_.push_back(0);
      u64& done = huge_bytes_[number++];
      // A last page is filled up once half of it is in use.
      const u64 goal = (extent.bytes + kHugePage / 2) / kHugePage * kHugePage;
      for (; done < goal && allowance > 0; --allowance) {
        const u64 page = extent.offset + done;
        const bool whole =
            done + kHugePage <= extent.bytes || extent.segment.allocate(page, page + kHugePage);
        done = whole && !extent.segment.collapse(page) ? kNeverHuge : done + kHugePage;
      }
      if (done < goal) due += (goal - done) / kHugePage;
    }
  }
  if (header.huge_pages_due != due) header.huge_pages_due = due;
  return due > 0;
}

}  // namespace shmreplay
