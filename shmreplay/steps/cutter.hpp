#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "steps/stacks.hpp"
#include "storage/chunks.hpp"

namespace shmreplay {

// Items that a write has completed, in neighbouring rows of one chunk.
struct ItemRun {
  Reach reach;
  u32 environment;      // of the first
  bool goes_across;     // each is of the next environment; otherwise all are of one episode
  bool starts_episode;  // the first is its episode's first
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

  size_t environments() const { return cursors_.last.size(); }
  bool shares_chain() const { return shares_chain_; }

  // Cuts some moments of a write, from that event on. Until keep(), it can be cut again.
  void cut(const StreamWrite& write, size_t first_event, size_t moments);
  void keep();
  // In place of keep(). The latest steps must not lead to rows that will be used for others.
  void unlink_latest_steps();

  // The rest tells of the steps that were kept.

  // Of the latest observation, if the environment is in an episode that has a step; or 0.
  u32 latest_row(size_t environment) const;
  // How many steps' rows are not items yet. Of transitions, the latest observation is one.
  u32 waiting_rows(size_t environment) const { return cursors_.get(environment).progress.waiting; }
  // The latest row that was taken from the environment's chain, or 0.
  u32& last_taken(size_t environment) {
    return shares_chain_ ? last_shared_ : cursors_.last[environment];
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
  // An episode is `open` from its first step on. Before that, one that the environment began by
  // itself is `restarted`, and start() may replace it.
  enum class Phase : u8 { unstarted, started, restarted, open, ended };

  struct Progress {
    u32 waiting = 0;  // the steps from `first` to `last`
    Phase phase = Phase::unstarted;
    bool has_item = false;          // in this episode
    bool has_unused_steps = false;  // which no window covers yet
  };

  // Where one environment stands.
  struct Cursor {
    u32 first = 0;  // the row of the next item, if any step is waiting
    u32 last = 0;   // the latest row
    Progress progress;
  };

  // Where all stand, field by field, so that a step of many is a few passes over vectors. In the
  // middle of an episode every Progress is `steady`, and is then not stored.
  struct Cursors {
    Cursors(size_t count, Progress steady_progress)
        : steady(steady_progress), first(count), last(count), is_steady(count), progress(count) {}

    Cursor get(size_t number) const {
      return {first[number], last[number], is_steady[number] ? steady : progress[number]};
    }
    void set(size_t number, const Cursor& cursor);

    Progress steady;
    std::vector<u32> first, last;
    std::vector<u8> is_steady;
    std::vector<Progress> progress;
  };

  size_t cut_across(size_t environment);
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

  Memory& memory_;
  const ItemShape shape_;
  const std::function<u32(size_t)> take_chunk_;
  bool shares_chain_ = false;
  Cursors cursors_, advanced_;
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
