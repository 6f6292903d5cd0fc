// How items are sampled and looked up.
#include "index/index.hpp"
#include "storage/transaction.hpp"

namespace shmreplay {

void Index::refuse_foreign_item() {
  fail(Fault::signature, "the table holds an item that does not fit its signature (it was written ",
       "without validation, or with a time axis); read it with Client.sample or a dataset");
}

// In a transaction: counts, pins and describes draws, as those of the batch from `first` on.
void Index::count_samples(const u32* drawn, size_t count, size_t first, const Infos& infos) {
  Item* const items = items_;
  log.remember_each(count, [&](size_t i) -> u32& { return items[drawn[i]].times_drawn; });
  i64* const keys = infos.key + first;
  double* const priorities = infos.priority + first;
  i32* const times_sampled = infos.times_sampled + first;
  // Where items are sampled once, their earlier draws are claims that were abandoned.
  const u32 most = memory.config.max_times_sampled == 1 ? 1 : kMostDrawsOfAnItem;
  u64 never_sampled = 0;
  for (size_t i = 0; i < count; ++i) {
    Item& item = items[drawn[i]];
    const u32 times = std::min(item.times_drawn + 1, most);
    never_sampled += times == 1;
    item.times_drawn = times;
    ++item.pins;
    keys[i] = item.key;
    priorities[i] = item.priority;
    times_sampled[i] = static_cast<i32>(times);
    crash_point();
  }
  std::fill_n(infos.table_size + first, count, counters_.size - counters_.claimed);
  counters_.unique_sampled += never_sampled;
  counters_.sampled += count;
}

void Index::draw(size_t count, bool fitting_only, Random& random, const Infos& infos, Pins& pins,
                 u32 client) {
  leases.require_pins(count);
  const u32 most = memory.config.max_times_sampled;
  const SelectorKind sampler = memory.config.sampler.kind;
  const bool independent = !most && sampler != SelectorKind::without_replacement;
  fitting_only = fitting_only && derived_.foreign;
  // Meeting such an item late in a batch would leave the draws before it counted, or consumed.
  if (fitting_only && count > (independent ? kGroup : 1)) refuse_foreign_item();
  for (size_t first = 0; first < count; first += kGroup) {
    const size_t group = std::min<size_t>(kGroup, count - first);
    u32 drawn[kGroup];
    // Where draws depend on each other, only the first can be chosen ahead.
    const size_t chosen = independent ? group : 1;
    selectors.choose_many(random, chosen, drawn, infos.probability + first);
    for (size_t i = 0; i < chosen; ++i) fetch_to_write(items_ + drawn[i]);
    for (size_t i = 0; memory.runs && i < chosen; ++i) fetch_ahead(memory.runs + drawn[i]);
    for (size_t i = 0; fitting_only && i < chosen; ++i) {
      if (items_[drawn[i]].form == Form::foreign) refuse_foreign_item();
    }
    const Transaction transaction(header);
    if (independent) {
      count_samples(drawn, group, first, infos);
    } else if (most == 1 && sampler == SelectorKind::fifo && !counters_.claimed) {
      consume_oldest(group, drawn, first, infos);
    } else {
      draw_one_by_one(group, random, drawn, first, infos);
    }
    transaction.commit();  // The sample's commit: a kill before this line undoes these draws.
    pins.add(client, drawn, group);
  }
}

// A queue's draws, which take the oldest items as spans.
void Index::consume_oldest(size_t count, u32* drawn, size_t first, const Infos& infos) {
  for (size_t i = 1; i < count; ++i) drawn[i] = order_[drawn[i - 1]].newer;
  count_samples(drawn, count, first, infos);
  for (size_t i = 0; i < count; ++i) {
    infos.probability[first + i] = 1;
    infos.table_size[first + i] -= static_cast<i64>(i);
  }
  remove_oldest(static_cast<u32>(count));
  counters_.consumed += count;
}

// Draws of which each changes what the next can choose. The first has been chosen.
void Index::draw_one_by_one(size_t count, Random& random, u32* drawn, size_t first,
                            const Infos& infos) {
  const u32 most = memory.config.max_times_sampled;
  const bool by_epoch = memory.config.sampler.kind == SelectorKind::without_replacement;
  for (size_t i = 0; i < count; ++i) {
    if (i) drawn[i] = selectors.choose(kSampler, random, infos.probability[first + i]);
    const u32 slot = drawn[i];
    count_items({slot, 1}, -1);
    count_samples(&slot, 1, first + i, infos);
    count_items({slot, 1}, +1);
    if (most && items_[slot].times_drawn >= most) {
      remove({slot, 1});
      ++counters_.consumed;
    } else if (by_epoch) {
      log.set(items_[slot].epoch_mark, selectors.epoch_mark());
      selectors.move_to_drawn(slot);
    }
    selectors.end_epoch_if_done();
  }
}

void Index::pin(Pins& pins, u32 client, const u32* pinned, size_t count) {
  for (size_t i = 0; i < count; ++i) ++items_[pinned[i]].pins;
  pins.add(client, pinned, count);
}

void Index::look_up(const i64* keys, size_t count, bool fitting_only, const Infos& infos,
                    Pins& pins, u32 client) {
  leases.require_pins(count);
  for (size_t first = 0; first < count; first += kGroup) {
    const size_t group = std::min<size_t>(kGroup, count - first);
    u32 found[kGroup];
    key_map.find(keys + first, group, found);
    const size_t live_keys = static_cast<size_t>(std::remove(found, found + group, 0u) - found);
    for (size_t i = 0; i < live_keys; ++i) {
      const Item& item = items_[found[i]];
      if (fitting_only && item.form == Form::foreign) refuse_foreign_item();
      const size_t place = pins.slots().size() + i;
      infos.key[place] = item.key;
      infos.probability[place] = 1;
      infos.table_size[place] = counters_.size;
      infos.priority[place] = item.priority;
      infos.times_sampled[place] = static_cast<i32>(memory.config.times_sampled(item));
    }
    pin(pins, client, found, live_keys);
  }
}

}  // namespace shmreplay
