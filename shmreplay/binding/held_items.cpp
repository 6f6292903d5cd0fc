#include "engine/held_items.hpp"

#include "binding/python.hpp"

namespace shmreplay {
namespace {

nb::object older_items(Engine& engine, nb::handle listed_keys, size_t most, nb::handle timeout) {
  const std::vector<i64> listed = parse_keys(listed_keys);
  std::optional<OlderItems> found;
  engine.enter();
  {
    PythonCaller caller(timeout);
    found = list_older(engine, caller, listed, most);
  }
  if (!found) return nb::none();
  return nb::make_tuple(to_array(found->keys), to_array(found->episodes));
}

struct BoundHeldItems {
  BoundHeldItems(SharedEngine shared, Caller& caller, const std::vector<i64>& keys)
      : engine(std::move(shared)), held(*engine, caller, keys) {}

  // Makes an array of field_of(slot).
  template <class Element, class FieldOf>
  nb::object column(FieldOf field_of) const {
    const nb::object array = new_array<Element>(held.slots().size());
    std::transform(held.slots().begin(), held.slots().end(), elements<Element>(array), field_of);
    return array;
  }

  nb::dict fields() const {
    const Run* const runs = engine->memory.runs;
    const Order* const order = engine->memory.order;
    nb::dict arrays;
    arrays["key"] = to_array(held.keys);
    arrays["episode"] = column<u32>([&](u32 slot) { return order[slot].episode; });
    arrays["anchor"] = column<i64>([&](u32 slot) { return runs[slot].anchor; });
    arrays["length"] = column<i64>([&](u32 slot) { return runs[slot].length; });
    arrays["reward"] = column<float>([&](u32 slot) { return runs[slot].reward; });
    arrays["bootstrap_discount"] =
        column<float>([&](u32 slot) { return runs[slot].bootstrap_discount; });
    return arrays;
  }

  nb::object step_ids(nb::handle places) const {
    return to_array(held.step_ids(to_vector<i64>(places)));
  }

  nb::object rows(nb::handle lowest_ids, nb::handle last_places) const {
    std::vector<u32> found;
    std::vector<i64> counts;
    held.list_rows(to_vector<i64>(lowest_ids), to_vector<i64>(last_places), found, counts);
    return nb::make_tuple(to_array(found), to_array(counts));
  }

  void release() {
    held.release();
    engine->tidy();
  }

  const SharedEngine engine;
  HeldItems held;
};

void hold_items(BoundHeldItems* self, SharedEngine engine, nb::handle wanted, nb::handle timeout) {
  const std::vector<i64> keys = parse_keys(wanted);
  engine->enter();
  PythonCaller caller(timeout);
  new (self) BoundHeldItems(engine, caller, keys);
}

}  // namespace

void bind_held_items(nb::module_& module, nb::class_<Engine>& engine) {
  engine.def("older_items", older_items, "listed"_a, "most"_a, "timeout"_a.none())
      .def("replacements", [](const Engine& self) { return self.header.replacements; });
  nb::class_<BoundHeldItems>(module, "HeldItems")
      .def("__init__", hold_items, "engine"_a, "keys"_a, "timeout"_a.none())
      .def("fields", &BoundHeldItems::fields)
      .def("step_ids", &BoundHeldItems::step_ids, "places"_a)
      .def("rows", &BoundHeldItems::rows, "lowest_ids"_a, "last_places"_a)
      .def("release", &BoundHeldItems::release);
}

}  // namespace shmreplay
