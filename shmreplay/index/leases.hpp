#pragma once

#include <utility>
#include <vector>

#include "storage/free_list.hpp"
#include "sync/liveness.hpp"
#include "sync/this_thread.hpp"

namespace shmreplay {

// Calls visit(n) for each bit n that is set.
template <class Visit>
void for_each_bit(u64 bits, Visit visit) {
  for (; bits; bits &= bits - 1) visit(static_cast<u32>(__builtin_ctzll(bits)));
}

inline bool holds_pins(const Lease& lease) { return lease.purpose < Purpose::inserting; }

inline Span span_of(const Lease& lease, u32 entry) {
  return {static_cast<u32>(lease.spans[entry]), static_cast<u32>(lease.spans[entry] >> 32)};
}

// The shared record of who holds what. Releasing takes no lock: it sets a flag, and a later sweep,
// by anyone who holds the lock, does the rest.
class Leases {
 public:
  explicit Leases(Memory& memory)
      : memory_(memory), leases_(memory.leases), free_(memory, memory.leases) {}

  // Without the lock.
  void release(u32 lease, u64 entries) {
    leases_[lease].released.fetch_or(entries);
    crash_point();
    mark(lease);
    if (!(own_words_to_sweep_ & word_bit(lease))) own_words_to_sweep_.fetch_or(word_bit(lease));
  }

  // Whether this process, given its number, or with 0 any process, may have released something.
  bool sweep_is_due(u32 owner) { return words_to_sweep(owner).load(std::memory_order_relaxed); }

  // Calls visit(lease) for each that is open. Without the lock, it may see them half changed.
  template <class Visit>
  void for_each(Visit visit) const {
    const u64 used = memory_.used_and_exposed(kLeases);
    for (u32 lease = 1; lease <= used; ++lease) {
      if (leases_[lease].held) visit(static_cast<const Lease&>(leases_[lease]));
    }
  }
  // How many items or streams the lease's owner has not yet released.
  static u64 count_unreleased(const Lease& lease);

  // The rest needs the lock.
  void require(u64 leases) const { free_.require(leases); }
  void require_pins(u64 pins) const { require(pins / Lease::kPins + 1); }

  u32 open(u32 owner, Purpose purpose) {
    const u32 lease = free_.take();
    leases_[lease].purpose = purpose;
    leases_[lease].released.store(0, std::memory_order_relaxed);
    order_stores();
    leases_[lease].owner = owner;
    return lease;
  }
  // Ends a lease whose owner has released nothing, and takes over what it lists.
  void close(u32 lease) {
    leases_[lease].held = 0;
    order_stores();
    leases_[lease].owner = 0;
    free_.give(lease);
  }

  // Records pins that the items already count, as entries from `first` on. Returns their bits.
  u64 record_pins(u32 lease, size_t first, const u32* slots, size_t count) {
    std::copy_n(slots, count, leases_[lease].slots + first);
    order_stores();
    const u64 entries = ~u64{0} >> (64 - count) << first;
    leases_[lease].held |= entries;
    return entries;
  }
  void record_span(u32 lease, u32 entry, Span span) {
    order_stores();
    static_cast<volatile u64&>(leases_[lease].spans[entry]) = u64{span.count} << 32 | span.first;
    order_stores();
    leases_[lease].held |= u64{1} << entry;
  }

  // Calls give_back(lease, entries) for what that owner, or with 0 anyone, has released; for a
  // claim, abandon(lease) comes first. It leaves the rest of a large release to the next sweep.
  // True if there was anything.
  template <class Abandon, class GiveBack>
  bool sweep(u32 owner, Abandon abandon, GiveBack give_back) {
    if (!sweep_is_due(owner)) return false;
    std::atomic<u64>& words = words_to_sweep(owner);
    u32 swept = 0;
    for_each_bit(words.exchange(0), [&](u32 first) {
      u32 word = first;
      for (; word <= free_.used() / 64 && swept < kSweptAtOnce; word += 64)
        swept += sweep_word(word, owner, abandon, give_back);
      if (word <= free_.used() / 64) words.fetch_or(u64{1} << first);
    });
    return swept;
  }

  void release_all_of(u32 owner);
  void rebuild();
  bool audit() const;

 private:
  static constexpr u32 kSweptAtOnce = 256;

  static bool is_free(const Lease& lease) { return lease.owner == 0; }
  static u64 word_bit(u32 lease) { return u64{1} << lease / 64 % 64; }

  std::atomic<u64>& words_to_sweep(u32 owner) {
    return owner ? own_words_to_sweep_ : memory_.header.words_to_sweep;
  }

  // The mark comes first: a sweeper clears the header's bit and then reads the marks.
  void mark(u32 lease) {
    memory_.leases_to_sweep[lease / 64].fetch_or(u64{1} << lease % 64);
    std::atomic<u64>& words = memory_.header.words_to_sweep;
    if (!(words & word_bit(lease))) words.fetch_or(word_bit(lease));
  }

