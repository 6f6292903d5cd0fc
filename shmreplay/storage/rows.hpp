#pragma once

#include "storage/free_list.hpp"
#include "storage/memory.hpp"

namespace shmreplay {

// What slots hold: their rows, and the rows' blobs. In a sequenced table a row belongs to every run
// that covers it, and is freed with the last. Needs the table's lock; each call opens its own
// transactions, and leaves a valid, if shorter, run after each.
class Rows {
 public:
  Rows(Memory& memory, UndoLog& log);

  // For a row that has none. Throws Shortfall, having changed nothing.
  void give_blob(u32 row, u64 bytes);
  // Gives back all that a slot holds.
  void clear(u32 slot) {
    if (runs_) return drop_front(slot, runs_[slot].length);
    if (!arena.empty() && memory_.blobs[slot]) clear_blob(slot);
  }

  // Sequenced tables. `last` is the run's last row, which only its owner needs and so keeps.
  // Appends new rows, which Memory::require_spare() has found.
  void extend(u32 slot, u32& last, size_t count, u32* rows);
  void move_front_row(u32 from, u32 to, u32& last);
  void drop_front(u32 slot, u32 count);
  // Each fills a slot whose run is empty.
  void share(u32 slot, u32 first, u32 length);
  void move_run(u32 from, u32 to);

  void rebuild() { free_.rebuild(is_free); }
  // Returns a fault or "".
  std::string audit() const;

  Arena arena;

 private:
  static bool is_free(const RowLink& link) { return link.runs == 0; }
  void append(u32 slot, u32& last, u32 row);
  void clear_blob(u32 row);
  void release_blob(u32 row);

  Memory& memory_;
  UndoLog& log_;
  Run* const runs_;
  RowLink* const links_;
  FreeList<kRows, RowLink, &RowLink::next> free_;
};

}  // namespace shmreplay
