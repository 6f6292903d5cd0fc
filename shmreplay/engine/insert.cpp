#include "engine/insert.hpp"

#include "engine/late_items.hpp"

namespace shmreplay {
namespace {

constexpr u64 kBytesAtOnce = 2 << 20;

// How many items from `first` on to insert together.
size_t piece_size(const Engine& engine, const Payload& payload, size_t first) {
  if (payload.count - first == 1) return 1;
  // A full table needs room for a piece besides.
  const u32 by_size = std::clamp(engine.memory.config.max_size / 16, kGroup, SlotSpans::kMostSlots);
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

// Gives each slot the blob of its value, or throws having discarded them all.
void allocate_blobs(Engine& engine, const SlotSpans& slots, const Payload& payload, size_t first) {
  size_t value = first;
  try {
    for (const Span span : slots) {
      for (u32 row = span.first; row < span.end(); ++row)
        payload.allocate_blob(engine, row, value++);
    }
  } catch (Shortfall& shortfall) {
    for (const Span span : slots) engine.index.discard(span);
    engine.index.slots.rewind(slots.spans[0]);
    // Asks for the arena that the rest need too, so that the next attempt is the last.
    for (; shortfall.pool == kArena && value < first + slots.slot_count; ++value)
      shortfall.more += payload.blobs->bytes(value);
    throw;
  }
}

void write_rows(Engine& engine, const SlotSpans& slots, const Payload& payload, size_t first) {
  for (const Span span : slots) {
    payload.write(engine, span, first);
    first += span.count;
  }
}

// Throws Shortfall unless publish() will find the memory that it needs.
void require_to_publish(Index& index, const NewItems& items, size_t count) {
  index.key_map.require_new_keys(count);
  if (items.episodes) index.episodes.require(2 * items.episodes->size());
}

void publish(Index& index, const SlotSpans& slots, const NewItems& items, size_t first,
             Random& random, i64* keys) {
  u32 episode = 0;
  if (items.episodes) {
    for (EpisodeToken* const token : *items.episodes)
      episode = index.episodes.join(episode, *token, kLive);
  }
  const NewFields fields{items.priorities.from(first), items.form, episode ? &episode : nullptr};
  index.publish(slots, fields, random, keys + first);
}

// Inserts at least one item from `first` on, and returns how many.
size_t insert_piece(Engine& engine, Caller& caller, Random& random, const NewItems& items,
                    size_t first, i64* keys) {
  Index& index = engine.index;
  Counters& counters = engine.header.counters;
  const Payload& payload = items.payload;
  const size_t wanted = payload.prepare(caller, first, piece_size(engine, payload, first));
  SlotSpans slots;
  SpanLease lease(index.leases, Purpose::inserting);
  bool published = false;
  bool has_required_slots = false;
  u32 reserved_before = 0;

  // Until the slots are published or leased, a kill leaves them to repair, which frees them.
  engine.when_admitted(caller, kInserting, [&](u64 booked_ahead) -> Need {
    engine.refuse_if_finished();
    slots.slot_count = pass_over_late_items(engine, items, first, wanted, keys + first);
    published = slots.slot_count != 0;
    if (published) return {};
    const size_t count =
        index.limiter.admitted(kInserting, counters, booked_ahead, index.room_for(wanted));
    if (count == 0) return {1};
    const bool is_short = payload.bytes(engine, first, count) <= kCopyUnderLockBytes;
    if (is_short) {
      require_to_publish(index, items, count);
    } else {
      index.leases.require(1);
    }
    // Whether the arena has to grow first is a matter of timing. A second attempt must take the
    // same slots, or seeded runs would differ.
    if (!has_required_slots || index.slots.free.size() < count) index.require_slots(count);
    has_required_slots = true;
    index.take(count, slots);
    if (payload.blobs) allocate_blobs(engine, slots, payload, first);
    if (is_short) {
      write_rows(engine, slots, payload, first);
      publish(index, slots, items, first, random, keys);
      published = true;
    } else {
      for (u32 i = 0; i < slots.span_count; ++i) lease.record(engine.client(), i, slots.spans[i]);
      reserved_before = counters.reserved;
      counters.reserved += slots.slot_count;
    }
    return {};
  });
  if (published) return slots.slot_count;

  // Others have the lock meanwhile. After a kill or an exception, the lease gives the slots back.
  if (payload.bytes(engine, first, slots.slot_count) >= kLongCopyBytes) caller.let_threads_run();
  write_rows(engine, slots, payload, first);
  if (engine.is_shared()) {
    for (const Span span : slots) index.touch(span);
    index.fetch_for_publishing(slots.slot_count, reserved_before);
  }
  engine.with_lock(caller, [&] {
    engine.refuse_if_finished();
    require_to_publish(index, items, slots.slot_count);
    lease.close();
    counters.reserved -= slots.slot_count;
    publish(index, slots, items, first, random, keys);
  });
  return slots.slot_count;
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

void insert(Engine& engine, Caller& caller, Random& random, const NewItems& items, i64* keys,
            size_t& inserted) {
  const size_t count = items.payload.count;
  engine.index.check(items.priorities, count);
  const bool is_long = count > SlotSpans::kMostSlots && items.payload.is_long(engine);
  while (inserted < count) {
    inserted += insert_piece(engine, caller, random, items, inserted, keys);
    if (is_long && inserted < count) engine.between_pieces(caller);
  }
}

// Flattened, so that each loop over a span becomes the plain statements for one slot.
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
    index.key_map.require_new_keys(1);
    index.require_slots(1);
    const Span slot = index.slots.take(1);
    crash_point();
    scatter(engine.memory.row_array(), {slot.first, 1}, columns, 0);
    engine.wait_queue.forget_refusal(kInserting);
    return index.publish_one(slot.first, {priority}, random);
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
    : engine_(engine), pin_(engine.index.leases, Purpose::writing) {
  Index& index = engine.index;
  pin_.prepare(1);
  engine.when_admitted(caller, kInserting, [&](u64 booked_ahead) -> Need {
    engine.refuse_if_finished();
    if (!index.limiter.can_insert(engine.header.counters, booked_ahead + 1)) return {1};
    index.leases.require_pins(1);
    index.require_slots(1);
    index.take_pinned(1, pin_, engine.client());
    index.set_reserved(slot(), true);
    return {};
  });
  // Otherwise a leaf that is left unfilled would show an earlier item's bytes.
  std::memset(row(), 0, engine.header.rows.bytes);
}

i64 Reservation::commit(Caller& caller, Random& random, Priorities priority, const Payload& rest) {
  if (!pin_.is_ours()) fail(Fault::order, "a reservation belongs to the process that made it");
  if (!open_) fail(Fault::order, "the reservation has ended");
  Index& index = engine_.index;
  index.check(priority, 1);
  if (rest.blobs) {
    rest.prepare(caller, 0, 1);
    engine_.with_lock(caller, [&] { rest.allocate_blob(engine_, slot(), 0); });
  }
  rest.write(engine_, {slot(), 1}, 0);
  return engine_.with_lock(caller, [&] {
    engine_.refuse_if_finished();
    index.key_map.require_new_keys(1);
    open_ = false;
    index.set_reserved(slot(), false);
    return index.publish_pinned(slot(), priority, random);
  });
}

void Reservation::abandon(Caller& caller) {
  if (!pin_.is_ours() || !open_) return;
  open_ = false;
  engine_.with_lock(caller, [&] { engine_.index.set_reserved(slot(), false); });
}

}  // namespace shmreplay
