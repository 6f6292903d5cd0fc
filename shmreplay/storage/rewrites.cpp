#include "storage/rewrites.hpp"

#include <algorithm>

namespace shmreplay {
namespace {

constexpr int kReadsBeforeAsking = 3;
constexpr i64 kShortestPause = 100'000, kLongestPause = 200 * kMillisecond;

// Keeps the stores before it from passing those after it, for a reader and for a kill alike.
void fence_stores() {
  std::atomic_thread_fence(std::memory_order_release);
  order_stores();
}

}  // namespace

char* Rewrites::mutable_part(u32 row) const {
  const RowShape& shape = memory_.header.rows;
  return memory_.row_array().address(row) + shape.bytes - shape.mutable_bytes;
}

void Rewrites::expose_journal() const {
  if (memory_.has_exposed_journal) return;
  const u64 offset = static_cast<u64>(memory_.journal - memory_.control().data());
  memory_.control().expose(offset, offset + memory_.header.rows.mutable_bytes);
  memory_.has_exposed_journal = true;
}

bool Rewrites::allocate_journal() const {
  if (!shared_.has_journal) {
    const u64 offset = static_cast<u64>(memory_.journal - memory_.control().data());
    if (!memory_.control().allocate(offset, offset + memory_.header.rows.mutable_bytes))
      return false;
    shared_.has_journal = true;
  }
  expose_journal();
  return true;
}

void Rewrites::yield_to_readers() const {
  const i64 until = shared_.pause_until.load(std::memory_order_relaxed);
  const i64 left = until - now();
  // A reader in another time namespace may have asked by another clock.
  if (left <= 0 || left > kLongestPause) return;
  const timespec pause{0, left};
  nanosleep(&pause, nullptr);
}

void Rewrites::write(u32 row, Columns columns, size_t value) const {
  const RowShape& shape = memory_.header.rows;
  const u64 start = shape.bytes - shape.mutable_bytes;
  u64 begin = shape.mutable_bytes, end = 0, given = 0;
  for (const Column& column : columns) {
    if (column.bytes == 0) continue;
    begin = std::min(begin, column.offset - start);
    end = std::max(end, column.offset - start + column.bytes);
    given += column.bytes;
  }
  if (begin >= end) return;

  if (given < end - begin)  // what lies between the columns stays as it is
    std::memcpy(memory_.journal + begin, mutable_part(row) + begin, end - begin);
  for (const Column& column : columns) {
    if (column.bytes == 0) continue;
    char* const place = memory_.journal + (column.offset - start);
    std::memcpy(place, column.values + value * column.bytes, column.bytes);
  }
  shared_.row.store(row, std::memory_order_relaxed);
  shared_.begin.store(begin, std::memory_order_relaxed);
  shared_.end.store(end, std::memory_order_relaxed);
  crash_point();
  const u64 sequence = shared_.sequence.load(std::memory_order_relaxed) + 1;
  fence_stores();
  shared_.sequence.store(sequence, std::memory_order_relaxed);  // The commit.
  fence_stores();  // a reader would spin on a stamp that is ahead of the sequence
  crash_point();
  apply_journal(sequence);
}

void Rewrites::apply_journal(u64 sequence) const {
  const u32 row = shared_.row.load(std::memory_order_relaxed);
  const u64 begin = shared_.begin.load(std::memory_order_relaxed);
  const u64 end = shared_.end.load(std::memory_order_relaxed);
  stamp(row).store(sequence, std::memory_order_relaxed);
  fence_stores();
  std::memcpy(mutable_part(row) + begin, memory_.journal + begin, end - begin);
  crash_point();
  fence_stores();
  shared_.sequence.store(sequence + 1, std::memory_order_relaxed);
  fence_stores();
}

void Rewrites::repair() const {
  const u64 sequence = shared_.sequence;
  if (sequence % 2 == 0) return;
  expose_journal();
  apply_journal(sequence);
}

// False if a write may have disturbed the copy.
bool Rewrites::try_to_read(u32 row, Columns columns, size_t value) const {
  const RowShape& shape = memory_.header.rows;
  const u64 before = shared_.sequence.load(std::memory_order_acquire);
  const bool is_being_written = before % 2 && shared_.row.load(std::memory_order_relaxed) == row;
  if (is_being_written) expose_journal();
  const u64 begin = shared_.begin.load(std::memory_order_relaxed);
  const u64 end = shared_.end.load(std::memory_order_relaxed);
  for (const Column& column : columns) {
    if (!is_mutable(column) || column.bytes == 0) continue;
    const u64 offset = column.offset - (shape.bytes - shape.mutable_bytes);
    const bool is_in_journal = is_being_written && offset >= begin && offset < end;
    const char* const part = is_in_journal ? memory_.journal : mutable_part(row);
    std::memcpy(column.values + value * column.bytes, part + offset, column.bytes);
  }
  std::atomic_thread_fence(std::memory_order_acquire);
  if (shared_.sequence.load(std::memory_order_acquire) == before) return true;
  return !is_being_written && stamp(row).load(std::memory_order_relaxed) < before;
}

void Rewrites::insist(const std::function<bool()>& attempt) const {
  for (int attempts = 0; attempts < kReadsBeforeAsking; ++attempts) {
    if (attempt()) return;
  }
  for (i64 pause = kShortestPause;; pause = std::min(2 * pause, kLongestPause)) {
    shared_.pause_until.store(now() + pause, std::memory_order_relaxed);
    if (attempt()) return;
  }
}

void Rewrites::gather_whole(const u32* rows, size_t count, Columns columns, size_t first) const {
  // Short tiles leave little time for a write to another row with the same stamp.
  const size_t tile = std::clamp<size_t>((256 << 10) / memory_.header.rows.bytes, 4, 1024);
  for (size_t begin = 0; begin < count; begin += tile) {
    const size_t end = std::min(count, begin + tile);
    const u64 before = shared_.sequence.load(std::memory_order_acquire);
    // Its new bytes count already, although it may have no stamp yet.
    const u32 committed = before % 2 ? shared_.row.load(std::memory_order_relaxed) : 0;
    gather(memory_.row_array(), rows + begin, end - begin, columns, first + begin);
    std::atomic_thread_fence(std::memory_order_acquire);
    if (before % 2 == 0 && shared_.sequence.load(std::memory_order_relaxed) == before) continue;
    for (size_t i = begin; i < end; ++i) {
      const bool was_written = stamp(rows[i]).load(std::memory_order_relaxed) >= before;
      if (rows[i] && (was_written || rows[i] == committed))
        insist([&] { return try_to_read(rows[i], columns, first + i); });
    }
  }
}

}  // namespace shmreplay
