// Reading pinned rows and their blobs.
#pragma once

#include "binding/blobs.hpp"
#include "binding/row_packer.hpp"

namespace shmreplay {

// Gives up the GIL if filling that many values of the columns takes a while.
void let_threads_run_if_long(Caller& caller, size_t count, Columns columns);

// Fills the columns with the leaves of the pinned items in these rows.
inline void read_into(Columns columns, Engine& engine, const RowPacker& packer,
                      const std::vector<u32>& rows, u64 seed) {
  PythonCaller caller;
  let_threads_run_if_long(caller, rows.size(), columns);
  read_batch(engine.memory, packer.plan, rows.data(), rows.size(), columns, seed);
}

// The plain blobs of pinned rows, copied into one array, as the leaves of a batch are. The
// `skipped` sections, which are listed in order, are not decompressed.
BlobBytes copy_plain_blobs(Engine& engine, const std::vector<u32>& rows,
                           const std::vector<u64>& skipped = {});
// The same, but in the arena itself unless the table compresses.
BlobBytes plain_blobs(Engine& engine, const std::vector<u32>& rows,
                      const std::vector<u64>& skipped);

// A read-only view of a row's plain blob that keeps `owner` alive, or None. In a table that
// compresses it is a read-only copy.
nb::object blob_view(Engine& engine, u32 row, nb::handle owner);

}  // namespace shmreplay
