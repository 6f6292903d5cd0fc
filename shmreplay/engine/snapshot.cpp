#include "engine/snapshot.hpp"

namespace shmreplay {

// The index as it was. Copying it whole keeps the lock far shorter than following its links would.
struct Snapshot::Copy {
  std::vector<Item> items;
  std::vector<Order> order;
  std::vector<u64> stamps;
  std::vector<Episode> episodes;
  u8 epoch_mark;
};

void Snapshot::take(Caller& caller, Copy& copy) {
  const Memory& memory = engine_.memory;
  const u64* const used = engine_.header.used;
  for (bool taken = false; !taken;) {
    // Filled, and so faulted in, before the lock is taken.
    const size_t room = used[kSlots] + used[kSlots] / 8 + 1024;
    copy.items.resize(room);
    copy.order.resize(room);
    copy.stamps.resize(memory.stamps ? room : 0);
    copy.episodes.resize(used[kEpisodes] + used[kEpisodes] / 8 + 1024);
    pins_.prepare(room);
    taken = engine_.with_lock(caller, [&] {
      const size_t slots = used[kSlots] + 1;
      if (slots > room || used[kEpisodes] >= copy.episodes.size()) return false;
      counters = engine_.header.counters;
      finished = engine_.header.finished;
      copy.epoch_mark = engine_.index.selectors.epoch_mark();
      engine_.index.leases.require(counters.size);
      for (size_t first = 0; first < slots; first += kChunk) {
        u32 live[kChunk];
        size_t count = 0;
        for (size_t slot = first; slot < std::min(slots, first + kChunk); ++slot) {
          copy.items[slot] = memory.items[slot];
          live[count] = static_cast<u32>(slot);
          count += memory.items[slot].state == State::live;
        }
        engine_.index.pin(pins_, engine_.client(), live, count);
      }
      std::copy_n(memory.order, slots, copy.order.begin());
      if (memory.stamps) std::copy_n(memory.stamps, slots, copy.stamps.begin());
      std::copy_n(memory.episodes, used[kEpisodes] + 1, copy.episodes.begin());
      return true;
    });
  }
}

Snapshot::Snapshot(Engine& engine, Caller& caller)
    : engine_(engine), pins_(engine.index.leases, Purpose::saving) {
  caller.let_threads_run();
  Copy copy;
  take(caller, copy);
  caller.let_threads_run();

  std::vector<u32> slots, episode_numbers(copy.episodes.size());
  u32 episodes_seen = 0;
  for (u32 slot = counters.oldest; slot; slot = copy.order[slot].newer) {
    const Item& item = copy.items[slot];
    fields.key.push_back(item.key);
    fields.priority.push_back(item.priority);
    fields.times_sampled.push_back(item.times_sampled);
    fields.form.push_back(static_cast<u8>(item.form));
    fields.drawn_in_epoch.push_back(item.epoch_mark == copy.epoch_mark);
    fields.tie_rank.push_back(copy.stamps.empty() ? slots.size() : copy.stamps[slot]);
    EpisodeCounter::walk(copy.episodes.data(), copy.order[slot].episode, [&](u32 record) {
      if (!copy.episodes[record].id) return;
      if (!episode_numbers[record]) episode_numbers[record] = ++episodes_seen;
      fields.episode_item.push_back(static_cast<u32>(slots.size()));
      fields.episode.push_back(episode_numbers[record] - 1);
    });
    slots.push_back(slot);
  }
  if (engine.memory.runs) {
    number_steps(slots);
  } else {
    rows = slots;
  }

  std::vector<u32> places(copy.items.size());
  for (u32 place = 0; place < pins_.slots().size(); ++place) places[pins_.slots()[place]] = place;
  for (u32 i = 0; i < slots.size(); ++i) {
    releases_.emplace_back(engine.memory.runs ? fields.start[i] + fields.length[i] : i + 1,
                           places[slots[i]]);
  }
  if (engine.memory.runs) std::sort(releases_.begin(), releases_.end());
}

// Lists each row once, so that the steps of every item are consecutive. Pinned runs do not change.
void Snapshot::number_steps(const std::vector<u32>& slots) {
  const Memory& memory = engine_.memory;
  constexpr u32 kUnnumbered = ~u32{0};
  const size_t row_count = engine_.header.used[kRows] + 1;
  std::vector<u32> before(row_count), numbers(row_count, kUnnumbered);
  std::vector<bool> continues(row_count);
  for (const u32 slot : slots) {
    for (u32 step = 1, row = memory.runs[slot].first; step < memory.runs[slot].length; ++step) {
      continues[row] = true;
      const u32 next = memory.row_links[row].next;
      before[next] = row;
      row = next;
    }
  }
  for (const u32 slot : slots) {
    const Run& run = memory.runs[slot];
    if (numbers[run.first] == kUnnumbered) {
      u32 row = run.first;
      while (before[row]) row = before[row];
      for (; row; row = continues[row] ? memory.row_links[row].next : 0) {
        numbers[row] = static_cast<u32>(rows.size());
        rows.push_back(row);
      }
    }
    fields.start.push_back(numbers[run.first]);
    fields.length.push_back(run.length);
    fields.anchor.push_back(run.anchor);
    fields.reward.push_back(run.reward);
    fields.bootstrap_discount.push_back(run.bootstrap_discount);
  }
}

void Snapshot::release_before(size_t row_index) {
  for (; released_ < releases_.size() && releases_[released_].first <= row_index; ++released_) {
    pins_.release(releases_[released_].second);
  }
  engine_.tidy();
}

}  // namespace shmreplay
