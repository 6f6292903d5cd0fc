#include "engine/sample.hpp"

namespace shmreplay {
namespace {

[[noreturn]] void refuse_batch(const Engine& engine, size_t count) {
  const EngineConfig& config = engine.memory.config;
  if (engine.index.limiter.largest_batch() == 0) {
    fail(Fault::value, "table '", engine.name, "' can never be sampled: its min_size_to_sample of ",
         config.limiter.min_size, " is above its max_size of ", config.max_size);
  }
  fail(Fault::value, "a batch of ", count, " could wait for ever on table '", engine.name,
       "': the largest batch that its ", "rate limiter and size allow is ",
       engine.index.limiter.largest_batch(),
       "; use batches(), which draws piece by piece, or widen the limiter");
}

}  // namespace

void sample(Engine& engine, Caller& caller, Random& random, const Request& request,
            const Infos& infos, Pins& pins) {
  const Limiter& limiter = engine.index.limiter;
  const Counters& counters = engine.header.counters;
  const bool too_large = request.count > limiter.largest_batch();
  if (too_large && (!request.piecewise || limiter.largest_batch() == 0))
    refuse_batch(engine, request.count);
  pins.prepare(request.count);
  engine.when_admitted(caller, kSampling, [&](u64 ahead) -> u64 {
    const bool finished = engine.header.finished;
    if (finished) ahead = 0;  // a claim that cannot be met now never will be
    size_t count = request.count;
    if (!limiter.admits(kSampling, counters, ahead + count)) {
      const bool hopeless = too_large || finished || limiter.deadlocks(counters, count);
      if (!hopeless) return count;
      const u64 available = limiter.admitted(kSampling, counters, ahead, count);
      if (finished && !(request.piecewise && available)) {
        fail(Fault::finished, "table '", engine.name, "' is finished, with ",
             counted(available, "sample"), " left for a batch of ", count);
      }
      if (!request.piecewise) {
        fail(Fault::value, "a batch of ", count, " would wait for ever on table '", engine.name,
             "': inserts wait for samples, and under max_times_sampled the largest batch now is ",
             limiter.admitted(kSampling, counters, 0, count),
             "; use batches(), which draws piece by piece");
      }
      if ((count = available) == 0) return 1;
    }
    engine.index.draw(count, request.fitting_only, random, infos, pins, engine.client());
    return 0;
  });
}

void sample_if_ready(Engine& engine, Caller& caller, Random& random, size_t count,
                     const Infos& infos, Pins& pins) {
  pins.prepare(count);
  engine.when_admitted(caller, kSampling, [&](u64 ahead) -> u64 {
    // Drawing again after meeting a foreign item would skew the distribution.
    if (!engine.header.derived.foreign &&
        engine.index.limiter.admits(kSampling, engine.header.counters, ahead + count))
      engine.index.draw(count, true, random, infos, pins, engine.client());
    return 0;
  });
}

// A group of items advances together, so that the cache misses along their links overlap.
void list_rows(const Memory& memory, const u32* slots, size_t count, const u64* starts, u32* rows) {
  constexpr size_t kGroup = 32;
  for (size_t first = 0; first < count; first += kGroup) {
    const size_t end = std::min(count, first + kGroup);
    u32 longest = 0;
    for (size_t i = first; i < end; ++i) {
      const Run& run = memory.runs[slots[i]];
      rows[starts[i]] = run.first;
      longest = std::max(longest, run.length);
    }
    for (u32 step = 1; step < longest; ++step) {
      for (size_t i = first; i < end; ++i) {
        u32* const row = rows + starts[i] + step;
        if (step < memory.runs[slots[i]].length) row[0] = memory.row_links[row[-1]].next;
      }
    }
  }
}

void list_transitions(const Memory& memory, const u32* slots, size_t count, u32 frame_stack,
                      bool zero_padding, const TransitionRows& into) {
  std::vector<u64> starts(count + 1);
  for (size_t i = 0; i < count; ++i) starts[i + 1] = starts[i] + memory.runs[slots[i]].length;
  std::vector<u32> all_rows(starts[count]);
  list_rows(memory, slots, count, starts.data(), all_rows.data());
  for (size_t i = 0; i < count; ++i) {
    const Run& run = memory.runs[slots[i]];
    const u32* const rows = all_rows.data() + starts[i];
    // A stack reaches back past the run only where the run starts its episode.
    const auto stack = [&](u32 newest, u32* frames) {
      for (u32 age = 0; age < frame_stack; ++age) {
        frames[frame_stack - 1 - age] = age <= newest  ? rows[newest - age]
                                        : zero_padding ? 0
                                                       : rows[0];
      }
    };
    stack(run.anchor, into.observation + i * frame_stack);
    stack(run.length - 1, into.next_observation + i * frame_stack);
    into.action[i] = rows[std::min(run.anchor + 1, run.length - 1)];
    into.reward[i] = run.reward;
    into.bootstrap_discount[i] = run.bootstrap_discount;
  }
}

}  // namespace shmreplay
