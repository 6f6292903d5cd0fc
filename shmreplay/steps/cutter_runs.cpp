// How the Cutter takes many plain steps at once: those that neither begin nor end an episode. Each
// function leaves what cut_event() would, one step at a time.
#include "steps/cutter.hpp"

namespace shmreplay {

namespace {

// How many events, which lie `stride` apart, are plain steps from the first on.
u32 count_plain_steps(const u8* events, size_t stride, u32 most) {
  constexpr u64 kEachByte = 0x0101010101010101;
  u32 count = 0;
  for (; stride == 1 && count + sizeof(u64) <= most; count += sizeof(u64)) {
    u64 eight;
    std::memcpy(&eight, events + count, sizeof eight);
    if ((eight & ~(kStart * kEachByte)) != kStep * kEachByte) break;
  }
  while (count < most && (events[count * stride] & ~kStart) == kStep) ++count;
  return count;
}

// Writes first, first + 1, and so on.
SHMREPLAY_VECTORISED void number_rows(LinkWord* numbers, u32 count, u32 first) {
  for (size_t i = 0; i < count; ++i) numbers[i] = first + static_cast<u32>(i);
}

}  // namespace

// One step each of up to that many steady environments, from the current one on. Returns how many
// it has cut, and leaves the cursor of the first.
u32 Cutter::cut_across(u32 environments) {
  const u8* const events = write_->events + event_;
  if (count_plain_steps(events, 1, 1) == 0) return 0;
  LinkWord* const links = words_of(memory_.links);
  const u32 row = next_row(), item = cursor_.first;
  const u32 room = std::min(rows_left_in_chunk(row), rows_left_in_chunk(item));
  u32 count = count_plain_steps(events, 1, std::min(room, environments));
  // They stay a group only as far as their next items lie side by side too.
  if (item != cursor_.last) count = count_consecutive(links + item, count);

  std::fill_n(links + row, count, 0);
  number_rows(links + cursor_.last, count, row);
  number_rows(&rows[event_ - first_event_], count, row);
  runs.push_back(
      {{{item, count}, item, row + count - 1}, environment_, true, false, cursor_.latest_item});
  cursor_.latest_item = item;
  cursor_.first = links[item];
  cursor_.last = row;
  advanced_last_shared_ = row + count - 1;
  item_count += count;
  events_left_ -= count;
  return count;
}

// Up to that many steps of the current environment, into one chunk. Returns how many it has cut.
u32 Cutter::cut_along(size_t moments) {
  Progress& progress = cursor_.progress;
  const u8* const events = write_->events + event_;
  if (progress.phase != Phase::open || stacks || !skips_.empty()) return 0;
  // Unless each step completes an item of its own, the next one that does is left to cut_event().
  const u32 most_waiting = shape_.most_steps_ahead();
  const bool slides = shape_.stride == 1 && !shape_.records_steps_ahead();
  u32 most = static_cast<u32>(std::min<size_t>(moments, rows_left_in_chunk(0)));
  if (!slides) most = std::min(most, most_waiting - progress.waiting);
  if (most == 0 || count_plain_steps(events, 1, 1) == 0) return 0;
  const u32 row = next_row(), previous = cursor_.last;
  const u32 count =
      count_plain_steps(events, environments_, std::min(most, rows_left_in_chunk(row)));

  LinkWord* const links = words_of(memory_.links);
  number_rows(links + row, count - 1, row + 1);
  links[row + count - 1] = 0;
  links[previous] = row;
  if (memory_.previous) {
    memory_.previous[row] = previous;
    number_rows(memory_.previous + row + 1, count - 1, row);
  }
  u32* const own_rows = &rows[event_ - first_event_];
  for (u32 step = 0; step < count; ++step) own_rows[step * environments_] = row + step;

  if (progress.waiting == 0) cursor_.first = row;
  cursor_.last = advanced_last_shared_ = row + count - 1;
  progress.waiting += count;
  progress.has_unused_steps = shape_.kind != ItemKind::transitions;
  emit_until(most_waiting);
  return count;
}

// Calls emit() until no more than that many steps wait.
void Cutter::emit_until(u32 left_waiting) {
  Progress& progress = cursor_.progress;
  while (progress.waiting > left_waiting) {
    emit();
    // The items in the following rows of the chunk only lengthen that run. The last is for emit().
    Span& items = runs.back().reach.items;
    const u32 row = cursor_.first;
    if (shape_.stride > 1 || progress.waiting <= left_waiting + 1 || row != items.end()) continue;
    const u32 most =
        std::min(progress.waiting - left_waiting - 1, rows_left_in_chunk(items.last()) - 1);
    const LinkWord* const links = words_of(memory_.links) + row;
    const u32 more = most && links[0] == row + 1 ? count_consecutive(links, most) : 0;
    items.count += more;
    item_count += more;
    cursor_.first += more;
    progress.waiting -= more;
  }
}

}  // namespace shmreplay
