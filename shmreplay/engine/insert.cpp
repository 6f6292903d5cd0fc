#include "engine/insert.hpp"

#include "engine/late_items.hpp"

namespace shmreplay {
namespace {

constexpr u64 kBytesAtOnce = 2 << 20;

// How many items from `first` on to insert together.
size_t piece_size(const Engine& engine, const Payload& payload, size_t first) {
  if (payload.count - first == 1) return 1;
  // A full table needs room for a piece besides.
  const u32 by_size = std::clamp(engine.memory.config.max_size / 16, kGroup, kMostAdmittedTogether);
  const size_t most = std::min<size_t>(by_size, payload.count - first);
  if (!payload.blobs)
    return std::clamp<size_t>(kBytesAtOnce / (engine.header.rows.bytes + 1), 1, most);
  // New blobs take room that the evictions they cause have not yet made.
  const u64 limit = std::min(kBytesAtOnce, engine.memory.config.max_bytes / 64);
  u64 bytes = payload.bytes(engine, first, 1);
  size_t count = 1;
  while (count < std::min<size_t>(most, kGroup)) {
    bytes += payload.bytes(engine, first + count, 1);
    if (bytes > limit) break;
    ++count;
  }
  return count;
}

// The rows of items that go in together. One lease can list them.
class TakenRows {
 public:
  // Takes from 1 to `most`.
  void take(Allocator& allocator, size_t most) {
    span_count = count = 0;
    do {
      spans[span_count] = allocator.take(static_cast<u32>(most) - count);
      count += spans[span_count++].count;
    } while (count < most && span_count < Lease::kEntries);
    crash_point();
  }

  const Span* begin() const { return spans; }
  const Span* end() const { return spans + span_count; }

