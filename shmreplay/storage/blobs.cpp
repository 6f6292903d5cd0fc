#include "storage/blobs.hpp"

#include <algorithm>

#include "storage/transaction.hpp"

namespace shmreplay {

Blobs::Blobs(Memory& memory, UndoLog& log)
    : arena(memory.header.arena, memory.arena_data().data(), log),
      memory_(memory),
      log_(log),
      blobs_(memory.blobs) {}

void Blobs::require(Arena::Bytes bytes) {
  const u64 top = memory_.header.arena.top;
  if (bytes.end > top) {
    const u64 left = memory_.bytes_left(), needed = bytes.end - top;
    if (needed > left) throw Shortfall{Shortfall::Cause::over_max_bytes, kArena, left, needed};
    memory_.use_up_to(kArena, bytes.end);
  }
  for (u64 page = round_down(bytes.begin, kHugePage); page < bytes.end; page += kHugePage) {
    if (!is_hollow(page)) continue;
    const u64 last = round_up(bytes.end, kHugePage) - 1;
    throw Shortfall{Shortfall::Cause::hollow, kArena, page, last, 0, memory_.header.give_backs};
  }
}

void Blobs::allocate(u32 row, u64 bytes) {
  memory_.use_up_to(kBlobRows, row);
  if (blobs_[row]) release({row, 1});
  require(arena.touched_by(bytes));
  const Transaction transaction(memory_.header);
  log_.set(blobs_[row], arena.allocate(bytes));
  transaction.commit();
}

void Blobs::release(Span rows) {
  const u64 end = std::min<u64>(rows.end(), memory_.header.used[kBlobRows] + 1);
  for (u64 row = rows.first; row < end; ++row) {
    if (!blobs_[row]) continue;
    const Transaction transaction(memory_.header);
    arena.release(blobs_[row]);
    log_.set(blobs_[row], 0);
    transaction.commit();
  }
}

std::vector<Arena::Bytes> Blobs::unused_pages() const {
  std::vector<Arena::Bytes> gaps = arena.gaps(kHugePage);
  gaps.push_back({memory_.header.arena.top, memory_.header.used[kArena]});
  for (Arena::Bytes& gap : gaps) {
    // The first page stays, so that a small table is not emptied and refilled by the kernel.
    gap = {round_up(std::max<u64>(gap.begin, 1), kHugePage), round_down(gap.end, kHugePage)};
  }
  return gaps;
}

bool Blobs::is_hollow(u64 offset) const {
  const u64 page = offset / kHugePage;
  return memory_.hollow_arena_pages[page / 64] >> page % 64 & 1;
}

void Blobs::mark_hollow(Arena::Bytes pages, bool hollow) {
  for (u64 page = pages.begin / kHugePage; page < pages.end / kHugePage; ++page) {
    u64& word = memory_.hollow_arena_pages[page / 64];
    const u64 bit = u64{1} << page % 64;
    word = hollow ? word | bit : word & ~bit;
  }
  order_stores();
}

std::string Blobs::audit_arena(std::vector<u64> blobs) const {
  std::sort(blobs.begin(), blobs.end());
  for (const u64 blob : blobs) {
    const u64 end = blob + arena.length(blob);
    for (u64 page = round_down(blob, kHugePage); page < end; page += kHugePage) {
      if (is_hollow(page)) return "a blob lies in memory that was given back";
    }
  }
  const std::string fault = arena.audit(blobs);
  return fault.empty() ? fault : "arena: " + fault;
}

}  // namespace shmreplay
