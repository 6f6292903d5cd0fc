#include "engine/loader.hpp"

#include <numeric>

#include "common/large_vectors.hpp"
#include "steps/later_steps.hpp"
#include "steps/versions.hpp"
#include "storage/earlier_steps.hpp"

namespace shmreplay {

namespace {

constexpr size_t kRowsAtOnce = 32 * kGroup;
// Keys this near to a loaded one may be of items that had gone before the save, or came after it.
constexpr u64 kNearbyKeys = u64{1} << 44;

// Items that were saved without ages get them from their keys, which count up with each insert. A
// gap that the items which have gone cannot account for was made by an earlier load.
void write_births(i64* births, const ItemFields& fields, const std::vector<u32>& items,
                  u64 inserted) {
  u64 age = 0, gone = inserted - items.size();
  for (size_t i = items.size(); i-- > 0;) {
    if (!fields.age.empty()) {
      age = fields.age[i];
    } else if (i + 1 < items.size()) {
      const u64 gap = static_cast<u64>(fields.key[i + 1] - fields.key[i]) - 1;
      const u64 between = gap <= gone ? gap : 0;
      gone -= between;
      age += 1 + between;
    }
    births[items[i]] = static_cast<i64>(inserted - 1 - age);
  }
}

}  // namespace

Loader::Loader(Engine& engine, RowShape rows, std::string signature, u64 row_count, u64 data_bytes)
    : row_shape(rows),
      engine_(engine),
      signature_(std::move(signature)),
      row_count_(row_count),
      rows_hold_(engine.index.leases, Purpose::writing),
      chunks_hold_(engine.index.leases, Purpose::streaming),
      units_before_(engine.index.allocator.in_use()) {
  if (!signature_.empty()) engine.allocate_signature(signature_);
  Memory& memory = engine.memory;
  const u64 most_rows = std::min(row_count, memory.limits[kRows]);
  reserve_large(rows_, most_rows + (u64{1} << rows.chunk_bits));
  // What one array takes ahead of its need, another may lack. The saved table may have had no more
  // room than this one, so a load that comes near to filling it takes only what it must.
  if (!memory.has_ample_room(data_bytes, most_rows)) memory.header.cramped = true;
}

// Best effort: the memory for that many rows in all, in whole huge pages while more are to come.
void Loader::allocate(u64 row_count) const {
  Memory& memory = engine_.memory;
  const u64 before = units_before_ << row_shape.chunk_bits, all = before + row_count_;
  const u64 bytes =
      std::min(round_up((before + row_count) * row_shape.bytes, kHugePage), all * row_shape.bytes);
  // The index goes at once, and so in huge pages, unless the load may fail for want of room.
  const u64 rows = memory.header.cramped ? before + row_count : all;
  if (bytes <= memory.limits[kRowBytes] && memory.back(kRowBytes, bytes))
    (void)memory.back(kRows, std::min(rows, memory.limits[kRows]));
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

// Under the lock: takes units for that many more rows, or as many as one lease can list.
void Loader::take_units(size_t rows) {
  Index& index = engine_.index;
  Memory& memory = engine_.memory;
  const u32 bits = row_shape.chunk_bits;
  u32 count = static_cast<u32>(((rows - 1) >> bits) + 1);
  index.require_leases(3);
  // The collector would go through all the rows that this has taken, each time.
  rows_.empty() ? index.require_units(count) : index.allocator.require(count);
  if (memory.chunks && chunks_.empty()) {
    chunks_hold_.add(engine_.client(), Span{});
    first_serial_ = engine_.header.chunks_issued + 1;
    engine_.header.chunks_issued += (row_count_ >> bits) + 1;
  }
  for (u32 entries = 0; count && entries < Lease::kEntries; ++entries) {
    const Span units = index.allocator.take(count);
    const Span taken = memory.rows_of(units);
    if (memory.chunks) {
      const size_t earlier = chunks_.size();
      index.chunks.take(units, chunks_hold_.lease(0), chunks_, first_serial_ + earlier);
      for (size_t i = std::max<size_t>(earlier, 1); i < chunks_.size(); ++i)
        index.chunks.append(chunks_[i - 1], chunks_[i]);
      rows_hold_.add(engine_.client(), taken);
    } else {
      index.hold(taken, rows_hold_, engine_.client());
    }
    rows_.resize(rows_.size() + taken.count);
    std::iota(rows_.end() - taken.count, rows_.end(), taken.first);
    count -= units.count;
  }
}

// Best effort: the least that these blobs take, at once and not page by page.
void Loader::allocate_arena(const NewBlobs& blobs, size_t first, size_t count) const {
  u64 bytes = 0;
  for (size_t i = first; i < first + count; ++i) bytes += blobs.bytes(i);
  Memory& memory = engine_.memory;
  if (bytes <= memory.bytes_left()) (void)memory.back(kArena, memory.header.arena.top + bytes);
}

void Loader::add_rows(Caller& caller, const Payload& payload) {
  if (rows_added_ + payload.count > row_count_)
    fail(Fault::value, "there are more rows than announced");
  const size_t most = payload.blobs ? kGroup : kRowsAtOnce;
  caller.let_threads_run();
  allocate(rows_added_ + payload.count);  // just in time, so the new pages are still in the cache
  for (size_t first = 0; first < payload.count; first += most) {
    const size_t count = std::min(most, payload.count - first);
    payload.prepare(caller, first, count);
    if (payload.blobs && engine_.header.cramped) allocate_arena(*payload.blobs, first, count);
    size_t blobs = 0;
    engine_.with_lock(caller, [&] {
      require_row_shape();
      while (rows_.size() < rows_added_ + count) take_units(rows_added_ + count - rows_.size());
      for (; payload.blobs && blobs < count; ++blobs)
        payload.allocate_blob(engine_, rows_[rows_added_ + blobs], first + blobs);
    });
    payload.write(engine_, rows_.data() + rows_added_, first, count);
    rows_added_ += count;
    engine_.between_pieces(caller);
  }
}

// What memory safety rests on. Whether the items make sense is for the caller to check.
void Loader::check(const ItemFields& fields, const StepFields& steps) const {
  const EngineConfig& config = engine_.memory.config;
  const ItemKind kind = config.items.kind;
  const size_t count = fields.key.size(), step_count = config.sequenced() ? rows_added_ : 0;
  const auto are_optional = [](size_t size, const auto&... arrays) {
    return ((arrays.empty() || arrays.size() == size) && ...);
  };
  bool valid =
      fields.times_sampled.size() == count &&
      are_optional(count, fields.priority, fields.form, fields.drawn_in_epoch, fields.tie_rank,
                   fields.age) &&
      std::adjacent_find(fields.age.begin(), fields.age.end(), std::less_equal()) ==
          fields.age.end() &&
      (config.sequenced() ? fields.step.size() : rows_added_) == count &&
      (kind != ItemKind::episodes || fields.length.size() == count) &&
      (fields.episode_item.empty() ? are_optional(count, fields.episode)
                                   : fields.episode_item.size() == fields.episode.size()) &&
      std::is_sorted(fields.episode_item.begin(), fields.episode_item.end()) &&
      (fields.episode_item.empty() || fields.episode_item.back() < count) &&
      steps.next.size() == step_count && steps.ending.size() == step_count &&
      (config.items.frame_stack == 1 || steps.previous.size() == step_count);

  std::vector<bool> is_led_to(step_count), is_item(step_count);
  for (size_t step = 0; valid && step < step_count; ++step) {
    const size_t next = static_cast<size_t>(steps.next[step]);
    if (steps.next[step] != StepFields::kNone) {
      valid = next > step && next < step_count && !is_led_to[next];
      if (valid) is_led_to[next] = true;
    }
    if (config.items.frame_stack > 1 && steps.previous[step] != StepFields::kNone)
      valid = valid && static_cast<size_t>(steps.previous[step]) < step;
  }
  for (size_t i = 0; valid && i < fields.step.size() && config.sequenced(); ++i) {
    const u32 step = fields.step[i];
    valid = step < step_count && !is_item[step] &&
            (kind != ItemKind::transitions || steps.next[step] != StepFields::kNone) &&
            (kind != ItemKind::episodes || fields.length[i] > 0);
    if (valid) is_item[step] = true;
  }
  const auto are_below = [](const auto& values, u64 limit) {
    u64 highest = 0;
    for (const auto value : values) highest = std::max(highest, static_cast<u64>(value));
    return values.empty() || highest < limit;
  };
  const u32 most = config.max_times_sampled;
  valid = valid && are_below(fields.key, ~u64{0} >> 1) && are_below(fields.age, u64{1} << 62) &&
          are_below(fields.form, static_cast<u8>(Form::summed) + 1) &&
          are_below(fields.times_sampled, most ? most : u64{kMostDrawsOfAnItem} + 1) &&
          are_below(fields.episode, fields.episode.size());
  if (!valid) fail(Fault::value, "the items' fields contradict each other or the table");
  engine_.index.selectors.check_priorities(fields.priority.data(), fields.priority.size());
}

// Gives the rows their facts and the items their versions. For each step that is an item,
// `newest_rows` receives the last row that it reaches.
void Loader::write_steps(const ItemFields& fields, const StepFields& steps,
                         std::vector<u32>& newest_rows) {
  Memory& memory = engine_.memory;
  const ItemShape& shape = memory.config.items;
  std::vector<bool> is_led_to(rows_added_);
  for (size_t step = 0; step < rows_added_; ++step) {
    const u32 row = rows_[step], next = static_cast<u32>(steps.next[step]);
    if (steps.next[step] == StepFields::kNone) {
      memory.links[row] = {steps.ending[step] ? Link::kEpisodeEnds : 0, false};
    } else {
      memory.links[row] = {rows_[next] & Link::kEpisodeEnds, steps.ending[next] == kTerminated};
      is_led_to[next] = true;
    }
    if (shape.frame_stack > 1) {
      const i32 previous = steps.previous[step];
      memory.previous[row] = previous == StepFields::kNone ? 0 : rows_[static_cast<u32>(previous)];
    } else if (shape.before) {  // with no frames between them, steps link the same both ways
      if (!is_led_to[step]) memory.previous[row] = 0;
      if (steps.next[step] != StepFields::kNone) memory.previous[rows_[next]] = row;
    }
  }

  // Until its turn below, an item has one more than the steps that it may reach over.
  newest_rows = large_vector<u32>(rows_added_);
  for (size_t i = 0; i < fields.step.size(); ++i) {
    const u32 most = std::min(shape.most_steps_ahead(), static_cast<u32>(rows_added_));
    newest_rows[fields.step[i]] = shape.kind == ItemKind::episodes ? fields.length[i] : most + 1;
  }
  std::vector<u32> path, path_rows;
  ItemVersions versions;
  for (u32 first = 0; first < rows_added_; ++first) {
    if (is_led_to[first]) continue;
    path.clear();
    path_rows.clear();
    for (i32 step = static_cast<i32>(first); step != StepFields::kNone;
         step = steps.next[path.back()]) {
      path.push_back(static_cast<u32>(step));
      path_rows.push_back(rows_[path.back()]);
    }
    if (shape.future) index_episode(memory, path_rows);
    size_t earlier_item = 0;
    versions.forget();
    for (size_t place = 0; place < path.size(); ++place) {
      u32& newest = newest_rows[path[place]];
      if (!newest) continue;
      const size_t ahead = std::min<size_t>(newest - 1, path.size() - 1 - place);
      const u32 row = path_rows[place];
      newest = path_rows[place + ahead];
      if (shape.kind == ItemKind::episodes) memory.steps_ahead[row] = static_cast<u32>(ahead);
      // From the rows, since the items may have been saved under another `version=`.
      if (memory.versions) memory.versions[row] = versions.of(memory, row, place - earlier_item);
      earlier_item = place;
    }
  }
}

// Makes a sequenced table's items count in their chunks. The last go first, since their cover then
// stops that of the earlier ones from spreading.
void Loader::hold_items(Caller& caller, const std::vector<u32>& newest_rows) {
  Index& index = engine_.index;
  const Memory& memory = engine_.memory;
  size_t end = rows_added_;
  engine_.in_pieces(caller, [&] {
    for (const size_t begin = end - std::min(end, kRowsAtOnce); end > begin;) {
      const size_t step = --end;
      if (!newest_rows[step]) continue;
      const Span item{rows_[step], 1};
      const u32 oldest = oldest_row(memory, item.first, memory.config.items.before);
      index.chunks.add_items({item, oldest, newest_rows[step]});
      index.pinned.add(item);
    }
    return end != 0;
  });
}

// Nobody else can see these rows. If another process adds a column meanwhile, it fills in the
// default.
void Loader::write_columns(Caller& caller, const ItemFields& fields, const std::vector<u32>& items,
                           u64 epoch) {
  Index& index = engine_.index;
  Memory& memory = engine_.memory;
  const u64 last_stamp = fields.tie_rank.empty()
                             ? items.size()
                             : *std::max_element(fields.tie_rank.begin(), fields.tie_rank.end());
  const bool has_forms =
      std::any_of(fields.form.begin(), fields.form.end(), [](u8 form) { return form; });
  const auto unusual = std::find_if(fields.priority.begin(), fields.priority.end(),
                                    [](double each) { return each != 1; });
  engine_.with_lock(caller, [&] {
    if (unusual != fields.priority.end()) index.selectors.require_column_for(&*unusual, 1);
    if (has_forms) index.require_forms();
    if (!fields.episode.empty()) index.require_episodes(0);
    engine_.header.stamps_issued = std::max(engine_.header.stamps_issued, last_stamp);
  });
  caller.let_threads_run();

  // A column that has just been added may not be accessible to this process yet.
  const bool has_priorities = memory.has(kPriorityColumn),
             has_form_column = memory.has(kFormColumn);
  const bool has_episodes = memory.has(kEpisodeColumn);
  memory.expose();
  const auto value_or = [](const auto& values, size_t i, auto otherwise) {
    return values.empty() ? otherwise : static_cast<decltype(otherwise)>(values[i]);
  };
  for (size_t i = 0; i < items.size(); ++i) {
    const u32 row = items[i];
    const Form form = value_or(fields.form, i, Form::fitting);
    memory.items[row] = {0, fields.times_sampled[i]};
    if (has_priorities) memory.priorities[row] = value_or(fields.priority, i, 1.0);
    if (has_form_column) memory.forms[row] = form;
    if (has_episodes) memory.item_episodes[row] = 0;
    if (memory.stamps) memory.stamps[row] = value_or(fields.tie_rank, i, u64{i});
    if (memory.epoch_marks)
      memory.epoch_marks[row] =
          value_or(fields.drawn_in_epoch, i, false) ? epoch_mark_of(epoch) : 0;
    if (memory.versions && !memory.chunks)
      memory.versions[row] = form == Form::foreign ? kNeverExpires : rank_of_row(memory, row);
  }
}

std::vector<KeySpan> Loader::list_spans(const ItemFields& fields,
                                        const std::vector<u32>& items) const {
  const u32 born = engine_.index.age_clock();
  std::vector<KeySpan> spans;
  for (size_t i = 0; i < items.size();) {
    const i64 key = fields.key[i];
    Span rows{items[i], 1};
    while (++i < items.size() && items[i] == rows.end() && fields.key[i] - rows.count == key)
      ++rows.count;
    spans.push_back(Order::span_after(spans.empty() ? nullptr : &spans.back(), key, rows, born));
    const u64 number = static_cast<u64>(key);
    if (spans.size() == 1 || (key ^ spans.end()[-2].first_key()) >> 40)
      note_keys(engine_.header, number - std::min(number, kNearbyKeys), number + kNearbyKeys);
  }
  return spans;
}

// Under the lock. The counts that this leaves are put right by the replacement, or by repair.
void Loader::join_episodes(const ItemFields& fields, const std::vector<u32>& items,
                           std::vector<EpisodeToken>& tokens) {
  for (size_t pair = 0; pair < fields.episode.size(); ++pair) {
    const u32 row = items[fields.episode_item.empty() ? pair : fields.episode_item[pair]];
    u32& episodes = engine_.memory.item_episodes[row];
    episodes = engine_.index.episodes.join_another(episodes, tokens[fields.episode[pair]]);
  }
}

void Loader::commit(Caller& caller, Random& random, const ItemFields& fields,
                    const StepFields& steps, const Counters& counters, u64 origin) {
  check(fields, steps);
  caller.let_threads_run();
  Index& index = engine_.index;
  const EngineConfig& config = engine_.memory.config;
  const size_t count = fields.key.size();

  std::vector<u32> items_of_steps;
  if (config.sequenced()) {
    std::vector<u32> newest_rows;
    write_steps(fields, steps, newest_rows);
    hold_items(caller, newest_rows);
    reserve_large(items_of_steps, count);
    for (const u32 step : fields.step) items_of_steps.push_back(rows_[step]);
  }
  const std::vector<u32>& items = config.sequenced() ? items_of_steps : rows_;
  write_columns(caller, fields, items, counters.epoch);

  NewContents contents{counters, list_spans(fields, items)};
  contents.counters.size = static_cast<u32>(count);
  contents.counters.inserted =
      counters.consumed + counters.evicted + counters.deleted + counters.expired + count;
  if (engine_.memory.births)
    write_births(engine_.memory.births, fields, items, contents.counters.inserted);
  if (!config.versioned) contents.counters.floor = 0;
  contents.steps = {origin, first_serial_ << row_shape.chunk_bits, rows_added_};

  const std::vector<u32>& episodes = fields.episode;
  std::vector<EpisodeToken> tokens(
      episodes.empty() ? 0 : 1 + *std::max_element(episodes.begin(), episodes.end()));
  size_t list_cells = 0;
  for (size_t pair = 1; pair < fields.episode_item.size(); ++pair)
    list_cells += fields.episode_item[pair] == fields.episode_item[pair - 1];
  engine_.with_lock(caller, [&] {
    index.require_to_replace(contents.spans.size());
    index.episodes.require(tokens.size() + list_cells);
    if (!signature_.empty()) require_row_shape();
    if (!signature_.empty() && !engine_.header.signature_bytes) {
      engine_.write_signature(signature_);
      contents.signature_bytes = static_cast<u32>(signature_.size());
    }
    join_episodes(fields, items, tokens);
    index.replace_contents(contents, random);
  });
}

void Loader::release() {
  rows_hold_.release_all();
  chunks_hold_.release_all();
}

}  // namespace shmreplay
