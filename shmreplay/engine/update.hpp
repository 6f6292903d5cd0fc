// Changing and removing items that are in a table.
#pragma once

#include "engine/engine.hpp"

namespace shmreplay {

// Deletes some keys, and then gives others their priorities, which the caller has checked. Returns
// how many keys were live. A long call goes in pieces, so an error may leave a prefix done.
size_t mutate(Engine& engine, Caller& caller, const std::vector<i64>& deleted,
              const std::vector<i64>& updated, const std::vector<double>& priorities);

// Sets the floor, and removes the unclaimed items whose version is below it. Returns how many. If
// it throws after setting the floor, the coordinator removes the rest.
size_t expire(Engine& engine, Caller& caller, i64 below);

// Removes every item at once, zeroes the counters, and gives the memory back.
void reset(Engine& engine, Caller& caller);

}  // namespace shmreplay
