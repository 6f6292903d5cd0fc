// Everything that a table keeps in its control segment. Any change here needs a new kLayoutVersion.
//
// Each field is one of:
//   logged    changed only in a transaction, which repair rolls back if its process died;
//   derived   changed freely under the lock, because repair computes it afresh;
//   atomic    changed without the lock.
#pragma once

#include <atomic>

#include "storage/arena.hpp"
#include "storage/undo_log.hpp"
#include "sync/robust_lock.hpp"

namespace shmreplay {

constexpr u64 kMagic = 0x79616c7065726873;  // "shreplay"
constexpr u32 kLayoutVersion = 1;

constexpr u32 kMaxClients = 4096;
constexpr u32 kMaxWaiters = 1024;  // on each side; any more poll
constexpr u32 kMaxSignatureBytes = 2 << 20;
constexpr u32 kMaxBatch = 1 << 24;
constexpr u32 kChunk = 256;  // items to a transaction

enum class SelectorKind : u32 {
  uniform,
  prioritized,
  fifo,
  lifo,
  min_heap,
  max_heap,
  without_replacement
};

struct SelectorConfig {
  SelectorKind kind;
  double exponent;
};

struct LimiterConfig {
  double samples_per_insert;
  u64 min_size;
  double min_diff, max_diff;
  bool refunds_deletes;
};

// Fixed when the table is made.
struct EngineConfig {
  u32 max_size;
  u32 max_times_sampled;
  SelectorConfig sampler, remover;
  LimiterConfig limiter;
  bool sequenced;  // items are runs of shared rows; otherwise slot n has row n to itself
  u32 slot_limit, row_limit;
  u64 full_rows;  // what a full table is expected to use
  u64 max_bytes;  // of rows and arena together
  u64 key_floor, key_span;
};

// Slots, rows, leases and episodes count from 1, so that 0, and untouched memory, means none.
enum Pool : u32 { kSlots, kRows, kLeases, kEpisodes, kBuckets, kArena, kPoolCount };

// Changes to and from live are logged. A slot that is neither free nor live exists only while it is
// pinned, so repair frees whatever a dead process had taken and not yet put under a lease.
enum class State : u8 {
  free,
  held,      // being filled, or keeping a stream's steps
  reserved,  // being filled, and counted against the limiter
  live,
  removed,  // out of the table, but still being read
};

// How an item relates to the table's signature.
enum class Form : u8 {
  fitting,
  one_step,  // fitting, and shown to Reverb's calls with a leading axis of 1
  foreign,   // describes itself, in its blob
  steps,     // fitting, and the first axis of every leaf is time
  mixed,     // fitting, and only some leaves have a time axis
};

// What a sample touches, within one cache line.
struct alignas(32) Item {
  i64 key;
  double priority;
  u32 times_sampled;  // logged
  u32 pins;           // derived from the leases
  u32 chain;          // derived: the next slot in its key bucket, or in the free or the doomed list
  State state;
  u8 epoch_mark;  // logged: equals the epoch's mark once the item was drawn in it
  Form form;
};

struct Order {
  u32 older, newer;  // logged
  u32 episode;
  u32 born;  // tenths of a second since the table was made
};

// The rows of an item in a sequenced table: first, and those linked after it.
struct Run {
  u32 first, length;  // logged
  // Transitions only. The run ends with the next observation.
  u32 anchor;  // the observation's place in the run
  float reward, bootstrap_discount;
};

struct RowLink {
  u32 runs;  // logged: how many cover this row
  u32 next;  // logged: the stream's next step; derived, the free list, when no run covers it
};

// An episode that items belong to or, with id 0, a list cell for an item that spans several.
struct Episode {
  u64 id;
  u32 slots;       // derived: how many refer to it
  u32 live_items;  // derived; the free list, when no slot refers to it
  u32 first, rest;
};

enum class Purpose : u32 { reading, borrowing, writing, streaming, saving, count };

// One client's pins on up to 64 slots.
struct Lease {
  u64 held;                   // stored after the slots that it marks
  std::atomic<u64> released;  // set by the owner, without the lock
  u32 owner;                  // 0 while free
  u32 next_free;              // derived
  Purpose purpose;
  u32 slots[64];
};

// Saved whole when a transaction opens.
struct Counters {
  u64 inserted, sampled, consumed, evicted, deleted;
  u64 refunded;  // inserts that the limiter no longer counts
  u64 unique_sampled;
  u64 episodes, deleted_episodes;
  u64 epoch;
  i64 next_key;
  u32 size, reserved;
  u32 oldest, newest;
};

// A reset or a load that has been decided. Repair carries it through.
struct Replacement {
  enum class Phase : u32 { none, clearing, filling } phase;  // logged
  u32 next;  // logged: the next held slot to go in; they are linked by Order::newer
  Counters counters;
};

enum Side : u32 { kInserting, kSampling };

struct Waiter {
  u64 ticket;
  i64 lapses_at;
  u32 need;
  u32 client;
  u32 bell;
  bool rung;
};

// Oldest first. Repair empties it, and the waiters come back within a slice.
struct Line {
  u64 tickets_issued;
  Waiter waiters[kMaxWaiters];
};

// Groups of sum-tree leaves whose ancestors are out of date.
struct StaleGroups {
  static constexpr u32 kCapacity = 512;
  u32 count;
  u32 groups[kCapacity];
};

struct Derived {
  u32 free_head[kEpisodes + 1], free_count[kEpisodes + 1];
  u32 to_free;    // slots that still have to give back what they hold
  u32 lingering;  // removed slots that are pinned
  u32 members, undrawn;
  u32 foreign;
  u32 highest_slot;
  double highest;
  u32 waiting[2];
};

struct Header {
  u64 magic;  // stored last
  u32 layout_version;
  u32 header_bytes;
  u64 pid_namespace;
  i64 created_at;
  EngineConfig config;
  u64 row_bytes;
  std::atomic<u32> signature_bytes;  // stored after the signature's text and row_bytes
  std::atomic<u32> finished;
  std::atomic<u64> incarnation;         // of the coordinator; 0 once it has stopped
  std::atomic<u64> backed[kPoolCount];  // the highest entry whose memory is allocated
  std::atomic<u64> huge_pages_due;

  // Bit n: a word of lease marks whose number is n modulo 64 may have one set. After a checkpoint
  // there are many leases, and a sweep must not read the marks of all.
  alignas(64) std::atomic<u64> words_to_sweep;

  alignas(64) RobustLock lock;

  alignas(64) std::atomic<u64> transaction;  // odd while one is open
  Counters counters;
  Derived derived;
  u64 used[kPoolCount];  // the highest entry ever handed out
  u64 stamps_issued, episodes_issued;
  Replacement replacement;

  alignas(64) Counters counters_before;
  UndoLog::Shared undo;

  alignas(64) StaleGroups stale[2];
  Arena::Shared arena;
  Line wait_queues[2];
  // Client n holds a lock on byte n of this segment's file; the coordinator also holds byte 0.
  std::atomic<i32> client_pids[kMaxClients + 1];
};

static_assert(std::atomic<u64>::is_always_lock_free, "atomics must work across processes");

}  // namespace shmreplay
