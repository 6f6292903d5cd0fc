// Everything that a table keeps in its control segment. Any change here needs a new kLayoutVersion.
//
// Each field is one of:
//   logged    changed only in a transaction, which repair rolls back if its process died;
//   derived   changed freely under the lock, because repair computes it afresh;
//   atomic    changed without the lock.
// A field with no mark is written while nobody else can reach it, or by a single store.
#pragma once

#include <atomic>

#include "common/sequences.hpp"
#include "storage/dictionaries.hpp"
#include "storage/item_shape.hpp"
#include "storage/row_shape.hpp"
#include "storage/selector_traits.hpp"
#include "storage/undo_log.hpp"
#include "sync/client_lock.hpp"

namespace shmreplay {

constexpr u64 kMagic = 0x79616c7065726873;  // "shreplay"
constexpr u32 kLayoutVersion = 7;

constexpr u32 kMaxClients = 4096;
constexpr u32 kMaxWaiters = 1024;  // on each side; any more poll
constexpr u32 kMaxSignatureBytes = 2 << 20;
constexpr u32 kMaxBatch = 1 << 24;
constexpr u32 kKeyRegionBits = 52;
constexpr u32 kGroup = 256;  // items that are drawn, updated or deleted together

struct SelectorConfig {
  SelectorKind kind;
  double exponent;  // of Prioritized
  bool stratified;  // likewise
  double half_life;
};

struct LimiterConfig {
  double samples_per_insert;
  u64 min_size;
  double min_diff, max_diff;
  bool refunds_deletes;
};

// What `compress=` is: False, True or a list of fields.
enum class Compression : u32 { none, large_leaves, listed };
struct Item;

// Fixed when the table is made.
struct EngineConfig {
  u32 max_size;
  u32 max_times_sampled;
  SelectorConfig sampler, remover;
  LimiterConfig limiter;
  ItemShape items;
  u32 row_limit;
  u64 full_rows;  // what a full table is expected to use
  u64 max_bytes;  // of rows and arena together
  bool preallocate;
  u64 key_floor, key_span;
  Compression compression;
  bool has_mutable_leaves;
  bool versioned;
  bool version_is_observed;  // in a Transitions table, whether it is part of the observation

  // Whether its blobs are stored ones: see stored_blob.hpp.
  bool compresses() const { return compression != Compression::none; }
  // Whether rows are steps, which items share. Otherwise each item has its row to itself.
  bool sequenced() const { return items.kind != ItemKind::plain; }
  bool needs_priorities() const {
    return traits_of(sampler.kind).reads_priorities() || traits_of(remover.kind).reads_priorities();
  }
  u32 times_sampled(const Item& live_item) const;
};

// What grows as a table fills. Rows, chunks, leases and episodes count from 1, so that 0, and
// untouched memory, means none. The entries of kRowBytes and kArena are bytes.
enum Pool : u32 {
  kRows,
  kChunks,
  kRowBytes,
  kBlobRows,
  kSpans,
  kLeases,
  kEpisodes,
  kArena,
  kPriorityColumn,
  kFormColumn,
  kEpisodeColumn,
  kPoolCount
};

// Columns by row that a table has only once something needs them. They then grow with kRows.
constexpr Pool kOptionalColumns[] = {kPriorityColumn, kFormColumn, kEpisodeColumn};

// Sets of rows, and of the units in which rows are handed out: chunks, or in a plain table rows.
enum Set : u32 {
  kLive,       // rows, logged: an item is there
  kDetached,   // rows: an item has left, and a reader may still be there
  kPinned,     // rows: an item has left or is yet to come, and a lease listed it when last seen
  kClaimed,    // rows, derived: live too, and listed by a claiming lease
  kFar,        // rows: an item there holds the chunks of its steps one by one: see Chunks
  kFollowing,  // rows, derived: their episodes do not count the items there
  kFree,       // units, derived
  kHollow,     // units, derived: free, and their memory may have been given back
  kHeld,       // chunks, derived: those that have a holder
  kSetCount
};

// How many of some entries are in each set.
struct SetCounts {
  u32 of[kSetCount];
};

// A byte that a writer gives an item. Other values than these are Reverb's layer's own, and mean
// `fitting` here.
enum class Form : u8 {
  fitting = 0,
  foreign = 2,  // it does not fit the signature, and describes itself in its blob
  summed = 5,   // a transition from an old checkpoint, whose first reward is the sum of all
};

constexpr i64 kNoKey = -1;

// What every row has for the item that is there. It means nothing unless the row is live.
struct Item {
  u32 span;         // derived: the place of the KeySpan that has the item
  u32 times_drawn;  // logged: its samples and its claims
};

// Only a table whose items are sampled once has claims, so those are all its live items' draws.
inline u32 EngineConfig::times_sampled(const Item& live_item) const {
  return max_times_sampled == 1 ? 0 : live_item.times_drawn;
}

// For WithoutReplacement. Marks alternate, so a new epoch touches no item. A new item has 0.
inline u8 epoch_mark_of(u64 epoch) { return static_cast<u8>(1 + epoch % 2); }

// Items that went in one after another, with consecutive keys and in consecutive rows. Logged.
struct KeySpan {
  i64 key_of_row_0;   // so the item in row r has the key key_of_row_0 + r
  Span rows;          // empty, or starting and ending with an item of its own
  u32 born;           // tenths of a second since the table was made
  u32 era : 31;       // keys rise within an era; only a load can bring several
  u32 has_holes : 1;  // some of its rows have lost their items, and may have another span's

