#include "engine/snapshot.hpp"

#include <numeric>

#include "common/large_vectors.hpp"
#include "storage/earlier_steps.hpp"

namespace shmreplay {

namespace {

constexpr u32 kHeldParts = 4 * Lease::kEntries;
constexpr u32 kUnnumbered = static_cast<u32>(StepFields::kNone);

struct KeyedRows {
  i64 first_key;
  Span rows;
};

// Under the lock. The caller has reserved room, which is touched only as far as it is used.
void list_items(const Index& index, std::vector<KeyedRows>& listed) {
  index.order.for_each([&](i64 first_key, Span rows) { listed.push_back({first_key, rows}); });
}

std::vector<i64> keys_of(const std::vector<KeyedRows>& listed, size_t skipped, size_t count) {
  std::vector<i64> keys = large_vector<i64>(count);
  i64* next = keys.data();
  for (const auto& [first_key, rows] : listed) {
    const size_t passed = std::min<size_t>(skipped, rows.count);
    const size_t taken = std::min(count, rows.count - passed);
    std::iota(next, next + taken, first_key + static_cast<i64>(passed));
    next += taken;
    skipped -= passed;
    count -= taken;
  }
  return keys;
}

// A copy of a column that can change, as it was at the instant.
template <class Element>
class ColumnCopy {
 public:
  // Fills it, and so faults it in, before the lock is taken.
  void prepare(bool exists, size_t rows) { copy_ = large_vector<Element>(exists ? rows : 0); }
  bool exists() const { return !copy_.empty(); }

  template <class Read>
  void take(Span rows, Read read) {
    Element* __restrict const copy = copy_.data();
    for (u32 row = rows.first; copy && row < rows.end(); ++row) copy[row] = read(row);
  }

  std::vector<Element> of(const std::vector<u32>& rows) const {
    std::vector<Element> values = large_vector<Element>(exists() ? rows.size() : 0);
    for (size_t i = 0; i < values.size(); ++i) values[i] = copy_[rows[i]];
    return values;
  }

 private:
  std::vector<Element> copy_;
};

// The steps that some items reach. It takes time in proportion to the rows, however much the items
// overlap. What pinned items reach does not change, so it needs no lock.
class ReachedSteps {
 public:
  ReachedSteps(const Memory& memory, const std::vector<u32>& items, u32 row_limit,
               const LoadedSteps& loaded)
      : memory_(memory), marks_(large_vector<Mark>(row_limit)) {
    const ItemShape& shape = memory.config.items;
    // Newest first, so each walk soon meets one that has gone further.
    for (size_t i = items.size(); i-- > 0;) {
      const u32 ahead =
          memory.steps_ahead ? memory.steps_ahead[items[i]] : shape.most_steps_ahead();
      mark_from(items[i], std::min(ahead, row_limit) + 1);
    }
    if (shape.before) mark_earlier(items, shape.before);
    if (shape.kind != ItemKind::transitions) join_adjoining(loaded);
  }

  bool has(u32 row) const { return marks_[row].steps != 0; }
  u32 next(u32 row) const { return marks_[row].goes_on ? u32{memory_.links[row].row} : 0; }

 private:
  struct Mark {
    u32 steps : 31;   // the most that an item has from this row on
    u32 goes_on : 1;  // its link holds
  };

  void mark_from(u32 row, u32 steps) {
    for (; steps > marks_[row].steps; --steps) {
      const Link link = memory_.links[row];
      const bool goes_on = steps > 1 && link.leads_on();
      marks_[row] = {steps & Link::kEpisodeEnds, goes_on};
      if (!goes_on) return;
      row = link.row;
    }
  }

  // Oldest first, so each walk soon meets one that has gone further.
  void mark_earlier(const std::vector<u32>& items, u32 before) {
    std::vector<u32> gone_back(marks_.size());
    for (u32 row : items) {
      for (u32 steps = before; steps > gone_back[row]; --steps) {
        gone_back[row] = steps;
        row = step_before(memory_, row);
        if (!row) break;
        marks_[row] = {1, true};
      }
    }
  }

