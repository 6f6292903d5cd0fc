#pragma once

#include "engine/insert.hpp"
#include "engine/tails.hpp"

namespace shmreplay {

// The observation with which one environment's episode ended, at a kRestart event.
struct FinalObservation {
  Payload payload;  // its columns, and the blob of the whole step
  size_t value;
};

// A grid of events: a row of one for each environment, at each moment. The payload has a value for
// each event, unless none brings a row.
struct StreamWrite {
  const u8* events;
  size_t moments;
  Payload payload;
  Priorities priorities;  // by environment
  // Transitions, which take one moment at a time.
  const double* rewards = nullptr;           // by environment
  const FinalObservation* finals = nullptr;  // one for each kRestart, in their order
};

// Writes the steps of one or more environments into a sequenced table. One thread at a time.
//
// Each environment owns chunks with room for its next steps. So a write cuts and copies without the
// lock, into rows that no item covers, and then takes the lock once, to publish its items.
class Stream {
 public:
  Stream(Engine& engine, Caller& caller, size_t environments);

  // Appends the keys of the completed items, by environment and then oldest first.
  // With a timeout, it waits until they can all go in, so that a timeout stores nothing. Without,
  // it stores the steps once the first can, and the others follow as the limiter admits them.
  void write(Caller& caller, Random& random, const StreamWrite& write, std::vector<i64>& keys);
  // Lets go of the steps that no item covers.
  void close();

  size_t environments() const { return environments_.size(); }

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
  class Sink;

  static constexpr u32 kRowsInAMoment = 2;  // a final observation, and a first

  static float discount_after(u32 steps, double discount);
  template <class AnySink>
  void advance(Cutter& cutter, size_t number, u8 event, AnySink& sink) const;
  Piece measure_piece(const StreamWrite& write, size_t first, bool whole);
  void write_piece(Caller& caller, Random& random, const StreamWrite& write, const Piece& piece,
                   std::vector<i64>& keys);
  Need wait_for_items(Caller& caller, size_t items, u64 claims_ahead, size_t& admitted);
  void take_chunks(Caller& caller, const Piece& piece);
  void cut(const StreamWrite& write, const Piece& piece);
  size_t cut_steady(const StreamWrite& write, const u8* events, size_t first);
  void cut_any(const StreamWrite& write, const u8* events, u32 number);
  void allocate_blobs(Caller& caller, const StreamWrite& write, const Piece& piece);
  void copy_steps(const StreamWrite& write, const Piece& piece);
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
  std::vector<double> rewards_;  // the last n_step of each environment
  const float steady_bootstrap_discount_;
  Tails tails_;
  bool has_room_ = false;  // whether every environment has room for any one moment
  bool closed_ = false;
  std::atomic<bool> writing_{false};

  // Of the piece that is being written.
  std::vector<Environment> advanced_;
  std::vector<u32> rows_needed_;  // by environment
  std::vector<u32> rows_;         // by event; 0 where it brings none
  std::vector<u32> final_rows_, final_environments_;
  std::vector<NewItem> items_;  // it never shrinks, and item_count_ tells how many there are
  size_t item_count_ = 0;
  std::vector<u32> to_move_;  // environments whose chains are due to change
};

}  // namespace shmreplay