  template <class Abandon, class GiveBack>
  u32 sweep_word(u32 word, u32 owner, Abandon abandon, GiveBack give_back) {
    std::atomic<u64>& marks = memory_.leases_to_sweep[word];
    u64 chosen = 0;
    for_each_bit(marks, [&](u32 bit) {
      if (!owner || leases_[64 * word + bit].owner == owner) chosen |= u64{1} << bit;
    });
    if (!chosen) return 0;
    marks.fetch_and(~chosen);
    u32 swept = 0;
    for_each_bit(chosen,
                 [&](u32 bit) { swept += sweep_lease(64 * word + bit, abandon, give_back); });
    return swept;
  }

  template <class Abandon, class GiveBack>
  bool sweep_lease(u32 lease, Abandon abandon, GiveBack give_back) {
    Lease& record = leases_[lease];
    const u64 released = record.held & record.released;
    if (!released) return false;
    if (record.purpose == Purpose::claiming) abandon(record);
    record.held &= ~released;
    order_stores();
    give_back(static_cast<const Lease&>(record), released);
    if (!record.held) close(lease);
    return true;
  }

  Memory& memory_;
  Lease* const leases_;
  FreeList<kLeases, Lease> free_;
  // As Header::words_to_sweep, for the marks that this process has made.
  std::atomic<u64> own_words_to_sweep_{0};
};

// Slots that this process has pinned, until it lets go or this is destroyed. In a forked child it
// releases nothing.
class Pins {
 public:
  Pins(Leases& leases, Purpose purpose) : leases_(leases), purpose_(purpose) {}
  ~Pins() { release_all(); }
  Pins(const Pins&) = delete;
  Pins& operator=(const Pins&) = delete;

  // So that add() allocates nothing under the lock.
  void prepare(size_t more) {
    if (slots_.size() + more <= slots_.capacity()) return;
    slots_.reserve(std::max(slots_.size() + more, 2 * slots_.size()));
    parts_.reserve(slots_.capacity() / Lease::kPins + 1);
  }

  // Under the lock, after Leases::require_pins(), and before any release. The items count these
  // pins already.
  void add(u32 owner, const u32* slots, size_t count) {
    size_t first = slots_.size() % Lease::kPins;
    slots_.insert(slots_.end(), slots, slots + count);
    while (count) {
      const size_t taken = std::min(count, Lease::kPins - first);
      if (first == 0) parts_.push_back({leases_.open(owner, purpose_), 0});
      parts_.back().held |= leases_.record_pins(parts_.back().lease, first, slots, taken);
      slots += taken;
      count -= taken;
      first = 0;
    }
  }

  const std::vector<u32>& slots() const { return slots_; }
  size_t lease_count() const { return parts_.size(); }
  u32 lease(size_t index) const { return parts_[index].lease; }
  bool is_ours() const { return generation_ == fork_generation; }

  void release(size_t index) {
    release(parts_[index / Lease::kPins], u64{1} << index % Lease::kPins);
  }

  void release_all() {
    for (Part& part : parts_) release(part, ~u64{0});
    parts_.clear();
    slots_.clear();
  }

 private:
  struct Part {
    u32 lease;
    u64 held;  // once this is 0, the lease may be someone else's
  };

  void release(Part& part, u64 entries) {
    if (part.held & entries && is_ours()) leases_.release(part.lease, part.held & entries);
    part.held &= ~entries;
  }

  Leases& leases_;
  const Purpose purpose_;
  const u32 generation_ = fork_generation;
  std::vector<u32> slots_;
  std::vector<Part> parts_;
};

// One lease of spans that this process holds, until it lets go or this is destroyed. In a forked
// child it releases nothing.
class SpanLease {
 public:
  SpanLease(Leases& leases, Purpose purpose) : leases_(leases), purpose_(purpose) {}
  ~SpanLease() { release(); }
  SpanLease(SpanLease&& other) noexcept
      : leases_(other.leases_),
        purpose_(other.purpose_),
        generation_(other.generation_),
        lease_(std::exchange(other.lease_, 0)) {}

  // Under the lock. The first call opens the lease, so Leases::require() comes before it.
  void record(u32 owner, u32 entry, Span span) {
    if (!lease_) lease_ = leases_.open(owner, purpose_);
    leases_.record_span(lease_, entry, span);
  }
  // Under the lock. What it listed is then the caller's to publish or discard.
  void close() { leases_.close(std::exchange(lease_, 0)); }

  void release() {
    if (lease_ && generation_ == fork_generation) leases_.release(lease_, ~u64{0});
    lease_ = 0;
  }

 private:
  Leases& leases_;
  const Purpose purpose_;
  const u32 generation_ = fork_generation;
  u32 lease_ = 0;
};

}  // namespace shmreplay
