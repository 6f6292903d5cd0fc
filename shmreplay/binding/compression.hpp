#pragma once

#include "binding/row_packer.hpp"

namespace shmreplay {

// From what Engine.stored_blobs() gave, and the dictionaries by their ids. The rows point into
// `bytes`.
std::vector<CompressedRow> parse_stored_rows(nb::handle bytes, nb::handle lengths, nb::handle ids,
                                             const nb::dict& dictionaries);

// Throws unless each row decodes, and has packed leaves of those sizes or, if it describes itself,
// none. With no flags, no row does. It needs no GIL.
void check_stored_rows(const std::vector<CompressedRow>& rows, const std::vector<u64>& leaf_bytes,
                       const std::vector<u8>& describes_itself);

}  // namespace shmreplay
