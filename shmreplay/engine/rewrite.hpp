// handle.update(): new values for the mutable leaves of items' steps.
#pragma once

#include "engine/engine.hpp"

namespace shmreplay {

// Key i brings the values from bounds[i] up to bounds[i + 1], for its steps from starts[i] on.
// A plain item or a transition has one step.
struct StepValues {
  std::vector<i64> keys, starts, bounds;
  Columns columns;
};

// Returns how many of the keys were live. It checks all that it can before it changes anything.
size_t rewrite(Engine& engine, Caller& caller, const StepValues& values);

}  // namespace shmreplay
