#include "storage/memory.hpp"

#include <algorithm>
#include <utility>

#include "common/random.hpp"

namespace shmreplay {
namespace {

constexpr u64 kFirstGrowth = 2 << 10;
constexpr u64 kSmallestGrowth = 64 << 10;
constexpr u64 kLargestLead = 256 << 20;
constexpr u64 kHeadStartEntries = 1024;
constexpr u64 kMostIndexBytesOfARow = 128;
constexpr int kHugePagesAtOnce = 16;

Header& checked_header(const Segment& control) {
  control.expose(0, sizeof(Header));
  Header& header = *reinterpret_cast<Header*>(control.data());
  if (header.magic != kMagic) fail(Fault::system, "the segment does not hold a shmreplay table");
  if (header.layout_version != kLayoutVersion || header.header_bytes != sizeof(Header)) {
    fail(Fault::order, "the table has layout version ", header.layout_version, " (",
         header.header_bytes, " header bytes), but this shmreplay has version ", kLayoutVersion,
         " (", sizeof(Header), "); run the same release of shmreplay in every process, and save ",
         "a table with the release that made it (`shmreplay save`) before you change");
  }
  return header;
}

void raise_to(std::atomic<u64>& value, u64 least) {
  u64 seen = value;
  while (seen < least && !value.compare_exchange_weak(seen, least)) {
  }
}

}  // namespace

Memory::Memory(int control_fd, int rows_fd, int arena_fd)
    : std::array<Segment, 3>{Segment(control_fd), Segment(rows_fd), Segment(arena_fd)},
      Arrays(checked_header(control()).config, control().data()),
      header(*reinterpret_cast<Header*>(control().data())),
      config(header.config) {
  for (const Region& region : regions) control().expose(region.offset, region.offset + region.unit);
}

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
  control.expose(0, sizeof(Header));
  Header& header = *reinterpret_cast<Header*>(control.data());
  header.layout_version = kLayoutVersion;
  header.header_bytes = sizeof(Header);
  header.created_at = coarse_now();
  header.config = config;
  // The upper half of the span is room to count up in.
  header.first_key = static_cast<i64>(config.key_floor + random_bits % (config.key_span / 2));
  header.counters.next_key = header.first_key;
  note_keys(header, config.key_floor, config.key_floor + config.key_span - 1);
  header.lineage = system_random_bits();
  header.has_column[kPriorityColumn] = config.needs_priorities();
  header.has_column[kEpisodeColumn] = config.sequenced();
  order_stores();
  header.magic = kMagic;
}

Segment& Memory::segment_of(Pool pool) {
  if (pool == kArena) return arena_data();
  return pool == kRowBytes ? row_data() : control();
}

std::vector<Memory::Elements> Memory::elements_of_units() {
  std::vector<Elements> found;
  if (unit_bytes()) found.push_back({row_data(), 0, unit_bytes()});
  for (const Region& region : regions) {
    if (!region.may_be_hollow || (region.pool != kRows && !has(region.pool))) continue;
    const u64 unit = region.unit << header.rows.chunk_bits;
    found.push_back({control(), region.offset + unit, unit});
  }
  return found;
}

void Memory::use_units_up_to(u32 unit) {
  const u32 last_row = rows_of({unit, 1}).last();
  use_up_to(kRowBytes, unit * unit_bytes());
  for (const Pool column : kOptionalColumns) {
    if (has(column)) use_up_to(column, last_row);
  }
  if (chunks) use_up_to(kRows, last_row);
  use_up_to(units(), unit);
}

std::vector<Memory::Extent> Memory::extents(Pool pool, u64 entry) {
  std::vector<Extent> found;
  if (pool == kArena || pool == kRowBytes) found.push_back({segment_of(pool), 0, entry});
  for (const Region& region : regions) {
    if (region.pool == pool) found.push_back({control(), region.offset, region.bytes_up_to(entry)});
  }
  return found;
}

