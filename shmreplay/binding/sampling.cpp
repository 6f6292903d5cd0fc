#include "binding/pinned.hpp"
#include "engine/listing.hpp"
#include "engine/sample.hpp"
#include "index/selectors/power.hpp"

namespace shmreplay {
namespace {

// A batch of fixed-size items in one call. None if `out` needs a closer look, or if draw_into()
// leaves the hold empty.
template <class DrawInto>
nb::object read_fixed(Engine& engine, const RowPacker& packer, size_t count, nb::handle out,
                      nb::handle timeout, nb::handle while_waiting, u64 seed, DrawInto draw_into) {
  packer.check_fits_batches(engine);
  Values values(packer, Lead::of(static_cast<npy_intp>(count)));
  if (!out.is_none() && !values.adopt(out)) return nb::none();
  const nb::object data = out.is_none() ? values.allocate() : nb::borrow(out);
  const InfoArrays info(count);
  nb::object result = retype_tuple(replay_sample_type, nb::make_tuple(info.of_batch(count), data));
  engine.enter();
  size_t drawn;
  {
    PythonCaller caller(timeout, while_waiting);
    Pins pins(engine.index.leases, Purpose::reading);
    if (count >= kLongCallItems) caller.let_threads_run();
    draw_into(caller, info.infos, pins);
    drawn = pins.slots().size();
    let_threads_run_if_long(caller, drawn, values.columns());
    copy_batch(engine.memory, pins.slots().data(), drawn, values.columns(), packer.origins.data(),
               seed);
  }
  if (!drawn) return nb::none();
  return result;
}

nb::object sample_fixed(Engine& engine, HandleRandom& random, const RowPacker& packer,
                        nb::handle batch_size, nb::handle out, nb::handle timeout,
                        nb::handle while_waiting) {
  const size_t count = parse_count(batch_size);
  return read_fixed(engine, packer, count, out, timeout, while_waiting, random.batch_seed(),
                    [&](Caller& caller, const Infos& infos, Pins& pins) {
                      sample(engine, caller, random.get(), {count, false, true}, infos, pins);
                    });
}

nb::object sample_fixed_if_ready(Engine& engine, HandleRandom& random, const RowPacker& packer,
                                 nb::handle batch_size, nb::handle timeout,
                                 nb::handle while_waiting) {
  const size_t count = parse_count(batch_size);
  if (count > engine.index.limiter.largest_batch()) return nb::none();
  return read_fixed(engine, packer, count, Py_None, timeout, while_waiting, random.batch_seed(),
                    [&](Caller& caller, const Infos& infos, Pins& pins) {
                      sample_if_ready(engine, caller, random.get(), count, infos, pins);
                    });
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
                                 bool fitting_only) {
  const std::vector<i64> keys = parse_keys(wanted);
  engine->enter();
  auto pinned = std::make_unique<Pinned>(engine, Purpose::reading, keys.size());
  PythonCaller caller(timeout);
  look_up(*engine, caller, keys, fitting_only, pinned->info.infos, pinned->pins);
  return pinned;
}

nb::object keys(Engine& engine, nb::handle timeout, nb::handle limit, bool newest) {
  const bool wants_all = limit.is_none();
  const size_t most = wants_all ? 0 : nb::cast<size_t>(limit);
  std::vector<i64> found;
  engine.enter();
  {
    PythonCaller caller(timeout);
    found = wants_all ? list_keys(engine, caller) : list_some_keys(engine, caller, most, newest);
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
  return nb::capsule(new Pin{nb::borrow(pinned.h), pinned.p->pins, index},
                     [](void* pointer) noexcept {
                       const std::unique_ptr<Pin> pin(static_cast<Pin*>(pointer));
                       pin->pins.release(pin->index);
                     });
}

nb::list borrow(nb::pointer_and_handle<Pinned> self, const RowPacker& packer, bool with_blobs) {
  Engine& engine = *self.p->engine;
  packer.check_lies_in_rows(engine.header.rows);
  if (engine.memory.runs) fail(Fault::value, "the table's items are runs of rows");
  RowArray rows = engine.memory.row_array();
  rows.data = engine.memory.row_data().read_only(engine.header.backed[kRowBytes]);
  const Column whole_row{0, rows.row_bytes, nullptr};
  engine.memory.will_read_rows(self.p->slots(), self.p->count(), {&whole_row, 1});
  if (with_blobs) will_read_blobs(engine.memory, self.p->slots(), self.p->count());
  nb::list samples;
  for (size_t i = 0; i < self.p->count(); ++i) {
    const u32 row = self.p->slots()[i];
    const nb::object owner = pin_owner(self, i);
    nb::object data = packer.build([&](size_t leaf) {
      return packer.array(leaf, {}, rows.address(row) + packer.leaves[leaf].offset, owner);
    });
    if (with_blobs) data = nb::make_tuple(data, blob_view(engine, row, owner));
    samples.append(retype_tuple(replay_sample_type, nb::make_tuple(self.p->info.of_item(i), data)));
  }
  return samples;
}

nb::object window_rows(const Pinned& self) {
  const Memory& memory = self.memory_of(ItemKind::windows);
  nb::object rows = new_array<u32>(self.count(), memory.config.items.length);
  list_windows(memory, self.slots(), self.count(), elements<u32>(rows));
  return rows;
}

nb::object episode_rows(const Pinned& self) {
  const Memory& memory = self.memory_of(ItemKind::episodes);
  std::vector<u64> starts(self.count() + 1);
  for (size_t i = 0; i < self.count(); ++i)
    starts[i + 1] = starts[i] + memory.runs[self.slots()[i]].length;
  const nb::object rows = new_array<u32>(starts.back());
  list_rows(memory, self.slots(), self.count(), starts.data(), elements<u32>(rows));
  return nb::make_tuple(rows, to_array(starts));
}

nb::object transition_rows(const Pinned& self) {
  const Memory& memory = self.memory_of(ItemKind::transitions);
  const size_t count = self.count();
  const nb::object observation = new_array<u32>(count, memory.config.items.frame_stack);
  const nb::object next = new_array<u32>(count, memory.config.items.frame_stack);
  const nb::object action = new_array<u32>(count);
  list_transitions(memory, self.slots(), count,
                   {elements<u32>(observation), elements<u32>(next), elements<u32>(action)});
  const nb::object reward = new_array<float>(count), discount = new_array<float>(count);
  for (size_t i = 0; i < count; ++i) {
    const Run& run = memory.runs[self.slots()[i]];
    elements<float>(reward)[i] = run.reward;
    elements<float>(discount)[i] = run.bootstrap_discount;
  }
  return nb::make_tuple(observation, next, action, reward, discount);
}

nb::object anchors_and_lengths(const Pinned& self) {
  const Memory& memory = self.memory_of(ItemKind::transitions);
  std::vector<u32> anchors, lengths;
  for (const u32 slot : self.pins.slots()) {
    anchors.push_back(memory.runs[slot].anchor);
    lengths.push_back(memory.runs[slot].length);
  }
  return nb::make_tuple(to_array(anchors), to_array(lengths));
}

nb::object rows_at(const Pinned& self, nb::handle place_array) {
  const Memory& memory = self.memory_of(ItemKind::transitions);
  const std::vector<i64> places = to_vector<i64>(place_array);
  const auto width = nb::cast<size_t>(place_array.attr("shape")[1]);
  if (places.size() != self.count() * width) fail(Fault::value, "each item needs a row of places");
  nb::object rows = new_array<u32>(self.count(), width);
  list_places(memory, self.slots(), self.count(), places.data(), width, elements<u32>(rows));
  return rows;
}

nb::object importance_weights(nb::handle chance_array, double beta, bool normalize) {
  std::vector<double> chances = to_vector<double>(chance_array), weights(chances.size());
  if (normalize && !chances.empty()) {
    // Dividing first keeps the power from overflowing.
    const double heaviest = beta >= 0 ? *std::min_element(chances.begin(), chances.end())
                                      : *std::max_element(chances.begin(), chances.end());
    for (double& chance : chances) chance /= heaviest;
  }
  raise_all(chances.data(), chances.size(), -beta, weights.data());
  const nb::object given = checked(PyArray_FROM_O(chance_array.ptr()));
  nb::object result = checked(
      PyArray_SimpleNew(PyArray_NDIM(as_array(given)), PyArray_DIMS(as_array(given)), NPY_FLOAT32));
  std::transform(weights.begin(), weights.end(), elements<float>(result),
                 [](double weight) { return static_cast<float>(weight); });
  return result;
}

}  // namespace

void bind_sampling(nb::module_& module, nb::class_<Engine>& engine) {
  const nb::module_ types = nb::module_::import_("shmreplay.replay_sample");
  replay_sample_type = nb::object(types.attr("ReplaySample")).release();
  sample_info_type = nb::object(types.attr("SampleInfo")).release();

  engine
      .def("sample", sample_fixed, "random"_a, "packer"_a, "count"_a.none(), "out"_a.none(),
           "timeout"_a.none(), "while_waiting"_a.none())
      .def("sample_if_ready", sample_fixed_if_ready, "random"_a, "packer"_a, "count"_a.none(),
           "timeout"_a.none(), "while_waiting"_a.none())
      .def("draw", draw, "random"_a, "count"_a.none(), "timeout"_a.none(), "piecewise"_a = false,
           "fitting_only"_a = true, "borrowing"_a = false, "while_waiting"_a.none() = nb::none())
      .def("look_up", pin_keys, "keys"_a, "timeout"_a.none(), "fitting_only"_a = true)
      .def("keys", keys, "timeout"_a.none(), "limit"_a.none() = nb::none(), "newest"_a = false);

  module.def("importance_weights", importance_weights, "chances"_a, "beta"_a, "normalize"_a);
  module.def("batch_size", parse_count, "value"_a.none());
  nb::class_<Pinned>(module, "Pinned")
      .def("__len__", &Pinned::count)
      .def("info", [](const Pinned& self) { return self.info.of_batch(self.count()); })
      .def("forms",
           [](const Pinned& self) {
             std::vector<u8> forms;
             for (const u32 slot : self.pins.slots())
               forms.push_back(static_cast<u8>(self.engine->memory.items[slot].form));
             return to_array(forms);
           })
      .def("rows", [](const Pinned& self) { return to_array(self.pins.slots()); })
      .def("window_rows", window_rows)
      .def("episode_rows", episode_rows)
      .def("transition_rows", transition_rows)
      .def("runs", anchors_and_lengths)
      .def("rows_at", rows_at, "places"_a)
      .def("seed", [](const Pinned& self) { return self.seed ? *self.seed : system_random_bits(); })
      .def(
          "take_seed", [](Pinned& self, HandleRandom& random) { self.seed = random.batch_seed(); },
          "random"_a)
      .def("borrow", borrow, "packer"_a, "with_blobs"_a);
}

}  // namespace shmreplay
