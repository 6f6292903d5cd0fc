#include "storage/chunks.hpp"

namespace shmreplay {

u32 Chunks::release_chain(Span chain) {
  const u32 bits = header_.rows.chunk_bits;
  u32 chunk = chain.first;
  for (u32 i = 0; i < chain.count; ++i) {
    if (--chunks_[chunk].holders == 0) {
      blobs_.queue_release({chunk << bits, u32{1} << bits});
      allocator.give({chunk, 1});
    }
    chunk = chunks_[chunk].next;
  }
  crash_point();
  return chunk;
}

void Chunks::hold_chain(Span chain) {
  u32 chunk = chain.first;
  for (u32 i = 0; i < chain.count; ++i) {
    ++chunks_[chunk].holders;
    chunk = chunks_[chunk].next;
  }
}

void Chunks::reach_further(u32 start, u32 reach) {
  Chunk& record = chunks_[start];
  for (; record.reach < reach; ++record.reach) {
    record.last = record.reach ? chunks_[record.last].next : start;
    ++chunks_[record.last].holders;
  }
  crash_point();
}

void Chunks::forget_holders() {
  for (u32 chunk = 1; chunk <= used(); ++chunk) {
    Chunk& record = chunks_[chunk];
    record.holders = record.starters = record.reach = 0;
  }
  crash_point();
}

void Chunks::find_unheld() {
  allocator.rebuild([&](u64 word) {
    u64 held = 0;
    const u64 end = std::min<u64>(64, used() + 1 - 64 * word);
    for (u64 bit = 0; bit < end; ++bit) held |= u64{chunks_[64 * word + bit].holders != 0} << bit;
    return held;
  });
}

std::string Chunks::audit(const std::vector<Run>& runs, const std::vector<Span>& chains) const {
  const u32 bits = header_.rows.chunk_bits;
  std::vector<u32> starters(used() + u64{1}), holders(used() + u64{1});
  for (const Run& run : runs) {
    const u32 start = run.first >> bits;
    if (start == 0 || start > used()) return "a run starts outside the chunks";
    const u64 end = (u64{start} + chunks_[start].reach) << bits;
    if (u64{run.first} + run.length > end) return "a run has steps that it does not hold";
    ++starters[start];
  }
  // Returns the last chunk, or 0 if the chain is broken.
  const auto count_chain = [&](Span chain) -> u32 {
    u32 last = 0, chunk = chain.first;
    for (u32 i = 0; i < chain.count; ++i) {
      if (chunk == 0 || chunk > used()) return 0;
      if (last && chunks_[chunk].serial <= chunks_[last].serial) return 0;
      ++holders[chunk];
      last = std::exchange(chunk, chunks_[chunk].next);
    }
    return last;
  };
  for (const Span chain : chains) {
    if (chain.count && !count_chain(chain)) return "a stream's chain is broken";
  }
  for (u32 chunk = 1; chunk <= used(); ++chunk) {
    const Chunk& record = chunks_[chunk];
    if (record.starters != starters[chunk]) return "a chunk miscounts its runs";
    if ((record.reach == 0) != (record.starters == 0)) return "a chunk reaches for no run";
    if (record.reach && count_chain({chunk, record.reach}) != record.last)
      return "a run's chain is broken";
  }
  for (u32 chunk = 1; chunk <= used(); ++chunk) {
    if (chunks_[chunk].holders != holders[chunk]) return "a chunk miscounts its holders";
    const int places =
        is_held(chunk) + allocator.free.contains(chunk) + allocator.hollow.contains(chunk);
    if (places != 1) return "a chunk leaked, or was freed while held";
  }
  return allocator.free.audit() && allocator.hollow.audit() ? "" : "wrong count of free chunks";
}

}  // namespace shmreplay
