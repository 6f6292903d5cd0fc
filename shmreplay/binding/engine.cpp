// Making a table, running it and looking at it.
#include <map>

#include "binding/counters.hpp"
#include "binding/python.hpp"
#include "storage/transaction.hpp"

namespace shmreplay {
namespace {

SelectorConfig parse_selector(nb::handle pair) {
  return {static_cast<SelectorKind>(nb::cast<u32>(pair[0])), nb::cast<double>(pair[1])};
}

void make_config(EngineConfig* self, u32 max_size, u32 max_times_sampled, nb::handle sampler,
                 nb::handle remover, nb::handle limiter, bool sequenced, u32 slot_limit,
                 u32 row_limit, u64 full_rows, u64 max_bytes, u64 key_floor, u64 key_span) {
  const LimiterConfig limits{nb::cast<double>(limiter[0]), nb::cast<u64>(limiter[1]),
                             nb::cast<double>(limiter[2]), nb::cast<double>(limiter[3]),
                             nb::cast<bool>(limiter[4])};
  new (self) EngineConfig{max_size,
                          max_times_sampled,
                          parse_selector(sampler),
                          parse_selector(remover),
                          limits,
                          sequenced,
                          slot_limit,
                          row_limit,
                          full_rows,
                          max_bytes,
                          key_floor,
                          key_span};
}

nb::list waiters(Engine& engine) {
  const Counters counters = Transaction::committed_counters(engine.header);
  nb::list found;
  for (const Side side : {kInserting, kSampling}) {
    for (u32 i = 0; i < std::min(engine.header.derived.waiting[side], kMaxWaiters); ++i) {
      const Waiter waiter = engine.header.wait_queues[side].waiters[i];
      if (waiter.lapses_at < coarse_now() || waiter.client > kMaxClients) continue;
      found.append(nb::make_tuple(engine.header.client_pids[waiter.client].load(),
                                  side == kInserting ? "insert" : "sample", waiter.need,
                                  engine.index.limiter.explain(side, counters, waiter.need)));
    }
  }
  return found;
}

nb::list clients(Engine& engine) {
  std::map<u32, std::map<Purpose, u64>> pins;
  engine.index.leases.survey(
      [&](u32 owner, Purpose purpose, u64 count) { pins[owner][purpose] += count; });
  nb::list found;
  for (u32 client = 1; client <= kMaxClients; ++client) {
    const i32 pid = engine.header.client_pids[client];
    if (!pid) continue;
    nb::dict counts;
    for (const auto& [purpose, count] : pins[client])
      counts[kPurposeNames[static_cast<u32>(purpose)]] = count;
    found.append(nb::make_tuple(pid, engine.client_lives(client), counts));
  }
  return found;
}

nb::dict usage(Engine& engine) {
  const Header& header = engine.header;
  const Pool row_pool = header.config.sequenced ? kRows : kSlots;
  nb::dict found;
  found["index_bytes"] = engine.memory.control().allocated_bytes();
  found["rows_bytes"] = engine.memory.row_data().allocated_bytes();
  found["arena_bytes"] = engine.memory.arena_data().allocated_bytes();
  found["arena_live_bytes"] = header.arena.live_bytes;
  found["row_bytes"] = header.row_bytes;
  found["max_bytes"] = header.config.max_bytes;
  found["rows_in_use"] = header.used[row_pool] -
                         std::min<u64>(header.used[row_pool], header.derived.free_count[row_pool]);
  found["huge_pages_due"] = header.huge_pages_due.load();
  return found;
}

// The keys, priorities and ages of about `most` live items, evenly spread over the slots.
nb::object survey(Engine& engine, u64 most) {
  const u64 used = engine.header.used[kSlots];
  const u64 step = std::max<u64>(1, engine.header.counters.size / std::max<u64>(1, most));
  const u32 time = engine.index.age_clock();
  std::vector<i64> keys;
  std::vector<double> priorities, ages;
  for (u64 slot = 1; slot <= used; slot += step) {
    const Item item = engine.memory.items[slot];
    if (item.state != State::live) continue;
    keys.push_back(item.key);
    priorities.push_back(item.priority);
    ages.push_back((time - std::min(time, engine.memory.order[slot].born)) / 10.0);
  }
  return nb::make_tuple(to_array(keys), to_array(priorities), to_array(ages));
}

void preallocate(Engine& engine) {
  PythonCaller caller;
  caller.let_threads_run();
  for (const Pool pool : {kSlots, kRows, kBuckets}) {
    const u64 entry = std::min(engine.memory.entries_when_full[pool], engine.memory.ceiling(pool));
    engine.with_lock(caller, [&] { engine.memory.require_entry(pool, entry); });
  }
}

template <class Work>
auto locked(Engine& engine, nb::handle timeout, Work work) {
  engine.enter();
  PythonCaller caller(timeout);
  return engine.with_lock(caller, work);
}

}  // namespace

nb::class_<Engine> bind_engine(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<EngineConfig>(module, "EngineConfig")
      .def("__init__", make_config, "max_size"_a, "max_times_sampled"_a, "sampler"_a, "remover"_a,
           "limiter"_a, "sequenced"_a, "slot_limit"_a, "row_limit"_a, "full_rows"_a, "max_bytes"_a,
           "key_floor"_a, "key_span"_a)
      .def("control_bytes", [](const EngineConfig& self) { return Arrays(self, nullptr).bytes; })
      .def("full_index_bytes",
           [](const EngineConfig& self) { return Arrays(self, nullptr).bytes_when_full(); })
      .def("format", [](const EngineConfig& self, int control_fd) {
        Memory::format(control_fd, self, system_random_bits());
      });
  nb::class_<HandleRandom>(module, "Random").def(nb::init<u64>());

  const auto any = nb::arg().none();
  nb::class_<Engine> engine(module, "Engine", nb::is_weak_referenceable());
  engine.def(nb::init<std::string, int, int, int, const std::vector<std::string>&>())
      .def("enter", &Engine::enter)
      .def("server_runs", &Engine::server_runs)
      .def("check_server", &Engine::check_server)
      .def("refuse_if_finished", &Engine::refuse_if_finished)
      .def("signature", &Engine::signature)
      .def(
          "publish_signature",
          [](Engine& self, const std::string& signature, u64 row_bytes, nb::handle timeout) {
            PythonCaller caller(timeout);
            self.publish_signature(caller, signature, row_bytes);
          },
          nb::arg(), nb::arg(), any)
      .def("size", [](Engine& self) { return Transaction::committed_counters(self.header).size; })
      .def("counters",
           [](Engine& self) {
             return counters_to_dict(Transaction::committed_counters(self.header));
           })
      .def("finished", [](Engine& self) { return self.header.finished != 0; })
      .def("can_insert",
           [](Engine& self, u64 count) {
             return self.index.limiter.can_insert(Transaction::committed_counters(self.header),
                                                  count);
           })
      .def("can_sample",
           [](Engine& self, u64 count) {
             return self.index.limiter.can_sample(Transaction::committed_counters(self.header),
                                                  count);
           })
      .def("missing_for_sample",
           [](Engine& self, u64 count) {
             return self.index.limiter.explain(kSampling,
                                               Transaction::committed_counters(self.header), count);
           })
      .def(
          "check_priorities",
          [](Engine& self, nb::handle given, size_t count) {
            ParsedPriorities(given, count).check(self, count);
          },
          any, nb::arg())
      .def("largest_batch", [](Engine& self) { return self.index.limiter.largest_batch(); })
      .def("waiters", waiters)
      .def("clients", clients)
      .def("usage", usage)
      .def("survey", survey)
      .def("lock_holder", [](Engine& self) { return self.header.lock.holder(); })
      .def(
          "total_weight",
          [](Engine& self, nb::handle timeout) {
            return locked(self, timeout, [&] { return self.index.selectors.total_weight(); });
          },
          any)
      .def(
          "finish",
          [](Engine& self, nb::handle timeout) {
            locked(self, timeout, [&] { self.header.finished = 1; });
          },
          any)
      .def(
          "reset",
          [](Engine& self, nb::handle timeout) {
            locked(self, timeout, [&] {
              Counters zeros{};
              zeros.next_key = self.header.counters.next_key;
              Random unused(0);
              self.index.replace_contents(0, zeros, unused);
            });
          },
          any)
      .def(
          "audit",
          [](Engine& self, nb::handle timeout) {
            return locked(self, timeout, [&] { return self.index.sweep(0), self.index.audit(); });
          },
          any)
      .def(
          "serve",
          [](Engine& self, nb::handle timeout) {
            PythonCaller caller(timeout);
            self.serve(caller);
          },
          any)
      .def("preallocate", preallocate)
      .def("give_head_start",
           [](Engine& self, bool in_arena) { self.memory.give_head_start(in_arena); })
      .def("reap", &Engine::reap, nb::call_guard<nb::gil_scoped_release>())
      .def(
          "allocate_ahead", [](Engine& self) { return self.memory.allocate_ahead(); },
          nb::call_guard<nb::gil_scoped_release>())
      .def("stop", &Engine::stop);
  return engine;
}

}  // namespace shmreplay
