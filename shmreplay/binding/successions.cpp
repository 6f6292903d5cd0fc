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

using Expected = Successions::Expected;

// Sets what each environment's next step is to be. Returns whether every one has an event.
SHMREPLAY_VECTORISED bool expect(const u8* events, size_t count, Expected after_end,
                                 Expected* __restrict expected) {
  u8 any_stands_still = 0;
  for (size_t i = 0; i < count; ++i) {
    const bool has_ended = (events[i] & (kEnd | kRestart)) == kEnd;
    const Expected next = has_ended ? after_end : Expected::successor;
    expected[i] = events[i] ? next : expected[i];
    any_stands_still |= !events[i];
  }
  return !any_stands_still;
}

std::string joined(const Blob& blob) {
  std::string bytes(blob.bytes(), 0);
  blob.write(bytes.data());
  return bytes;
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

void Successions::find_leaves(Columns observed, Columns steps) {
  leaves_.clear();
  for (const Column& column : observed) {
    const Column* const found = std::find_if(steps.begin(), steps.end(), [&](const Column& other) {
      return other.offset == column.offset && other.bytes == column.bytes;
    });
    if (found == steps.end()) fail(Fault::value, "the observation is no part of the step");
    leaves_.push_back({static_cast<size_t>(found - steps.begin()),
                       std::vector<char>(expected_.size() * column.bytes)});
  }
}

bool Successions::follows(const Observations& observations, const Steps& steps, size_t environment,
                          bool leaves_follow) const {
  for (size_t number = 0; !leaves_follow && number < leaves_.size(); ++number) {
    const Leaf& leaf = leaves_[number];
    const Column& given = observations.before.columns.first[number];
    const u64 place = environment * given.bytes;
    if (std::memcmp(given.values + place, leaf.latest.data() + place, given.bytes) == 0) continue;
    if (given.values == leaf.given && given.values == steps.columns.first[leaf.column].values) {
      fail(Fault::value, "observation and next_observation are one array, which has changed in ",
           "place since the last step, so the earlier observation is lost; copy each observation ",
           "before env.step() overwrites it");
    }
    return false;
  }
  const Blob* const blobs = observations.before.blobs;
  return !blobs || joined(blobs[environment]) == latest_blobs_[environment];
}

void Successions::set_firsts(const Steps& before, StreamWrite& write) {
  const Steps& steps = write.steps;
  first_columns_.assign(steps.columns.begin(), steps.columns.end());
  for (size_t number = 0; number < leaves_.size(); ++number)
    first_columns_[leaves_[number].column] = before.columns.first[number];
  write.firsts = {{first_columns_.data(), first_columns_.size()},
                  before.blobs ? before.blobs : steps.blobs,
                  steps.count};
}

void Successions::mark(const Observations& observations, std::vector<u8>& events,
                       StreamWrite& write) {
  const Steps& before = observations.before;
  if (leaves_.size() != before.columns.count) find_leaves(before.columns, write.steps.columns);
  if (before.blobs) latest_blobs_.resize(events.size());

  // Nearly always, one look at each whole leaf shows that no environment needs its own.
  bool leaves_follow = true;
  for (size_t number = 0; leaves_follow && number < leaves_.size(); ++number) {
    const std::vector<char>& latest = leaves_[number].latest;
    leaves_follow = std::equal(latest.begin(), latest.end(), before.columns.first[number].values);
  }
  const bool all_follow = leaves_follow && !before.blobs;

  bool any_begins = false;
  const auto is_not_under_way = [](Expected expected) { return expected != Expected::successor; };
  for (auto place = expected_.begin();; ++place) {
    if (all_follow) place = std::find_if(place, expected_.end(), is_not_under_way);
    if (place == expected_.end()) break;
    const auto environment = static_cast<size_t>(place - expected_.begin());
    u8& event = events[environment];
    if (!event) continue;
    const Expected expected = *place;
    const bool is_next =
        expected != Expected::anything &&
        (all_follow || follows(observations, write.steps, environment, leaves_follow));
    if (is_next && expected == Expected::successor) continue;
    if (is_next && !(event & kEnd)) {  // a step that only resets ends no episode
      event = kStart;
    } else {
      event = static_cast<u8>((event & ~kStart) | kBegin);
      any_begins = true;
    }
  }
  if (any_begins) set_firsts(before, write);
}

void Successions::remember(const Observations& observations, const StreamWrite& write,
                           const std::vector<u8>& events, nb::handle values) {
  const Expected after_end = resets_in_next_step_ ? Expected::reset : Expected::anything;
  const bool have_all_moved = expect(events.data(), events.size(), after_end, expected_.data());

  for (Leaf& leaf : leaves_) {
    const Column& column = write.steps.columns.first[leaf.column];
    leaf.given = column.values;
    if (have_all_moved) {
      std::copy_n(column.values, leaf.latest.size(), leaf.latest.data());
      continue;
    }
    for (size_t environment = 0; environment < events.size(); ++environment) {
      const u64 place = environment * column.bytes;
      if (events[environment])
        std::copy_n(column.values + place, column.bytes, leaf.latest.data() + place);
    }
  }
  for (size_t environment = 0; environment < latest_blobs_.size(); ++environment) {
    if (events[environment])
      latest_blobs_[environment] = joined(observations.blobs_after[environment]);
  }
  latest_values_ = nb::borrow(values);
}

void Successions::forget(const std::vector<u8>& events) {
  if (!latest_values_) return;  // nothing is remembered, and the loop would slow a vector's steps
  for (size_t i = 0; i < events.size(); ++i) {
    if (events[i]) expected_[i % expected_.size()] = Expected::anything;
  }
}

void Successions::catch_up(const std::vector<u32>& latest_rows) {
  for (size_t environment = 0; environment < expected_.size(); ++environment) {
    Expected& expected = expected_[environment];
    if (expected == Expected::successor && !latest_rows[environment]) expected = Expected::anything;
  }
}

}  // namespace shmreplay
