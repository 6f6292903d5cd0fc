#pragma once

#include <optional>

#include "index/index.hpp"
#include "index/wait_queue.hpp"
#include "sync/caller.hpp"

namespace shmreplay {

// One process's attachment to a table: its mappings, its standing as a client, and the only way to
// the lock. Threads share it.
class Engine {
 public:
  Engine(std::string table_name, int control_fd, int rows_fd, int arena_fd,
         const std::vector<std::string>& bell_names);

  // Holds the lock for a scope, repairing first if need be, and wakes waiters afterwards.
  class Locked {
   public:
    // Waits for the caller's timeout, but at least a second.
    Locked(Engine& engine, Caller& caller) : engine_(engine) {
      const RobustLock::Taken taken = engine.header.lock.try_take();
      engine.begin(taken == RobustLock::Taken::no ? engine.wait_for_lock(caller) : taken);
    }
    ~Locked() { engine_.unlock(); }
    Locked(const Locked&) = delete;
    Locked& operator=(const Locked&) = delete;

   private:
    friend Engine;
    explicit Locked(Engine& engine) : engine_(engine) {}  // for a lock that is already held

    Engine& engine_;
  };

  // Starts each call that takes the lock, and needs the GIL: checks that the server runs, and makes
  // this process a client if it is not one yet.
  void enter() {
    check_server();
    if (client_generation_ != fork_generation) enrol();
  }
  u32 client() const { return client_; }

  void check_server() {
    if (header.incarnation.load(std::memory_order_relaxed) != incarnation_ ||
        coarse_now() >= next_probe_)
      probe_server();
  }
  bool server_runs();
  bool client_lives(u32 client);

  // Runs work() under the lock. After a Shortfall, gets the memory without the lock and runs it
  // again.
  template <class Work>
  auto with_lock(Caller& caller, Work work) {
    for (int refusals = 0;;) {
      try {
        const Locked locked(*this, caller);
        return work();
      } catch (const Shortfall& shortfall) {
        make_room(caller, shortfall, refusals);
      }
    }
  }

  // Runs attempt(claims of older waiters) under the lock until it returns 0. Any other result is
  // the number of inserts or samples to wait for.
  template <class Attempt>
  void when_admitted(Caller& caller, Side side, Attempt attempt) {
    u64 ticket = 0;
    try {
      while (Semaphore* const bell = with_lock(caller, [&]() -> Semaphore* {
               u64 need = attempt(wait_queue.claims_ahead(side, ticket));
               // An abandoned reservation may be all that is in the way.
               if (need && header.counters.reserved && index.sweep(0))
                 need = attempt(wait_queue.claims_ahead(side, ticket));
               if (need) return &join_line(caller, side, ticket, need);
               if (ticket) wait_queue.leave(side, ticket);
               return nullptr;
             })) {
        sleep(caller, *bell);
      }
    } catch (...) {
      if (ticket)
        if_lock_is_free([&] { wait_queue.leave(side, ticket); });  // otherwise the claim lapses
      throw;
    }
  }

  // Runs work() only if the lock can be had at once.
  template <class Work>
  bool if_lock_is_free(Work work) {
    RobustLock::Taken taken = header.lock.try_take();
    if (taken == RobustLock::Taken::no) taken = header.lock.spin();
    if (taken == RobustLock::Taken::no) return false;
    if (taken == RobustLock::Taken::from_dead) repair();
    const Locked locked(*this);
    work();
    return true;
  }

  // Gives back what this process has released, if that needs no wait.
  void tidy() {
    if (client_generation_ == fork_generation) if_lock_is_free([&] { index.sweep(client_); });
  }

  void refuse_if_finished() const;
  // Sets the signature's text and the size of a row, unless they are set. Needs a row to fit.
  void publish_signature(Caller& caller, const std::string& signature, u64 row_bytes);
  std::string signature() const;

  // The coordinator's part. Handles made before serve() stay stopped.
  void serve(Caller& caller);
  // Shuts out every attachment but this one, which can still take a last checkpoint.
  void stop() { header.incarnation = incarnation_ = 0; }
  // Takes back what dead clients held. Never waits for the lock.
  void reap();

  const std::string name;
  Memory memory;
  Header& header;
  Index index;
  WaitQueue wait_queue;

 private:
  void enrol();
  void probe_server();
  [[noreturn]] void refuse_stopped();
  std::vector<u32> dead_clients();
  void reclaim(const std::vector<u32>& dead);  // under the lock
  RobustLock::Taken wait_for_lock(Caller& caller);
  void begin(RobustLock::Taken taken);
  void repair();
  void unlock();
  Semaphore& join_line(Caller& caller, Side side, u64& ticket, u64 need);
  void sleep(Caller& caller, Semaphore& bell);
  void make_room(Caller& caller, const Shortfall& shortfall, int& refusals);
  std::string describe_pins() const;

  std::atomic<u64> incarnation_;
  std::atomic<i64> next_probe_{0};
  std::optional<LifeLine> life_line_;
  u32 client_ = 0;
  u32 client_generation_ = 0;
};

constexpr const char* kPurposeNames[] = {"reading", "borrowing", "writing", "streaming", "saving"};

}  // namespace shmreplay
