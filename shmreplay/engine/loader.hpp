#pragma once

#include "engine/insert.hpp"
#include "engine/snapshot.hpp"

namespace shmreplay {

// Builds new contents beside the old, and swaps them in at once. Destroying it before commit()
// leaves the table as it was.
class Loader {
 public:
  // `signature` is the text of one that the table is to get with the contents, or empty.
  Loader(Engine& engine, RowShape rows, std::string signature);

  // Best effort: allocates the memory for that many rows in all. Another thread may be adding rows.
  void allocate(u64 row_count) const;
  // Adds rows: one to an item; in a sequenced table, the steps.
  void add_rows(Caller& caller, const Payload& payload);
  // Keys must be distinct. The counters' sizes, links and next key are ignored. Items below
  // their floor expire.
  void commit(Caller& caller, Random& random, const ItemFields& fields, const Counters& counters);
  // Lets go of all that it holds.
  void release();

  const RowShape row_shape;

 private:
  void require_row_shape();
  void take_slots(size_t count);
  void take_steps(size_t count);
  void allocate_blobs(Caller& caller, const Payload& payload, size_t first, size_t count);
  void check(const ItemFields& fields) const;
  std::vector<u64> read_versions(const ItemFields& fields) const;
  void describe_items(const ItemFields& fields, size_t first, size_t count, u8 epoch_mark);
  void join_episodes(Caller& caller, const ItemFields& fields, NewContents& contents);

  Engine& engine_;
  const std::string signature_;
  Pins pins_;               // the items, in their order
  std::vector<u32> steps_;  // the rows of a sequenced table
  // Each holds the chunks of one piece of the steps, which go on from one chain to the next.
  std::vector<SpanLease> chains_;
  Chain last_chain_;
  u64 chain_count_ = 0;
  u64 owners_before_;  // slots or chunks in use when the load began
};

}  // namespace shmreplay
