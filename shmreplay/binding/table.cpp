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

void make_config(Config* self, u32 max_size, u32 max_times_sampled, nb::handle sampler,
                 nb::handle remover, nb::handle limiter, bool sequenced, u32 slot_limit,
                 u32 row_limit, u64 full_rows, u64 max_bytes, u64 key_floor, u64 key_span) {
  const LimiterConfig limits{nb::cast<double>(limiter[0]), nb::cast<u64>(limiter[1]),
                             nb::cast<double>(limiter[2]), nb::cast<double>(limiter[3]),
                             nb::cast<bool>(limiter[4])};
  new (self) Config{max_size,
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

nb::list waiters(Table& table) {
  const Counters counters = Transaction::committed_counters(table.header);
  nb::list found;
  for (const Side side : {kInserting, kSampling}) {
    for (u32 i = 0; i < std::min(table.header.derived.waiting[side], kMaxWaiters); ++i) {
      const Waiter waiter = table.header.lines[side].waiters[i];
      if (waiter.lapses_at < coarse_now() || waiter.client > kMaxClients) continue;
      found.append(nb::make_tuple(table.header.client_pids[waiter.client].load(),
                                  side == kInserting ? "insert" : "sample", waiter.need,
                                  table.index.limiter.explain(side, counters, waiter.need)));
    }
  }
  return found;
}

nb::list clients(Table& table) {
  std::map<u32, std::map<Purpose, u64>> pins;
  table.index.leases.survey(
      [&](u32 owner, Purpose purpose, u64 count) { pins[owner][purpose] += count; });
  nb::list found;
  for (u32 client = 1; client <= kMaxClients; ++client) {
    const i32 pid = table.header.client_pids[client];
    if (!pid) continue;
    nb::dict counts;
    for (const auto& [purpose, count] : pins[client])
      counts[kPurposeNames[static_cast<u32>(purpose)]] = count;
    found.append(nb::make_tuple(pid, table.client_lives(client), counts));
  }
  return found;
}

nb::dict usage(Table& table) {
  const Header& header = table.header;
  const Pool row_pool = header.config.sequenced ? kRows : kSlots;
  nb::dict found;
  found["index_bytes"] = table.memory.control().allocated_bytes();
  found["rows_bytes"] = table.memory.row_data().allocated_bytes();
  found["arena_bytes"] = table.memory.arena_data().allocated_bytes();
  found["arena_live_bytes"] = header.arena.live_bytes;
  found["row_bytes"] = header.row_bytes;
  found["max_bytes"] = header.config.max_bytes;
  found["rows_in_use"] = header.used[row_pool] -
                         std::min<u64>(header.used[row_pool], header.derived.free_count[row_pool]);
  found["huge_pages_due"] = header.huge_pages_due.load();
  return found;
}

// The keys, priorities and ages of about `most` live items, evenly spread over the slots.
nb::object survey(Table& table, u64 most) {
  const u64 used = table.header.used[kSlots];
  const u64 step = std::max<u64>(1, table.header.counters.size / std::max<u64>(1, most));
  const u32 time = table.index.age_clock();
  std::vector<i64> keys;
  std::vector<double> priorities, ages;
  for (u64 slot = 1; slot <= used; slot += step) {
    const Item item = table.memory.items[slot];
    if (item.state != State::live) continue;
    keys.push_back(item.key);
    priorities.push_back(item.priority);
    ages.push_back((time - std::min(time, table.memory.order[slot].born)) / 10.0);
  }
  return nb::make_tuple(to_array(keys), to_array(priorities), to_array(ages));
}

void preallocate(Table& table) {
  PythonCaller caller;
  caller.let_threads_run();
  for (const Pool pool : {kSlots, kRows, kBuckets}) {
    const u64 entry = std::min(table.memory.entries_when_full[pool], table.memory.ceiling(pool));
    table.with_lock(caller, [&] { table.memory.require_entry(pool, entry); });
  }
}

template <class Work>
auto locked(Table& table, nb::handle timeout, Work work) {
  table.enter();
  PythonCaller caller(timeout);
  return table.with_lock(caller, work);
}

}  // namespace

nb::class_<Table> bind_table(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Config>(module, "Config")
      .def("__init__", make_config, "max_size"_a, "max_times_sampled"_a, "sampler"_a, "remover"_a,
           "limiter"_a, "sequenced"_a, "slot_limit"_a, "row_limit"_a, "full_rows"_a, "max_bytes"_a,
           "key_floor"_a, "key_span"_a)
      .def("control_bytes", [](const Config& self) { return Arrays(self, nullptr).bytes; })
      .def("full_index_bytes",
           [](const Config& self) { return Arrays(self, nullptr).bytes_when_full(); })
      .def("format", [](const Config& self, int control_fd) {
        Memory::format(control_fd, self, system_random_bits());
      });
  nb::class_<HandleRandom>(module, "Random").def(nb::init<u64>());

  const auto any = nb::arg().none();
  nb::class_<Table> table(module, "Table", nb::is_weak_referenceable());
  table.def(nb::init<std::string, int, int, int, const std::vector<std::string>&>())
      .def("enter", &Table::enter)
      .def("server_runs", &Table::server_runs)
      .def("check_server", &Table::check_server)
      .def("refuse_if_finished", &Table::refuse_if_finished)
      .def("signature", &Table::signature)
      .def(
          "publish_signature",
          [](Table& self, const std::string& signature, u64 row_bytes, nb::handle timeout) {
            PythonCaller caller(timeout);
            self.publish_signature(caller, signature, row_bytes);
          },
          nb::arg(), nb::arg(), any)
      .def("size", [](Table& self) { return Transaction::committed_counters(self.header).size; })
      .def("counters",
           [](Table& self) {
             return counters_to_dict(Transaction::committed_counters(self.header));
           })
      .def("finished", [](Table& self) { return self.header.finished != 0; })
      .def("can_insert",
           [](Table& self, u64 count) {
             return self.index.limiter.can_insert(Transaction::committed_counters(self.header),
                                                  count);
           })
      .def("can_sample",
           [](Table& self, u64 count) {
             return self.index.limiter.can_sample(Transaction::committed_counters(self.header),
                                                  count);
           })
      .def("missing_for_sample",
           [](Table& self, u64 count) {
             return self.index.limiter.explain(kSampling,
                                               Transaction::committed_counters(self.header), count);
           })
      .def(
          "check_priorities",
          [](Table& self, nb::handle given, size_t count) {
            ParsedPriorities(given, count).check(self, count);
          },
          any, nb::arg())
      .def("largest_batch", [](Table& self) { return self.index.limiter.largest_batch(); })
      .def("waiters", waiters)
      .def("clients", clients)
      .def("usage", usage)
      .def("survey", survey)
      .def("lock_holder", [](Table& self) { return self.header.lock.holder(); })
      .def(
          "total_weight",
          [](Table& self, nb::handle timeout) {
            return locked(self, timeout, [&] { return self.index.selectors.total_weight(); });
          },
          any)
      .def(
          "finish",
          [](Table& self, nb::handle timeout) {
            locked(self, timeout, [&] { self.header.finished = 1; });
          },
          any)
      .def(
          "reset",
          [](Table& self, nb::handle timeout) {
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
          [](Table& self, nb::handle timeout) {
            return locked(self, timeout, [&] { return self.index.sweep(0), self.index.audit(); });
          },
          any)
      .def(
          "serve",
          [](Table& self, nb::handle timeout) {
            PythonCaller caller(timeout);
            self.serve(caller);
          },
          any)
      .def("preallocate", preallocate)
      .def("give_head_start",
           [](Table& self, bool in_arena) { self.memory.give_head_start(in_arena); })
      .def("reap", &Table::reap, nb::call_guard<nb::gil_scoped_release>())
      .def(
          "allocate_ahead", [](Table& self) { return self.memory.allocate_ahead(); },
          nb::call_guard<nb::gil_scoped_release>())
      .def("stop", &Table::stop);
  return table;
}

}  // namespace shmreplay
