#include "binding/row_packer.hpp"
#include "engine/stream.hpp"

namespace shmreplay {
namespace {

// If the write throws, the exception's `keys` are those of the items that went in.
template <class Write, class Keys>
nb::object keys_of(nb::handle timeout, Write write, Keys keys_so_far) {
  try {
    try {
      PythonCaller caller(timeout);
      write(caller);
    } catch (const Error& error) {
      set_python_error(error);
      throw nb::python_error();
    }
  } catch (const nb::python_error& error) {
    nb::setattr(error.value(), "keys", keys_so_far());
    throw;
  }
  return keys_so_far();
}

i64 insert_one(Engine& engine, HandleRandom& random, const NewItems& items, nb::handle timeout) {
  i64 key;
  size_t inserted = 0;
  engine.enter();
  Random& numbers = random.get();
  PythonCaller caller(timeout);
  insert(engine, caller, numbers, items, &key, inserted);
  return key;
}

i64 insert_fixed(Engine& engine, HandleRandom& random, const RowPacker& packer, nb::handle item,
                 nb::handle priority, nb::handle timeout) {
  const ParsedPayload payload(engine, packer, item, {}, nb::none());
  const ParsedPriorities priorities(priority, 1);
  return insert_one(engine, random, {payload.get(), priorities.get(), Form::fitting, {}}, timeout);
}

i64 insert_any(Engine& engine, HandleRandom& random, const RowPacker& packer, nb::handle item,
               nb::handle blobs, nb::handle priority, nb::handle timeout, u8 form,
               std::vector<EpisodeToken*> episodes) {
  const ParsedPayload payload(engine, packer, item, {}, blobs);
  const ParsedPriorities priorities(priority, 1);
  return insert_one(engine, random,
                    {payload.get(), priorities.get(), static_cast<Form>(form), std::move(episodes)},
                    timeout);
}

nb::object extend(Engine& engine, HandleRandom& random, const RowPacker& packer, nb::handle items,
                  nb::handle lead, nb::handle blobs, nb::handle given_priorities,
                  nb::handle timeout) {
  const ParsedPayload payload(engine, packer, items, Lead::parse(lead), blobs);
  const ParsedPriorities priorities(given_priorities, payload.get().count);
  const NewItems new_items{payload.get(), priorities.get(), Form::fitting, {}};
  const nb::object keys = new_array<i64>(new_items.payload.count);
  size_t inserted = 0;
  Random& numbers = random.get();
  return keys_of(
      timeout,
      [&](Caller& caller) {
        engine.enter();
        insert(engine, caller, numbers, new_items, elements<i64>(keys), inserted);
      },
      [&] {
        return inserted == new_items.payload.count ? keys : to_array(elements<i64>(keys), inserted);
      });
}

struct BoundReservation {
  BoundReservation(SharedEngine shared, Caller& caller)
      : engine(std::move(shared)), reservation(*engine, caller) {}
  const SharedEngine engine;
  Reservation reservation;
};

struct BoundStream {
  BoundStream(SharedEngine shared, Caller& caller, const ItemShape& shape, size_t environments)
      : engine(std::move(shared)), stream(*engine, caller, shape, environments) {}
  ~BoundStream() { stream.close(); }
  const SharedEngine engine;
  Stream stream;
};

nb::object write_steps(BoundStream& self, HandleRandom& random, const RowPacker& packer,
                       nb::handle values, nb::handle lead, nb::handle blobs,
                       nb::handle given_events, nb::handle given_sources, nb::handle given_rewards,
                       nb::handle priority, nb::handle timeout) {
  const size_t environments = self.stream.environments();
  const ParsedPayload payload(*self.engine, packer, values, Lead::parse(lead), blobs);
  const ParsedPriorities priorities(priority, environments);
  const std::vector<u8> events =
      PyLong_Check(given_events.ptr())
          ? std::vector<u8>(payload.get().count, nb::cast<u8>(given_events))
          : to_vector<u8>(given_events);
  const std::vector<i64> sources =
      given_sources.is_none() ? std::vector<i64>{} : to_vector<i64>(given_sources);
  std::vector<double> rewards(environments);
  if (!given_rewards.is_none()) {
    rewards = PyFloat_Check(given_rewards.ptr()) ? std::vector{nb::cast<double>(given_rewards)}
                                                 : to_vector<double>(given_rewards);
  }
  if (events.size() % environments || rewards.size() != environments ||
      (!sources.empty() && sources.size() != events.size())) {
    fail(Fault::value, "events, sources and rewards must cover every environment");
  }
  const StreamWrite write{events.data(),  events.size() / environments,
                          payload.get(),  sources.empty() ? nullptr : sources.data(),
                          rewards.data(), priorities.get()};
  std::vector<i64> keys;
  Random& numbers = random.get();
  return keys_of(
      timeout,
      [&](Caller& caller) {
        self.engine->enter();
        self.stream.write(caller, numbers, write, keys);
      },
      [&] { return to_array(keys); });
}

// Deletes come first. With neither applied unless both are valid.
nb::object mutate(Engine& engine, nb::handle deleted_keys, nb::handle updated_keys,
                  nb::handle new_priorities, nb::handle timeout) {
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
  engine.enter();
  size_t live;
  {
    PythonCaller caller(timeout);
    const Engine::Locked locked(engine, caller);
    live = engine.index.erase(deleted.data(), deleted.size());
    live += engine.index.update(updated.data(), priorities.data(), updated.size());
  }
  return nb::cast(live);
}

}  // namespace

void bind_writing(nb::module_& module, nb::class_<Engine>& engine) {
  const auto any = nb::arg().none();
  const auto some = nb::arg();
  nb::class_<EpisodeToken>(module, "EpisodeToken").def(nb::init<>());
  engine.def("insert", insert_fixed, some, some, any, any, any)
      .def("insert_any", insert_any, some, some, any, any, any, any, some, some)
      .def("extend", extend, some, some, any, some, any, any, any)
      .def("mutate", mutate, any, any, any, any);

  nb::class_<BoundReservation>(module, "Reservation")
      .def(
          "__init__",
          [](BoundReservation* self, SharedEngine shared, nb::handle priority, nb::handle timeout) {
            ParsedPriorities(priority, 1).check(*shared, 1);
            shared->enter();
            PythonCaller caller(timeout);
            new (self) BoundReservation(shared, caller);
          },
          some, any, any)
      .def("views",
           [](nb::pointer_and_handle<BoundReservation> self, const RowPacker& packer) {
             packer.check_fits(*self.p->engine);
             char* const row = self.p->reservation.row();
             return packer.build([&](size_t leaf) {
               return packer.array(leaf, {}, row + packer.leaves[leaf].offset, self.h, true);
             });
           })
      .def(
          "commit",
          [](BoundReservation& self, HandleRandom& random, nb::handle priority,
             nb::handle timeout) {
            const ParsedPriorities priorities(priority, 1);
            Random& numbers = random.get();
            self.engine->check_server();
            PythonCaller caller(timeout);
            return self.reservation.commit(caller, numbers, priorities.get());
          },
          some, any, any)
      .def("abandon", [](BoundReservation& self, nb::handle timeout) {
        PythonCaller caller(timeout);
        self.reservation.abandon(caller);
      });

  nb::class_<BoundStream>(module, "Stream")
      .def("__init__",
           [](BoundStream* self, SharedEngine shared, size_t environments, u32 kind, u32 length,
              u32 stride, bool pad, u32 frame_stack, double discount) {
             if (!shared->memory.config.sequenced || !environments)
               fail(Fault::value, "no such stream");
             shared->enter();
             PythonCaller caller;
             new (self) BoundStream(
                 shared, caller,
                 {static_cast<ItemKind>(kind), length, stride, pad, frame_stack, discount},
                 environments);
           })
      .def("write", write_steps, some, some, any, some, any, some, any, any, any, any)
      .def("close", [](BoundStream& self) { self.stream.close(); });
}

}  // namespace shmreplay
