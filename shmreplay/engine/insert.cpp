#include "engine/insert.hpp"

namespace shmreplay {
namespace {

constexpr u64 kBytesAtOnce = 2 << 20;

// Takes slots for items from `first` on, with their blobs and episodes, or throws having taken
// none.
void stage(Engine& engine, const NewItems& items, size_t first, size_t count, u32* slots) {
  Index& index = engine.index;
  index.require_slots(count);
  index.take(State::reserved, count, slots);
  if (!items.payload.blobs && items.episodes.empty() && items.form == Form::fitting) return;
  try {
    items.payload.allocate_blobs(engine, slots, first, count);
    engine.memory.require_spare(kEpisodes, 2 * count * items.episodes.size());
  } catch (const Shortfall& shortfall) {
    index.discard(slots, count);
    throw items.payload.with_rest(shortfall, first, count);
  }
  for (size_t i = 0; i < count; ++i) {
    engine.memory.items[slots[i]].form = items.form;
    for (EpisodeToken* const token : items.episodes) index.episodes.join(slots[i], *token);
  }
}

// How many items from `first` on to stage together.
size_t group_size(const Engine& engine, const Payload& payload, size_t first) {
  const size_t most = std::min<size_t>(kChunk, payload.count - first);
  if (most == 1) return 1;
  if (!payload.blobs)
    return std::clamp<size_t>(kBytesAtOnce / (engine.header.row_bytes + 1), 1, most);
  // Staged blobs take room that the evictions they cause have not yet made.
  const u64 limit = std::min(kBytesAtOnce, engine.memory.config.max_bytes / 64);
  size_t count = 1;
  for (u64 bytes = payload.bytes(engine, first, 1); count < most; ++count) {
    if ((bytes += payload.bytes(engine, first + count, 1)) > limit) break;
  }
  return count;
}

}  // namespace

u64 Payload::bytes(const Engine& engine, size_t first, size_t rows) const {
  u64 total = rows * engine.header.row_bytes;
  for (size_t i = 0; blobs && i < rows; ++i) total += blobs[first + i].bytes();
  return total;
}

void Payload::allocate_blobs(Engine& engine, const u32* rows, size_t first,
                             size_t row_count) const {
  for (size_t i = 0; blobs && i < row_count; ++i) {
    if (const u64 size = blobs[first + i].bytes()) engine.index.rows.give_blob(rows[i], size);
  }
}

Shortfall Payload::with_rest(Shortfall shortfall, size_t first, size_t row_count) const {
  for (size_t i = 0; shortfall.pool == kArena && i + 1 < row_count; ++i)
    shortfall.more += blobs[first + i].bytes();
  return shortfall;
}

void Payload::write(Engine& engine, const u32* rows, size_t first, size_t row_count) const {
  crash_point();
  scatter(engine.memory.ring(), rows, row_count, columns, first);
  for (size_t i = 0; blobs && i < row_count; ++i) {
    blobs[first + i].write(engine.memory.arena_data().data() + engine.memory.blobs[rows[i]]);
  }
  crash_point();
}

void insert(Engine& engine, Caller& caller, Random& random, const NewItems& items, i64* keys,
            size_t& inserted) {
  Index& index = engine.index;
  const Payload& payload = items.payload;
  index.check(items.priorities, payload.count);
  Pins pins(index.leases, Purpose::writing);
  for (u32 round = 1; inserted < payload.count; ++round) {
    u32 slots[kChunk];
    size_t count = 0;
    u64 bytes = 0;
    const auto publish = [&] {
      index.publish(slots, count, items.priorities.from(inserted), random, keys + inserted);
      inserted += count;
    };
    const size_t wanted = group_size(engine, payload, inserted);
    engine.when_admitted(caller, kInserting, [&](u64 ahead) -> u64 {
      engine.refuse_if_finished();
      count =
          index.limiter.admitted(kInserting, engine.header.counters, ahead, index.room_for(wanted));
      if (count == 0) return 1;
      bytes = payload.bytes(engine, inserted, count);
      if (bytes > kCopyUnderLockBytes) {
        index.leases.require(count);
        pins.prepare(count);
        stage(engine, items, inserted, count, slots);
        index.pin(pins, engine.client(), slots, count);
      } else {
        index.key_map.require_new_keys(count);
        stage(engine, items, inserted, count, slots);
        payload.write(engine, slots, inserted, count);
        publish();
      }
      return 0;
    });
    if (bytes > kCopyUnderLockBytes) {
      if (bytes >= kLongCopyBytes) caller.let_threads_run();
      payload.write(engine, slots, inserted, count);
      engine.with_lock(caller, [&] {
        engine.refuse_if_finished();
        index.key_map.require_new_keys(count);
        publish();
        pins.release_all();
        index.sweep(engine.client());
      });
    }
    if (round % 256 == 0) caller.check_signals();
  }
}

Reservation::Reservation(Engine& engine, Caller& caller)
    : engine_(engine), pins_(engine.index.leases, Purpose::writing) {
  pins_.prepare(1);
  engine.when_admitted(caller, kInserting, [&](u64 ahead) -> u64 {
    engine.refuse_if_finished();
    if (!engine.index.limiter.can_insert(engine.header.counters, ahead + 1)) return 1;
    u32 slot;
    engine.index.leases.require(1);
    stage(engine, {}, 0, 1, &slot);
    engine.index.pin(pins_, engine.client(), &slot, 1);
    return 0;
  });
  // Otherwise a leaf that is left unfilled would show an earlier item's bytes.
  std::memset(row(), 0, engine.header.row_bytes);
}

i64 Reservation::commit(Caller& caller, Random& random, Priorities priority) {
  if (!pins_.is_ours()) fail(Fault::order, "a reservation belongs to the process that made it");
  if (!open_) fail(Fault::order, "the reservation has ended");
  engine_.index.check(priority, 1);
  return engine_.with_lock(caller, [&] {
    engine_.refuse_if_finished();
    engine_.index.key_map.require_new_keys(1);
    i64 key;
    engine_.index.publish(pins_.slots().data(), 1, priority, random, &key);
    open_ = false;
    return key;
  });
}

void Reservation::abandon(Caller& caller) {
  if (!pins_.is_ours() || !std::exchange(open_, false)) return;
  engine_.with_lock(caller, [&] {
    engine_.memory.items[pins_.slots()[0]].state = State::held;
    crash_point();
    --engine_.header.counters.reserved;
  });
}

}  // namespace shmreplay
