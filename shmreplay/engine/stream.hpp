#pragma once

#include "engine/stream_stacks.hpp"
#include "engine/stream_versions.hpp"
#include "engine/tails.hpp"

namespace shmreplay {

// Writes the steps of one or more environments into a sequenced table. One thread at a time.
//
// Each environment owns chunks with room for its next steps. So a write cuts and copies without the
// lock, into rows that no item covers, and then takes the lock once, to publish its items.
class Stream {
 public:
  Stream(Engine& engine, Caller& caller, size_t environments);

  // For a table with a stack_axis, before the first write. The arguments are those of Stacks.
  void expect_stacks(std::vector<Column> row_columns, const std::vector<u64>& stretches) {
    stacks_.emplace(shape_, environments(), std::move(row_columns), stretches);
    steady_.reset();
  }

  // Appends the keys of the completed items, by environment and then oldest first.
  // With a timeout, it waits until they can all go in, so that a timeout stores nothing. Without,
  // it stores the steps once the first can, and the others follow as the limiter admits them.
  void write(Caller& caller, Random& random, const StreamWrite& write, std::vector<i64>& keys);
  // Lets go of the steps that no item covers.
  void close();

  size_t environments() const { return environments_.size(); }
  u64 stack_breaks() const { return stacks_ ? stacks_->breaks() : 0; }
  // How many of the latest write's keys each environment has.
  std::vector<u64> keys_by_environment();
  // Writes frame_stack rows for each environment: those of its latest observation, as a sample
  // lists them. They are all 0 unless it is in an episode that has a step.
  void list_latest_rows(u32* rows);

 private:
  struct NewItem {
    Run run;
    u32 environment, episode;
  };
  // What the table knows of an environment's latest episode.
  struct KnownEpisode {
    u32 number = 0;
    EpisodeToken token;
  };
  // Some moments of a write, which go in together.
  struct Piece {
    size_t first, moments;
    size_t rows = 0, items = 0;  // once they have been counted
  };
  // The memory in which rows are assembled, which is kept from write to write.
  struct Assembly {
    std::vector<Column> columns;
    std::vector<std::vector<char>> values;
    std::vector<u32> rows;
  };
  class Counter;
  class Sink;

  static constexpr u32 kRowsInAMoment = 2;  // a final observation, and a first

  void check_process() const;
  void check_open() const;
  static float discount_after(u32 steps, double discount);
  template <class AnySink>
  void advance(Cutter& cutter, size_t number, u8 event, AnySink& sink) const;
  size_t count_steady_steps(const Cutter& cutter, const u8* events, size_t event, size_t end) const;
  Piece measure_piece(const StreamWrite& write, size_t first, bool whole);
  void measure_moments(const StreamWrite& write, size_t moments, Piece& piece);
  void write_piece(Caller& caller, Random& random, const StreamWrite& write, const Piece& piece,
                   std::vector<i64>& keys);
  Need wait_for_items(Caller& caller, size_t items, u64 booked_ahead, size_t& admitted);
  void take_chunks(Caller& caller, const Piece& piece);
  void cut(const StreamWrite& write, const Piece& piece);
  size_t cut_steady(const StreamWrite& write, size_t first_event, size_t first);
  void cut_any(const StreamWrite& write, size_t first_event, u32 number);
  bool brings_blobs(const Steps& steps) const {
    return steps.count && (steps.blobs || engine_.header.rows.packed_leaves);
  }
  void copy_steps(Caller& caller, const StreamWrite& write, const Piece& piece);
  void fill_rows(Caller& caller, const StreamWrite& write, const Steps& steps, size_t first,
                 const std::vector<u32>& rows);
  void fill_assembled_rows(Caller& caller, const StreamWrite& write, size_t first, size_t count);
  void commit(Caller& caller, Random& random, const StreamWrite& write, std::vector<i64>& keys);
  void add_runs(const NewItem* items, const SlotSpans& slots);
  void join_episodes(const NewItem* items, u32 count, u32* episodes);
  void publish(size_t first, size_t count, const StreamWrite& write, Random& random, i64* keys);
  void move_tails();
  void forget_unwritten();

  Engine& engine_;
  const ItemShape shape_;
  const u32 generation_ = fork_generation;
  std::vector<Environment> environments_;
  std::vector<KnownEpisode> episodes_;
  std::vector<float> rewards_;    // the last n_step of each environment
  std::optional<Cutter> steady_;  // none where steps may differ in their rows or items
  const float steady_bootstrap_discount_;
  Tails tails_;
  StreamVersions versions_;
  std::optional<Stacks> stacks_;
  bool has_room_ = false;  // whether every environment has room for any one moment
  bool closed_ = false;
  std::atomic<bool> writing_{false};

  // Of the piece that is being written.
  std::vector<Environment> advanced_;
  std::vector<u32> rows_needed_;         // by environment
  std::vector<u32> rows_;                // by event; 0 where it brings none
  std::vector<AssembledRow> assembled_;  // the other rows
  Assembly assembly_;
  std::vector<NewItem> items_;  // it never shrinks, and item_count_ tells how many there are
  size_t item_count_ = 0;
  std::vector<u32> to_move_;  // environments whose chains are due to change
  bool is_stored_ = false;    // whether its steps have become the stream's

  std::vector<u64> key_counts_;  // by environment, if the latest write went in several pieces
};

}  // namespace shmreplay
