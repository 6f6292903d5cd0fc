#pragma once

#include <cstdlib>
#include <memory>
#include <string>

#include "index/selectors/unclaimed.hpp"
#include "storage/transaction.hpp"

namespace shmreplay {

// The items in the order of their insertion, as a list of KeySpans. Keys rise along it, so it also
// leads from a key to its row. Needs the table's lock.
//
// A span that has lost all its items goes at once if it is the first or the last. Otherwise it
// stays until compact() slides the others over it.
class Order {
 public:
  static constexpr u32 kNowhere = ~u32{0};

  Order(Memory& memory, UndoLog& log, const EntrySet& live, const Unclaimed& unclaimed)
      : memory_(memory),
        log_(log),
        live_(live),
        unclaimed_(unclaimed),
        spans_(memory.spans),
        items_(memory.items),
        places_(memory.header.counters.spans),
        claimed_spans_(memory.header.derived.claimed_spans) {}

  u32 span_count() const { return places_.gap - places_.begin + places_.end - places_.after_gap; }

  i64 key_of(u32 live_row) const { return spans_[items_[live_row].span].key_of_row_0 + live_row; }

  // Gives 0 for a key that is not live. Takes up to kGroup keys.
  void find(const i64* keys, size_t count, u32* rows) const;
  u32 find(i64 key) const {
    u32 row;
    find(&key, 1, &row);
    return row;
  }

  // As find(), for keys that are unlikely to have been drawn lately.
  void search(const i64* keys, size_t count, u32* rows) const;

  // For items that have just been drawn, whose keys are likely to come back soon.
  void remember(const i64* keys, const u32* rows, size_t count) {
    if (span_count() < kManySpans) return;
    for (size_t i = 0; i < count; ++i) recent_rows_[recent_place(keys[i])] = rows[i];
  }

  // The oldest items, as far as they lie in consecutive rows of one span. There must be one.
  Span oldest(u32 most) const {
    const u32 place = first();
    return items_from(place, spans_[place].rows.first, most);
  }

  bool is_oldest(u32 live_row) const { return spans_[first()].rows.first == live_row; }

  // The row of the newest item. There must be one.
  u32 newest() const { return spans_[last()].rows.last(); }
  // Whether the items have consecutive keys. There must be one.
  bool has_consecutive_keys() const {
    const KeySpan &oldest = spans_[first()], &newest = spans_[last()];
    return oldest.era == newest.era && newest.end_key() - oldest.first_key() == live_.size();
  }

  // Of these live rows, those from the first on that follow each other in one span.
  Span leading_span(const u32* rows, size_t count) const;

  // Before many live rows are removed, so that their cache misses overlap.
  void fetch_spans_of(const u32* rows, size_t count) const {
    for (size_t i = 0; i < count; ++i) fetch_to_write(spans_ + items_[rows[i]].span);
  }

  // Lists the oldest unclaimed items, or with kBackward the newest. There must be that many.
  void list_unclaimed(Direction direction, size_t count, u32* rows) const;

  // Calls visit(first key, rows) for all items, oldest first.
  template <class Visit>
  void for_each(Visit visit) const {
    for (u32 place = first(); place != kNowhere; place = after(place)) {
      const KeySpan& span = spans_[place];
      for (u32 row = span.rows.first; row < span.rows.end();) {
        const Span own = items_from(place, row, span.rows.count);
        if (own.count) visit(span.key_of_row_0 + row, own);
        row += std::max<u32>(own.count, 1);
      }
    }
  }

  // Calls visit(rows) for all items, newest first, until it returns false.
  template <class Visit>
  void for_each_newest_first(Visit visit) const {
    for (u32 place = last(); place != kNowhere; place = before(place)) {
      const KeySpan& span = spans_[place];
      for (u32 end = span.rows.end(); end > span.rows.first;) {
        u32 count = span.has_holes ? 0 : std::min(kGroup, end - span.rows.first);
        while (count < std::min(kGroup, end - span.rows.first) &&
               is_item_of(place, end - count - 1))
          ++count;
        if (count && !visit(Span{end - count, count})) return;
        end -= std::max<u32>(count, 1);
      }
    }
  }

