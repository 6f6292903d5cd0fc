// From what an environment returns to the events of a stream.
#include "binding/stream_arguments.hpp"
#include "binding/successions.hpp"
#include "engine/stream.hpp"

namespace shmreplay {
namespace {

SHMREPLAY_VECTORISED void mark_endings(const u8* terminated, const u8* truncated, size_t count,
                                       u8 step, u8 end, u8* __restrict events) {
  for (size_t i = 0; i < count; ++i) {
    // As masks, since GCC does not vectorise the same written with conditions.
    const u8 is_terminal = static_cast<u8>(-(terminated[i] != 0));
    const u8 is_end = static_cast<u8>(-((terminated[i] | truncated[i]) != 0));
    events[i] = static_cast<u8>(step | (is_end & end) | (is_terminal & kTerminal));
  }
}

// Gives each step its event, and `end` too where a flag is set. False if Python must see them.
bool read_endings(nb::handle terminated, nb::handle truncated, const Lead& lead, u8 step, u8 end,
                  u8* __restrict events) {
  nb::object kept[2];
  const u8* const is_terminated = given_flags(terminated, lead, kept[0]);
  const u8* const is_truncated = given_flags(truncated, lead, kept[1]);
  if (!is_terminated || !is_truncated) return false;
  mark_endings(is_terminated, is_truncated, lead.count(), step, end, events);
  return true;
}

// Clears the events that a mask, if there is one, leaves out.
void keep_events(const u8* mask, std::vector<u8>& events) {
  for (size_t i = 0; mask && i < events.size(); ++i) events[i] = mask[i] ? events[i] : 0;
}

bool has_restart(const std::vector<u8>& events) {
  u8 all = 0;
  for (const u8 event : events) all |= event;
  return all & kRestart;
}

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

  void expect_observations(const RowPacker& packer) {
    observed_packer_ = &packer;
    successions_.emplace(lead_.count(), step_event_ & kStart);
  }

  void set_only_stores(bool only_stores) { only_stores_ = only_stores; }

  void expect_stacks(const RowPacker& row_packer, const std::vector<u64>& strips) {
    row_packer.check_fits_rows(engine_->header.rows);
    Values no_rows(row_packer, Lead::of(0));
    no_rows.allocate();
    stream_.expect_stacks({no_rows.columns().begin(), no_rows.columns().end()}, strips);
    takes_stacks_ = true;
  }

  nb::object append(const RowPacker& packer, nb::handle values, nb::handle where,
                    nb::handle priority, nb::handle timeout) {
    require_transitions(false);
    const ParsedSteps payload(row_shape(), packer, values, lead_, Py_None);
    return write(events_where(where, kStep), {payload.get()}, priority, timeout);
  }

  nb::object extend_steps(nb::handle steps, nb::handle ends, nb::handle priority,
                          nb::handle timeout) {
    require_transitions(false);
    const ParsedSteps payload(row_shape(), steps);
    const size_t count = payload.get().count;
    const u8* const is_end = optional_flags(ends, grid_of(count));
    std::vector<u8> events(count, kStep);
    for (size_t i = 0; is_end && i < count; ++i) events[i] = is_end[i] ? kStep | kEnd : kStep;
    return write(events, {payload.get()}, priority, timeout);
  }

  nb::object extend_transitions(nb::handle steps, nb::handle firsts, nb::handle begins,
                                nb::handle terminated, nb::handle truncated, nb::handle where,
                                nb::handle priority, nb::handle timeout) {
    require_transitions(true);
    const ParsedSteps payload(row_shape(), steps), first_payload(row_shape(), firsts);
    const size_t count = payload.get().count;
    const Lead grid = grid_of(count);
    StreamWrite rows{payload.get()};
    rows.firsts = first_payload.get();
    const u8* const is_begin = optional_flags(begins, grid);
    std::vector<u8> events(count);
    const bool fits = is_begin && steps[0].is(firsts[0]) && rows.firsts.count == count &&
                      !rows.firsts.blobs == !rows.steps.blobs &&
                      read_endings(terminated, truncated, grid, kStep, kEnd, events.data());
    if (!fits) fail(Fault::value, "the arrays are not those of one write");
    for (size_t i = 0; i < count; ++i) events[i] |= is_begin[i] ? kBegin : 0;
    keep_events(optional_flags(where, grid), events);
    return write(events, rows, priority, timeout);
  }

