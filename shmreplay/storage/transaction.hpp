#pragma once

#include "storage/layout.hpp"

namespace shmreplay {

// Until commit(), the death of its process undoes the logged stores and restores the counters.
// Needs the table's lock. Transactions do not nest, and nothing may throw inside one.
class Transaction {
 public:
  explicit Transaction(Header& header) : header_(header) {
    header.undo.length = 0;
    header.counters_before = header.counters;
    advance(header);
  }
  Transaction(const Transaction&) = delete;
  Transaction& operator=(const Transaction&) = delete;

  // One store, which makes the transaction's changes last.
  void commit() const { advance(header_); }

  // The first step of repair.
  static void roll_back_if_open(Header& header, const UndoLog& log) {
    if (header.transaction % 2 == 0) return;
    log.undo();
    header.counters = header.counters_before;
    advance(header);
  }

  // The counters as of the last transaction that closed. Needs no lock, and waits for nobody.
  static Counters committed_counters(const Header& header) {
    Counters counters;
    for (int attempt = 0; attempt < 10'000; ++attempt) {
      const u64 seen = header.transaction.load(std::memory_order_acquire);
      counters = seen % 2 ? header.counters_before : header.counters;
      std::atomic_thread_fence(std::memory_order_acquire);
      if (header.transaction.load(std::memory_order_relaxed) == seen) break;
    }
    return counters;
  }

 private:
  static void advance(Header& header) {
    order_stores();
    header.transaction.store(header.transaction.load(std::memory_order_relaxed) + 1,
                             std::memory_order_release);
    std::atomic_thread_fence(std::memory_order_release);
    order_stores();
  }

  Header& header_;
};

}  // namespace shmreplay