  Span spans[Lease::kEntries];
  u32 span_count = 0, count = 0;
};

// Gives each row the blob of its value, or throws having discarded them all.
void allocate_blobs(Engine& engine, const TakenRows& rows, const Payload& payload, size_t first) {
  size_t value = first;
  try {
    for (const Span span : rows) {
      for (u32 row = span.first; row < span.end(); ++row)
        payload.allocate_blob(engine, row, value++);
    }
  } catch (Shortfall& shortfall) {
    for (const Span span : rows) engine.index.discard(span);
    engine.index.allocator.rewind(rows.spans[0]);
    // Asks for the arena that the rest need too, so that the next attempt is the last.
    for (; shortfall.pool == kArena && value < first + rows.count; ++value)
      shortfall.more += payload.blobs->bytes(value);
    throw;
  }
}

void write_rows(Engine& engine, const TakenRows& rows, const Payload& payload, size_t first) {
  if (rows.span_count == 1) return payload.write(engine, rows.spans[0], first);
  u32 listed[kMostAdmittedTogether];
  u32* next = listed;
  for (const Span span : rows) {
    engine.index.fetch_columns(span.first);
    std::iota(next, next + span.count, span.first);
    next += span.count;
  }
  payload.write(engine, listed, first, rows.count);
}

bool has_episodes(const Insertion& items) { return items.episodes && !items.episodes->empty(); }

// Throws Shortfall unless publish() will find the memory that it needs.
void require_to_publish(Index& index, const Insertion& items, size_t first, size_t count,
                        u32 spans) {
  if (has_episodes(items)) index.require_episodes(2 * items.episodes->size());
  index.require_to_publish(
      {nullptr, spans, static_cast<u32>(count), items.priorities.from(first), items.form});
}

i64 publish(Index& index, const TakenRows& rows, const Insertion& items, size_t first,
            Random& random) {
  if (has_episodes(items)) {
    u32 episodes = 0;
    for (EpisodeToken* const token : *items.episodes)
      episodes = index.episodes.join_another(episodes, *token);
    index.memory.item_episodes[rows.spans[0].first] = episodes;
  }
  return index.publish({rows.spans, rows.span_count, rows.count, items.priorities.from(first),
                        items.form, has_episodes(items)},
                       random);
}

// Under the lock: the rows that an `inserting` lease lists no longer count against the limiter.
void end_reservation(Index& index, const Hold& hold) {
  Lease& lease = index.leases[hold.lease(0)];
  lease.purpose = Purpose::writing;
  crash_point();
  index.header.counters.reserved -= static_cast<u32>(Leases::count_rows(lease, lease.held));
}

// Inserts at least one item from `first` on, and returns how many.
size_t insert_piece(Engine& engine, Caller& caller, Random& random, const Insertion& items,
                    size_t first, i64* keys) {
  Index& index = engine.index;
  Counters& counters = engine.header.counters;
  const Payload& payload = items.payload;
  const size_t wanted = payload.prepare(caller, first, piece_size(engine, payload, first));
  TakenRows rows;
  Hold hold(index.leases, Purpose::inserting);
  size_t late = 0;
  i64 first_key = kNoKey;
  bool has_required_rows = false;

  // Until the rows are published or held, a kill leaves them to repair, which frees them.
  engine.when_admitted(caller, kInserting, [&](u64 booked_ahead) -> Need {
    engine.refuse_if_finished();
    late = pass_over_late_items(engine, items, first, wanted, keys + first);
    if (late) return {};
    const size_t count =
        index.limiter.admitted(kInserting, counters, booked_ahead, index.room_for(wanted));
    if (count == 0) return {1};
    const bool is_short = payload.bytes(engine, first, count) <= kCopyUnderLockBytes;
    if (is_short) {
      const size_t most_spans = std::min<size_t>(count, Lease::kEntries);
      require_to_publish(index, items, first, count, static_cast<u32>(most_spans));
    } else {
      index.require_leases(1);
    }
    // Whether the arena has to grow first is a matter of timing. A second attempt must take the
    // same rows, or seeded runs would differ.
    if (!has_required_rows || index.allocator.free.size() < count) index.require_units(count);
    has_required_rows = true;
    rows.take(index.allocator, count);
    if (payload.blobs) allocate_blobs(engine, rows, payload, first);
    if (is_short) {
      write_rows(engine, rows, payload, first);
      first_key = publish(index, rows, items, first, random);
    } else {
      for (const Span span : rows) index.hold(span, hold, engine.client());
      counters.reserved += rows.count;
    }
    return {};
  });
  if (late) return late;

  if (first_key == kNoKey) {
    // Others have the lock meanwhile. After a kill or an exception, the lease gives the rows back.
    if (payload.bytes(engine, first, rows.count) >= kLongCopyBytes) caller.let_threads_run();
    for (const Span span : rows)
      fetch_to_write(engine.memory.items + span.first, span.count * sizeof(Item));
    write_rows(engine, rows, payload, first);
    engine.with_lock(caller, [&] {
      engine.refuse_if_finished();
      require_to_publish(index, items, first, rows.count, rows.span_count);
      end_reservation(index, hold);
      hold.release_all();  // first, or repair could free a row that the lease lists
      for (const Span span : rows) index.pinned.remove(span);
      first_key = publish(index, rows, items, first, random);
    });
  }
  count_up(keys + first, rows.count, first_key);
  return rows.count;
}

}  // namespace

u64 Payload::bytes(const Engine& engine, size_t first, size_t rows) const {
  u64 total = rows * engine.header.rows.bytes;
  for (size_t i = 0; blobs && i < rows; ++i) total += blobs->bytes(first + i);
  return total;
}

void Payload::allocate_blob(Engine& engine, u32 row, size_t value) const {
  blobs->allocate(engine.index.blobs, row, value);
}

void Payload::write_blob(Engine& engine, u32 row, size_t value) const {
  blobs->write(engine.memory.arena_data().data() + engine.index.blobs.of(row), value);
}

void Payload::write(Engine& engine, Span rows, size_t first) const {
  crash_point();
  scatter(engine.memory.row_array(), rows, columns, first);
  for (u32 i = 0; blobs && i < rows.count; ++i) write_blob(engine, rows.first + i, first + i);
  crash_point();
}

void Payload::write(Engine& engine, const u32* rows, size_t first, size_t row_count) const {
  crash_point();
  scatter(engine.memory.row_array(), rows, row_count, columns, first);
  for (size_t i = 0; blobs && i < row_count; ++i) {
    if (rows[i]) write_blob(engine, rows[i], first + i);
  }
  crash_point();
}

void insert(Engine& engine, Caller& caller, Random& random, const Insertion& items, i64* keys,
            size_t& inserted) {
  const size_t count = items.payload.count;
  engine.index.check(items.priorities, count);
  const bool is_long = count > kMostAdmittedTogether && items.payload.is_long(engine);
  while (inserted < count) {
    inserted += insert_piece(engine, caller, random, items, inserted, keys);
    if (is_long && inserted < count) engine.between_pieces(caller);
  }
}

// Flattened, so that each loop over a span becomes the plain statements for one row.
[[gnu::flatten]] i64 try_insert_one(Engine& engine, Caller& caller, Random& random, Columns columns,
                                    Priorities priority) {
  Index& index = engine.index;
  Header& header = engine.header;
  if (header.rows.bytes > kCopyUnderLockBytes) return kNoKey;
  index.check(priority, 1);
  return engine.with_lock(caller, [&] {
    const bool is_held_up = header.finished || header.derived.waiting[kInserting] ||
                            !index.limiter.can_insert(header.counters, 1);
    if (is_held_up) return kNoKey;
    header.single_inserter = engine.client();
    Span row{};
    const NewItems item{&row, 1, 1, priority};
    index.require_to_publish(item);
    index.require_units(1);
    row = index.allocator.take(1);
    crash_point();
    scatter(engine.memory.row_array(), {row.first, 1}, columns, 0);
    index.fetch_next_row();
    engine.wait_queue.forget_refusal(kInserting);
    return index.publish(item, random);
  });
}

void TurnTaking::before_insert(Engine& engine) {
  constexpr i64 kTightLoop = 2'000, kPause = 30'000;
  began_ = now();
  const u32 holder = engine.lock_holder();
  const bool has_rival = holder && holder == engine.header.single_inserter;
  if (!has_rival || slow_turns_ < kSlowTurnsToPause || began_ - ended_ > kTightLoop) return;
  const i64 until = began_ + kPause;
  while (began_ < until) {
    relax_cpu();
    began_ = now();
  }
}

void TurnTaking::after_insert(const Engine& engine) {
  constexpr i64 kSlowTurn = 900;
  ended_ = now();
  if (!engine.has_followed_another()) return;
  slow_turns_ = ended_ - began_ > kSlowTurn ? std::min(slow_turns_ + 1, kSlowTurnsToPause) : 0;
}

Reservation::Reservation(Engine& engine, Caller& caller)
    : engine_(engine), hold_(engine.index.leases, Purpose::inserting) {
  Index& index = engine.index;
  hold_.prepare(1);
  engine.when_admitted(caller, kInserting, [&](u64 booked_ahead) -> Need {
    engine.refuse_if_finished();
    if (!index.limiter.can_insert(engine.header.counters, booked_ahead + 1)) return {1};
    index.require_leases(1);
    index.require_units(1);
    row_ = index.allocator.take(1).first;
    index.hold({row_, 1}, hold_, engine.client());
    ++engine.header.counters.reserved;
    return {};
  });
  // Otherwise a leaf that is left unfilled would show an earlier item's bytes.
  std::memset(row(), 0, engine.header.rows.bytes);
}

i64 Reservation::commit(Caller& caller, Random& random, Priorities priority, const Payload& rest) {
  if (!hold_.is_ours()) fail(Fault::order, "a reservation belongs to the process that made it");
  if (!open_) fail(Fault::order, "the reservation has ended");
  Index& index = engine_.index;
  index.check(priority, 1);
  if (rest.blobs) {
    rest.prepare(caller, 0, 1);
    engine_.with_lock(caller, [&] { rest.allocate_blob(engine_, row_, 0); });
  }
  rest.write(engine_, {row_, 1}, 0);
  return engine_.with_lock(caller, [&] {
    engine_.refuse_if_finished();
    const Span row{row_, 1};
    const NewItems item{&row, 1, 1, priority};
    index.require_to_publish(item);
    open_ = false;
    end_reservation(index, hold_);
    const i64 key = index.publish(item, random);
    index.pinned.remove(row);  // only now, or repair could free a row that the lease lists
    return key;
  });
}

void Reservation::abandon(Caller& caller) {
  if (!hold_.is_ours() || !open_) return;
  open_ = false;
  engine_.with_lock(caller, [&] { end_reservation(engine_.index, hold_); });
}

}  // namespace shmreplay