  nb::object end(nb::handle where, nb::handle priority, nb::handle timeout) {
    return write(events_where(where, kEnd), {}, priority, timeout);
  }

  nb::object start(const RowPacker& packer, nb::handle values, nb::handle blobs, nb::handle where,
                   nb::handle timeout) {
    require_transitions(true);
    const ParsedSteps payload(row_shape(), packer, values, lead_, blobs);
    return write(events_where(where, kStart), {payload.get()}, Py_None, timeout);
  }

  // None, having stored nothing, if an argument needs Python's conversion or its explanation.
  nb::object step(const RowPacker& packer, nb::handle values, nb::handle terminated,
                  nb::handle truncated, nb::handle final_observation, nb::handle final_rows,
                  nb::handle where, nb::handle priority, nb::handle timeout, nb::handle observation,
                  nb::handle observed_blobs) {
    require_transitions(true);
    const ParsedSteps payload(row_shape(), packer, values, lead_, Py_None);
    std::vector<u8> events(lead_.count());
    if (!read_endings(terminated, truncated, lead_, step_event_, end_event_, events.data()))
      return nb::none();
    keep_events(optional_flags(where, lead_), events);
    StreamWrite steps{payload.get()};
    has_plain_steps_ |= observation.is_none();
    const auto write_step = [&] {
      if (observation.is_none()) return write(events, steps, priority, timeout);
      return write_from(observation, observed_blobs, values, events, steps, priority, timeout);
    };
    if (!(end_event_ & kRestart) || !has_restart(events)) return write_step();

    ParsedFinals finals(row_shape(), events);
    if (!final_rows.is_none()) {
      finals.take_rows(final_rows);
    } else if (!final_packer_ ||
               !finals.take_observations(*final_packer_, final_observation, lead_)) {
      return nb::none();
    }
    steps.finals = finals.get();
    return write_step();
  }

  // step() with fewer arguments, each of which takes time.
  nb::object step_from(nb::handle observation, const RowPacker& packer, nb::handle values,
                       nb::handle terminated, nb::handle truncated) {
    const nb::handle none = Py_None;
    if (observation.is_none()) return nb::none();
    return step(packer, values, terminated, truncated, none, none, none, none, none, observation,
                none);
  }

  nb::object count_waiting() {
    nb::object counts = new_array<i64>(lead_.count());
    for (size_t number = 0; number < lead_.count(); ++number)
      elements<i64>(counts)[number] = std::max<i64>(stream_.waiting_rows(number), 1) - 1;
    return counts;
  }

  nb::object latest_rows() {
    require_transitions(true);
    nb::object rows = new_array<u32>(lead_.count());
    engine_->enter();
    stream_.list_latest_rows(elements<u32>(rows));
    return rows;
  }

  nb::object keys_by_environment() { return to_array(stream_.keys_by_environment()); }
  bool limiter_can_wait() const { return !engine_->index.limiter.never_holds_up_inserts(); }
  u64 stack_breaks() const { return stream_.stack_breaks(); }
  u64 writes_stored() const { return stream_.writes_stored(); }
  void break_off() {
    may_have_ended_ = true;
    stream_.break_off();
  }
  void close() { stream_.close(); }

 private:
  // What a write's leaves must fit. Stacks are larger than a row, and the stream checks those.
  const RowShape* row_shape() const { return takes_stacks_ ? nullptr : &engine_->header.rows; }