  i64 first_key() const { return key_of_row_0 + rows.first; }
  i64 end_key() const { return key_of_row_0 + rows.end(); }
};

// Where the KeySpans lie, oldest first: from `begin` up to `gap`, and from `after_gap` up to `end`.
// The first part is there only while they are being moved to the front.
struct SpanPlaces {
  u32 begin, gap, after_gap, end;
  u32 empty;  // how many of them have no item left
};

// The fact that a step keeps about the one after it.
struct Link {
  static constexpr u32 kEpisodeEnds = 0x7fffffff;

  u32 row : 31;        // of the next step; kEpisodeEnds; or 0 if no next step is stored
  u32 terminates : 1;  // the step to that row ended the episode, with nothing to bootstrap from

  bool leads_on() const { return row != 0 && row != kEpisodeEnds; }
};

// A link that does not terminate is just its row, and a loop over bit-fields is not vectorised.
using LinkWord = u32 __attribute__((may_alias));
inline LinkWord* words_of(Link* links) { return reinterpret_cast<LinkWord*>(links); }

enum Direction : u32 { kForward, kBackward };

// Rows that a stream took together. A stream's chunks form a chain, in the order of its steps.
struct Chunk {
  // 0 while it is free. It rises with each chunk that the table hands out, and with a row's place
  // in the chunk it names a step for good.
  u64 serial;
  u32 holder;        // the lease of a stream that may still need its rows, or 0
  u32 number;        // rises by one along the chain, and may wrap around
  u32 neighbour[2];  // the nearest chunk of the chain that is not free; derived for kBackward
  u32 reach[2];      // over how many numbers its items have steps
  u32 cover[2];      // derived: 1 + how much further any item reaches that covers it, or 0
  u32 items;         // derived: its rows that are live, detached or pinned, and far items' steps
};

// An episode that items belong to or, with id 0, a list cell for an item that spans several.
struct Episode {
  u32 id;
  u32 live_items;  // derived: but for those in the set kFollowing
};

// The rest of an Episode, which lies apart because few calls need it.
struct EpisodeLinks {
  u32 first, rest;  // of a list cell
  u32 next;         // derived: in the free list
};

// Why a lease is held.
enum class Purpose : u32 {
  reading,
  borrowing,
  writing,  // a reservation that has ended, or the rows of a load
  saving,
  claiming,   // which hides its items from the selectors
  inserting,  // its rows are being filled, and count against the limiter
  streaming,  // it lists no rows: chunks name it as their holder
};

// Up to 64 spans of rows that one client keeps from reuse.
struct Lease {
  static constexpr u32 kEntries = 64;

  u64 held;                   // a bit for each entry; stored after the entry
  std::atomic<u64> released;  // set by the owner, without the lock
  u32 owner;                  // 0 while free
  u32 next;                   // derived: in the list of free leases, or of open ones
  Purpose purpose;            // logged when it becomes `claiming`, or stops being that
  u32 thread;                 // the owner's thread that made the claim
  Span entries[kEntries];

  // Not merely an acquiring load, which Arm may move before a sweep's clearing of sweep_is_urgent.
  u64 unreleased() const { return held & ~released.load(); }
};

// Saved whole when a transaction opens.
struct Counters {
  u64 inserted, sampled, consumed, evicted, deleted;
  u64 refunded;  // inserts that the limiter no longer counts
  u64 unique_sampled;
  u64 episodes;  // derived
  u64 deleted_episodes;
  u64 epoch;
  i64 next_key;
  u32 size;
  u32 reserved;  // derived
  u32 claimed;   // derived
  SpanPlaces spans;
  u64 short_episodes;  // that ended before they had made an item
  u64 cut_episodes;    // that made an item after all their earlier ones had gone
  u64 abandoned, expired;
  u64 forfeited;  // samples that expired items had left, which the limiter counts as taken
  u64 floor;      // the rank of the least version that items may have: see index/versions.hpp
};

// The KeySpans at the places from `begin` up to `end` have no item that is not claimed.
struct ClaimedSpans {
  u32 begin, end;
};

// A pass over the rows, which removes the items below the floor piece by piece.
struct Expiry {
  u32 next_row;   // logged; 0 once the pass is complete
  u32 client;     // the latest to work on it
  i64 lapses_at;  // from then on, the coordinator carries it on
  u64 passes;     // how many have begun
};

// Row n of the latest load has the step id first_id + n. `origin` is the loader's name for the
// load.
struct LoadedSteps {
  u64 origin, first_id, count;
};

// A reset or a load that has been decided. Repair carries it through.
struct Replacement {
  u32 pending;          // stored after the rest
  u32 signature_bytes;  // of a signature that comes with the new items, or 0
  Counters counters;    // its spans are those of the new items
  LoadedSteps steps;
};

enum Side : u32 { kInserting, kSampling };

struct Waiter {
  static constexpr u32 kNotFinished = ~u32{0};

