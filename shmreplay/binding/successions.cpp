// Whether each recorded row starts with the observation that the row before it led to.
#include "binding/successions.hpp"

#include "engine/insert.hpp"

namespace shmreplay {
namespace {

// The data of a C-contiguous array of that many bytes.
template <class Byte>
Byte* bytes_of(nb::handle array, size_t bytes) {
  const bool fits = PyArray_Check(array.ptr()) && PyArray_IS_C_CONTIGUOUS(as_array(array)) &&
                    static_cast<size_t>(PyArray_NBYTES(as_array(array))) == bytes &&
                    (std::is_const_v<Byte> || PyArray_ISWRITEABLE(as_array(array)));
  if (!fits) fail(Fault::value, "the arrays are not those of one write");
  return elements<Byte>(array);
}

size_t size_in_bytes(nb::handle array) { return nb::cast<size_t>(array.attr("nbytes")); }

struct ObservedLeaf {
  size_t bytes;
  const char *observations, *next_observations;  // by row
  char* latest;                                  // by environment
};

constexpr size_t kNoRow = ~size_t{0};

// Whether the row's observation is the successor of the row before, or with none the latest one.
bool follows(const std::vector<ObservedLeaf>& leaves, size_t row, size_t row_before,
             size_t environment) {
  for (const ObservedLeaf& leaf : leaves) {
    const char* const expected = row_before == kNoRow
                                     ? leaf.latest + environment * leaf.bytes
                                     : leaf.next_observations + row_before * leaf.bytes;
    const char* const found = leaf.observations + row * leaf.bytes;
    // Two slices of one array need no look.
    if (found != expected && std::memcmp(found, expected, leaf.bytes) != 0) return false;
  }
  return true;
}

}  // namespace

i64 find_begins(nb::list leaf_list, nb::handle end_array, nb::handle where,
                nb::handle under_way_array, nb::handle begin_array) {
  const size_t environments = size_in_bytes(under_way_array), rows = size_in_bytes(end_array);
  if (environments == 0 || rows % environments) fail(Fault::value, "the rows are no grid");
  const u8* const ends = bytes_of<const u8>(end_array, rows);
  const u8* const is_meant = where.is_none() ? nullptr : bytes_of<const u8>(where, rows);
  u8* const under_way = bytes_of<u8>(under_way_array, environments);
  u8* const begins = bytes_of<u8>(begin_array, rows);
  std::vector<ObservedLeaf> leaves;
  u64 row_bytes = 0;
  for (const nb::handle arrays : leaf_list) {
    const size_t bytes = size_in_bytes(arrays[2]) / environments;
    leaves.push_back({bytes, bytes_of<const char>(arrays[0], rows * bytes),
                      bytes_of<const char>(arrays[1], rows * bytes),
                      bytes_of<char>(arrays[2], environments * bytes)});
    row_bytes += bytes;
  }

  PythonCaller caller;
  if (rows * row_bytes >= kLongCopyBytes) caller.let_threads_run();
  std::vector<size_t> rows_before(environments, kNoRow);
  i64 first_break = -1;
  for (size_t row = 0, environment = 0; row < rows; ++row) {
    begins[row] = false;
    if (!is_meant || is_meant[row]) {
      const bool is_break =
          under_way[environment] && !follows(leaves, row, rows_before[environment], environment);
      if (is_break && first_break < 0) first_break = static_cast<i64>(row);
      begins[row] = is_break || !under_way[environment];
      under_way[environment] = !ends[row];
      rows_before[environment] = row;
    }
    environment = environment + 1 == environments ? 0 : environment + 1;
  }
  for (const ObservedLeaf& leaf : leaves) {
    for (size_t environment = 0; environment < environments; ++environment) {
      if (rows_before[environment] == kNoRow) continue;
      std::copy_n(leaf.next_observations + rows_before[environment] * leaf.bytes, leaf.bytes,
                  leaf.latest + environment * leaf.bytes);
    }
  }
  return first_break;
}

}  // namespace shmreplay
