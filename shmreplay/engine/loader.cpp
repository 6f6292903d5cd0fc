#include "engine/snapshot.hpp"

namespace shmreplay {

Loader::Loader(Engine& engine) : engine_(engine), pins_(engine.index.leases, Purpose::writing) {
  const Pool pool = engine.memory.config.sequenced ? kRows : kSlots;
  const u64 used = engine.header.used[pool];
  rows_before_ = used - std::min<u64>(used, engine.header.derived.free_count[pool]);
}

void Loader::allocate(u64 row_count) const {
  Memory& memory = engine_.memory;
  if (memory.header.signature_bytes == 0) return;  // the size of a row is not known yet
  const u64 last = std::min(rows_before_ + row_count, memory.ceiling(kRows));
  if (memory.back(kRows, last) && !memory.config.sequenced) (void)memory.back(kSlots, last);
}

void Loader::add_rows(Caller& caller, const Payload& payload) {
  Index& index = engine_.index;
  const bool sequenced = engine_.memory.config.sequenced;
  caller.let_threads_run();
  for (size_t first = 0; first < payload.count; first += kChunk) {
    const size_t count = std::min<size_t>(kChunk, payload.count - first);
    const size_t new_slots = !sequenced ? count : pins_.slots().empty();
    u32 rows[kChunk];
    pins_.prepare(new_slots);
    engine_.with_lock(caller, [&] {
      index.leases.require(new_slots);
      index.require_slots(new_slots);
      if (sequenced) engine_.memory.require_spare(kRows, count);
      index.take(State::held, new_slots, rows);
      index.pin(pins_, engine_.client(), rows, new_slots);
      if (sequenced) index.rows.extend(pins_.slots()[0], last_row_, count, rows);
    });
    if (size_t done = 0; payload.blobs) {
      engine_.with_lock(caller, [&] {
        for (; done < count; ++done) payload.allocate_blobs(engine_, rows + done, first + done, 1);
      });
    }
    payload.write(engine_, rows, first, count);
    rows_.insert(rows_.end(), rows, rows + count);
  }
}

// What memory safety rests on. Whether the items make sense is for the caller to check.
void Loader::check(const ItemFields& fields) const {
  const size_t count = fields.key.size();
  const bool sequenced = engine_.memory.config.sequenced;
  const u32 most = engine_.memory.config.max_times_sampled;
  const auto all_of_size = [](size_t size, const auto&... arrays) {
    return ((arrays.size() == size) && ...);
  };
  bool valid = all_of_size(count, fields.priority, fields.times_sampled, fields.form,
                           fields.drawn_in_epoch, fields.tie_rank) &&
               all_of_size(sequenced ? count : 0, fields.start, fields.length, fields.anchor,
                           fields.reward, fields.bootstrap_discount) &&
               all_of_size(fields.episode.size(), fields.episode_item) &&
               (sequenced || rows_.size() == count) &&
               std::is_sorted(fields.episode_item.begin(), fields.episode_item.end());
  for (size_t i = 0; valid && i < count; ++i) {
    valid = fields.key[i] >= 0 && fields.form[i] <= static_cast<u8>(Form::mixed) &&
            (!most || fields.times_sampled[i] < most) &&
            (!sequenced || (fields.anchor[i] < fields.length[i] &&
                            u64{fields.start[i]} + fields.length[i] <= rows_.size()));
  }
  for (size_t i = 0; valid && i < fields.episode.size(); ++i) {
    valid = fields.episode_item[i] < count && fields.episode[i] < fields.episode.size();
  }
  if (!valid) fail(Fault::value, "the items' fields contradict each other or the table");
  engine_.index.selectors.check_priorities(fields.priority.data(), count);
}

void Loader::describe_items(const ItemFields& fields, const u32* slots, size_t first, size_t count,
                            u8 epoch_mark) {
  Memory& memory = engine_.memory;
  const u32 born = engine_.index.age_clock();
  for (size_t i = first; i < first + count; ++i) {
    const u32 slot = slots[i];
    Item& item = memory.items[slot];
    item.key = fields.key[i];
    item.priority = fields.priority[i];
    item.times_sampled = fields.times_sampled[i];
    item.form = static_cast<Form>(fields.form[i]);
    item.epoch_mark = fields.drawn_in_epoch[i] ? epoch_mark : 0;
    memory.order[slot].born = born;
    memory.order[slot].newer = 0;
    if (i) memory.order[slots[i - 1]].newer = slot;
    if (memory.stamps) {
      memory.stamps[slot] = fields.tie_rank[i];
      memory.header.stamps_issued = std::max(memory.header.stamps_issued, fields.tie_rank[i]);
    }
    if (!memory.runs) continue;
    engine_.index.rows.share(slot, rows_[fields.start[i]], fields.length[i]);
    memory.runs[slot].anchor = fields.anchor[i];
    memory.runs[slot].reward = fields.reward[i];
    memory.runs[slot].bootstrap_discount = fields.bootstrap_discount[i];
  }
}

void Loader::commit(Caller& caller, Random& random, const ItemFields& fields, Counters counters) {
  check(fields);
  caller.let_threads_run();
  Index& index = engine_.index;
  const EngineConfig& config = engine_.memory.config;
  const size_t count = fields.key.size(), first_item = config.sequenced ? pins_.slots().size() : 0;
  pins_.prepare(config.sequenced ? count : 0);
  const u32* const slots = pins_.slots().data() + first_item;
  const bool by_epoch = config.sampler.kind == SelectorKind::without_replacement;
  for (size_t first = 0; first < count; first += kChunk) {
    const size_t chunk = std::min<size_t>(kChunk, count - first);
    engine_.with_lock(caller, [&] {
      if (u32 taken[kChunk]; config.sequenced) {
        index.leases.require(chunk);
        index.require_slots(chunk);
        index.take(State::held, chunk, taken);
        index.pin(pins_, engine_.client(), taken, chunk);
      }
      describe_items(fields, slots, first, chunk,
                     by_epoch ? Selectors::mark_of(counters.epoch) : 0);
    });
  }
  std::vector<EpisodeToken> tokens(fields.episode.size());
  for (size_t i = 0; i < tokens.size();) {
    engine_.with_lock(caller, [&] {
      engine_.memory.require_spare(kEpisodes, 2 * kChunk);
      for (const size_t end = std::min(tokens.size(), i + kChunk); i < end; ++i) {
        index.episodes.join(slots[fields.episode_item[i]], tokens[fields.episode[i]]);
      }
    });
  }
  const u64 random_bits = system_random_bits();
  engine_.with_lock(caller, [&] {
    if (count) index.key_map.require_any_keys();
    counters.size = counters.oldest = counters.newest = 0;
    counters.episodes = 0;
    counters.next_key = draw_key_base(config, engine_.memory.limits[kBuckets],
                                      engine_.header.counters.next_key, random_bits);
    index.replace_contents(count ? slots[0] : 0, counters, random);
    pins_.release_all();
    index.sweep(engine_.client());
  });
  rows_.clear();
}

}  // namespace shmreplay
