#include "binding/compression.hpp"
#include "binding/counters.hpp"
#include "engine/loader.hpp"

namespace shmreplay {
namespace {

template <class Fields, class Visit>
void for_each_field(Fields& fields, Visit visit) {
  visit("key", fields.key);
  visit("priority", fields.priority);
  visit("times_sampled", fields.times_sampled);
  visit("form", fields.form);
  visit("drawn_in_epoch", fields.drawn_in_epoch);
  visit("tie_rank", fields.tie_rank);
  visit("start", fields.start);
  visit("length", fields.length);
  visit("anchor", fields.anchor);
  visit("reward", fields.reward);
  visit("bootstrap_discount", fields.bootstrap_discount);
  visit("episode_item", fields.episode_item);
  visit("episode", fields.episode);
}

struct BoundSnapshot {
  BoundSnapshot(SharedEngine shared, Caller& caller)
      : engine(std::move(shared)), snapshot(*engine, caller) {}

  nb::dict fields() const {
    nb::dict arrays;
    for_each_field(snapshot.fields,
                   [&](const char* name, const auto& values) { arrays[name] = to_array(values); });
    return arrays;
  }

  // Writers may have taken as many rows again meanwhile.
  void close() {
    const nb::gil_scoped_release others_may_run;
    snapshot.release_before(snapshot.rows.size());
    const u64 full_rows = engine->memory.config.full_rows;
    engine->give_back(full_rows + full_rows / 8);
  }

  const SharedEngine engine;
  Snapshot snapshot;
};

struct BoundLoader {
  BoundLoader(SharedEngine shared, const RowShape& rows, std::string signature)
      : engine(std::move(shared)), loader(*engine, rows, std::move(signature)) {}

  void add_rows(const RowPacker& packer, nb::handle values, npy_intp count, nb::handle blobs,
                nb::handle timeout) {
    const ParsedPayload payload(*engine, loader.row_shape, packer, values, Lead::of(count), blobs);
    engine->enter();
    PythonCaller caller(timeout);
    loader.add_rows(caller, payload.get());
  }

  void add_stored_rows(const RowPacker& packer, nb::handle values, npy_intp count, nb::handle bytes,
                       nb::handle lengths, nb::handle ids, nb::dict dictionaries,
                       const std::vector<u64>& leaf_bytes, nb::handle describes_itself,
                       nb::handle timeout) {
    packer.check_lies_in_rows(loader.row_shape);
    const ParsedPayload in_row(*engine, loader.row_shape, packer, values, Lead::of(count), Py_None);
    std::vector<CompressedRow> rows = parse_stored_rows(bytes, lengths, ids, dictionaries);
    if (!engine->memory.config.compresses() || rows.size() != in_row.get().count ||
        leaf_bytes.size() != loader.row_shape.packed_leaves) {
      fail(Fault::value, "the stored blobs are not for these rows");
    }
    const std::vector<u8> flags =
        describes_itself.is_none() ? std::vector<u8>{} : to_vector<u8>(describes_itself);
    engine->enter();
    PythonCaller caller(timeout);
    caller.let_threads_run();
    check_stored_rows(rows, leaf_bytes, flags);
    StoredBlobs blobs(std::move(rows));
    loader.add_rows(caller, {in_row.get().columns, &blobs, in_row.get().count});
  }

  void commit(HandleRandom& random, nb::dict arrays, nb::dict saved_counters, nb::handle timeout) {
    ItemFields fields;
    for_each_field(fields, [&](const char* name, auto& values) {
      values = to_vector<typename std::decay_t<decltype(values)>::value_type>(arrays[name]);
    });
    const Counters counters = counters_from_dict(saved_counters);
    engine->enter();
    Random& numbers = random.get();
    PythonCaller caller(timeout);
    loader.commit(caller, numbers, fields, counters);
  }

  void close() {
    const nb::gil_scoped_release others_may_run;
    loader.release();
    engine->give_back(0);
  }

  const SharedEngine engine;
  Loader loader;
};

void make_snapshot(BoundSnapshot* self, SharedEngine engine, nb::handle timeout) {
  engine->enter();
  PythonCaller caller(timeout);
  new (self) BoundSnapshot(engine, caller);
}

}  // namespace

void bind_snapshots(nb::module_& module) {
  nb::class_<BoundSnapshot>(module, "Snapshot")
      .def("__init__", make_snapshot, "engine"_a, "timeout"_a.none())
      .def("counters",
           [](const BoundSnapshot& self) { return counters_to_dict(self.snapshot.counters); })
      .def("finished", [](const BoundSnapshot& self) { return self.snapshot.finished; })
      .def("fields", &BoundSnapshot::fields)
      .def("rows", [](const BoundSnapshot& self) { return to_array(self.snapshot.rows); })
      .def(
          "release_before",
          [](BoundSnapshot& self, size_t row_index) { self.snapshot.release_before(row_index); },
          "row_index"_a)
      .def("close", &BoundSnapshot::close);

  nb::class_<BoundLoader>(module, "Loader")
      .def(nb::init<SharedEngine, const RowShape&, std::string>(), "engine"_a, "rows"_a,
           "signature"_a)
      .def(
          "allocate", [](const BoundLoader& self, u64 rows) { self.loader.allocate(rows); },
          "rows"_a, nb::call_guard<nb::gil_scoped_release>())
      .def("add_rows", &BoundLoader::add_rows, "packer"_a, "values"_a, "count"_a, "blobs"_a.none(),
           "timeout"_a.none())
      .def("add_stored_rows", &BoundLoader::add_stored_rows, "packer"_a, "values"_a, "count"_a,
           "bytes"_a, "lengths"_a, "ids"_a, "dictionaries"_a, "leaf_bytes"_a,
           "describes_itself"_a.none(), "timeout"_a.none())
      .def("commit", &BoundLoader::commit, "random"_a, "fields"_a, "counters"_a, "timeout"_a.none())
      .def("close", &BoundLoader::close);
}

}  // namespace shmreplay
