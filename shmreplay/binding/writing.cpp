// Inserting into a plain table, and changing items.
#include <forward_list>

#include "binding/row_packer.hpp"
#include "engine/rewrite.hpp"
#include "engine/update.hpp"

namespace shmreplay {
namespace {

i64 insert_any(Engine& engine, HandleRandom& random, const RowPacker& packer, nb::handle item,
               nb::handle blobs, nb::handle priority, nb::handle timeout, u8 form,
               const std::vector<EpisodeToken*>& episodes, nb::handle while_waiting) {
  const ParsedPayload payload(engine, packer, item, {}, blobs);
  const ParsedPriorities priorities(priority, 1);
  const Insertion new_item{payload.get(), priorities.get(), static_cast<Form>(form), &episodes};
  engine.enter();
  Random& numbers = random.get();
  PythonCaller caller(timeout, while_waiting);
  i64 key;
  size_t inserted = 0;
  insert(engine, caller, numbers, new_item, &key, inserted);
  return key;
}

// insert(item, priority, timeout) for one handle's items. It is a bare CPython
// function, because finding and converting the other arguments would be a fifth of an insert.
class BoundInsert {
 public:
  static nb::object make(nb::pointer_and_handle<Engine> engine,
                         nb::pointer_and_handle<HandleRandom> random,
                         nb::pointer_and_handle<RowPacker> packer, nb::handle while_waiting) {
    packer.p->check_fits_rows(engine.p->header.rows);
    static PyMethodDef definition{
        "insert", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call)), METH_FASTCALL, ""};
    const nb::object owners = nb::make_tuple(engine.h, random.h, packer.h, while_waiting);
    const nb::capsule self(new BoundInsert{*engine.p, *random.p, *packer.p, while_waiting, owners},
                           [](void* bound) noexcept { delete static_cast<BoundInsert*>(bound); });
    return checked(PyCFunction_New(&definition, self.ptr()));
  }

  Engine& engine;
  HandleRandom& random;
  const RowPacker& packer;
  const nb::handle while_waiting;
  const nb::object owners;
  mutable TurnTaking turns{};

 private:
  i64 run(nb::handle item, nb::handle priority, nb::handle timeout) const {
    if (engine.header.rows.packed_leaves || packer.varying)
      return insert_any(engine, random, packer, item, Py_None, priority, timeout, 0, {},
                        while_waiting);
    Values values(packer, {});
    values.read(item);
    const ParsedPriorities priorities(priority, 1);
    engine.enter();
    Random& numbers = random.get();
    PythonCaller caller(timeout, while_waiting);
    const bool is_shared = engine.is_shared();
    if (is_shared) turns.before_insert(engine);
    i64 key = try_insert_one(engine, caller, numbers, values.columns(), priorities.get());
    caller.take_gil();  // which guards `turns`
    if (is_shared) turns.after_insert(engine);
    size_t inserted = 0;
    if (key == kNoKey)
      insert(engine, caller, numbers, {{values.columns(), nullptr, 1}, priorities.get()}, &key,
             inserted);
    return key;
  }

  static PyObject* call(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
    const auto* const bound = static_cast<BoundInsert*>(PyCapsule_GetPointer(self, nullptr));
    try {
      if (count != 3) throw nb::type_error("insert takes an item, a priority and a timeout");
      return PyLong_FromLongLong(bound->run(arguments[0], arguments[1], arguments[2]));
    } catch (...) {
      set_python_error(std::current_exception());
      return nullptr;
    }
  }
};

nb::object extend(Engine& engine, HandleRandom& random, const RowPacker& packer, nb::handle items,
                  nb::handle lead, nb::handle blobs, nb::handle given_priorities,
                  nb::handle timeout, nb::handle while_waiting) {
  const ParsedPayload payload(engine, packer, items, Lead::parse(lead), blobs);
  const size_t count = payload.get().count;
  const ParsedPriorities priorities(given_priorities, count);
  const nb::object keys = new_array<i64>(count);
  size_t inserted = 0;
  Random& numbers = random.get();
  const auto write = [&](Caller& caller) {
    engine.enter();
    insert(engine, caller, numbers, {payload.get(), priorities.get()}, elements<i64>(keys),
           inserted);
  };
  const auto keys_so_far = [&] {
    return inserted == count ? keys : to_array(elements<i64>(keys), inserted);
  };
  return keys_of(timeout, while_waiting, write, keys_so_far);
}

// Applies neither the deletes nor the updates unless both are valid.
size_t mutate_keys(Engine& engine, nb::handle deleted_keys, nb::handle updated_keys,
                   nb::handle new_priorities, nb::handle timeout, bool any_keys) {
  std::vector<i64> deleted, updated;
  std::vector<double> priorities;
  if (!deleted_keys.is_none()) deleted = parse_keys(deleted_keys);
  if (!updated_keys.is_none()) {
    updated = parse_keys(updated_keys);
    priorities = parse_priorities(new_priorities);
    if (!PyArray_SAMESHAPE(as_array(updated_keys), as_array(new_priorities))) {
      fail(Fault::value, "keys and priorities must have the same shape, not ",
           attribute_text(updated_keys, "shape"), " and ", attribute_text(new_priorities, "shape"));
    }
    engine.index.selectors.check_priorities(priorities.data(), priorities.size());
  }
  if (!any_keys) {
    engine.check_keys(deleted);
    engine.check_keys(updated);
  }
  engine.enter();
  PythonCaller caller(timeout);
  return mutate(engine, caller, deleted, updated, priorities);
}

