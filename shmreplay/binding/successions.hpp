#pragma once

#include "binding/python.hpp"

namespace shmreplay {

// Finds the recorded rows that begin an episode, in a grid of [time, environments]. See the stub.
i64 find_begins(nb::list leaves, nb::handle ends, nb::handle where, nb::handle under_way,
                nb::handle begins);

}  // namespace shmreplay
