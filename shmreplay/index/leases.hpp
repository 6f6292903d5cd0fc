#pragma once

#include <utility>
#include <vector>

#include "storage/free_list.hpp"
#include "storage/memory.hpp"
#include "sync/liveness.hpp"

namespace shmreplay {

// The shared record of who pins what. Releasing a pin takes no lock: it sets a flag, and a later
// sweep, by anyone who holds the lock, does the rest.
class Leases {
 public:
  explicit Leases(Memory& memory)
      : memory_(memory), leases_(memory.leases), free_(memory.header, memory.leases) {}

  // Without the lock.
  void release(u32 lease, u64 mask) {
    leases_[lease].released.fetch_or(mask);
    crash_point();
    mark(lease);
    own_words_to_sweep.fetch_or(word_bit(lease));
  }

  // Calls visit(owner, purpose, pins) for each lease. Without the lock, the counts are approximate.
  template <class Visit>
  void survey(Visit visit) const {
    for (u32 lease = 1; lease <= free_.used(); ++lease) {
      const Lease& record = leases_[lease];
      const u64 pins = static_cast<u64>(__builtin_popcountll(record.held & ~record.released));
      if (const u32 owner = record.owner; owner && pins) visit(owner, record.purpose, pins);
    }
  }

  // The rest needs the lock.
  void require(u64 pins) { memory_.require_spare(kLeases, pins / 64 + 1); }

  u32 open(u32 owner, Purpose purpose) {
    const u32 lease = free_.take();
    leases_[lease].purpose = purpose;
    leases_[lease].released.store(0, std::memory_order_relaxed);
    order_stores();
    leases_[lease].owner = owner;
    return lease;
  }

  // Records pins that the items already count, at places from first on. Returns their mask.
  u64 record(u32 lease, size_t first, const u32* slots, size_t count) {
    std::copy_n(slots, count, leases_[lease].slots + first);
    order_stores();
    const u64 mask = ~u64{0} >> (64 - count) << first;
    leases_[lease].held |= mask;
    return mask;
  }

  // Calls unpin(slot) for each pin of this owner that this process has released, or with 0 for each
  // released pin. True if there was one.
  template <class Unpin>
  bool sweep(u32 owner, Unpin unpin) {
    std::atomic<u64>& words = owner ? own_words_to_sweep : memory_.header.words_to_sweep;
    if (!words.load(std::memory_order_relaxed)) return false;
    bool swept = false;
    for_each_bit(words.exchange(0), [&](u32 first) {
      for (u32 word = first; word <= free_.used() / 64; word += 64)
        swept |= sweep_word(word, owner, unpin);
    });
    return swept;
  }

  void release_all_of(u32 owner) {
    for (u32 lease = 1; lease <= free_.used(); ++lease) {
      if (leases_[lease].owner == owner) release(lease, ~u64{0});
    }
  }

  template <class Visit>
  void for_each_pin(Visit visit) const {
    for (u32 lease = 1; lease <= free_.used(); ++lease) {
      for_each_bit(leases_[lease].held, [&](u32 bit) { visit(leases_[lease].slots[bit]); });
    }
  }

  void rebuild() {
    for (u32 lease = 1; lease <= free_.used(); ++lease) {
      if (leases_[lease].held) {
        mark(lease);  // the dead process may have cleared the mark and no more
      } else {
        leases_[lease].owner = 0;
      }
    }
    free_.rebuild(is_free);
  }

  bool audit() const {
    for (u32 lease = 1; lease <= free_.used(); ++lease) {
      if (is_free(leases_[lease]) != (leases_[lease].held == 0)) return false;
    }
    return free_.audit(is_free);
  }

  // As Header::words_to_sweep, for the marks that this process has made.
  std::atomic<u64> own_words_to_sweep{0};

 private:
  static bool is_free(const Lease& lease) { return lease.owner == 0; }

  template <class Visit>
  static void for_each_bit(u64 bits, Visit visit) {
    for (; bits; bits &= bits - 1) visit(static_cast<u32>(__builtin_ctzll(bits)));
  }

  static u64 word_bit(u32 lease) { return u64{1} << lease / 64 % 64; }

  // The mark comes first: a sweeper clears the header's bit and then reads the marks.
  void mark(u32 lease) {
    memory_.leases_to_sweep[lease / 64].fetch_or(u64{1} << lease % 64);
    std::atomic<u64>& words = memory_.header.words_to_sweep;
    if (!(words & word_bit(lease))) words.fetch_or(word_bit(lease));
  }

  template <class Unpin>
  bool sweep_word(u32 word, u32 owner, Unpin unpin) {
    std::atomic<u64>& marks = memory_.leases_to_sweep[word];
    u64 chosen = 0;
    for_each_bit(marks, [&](u32 bit) {
      chosen |= u64{!owner || leases_[64 * word + bit].owner == owner} << bit;
    });
    if (!chosen) return false;
    marks.fetch_and(~chosen);
    bool swept = false;
    for_each_bit(chosen, [&](u32 bit) { swept |= sweep_lease(64 * word + bit, unpin); });
    return swept;
  }

  template <class Unpin>
  bool sweep_lease(u32 lease, Unpin unpin) {
    Lease& record = leases_[lease];
    const u64 released = record.held & record.released;
    if (!released) return false;
    record.held &= ~released;
    order_stores();
    for_each_bit(released, [&](u32 bit) { unpin(record.slots[bit]); });
    if (!record.held) {
      record.owner = 0;
      free_.give(lease);
    }
    return true;
  }

  Memory& memory_;
  Lease* const leases_;
  FreeList<kLeases, Lease, &Lease::next_free> free_;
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
    parts_.reserve(slots_.capacity() / 64 + 1);
  }

  // Under the lock, after Leases::require(), and before any release. The items count these pins.
  void add(u32 owner, const u32* slots, size_t count) {
    while (count) {
      const size_t first = slots_.size() % 64, taken = std::min(count, 64 - first);
      if (first == 0) parts_.push_back({leases_.open(owner, purpose_), 0});
      parts_.back().held |= leases_.record(parts_.back().lease, first, slots, taken);
      slots_.insert(slots_.end(), slots, slots + taken);
      slots += taken;
      count -= taken;
    }
  }

  const std::vector<u32>& slots() const { return slots_; }
  bool is_ours() const { return generation_ == fork_generation; }

  void release(size_t index) { release(parts_[index / 64], u64{1} << index % 64); }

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

  void release(Part& part, u64 mask) {
    if (part.held & mask && is_ours()) leases_.release(part.lease, part.held & mask);
    part.held &= ~mask;
  }

  Leases& leases_;
  const Purpose purpose_;
  const u32 generation_ = fork_generation;
  std::vector<u32> slots_;
  std::vector<Part> parts_;
};

}  // namespace shmreplay
