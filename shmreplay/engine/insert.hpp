// The ways into a table whose items are single rows.
#pragma once

#include "engine/engine.hpp"

namespace shmreplay {

// Up to here, a copy is quicker than taking the lock a second time.
constexpr u64 kCopyUnderLockBytes = 8 << 10;
// From here, a copy is worth giving up the GIL for.
constexpr u64 kLongCopyBytes = 256 << 10;

// A caller's values, row by row.
struct Payload {
  Columns columns;
  const Blob* blobs = nullptr;  // one to a row, or none at all
  size_t count = 0;

  u64 bytes(const Engine& engine, size_t first, size_t rows) const;
  // Under the lock. Throws Shortfall, and the rows then keep the blobs that they got.
  void allocate_blobs(Engine& engine, const u32* rows, size_t first, size_t row_count) const;
  // Asks for the arena that all these rows need, so that the next attempt is the last.
  Shortfall with_rest(Shortfall shortfall, size_t first, size_t row_count) const;
  // Into rows that only the caller can see.
  void write(Engine& engine, const u32* rows, size_t first, size_t row_count) const;
};

struct NewItems {
  Payload payload;
  Priorities priorities;
  Form form = Form::fitting;
  std::vector<EpisodeToken*> episodes;  // that each item belongs to
};

// Inserts them as fast as the limiter admits. `inserted` counts the keys given, also after a throw.
void insert(Engine& engine, Caller& caller, Random& random, const NewItems& items, i64* keys,
            size_t& inserted);

// One zeroed row, to fill in place. Destroying it without commit() refunds it.
class Reservation {
 public:
  Reservation(Engine& engine, Caller& caller);

  char* row() const { return engine_.memory.ring().address(pins_.slots()[0]); }
  i64 commit(Caller& caller, Random& random, Priorities priority);
  // Refunds the limiter now, and keeps the row out of use for as long as this exists.
  void abandon(Caller& caller);

 private:
  Engine& engine_;
  Pins pins_;
  bool open_ = true;
};

}  // namespace shmreplay
