#include "storage/rows.hpp"

#include <algorithm>

#include "storage/transaction.hpp"

namespace shmreplay {
namespace {

constexpr u32 kRowsAtOnce = 128;  // releasing a blob logs up to 15 stores

}  // namespace

Rows::Rows(Memory& memory, UndoLog& log)
    : arena(memory.header.arena, memory.arena_data().data(), log),
      memory_(memory),
      log_(log),
      runs_(memory.runs),
      links_(memory.row_links),
      free_(memory.header, memory.row_links) {}

void Rows::give_blob(u32 row, u64 bytes) {
  const u64 top = arena.top_after(bytes);
  memory_.require_entry(kArena, top);
  memory_.header.used[kArena] = std::max(memory_.header.used[kArena], top);
  const Transaction transaction(memory_.header);
  log_.set(memory_.blobs[row], arena.allocate(bytes));
}

void Rows::release_blob(u32 row) {
  arena.release(memory_.blobs[row]);
  log_.set(memory_.blobs[row], 0);
}

void Rows::clear_blob(u32 row) {
  const Transaction transaction(memory_.header);
  release_blob(row);
}

void Rows::append(u32 slot, u32& last, u32 row) {
  Run& run = runs_[slot];
  log_.set(run.length ? links_[last].next : run.first, row);
  log_.set(run.length, run.length + 1);
  last = row;
}

void Rows::extend(u32 slot, u32& last, size_t count, u32* rows) {
  for (size_t i = 0; i < count;) {
    const Transaction transaction(memory_.header);
    for (const size_t end = std::min(count, i + kRowsAtOnce); i < end; ++i) {
      rows[i] = free_.take();
      log_.set(links_[rows[i]].runs, 1);
      append(slot, last, rows[i]);
    }
  }
}

void Rows::move_front_row(u32 from, u32 to, u32& last) {
  const Transaction transaction(memory_.header);
  const u32 row = runs_[from].first;
  log_.set(runs_[from].first, links_[row].next);
  log_.set(runs_[from].length, runs_[from].length - 1);
  append(to, last, row);
}

void Rows::drop_front(u32 slot, u32 count) {
  Run& run = runs_[slot];
  while (count) {
    const Transaction transaction(memory_.header);
    const u32 dropped = std::min(count, kRowsAtOnce);
    u32 row = run.first;
    for (u32 i = 0; i < dropped; ++i) {
      RowLink& link = links_[row];
      const u32 next = link.next;
      log_.set(link.runs, link.runs - 1);
      if (link.runs == 0) {
        if (!arena.empty() && memory_.blobs[row]) release_blob(row);
        log_.set(link.next, 0);  // the free list is about to take the field
        order_stores();
        free_.give(row);
      }
      row = next;
    }
    log_.set(run.first, row);
    log_.set(run.length, run.length - dropped);
    count -= dropped;
  }
}

void Rows::share(u32 slot, u32 first, u32 length) {
  Run& run = runs_[slot];
  run.first = first;
  for (u32 row = first; run.length < length;) {
    const Transaction transaction(memory_.header);
    const u32 shared = std::min(length - run.length, kRowsAtOnce);
    for (u32 i = 0; i < shared; ++i, row = links_[row].next)
      log_.set(links_[row].runs, links_[row].runs + 1);
    log_.set(run.length, run.length + shared);
  }
}

void Rows::move_run(u32 from, u32 to) {
  const Transaction transaction(memory_.header);
  log_.set(runs_[to].first, runs_[from].first);
  log_.set(runs_[to].length, runs_[from].length);
  log_.set(runs_[from].length, 0);
}

std::string Rows::audit() const {
  const u32 used = free_.used();
  std::vector<u32> covering(used + u64{1});
  for (u32 slot = 1; slot <= memory_.header.used[kSlots]; ++slot) {
    const bool in_use = memory_.items[slot].state != State::free;
    if (!runs_) {
      if (slot > used && in_use) return "a slot has no row";
      if (slot <= used) covering[slot] = in_use;
      continue;
    }
    if (!in_use && runs_[slot].length) return "a free slot holds rows";
    if (memory_.items[slot].state == State::live && !runs_[slot].length)
      return "an item has no rows";
    for (u32 i = 0, row = runs_[slot].first; i < runs_[slot].length; ++i, row = links_[row].next) {
      if (row == 0 || row > used) return "a run leaves the ring";
      ++covering[row];
    }
  }
  std::vector<u64> blobs;
  for (u32 row = 1; row <= used; ++row) {
    if (links_ && links_[row].runs != covering[row]) return "a row miscounts its runs";
    if (memory_.blobs[row] && !covering[row]) return "a free row holds a blob";
    if (memory_.blobs[row]) blobs.push_back(memory_.blobs[row]);
  }
  if (links_ && !free_.audit(is_free)) return "wrong list of free rows";
  std::sort(blobs.begin(), blobs.end());
  const std::string fault = arena.audit(blobs);
  return fault.empty() ? fault : "arena: " + fault;
}

}  // namespace shmreplay