size_t update_steps(Engine& engine, nb::handle keys, nb::handle starts, const RowPacker& packer,
                    nb::handle nest, nb::handle lead, nb::handle length_array, nb::handle timeout) {
  StepValues steps{parse_keys(keys), to_vector<i64>(starts), {0}, {}};
  engine.check_keys(steps.keys);
  packer.check_lies_in_rows(engine.header.rows);
  Values values(packer, Lead::parse(lead));
  values.read(nest);
  steps.columns = values.columns();
  const std::vector<i64> lengths = length_array.is_none()
                                       ? std::vector<i64>(steps.keys.size(), values.lead.sizes[1])
                                       : to_vector<i64>(length_array);
  for (const i64 length : lengths) steps.bounds.push_back(steps.bounds.back() + length);
  const bool add_up = steps.starts.size() == steps.keys.size() &&
                      lengths.size() == steps.keys.size() &&
                      std::is_sorted(steps.bounds.begin(), steps.bounds.end()) &&
                      static_cast<size_t>(steps.bounds.back()) == values.lead.count();
  if (!add_up) fail(Fault::value, "the keys, starts and values of an update do not match");
  engine.enter();
  PythonCaller caller(timeout);
  if (Payload{steps.columns, nullptr, values.lead.count()}.is_long(engine))
    caller.let_threads_run();
  return rewrite(engine, caller, steps);
}

struct BoundReservation {
  BoundReservation(SharedEngine shared, Caller& caller)
      : engine(std::move(shared)), reservation(*engine, caller) {}

  // Writes those of the item's leaves that are not still the views of their own places.
  i64 commit(HandleRandom& random, const RowPacker& packer, nb::handle item, nb::handle priority,
             nb::handle timeout) {
    const ParsedPayload payload(*engine, packer, item, {}, Py_None);
    Payload rest = payload.get();
    std::vector<Column> assigned;
    std::forward_list<std::string> copies;
    const char* const row = reservation.row();
    for (Column column : rest.columns) {
      if (column.values == row + column.offset) continue;
      if (column.values >= row && column.values < row + engine->header.rows.bytes)
        column.values = copies.emplace_front(column.values, column.bytes).data();  // another's view
      assigned.push_back(column);
    }
    rest.columns = {assigned.data(), assigned.size()};
    const ParsedPriorities priorities(priority, 1);
    Random& numbers = random.get();
    engine->check_server();
    PythonCaller caller(timeout);
    return reservation.commit(caller, numbers, priorities.get(), rest);
  }

  void abandon(nb::handle timeout) {
    PythonCaller caller(timeout);
    reservation.abandon(caller);
  }

  const SharedEngine engine;
  Reservation reservation;
};

void make_reservation(BoundReservation* self, SharedEngine engine, nb::handle priority,
                      nb::handle timeout, nb::handle while_waiting) {
  ParsedPriorities(priority, 1).check(*engine, 1);
  engine->enter();
  PythonCaller caller(timeout, while_waiting);
  new (self) BoundReservation(engine, caller);
}

nb::object reserved_views(nb::pointer_and_handle<BoundReservation> self, const RowPacker& packer) {
  packer.check_lies_in_rows(self.p->engine->header.rows);
  char* const row = self.p->reservation.row();
  return packer.build([&](size_t leaf) {
    return packer.array(leaf, {}, row + packer.leaves[leaf].offset, self.h, true);
  });
}

}  // namespace

void bind_writing(nb::module_& module, nb::class_<Engine>& engine) {
  const auto while_waiting = "while_waiting"_a.none() = nb::none();
  nb::class_<EpisodeToken>(module, "EpisodeToken").def(nb::init<>());
  engine.def("bind_insert", BoundInsert::make, "random"_a, "packer"_a, "while_waiting"_a)
      .def("insert_any", insert_any, "random"_a, "packer"_a, "item"_a.none(), "blobs"_a.none(),
           "priority"_a.none(), "timeout"_a.none(), "form"_a = 0, "episodes"_a = nb::tuple(),
           while_waiting)
      .def("extend", extend, "random"_a, "packer"_a, "items"_a.none(), "lead"_a, "blobs"_a.none(),
           "priorities"_a.none(), "timeout"_a.none(), while_waiting)
      .def("update", update_steps, "keys"_a, "starts"_a, "packer"_a, "values"_a, "lead"_a,
           "lengths"_a.none(), "timeout"_a.none())
      .def("mutate", mutate_keys, "deletes"_a.none(), "keys"_a.none(), "priorities"_a.none(),
           "timeout"_a.none(), "any_keys"_a = false);

  nb::class_<BoundReservation>(module, "Reservation")
      .def("__init__", make_reservation, "engine"_a, "priority"_a.none(), "timeout"_a.none(),
           "while_waiting"_a)
      .def("views", reserved_views, "packer"_a)
      .def("commit", &BoundReservation::commit, "random"_a, "packer"_a, "item"_a.none(),
           "priority"_a.none(), "timeout"_a.none())
      .def("abandon", &BoundReservation::abandon, "timeout"_a.none());
}

}  // namespace shmreplay
