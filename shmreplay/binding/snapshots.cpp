#include "binding/compression.hpp"
#include "binding/counters.hpp"
#include "common/ranges.hpp"
#include "engine/loader.hpp"
#include "engine/runs.hpp"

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
  visit("age", fields.age);
  visit("step", fields.step);
  visit("length", fields.length);
  visit("episode_item", fields.episode_item);
  visit("episode", fields.episode);
}

template <class Fields, class Visit>
void for_each_step_field(Fields& fields, Visit visit) {
  visit("next", fields.next);
  visit("previous", fields.previous);
  visit("ending", fields.ending);
  visit("id", fields.id);
}

// An array that takes over the values.
template <class Element>
nb::object adopt_as_array(std::vector<Element>& values) {
  if (values.empty()) return to_array(values);
  auto* const kept = new std::vector<Element>(std::move(values));
  const nb::capsule owner(
      kept, [](void* each) noexcept { delete static_cast<std::vector<Element>*>(each); });
  const nb::object dtype = dtype_of(kTypeNumber<Element>);
  const auto length = static_cast<npy_intp>(kept->size());
  return make_array(dtype, &length, 1, reinterpret_cast<char*>(kept->data()), owner, true);
}

// A visitor that fills a field from the array of its name, if there is one.
auto read_from(const nb::dict& arrays) {
  return [&](const char* name, auto& values) {
    if (arrays.contains(name))
      values = to_vector<typename std::decay_t<decltype(values)>::value_type>(arrays[name]);
  };
}

struct BoundSnapshot {
  BoundSnapshot(SharedEngine shared, PythonCaller& caller)
      : engine(std::move(shared)), snapshot(*engine, caller) {
    caller.take_gil();
    make_arrays();
  }

  // With the GIL. An empty table's have the fields that every table of its kind has.
  void make_arrays() {
    fields = nb::dict();
    steps = nb::dict();
    const ItemShape& shape = engine->memory.config.items;
    const bool sequenced = engine->memory.config.sequenced();
    for_each_field(snapshot.fields, [&](std::string_view name, auto& values) {
      const bool is_required = name == "key" || name == "times_sampled" ||
                               (name == "step" && sequenced) ||
                               (name == "length" && shape.kind == ItemKind::episodes);
      if (is_required || !values.empty()) fields[name.data()] = adopt_as_array(values);
    });
    for_each_step_field(snapshot.steps, [&](std::string_view name, auto& values) {
      if (sequenced && (name != "previous" || shape.frame_stack > 1))
        steps[name.data()] = adopt_as_array(values);
    });
    rows = adopt_as_array(snapshot.rows);
  }

  // Writers may have taken as many rows again meanwhile.
  void close() {
    const nb::gil_scoped_release others_may_run;
    snapshot.release_before(~size_t{0});
    const u64 full_rows = engine->memory.config.full_rows;
    engine->give_back(full_rows + full_rows / 8);
  }

  const SharedEngine engine;
  Snapshot snapshot;
  nb::object fields, steps, rows;
};

struct BoundLoader {
  BoundLoader(SharedEngine shared, const RowShape& rows, std::string signature, u64 row_count,
              u64 data_bytes)
      : engine(std::move(shared)),
        loader(*engine, rows, std::move(signature), row_count, data_bytes) {}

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