  u64 ticket;
  i64 lapses_at;
  u32 need;
  u32 client;
  u32 semaphore;
  u32 thread;          // 0 if it has a timeout
  u32 claimed_at_end;  // the claimed items that it saw in a finished table, or kNotFinished
  bool piecewise;      // a sampler that takes less if it must
  bool woken;
};

// Oldest first. Repair empties it, and the waiters come back within a slice.
struct Waiters {
  u64 tickets_issued;
  Waiter in_order[kMaxWaiters];
};

// The latest call of one side that timed out on the limiter. Its caller may well try again.
struct Refusal {
  u32 need;  // 0: none
  i64 at;
};

// Groups of sum-tree leaves whose ancestors are out of date.
struct StaleGroups {
  static constexpr u32 kCapacity = 512;
  u32 count;
  u32 groups[kCapacity];
};

struct RecordList {
  u32 head, count;
};

// Derived, all of it.
struct Derived {
  SetCounts row_counts, chunk_counts;
  u32 cursor;     // where the allocator's search goes on
  u32 last_live;  // no live row lies above it
  u32 highest_row;
  u32 foreign, summed;  // live items of those forms
  double highest;
  u32 waiting[2];
  RecordList free_leases, open_leases, free_episodes;
  u32 leases_after_sweep;
  u32 rows_since_collection;  // that were asked for, or given up
  u32 members, undrawn;
  i64 birth_of_weight_1;  // see RecentSelector
  Refusal refusals[2];
  ClaimedSpans claimed_spans[2];  // for a search in each Direction
};

// How Rewrites, in rewrites.hpp, tells readers and repair what it is doing.
struct RewriteState {
  static constexpr u32 kStamps = 1021;

  std::atomic<u64> sequence;  // odd while a row is being written
  // That row, and which bytes of its mutable part the journal has the new values of.
  std::atomic<u32> row;
  std::atomic<u64> begin, end;
  std::atomic<bool> has_journal;
  std::atomic<i64> pause_until;      // set by a reader
  std::atomic<u64> stamps[kStamps];  // the sequence of the last write to row n, at n % kStamps
};

struct Client {
  std::atomic<i32> pid;  // 0 while the number is free
  u32 pid_namespace;
  u32 enrolments;  // tells this client from earlier ones of the same number
};

struct Header {
  u64 magic;  // stored last
  u32 layout_version;
  u32 header_bytes;
  i64 created_at;
  i64 first_key;
  u64 lineage;  // random: tells this table's step ids from any other's
  EngineConfig config;
  RowShape rows;
  std::atomic<u32> signature_bytes;  // stored after the signature's text and `rows`
  std::atomic<u32> finished;
  std::atomic<u64> incarnation;  // of the coordinator; 0 once it has stopped
  u32 coordinator_client;
  bool needs_repair;
  std::atomic<bool> cramped;  // memory has run short, so none is taken merely for speed
  bool dismantled;            // the server has stopped, and freed all that is not pinned
  u64 give_backs;             // rises before any memory is given back
  std::atomic<u64> huge_pages_due;

  // The release of a claim, a reservation or a stream waits for a sweep.
  std::atomic<bool> sweep_is_urgent;
  bool has_column[kPoolCount];  // of kOptionalColumns
  // Bit n: keys from n << kKeyRegionBits on may have been this table's. None is ever cleared.
  std::atomic<u64> key_regions[(u64{1} << (63 - kKeyRegionBits)) / 64];

  alignas(64) std::atomic<u64> backed[kPoolCount];  // the highest entry that was ever allocated
  alignas(64) u64 used[kPoolCount];                 // the highest entry ever handed out

  alignas(64) ClientLock lock;
  u32 last_holder;      // tells the next one whether the lines below are in another cache
  u32 single_inserter;  // the latest client to insert a single item

  alignas(64) std::atomic<u64> transaction;  // odd while one is open
  Counters counters;
  u64 stamps_issued, chunks_issued;
  u32 episodes_issued;
  Derived derived;

  alignas(64) Counters counters_before;
  UndoLog::Shared undo;

  alignas(64) StaleGroups stale[2];
  u64 replacements;  // how many there have been
  Replacement replacement;
  LoadedSteps loaded_steps;
  Expiry expiry;
  Arena::Shared arena;
  Dictionaries::Shared dictionaries;
  u64 raw_blob_bytes;  // logged: what the stored blobs decode to
  alignas(64) RewriteState rewrites;
  Waiters waiters[2];
  // Client n holds a lock on byte n of this segment's file; the coordinator also holds byte 0.
  Client clients[kMaxClients + 1];
};

static_assert(std::atomic<u64>::is_always_lock_free, "atomics must work across processes");

}  // namespace shmreplay
