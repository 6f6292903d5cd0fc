#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "steps/cursors.hpp"
#include "steps/stacks.hpp"
#include "storage/chunks.hpp"

namespace shmreplay {

// Items that a write has completed, in neighbouring rows of one chunk.
struct ItemRun {
  Reach reach;
  u32 environment;      // of the first
  bool goes_across;     // each is of the next environment; otherwise all are of one episode
  bool starts_episode;  // the first is its episode's first
  u32 item_before = 0;  // with goes_across: a guess at the row of the item before the first
};

// A chunk that now follows another in a chain, or with 0 begins one.
struct AddedChunk {
  u32 environment, before, chunk;
};

// Gives a stream's steps their rows, links them, and tells which of them have become items. It
// writes only to rows that the stream holds, and so needs no lock.
//
// In a table whose rows lie side by side, all environments take their rows from one chain of
// chunks. Otherwise each has its own.
class Cutter {
 public:
  // take_chunk(rows) gives a chunk that the stream holds, and is told how many rows may follow.
  Cutter(Memory& memory, size_t environments, std::function<u32(size_t)> take_chunk);

  size_t environments() const { return environments_; }
  bool shares_chain() const { return shares_chain_; }

  // Cuts some moments of a write, from that event on. Until keep(), it can be cut again.
  void cut(const StreamWrite& write, size_t first_event, size_t moments);
  void keep();
  // In place of keep(). The latest steps must not lead to rows that will be used for others.
  void unlink_latest_steps();

  // The rest tells of the steps that were kept.

  // Of the latest observation, if the environment is in an episode that has a step; or 0.
  u32 latest_row(size_t environment) const;
  // Whether its latest step ended its episode, and nothing has come since.
  bool has_ended(size_t environment) const {
    return cursors_.get(environment).progress.phase == Phase::ended;
  }
  // How many steps' rows are not items yet. Of transitions, the latest observation is one.
  u32 waiting_rows(size_t environment) const { return cursors_.get(environment).progress.waiting; }
  // The latest row that was taken from the environment's chain, or 0.
  u32& last_taken(size_t environment) {
    return shares_chain_ ? last_shared_ : cursors_.of_one_alone(environment).last;
  }
  // The oldest row that the environment's later items can reach, or 0.
  u32 oldest_needed(size_t environment) const;
  // Lists the chunks that have such rows, for all environments. Some come more than once.
  void list_needed_chunks(std::vector<u32>& chunks) const;

  std::optional<Stacks> stacks;

  // What cut() leaves. It empties the first two, and adds to the others.
  std::vector<u32> rows;                // by event; 0 where its values go into no row as they are
  std::vector<AssembledRow> assembled;  // the other rows
  std::vector<ItemRun> runs;
  std::vector<AddedChunk> added_chunks;
  std::vector<u32> ended;  // environments, each time that an episode of theirs has ended
  size_t item_count = 0, short_episodes = 0;

 private:
  void cut_environment(size_t moments);
  bool is_steady(const Progress& progress) const;
  void cut_event(u8 event);
  void cut_step();
  void cut_transition(u8 event);
  void check_order(u8 event) const;
  u32 next_row();
  u32 take_row(u32 previous);
  void add_step(Brought brought, u32 previous, bool terminates = false);
  void start_episode(Phase phase, Brought brought);
  void emit();
  void emit_whole_episode();
  void end_episode();

  // cutter_runs.cpp
  u32 rows_left_in_chunk(u32 row) const { return (~row & ((u32{1} << chunk_bits_) - 1)) + 1; }
  u32 cut_across(u32 environments);
  u32 cut_along(size_t moments);
  void emit_until(u32 left_waiting);

  Memory& memory_;
  const ItemShape shape_;
  const size_t environments_;
  const std::function<u32(size_t)> take_chunk_;
  bool shares_chain_ = false;
  Cursors cursors_, advanced_;               // as kept, and as the cut leaves them
  std::vector<u32> skips_, advanced_skips_;  // the steps until the next window, if they lie apart
  u32 last_shared_ = 0, advanced_last_shared_ = 0;
  std::vector<u32> episode_rows_;
  // Of the episodes that the cut ends. Items may reach them, so only keep() marks them.
  std::vector<u32> last_rows_;

  // Of the event that is being cut.
  const StreamWrite* write_ = nullptr;
  size_t first_event_ = 0, event_ = 0, events_left_ = 0;
  size_t runs_before_ = 0;
  u32 environment_ = 0;
  Cursor cursor_;
  u32 chunk_bits_ = 0;
};

}  // namespace shmreplay
