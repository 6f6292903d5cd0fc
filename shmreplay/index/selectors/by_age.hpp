#pragma once

#include "index/selectors/selector.hpp"

namespace shmreplay {

// Fifo, and with kBackward, Lifo.
class AgeSelector final : public Selector {
 public:
  AgeSelector(const Candidates& candidates, Direction direction)
      : Selector(candidates), direction_(direction) {}

  void choose(Random&, size_t count, u32* rows, double* probabilities) override {
    list_in_turn(1, rows);
    std::fill_n(rows + 1, count - 1, rows[0]);
    std::fill_n(probabilities, count, 1.0);
  }

  bool list_in_turn(size_t count, u32* rows) override {
    table_.order.list_unclaimed(direction_, count, rows);
    return true;
  }

  size_t choose_to_remove(Random&, size_t most, u32* rows) override {
    list_in_turn(most, rows);
    if (direction_ == kBackward) std::reverse(rows, rows + most);  // so that neighbours go together
    return most;
  }

 private:
  const Direction direction_;
};

}  // namespace shmreplay