  void join_adjoining(const LoadedSteps& loaded) {
    for (u32 row = 1; row < marks_.size(); ++row) {
      if (!has(row) || marks_[row].goes_on) continue;
      const u32 next = memory_.links[row].row;
      marks_[row].goes_on =
          next < marks_.size() && has(next) && adjoins(memory_, loaded, row, next);
    }
  }

  const Memory& memory_;
  std::vector<Mark> marks_;  // by row
};

}  // namespace

bool adjoins(const Memory& memory, const LoadedSteps& loaded, u32 row, u32 next) {
  const u32 bits = memory.header.rows.chunk_bits;
  const auto is_loaded = [&](const Chunk& chunk) {
    return (chunk.serial << bits) - loaded.first_id < loaded.count;
  };
  if (memory.config.items.stride > memory.config.items.length) return false;
  const Chunk &own = memory.chunks[row >> bits], &other = memory.chunks[next >> bits];
  // By the forward link, since the lock is not held, and a repair clears the backward ones.
  const bool is_next_chunk =
      own.neighbour[kForward] == next >> bits && other.number == own.number + 1;
  const bool is_neighbour = &own == &other ? next == row + 1 : is_next_chunk;
  return is_neighbour || (is_loaded(own) && is_loaded(other));
}

std::vector<i64> list_keys(Engine& engine, Caller& caller, size_t most, bool newest) {
  std::vector<KeyedRows> listed;
  listed.reserve(engine.header.counters.size + kMostAdmittedTogether);
  if (listed.capacity() > kGroup * kGroup) caller.let_threads_run();
  const size_t size = engine.with_lock(caller, [&] {
    list_items(engine.index, listed);
    return engine.header.counters.size;
  });
  const size_t count = std::min(most, size);
  return keys_of(listed, newest ? size - count : 0, count);
}

Snapshot::Snapshot(Engine& engine, Caller& caller)
    : engine_(engine), hold_(engine.index.leases, Purpose::saving) {
  caller.let_threads_run();
  std::vector<u32> items = take(caller);
  const Memory& memory = engine.memory;
  if (memory.has(kFormColumn)) {
    for (const u32 row : items) fields.form.push_back(static_cast<u8>(memory.form_of(row)));
  }
  for (size_t i = 0; memory.births && i < items.size(); ++i)
    fields.age.push_back(counters.inserted - 1 - static_cast<u64>(memory.births[items[i]]));
  if (memory.config.items.kind == ItemKind::episodes) {
    for (const u32 row : items) fields.length.push_back(memory.steps_ahead[row] + 1);
  }
  if (memory.chunks) {
    number_steps(items);
  } else {
    plan_releases(items, [](u32 item) { return item; });
    rows = std::move(items);
  }
  release_before(0);
}

// Under the lock. Holding a row that has no item does no harm, so a few entries do for any table.
void Snapshot::hold_all_rows() {
  engine_.index.require_leases(Hold::leases_for(kHeldParts));
  while (row_limit_ >> entry_bits_ >= kHeldParts) ++entry_bits_;
  rows_needed_.resize(((row_limit_ - 1) >> entry_bits_) + 1);
  hold_.add(engine_.client(), rows_needed_.size(), [&](size_t entry) {
    const u32 first = static_cast<u32>(entry << entry_bits_);
    return Span{first, std::min(u32{1} << entry_bits_, row_limit_ - first)};
  });
}

// Pins the items, fills in what can change about them, and returns their rows.
std::vector<u32> Snapshot::take(Caller& caller) {
  const Memory& memory = engine_.memory;
  const Header& header = engine_.header;
  std::vector<KeyedRows> listed;
  std::vector<Episode> records;
  std::vector<EpisodeLinks> links;
  ColumnCopy<u32> times_sampled, episodes;
  ColumnCopy<double> priorities;
  ColumnCopy<u8> drawn;
  ColumnCopy<u64> stamps;
  size_t room = 0;

  const auto take_if_prepared = [&] {
    const bool is_prepared = header.used[kRows] < room &&
                             priorities.exists() == memory.has(kPriorityColumn) &&
                             episodes.exists() == memory.has(kEpisodeColumn);
    if (!is_prepared) return false;
    row_limit_ = static_cast<u32>(header.used[kRows]) + 1;
    hold_all_rows();
    counters = header.counters;
    counters.claimed = 0;
    finished = header.finished;
    loaded_steps = header.loaded_steps;
    list_items(engine_.index, listed);
    records.assign(memory.episodes, memory.episodes + header.used[kEpisodes] + 1);
    links.assign(memory.episode_links, memory.episode_links + records.size());
    const u8 mark = epoch_mark_of(counters.epoch);
    const EngineConfig config = memory.config;
    engine_.index.live.for_each_span(~u32{0}, [&](Span live) {
      times_sampled.take(live, [&](u32 row) { return config.times_sampled(memory.items[row]); });
      priorities.take(live, [&](u32 row) { return memory.priorities[row]; });
      episodes.take(live, [&](u32 row) { return memory.item_episodes[row]; });
      drawn.take(live, [&](u32 row) { return u8{memory.epoch_marks[row] == mark}; });
      stamps.take(live, [&](u32 row) { return memory.stamps[row]; });
    });
    return true;
  };
  do {
    caller.let_threads_run();
    room = header.used[kRows] + header.used[kRows] / 32 + 4096;
    listed.reserve(room);
    records.reserve(header.used[kEpisodes] + 4096);
    links.reserve(records.capacity());
    times_sampled.prepare(true, room);
    priorities.prepare(memory.has(kPriorityColumn), room);
    episodes.prepare(memory.has(kEpisodeColumn), room);
    drawn.prepare(memory.epoch_marks, room);
    stamps.prepare(memory.stamps, room);
  } while (!engine_.with_lock(caller, take_if_prepared));
  caller.let_threads_run();

  std::vector<u32> items = large_vector<u32>(counters.size);
  u32* next = items.data();
  for (const KeyedRows& each : listed) {
    std::iota(next, next + each.rows.count, each.rows.first);
    next += each.rows.count;
  }
  fields.key = keys_of(listed, 0, items.size());
  fields.times_sampled = times_sampled.of(items);
  fields.priority = priorities.of(items);
  fields.drawn_in_epoch = drawn.of(items);
  fields.tie_rank = stamps.of(items);
  list_episodes(episodes.of(items), records, links);
  return items;
}

void Snapshot::list_episodes(std::vector<u32> heads, const std::vector<Episode>& records,
                             const std::vector<EpisodeLinks>& links) {
  std::vector<u32> numbers(records.size());  // by record, from 1
  u32 episodes_seen = 0;
  const auto number_of = [&](u32 record) {
    if (!numbers[record]) numbers[record] = ++episodes_seen;
    return numbers[record] - 1;
  };
  if (std::all_of(heads.begin(), heads.end(), [&](u32 head) { return records[head].id; })) {
    for (u32& head : heads) head = number_of(head);
    fields.episode = std::move(heads);
    return;
  }
  for (u32 item = 0; item < heads.size(); ++item) {
    EpisodeCounter::walk(records.data(), links.data(), heads[item], [&](u32 record) {
      if (!records[record].id) return;
      fields.episode_item.push_back(item);
      fields.episode.push_back(number_of(record));
    });
  }
}

// Lists each row that an item reaches, once.
void Snapshot::number_steps(const std::vector<u32>& items) {
  const Memory& memory = engine_.memory;
  const u32 bits = memory.header.rows.chunk_bits, frames = memory.config.items.frame_stack;
  const ReachedSteps reached(memory, items, row_limit_, loaded_steps);
  std::vector<u32> numbers = large_vector(row_limit_, kUnnumbered);
  rows = large_vector<u32>(row_limit_);
  u32 count = 0;
  const auto number = [&](u32 row) {
    numbers[row] = count;
    rows[count++] = row;
  };

  // Serials rise along a chain, so every link leads to a later row of this order.
  std::vector<std::pair<u64, u32>> chunks;
  for (u32 row = 1; row < row_limit_; ++row) {
    if (!reached.has(row)) continue;
    chunks.emplace_back(memory.chunks[row >> bits].serial, row >> bits);
    row |= (u32{1} << bits) - 1;
  }
  std::sort(chunks.begin(), chunks.end());
  std::vector<u32> older_frames;
  const bool side_by_side = memory.header.rows.side_by_side;
  for (const auto& [serial, chunk] : chunks) {
    const Span own = memory.rows_of({chunk, 1});
    for (u32 first = own.first; first < own.end(); ++first) {
      if (!reached.has(first) || numbers[first] != kUnnumbered) continue;
      // Rows that lie side by side keep their order, and so load as they were. Any others go
      // episode by episode.
      if (side_by_side) {
        number(first);
        continue;
      }
      for (u32 row = first; row; row = reached.next(row)) {
        for (u32 frame = row; older_frames.size() + 1 < frames; older_frames.push_back(frame)) {
          frame = memory.previous[frame];
          if (!frame || numbers[frame] != kUnnumbered) break;
        }
        for (; !older_frames.empty(); older_frames.pop_back()) number(older_frames.back());
        number(row);
      }
    }
  }

  rows.resize(count);

  // Row 0, which stands for no row, has no number.
  steps.next = large_vector<i32>(count);
  steps.id = large_vector<i64>(count);
  steps.ending = large_vector<u8>(count);
  steps.previous = large_vector<i32>(frames > 1 ? count : 0);
  for (u32 step = 0; step < count; ++step) {
    const u32 row = rows[step], next = numbers[reached.next(row)];
    const Link link = memory.links[row];
    steps.next[step] = static_cast<i32>(next);
    if (link.terminates && next != kUnnumbered) steps.ending[next] = kTerminated;
    if (link.row == Link::kEpisodeEnds && !steps.ending[step]) steps.ending[step] = kTruncated;
    const u64 serial = memory.chunks[row >> bits].serial;
    steps.id[step] = static_cast<i64>(serial << bits | (row & ((u32{1} << bits) - 1)));
    if (frames == 1) continue;
    // The oldest frame that is needed may have lost the one before it, whose row is now another's.
    const u32 before = memory.previous[row];
    const bool is_same = before < row_limit_ && numbers[before] < step &&
                         memory.chunks[before >> bits].serial <= serial;
    steps.previous[step] = is_same ? static_cast<i32>(numbers[before]) : StepFields::kNone;
  }

  fields.step = large_vector<u32>(items.size());
  for (size_t i = 0; i < items.size(); ++i) fields.step[i] = numbers[items[i]];

  std::vector<u32>& last_steps = numbers;  // by step: the last that its links lead to
  for (size_t step = rows.size(); step-- > 0;) {
    const i32 next = steps.next[step];
    last_steps[step] =
        next == StepFields::kNone ? static_cast<u32>(step) : last_steps[static_cast<u32>(next)];
  }
  const u64 most_rows =
      side_by_side ? count : (u64{memory.config.items.most_steps_ahead()} + 1) * frames;
  plan_releases(items, [&](u32 item) {
    const u32 own = fields.step[item];
    return static_cast<u32>(std::min<u64>(last_steps[own], own + most_rows));
  });
}

// last_row_of(i) is a place in `rows` that none of item i's rows is above.
template <class LastRow>
void Snapshot::plan_releases(const std::vector<u32>& items, LastRow last_row_of) {
  for (u32 i = 0; i < items.size();) {
    const u32 entry = items[i] >> entry_bits_;
    u32 needed = rows_needed_[entry];
    for (; i < items.size() && items[i] >> entry_bits_ == entry; ++i)
      needed = std::max(needed, 1 + last_row_of(i));
    rows_needed_[entry] = needed;
  }
}

void Snapshot::release_before(size_t row_index) {
  for (size_t entry = 0; entry < rows_needed_.size(); ++entry) {
    if (rows_needed_[entry] <= row_index) hold_.release(entry);
  }
}

}  // namespace shmreplay
