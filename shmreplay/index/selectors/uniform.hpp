#pragma once

#include "index/selectors/selector.hpp"

namespace shmreplay {

// Tries rows at random until it meets a candidate.
class UniformSelector : public Selector {
 public:
  using Selector::Selector;

  void choose(Random& random, size_t count, u32* rows, double* probabilities) override {
    const Unclaimed& unclaimed = table_.unclaimed;
    const u32 last_live = table_.memory.header.derived.last_live;
    fill(probabilities, count, 1.0 / unclaimed.size());
    if (unclaimed.size() < last_live / kMostTries) {
      for (size_t i = 0; i < count; ++i) rows[i] = unclaimed.nth(random.below(unclaimed.size()));
      return;
    }
    Random numbers = random;  // a copy stays in a register
    const auto try_rows = [&](auto is_candidate) {
      for (size_t found = 0; found < count;) {
        const u32 row = 1 + numbers.below(last_live);
        rows[found] = row;
        found += is_candidate(row);
      }
    };
    if (unclaimed.is_all()) {
      try_rows([words = table_.live.words()](u32 row) { return words[row / 64] >> row % 64 & 1; });
    } else {
      try_rows([&](u32 row) { return unclaimed.contains(row); });
    }
    random = numbers;
    if (count == 1) fetch_for_removals(numbers, last_live);
  }

 private:
  // Single choices are mostly removed, which looks at the item and then at its span. The numbers
  // that come next tell which those will be.
  void fetch_for_removals(Random numbers, u32 last_live) const {
    const Memory& memory = table_.memory;
    u32 rows[4];
    for (u32& row : rows) row = 1 + numbers.below(last_live);
    fetch_ahead(memory.items + rows[3]);
    if (table_.live.contains(rows[1])) fetch_to_write(memory.spans + memory.items[rows[1]].span);
  }

  static constexpr u32 kMostTries = 64;  // on average; counting through the live set beats more
};

}  // namespace shmreplay
