// How items are sampled and looked up.
#include "index/index.hpp"

namespace shmreplay {

namespace {

// A batch's first rows come from memory while its draws are counted. More would hold that up.
constexpr size_t kRowsFetchedEarly = 40;

}  // namespace

void Index::refuse_foreign_item() {
  fail(Fault::signature, "the table holds an item that does not fit its signature (it was written ",
       "without validation, or with a time axis); read it with Client.sample or a dataset");
}

// Gives the keys and priorities of live items, as those of the batch from `first` on.
void Index::describe(const u32* rows, size_t count, size_t first, const Infos& infos) const {
  i64* __restrict const keys = infos.key + first;
  const KeySpan* const spans = memory.spans;
  const Item* const items = items_;
  for (size_t i = 0; i < count; ++i) keys[i] = spans[items[rows[i]].span].key_of_row_0 + rows[i];
  double* __restrict const priorities = infos.priority + first;
  if (!memory.has(kPriorityColumn)) return fill(priorities, count, 1.0);
  for (size_t i = 0; i < count; ++i) priorities[i] = memory.priorities[rows[i]];
}

// Counts and describes draws, as those of the batch from `first` on.
void Index::count_samples(const u32* drawn, size_t count, size_t first, const Infos& infos) {
  Item* const items = items_;
  log.remember_each(count, [&](size_t i) -> u32& { return items[drawn[i]].times_drawn; });
  i32* const times_sampled = infos.times_sampled + first;
  // Where items are sampled once, their earlier draws are claims that were abandoned.
  const u32 most = memory.config.max_times_sampled == 1 ? 1 : kMostDrawsOfAnItem;
  u64 never_sampled = 0;
  for (size_t i = 0; i < count; ++i) {
    Item& item = items[drawn[i]];
    const u32 times = std::min(item.times_drawn + 1, most);
    never_sampled += times == 1;
    item.times_drawn = times;
    times_sampled[i] = static_cast<i32>(times);
    crash_point();
  }
  describe(drawn, count, first, infos);
  fill(infos.table_size + first, count, i64{unclaimed.size()});
  counters_.unique_sampled += never_sampled;
  counters_.sampled += count;
}

void Index::draw(size_t count, bool fitting_only, Random& random, const Infos& infos, Pins& pins,
                 u32 client) {
  const u32 most = memory.config.max_times_sampled;
  if (most && !blobs.arena.empty()) collect_if_due(count, 0);
  require_leases(Hold::leases_for(count));
  Selector& sampler = *selectors.sampler;
  const bool independent = !most && !traits_of(memory.config.sampler.kind).has_epochs;
  fitting_only = fitting_only && derived_.foreign;
  // Meeting such an item late in a batch would leave the draws before it counted, or consumed.
  if (fitting_only && count > (independent ? kGroup : 1)) refuse_foreign_item();

  sampler.begin_batch(count);
  for (size_t first = 0; first < count; first += kGroup) {
    const size_t group = std::min<size_t>(kGroup, count - first);
    u32 drawn[kGroup];
    const bool in_turn = most == 1 && sampler.list_in_turn(group, drawn);
    // Where draws depend on each other, only some can be chosen ahead.
    size_t chosen = group;
    if (independent) {
      sampler.choose(random, group, drawn, infos.probability + first);
    } else if (!in_turn) {
      chosen = sampler.choose_different(random, group, drawn, infos.probability + first);
    }
    for (size_t i = 0; i < chosen; ++i) fetch_to_write(items_ + drawn[i]);
    for (size_t i = 0; memory.has(kPriorityColumn) && i < chosen; ++i)
      fetch_ahead(memory.priorities + drawn[i]);
    if (first == 0) fetch_rows(memory.row_array(), drawn, std::min(chosen, kRowsFetchedEarly));
    for (size_t i = 0; fitting_only && i < chosen; ++i) {
      if (memory.forms[drawn[i]] == Form::foreign) refuse_foreign_item();
    }

    const Transaction transaction(header);
    if (independent) {
      count_samples(drawn, group, first, infos);
    } else if (in_turn) {
      count_samples(drawn, group, first, infos);
      for (size_t i = 0; i < group; ++i) {
        infos.probability[first + i] = 1;
        infos.table_size[first + i] -= static_cast<i64>(i);
      }
      remove_each(drawn, group);
      counters_.consumed += group;
    } else {
      draw_in_rounds(group, chosen, random, drawn, first, infos);
    }
    transaction.commit();  // The sample's commit: a kill before this line undoes these draws.
    pins.add(client, drawn, group);
    if (most != 1) order.remember(infos.key + first, drawn, group);
  }
}

// Draws of which each changes what the next can choose. The first `chosen` have been chosen.
void Index::draw_in_rounds(size_t count, size_t chosen, Random& random, u32* drawn, size_t first,
                           const Infos& infos) {
  const u32 most = memory.config.max_times_sampled;
  Selector& sampler = *selectors.sampler;
  for (size_t done = 0; done < count; done += chosen) {
    u32* const rows = drawn + done;
    double* const probabilities = infos.probability + first + done;
    if (done) chosen = sampler.choose_different(random, count - done, rows, probabilities);
    for (size_t i = 0; memory.by_draws_left && i < chosen; ++i) count_items({rows[i], 1}, -1);
    count_samples(rows, chosen, first + done, infos);
    for (size_t i = 0; i < chosen; ++i) {
      if (memory.by_draws_left) count_items({rows[i], 1}, +1);
      if (i && most) {  // the table may have shrunk
        infos.table_size[first + done + i] = unclaimed.size();
        probabilities[i] = 1.0 / unclaimed.size();
      }
      if (most && items_[rows[i]].times_drawn >= most) {
        remove({rows[i], 1});
        ++counters_.consumed;
      } else {
        sampler.note_draw(rows[i]);
      }
    }
    selectors.settle();
  }
}

void Index::look_up(const i64* keys, size_t count, bool fitting_only, const Infos& infos,
                    Pins& pins, u32 client) {
  require_leases(Hold::leases_for(count));
  for (size_t done = 0; done < count; done += kGroup) {
    const size_t group = std::min<size_t>(kGroup, count - done);
    u32 found[kGroup];
    order.find(keys + done, group, found);
    const size_t live_keys = static_cast<size_t>(std::remove(found, found + group, 0u) - found);
    const size_t first = pins.rows().size();
    describe(found, live_keys, first, infos);
    for (size_t i = 0; i < live_keys; ++i) {
      if (fitting_only && memory.form_of(found[i]) == Form::foreign) refuse_foreign_item();
      const u32 times_sampled = memory.config.times_sampled(items_[found[i]]);
      infos.probability[first + i] = 1;
      infos.table_size[first + i] = counters_.size;
      infos.times_sampled[first + i] = static_cast<i32>(times_sampled);
    }
    pins.add_merged(client, found, live_keys);
  }
}

}  // namespace shmreplay