void Memory::request_rows(const u32* rows, size_t count, Columns columns) {
  FilePiece wanted{~u64{0}, 0};  // of each row
  for (const Column& column : columns) {
    if (column.bytes == 0) continue;
    wanted.begin = std::min(wanted.begin, column.offset);
    wanted.end = std::max(wanted.end, column.offset + column.bytes);
  }
  if (wanted.end == 0) return;
  const RowArray stored = row_array();
  const auto piece_at = [&](size_t i) {
    if (rows[i] == 0) return FilePiece{0, 0};
    const u64 start = static_cast<u64>(stored.address(rows[i]) - stored.data);
    return FilePiece{start + wanted.begin, start + wanted.end};
  };
  if (row_reads_.should_request(count, piece_at)) row_reads_.request(count, piece_at);
}

// Threads may race here: exposing twice does no harm, and the mark is raised last.
void Memory::expose_growth() {
  // A huge page is mapped as one only if all of it is accessible.
  const auto rounded = [](u64 size) {
    return round_up(size, size >= kHugePage / 8 ? kHugePage : page_size());
  };
  for (u32 pool = 0; pool < kPoolCount; ++pool) {
    const u64 backed = header.backed[pool], exposed = exposed_[pool];
    if (exposed >= backed) continue;
    const std::vector<Extent> before = extents(Pool{pool}, exposed);
    const std::vector<Extent> after = extents(Pool{pool}, backed);
    for (size_t i = 0; i < after.size(); ++i) {
      const u64 offset = after[i].offset;
      after[i].segment.expose(offset + rounded(before[i].bytes), offset + rounded(after[i].bytes));
    }
    raise_to(exposed_[pool], backed);
  }
}

void Memory::refuse(Pool pool, u64 entry) const {
  if (entry > limits[pool]) throw Shortfall{Shortfall::Cause::exhausted, pool, 0, limits[pool]};
  throw Shortfall{Shortfall::Cause::unbacked, pool, 0, entry};
}

void Memory::forget_rows() {
  header.rows = {};
  order_stores();
  header.backed[kRowBytes] = 0;
  order_stores();
  header.used[kRowBytes] = 0;
}

u64 Memory::bytes_left() const {
  const u64 solid_units = header.used[units()] - unit_counts().of[kHollow];
  const u64 taken = solid_units * unit_bytes() + header.arena.top;
  return config.max_bytes - std::min(config.max_bytes, taken);
}

bool Memory::has_ample_room(u64 data_bytes, u64 rows) {
  // An array's lead is at most twice its growth, and its last huge page may be filled up.
  const u64 index_bytes = 3 * kMostIndexBytesOfARow * rows + regions.size() * kHugePage;
  data_bytes = 3 * data_bytes + 2 * kHugePage;
  const u64 shared_bytes = row_data().shares_file_system_with(control()) ? data_bytes : 0;
  return data_bytes <= std::min(bytes_left(), row_data().free_bytes()) &&
         index_bytes + shared_bytes <= control().free_bytes();
}

u64 Memory::bytes_up_to(Pool pool, u64 entry) {
  u64 sum = 0;
  for (const Extent& extent : extents(pool, entry)) sum += extent.bytes;
  return sum;
}

u64 Memory::bytes_missing(const Shortfall& shortfall) {
  const Pool pool = shortfall.pool;
  if (shortfall.cause == Shortfall::Cause::unbacked) {
    const u64 backed = std::min<u64>(shortfall.last, header.backed[pool]);
    return bytes_up_to(pool, shortfall.last) - bytes_up_to(pool, backed);
  }
  u64 unit = pool == kArena;
  if (pool != kArena) {
    for (const Elements& elements : elements_of_units()) unit += elements.unit;
  }
  return (shortfall.last + 1 - shortfall.first) * unit;
}

u64 Memory::entries_in(Pool pool, u64 amount) {
  constexpr u64 kSample = 1024;
  return amount * kSample / std::max<u64>(1, bytes_up_to(pool, kSample));
}

