// Where each environment of a stream stands.
#pragma once

#include <algorithm>
#include <vector>

#include "common/basics.hpp"

namespace shmreplay {

// An episode is `open` from its first step on. Before that, one that the environment began by
// itself is `restarted`, and start() may replace it.
enum class Phase : u8 { unstarted, started, restarted, open, ended };

struct Progress {
  u32 waiting = 0;  // the steps from `first` to `last`
  Phase phase = Phase::unstarted;
  bool has_item = false;          // in this episode
  bool has_unused_steps = false;  // which no window covers yet
};

struct Cursor {
  u32 first = 0;        // the row of the next item, if any step is waiting
  u32 last = 0;         // the latest row
  u32 latest_item = 0;  // its row; in a group only a guess, but for the first
  Progress progress;
};

// Neighbouring environments that stand alike, but that each is one row further on than the one
// before. Only those that the Cutter finds steady are grouped; any other is alone.
struct CursorGroup {
  u32 environment, count;
  Cursor cursor;  // of the first
  bool is_steady;

  Cursor of(u32 member) const {
    return {cursor.first + member, cursor.last + member, cursor.latest_item + member,
            cursor.progress};
  }
};

// The groups of all environments, in their order. So a vector step has work to do for each group,
// and not for each environment.
class Cursors {
 public:
  explicit Cursors(size_t environments = 0) {
    for (size_t number = 0; number < environments; ++number) append({}, 1, false);
  }

  const std::vector<CursorGroup>& groups() const { return groups_; }

  Cursor get(size_t environment) const {
    const auto lies_before = [](size_t wanted, const CursorGroup& group) {
      return wanted < group.environment;
    };
    const CursorGroup& group =
        groups_.size() == environments_
            ? groups_[environment]
            : std::upper_bound(groups_.begin(), groups_.end(), environment, lies_before)[-1];
    return group.of(static_cast<u32>(environment) - group.environment);
  }

  // For a stream whose environments are never grouped.
  Cursor& of_one_alone(size_t environment) { return groups_[environment].cursor; }

  void clear() {
    groups_.clear();
    environments_ = 0;
  }

  // Adds that many more environments, of which the first stands at the cursor.
  void append(const Cursor& cursor, u32 count, bool is_steady) {
    if (is_steady && continues_last_group(cursor)) {
      groups_.back().count += count;
    } else {
      groups_.push_back({environments_, count, cursor, is_steady});
    }
    environments_ += count;
  }

 private:
  bool continues_last_group(const Cursor& cursor) const {
    if (groups_.empty() || !groups_.back().is_steady) return false;
    const Cursor next = groups_.back().of(groups_.back().count);
    return next.first == cursor.first && next.last == cursor.last;
  }

  std::vector<CursorGroup> groups_;
  u32 environments_ = 0;
};

}  // namespace shmreplay
