// From what an environment returns to the events of a stream.
#include <cmath>
#include <deque>

#include "binding/row_packer.hpp"
#include "engine/stream.hpp"

namespace shmreplay {
namespace {

// The elements of an array of exactly that type and those leading axes, or null.
template <class Element>
const Element* plain_elements(nb::handle object, int type_number, const Lead& lead) {
  if (!PyArray_CheckExact(object.ptr())) return nullptr;
  PyArrayObject* const array = as_array(object);
  const bool is_plain = PyArray_TYPE(array) == type_number && PyArray_ISCARRAY_RO(array) &&
                        PyArray_NDIM(array) == lead.rank &&
                        static_cast<size_t>(PyArray_SIZE(array)) == lead.count();
  return is_plain ? elements<Element>(object) : nullptr;
}

// A bool for each environment, or null unless they are plainly that.
const u8* plain_flags(nb::handle flags, const Lead& lead) {
  static constexpr u8 kFalse = 0, kTrue = 1;
  if (lead.rank == 0 && (PyBool_Check(flags.ptr()) || PyArray_IsScalar(flags.ptr(), Bool)))
    return PyObject_IsTrue(flags.ptr()) ? &kTrue : &kFalse;
  return plain_elements<u8>(flags, NPY_BOOL, lead);
}

// False unless the rewards are plainly floats, each of which fits the float32 that samples have.
bool read_rewards(nb::handle given, const Lead& lead, double* rewards) {
  const float* const singles = plain_elements<float>(given, NPY_FLOAT32, lead);
  if (singles) {
    std::copy_n(singles, lead.count(), rewards);
    return true;
  }
  PyObject* const object = given.ptr();
  const double* const doubles = plain_elements<double>(given, NPY_FLOAT64, lead);
  if (doubles) {
    std::copy_n(doubles, lead.count(), rewards);
  } else if (lead.rank == 0 &&
             (PyFloat_Check(object) || PyLong_CheckExact(object) ||
              PyArray_IsScalar(object, Float) || PyArray_IsScalar(object, Long))) {
    rewards[0] = PyFloat_AsDouble(object);
    if (PyErr_Occurred()) {  // too large an integer
      PyErr_Clear();
      return false;
    }
  } else {
    return false;
  }
  return std::none_of(rewards, rewards + lead.count(), [](double reward) {
    return std::isinf(static_cast<float>(reward)) && !std::isinf(reward);
  });
}

// The final observations of a step, and the arrays that they point into.
class ParsedFinals {
 public:
  ParsedFinals(Engine& engine, const std::vector<u8>& events) : engine_(engine) {
    for (size_t number = 0; number < events.size(); ++number) {
      if (events[number] & kRestart) ended_.push_back(number);
    }
  }

  // From a Payload that has a whole row for each ended environment.
  void take_rows(nb::handle rows) {
    const ParsedPayload& parsed = parsed_.emplace_back(engine_, nb::cast<const RowPacker&>(rows[0]),
                                                       rows[1], Lead::parse(rows[2]), rows[3]);
    if (parsed.get().count != ended_.size()) fail(Fault::value, "wrong number of final rows");
    for (size_t i = 0; i < ended_.size(); ++i) finals_.push_back({parsed.get(), i});
  }

  // From what the user gave: an observation for each environment, or a batch. False if one lacks.
  bool take_observations(const RowPacker& packer, nb::handle given, const Lead& lead) {
    const bool is_objects =
        PyArray_Check(given.ptr()) && PyArray_TYPE(as_array(given)) == NPY_OBJECT;
    if (given.is_none()) return false;
    if (lead.rank == 0 || !(is_objects || PyList_Check(given.ptr()))) {
      const ParsedPayload& batch = parsed_.emplace_back(engine_, packer, given, lead, Py_None);
      for (const size_t number : ended_) finals_.push_back({batch.get(), number});
      return true;
    }
    if (is_objects && PyArray_NDIM(as_array(given)) != 1) return false;
    if (nb::len(given) != lead.count()) return false;
    for (const size_t number : ended_) {
      const nb::object own = given[number];
      if (own.is_none()) return false;
      finals_.push_back({parsed_.emplace_back(engine_, packer, own, Lead{}, Py_None).get(), 0});
    }
    return true;
  }

  const FinalObservation* get() const { return finals_.data(); }

 private:
  Engine& engine_;
  std::vector<size_t> ended_;
  std::deque<ParsedPayload> parsed_;  // which must not move
  std::vector<FinalObservation> finals_;
};

class BoundStream {
 public:
  BoundStream(SharedEngine engine, HandleRandom& random, Lead lead, Caller& caller)
      : engine_(std::move(engine)),
        random_(random),
        lead_(lead),
        stream_(*engine_, caller, lead.count()) {}
  ~BoundStream() { stream_.close(); }

  void set_autoreset(bool next_step, bool same_step, const RowPacker* final_packer) {
    // In next_step mode the step after an end brings a first observation, and no transition.
    step_event_ = next_step ? kStep | kStart : kStep;
    end_event_ = same_step ? kEnd | kRestart : kEnd;
    final_packer_ = final_packer;
  }

  nb::object append(const RowPacker& packer, nb::handle values, nb::handle lead, nb::handle blobs,
                    nb::handle where, nb::handle priority, nb::handle timeout) {
    require_transitions(false);
    const ParsedPayload payload(*engine_, packer, values, Lead::parse(lead), blobs);
    const size_t count = payload.get().count;
    if (count % lead_.count()) fail(Fault::value, "steps must cover every environment");
    return write(events_where(where, kStep, count), payload.get(), priority, timeout);
  }

