#include "engine/stream.hpp"

#include <numeric>

namespace shmreplay {

// What a write will need, by environment and then in time.
struct Stream::Plan {
  std::vector<size_t> sources;  // of each new row
  std::vector<double> priorities;
  size_t items = 0;
  size_t episodes = 0;

  // The sink of a dry run.
  size_t source = 0;
  void push() { sources.push_back(source); }
  void emit(u32, bool) { ++items; }
  void drop(u32) {}
  void close() { ++episodes; }
};

// The sink that moves rows from the staging slot to an environment's tail, and on into items.
class Stream::Builder {
 public:
  Builder(Stream& stream, size_t number, u32 staging, const u32*& next_item)
      : stream_(stream),
        index_(stream.engine_.index),
        environment_(stream.environments_[number]),
        tail_(stream.tails_.slots()[number]),
        staging_(staging),
        next_item_(next_item) {}

  double reward = 0;

  void push() {
    const bool first = index_.memory.runs[tail_].length == 0;
    if (stream_.shape_.kind == ItemKind::transitions && !first)
      environment_.rewards.push_back(reward);
    index_.rows.move_front_row(staging_, tail_, environment_.last_row);
  }

  void emit(u32 anchor, bool terminal) {
    const u32 slot = *next_item_++;
    Run* const runs = index_.memory.runs;
    index_.episodes.join(slot, environment_.episode);
    if (stream_.shape_.kind == ItemKind::episodes) {
      index_.rows.move_run(tail_, slot);
    } else {
      index_.rows.share(slot, runs[tail_].first, runs[tail_].length);
    }
    double sum = 0, discount = 1;
    std::vector<double>& rewards = environment_.rewards;
    for (const double step_reward : rewards) {
      sum += discount * step_reward;
      discount *= stream_.shape_.discount;
    }
    if (!rewards.empty()) rewards.erase(rewards.begin());
    runs[slot].anchor = anchor;
    runs[slot].reward = static_cast<float>(sum);
    runs[slot].bootstrap_discount = terminal ? 0 : static_cast<float>(discount);
  }

  // An episode item has taken the whole tail along.
  void drop(u32 count) {
    index_.rows.drop_front(tail_, std::min(count, index_.memory.runs[tail_].length));
  }
  void close() { environment_.episode = {}; }

