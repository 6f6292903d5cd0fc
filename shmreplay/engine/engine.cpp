#include "engine/engine.hpp"

#include <unistd.h>

#include <map>

namespace shmreplay {
namespace {

constexpr u64 kCoordinatorByte = 0;
constexpr i64 kProbeInterval = 250 * kMillisecond;
constexpr i64 kLockSlice = 20 * kMillisecond;
constexpr i64 kShortestLockWait = kSecond;

}  // namespace

Engine::Engine(std::string table_name, int control_fd, int rows_fd, int arena_fd,
               const std::vector<std::string>& bell_names)
    : name(std::move(table_name)),
      memory(control_fd, rows_fd, arena_fd),
      header(memory.header),
      index(memory),
      wait_queue(header, index.limiter, bell_names),
      incarnation_(header.incarnation | 1) {}  // odd, so never that of a stopped server

// Takes no table lock, so that attaching never waits. The byte's lock comes before the process id,
// and a reaper holds that lock while it clears the id.
void Engine::enrol() {
  life_line_.emplace(memory.control().fd());
  for (u32 client = 1; client <= kMaxClients; ++client) {
    if (header.client_pids[client] || !try_lock_byte(life_line_->fd(), client)) continue;
    if (i32 vacant = 0; header.client_pids[client].compare_exchange_strong(vacant, getpid())) {
      client_ = client;
      client_generation_ = fork_generation;
      return;
    }
    unlock_byte(life_line_->fd(), client);
  }
  fail(Fault::order, "table '", name, "' has ", kMaxClients,
       " attached processes, which is the limit");
}

bool Engine::client_lives(u32 client) { return byte_is_locked(memory.control().fd(), client); }

bool Engine::server_runs() {
  return header.incarnation == incarnation_ &&
         byte_is_locked(memory.control().fd(), kCoordinatorByte);
}

void Engine::refuse_stopped() {
  next_probe_ = 0;
  fail(Fault::stopped, "the server of table '", name,
       header.incarnation ? "' has died" : "' has stopped");
}

void Engine::probe_server() {
  if (!server_runs()) refuse_stopped();
  next_probe_ = coarse_now() + kProbeInterval;
}

void Engine::serve(Caller& caller) {
  enrol();
  header.incarnation = incarnation_ = system_random_bits() | 1;
  if (!try_lock_byte(life_line_->fd(), kCoordinatorByte))
    fail(Fault::order, "table '", name, "' has a coordinator");
  const u64 random_bits = system_random_bits();
  with_lock(caller, [&] {
    Counters& counters = header.counters;
    counters.next_key =
        draw_key_base(memory.config, memory.limits[kBuckets], counters.next_key, random_bits);
  });
}

std::vector<u32> Engine::dead_clients() {
  std::vector<u32> dead;
  for (u32 client = 1; client <= kMaxClients; ++client) {
    if (header.client_pids[client] && !client_lives(client)) dead.push_back(client);
  }
  return dead;
}

void Engine::reclaim(const std::vector<u32>& dead) {
  for (const u32 client : dead) {
    // Holding its byte proves that the number has not gone to a newcomer meanwhile.
    if (!try_lock_byte(life_line_->fd(), client)) continue;
    index.leases.release_all_of(client);
    index.sweep(0);
    wait_queue.remove_client(client);
    order_stores();
    header.client_pids[client] = 0;
    unlock_byte(life_line_->fd(), client);
  }
}

void Engine::reap() {
  const std::vector<u32> dead = dead_clients();
  // Pins that the living have released are left to them, which keeps seeded runs repeatable.
  const bool refund_due = header.counters.reserved && header.words_to_sweep;
  if (dead.empty() && !header.lock.holder_died() && !refund_due) return;
  if_lock_is_free([&] {
    reclaim(dead);
    if (header.counters.reserved) index.sweep(0);
  });
}

// From here the critical section runs without the GIL, which must not be awaited under the lock.
RobustLock::Taken Engine::wait_for_lock(Caller& caller) {
  RobustLock::Taken taken = header.lock.spin();
  for (const i64 began = now(); taken == RobustLock::Taken::no;) {
    const bool patient = caller.time_left() > 0 || now() - began < kShortestLockWait;
    if (!patient) {
      fail(Fault::deadline, "timed out waiting for the lock of table '", name, "', which process ",
           header.lock.holder(),
           " holds; if that process is stopped (Ctrl-Z, a debugger), resume or kill it");
    }
    caller.let_threads_run();
    taken = header.lock.take_within(kLockSlice);
    if (taken != RobustLock::Taken::no) break;
    caller.check_signals();
    check_server();
  }
  return taken;
}

void Engine::repair() {
  index.repair();
  order_stores();
  header.lock.mark_repaired();
}

void Engine::begin(RobustLock::Taken taken) {
  if (taken == RobustLock::Taken::from_dead) repair();
  // A write must not be acknowledged after the last checkpoint has been taken.
  if (header.incarnation.load(std::memory_order_relaxed) != incarnation_) {
    header.lock.release();
    refuse_stopped();
  }
  if (index.leases.own_words_to_sweep.load(std::memory_order_relaxed)) index.sweep(client_);
}

// Rings after the release, so that nobody wakes only to find the lock taken.
void Engine::unlock() {
  const u32 bells = wait_queue.anyone_waits() ? wait_queue.bells_due() : 0;
  crash_point();
  header.lock.release();
  crash_point();
  if (bells) wait_queue.ring(bells);
}

Semaphore& Engine::join_line(Caller& caller, Side side, u64& ticket, u64 need) {
  if (caller.time_left() == 0) {
    fail(Fault::deadline, "timed out after ", caller.timeout_seconds(), " s waiting to ",
         side == kInserting ? "insert into" : "sample from", " table '", name,
         "': ", index.limiter.explain(side, header.counters, need));
  }
  return wait_queue.join(side, ticket, client_, need);
}

void Engine::sleep(Caller& caller, Semaphore& bell) {
  caller.let_threads_run();
  bell.wait(std::min(WaitQueue::kSlice, caller.time_left()));
  caller.check_signals();
  check_server();
}

void Engine::refuse_if_finished() const {
  if (header.finished)
    fail(Fault::finished, "table '", name,
         "' is finished and takes no more inserts; reset() reopens it");
}

std::string Engine::describe_pins() const {
  std::map<std::pair<i32, Purpose>, u64> pins;
  index.leases.survey([&](u32 owner, Purpose purpose, u64 count) {
    pins[{header.client_pids[owner], purpose}] += count;
  });
  std::string description;
  for (const auto& [holder, count] : pins) {
    description += text(description.empty() ? "; release what is pinned: process " : ", process ",
                        holder.first, " pins ", counted(count, "item"), " (",
                        kPurposeNames[static_cast<u32>(holder.second)], ")");
  }
  return description;
}

void Engine::make_room(Caller& caller, const Shortfall& shortfall, int& refusals) {
  const auto [pool, entry, more] = shortfall;
  caller.check_signals();
  caller.let_threads_run();
  const u64 ceiling = memory.ceiling(pool);
  if (entry <= ceiling && memory.back_generously(pool, entry, more)) return;
  if (++refusals < 3) {  // dead clients and released pins may hold what is missing
    const std::vector<u32> dead = dead_clients();
    const Locked locked(*this, caller);
    reclaim(dead);
    index.sweep(0);
    return;
  }
  const std::string engine = text("table '", name, "' ");
  if (entry <= ceiling) {
    const Segment& segment = memory.segment_of(pool);
    const char* const remedy = segment.shares_file_system_with(memory.control())
                                   ? "enlarge it (docker run --shm-size), run `shmreplay clean`, "
                                     "lower max_size or use storage.Memmap"
                                   : "make room on that disk, or lower max_size";
    fail(Fault::out_of_space, engine, "needs ", memory.bytes_to_back(pool, entry),
         " more bytes, and its file system has ", segment.free_bytes(), " bytes free; ", remedy,
         describe_pins());
  }
  if (pool == kArena || (pool == kRows && entry <= memory.limits[kRows])) {
    const u64 unit = pool == kRows ? header.row_bytes : 1;
    const u64 used = std::min(ceiling, pool == kRows ? header.used[kRows] : header.arena.top);
    fail(Fault::out_of_space, engine, "needs ", (entry - used) * unit, " more bytes, and has ",
         (ceiling - used) * unit, " bytes free below its max_bytes of ", memory.config.max_bytes,
         "; raise max_bytes or lower max_size", describe_pins());
  }
  fail(Fault::out_of_space, engine, "has used all ", ceiling, " of its ",
       pool == kLeases ? "leases"
       : pool == kRows ? "rows"
                       : "slots",
       describe_pins());
}

void Engine::publish_signature(Caller& caller, const std::string& signature, u64 row_bytes) {
  if (signature.size() > kMaxSignatureBytes) {
    fail(Fault::value, "the signature takes ", signature.size(),
         " bytes to describe; the limit is ", kMaxSignatureBytes);
  }
  const u64 offset = static_cast<u64>(memory.signature - memory.control().data());
  if (!memory.control().allocate(offset, offset + signature.size())) {
    fail(Fault::out_of_space, "table '", name, "' needs ", signature.size(),
         " bytes for its signature, and /dev/shm has ", memory.control().free_bytes(),
         " bytes free; enlarge it (docker run --shm-size) or run `shmreplay clean`");
  }
  const Locked locked(*this, caller);
  if (header.signature_bytes) return;
  signature.copy(memory.signature, signature.size());
  header.row_bytes = row_bytes;
  order_stores();
  header.signature_bytes = static_cast<u32>(signature.size());
}

std::string Engine::signature() const { return {memory.signature, header.signature_bytes}; }

}  // namespace shmreplay
