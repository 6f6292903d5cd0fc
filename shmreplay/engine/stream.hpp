#pragma once

#include <atomic>
#include <optional>
#include <vector>

#include "engine/insert.hpp"
#include "engine/stream_room.hpp"
#include "steps/cutter.hpp"
#include "steps/versions.hpp"

namespace shmreplay {

// Writes the steps of one or more environments into a sequenced table. One thread at a time.
//
// It holds chunks with room for its next steps. So a write cuts and copies without the lock, into
// rows that no item reaches, and then takes the lock once, to publish its items.
class Stream {
 public:
  // What a write has besides its steps.
  struct Options {
    Priorities priorities;                    // by environment
    CompressingBlobs* compressing = nullptr;  // in a table that compresses
    bool only_stores = false;  // its items wait in the stream, for the next write to publish
  };

  Stream(Engine& engine, Caller& caller, size_t environments);

  // For a table with a stack_axis, before the first write. The arguments are those of Stacks.
  void expect_stacks(std::vector<Column> row_columns, const std::vector<u64>& strips) {
    cutter_.stacks.emplace(engine_.memory.config.items, environments(), std::move(row_columns),
                           strips);
  }

  // With a timeout, it waits until all its items can go in, so that a timeout stores nothing.
  // Without, it stores the steps once the first can, and the others follow as the limiter admits
  // them. The items of a write that is interrupted as it waits stay in the stream, for the next.
  void write(Caller& caller, Random& random, const StreamWrite& write, const Options& options);

  // For a write whose later steps will never come: ends the open episodes where they stand.
  void break_off();

  // Lets go of the steps that no item covers.
  void close();

  // The keys that the latest write has published, by environment and then oldest first.
  size_t key_count() const { return key_count_; }
  void list_keys(i64* keys) const;
  std::vector<u64> keys_by_environment() const;

  size_t environments() const { return cutter_.environments(); }
  u64 stack_breaks() const { return cutter_.stacks ? cutter_.stacks->breaks() : 0; }
  u64 writes_stored() const { return writes_stored_; }
  bool has_ended(size_t environment) const { return cutter_.has_ended(environment); }
  u32 waiting_rows(size_t environment) const { return cutter_.waiting_rows(environment); }
  // Writes Cutter::latest_row() of each environment.
  void list_latest_rows(u32* rows);

 private:
  // Keys that count up, of items of one environment or, with `goes_across`, of one after another.
  struct KeyRun {
    i64 first;
    u32 count, environment;
    bool goes_across;
  };

  // The memory in which rows are assembled, which is kept from write to write.
  struct Assembly {
    std::vector<Column> columns;
    std::vector<std::vector<char>> values;
    std::vector<u32> rows;
  };

  // The waiting items before `end`, which an interrupted write has left.
  struct EarlierItems {
    size_t end;
    std::vector<double> priorities;
  };

  void check_usable() const;
  size_t moments_in_piece(const StreamWrite& write, size_t first) const;
  size_t moments_to_an_item(const StreamWrite& write, size_t first) const;
  void write_pieces(Caller& caller, Random& random, const StreamWrite& write,
                    const Options& options, size_t& moments_stored);
  void keep_the_rest(Random& random, const StreamWrite& write, const Options& options,
                     size_t& moments_stored);
  void write_piece(Caller& caller, Random& random, const StreamWrite& write, const Options& options,
                   size_t& first, size_t moments);
  void end_episodes();
  void fetch_columns(size_t first_run) const;
  void read_versions(size_t first_run);

  // stream_rows.cpp
  void copy_steps(Caller& caller, const StreamWrite& write, const Options& options, size_t first);
  void fill_rows(Caller& caller, const Options& options, const Steps& steps, size_t first,
                 const std::vector<u32>& rows);
  void fill_assembled_rows(Caller& caller, const StreamWrite& write, const Options& options,
                           size_t first, size_t count);

  // stream_items.cpp
  size_t waiting_items() const { return cutter_.item_count - published_; }
  const std::vector<double>& next_priorities() const {
    return earlier_.empty() ? priorities_ : earlier_.front().priorities;
  }
  size_t fresh_among_waiting() const;
  size_t waiting_items_with(size_t fresh) const;
  Need admit(Caller& caller, bool whole, u64 booked_ahead, size_t& admitted);
  void publish_waiting(Caller& caller, Random& random, const std::function<void()>& on_admission);
  void publish(size_t count, Random& random);
  void hold_steps(const Reach& reach);
  void join_episodes(const ItemRun& run, Span rows, u32 environment);

  Engine& engine_;
  const u32 generation_ = fork_generation;
  StreamRoom room_;
  Cutter cutter_;
  Caller* caller_ = nullptr;            // of the write that is under way
  bool only_stores_ = false;            // likewise
  std::vector<EpisodeToken> episodes_;  // by environment
  std::vector<ItemVersions> versions_;  // likewise, if the table has a version
  Assembly assembly_;
  bool closed_ = false;
  std::atomic<bool> writing_{false};
  u64 writes_stored_ = 0;

  // Of the cutter's items.
  std::vector<double> priorities_;  // none, one for all, or by environment
  std::vector<EarlierItems> earlier_;
  std::vector<u64> ranks_;
  size_t published_ = 0, runs_published_ = 0;
  u32 published_of_run_ = 0;
  std::vector<Span> spans_;
  std::vector<double> item_priorities_;

  std::vector<KeyRun> keys_;
  size_t key_count_ = 0;
};

}  // namespace shmreplay
