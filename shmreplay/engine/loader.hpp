#pragma once

#include <string>
#include <vector>

#include "engine/insert.hpp"
#include "engine/snapshot.hpp"

namespace shmreplay {

// Builds new contents beside the old, and swaps them in at once. Destroying it before commit()
// leaves the table as it was.
class Loader {
 public:
  // `signature` is the text of one that the table is to get with the contents, or empty.
  // `data_bytes` is roughly what the rows and their blobs will take.
  Loader(Engine& engine, RowShape rows, std::string signature, u64 row_count, u64 data_bytes);

  // Adds rows: one to an item; in a sequenced table, the steps.
  void add_rows(Caller& caller, const Payload& payload);

  // Keys must be distinct. The counters' sizes, spans and next key are ignored. Items below their
  // floor expire. `origin` becomes that of LoadedSteps.
  void commit(Caller& caller, Random& random, const ItemFields& fields, const StepFields& steps,
              const Counters& counters, u64 origin);

  // Lets go of all that it holds.
  void release();

  const RowShape row_shape;

 private:
  void require_row_shape();
  void allocate(u64 row_count) const;
  void take_units(size_t rows);
  void allocate_arena(const NewBlobs& blobs, size_t first, size_t count) const;
  void check(const ItemFields& fields, const StepFields& steps) const;
  void write_steps(const ItemFields& fields, const StepFields& steps,
                   std::vector<u32>& newest_rows);
  void hold_items(Caller& caller, const std::vector<u32>& newest_rows);
  void write_columns(Caller& caller, const ItemFields& fields, const std::vector<u32>& items,
                     u64 epoch);
  std::vector<KeySpan> list_spans(const ItemFields& fields, const std::vector<u32>& items) const;
  void join_episodes(const ItemFields& fields, const std::vector<u32>& items,
                     std::vector<EpisodeToken>& tokens);

  Engine& engine_;
  const std::string signature_;
  const u64 row_count_;
  Hold rows_hold_, chunks_hold_;
  std::vector<u32> rows_;  // all that are taken, of which the last may be still to fill
  size_t rows_added_ = 0;
  std::vector<u32> chunks_;
  u64 first_serial_ = 0;
  u64 units_before_;  // in use when the load began
};

}  // namespace shmreplay
