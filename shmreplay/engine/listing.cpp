#include "engine/listing.hpp"

namespace shmreplay {
namespace {

constexpr size_t kItemsAtOnce = 1 << 15;

}  // namespace

// Pieces grow if writers keep ahead of the listing, which therefore always ends.
void Listing::reserve() {
  const size_t size = engine_.header.counters.size;
  const bool is_outrun = visited_ > 2 * size + kItemsAtOnce;
  piece_ = is_outrun ? std::min(2 * piece_, size + kItemsAtOnce) : kItemsAtOnce;
  const size_t next_piece = std::min(piece_, size + kGroup);
  if (slots.size() + next_piece > slots.capacity()) {
    const size_t room = std::max(size, slots.size()) + size / 4 + next_piece;
    slots.reserve(room);
    keys.reserve(room);
    if (pins_) pins_->prepare(room - slots.size());
  }
  if (pins_) pins_->prepare(next_piece);
}

// The links of an item that has left lead nowhere. Returns whether the last one listed is live.
bool Listing::forget_departed_newest(size_t most) {
  const Index& index = engine_.index;
  for (size_t forgotten = 0; !slots.empty() && forgotten < most; ++forgotten) {
    const u32 slot = slots.back();
    if (index.live.contains(slot) && index.memory.items[slot].key == keys.back()) return true;
    slots.pop_back();
    keys.pop_back();
  }
  return slots.empty();
}

// Under the lock. Returns whether it has reached the newest item.
bool Listing::advance() {
  Index& index = engine_.index;
  const Header& header = engine_.header;
  if (replacements_ != header.replacements) {  // a load can bring the same keys in another order
    replacements_ = header.replacements;
    slots.clear();
    keys.clear();
  }
  if (!forget_departed_newest(piece_)) return false;
  const size_t most = std::min<size_t>(piece_, header.counters.size);
  const Order* const order = index.memory.order;
  const size_t first = slots.size();
  u32 slot = slots.empty() ? header.counters.oldest : order[slots.back()].newer;
  for (; slot && slots.size() < first + most; slot = order[slot].newer) {
    slots.push_back(slot);
    keys.push_back(index.memory.items[slot].key);
  }
  try {
    if (pins_) index.leases.require_pins(slots.size() - first);
  } catch (const Shortfall&) {
    slots.resize(first);
    keys.resize(first);
    throw;
  }
  if (pins_) index.pin(*pins_, engine_.client(), slots.data() + first, slots.size() - first);
  visited_ += slots.size() - first;
  return slot == 0;
}

// Of the items that were seen in one slot, only the last can be the one that is live there.
void Listing::drop_departed() {
  size_t kept = slots.size();
  for (size_t i = slots.size(); i-- > 0;) {
    u64& word = live_words_[slots[i] / 64];
    const u64 bit = u64{1} << slots[i] % 64;
    if (!(word & bit)) continue;
    word &= ~bit;
    --kept;
    slots[kept] = slots[i];
    keys[kept] = keys[i];
  }
  slots.erase(slots.begin(), slots.begin() + static_cast<std::ptrdiff_t>(kept));
  keys.erase(keys.begin(), keys.begin() + static_cast<std::ptrdiff_t>(kept));
}

std::vector<i64> list_keys(Engine& engine, Caller& caller) {
  Listing listing(engine);
  listing.run(caller, [] {}, [] { return true; });
  return std::move(listing.keys);
}

std::vector<i64> list_some_keys(Engine& engine, Caller& caller, size_t limit, bool newest) {
  std::vector<i64> keys;
  if (limit > kItemsAtOnce) {
    keys = list_keys(engine, caller);
    const auto excess = static_cast<std::ptrdiff_t>(keys.size() - std::min(limit, keys.size()));
    if (newest) keys.erase(keys.begin(), keys.begin() + excess);
    keys.resize(std::min(limit, keys.size()));
    return keys;
  }
  keys.reserve(limit);
  engine.with_lock(caller, [&] {
    const Memory& memory = engine.memory;
    u32 slot = newest ? memory.header.counters.newest : memory.header.counters.oldest;
    while (slot && keys.size() < limit) {
      keys.push_back(memory.items[slot].key);
      slot = newest ? memory.order[slot].older : memory.order[slot].newer;
    }
  });
  if (newest) std::reverse(keys.begin(), keys.end());
  return keys;
}

}  // namespace shmreplay
