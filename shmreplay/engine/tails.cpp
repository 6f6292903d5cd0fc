#include "engine/tails.hpp"

namespace shmreplay {

Tails::Tails(Engine& engine, size_t environments) : engine_(engine), chains_(environments) {
  for (size_t first = 0; first < environments; first += Lease::kSpans)
    leases_.emplace_back(engine.index.leases, Purpose::streaming);
}

// One store, so that repair finds the chain as it was before or as it is now.
void Tails::record(size_t number) {
  leases_[number / Lease::kSpans].record(engine_.client(), number % Lease::kSpans,
                                         chains_[number].as_span());
}

void Tails::open() {
  engine_.index.leases.require(leases_.size());
  for (size_t number = 0; number < chains_.size(); ++number) record(number);
}

void Tails::add_chunk(size_t number, Environment& environment) {
  engine_.index.chunks.extend(chains_[number]);
  record(number);
  environment.capacity += u32{1} << engine_.header.rows.chunk_bits;
}

void Tails::drop_unneeded(size_t number, Environment& environment) {
  const u32 bits = engine_.header.rows.chunk_bits;
  const u32 dropped = environment.unneeded() >> bits;
  if (dropped == 0) return;
  Chain& chain = chains_[number];
  chain.first = engine_.index.chunks.release_chain({chain.first, dropped});
  chain.count -= dropped;
  record(number);
  environment.written -= dropped << bits;
  environment.capacity -= dropped << bits;
}

void Tails::drop_unwritten(size_t number, Environment& environment) {
  const StepWalker walker(engine_.memory);
  Chain& chain = chains_[number];
  const u32 dropped = environment.room() >> walker.bits;
  const u32 last_written = environment.last_row >> walker.bits;
  if (dropped) {
    const u32 first = environment.written ? walker.chunks[last_written].next : chain.first;
    chain.count -= dropped;
    chain.last = last_written;
    record(number);
    engine_.index.chunks.release_chain({first, dropped});
    environment.capacity -= dropped << walker.bits;
  }
  engine_.index.blobs.release({environment.last_row + 1, environment.room()});
}

void Tails::leave_unfilled(size_t number, const Environment& environment) {
  const StepWalker walker(engine_.memory);
  if (environment.room() == 0 || environment.room() >= walker.chunk_rows()) return;
  std::vector<UnfilledChunk>& unfilled = engine_.unfilled_chunks();
  unfilled.push_back({walker.chunks[chains_[number].last].serial, environment.last_row});
}

void Tails::resume_unfilled(size_t number, Environment& environment) {
  std::vector<UnfilledChunk>& unfilled = engine_.unfilled_chunks();
  const StepWalker walker(engine_.memory);
  while (!unfilled.empty()) {
    const UnfilledChunk candidate = unfilled.back();
    unfilled.pop_back();
    const u32 chunk = candidate.last_row >> walker.bits;
    if (walker.chunks[chunk].serial != candidate.serial) continue;
    if (!engine_.index.chunks.is_held(chunk)) continue;
    chains_[number] = {chunk, chunk, 1};
    engine_.index.chunks.hold_chain(chains_[number].as_span());
    record(number);
    environment.last_row = candidate.last_row;
    environment.written = walker.place(candidate.last_row) + 1;
    environment.capacity = walker.chunk_rows();
    return;
  }
}

}  // namespace shmreplay
