// Waiting for a batch, and pinning it.
#pragma once

#include "engine/engine.hpp"

namespace shmreplay {

struct Request {
  size_t count;
  bool piecewise;         // take fewer if the whole batch might never come
  bool fitting_only;      // refuse, rather than draw, a foreign item
  bool claiming = false;  // claim the items; from a finished table, take fewer if need be
};

// Each adds to `pins`, which start empty, and so tell how many items there are.

void sample(Engine& engine, Caller& caller, Random& random, const Request& request,
            const Infos& infos, Pins& pins);

// Draws the whole batch if that needs no wait and can meet no foreign item. Otherwise, nothing.
void sample_if_ready(Engine& engine, Caller& caller, Random& random, size_t count,
                     const Infos& infos, Pins& pins);

// Finds the live ones among these keys, which is not a sample.
void look_up(Engine& engine, Caller& caller, const std::vector<i64>& keys, bool fitting_only,
             const Infos& infos, Pins& pins);

}  // namespace shmreplay
