#pragma once

#include "engine/cutter.hpp"
#include "engine/insert.hpp"

namespace shmreplay {

// A grid of events: a row of one for each environment, at each moment.
struct StreamWrite {
  const u8* events;
  size_t moments;
  Payload payload;
  const i64* sources = nullptr;     // each event's row of the payload; by default its own number
  const double* rewards = nullptr;  // by environment
  Priorities priorities;            // by environment
};

// Writes the steps of one or more environments into a sequenced table. One thread at a time.
class Stream {
 public:
  Stream(Engine& engine, Caller& caller, const ItemShape& shape, size_t environments);

  // Appends the keys of the completed items, by environment and then oldest first.
  // With a timeout, it waits until they can all go in, so that a timeout stores nothing. Without,
  // it stores the steps once the first can, and the others follow as the limiter admits them.
  void write(Caller& caller, Random& random, const StreamWrite& write, std::vector<i64>& keys);
  // Lets go of the steps that no item covers.
  void close();

  size_t environments() const { return environments_.size(); }

 private:
  struct Environment {
    Cutter cutter;
    u32 last_row = 0;
    EpisodeToken episode;
    std::vector<double> rewards;  // of the steps that begin no item yet
  };
  struct Plan;
  class Builder;

  Plan make_plan(const StreamWrite& write) const;
  void stage(const Plan& plan, const StreamWrite& write, size_t reserved, Pins& pins,
             std::vector<u32>& rows);
  void build_items(const StreamWrite& write, const std::vector<u32>& slots);

  Engine& engine_;
  const ItemShape shape_;
  std::vector<Environment> environments_;
  Pins tails_;  // a slot for each environment
  std::atomic<bool> writing_{false};
};

}  // namespace shmreplay
