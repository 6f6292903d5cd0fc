// Whether a step starts from the observation that the step before it led to.
#pragma once

#include "binding/python.hpp"
#include "steps/stream_write.hpp"

namespace shmreplay {

// Finds the recorded rows that begin an episode, in a grid of [time, environments]. See the stub.
i64 find_begins(nb::list leaves, nb::handle ends, nb::handle where, nb::handle under_way,
                nb::handle begins);

// For a stream whose steps bring the observation that they start from. It keeps a copy of each
// environment's latest observation, since a row may hold only a frame of it, or hold it compressed.
class Successions {
 public:
  // What an environment's next step is taken for, if it starts from the latest observation.
  enum class Expected : u8 { anything, successor, reset };

  // The two observations of a step. Their columns are the observed leaves of fixed size. Their
  // blobs, if some observed leaves vary in size, are those of steps that are otherwise blank.
  struct Observations {
    Steps before;
    const Blob* blobs_after;
  };

  Successions(size_t environments, bool resets_in_next_step)
      : resets_in_next_step_(resets_in_next_step), expected_(environments, Expected::anything) {}

  // Gives kBegin to each event that starts an episode, and makes a kStart of each that only resets.
  // If any has kBegin, `write.firsts` is set, and stays valid until the next call.
  void mark(const Observations& observations, std::vector<u8>& events, StreamWrite& write);
  // Once the stream has stored the write. `values` owns the memory of its steps.
  void remember(const Observations& observations, const StreamWrite& write,
                const std::vector<u8>& events, nb::handle values);
  // Once the stream has stored other steps, for the environments that have an event.
  void forget(const std::vector<u8>& events);
  // After episodes may have ended in some other way. The stream has these latest rows.
  void catch_up(const std::vector<u32>& latest_rows);

  bool expects_anything(size_t environment) const {
    return expected_[environment] == Expected::anything;
  }

 private:
  struct Leaf {
    size_t column;                // of a step
    std::vector<char> latest;     // by environment
    const char* given = nullptr;  // where the caller had those
  };

  void find_leaves(Columns observed, Columns steps);
  bool follows(const Observations& observations, const Steps& steps, size_t environment,
               bool leaves_follow) const;
  void set_firsts(const Steps& before, StreamWrite& write);

  const bool resets_in_next_step_;
  std::vector<Expected> expected_;
  std::vector<Leaf> leaves_;
  std::vector<std::string> latest_blobs_;
  std::vector<Column> first_columns_;
  nb::object latest_values_;  // so that no other array can come to lie at a leaf's `given`
};

}  // namespace shmreplay
