#include "engine/loader.hpp"

#include <numeric>

#include "index/versions.hpp"

namespace shmreplay {
namespace {

constexpr size_t kRowsAtOnce = 8 * kGroup;

}  // namespace

Loader::Loader(Engine& engine, RowShape rows, std::string signature)
    : row_shape(rows),
      engine_(engine),
      signature_(std::move(signature)),
      pins_(engine.index.leases, Purpose::writing),
      owners_before_(engine.index.row_owners().in_use()) {
  if (!signature_.empty()) engine.allocate_signature(signature_);
}

void Loader::allocate(u64 row_count) const {
  Memory& memory = engine_.memory;
  const Pool pool = memory.row_owners();
  const u64 last = owners_before_ + (row_count >> row_shape.chunk_bits);
  const u64 bytes = last * (row_shape.bytes << row_shape.chunk_bits);
  if (bytes <= memory.limits[kRowBytes] && memory.back(kRowBytes, bytes))
    (void)memory.back(pool, std::min(last, memory.limits[pool]));
}

// Under the lock.
void Loader::require_row_shape() {
  const bool was_overtaken =
      !signature_.empty() && engine_.header.signature_bytes && engine_.signature() != signature_;
  if (was_overtaken || !engine_.try_shape_rows(row_shape)) {
    fail(Fault::signature, "another write gave table '", engine_.name,
         "' a different signature during the load");
  }
}

// Each of these two is under the lock.
void Loader::take_slots(size_t count) {
  Index& index = engine_.index;
  index.leases.require_pins(count);
  index.require_slots(count);
  index.take_pinned(count, pins_, engine_.client());
}

void Loader::take_steps(size_t count) {
  Chunks& chunks = engine_.index.chunks;
  const StepWalker walker(engine_.memory);
  const u32 room = steps_.empty() ? 0 : walker.chunk_rows() - 1 - walker.place(steps_.back());
  const size_t missing = count - std::min<size_t>(count, room);
  const size_t new_chunks = (missing + walker.chunk_rows() - 1) >> walker.bits;
  if (new_chunks) {
    engine_.index.leases.require(1);
    chunks.allocator.require(new_chunks);
    Chain chain;
    for (size_t i = 0; i < new_chunks; ++i) chunks.extend(chain);
    if (last_chain_.count) engine_.memory.chunks[last_chain_.last].next = chain.first;
    const u32 entry = chain_count_++ % Lease::kSpans;
    if (entry == 0) chains_.emplace_back(engine_.index.leases, Purpose::streaming);
    chains_.back().record(engine_.client(), entry, chain.as_span());
    last_chain_ = chain;
  }
  const u32 first = steps_.empty() ? last_chain_.first << walker.bits : walker.after(steps_.back());
  steps_.resize(steps_.size() + count);
  walker.list(first, static_cast<u32>(count), steps_.data() + steps_.size() - count);
}

// For the last `count` rows that were taken.
void Loader::allocate_blobs(Caller& caller, const Payload& payload, size_t first, size_t count) {
  const std::vector<u32>& rows = engine_.memory.runs ? steps_ : pins_.slots();
  size_t done = 0;
  engine_.with_lock(caller, [&] {
    for (; done < count; ++done)
      payload.allocate_blob(engine_, rows[rows.size() - count + done], first + done);
  });
}

void Loader::add_rows(Caller& caller, const Payload& payload) {
  const bool sequenced = engine_.memory.config.sequenced();
  const std::vector<u32>& rows = sequenced ? steps_ : pins_.slots();
  const size_t most = payload.blobs ? kGroup : kRowsAtOnce;
  caller.let_threads_run();
  for (size_t first = 0; first < payload.count; first += most) {
    const size_t count = std::min(most, payload.count - first);
    payload.prepare(caller, first, count);
    if (!sequenced) pins_.prepare(count);
    if (sequenced && steps_.size() + count > steps_.capacity())
      steps_.reserve(2 * steps_.size() + count);
    engine_.with_lock(caller, [&] {
      require_row_shape();
      sequenced ? take_steps(count) : take_slots(count);
    });
    if (payload.blobs) allocate_blobs(caller, payload, first, count);
    payload.write(engine_, rows.data() + rows.size() - count, first, count);
    engine_.between_pieces(caller);
  }
}

// What memory safety rests on. Whether the items make sense is for the caller to check.
void Loader::check(const ItemFields& fields) const {
  const size_t count = fields.key.size();
  const bool sequenced = engine_.memory.config.sequenced();
  const u32 most = engine_.memory.config.max_times_sampled;
  const auto all_of_size = [](size_t size, const auto&... arrays) {
    return ((arrays.size() == size) && ...);
  };
  bool valid = all_of_size(count, fields.priority, fields.times_sampled, fields.form,
                           fields.drawn_in_epoch, fields.tie_rank) &&
               all_of_size(sequenced ? count : 0, fields.start, fields.length, fields.anchor,
                           fields.reward, fields.bootstrap_discount) &&
               all_of_size(fields.episode.size(), fields.episode_item) &&
               (sequenced || pins_.slots().size() == count) &&
               std::is_sorted(fields.episode_item.begin(), fields.episode_item.end());
  for (size_t i = 0; valid && i < count; ++i) {
    valid = fields.key[i] >= 0 && fields.form[i] <= static_cast<u8>(Form::mixed) &&
            (!most || fields.times_sampled[i] < most) &&
            (!sequenced || (fields.anchor[i] < fields.length[i] &&
                            u64{fields.start[i]} + fields.length[i] <= steps_.size()));
  }
  for (size_t i = 0; valid && i < fields.episode.size(); ++i) {
    valid = fields.episode_item[i] < count && fields.episode[i] < fields.episode.size();
  }
  if (!valid) fail(Fault::value, "the items' fields contradict each other or the table");
  engine_.index.selectors.check_priorities(fields.priority.data(), count);
}

// From the rows, since the items may have been saved under another `version=`.
std::vector<u64> Loader::read_versions(const ItemFields& fields) const {
  Memory& memory = engine_.memory;
  const VersionReader reader(memory);
  std::vector<u64> versions(fields.key.size(), kNeverExpires);
  if (memory.config.items.kind != ItemKind::windows) {
    for (size_t i = 0; i < versions.size(); ++i) {
      if (!memory.runs) {
        if (Form{fields.form[i]} != Form::foreign) versions[i] = reader.of_row(pins_.slots()[i]);
        continue;
      }
      Run run{};
      run.first = steps_[fields.start[i]];
      run.length = fields.length[i];
      run.anchor = fields.anchor[i];
      versions[i] = reader.of_run(run);
    }
    return versions;
  }
  // Windows overlap, so they are taken in the order of their steps, each of which is read once.
  std::vector<u32> by_start(versions.size());
  std::iota(by_start.begin(), by_start.end(), 0);
  std::sort(by_start.begin(), by_start.end(),
            [&](u32 one, u32 other) { return fields.start[one] < fields.start[other]; });
  SlidingLeast window;
  for (const u32 i : by_start) {
    const u64 start = fields.start[i], end = start + fields.length[i];
    if (start > window.end() || end < window.end()) window.restart(start);
    window.start_at(start);
    while (window.end() < end) window.push(reader.of_row(steps_[window.end()]));
    versions[i] = window.least();
  }
  return versions;
}

// Under the lock: gives detached items all but their episodes, and links them in their order.
void Loader::describe_items(const ItemFields& fields, size_t first, size_t count, u8 epoch_mark) {
  Index& index = engine_.index;
  Memory& memory = engine_.memory;
  const std::vector<u32>& slots = pins_.slots();
  const u32 born = index.age_clock();
  for (size_t i = first; i < first + count; ++i) {
    const u32 slot = slots[i];
    Item& item = memory.items[slot];
    item.key = fields.key[i];
    item.priority = fields.priority[i];
    item.times_drawn = fields.times_sampled[i];
    item.form = static_cast<Form>(fields.form[i]);
    item.epoch_mark = fields.drawn_in_epoch[i] ? epoch_mark : 0;
    index.key_map.add(slot);
    memory.order[slot] = {i ? slots[i - 1] : 0, 0, 0, born};
    if (i) memory.order[slots[i - 1]].newer = slot;
    if (memory.stamps) {
      memory.stamps[slot] = fields.tie_rank[i];
      memory.header.stamps_issued = std::max(memory.header.stamps_issued, fields.tie_rank[i]);
    }
    if (!memory.runs) continue;
    Run& run = memory.runs[slot];
    run = {steps_[fields.start[i]], 0, fields.anchor[i], fields.reward[i],
           fields.bootstrap_discount[i]};
    order_stores();  // repair follows the run of a pinned item as soon as it has a length
    run.length = fields.length[i];
    index.chunks.add_run(run);
  }
}

void Loader::join_episodes(Caller& caller, const ItemFields& fields, NewContents& contents) {
  Index& index = engine_.index;
  const size_t pairs = fields.episode.size();
  std::vector<EpisodeToken> tokens(pairs);
  contents.episode_records.reserve(2 * pairs);
  u64 episodes = fields.key.size();  // an item in none is an episode of its own
  size_t done = 0;
  engine_.in_pieces(caller, [&] {
    const size_t end = std::min(pairs, done + kRowsAtOnce);
    index.episodes.require(2 * (end - done));
    for (; done < end; ++done) {
      EpisodeToken& token = tokens[fields.episode[done]];
      u32& episode = engine_.memory.order[pins_.slots()[fields.episode_item[done]]].episode;
      const bool is_new = token.id == 0;
      const u32 head = index.episodes.join(episode, token, kDetached);
      if (is_new) contents.episode_records.push_back(token.record);
      if (head != token.record) contents.episode_records.push_back(head);
      episodes += is_new;
      episodes -= episode == 0;
      order_stores();  // repair follows the list of a pinned item
      episode = head;
    }
    return done < pairs;
  });
  contents.counters.episodes = episodes;
}

void Loader::commit(Caller& caller, Random& random, const ItemFields& fields,
                    const Counters& counters) {
  check(fields);
  caller.let_threads_run();
  Index& index = engine_.index;
  const EngineConfig& config = engine_.memory.config;
  const size_t count = fields.key.size();
  const bool by_epoch = config.sampler.kind == SelectorKind::without_replacement;
  const u8 epoch_mark = by_epoch ? Selectors::mark_of(counters.epoch) : 0;
  if (config.sequenced()) pins_.prepare(count);
  const std::vector<u64> versions = config.versioned ? read_versions(fields) : std::vector<u64>();
  size_t described = 0;
  engine_.in_pieces(caller, [&] {
    const size_t piece = std::min(kRowsAtOnce, count - described);
    if (piece) index.key_map.require_any_keys();
    if (piece && config.sequenced()) take_slots(piece);
    describe_items(fields, described, piece, epoch_mark);
    for (size_t i = described; config.versioned && i < described + piece; ++i)
      engine_.memory.versions[pins_.slots()[i]] = versions[i];
    described += piece;
    return described < count;
  });

  NewContents contents;
  contents.counters = counters;
  join_episodes(caller, fields, contents);
  contents.counters.size = static_cast<u32>(count);
  contents.counters.inserted =
      counters.consumed + counters.evicted + counters.deleted + counters.expired + count;
  if (!config.versioned) contents.counters.floor = 0;
  contents.counters.oldest = count ? pins_.slots().front() : 0;
  contents.counters.newest = count ? pins_.slots().back() : 0;
  for (const u32 slot : pins_.slots()) {
    if (contents.slots.empty() || contents.slots.back().end() != slot)
      contents.slots.push_back({slot, 0});
    ++contents.slots.back().count;
  }
  contents.priorities = index.selectors.weigh(fields.priority.data(), count);
  const u8 foreign = static_cast<u8>(Form::foreign);
  contents.has_foreign_items = std::count(fields.form.begin(), fields.form.end(), foreign) != 0;

  engine_.with_lock(caller, [&] {
    if (!signature_.empty()) require_row_shape();
    if (!signature_.empty() && !engine_.header.signature_bytes) {
      engine_.write_signature(signature_);
      contents.signature_bytes = static_cast<u32>(signature_.size());
    }
    index.replace_contents(contents, random);
  });
}

void Loader::release() {
  pins_.release_all();
  chains_.clear();
  steps_.clear();
  last_chain_ = {};
  chain_count_ = 0;
}

}  // namespace shmreplay