  // Outside a transaction, before that many items in that many spans of rows are appended. May
  // throw Shortfall.
  void require(u32 items, u32 spans) {
    if (places_.gap || is_wasteful()) compact(8 * spans);
    memory_.use_up_to(kSpans, u64{places_.end} + items);
  }

  // In a transaction: these rows have the newest items, which have not been sampled.
  void append(i64 first_key, Span rows, u32 born);

  // In a transaction: these rows of one span have just left the live set.
  void note_removal(Span rows);

  // Slides at least that many spans to the front, in transactions of its own. True while there is
  // more to do.
  [[gnu::noinline]] bool compact(u32 least);
  bool has_waste() const { return places_.end > span_count() - places_.empty; }

  // After an item has stopped being claimed, and is still live.
  void forget_claimed_spans() const { claimed_spans_[kForward] = claimed_spans_[kBackward] = {}; }

  // The span that would follow `last`, if there is one, for these items.
  static KeySpan span_after(const KeySpan* last, i64 first_key, Span rows, u32 born);
  // Whether the span could take in the items of the one after it.
  static bool is_continued_by(const KeySpan& span, const KeySpan& next) {
    return span.key_of_row_0 == next.key_of_row_0 && span.rows.end() == next.rows.first &&
           span.born == next.born;
  }

  // Tells each live item its span again.
  void rebuild();

  // Returns a fault or "".
  std::string audit() const;

 private:
  static constexpr u32 kManySpans = 256, kRecentBits = 15;

  static u64 recent_place(i64 key) {
    return static_cast<u64>(key) * 0x9e3779b97f4a7c15 >> (64 - kRecentBits);
  }

  // Each gives the place of a span, or kNowhere.
  u32 first() const {
    if (places_.begin < places_.gap) return places_.begin;
    return places_.after_gap < places_.end ? places_.after_gap : kNowhere;
  }
  u32 last() const { return before(places_.end); }
  u32 after(u32 place) const {
    const u32 next = place + 1 < places_.gap ? place + 1 : std::max(place + 1, places_.after_gap);
    return next < places_.end ? next : kNowhere;
  }
  u32 before(u32 place) const {
    if (place > places_.after_gap) return place - 1;
    const u32 end = std::min(place, places_.gap);
    return end > places_.begin ? end - 1 : kNowhere;
  }

  bool is_item_of(u32 place, u32 row) const {
    return live_.contains(row) && items_[row].span == place;
  }

  // The span's own items from that row on, as far as they follow each other.
  Span items_from(u32 place, u32 row, u32 most) const {
    const KeySpan& span = spans_[place];
    most = std::min(most, span.rows.end() - row);
    if (!span.has_holes) return {row, most};
    u32 count = 0;
    while (count < most && is_item_of(place, row + count)) ++count;
    return {row, count};
  }

  // Moving a span means telling all its items, so a table of long spans waits for more waste.
  bool is_wasteful() const {
    const u32 in_use = span_count() - places_.empty;
    return places_.end - in_use >= std::max({in_use, live_.size() / 64, u32{256}});
  }

  size_t list_unclaimed_in(u32 place, Direction direction, size_t most, u32* rows) const;
  void drop_empty_ends();
  void close_gap_if_done();
  void move_span(u32 from, u32 to);

  Memory& memory_;
  UndoLog& log_;
  const EntrySet& live_;
  const Unclaimed& unclaimed_;
  KeySpan* const spans_;
  Item* const items_;
  SpanPlaces& places_;
  ClaimedSpans (&claimed_spans_)[2];
  // This process's guesses at the rows of keys. Its pages are touched only once there are many
  // spans.
  const std::unique_ptr<u32[], void (*)(void*)> recent_rows_{
      static_cast<u32*>(std::calloc(size_t{1} << kRecentBits, sizeof(u32))), std::free};
};

}  // namespace shmreplay
