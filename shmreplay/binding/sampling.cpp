#include "binding/pinned.hpp"
#include "engine/sample.hpp"
#include "engine/snapshot.hpp"
#include "index/selectors/power.hpp"

namespace shmreplay {
namespace {

// A batch in one call. None if `out` needs a closer look.
nb::object sample_batch(Engine& engine, HandleRandom& random, const RowPacker& packer,
                        nb::handle batch_size, nb::handle out, nb::handle timeout,
                        nb::handle while_waiting) {
  const size_t count = parse_count(batch_size);
  packer.check_fits_batches(engine);
  Values values(packer, Lead::of(static_cast<npy_intp>(count)));
  if (!out.is_none() && !values.adopt(out)) return nb::none();
  // Where it can, it allocates first, so that a lack of memory loses no items.
  nb::object data = out.is_none() && !packer.varying ? values.allocate() : nb::borrow(out);
  const InfoArrays info(count);
  const u64 seed = random.batch_seed();
  Random& numbers = random.get();
  engine.enter();
  Pins pins(engine.index.leases, Purpose::reading);
  {
    PythonCaller caller(timeout, while_waiting);
    if (count >= kLongCallItems) caller.let_threads_run();
    sample(engine, caller, numbers, {count, false, true}, info.infos, pins);
    if (packer.varying) {
      caller.take_gil();
      data = values.allocate(packer.read_varying(engine, pins.rows()));
    }
    let_threads_run_if_long(caller, count, values.columns());
    read_batch(engine.memory, packer.plan, pins.rows().data(), count, values.columns(), seed);
    pins.release_all();  // before the wait for the GIL
  }
  return retype_tuple(replay_sample_type, nb::make_tuple(info.of_batch(count), data));
}

std::unique_ptr<Pinned> draw(SharedEngine engine, HandleRandom& random, nb::handle batch_size,
                             nb::handle timeout, bool piecewise, bool fitting_only, bool borrowing,
                             nb::handle while_waiting) {
  const size_t count = parse_count(batch_size);
  engine->enter();
  auto pinned =
      std::make_unique<Pinned>(engine, borrowing ? Purpose::borrowing : Purpose::reading, count);
  pinned->seed = random.batch_seed();
  Random& numbers = random.get();
  PythonCaller caller(timeout, while_waiting);
  if (count >= kLongCallItems) caller.let_threads_run();
  sample(*engine, caller, numbers, {count, piecewise, fitting_only}, pinned->info.infos,
         pinned->pins);
  return pinned;
}

std::unique_ptr<Pinned> pin_keys(SharedEngine engine, nb::handle wanted, nb::handle timeout,
                                 bool fitting_only, HandleRandom* random) {
  const std::vector<i64> keys = parse_keys(wanted);
  engine->enter();
  auto pinned = std::make_unique<Pinned>(engine, Purpose::reading, keys.size());
  if (random) pinned->seed = random->batch_seed();
  PythonCaller caller(timeout);
  look_up(*engine, caller, keys, fitting_only, pinned->info.infos, pinned->pins);
  return pinned;
}

nb::object keys(Engine& engine, nb::handle timeout, nb::handle limit, bool newest) {
  const size_t most = limit.is_none() ? ~size_t{0} : nb::cast<size_t>(limit);
  std::vector<i64> found;
  engine.enter();
  {
    PythonCaller caller(timeout);
    found = list_keys(engine, caller, most, newest);
  }
  return to_array(found);
}

// The base of one borrowed item's views. Its end releases that item alone.
nb::object pin_owner(nb::pointer_and_handle<Pinned> pinned, size_t index) {
  struct Pin {
    nb::object owner;
    Pins& pins;
    size_t index;
  };
  std::unique_ptr<Pin> pin(new Pin{nb::borrow(pinned.h), pinned.p->pins, index});
  nb::object capsule = checked(PyCapsule_New(pin.get(), nullptr, [](PyObject* self) {
    const std::unique_ptr<Pin> ended(static_cast<Pin*>(PyCapsule_GetPointer(self, nullptr)));
    ended->pins.hold.release(ended->index);
  }));
  pin.release();
  return capsule;
}

// A sample for each item, whose data is make(its place, its row, the owner of its views).
template <class Make>
nb::list borrow_each(nb::pointer_and_handle<Pinned> self, bool with_blobs, Make make) {
  Memory& memory = self.p->engine->memory;
  if (memory.links) fail(Fault::value, "the table's items have several rows");
  if (with_blobs) will_read_blobs(memory, self.p->rows(), self.p->count());
  nb::list samples;
  for (size_t i = 0; i < self.p->count(); ++i) {
    const nb::object data = make(i, self.p->rows()[i], pin_owner(self, i));
    samples.append(retype_tuple(replay_sample_type, nb::make_tuple(self.p->info.of_item(i), data)));
  }
  return samples;
}

// Each leaf's source counts through the packer's leaves, then the blob's, and then the copies.
nb::list borrow(nb::pointer_and_handle<Pinned> self, const Structure& structure,
                const std::vector<size_t>& sources, const RowPacker& packer,
                const BlobPacker& blob_packer, const nb::list& copies, nb::handle unpickle) {
  Engine& engine = *self.p->engine;
  packer.check_lies_in_rows(engine.header.rows);
  std::vector<nb::object> varying(blob_packer.leaf_count());
  const size_t in_row = packer.leaves.size(), viewed = in_row + varying.size();
  if (structure.leaf_count() != sources.size()) fail(Fault::value, "wrong number of leaves");
  std::vector<u8> wanted(varying.size());
  bool with_blobs = false;
  for (const size_t source : sources) {
    if (source >= viewed + copies.size()) fail(Fault::value, "no such leaf");
    if (source >= in_row && source < viewed) wanted[source - in_row] = with_blobs = true;
  }
  RowArray rows = engine.memory.row_array();
  rows.data = engine.memory.row_data().read_only(engine.header.backed[kRowBytes]);
  const Column whole_row{0, rows.row_bytes, nullptr};
  engine.memory.will_read_rows(self.p->rows(), self.p->count(), {&whole_row, 1});
  return borrow_each(self, with_blobs, [&](size_t i, u32 row, nb::handle owner) {
    if (with_blobs) {
      nb::object blob = blob_view(engine, row, owner);
      if (blob.is_none()) blob = new_array<u8>(0);
      blob_packer.unpack(bytes_of_blob(blob), blob, unpickle, varying.data(), wanted.data());
    }
    char* const address = rows.address(row);
    return structure.build([&](size_t place) -> nb::object {
      const size_t leaf = sources[place];
      if (leaf < in_row) return packer.array(leaf, {}, address + packer.leaves[leaf].offset, owner);
      if (leaf < viewed) return varying[leaf - in_row];
      return copies[leaf - viewed][i];
    });
  });
}

nb::list borrow_described(nb::pointer_and_handle<Pinned> self, nb::handle describe) {
  DescribedReader reader(describe);
  return borrow_each(self, true, [&](size_t, u32 row, nb::handle owner) {
    const nb::object blob = blob_view(*self.p->engine, row, owner);
    return reader.read(bytes_of_blob(blob), blob);
  });
}

// The rows of all the items' steps, and where each item's begin.
nb::object episode_rows(const Pinned& self) {
  const Memory& memory = self.engine->memory;
  if (memory.config.items.kind != ItemKind::episodes)
    fail(Fault::value, "the items are no episodes");
  std::vector<u64> starts(self.count() + 1);
  for (size_t i = 0; i < self.count(); ++i)
    starts[i + 1] = starts[i] + memory.steps_ahead[self.rows()[i]] + 1;
  const nb::object rows = new_array<u32>(starts.back());
  for (size_t i = 0; i < self.count(); ++i)
    list_steps(memory, self.rows()[i], ~u32{0}, elements<u32>(rows) + starts[i]);
  return nb::make_tuple(rows, to_array(starts));
}

bool is_plain_array(nb::handle given, int type) {
  return PyArray_CheckExact(given.ptr()) && PyArray_TYPE(as_array(given)) == type &&
         PyArray_ISCARRAY_RO(as_array(given));
}

// None unless the sizes and the probabilities are arrays of one shape, as a batch has them.
nb::object importance_weights(nb::handle sizes, nb::handle probabilities, double beta,
                              bool normalize) {
  if (!is_plain_array(sizes, NPY_INT64) || !is_plain_array(probabilities, NPY_FLOAT64) ||
      !PyArray_SAMESHAPE(as_array(sizes), as_array(probabilities)))
    return nb::none();
  PyArrayObject* const given = as_array(probabilities);
  nb::object result =
      checked(PyArray_SimpleNew(PyArray_NDIM(given), PyArray_DIMS(given), NPY_FLOAT32));
  const bool are_sizes = weigh_importance(elements<i64>(sizes), elements<double>(probabilities),
                                          static_cast<size_t>(PyArray_SIZE(given)), beta, normalize,
                                          elements<float>(result));
  return are_sizes ? result : nb::none();
}

}  // namespace

void bind_sampling(nb::module_& module, nb::class_<Engine>& engine) {
  const nb::module_ types = nb::module_::import_("shmreplay.replay_sample");
  replay_sample_type = nb::object(types.attr("ReplaySample")).release();
  sample_info_type = nb::object(types.attr("SampleInfo")).release();

  engine
      .def("sample", sample_batch, "random"_a, "packer"_a, "count"_a.none(), "out"_a.none(),
           "timeout"_a.none(), "while_waiting"_a.none())
      .def("draw", draw, "random"_a, "count"_a.none(), "timeout"_a.none(), "piecewise"_a = false,
           "fitting_only"_a = true, "borrowing"_a = false, "while_waiting"_a.none() = nb::none())
      .def("look_up", pin_keys, "keys"_a, "timeout"_a.none(), "fitting_only"_a = true,
           "random"_a.none() = nb::none())
      .def(
          "note_keys",
          [](Engine& self, u64 first, u64 count) {
            note_keys(self.header, first, first + count - 1);
          },
          "first"_a, "count"_a)
      .def(
          "check_keys",
          [](const Engine& self, nb::handle given) { self.check_keys(parse_keys(given)); },
          "keys"_a)
      .def("keys", keys, "timeout"_a.none(), "limit"_a.none() = nb::none(), "newest"_a = false);

  module.def("importance_weights", importance_weights, "sizes"_a.none(), "probabilities"_a.none(),
             "beta"_a, "normalize"_a);
  bind_mixing(module);
  module.def("batch_size", parse_count, "value"_a.none());
  nb::class_<Pinned>(module, "Pinned")
      .def("__len__", &Pinned::count)
      .def("info", [](const Pinned& self) { return self.info.of_batch(self.count()); })
      .def("forms",
           [](const Pinned& self) {
             std::vector<u8> forms;
             for (const u32 row : self.pins.rows())
               forms.push_back(static_cast<u8>(self.engine->memory.form_of(row)));
             return to_array(forms);
           })
      .def("rows", [](const Pinned& self) { return to_array(self.pins.rows()); })
      .def("read", &Pinned::read, "packer"_a)
      .def("episode_rows", episode_rows)
      .def("seed", [](const Pinned& self) { return self.seed; })
      .def("release", [](Pinned& self) { self.pins.release_all(); })
      .def("borrow", borrow, "structure"_a, "sources"_a, "packer"_a, "blob_packer"_a, "copies"_a,
           "unpickle"_a)
      .def("borrow_described", borrow_described, "describe"_a);
}

}  // namespace shmreplay
