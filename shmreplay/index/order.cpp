#include "index/order.hpp"

namespace shmreplay {

namespace {

constexpr u32 kLeastSpansMoved = 64, kMostSpansMoved = 256;  // in one transaction
constexpr u32 kRowsMovedAtOnce = 1 << 18;
constexpr u32 kLongWalk = 16;

SHMREPLAY_VECTORISED void fill_items(Item* items, u32 count, u32 place) {
#pragma GCC unroll 4
  for (size_t i = 0; i < count; ++i) items[i] = {place, 0};
}

}  // namespace

KeySpan Order::span_after(const KeySpan* last, i64 first_key, Span rows, u32 born) {
  const u32 era = last ? last->era + u32{first_key < last->end_key()} : 0;
  return {first_key - rows.first, rows, born, era & 0x7fffffff, false};
}

void Order::append(i64 first_key, Span rows, u32 born) {
  u32 place = last();
  const KeySpan* const newest = place == kNowhere ? nullptr : spans_ + place;
  const KeySpan added = span_after(newest, first_key, rows, born);
  if (newest && is_continued_by(*newest, added)) {
    log_.set(spans_[place].rows.count, newest->rows.count + rows.count);
  } else {
    place = places_.end++;
    log_.remember(spans_[place]);  // this transaction may have dropped the span that was there
    spans_[place] = added;
  }
  if (rows.count < kLongSequence) {
    std::fill_n(items_ + rows.first, rows.count, Item{place, 0});
  } else {
    fill_items(items_ + rows.first, rows.count, place);
  }
  for (ClaimedSpans& known : claimed_spans_) {
    if (known.end > place) known.end = place;
  }
}

void Order::note_removal(Span gone) {
  // The oldest span's first row is its own, which spares a look at a line that has long been cold.
  const u32 place = is_oldest(gone.first) ? first() : items_[gone.first].span;
  KeySpan& span = spans_[place];
  u32 begin = span.rows.first, end = span.rows.end();
  if (gone.first == begin) {
    begin = gone.end();
    while (span.has_holes && begin < end && !is_item_of(place, begin)) ++begin;
  } else if (gone.end() == end) {
    end = gone.first;
    while (span.has_holes && !is_item_of(place, end - 1)) --end;
  } else {
    span.has_holes = true;  // which does no harm if the removal is rolled back
    return;
  }
  log_.remember(span.rows);
  span.rows = {begin, end - begin};
  if (begin < end) return;
  ++places_.empty;
  if (place == first() || place == last()) drop_empty_ends();
}

void Order::drop_empty_ends() {
  while (places_.empty && spans_[first()].rows.count == 0) {
    ++(places_.begin < places_.gap ? places_.begin : places_.after_gap);
    --places_.empty;
    close_gap_if_done();
  }
  while (places_.empty && spans_[last()].rows.count == 0) {
    --places_.end;
    --places_.empty;
    close_gap_if_done();
  }
}

// Once no span lies after the gap, those before it take their part. So the last span is always the
// one before `end`.
void Order::close_gap_if_done() {
  if (places_.after_gap < places_.end) return;
  const bool any_left = places_.begin < places_.gap;
  places_ = {0, 0, any_left ? places_.begin : 0, any_left ? places_.gap : 0, places_.empty};
  forget_claimed_spans();
}

void Order::move_span(u32 from, u32 to) {
  const KeySpan span = spans_[from];
  log_.remember(spans_[to]);
  spans_[to] = span;
  for (u32 row = span.rows.first; row < span.rows.end(); ++row) {
    if (!span.has_holes || is_item_of(from, row)) items_[row].span = to;
  }
}

bool Order::compact(u32 least) {
  constexpr u32 kAhead = 16;
  forget_claimed_spans();
  for (u32 seen = 0; seen < least && span_count();) {
    const u32 most = std::clamp(least - seen, kLeastSpansMoved, kMostSpansMoved);
    const u32 end = places_.after_gap + std::min(most, places_.end - places_.after_gap);
    const Transaction transaction(memory_.header);
    for (u64 rows = 0; places_.after_gap < end && rows < kRowsMovedAtOnce; ++seen) {
      const u32 from = places_.after_gap++;
      if (places_.end - from > kAhead) fetch_to_write(items_ + spans_[from + kAhead].rows.first);
      if (spans_[from].rows.count == 0) {
        --places_.empty;
        continue;
      }
      rows += spans_[from].rows.count;
      if (from != places_.gap) move_span(from, places_.gap);
      ++places_.gap;
    }
    const bool is_done = places_.after_gap == places_.end;
    close_gap_if_done();
    transaction.commit();
    if (is_done) return false;
  }
  return span_count() != 0;
}

void Order::find(const i64* keys, size_t count, u32* rows) const {
  if (span_count() < kManySpans) return search(keys, count, rows);
  i64 missed_keys[kGroup];
  u32 missed_places[kGroup], found[kGroup];
  size_t missed = 0;
  for (u32 i = 0; i < count; ++i) {
    rows[i] = recent_rows_[recent_place(keys[i])];
    if (live_.contains(rows[i]) && key_of(rows[i]) == keys[i]) continue;
    missed_keys[missed] = keys[i];
    missed_places[missed++] = i;
  }
  if (missed) search(missed_keys, missed, found);
  for (size_t i = 0; i < missed; ++i) rows[missed_places[i]] = found[i];
}

void Order::search(const i64* keys, size_t count, u32* rows) const {
  std::fill_n(rows, count, 0);
  // A span's rank counts the spans before it.
  const u32 total = span_count(), before_gap = places_.gap - places_.begin;
  const u32 begin = places_.begin, past_gap = places_.after_gap - before_gap;
  const KeySpan* const spans = spans_;
  const auto place_of = [=](u32 rank) { return rank + (rank < before_gap ? begin : past_gap); };

  for (u32 era_begin = 0; era_begin < total;) {
    const u32 era = spans[place_of(era_begin)].era;
    u32 era_end = total;
    for (u32 within = era_begin; spans[place_of(era_end - 1)].era != era;) {
      const u32 middle = within + (era_end - within) / 2;
      if (spans[place_of(middle)].era == era) {
        within = middle;
      } else {
        era_end = middle;
      }
    }

    // All the keys search together, so that their cache misses overlap.
    u32 ranks[kGroup];
    std::fill_n(ranks, count, era_begin);
    for (u32 left = era_end - era_begin; left > 1; left -= left / 2) {
      const u32 half = left / 2;
      const auto halve = [&](auto span_of) {
        for (size_t i = 0; i < count; ++i)
          ranks[i] += half & -u32{span_of(ranks[i])->first_key() <= keys[i]};
      };
      if (before_gap) {
        halve([&](u32 rank) { return spans + place_of(rank + half); });
      } else {
        halve([middles = spans + past_gap + half](u32 rank) { return middles + rank; });
      }
    }
    for (size_t i = 0; i < count; ++i) {
      const u32 place = place_of(ranks[i]);
      const KeySpan& span = spans[place];
      if (keys[i] < span.first_key() || keys[i] >= span.end_key()) continue;
      const u32 row = static_cast<u32>(keys[i] - span.key_of_row_0);
      if (!span.has_holes || is_item_of(place, row)) rows[i] = row;
    }
    era_begin = era_end;
  }
}

Span Order::leading_span(const u32* rows, size_t count) const {
  return items_from(items_[rows[0]].span, rows[0], count_consecutive(rows, count));
}

size_t Order::list_unclaimed_in(u32 place, Direction direction, size_t most, u32* rows) const {
  const KeySpan& span = spans_[place];
  if (span.rows.count == 0) return 0;
  const u32 first_word = span.rows.first / 64, last_word = span.rows.last() / 64;
  size_t found = 0;
  for (u32 step = 0; step <= last_word - first_word && found < most; ++step) {
    const u32 word = direction == kForward ? first_word + step : last_word - step;
    for (u64 bits = unclaimed_.word(word) & bits_within(span.rows, word); bits && found < most;) {
      const int bit = direction == kForward ? __builtin_ctzll(bits) : 63 - __builtin_clzll(bits);
      bits ^= u64{1} << bit;
      rows[found] = 64 * word + static_cast<u32>(bit);
      found += !span.has_holes || items_[rows[found]].span == place;
    }
  }
  return found;
}

// Claimed items keep their places. Many spans of them are remembered, and the next search jumps.
void Order::list_unclaimed(Direction direction, size_t count, u32* rows) const {
  ClaimedSpans& known = claimed_spans_[direction];
  const bool forward = direction == kForward;
  const u32 start = forward ? first() : last();
  size_t found = 0;
  for (u32 place = start, steps = 0; found < count; ++steps) {
    if (known.begin <= place && place < known.end) {
      place = forward ? after(known.end - 1) : before(known.begin);
      continue;
    }
    if (found == 0 && steps >= kLongWalk)
      known = forward ? ClaimedSpans{start, place} : ClaimedSpans{place + 1, start + 1};
    found += list_unclaimed_in(place, direction, count - found, rows + found);
    place = forward ? after(place) : before(place);
  }
}

// A live row that lies in several spans has the item of the newest.
void Order::rebuild() {
  for (u32 place = first(); place != kNowhere; place = after(place)) {
    const KeySpan span = spans_[place];
    for (u32 row = span.rows.first; row < span.rows.end(); ++row) {
      if (!span.has_holes || live_.contains(row)) items_[row].span = place;
    }
  }
  crash_point();
}

std::string Order::audit() const {
  u64 items = 0, empty = 0;
  const KeySpan* earlier = nullptr;
  for (u32 place = first(); place != kNowhere; place = after(place)) {
    const KeySpan& span = spans_[place];
    const bool is_in_order = !earlier || span.era > earlier->era ||
                             (span.era == earlier->era && span.first_key() >= earlier->end_key());
    if (!is_in_order) return "keys do not rise";
    earlier = &span;
    empty += span.rows.count == 0;
    if (span.rows.count == 0 && (place == first() || place == last())) return "an end is empty";
    for (u32 row = span.rows.first; row < span.rows.end(); ++row) {
      const bool may_be_hole = span.has_holes && row != span.rows.first && row != span.rows.last();
      if (!is_item_of(place, row) && !may_be_hole) return "a span lists an item that has gone";
      items += is_item_of(place, row);
    }
    for (const ClaimedSpans& known : claimed_spans_) {
      u32 row;
      if (known.begin <= place && place < known.end && list_unclaimed_in(place, kForward, 1, &row))
        return "a search would pass over an unclaimed item";
    }
  }
  if (empty != places_.empty) return "wrong count of empty spans";
  return items == live_.size() ? "" : "the order misses items";
}

}  // namespace shmreplay