  void require_transitions(bool wanted) const {
    if ((engine_->memory.config.items.kind == ItemKind::transitions) != wanted)
      fail(Fault::value, "the stream has items of another kind");
  }

  // The leading axes of that many steps: time, and then the stream's own.
  Lead grid_of(size_t steps) const {
    if (steps % lead_.count()) fail(Fault::value, "steps must cover every environment");
    Lead grid = Lead::of(static_cast<npy_intp>(steps / lead_.count()));
    grid.rank += lead_.rank;
    grid.sizes[1] = lead_.sizes[0];
    return grid;
  }

  std::vector<u8> events_where(nb::handle where, u8 event) const {
    std::vector<u8> events(lead_.count(), event);
    keep_events(optional_flags(where, lead_), events);
    return events;
  }

  // Under next-step autoreset, only the last observation tells a reset from a new episode's first
  // step, and a step that brought no observation has left none to compare.
  void refuse_unclear_resets(const std::vector<u8>& events) const {
    for (size_t number = 0; number < events.size(); ++number) {
      const bool may_be_reset = (events[number] & (kStart | kEnd)) == kStart;
      if (!may_be_reset || !successions_->expects_anything(number) || !stream_.has_ended(number))
        continue;
      fail(Fault::order, lead_.rank ? text("environment ", number) : "the stream",
           " ended its episode in a write without observation=, so this step may be its reset or ",
           "a new episode's first; leave observation= out for a reset, or call start() first");
    }
  }

  // Writes a step that brings the observation which it starts from.
  nb::object write_from(nb::handle observation, nb::handle observed_blobs, nb::handle values,
                        std::vector<u8>& events, StreamWrite steps, nb::handle priority,
                        nb::handle timeout) {
    if (!successions_) fail(Fault::value, "the stream expects no observations");
    const bool varies = !observed_blobs.is_none();
    const ParsedSteps before(row_shape(), *observed_packer_, observation, lead_,
                             varies ? nb::object(observed_blobs[0]) : nb::none());
    std::vector<nb::object> kept;
    const std::vector<Blob> blobs_after =
        parse_blobs(varies ? nb::object(observed_blobs[1]) : nb::none(), lead_.count(), kept);
    const Successions::Observations observations{before.get(), blobs_after.data()};
    if (writes_under_way_)
      fail(Fault::order, "the stream is in use by another call; give each thread its own");
    if (may_have_ended_) {
      std::vector<u32> rows(lead_.count());
      stream_.list_latest_rows(rows.data());
      successions_->catch_up(rows);
    }
    if (has_plain_steps_) refuse_unclear_resets(events);
    successions_->mark(observations, events, steps);
    nb::object keys = write(events, steps, priority, timeout,
                            [&] { successions_->remember(observations, steps, events, values); });
    may_have_ended_ = false;
    return keys;
  }

  // For a write that does not tell what its steps start from.
  nb::object write(const std::vector<u8>& events, const StreamWrite& steps, nb::handle priority,
                   nb::handle timeout) {
    return write(events, steps, priority, timeout, [&] {
      if (successions_ && steps.steps.count) successions_->forget(events);
    });
  }

