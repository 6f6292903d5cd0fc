// Listing a table's items, oldest first, without holding its lock for long.
#pragma once

#include "engine/engine.hpp"

namespace shmreplay {

// Follows the order of insertion piece by piece, while the table is in use, until it has caught up
// with the newest item. Items never change their order, so what it has then seen, less what has
// left, is the table at that instant.
class Listing {
 public:
  // With `pins`, it pins each item that it sees.
  explicit Listing(Engine& engine, Pins* pins = nullptr) : engine_(engine), pins_(pins) {}

  // Runs at_the_instant() in the hold that reaches the newest item. If that returns false, it runs
  // prepare() without the lock and tries again.
  template <class Prepare, class AtTheInstant>
  void run(Caller& caller, Prepare prepare, AtTheInstant at_the_instant) {
    const auto piece = [&] {
      if (!advance()) return false;
      live_words_.assign(engine_.index.live.words(),
                         engine_.index.live.words() + engine_.index.live.word_count());
      return at_the_instant();
    };
    while (true) {
      reserve();
      prepare();
      if (engine_.with_lock(caller, piece)) break;
      engine_.between_pieces(caller);
    }
    drop_departed();
  }

  std::vector<u32> slots;
  std::vector<i64> keys;

 private:
  void reserve();
  bool forget_departed_newest(size_t most);
  bool advance();
  void drop_departed();

  Engine& engine_;
  Pins* const pins_;
  u64 replacements_ = 0;
  size_t piece_ = 0;
  u64 visited_ = 0;
  std::vector<u64> live_words_;
};

std::vector<i64> list_keys(Engine& engine, Caller& caller);
// The oldest or the newest `limit` keys, oldest first.
std::vector<i64> list_some_keys(Engine& engine, Caller& caller, size_t limit, bool newest);

}  // namespace shmreplay
