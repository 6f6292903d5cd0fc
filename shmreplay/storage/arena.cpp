#include "storage/arena.hpp"

namespace shmreplay {

u32 Arena::size_class(u64 size) {
  const u32 power = 63 - static_cast<u32>(__builtin_clzll(size));
  return power << kStepBits |
         static_cast<u32>(size >> (power - kStepBits) & ((1 << kStepBits) - 1));
}

u64 Arena::find(u64 size) const {
  // Blocks of its own class may be too small, so only a few are tried. Any larger class will do.
  const u32 own = size_class(size);
  u64 blob = shared_.heads[own];
  for (int tries = 0; blob && tries < 8; ++tries, blob = header(blob).next) {
    if ((header(blob).size & ~kFree) >= size) return blob;
  }
  u64 wanted = ~u64{1} << own % 64;
  for (u32 word = own / 64; word < kClasses / 64; ++word, wanted = ~u64{0}) {
    if (const u64 found = shared_.occupied[word] & wanted) {
      return shared_.heads[word * 64 + static_cast<u32>(__builtin_ctzll(found))];
    }
  }
  return 0;
}

// A free block never ends at the top, so it always has a neighbour after it.
void Arena::enlist(u64 blob, u64 size) {
  const u32 list = size_class(size);
  const u64 head = shared_.heads[list];
  log_.set_in_arena(header(blob).size, size | kFree);
  log_.set_in_arena(header(blob + size).previous_size, size);
  log_.set_in_arena(header(blob).next, head);
  log_.set_in_arena(header(blob).previous, 0);
  if (head) log_.set_in_arena(header(head).previous, blob);
  log_.set(shared_.heads[list], blob);
  log_.set(shared_.occupied[list / 64], shared_.occupied[list / 64] | u64{1} << list % 64);
}

void Arena::delist(u64 blob) {
  const Header block = header(blob);
  const u32 list = size_class(block.size & ~kFree);
  if (block.next) log_.set_in_arena(header(block.next).previous, block.previous);
  if (block.previous) return log_.set_in_arena(header(block.previous).next, block.next);
  log_.set(shared_.heads[list], block.next);
  if (!block.next) {
    log_.set(shared_.occupied[list / 64], shared_.occupied[list / 64] & ~(u64{1} << list % 64));
  }
}

Arena::Bytes Arena::touched_by(u64 bytes) const {
  const u64 size = block_size(bytes);
  const u64 blob = find(size);
  if (!blob) return {shared_.top, shared_.top + size};
  return {blob - sizeof(Header), blob + size};  // with the header of what is left over
}

std::vector<Arena::Bytes> Arena::gaps(u64 least_bytes) const {
  std::vector<Bytes> found;
  for (u32 list = size_class(least_bytes); list < kClasses; ++list) {
    for (u64 blob = shared_.heads[list]; blob; blob = header(blob).next)
      found.push_back({blob, blob + (header(blob).size & ~kFree) - sizeof(Header)});
  }
  return found;
}

u64 Arena::allocate(u64 bytes) {
  u64 size = block_size(bytes);
  u64 blob = find(size);
  if (blob) {
    delist(blob);
    const u64 spare = (header(blob).size & ~kFree) - size;
    if (spare >= 2 * sizeof(Header)) {
      log_.set_in_arena(header(blob + size).previous_size, size);
      enlist(blob + size, spare);
    } else {
      size += spare;
    }
  } else {
    blob = shared_.top + sizeof(Header);
    log_.set_in_arena(header(blob).previous_size, shared_.last_size);
    log_.set(shared_.top, shared_.top + size);
    log_.set(shared_.last_size, size);
  }
  log_.set_in_arena(header(blob).size, size);
  log_.set_in_arena(header(blob).next, bytes);
  log_.set(shared_.live_bytes, shared_.live_bytes + bytes);
  return blob;
}

void Arena::release(u64 blob) {
  log_.set(shared_.live_bytes, shared_.live_bytes - length(blob));
  u64 size = header(blob).size;
  if (const u64 before = header(blob).previous_size; before && header(blob - before).size & kFree) {
    blob -= before;
    size += before;
    delist(blob);
  }
  if (blob - sizeof(Header) + size == shared_.top) {
    log_.set(shared_.top, shared_.top - size);
    log_.set(shared_.last_size, header(blob).previous_size);
    return;
  }
  if (const u64 after = header(blob + size).size; after & kFree) {
    delist(blob + size);
    size += after & ~kFree;
  }
  enlist(blob, size);
}

std::string Arena::audit(const std::vector<u64>& blobs) const {
  std::vector<u64> in_use;
  u64 free_blocks = 0, live_bytes = 0, previous = 0, blob = sizeof(Header);
  for (; blob <= shared_.top; blob += previous & ~kFree) {
    const Header& block = header(blob);
    if (block.size < sizeof(Header)) return "a block is smaller than its header";
    if (block.previous_size != (previous & ~kFree)) return "a block mistakes its neighbour's size";
    if (block.size & previous & kFree) return "two free blocks were not merged";
    if (block.size & kFree) {
      ++free_blocks;
    } else {
      in_use.push_back(blob);
      live_bytes += block.next;
    }
    previous = block.size;
  }
  if (blob - sizeof(Header) != shared_.top || previous != shared_.last_size) return "wrong top";
  if (in_use != blobs) return "the blocks in use are not those that rows point to";
  if (live_bytes != shared_.live_bytes) return "wrong count of live bytes";
  for (u32 list = 0; list < kClasses; ++list) {
    const bool marked = shared_.occupied[list / 64] >> list % 64 & 1;
    if (marked != (shared_.heads[list] != 0)) return "a list's bit is wrong";
    for (u64 at = shared_.heads[list], before = 0; at; before = at, at = header(at).next) {
      const Header& block = header(at);
      if (free_blocks-- == 0 || !(block.size & kFree) || block.previous != before ||
          size_class(block.size & ~kFree) != list) {
        return "a free list is broken";
      }
    }
  }
  return free_blocks ? "a free block is in no list" : "";
}

}  // namespace shmreplay