  // Completes the write with its events and priorities, and carries it out. It calls on_stored() if
  // the stream has kept any of it, even if the write then throws.
  template <class OnStored>
  nb::object write(const std::vector<u8>& events, StreamWrite steps, nb::handle priority,
                   nb::handle timeout, OnStored on_stored) {
    const ParsedPriorities priorities(priority, lead_.count());
    may_have_ended_ = true;
    steps.events = events.data();
    steps.moments = events.size() / lead_.count();
    std::unique_ptr<CompressingBlobs> compressing;  // which needs the GIL to begin and to end
    // With no steps, this process may not know the table's codecs yet.
    if (engine_->memory.config.compresses() && steps.steps.count) {
      compressing.reset(new CompressingBlobs(*engine_, engine_->header.rows, {}, {}));
    }
    Random& numbers = random_.get();
    const u64 writes_before = stream_.writes_stored();
    const auto write_steps = [&](Caller& caller) {
      engine_->enter();
      stream_.write(caller, numbers, steps, {priorities.get(), compressing.get(), only_stores_});
    };
    const auto list_keys = [&] {
      const size_t count = stream_.writes_stored() == writes_before ? 0 : stream_.key_count();
      nb::object keys = new_array<i64>(count);
      if (count) stream_.list_keys(elements<i64>(keys));
      return keys;
    };
    const auto finish = [&] {
      --writes_under_way_;
      if (stream_.writes_stored() != writes_before) on_stored();
    };
    nb::object keys;
    ++writes_under_way_;
    try {
      keys = keys_of(timeout, Py_None, write_steps, list_keys);
    } catch (...) {
      finish();
      throw;
    }
    finish();
    return keys;
  }

  const SharedEngine engine_;
  HandleRandom& random_;
  const Lead lead_;
  Stream stream_;
  u8 step_event_ = kStep, end_event_ = kEnd;
  const RowPacker* final_packer_ = nullptr;
  const RowPacker* observed_packer_ = nullptr;
  std::optional<Successions> successions_;
  u32 writes_under_way_ = 0;      // they may give up the GIL
  bool may_have_ended_ = false;   // an episode, since the last write_from() that went well
  bool has_plain_steps_ = false;  // which brought no observation to start from
  bool only_stores_ = false;
  bool takes_stacks_ = false;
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
      .def("set_only_stores", &BoundStream::set_only_stores, "only_stores"_a)
      .def("expect_stacks", &BoundStream::expect_stacks, "row_packer"_a, "strips"_a)
      .def("append", &BoundStream::append, "packer"_a, "values"_a.none(), "where"_a.none(),
           "priority"_a.none(), "timeout"_a.none())
      .def("extend_steps", &BoundStream::extend_steps, "steps"_a, "ends"_a.none(),
           "priority"_a.none(), "timeout"_a.none())
      .def("extend_transitions", &BoundStream::extend_transitions, "steps"_a, "firsts"_a,
           "begins"_a, "terminated"_a, "truncated"_a, "where"_a.none(), "priority"_a.none(),
           "timeout"_a.none())
      .def("end", &BoundStream::end, "where"_a.none(), "priority"_a.none(), "timeout"_a.none())
      .def("start", &BoundStream::start, "packer"_a, "values"_a, "blobs"_a.none(), "where"_a.none(),
           "timeout"_a.none())
      .def("step", &BoundStream::step, "packer"_a, "values"_a, "terminated"_a.none(),
           "truncated"_a.none(), "final_observation"_a.none(), "final_rows"_a.none(),
           "where"_a.none(), "priority"_a.none(), "timeout"_a.none(), "observation"_a.none(),
           "observed_blobs"_a.none())
      .def("expect_observations", &BoundStream::expect_observations, "packer"_a,
           nb::keep_alive<1, 2>())
      .def("step_from", &BoundStream::step_from, "observation"_a.none(), "packer"_a, "values"_a,
           "terminated"_a.none(), "truncated"_a.none())
      .def("count_waiting", &BoundStream::count_waiting)
      .def("latest_rows", &BoundStream::latest_rows)
      .def("keys_by_environment", &BoundStream::keys_by_environment)
      .def("limiter_can_wait", &BoundStream::limiter_can_wait)
      .def("stack_breaks", &BoundStream::stack_breaks)
      .def("writes_stored", &BoundStream::writes_stored)
      .def("break_off", &BoundStream::break_off)
      .def("close", &BoundStream::close);
  module.def("find_begins", find_begins, "leaves"_a, "ends"_a, "where"_a.none(), "under_way"_a,
             "begins"_a);
}

}  // namespace shmreplay