bool Memory::back(Pool pool, u64 entry) {
  // In steps, so that other processes can use the first entries while the last are being backed.
  const u64 step = std::max<u64>(1, entries_in(pool, 4 * kHugePage));
  while (header.backed[pool] < entry) {
    u64 backed = header.backed[pool];
    const u64 goal = std::min(entry, backed + step);
    if (pool == kRows && !back(kLeases, leases_for(goal))) return false;
    const std::vector<Extent> before = extents(pool, backed), after = extents(pool, goal);
    for (size_t i = 0; i < after.size(); ++i) {
      const u64 offset = after[i].offset;
      const u64 begin = offset + before[i].bytes, end = offset + after[i].bytes;
      if (!after[i].segment.allocate(begin, end, header.cramped)) return false;
    }
    crash_point();
    // Others may have raised the mark meanwhile, or forget_rows() lowered it.
    if (goal > backed) header.backed[pool].compare_exchange_strong(backed, goal);
  }
  return true;
}

bool Memory::back_generously(Pool pool, u64 entry, u64 more) {
  if (header.cramped) return back(pool, entry);
  // A pool grows fivefold at first, since many never outgrow a page.
  const u64 least = std::clamp(4 * bytes_up_to(pool, entry), kFirstGrowth, kSmallestGrowth);
  const u64 extra = std::clamp(entry / 128, entries_in(pool, least), entries_in(pool, kHugePage));
  u64 goal = entry + more + extra;
  // One huge page costs less than a quarter of it in small ones, and a large table will fill it.
  const bool is_large = pool == kRowBytes && when_full(pool) >= 8 * kHugePage;
  if (is_large && entry >= kHugePage / 8) goal = round_up(entry + more, kHugePage);
  return back(pool, std::min(goal, limits[pool])) || back(pool, entry);
}

bool Memory::back_again(Pool pool, u64 first, u64 last) {
  if (pool == kArena) return arena_data().allocate(first, last + 1, header.cramped);
  for (const Elements& elements : elements_of_units()) {
    const u64 begin = elements.offset + (first - 1) * elements.unit;
    const u64 end = elements.offset + last * elements.unit;
    if (!elements.segment.allocate(begin, end, header.cramped)) return false;
  }
  return true;
}

u64 Memory::when_full(Pool pool) const {
  if (pool == kRowBytes) return config.full_rows * header.rows.bytes;
  if (pool == kChunks && chunks) return config.full_rows >> header.rows.chunk_bits;
  return entries_when_full[pool];
}

void Memory::give_head_start(bool in_arena) {
  (void)back(kRows, std::min(kHeadStartEntries, limits[kRows]));
  (void)back(in_arena ? kArena : kRowBytes, std::min(kHugePage, config.max_bytes));
}

bool Memory::allocate_ahead() {
  for (u32 number = 0; number < kPoolCount; ++number) {
    const Pool pool{number};
    const u64 used = header.used[pool];
    // Twice the latest growth, and little beyond what is in use or what a full table needs.
    const u64 growth = used - std::exchange(used_before_[pool], used);
    const u64 full = when_full(pool);
    const u64 lead = std::min(
        {2 * growth, entries_in(pool, kLargestLead), used < full ? full - used : used / 256});
    // A full file system is for the writer to report.
    if (lead && !header.cramped) (void)back(pool, std::min(used + lead, limits[pool]));
  }
  return make_huge_pages();
}

bool Memory::make_huge_pages() {
  int allowance = kHugePagesAtOnce;
  u64 due = 0;
  size_t number = 0;
  for (u32 pool = 0; pool < kPoolCount; ++pool) {
    for (const Extent& extent : extents(Pool{pool}, header.backed[pool])) {
      // On a disk, collapsing would write out the pages that are dirty, and read the others in.
      if (extent.segment.is_on_disk()) continue;
      if (number == huge_bytes_.size()) huge_bytes_.push_back(0);
      u64& done = huge_bytes_[number++];
      // A last page is filled up once half of it is in use.
      const u64 goal = round_down(extent.bytes + (header.cramped ? 0 : kHugePage / 2), kHugePage);
      for (; done < goal && allowance > 0; done += kHugePage) {
        const u64 page = extent.offset + done;
        const bool whole = done + kHugePage <= extent.bytes;
        if (whole || extent.segment.allocate(page, page + kHugePage)) extent.segment.collapse(page);
        --allowance;
      }
      if (done < goal) due += (goal - done) / kHugePage;
    }
  }
  if (header.huge_pages_due != due) header.huge_pages_due = due;
  return due > 0;
}

}  // namespace shmreplay
