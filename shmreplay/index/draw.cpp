// How items are sampled and looked up.
#include <limits>

#include "index/index.hpp"
#include "storage/transaction.hpp"

namespace shmreplay {
namespace {

constexpr u32 kMostSamplesCounted = std::numeric_limits<i32>::max();

[[noreturn]] void refuse_foreign_item() {
  fail(Fault::signature, "the table holds an item that does not fit its signature (it was written ",
       "without validation, or with a time axis); read it with Client.sample or a dataset");
}

void describe(const Item& item, u32 table_size, size_t index, const Infos& infos) {
  infos.key[index] = item.key;
  infos.table_size[index] = table_size;
  infos.priority[index] = item.priority;
  infos.times_sampled[index] = static_cast<i32>(item.times_sampled);
}

}  // namespace

void Index::count_sample(u32 slot, size_t index, const Infos& infos) {
  Item& item = items_[slot];
  counters_.unique_sampled += item.times_sampled == 0;
  log.set(item.times_sampled, std::min(item.times_sampled + 1, kMostSamplesCounted));
  ++item.pins;
  describe(item, counters_.size, index, infos);
}

void Index::draw(size_t count, bool fitting_only, Random& random, const Infos& infos, Pins& pins,
                 u32 client) {
  leases.require(count);
  fitting_only = fitting_only && derived_.foreign;
  if (memory.config.max_times_sampled ||
      memory.config.sampler.kind == SelectorKind::without_replacement) {
    draw_one_by_one(count, fitting_only, random, infos, pins, client);
  } else {
    draw_independently(count, fitting_only, random, infos, pins, client);
  }
}

void Index::draw_independently(size_t count, bool fitting_only, Random& random, const Infos& infos,
                               Pins& pins, u32 client) {
  if (fitting_only && count > kChunk) refuse_foreign_item();  // rather than after counting a part
  for (size_t first = 0; first < count; first += kChunk) {
    const size_t chunk = std::min<size_t>(kChunk, count - first);
    u32 slots[kChunk];
    selectors.choose_many(random, chunk, slots, infos.probability + first);
    for (size_t i = 0; i < chunk; ++i) fetch_ahead(items_ + slots[i]);
    for (size_t i = 0; fitting_only && i < chunk; ++i) {
      if (items_[slots[i]].form == Form::foreign) refuse_foreign_item();
    }
    const Transaction transaction(header);
    for (size_t i = 0; i < chunk; ++i) count_sample(slots[i], first + i, infos);
    counters_.sampled += chunk;
    pins.add(client, slots, chunk);
  }
}

void Index::draw_one_by_one(size_t count, bool fitting_only, Random& random, const Infos& infos,
                            Pins& pins, u32 client) {
  u32 next = selectors.choose(kSampler, random, infos.probability[0]);
  // Meeting such an item later in the batch would lose those already consumed.
  if (fitting_only && (count > 1 || items_[next].form == Form::foreign)) refuse_foreign_item();
  const u32 most = memory.config.max_times_sampled;
  const bool by_epoch = memory.config.sampler.kind == SelectorKind::without_replacement;
  for (size_t first = 0; first < count; first += kChunk) {
    const size_t chunk = std::min<size_t>(kChunk, count - first);
    u32 slots[kChunk];
    const Transaction transaction(header);
    for (size_t i = 0, index = first; i < chunk; ++i, ++index) {
      if (index) next = selectors.choose(kSampler, random, infos.probability[index]);
      Item& item = items_[slots[i] = next];
      count_item(item, -1);
      count_sample(next, index, infos);
      count_item(item, +1);
      ++counters_.sampled;
      if (most && item.times_sampled >= most) {
        remove(next);
        ++counters_.consumed;
      } else if (by_epoch) {
        log.set(item.epoch_mark, selectors.epoch_mark());
        selectors.move_to_drawn(next);
      }
      selectors.end_epoch_if_done();
    }
    pins.add(client, slots, chunk);
  }
}

void Index::look_up(const i64* keys, size_t count, bool fitting_only, const Infos& infos,
                    Pins& pins, u32 client) {
  leases.require(count);
  for (size_t i = 0; i < count; ++i) {
    const u32 slot = key_map.find(keys[i]);
    if (!slot) continue;
    if (fitting_only && items_[slot].form == Form::foreign) refuse_foreign_item();
    const size_t index = pins.slots().size();
    describe(items_[slot], counters_.size, index, infos);
    infos.probability[index] = 1;
    pin(pins, client, &slot, 1);
  }
}

}  // namespace shmreplay
