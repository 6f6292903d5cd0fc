// Reading pinned rows and their blobs.
#pragma once

#include "binding/row_packer.hpp"

namespace shmreplay {

// Gives up the GIL if filling that many values of the columns takes a while.
void let_threads_run_if_long(Caller& caller, size_t count, Columns columns);

// A read-only view of a row's plain blob that keeps `owner` alive, or None. In a table that
// compresses it is a read-only copy.
nb::object blob_view(Engine& engine, u32 row, nb::handle owner);

}  // namespace shmreplay
