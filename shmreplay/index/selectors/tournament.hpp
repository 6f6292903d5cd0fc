#pragma once

#include <array>

#include "index/selectors/selector.hpp"

namespace shmreplay {

// A MinHeap or MaxHeap, kept as a knockout of eight to a round, so that no item ever moves.
// Ties go to the item least recently inserted or updated.
class Tournament final : public Selector {
 public:
  Tournament(const Candidates& candidates, Role role, bool highest_wins)
      : Selector(candidates),
        levels_(candidates.memory.heap_nodes[role]),
        priorities_(candidates.memory.priorities),
        stamps_(candidates.memory.stamps),
        sign_(highest_wins ? 1 : -1) {}

  void choose(Random&, size_t count, u32* rows, double* probabilities) override {
    std::fill_n(rows, count, best_of(levels_.level[levels_.count - 1]).row);
    std::fill_n(probabilities, count, 1.0);
  }

  // The winner often has equals that came with it, and no stamp can lie between theirs.
  size_t choose_to_remove(Random&, size_t most, u32* rows) override {
    const u32 winner = rows[0] = best_of(levels_.level[levels_.count - 1]).row;
    size_t count = 1;
    const auto follows = [&](u32 row) {
      return row <= rows_used() && count < most && table_.unclaimed.contains(row) &&
             priorities_[row] == priorities_[winner] && stamps_[row] == stamps_[row - 1] + 1;
    };
    for (u32 row = winner + 1; follows(row); ++row) rows[count++] = row;
    return count >= std::min<size_t>(most, 8) ? count : list_strongest(most, rows);
  }

  // A newcomer goes up for as long as it wins.
  void add(Span rows, Priorities) override {
    for (u32 row = rows.first; row < rows.end(); ++row) {
      const HeapNode newcomer = node_of(row);
      for (u32 level = 0, node = row / 8; level < levels_.count; ++level, node /= 8) {
        HeapNode& stored = levels_.level[level][node];
        if (strength(stored) > strength(newcomer)) break;
        stored = newcomer;
      }
    }
  }

  void remove(Span rows) override {
    for (u32 group = rows.first / 8; group <= rows.last() / 8; ++group) replay(group);
  }

  void update(const u32* rows, const double*, size_t count) override {
    for (size_t i = 0; i < count; ++i) replay(rows[i] / 8);
  }

  void finish_restoring() override {
    for (u32 level = 0; level < levels_.count; ++level) {
      for (u32 node = 0; node <= rows_used() >> 3 * (level + 1); ++node)
        levels_.level[level][node] = play(level, node);
    }
  }

  std::string audit() override {
    for (u32 level = 0; level < levels_.count; ++level) {
      for (u32 node = 0; node <= rows_used() >> 3 * (level + 1); ++node) {
        if (!is_same(play(level, node), levels_.level[level][node])) return "wrong heap";
      }
    }
    return "";
  }

 private:
  __extension__ using Strength = unsigned __int128;

  // One integer, so that a round has no branch. It is 0 for a node that has no item.
  static Strength strength(const HeapNode& node) {
    return Strength{node.score} << 64 | node.seniority;
  }

  static bool is_same(const HeapNode& one, const HeapNode& other) {
    return strength(one) == strength(other) && one.row == other.row;
  }

  HeapNode node_of(u32 row) const {
    const double score = sign_ * priorities_[row] + 0.0;  // which makes 0.0 of -0.0
    u64 bits;
    std::memcpy(&bits, &score, sizeof bits);
    const u64 sign_bit = u64{1} << 63;
    const u64 if_negative = static_cast<u64>(static_cast<i64>(bits) >> 63);
    return {bits ^ (if_negative | sign_bit), ~stamps_[row], row};  // ordered as the floats are
  }

  static const HeapNode& best_of(const HeapNode* group) {
    const auto better = [=](size_t one, size_t other) {
      const size_t other_wins = strength(group[other]) > strength(group[one]);
      return one + ((other - one) & -other_wins);
    };
    return group[better(better(better(0, 1), better(2, 3)), better(better(4, 5), better(6, 7)))];
  }

  // The eight that a node chooses from. At level 0 they are made in `items`.
  const HeapNode* players(u32 level, u32 node, HeapNode (&items)[8]) const {
    if (level) return levels_.level[level - 1] + u64{8} * node;
    const u32 first = 8 * node;
    std::fill_n(items, 8, HeapNode{});
    for_each_bit(table_.unclaimed.word(first / 64) >> first % 64 & 0xff,
                 [&](u32 i) { items[i] = node_of(first + i); });
    return items;
  }

  HeapNode play(u32 level, u32 node) const {
    HeapNode items[8];
    return best_of(players(level, node, items));
  }

  void fetch_players(u32 level, u32 node) const {
    if (level) return fetch_to_write(levels_.level[level - 1] + u64{8} * node, sizeof(HeapNode[8]));
    fetch_ahead(priorities_ + u64{8} * node);
    fetch_ahead(stamps_ + u64{8} * node);
  }

  // Lists the strongest items, by row. The n strongest lie under the n strongest nodes of each
  // level, so the search goes down level by level, and its cache misses overlap.
  size_t list_strongest(size_t most, u32* rows) {
    const auto is_stronger = [](const HeapNode& one, const HeapNode& other) {
      return strength(one) > strength(other);
    };
    Strength weakest = 1;  // that can still be among them
    size_t count = 1;
    rows[0] = 0;  // the nodes that are left; at first, the root
    for (u32 level = levels_.count + 1; level-- > 0;) {
      size_t found = 0;
      for (size_t i = 0; i < count; ++i) fetch_players(level, rows[i]);
      for (size_t i = 0; i < count; ++i) {
        HeapNode items[8];
        const HeapNode* const group = players(level, rows[i], items);
        for (u32 place = 0; place < 8; ++place) {
          finalists_[found] = group[place];
          found += strength(group[place]) >= weakest;
        }
      }
      count = std::min(found, most);
      const auto first = finalists_.begin();
      if (found >= most) {
        std::nth_element(first, first + count - 1, first + found, is_stronger);
        weakest = strength(finalists_[count - 1]);
      }
      for (size_t i = 0; i < count; ++i) rows[i] = finalists_[i].row >> 3 * level;
    }
    std::sort(rows, rows + count);
    return count;
  }

  // After an item of those eight rows has gone, or its priority or stamp has changed.
  void replay(u32 node) {
    for (u32 level = 0; level < levels_.count; ++level, node /= 8) {
      const HeapNode winner = play(level, node);
      HeapNode& stored = levels_.level[level][node];
      if (is_same(winner, stored)) return;
      stored = winner;
    }
  }

  const Levels<HeapNode> levels_;
  const double* const priorities_;
  const u64* const stamps_;
  const double sign_;
  std::array<HeapNode, 8 * kGroup> finalists_;
};

}  // namespace shmreplay