 private:
  Stream& stream_;
  Index& index_;
  Environment& environment_;
  const u32 tail_, staging_;
  const u32*& next_item_;
};

Stream::Stream(Engine& engine, Caller& caller, const ItemShape& shape, size_t environments)
    : engine_(engine),
      shape_(shape),
      environments_(environments),
      tails_(engine.index.leases, Purpose::streaming) {
  for (Environment& environment : environments_) {
    if (shape.kind == ItemKind::transitions) environment.rewards.reserve(shape.length);
  }
  std::vector<u32> slots(environments);
  tails_.prepare(environments);
  engine.with_lock(caller, [&] {
    engine.index.leases.require(environments);
    engine.index.require_slots(environments);
    engine.index.take(State::held, environments, slots.data());
    engine.index.pin(tails_, engine.client(), slots.data(), environments);
  });
}

Stream::Plan Stream::make_plan(const StreamWrite& write) const {
  Plan plan;
  plan.sources.reserve(write.payload.count);
  for (size_t number = 0; number < environments(); ++number) {
    Cutter cutter = environments_[number].cutter;
    for (size_t at = number; at < write.moments * environments(); at += environments()) {
      if (const char* const objection = cutter.objection(shape_, write.events[at])) {
        fail(Fault::order, environments() == 1 ? "the stream" : text("environment ", number), ' ',
             objection);
      }
      plan.source = write.sources ? static_cast<size_t>(write.sources[at]) : at;
      if (write.events[at] & (kStep | kStart) && plan.source >= write.payload.count) {
        fail(Fault::value, "an event has no values");
      }
      cutter.advance(shape_, write.events[at], plan);
    }
    if (write.priorities.values)
      plan.priorities.resize(plan.items, *write.priorities.from(number).values);
  }
  return plan;
}

// Takes the items' slots and, last, one that holds all the new rows.
void Stream::stage(const Plan& plan, const StreamWrite& write, size_t reserved, Pins& pins,
                   std::vector<u32>& rows) {
  Index& index = engine_.index;
  std::vector<u32> slots(plan.items + 1);
  index.require_slots(slots.size());
  index.leases.require(slots.size());
  engine_.memory.require_spare(kRows, rows.size());
  index.take(State::reserved, reserved, slots.data());
  index.take(State::held, slots.size() - reserved, slots.data() + reserved);
  u32 last_row = 0;
  index.rows.extend(slots.back(), last_row, rows.size(), rows.data());
  try {
    for (size_t i = 0; i < rows.size(); ++i)
      write.payload.allocate_blobs(engine_, &rows[i], plan.sources[i], 1);
  } catch (const Shortfall& shortfall) {
    index.discard(slots.data(), slots.size());
    throw write.payload.with_rest(shortfall, 0, write.payload.count);
  }
  index.pin(pins, engine_.client(), slots.data(), slots.size());
}

void Stream::build_items(const StreamWrite& write, const std::vector<u32>& slots) {
  const u32* next_item = slots.data();
  for (size_t number = 0; number < environments(); ++number) {
    Builder builder(*this, number, slots.back(), next_item);
    if (write.rewards) builder.reward = write.rewards[number];
    for (size_t at = number; at < write.moments * environments(); at += environments()) {
      environments_[number].cutter.advance(shape_, write.events[at], builder);
    }
  }
}

void Stream::write(Caller& caller, Random& random, const StreamWrite& write,
                   std::vector<i64>& keys) {
  if (!tails_.is_ours())
    fail(Fault::order, "a stream belongs to the process that made it; open a new one here");
  if (writing_.exchange(true))
    fail(Fault::order, "the stream is in use by another call; give each thread its own");
  const std::unique_ptr<std::atomic<bool>, void (*)(std::atomic<bool>*)> guard(
      &writing_, [](auto* flag) { *flag = false; });
  if (tails_.slots().empty()) fail(Fault::order, "the stream is closed");
  Index& index = engine_.index;
  const Counters& counters = engine_.header.counters;
  index.check(write.priorities, environments());
  const Plan plan = make_plan(write);
  const Priorities priorities{plan.priorities.empty() ? nullptr : plan.priorities.data(), 1};
  std::vector<u32> rows(plan.sources.size());
  Pins pins(index.leases, Purpose::writing);
  pins.prepare(plan.items + 1);
  keys.reserve(plan.items);

  size_t admitted = 0;
  const size_t at_least = caller.waits_forever() ? std::min<size_t>(plan.items, 1) : plan.items;
  engine_.when_admitted(caller, kInserting, [&](u64 ahead) -> u64 {
    engine_.refuse_if_finished();
    admitted = plan.items ? index.limiter.admitted(kInserting, counters, ahead, plan.items) : 0;
    if (admitted >= at_least) return stage(plan, write, admitted, pins, rows), 0;
    if (at_least > index.limiter.largest_write(counters)) {
      fail(Fault::value, "this write completes ", plan.items,
           " items, and the rate limiter of table '", engine_.name, "' admits at most ",
           index.limiter.largest_write(counters), " at once. With a timeout a write goes in ",
           "whole or not at all: pass timeout=None, write fewer steps, or widen the limiter");
    }
    return at_least;
  });

  if (write.payload.bytes(engine_, 0, write.payload.count) >= kLongCopyBytes)
    caller.let_threads_run();
  for (size_t i = 0, run; i < rows.size(); i += run) {
    for (run = 1; i + run < rows.size() && plan.sources[i + run] == plan.sources[i] + run;) ++run;
    write.payload.write(engine_, &rows[i], plan.sources[i], run);
  }

  const auto publish = [&](size_t count) {
    const size_t first = keys.size();
    keys.resize(first + count);
    index.publish(pins.slots().data() + first, count, priorities.from(first), random,
                  keys.data() + first);
    if (keys.size() < plan.items) return;
    pins.release_all();
    index.sweep(engine_.client());
  };
  engine_.with_lock(caller, [&] {
    engine_.refuse_if_finished();
    index.key_map.require_new_keys(admitted);
    engine_.memory.require_spare(kEpisodes, std::min(plan.items, plan.episodes + environments()));
    build_items(write, pins.slots());
    publish(admitted);
  });
  while (keys.size() < plan.items) {
    engine_.when_admitted(caller, kInserting, [&](u64 ahead) -> u64 {
      engine_.refuse_if_finished();
      const size_t count =
          index.limiter.admitted(kInserting, counters, ahead, plan.items - keys.size());
      if (count == 0) return 1;
      index.key_map.require_new_keys(count);
      return publish(count), 0;
    });
  }
}

void Stream::close() {
  if (!tails_.is_ours()) return;
  if (writing_)
    fail(Fault::order, "the stream is in use by another call; give each thread its own");
  tails_.release_all();
  engine_.tidy();
}

}  // namespace shmreplay