  nb::object end(nb::handle where, nb::handle priority, nb::handle timeout) {
    return write(events_where(where, kEnd, lead_.count()), {}, priority, timeout);
  }

  nb::object start(const RowPacker& packer, nb::handle values, nb::handle blobs, nb::handle where,
                   nb::handle timeout) {
    require_transitions(true);
    const ParsedPayload payload(*engine_, packer, values, lead_, blobs);
    return write(events_where(where, kStart, lead_.count()), payload.get(), Py_None, timeout);
  }

  // None, having stored nothing, if an argument needs Python's conversion or its explanation.
  nb::object step(const RowPacker& packer, nb::handle values, nb::handle blobs, nb::handle reward,
                  nb::handle terminated, nb::handle truncated, nb::handle final_observation,
                  nb::handle final_rows, nb::handle priority, nb::handle timeout) {
    require_transitions(true);
    const ParsedPayload payload(*engine_, packer, values, lead_, blobs);
    const std::unique_ptr<double[]> rewards(new double[lead_.count()]);
    std::vector<u8> events(lead_.count());
    u8 all_events;
    if (!read_rewards(reward, lead_, rewards.get())) return nb::none();
    if (!read_endings(terminated, truncated, events.data(), all_events)) return nb::none();
    if (!(all_events & kRestart))
      return write(events, payload.get(), priority, timeout, rewards.get());

    ParsedFinals finals(*engine_, events);
    if (!final_rows.is_none()) {
      finals.take_rows(final_rows);
    } else if (!final_packer_ ||
               !finals.take_observations(*final_packer_, final_observation, lead_)) {
      return nb::none();
    }
    return write(events, payload.get(), priority, timeout, rewards.get(), finals.get());
  }

  void close() { stream_.close(); }

 private:
  void require_transitions(bool wanted) const {
    if ((engine_->memory.config.items.kind == ItemKind::transitions) != wanted)
      fail(Fault::value, "the stream has items of another kind");
  }

  std::vector<u8> events_where(nb::handle where, u8 event, size_t count) const {
    std::vector<u8> events(count, event);
    if (where.is_none()) return events;
    const u8* const meant = plain_flags(where, lead_);
    if (!meant || count != lead_.count()) fail(Fault::value, "`where` must be a mask");
    for (size_t i = 0; i < count; ++i) events[i] = meant[i] ? event : 0;
    return events;
  }

  bool read_endings(nb::handle terminated, nb::handle truncated, u8* __restrict events,
                    u8& all_events) const {
    const u8* const is_terminated = plain_flags(terminated, lead_);
    const u8* const is_truncated = plain_flags(truncated, lead_);
    if (!is_terminated || !is_truncated) return false;
    const u8 step = step_event_, end = end_event_;
    u8 all = 0;
    for (size_t i = 0, count = lead_.count(); i < count; ++i) {
      const u8 terminal = static_cast<u8>((is_terminated[i] != 0) * kTerminal);
      const u8 ends = static_cast<u8>(((is_terminated[i] | is_truncated[i]) != 0) * end);
      events[i] = step | ends | terminal;
      all |= ends;
    }
    all_events = all;
    return true;
  }

  nb::object write(const std::vector<u8>& events, const Payload& payload, nb::handle priority,
                   nb::handle timeout, const double* rewards = nullptr,
                   const FinalObservation* finals = nullptr) {
    const ParsedPriorities priorities(priority, lead_.count());
    const StreamWrite steps{
        events.data(), events.size() / lead_.count(), payload, priorities.get(), rewards, finals};
    Random& numbers = random_.get();
    std::vector<i64> keys;
    const auto write_steps = [&](Caller& caller) {
      engine_->enter();
      stream_.write(caller, numbers, steps, keys);
    };
    return keys_of(timeout, Py_None, write_steps, [&] { return to_array(keys); });
  }

  const SharedEngine engine_;
  HandleRandom& random_;
  const Lead lead_;
  Stream stream_;
  u8 step_event_ = kStep, end_event_ = kEnd;
  const RowPacker* final_packer_ = nullptr;
};

void make_stream(BoundStream* self, SharedEngine engine, HandleRandom& random, nb::handle lead) {
  const Lead environments = Lead::parse(lead);
  if (!engine->memory.config.sequenced() || environments.sizes[0] < 1 || environments.rank > 1)
    fail(Fault::value, "no such stream");
  engine->enter();
  PythonCaller caller;
  new (self) BoundStream(engine, random, environments, caller);
}

}  // namespace

void bind_streams(nb::module_& module) {
  nb::class_<BoundStream>(module, "Stream")
      .def("__init__", make_stream, "engine"_a, "random"_a, "lead"_a, nb::keep_alive<1, 3>())
      .def("set_autoreset", &BoundStream::set_autoreset, "next_step"_a, "same_step"_a,
           "final_packer"_a.none(), nb::keep_alive<1, 4>())
      .def("append", &BoundStream::append, "packer"_a, "values"_a.none(), "lead"_a,
           "blobs"_a.none(), "where"_a.none(), "priority"_a.none(), "timeout"_a.none())
      .def("end", &BoundStream::end, "where"_a.none(), "priority"_a.none(), "timeout"_a.none())
      .def("start", &BoundStream::start, "packer"_a, "values"_a, "blobs"_a.none(), "where"_a.none(),
           "timeout"_a.none())
      .def("step", &BoundStream::step, "packer"_a, "values"_a, "blobs"_a.none(), "reward"_a.none(),
           "terminated"_a.none(), "truncated"_a.none(), "final_observation"_a.none(),
           "final_rows"_a.none(), "priority"_a.none(), "timeout"_a.none())
      .def("close", &BoundStream::close);
}

}  // namespace shmreplay