  void commit(HandleRandom& random, nb::dict item_arrays, nb::dict step_arrays,
              nb::dict saved_counters, u64 origin, nb::handle timeout) {
    ItemFields fields;
    StepFields steps;
    for_each_field(fields, read_from(item_arrays));
    for_each_step_field(steps, read_from(step_arrays));
    const Counters counters = counters_from_dict(saved_counters);
    engine->enter();
    Random& numbers = random.get();
    PythonCaller caller(timeout);
    loader.commit(caller, numbers, fields, steps, counters, origin);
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

nb::tuple runs_as_tuple(Engine& engine, u32 most_steps, nb::handle timeout) {
  if (!engine.memory.chunks || !most_steps) fail(Fault::value, "there are no such runs");
  engine.enter();
  PythonCaller caller(timeout);
  Runs runs = list_runs(engine, caller, most_steps);
  caller.take_gil();
  return nb::make_tuple(adopt_as_array(runs.item_numbers), adopt_as_array(runs.key_offsets),
                        adopt_as_array(runs.key_starts), adopt_as_array(runs.line),
                        adopt_as_array(runs.starts), adopt_as_array(runs.uncut_starts),
                        runs.has_sums);
}

nb::object as_pairs(const std::vector<NumberRange>& ranges) {
  const nb::object numbers = new_array<i64>(2 * ranges.size());
  std::copy(ranges.begin(), ranges.end(), reinterpret_cast<NumberRange*>(elements<i64>(numbers)));
  return numbers.attr("reshape")(ranges.size(), 2);
}

nb::object ranges_of_array(nb::handle given, size_t most) {
  const nb::object array = checked(PyArray_FROM_OF(given.ptr(), NPY_ARRAY_CARRAY_RO));
  const auto as = [&](auto number) {
    const size_t count = static_cast<size_t>(PyArray_SIZE(as_array(array)));
    return as_pairs(ranges_of(elements<decltype(number)>(array), count, most));
  };
  const int type = PyArray_TYPE(as_array(array));
  if (type == NPY_INT32) return as(i32{});
  if (type == NPY_UINT32) return as(u32{});
  if (type != NPY_INT64 && type != NPY_UINT64) fail(Fault::value, "these numbers are too narrow");
  return as(i64{});
}

nb::object translate_arrays(nb::handle given, nb::handle given_known, nb::handle given_targets) {
  const std::vector<i64> ranges = to_vector<i64>(given), known = to_vector<i64>(given_known),
                         targets = to_vector<i64>(given_targets);
  if (known.size() != 2 * targets.size()) fail(Fault::value, "each known range needs a target");
  return as_pairs(translate(reinterpret_cast<const NumberRange*>(ranges.data()), ranges.size() / 2,
                            reinterpret_cast<const NumberRange*>(known.data()), targets.data(),
                            targets.size()));
}

}  // namespace

void bind_snapshots(nb::module_& module) {
  module.def("ranges_of", ranges_of_array, "numbers"_a, "most"_a);
  module.def("translate", translate_arrays, "ranges"_a, "known"_a, "targets"_a);
  module.def("list_runs", runs_as_tuple, "engine"_a, "most_steps"_a, "timeout"_a.none());

  nb::class_<BoundSnapshot>(module, "Snapshot")
      .def("__init__", make_snapshot, "engine"_a, "timeout"_a.none())
      .def("counters",
           [](const BoundSnapshot& self) { return counters_to_dict(self.snapshot.counters); })
      .def("finished", [](const BoundSnapshot& self) { return self.snapshot.finished; })
      .def("fields",
           [](const BoundSnapshot& self) { return checked(PyDict_Copy(self.fields.ptr())); })
      .def("steps",
           [](const BoundSnapshot& self) { return checked(PyDict_Copy(self.steps.ptr())); })
      .def("rows", [](const BoundSnapshot& self) { return self.rows; })
      .def("identity",
           [](const BoundSnapshot& self) {
             const LoadedSteps& loaded = self.snapshot.loaded_steps;
             return nb::make_tuple(self.engine->header.lineage, loaded.origin, loaded.first_id,
                                   loaded.count);
           })
      .def(
          "release_before",
          [](BoundSnapshot& self, size_t row_index) { self.snapshot.release_before(row_index); },
          "row_index"_a)
      .def("close", &BoundSnapshot::close);

  nb::class_<BoundLoader>(module, "Loader")
      .def(nb::init<SharedEngine, const RowShape&, std::string, u64, u64>(), "engine"_a, "rows"_a,
           "signature"_a, "row_count"_a, "data_bytes"_a)
      .def("add_rows", &BoundLoader::add_rows, "packer"_a, "values"_a, "count"_a, "blobs"_a.none(),
           "timeout"_a.none())
      .def("add_stored_rows", &BoundLoader::add_stored_rows, "packer"_a, "values"_a, "count"_a,
           "bytes"_a, "lengths"_a, "ids"_a, "dictionaries"_a, "leaf_bytes"_a,
           "describes_itself"_a.none(), "timeout"_a.none())
      .def("commit", &BoundLoader::commit, "random"_a, "fields"_a, "steps"_a, "counters"_a,
           "origin"_a, "timeout"_a.none())
      .def("close", &BoundLoader::close);
}

}  // namespace shmreplay
