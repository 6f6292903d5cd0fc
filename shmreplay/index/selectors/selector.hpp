#pragma once

#include <string>

#include "common/random.hpp"
#include "index/order.hpp"

namespace shmreplay {

enum Role : u32 { kSampler, kRemover };

// The priorities of new items: one each, one for all, or none, for the highest in the table.
struct Priorities {
  const double* values = nullptr;
  size_t stride = 0;

  Priorities from(size_t first) const {
    return {values ? values + first * stride : nullptr, stride};
  }
};

// What a selector may look at.
struct Candidates {
  Memory& memory;
  UndoLog& log;
  const EntrySet& live;
  const Unclaimed& unclaimed;
  const Order& order;
};

// A way of choosing among the unclaimed items, as a sampler or as a remover. All that it keeps in
// shared memory is derived from the items. Needs the table's lock.
class Selector {
 public:
  explicit Selector(const Candidates& candidates) : table_(candidates) {}
  virtual ~Selector() = default;

  // Makes up to kGroup choices, each as if it were the first. There must be a candidate.
  virtual void choose(Random& random, size_t count, u32* rows, double* probabilities) = 0;

  // Lists that many choices, as if each were removed before the next, all with probability 1.
  // False if it can tell only one at a time.
  virtual bool list_in_turn(size_t, u32*) { return false; }

  // Makes from 1 to `most` choices of different items, as that many draws in a row would. Each of
  // several has the same probability as any other item.
  virtual size_t choose_different(Random& random, size_t, u32* rows, double* probabilities) {
    choose(random, 1, rows, probabilities);
    return 1;
  }

  // As a remover: makes from 1 to `most` choices, as if each were removed before the next. It
  // may list them in any order.
  virtual size_t choose_to_remove(Random& random, size_t, u32* rows) {
    double probability;
    choose(random, 1, rows, &probability);
    return 1;
  }

  // The rest is for selectors whose traits give them something to keep.

  // Each follows a change to the candidates. The items' columns have their new values.
  virtual void add(Span, Priorities) {}
  virtual void remove(Span) {}
  virtual void update(const u32*, const double*, size_t) {}

  // A batch of that many choices begins.
  virtual void begin_batch(size_t) {}
  // In a transaction: an item that was drawn stays; the items have changed.
  virtual void note_draw(u32) {}
  virtual void settle() {}

  // To start afresh: clear(), then restore() for all live items by rising row, then
  // finish_restoring().
  virtual void clear() {}
  virtual void restore(Span) {}
  virtual void finish_restoring() {}

  virtual double total_weight() { return 0; }

  // Returns a fault or "".
  virtual std::string audit() { return ""; }

 protected:
  u64 rows_used() const { return table_.memory.header.used[kRows]; }

  const Candidates table_;
};

}  // namespace shmreplay
