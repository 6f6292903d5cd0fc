// Reading a sequenced table piece by piece, with nothing held between the pieces.
#pragma once

#include "engine/engine.hpp"

namespace shmreplay {

// Items that follow each other in the order of insertion, newest first.
struct OlderItems {
  std::vector<i64> keys;
  std::vector<u32> episodes;
};

// Lists up to `most` items that are older than the last live one of `listed`, or with none listed
// the newest. It takes the lock once. Returns nothing if all that were listed have left.
std::optional<OlderItems> list_older(Engine& engine, Caller& caller, const std::vector<i64>& listed,
                                     size_t most);

// Pins the live ones among some keys, and tells where their steps lie. A step's id is unique in the
// table, and ids rise along a stream, though not one by one. A place counts the rows of an item's
// run.
class HeldItems {
 public:
  HeldItems(Engine& engine, Caller& caller, const std::vector<i64>& wanted);

  const std::vector<u32>& slots() const { return pins_.slots(); }
  // The id of each item's step at places[i].
  std::vector<i64> step_ids(const std::vector<i64>& places) const;
  // Lists each item's rows from the id lowest_ids[i] on, up to last_places[i], and counts them.
  void list_rows(const std::vector<i64>& lowest_ids, const std::vector<i64>& last_places,
                 std::vector<u32>& rows, std::vector<i64>& counts) const;
  void release() { pins_.release_all(); }

  std::vector<i64> keys;  // of the pinned items

 private:
  void check_places(const std::vector<i64>& places) const;

  Engine& engine_;
  Pins pins_;
};

}  // namespace shmreplay
