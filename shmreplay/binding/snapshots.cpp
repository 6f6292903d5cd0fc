#include "binding/counters.hpp"
#include "binding/row_packer.hpp"
#include "engine/snapshot.hpp"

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
  ~BoundSnapshot() { snapshot.release_before(snapshot.rows.size()); }
  const SharedEngine engine;
  Snapshot snapshot;
};

struct BoundLoader {
  explicit BoundLoader(SharedEngine shared) : engine(std::move(shared)), loader(*engine) {}
  const SharedEngine engine;
  Loader loader;
};

}  // namespace

void bind_snapshots(nb::module_& module) {
  const auto any = nb::arg().none();
  const auto some = nb::arg();
  nb::class_<BoundSnapshot>(module, "Snapshot")
      .def(
          "__init__",
          [](BoundSnapshot* self, SharedEngine engine, nb::handle timeout) {
            engine->enter();
            PythonCaller caller(timeout);
            new (self) BoundSnapshot(engine, caller);
          },
          some, any)
      .def("counters",
           [](const BoundSnapshot& self) { return counters_to_dict(self.snapshot.counters); })
      .def("finished", [](const BoundSnapshot& self) { return self.snapshot.finished; })
      .def("fields",
           [](const BoundSnapshot& self) {
             nb::dict arrays;
             for_each_field(self.snapshot.fields, [&](const char* name, const auto& values) {
               arrays[name] = to_array(values);
             });
             return arrays;
           })
      .def("rows", [](const BoundSnapshot& self) { return to_array(self.snapshot.rows); })
      .def("release_before",
           [](BoundSnapshot& self, size_t row_index) { self.snapshot.release_before(row_index); });

  nb::class_<BoundLoader>(module, "Loader")
      .def(nb::init<SharedEngine>())
      .def(
          "allocate", [](const BoundLoader& self, u64 rows) { self.loader.allocate(rows); },
          nb::call_guard<nb::gil_scoped_release>())
      .def(
          "add_rows",
          [](BoundLoader& self, const RowPacker& packer, nb::handle values, npy_intp count,
             nb::handle blobs, nb::handle timeout) {
            const ParsedPayload payload(*self.engine, packer, values, Lead::of(count), blobs);
            self.engine->enter();
            PythonCaller caller(timeout);
            self.loader.add_rows(caller, payload.get());
          },
          some, some, some, any, any)
      .def(
          "commit",
          [](BoundLoader& self, HandleRandom& random, nb::dict arrays, nb::dict saved_counters,
             nb::handle timeout) {
            ItemFields fields;
            for_each_field(fields, [&](const char* name, auto& values) {
              values = to_vector<typename std::decay_t<decltype(values)>::value_type>(arrays[name]);
            });
            const Counters counters = counters_from_dict(saved_counters);
            self.engine->enter();
            Random& numbers = random.get();
            PythonCaller caller(timeout);
            self.loader.commit(caller, numbers, fields, counters);
          },
          some, some, some, any);
}

}  // namespace shmreplay
