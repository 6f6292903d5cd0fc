// Making a table and running it.
#include "binding/python.hpp"
#include "engine/update.hpp"

namespace shmreplay {
namespace {

SelectorConfig parse_selector(nb::handle selector) {
  return {nb::cast<SelectorKind>(selector[0]), nb::cast<double>(selector[1]),
          nb::cast<bool>(selector[2]), nb::cast<double>(selector[3])};
}

LimiterConfig parse_limiter(nb::handle limiter) {
  return {nb::cast<double>(limiter.attr("samples_per_insert")),
          nb::cast<u64>(limiter.attr("min_size_to_sample")),
          nb::cast<double>(limiter.attr("min_diff")), nb::cast<double>(limiter.attr("max_diff")),
          nb::cast<bool>(limiter.attr("refunds_deletes"))};
}

// From an ItemsConfig, or None in a plain table.
ItemShape parse_items(ItemKind kind, nb::handle items) {
  if (kind == ItemKind::plain) return {kind, 1, 1, false, 1, false, false, false, 0};
  const nb::object frame_stack = items.attr("frame_stack");
  return {kind,
          nb::cast<u32>(items.attr("length")),
          nb::cast<u32>(items.attr("stride")),
          nb::cast<bool>(items.attr("pad")),
          frame_stack.is_none() ? 1 : nb::cast<u32>(frame_stack),
          nb::cast<bool>(items.attr("zero_padding")),
          nb::cast<bool>(items.attr("tails")),
          !items.attr("future").is_none(),
          nb::cast<u32>(items.attr("before"))};
}

Compression parse_compression(nb::handle compress) {
  if (!PyBool_Check(compress.ptr())) return Compression::listed;
  return nb::cast<bool>(compress) ? Compression::large_leaves : Compression::none;
}

void make_config(EngineConfig* self, u32 max_size, u32 max_times_sampled, nb::handle sampler,
                 nb::handle remover, nb::handle limiter, ItemKind item_kind, nb::handle items,
                 u32 row_limit, u64 full_rows, u64 max_bytes, bool preallocate, u64 key_floor,
                 u64 key_span, nb::handle compress, bool has_mutable_leaves, bool versioned,
                 bool version_is_observed) {
  new (self) EngineConfig{max_size,
                          max_times_sampled,
                          parse_selector(sampler),
                          parse_selector(remover),
                          parse_limiter(limiter),
                          parse_items(item_kind, items),
                          row_limit,
                          full_rows,
                          max_bytes,
                          preallocate,
                          key_floor,
                          key_span,
                          parse_compression(compress),
                          has_mutable_leaves,
                          versioned,
                          version_is_observed};
}

void make_row_shape(RowShape* self, u64 bytes, u32 chunk_bits, nb::handle version,
                    u32 packed_leaves, u64 listed_pieces, u64 mutable_bytes, bool side_by_side) {
  if (mutable_bytes > std::min(bytes, kMostMutableBytes)) fail(Fault::value, "no such rows");
  new (self)
      RowShape{bytes, chunk_bits, packed_leaves, {}, mutable_bytes, side_by_side, listed_pieces};
  if (version.is_none()) return;
  self->version = {nb::cast<u64>(version[0]), nb::cast<u32>(version[1]),
                   nb::cast<bool>(version[2])};
}

void format_table(const EngineConfig& config, int control_fd) {
  Memory::format(control_fd, config, system_random_bits());
}

template <class Work>
auto locked(Engine& engine, nb::handle timeout, Work work) {
  engine.enter();
  PythonCaller caller(timeout);
  return engine.with_lock(caller, work);
}

void publish_signature(Engine& engine, const std::string& signature, const RowShape& rows,
                       nb::handle timeout) {
  engine.enter();
  PythonCaller caller(timeout);
  engine.publish_signature(caller, signature, rows);
}

double total_weight(Engine& engine, nb::handle timeout) {
  return locked(engine, timeout, [&] { return engine.index.selectors.sampler->total_weight(); });
}

void finish(Engine& engine, nb::handle timeout) {
  locked(engine, timeout, [&] { engine.header.finished = 1; });
}

void reset_table(Engine& engine, nb::handle timeout) {
  engine.enter();
  PythonCaller caller(timeout);
  reset(engine, caller);
}

std::vector<std::string> audit(Engine& engine, nb::handle timeout) {
  return locked(engine, timeout, [&] { return engine.index.audit(); });
}

void serve(Engine& engine, nb::handle timeout) {
  PythonCaller caller(timeout);
  engine.serve(caller);
}

void preallocate(Engine& engine) {
  PythonCaller caller;
  caller.let_threads_run();
  for (u32 number = 0; number < kPoolCount; ++number) {
    const Pool pool{number};
    const u64 entry = std::min(engine.memory.when_full(pool), engine.memory.limits[pool]);
    engine.with_lock(caller, [&] { engine.memory.require_entry(pool, entry); });
  }
}

}  // namespace

nb::class_<Engine> bind_engine(nb::module_& module) {
  nb::class_<EngineConfig>(module, "EngineConfig")
      .def("__init__", make_config, "max_size"_a, "max_times_sampled"_a, "sampler"_a, "remover"_a,
           "limiter"_a, "item_kind"_a, "items"_a.none(), "row_limit"_a, "full_rows"_a,
           "max_bytes"_a, "preallocate"_a, "key_floor"_a, "key_span"_a, "compress"_a,
           "has_mutable_leaves"_a, "versioned"_a, "version_is_observed"_a)
      .def("control_bytes", [](const EngineConfig& self) { return Arrays(self, nullptr).bytes; })
      .def("full_index_bytes",
           [](const EngineConfig& self) { return Arrays(self, nullptr).bytes_when_full(); })
      .def("format", format_table, "control_fd"_a);
  nb::class_<RowShape>(module, "RowShape")
      .def("__init__", make_row_shape, "bytes"_a, "chunk_bits"_a, "version"_a.none(),
           "packed_leaves"_a, "listed_pieces"_a, "mutable_bytes"_a, "side_by_side"_a);
  module.attr("MOST_MUTABLE_BYTES") = kMostMutableBytes;
  nb::class_<HandleRandom>(module, "Random").def(nb::init<u64>(), "seed"_a);

  const auto without_gil = nb::call_guard<nb::gil_scoped_release>();
  nb::class_<Engine> engine(module, "Engine", nb::is_weak_referenceable());
  engine
      .def(nb::init<std::string, int, int, int, const std::vector<std::string>&>(), "name"_a,
           "control"_a, "rows"_a, "arena"_a, "semaphores"_a)
      .def("enter", &Engine::enter)
      .def("publish_signature", publish_signature, "text"_a, "rows"_a, "timeout"_a.none())
      .def("total_weight", total_weight, "timeout"_a.none())
      .def("finish", finish, "timeout"_a.none())
      .def("reset", reset_table, "timeout"_a.none())
      .def("audit", audit, "timeout"_a.none())
      .def("wake_waiters", [](Engine& self) { self.wait_queue.wake_all(); })
      .def("serve", serve, "timeout"_a.none())
      .def("preallocate", preallocate)
      .def(
          "give_head_start",
          [](Engine& self, bool in_arena) { self.memory.give_head_start(in_arena); }, "in_arena"_a)
      .def("reap", &Engine::reap, without_gil)
      .def("manage_memory", &Engine::manage_memory, without_gil)
      .def("stop", &Engine::stop)
      .def("dismantle", &Engine::dismantle, without_gil);
  return engine;
}

}  // namespace shmreplay
