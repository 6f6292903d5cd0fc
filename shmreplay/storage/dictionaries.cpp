#include "storage/dictionaries.hpp"

namespace shmreplay {

u64 Dictionaries::find(u64 id) const {
  u64 block = bucket(id);
  while (block && record(block).id != id) block = record(block).next;
  return block;
}

u64 Dictionaries::add(const Dictionary& dictionary) {
  const u64 block = arena_.allocate(block_bytes(dictionary));
  // Nothing reaches the block until the transaction commits, so its bytes need no log.
  record(block) = {dictionary.id, 0, bucket(dictionary.id)};
  dictionary.bytes.copy(data_ + block + sizeof(Record), dictionary.bytes.size());
  log_.set(bucket(dictionary.id), block);
  log_.set(shared_.bytes, shared_.bytes + arena_.length(block));
  return block;
}

void Dictionaries::remove(u64 block) {
  u64& head = bucket(record(block).id);
  if (head == block) {
    log_.set(head, record(block).next);
  } else {
    u64 before = head;
    while (record(before).next != block) before = record(before).next;
    log_.set_in_arena(record(before).next, record(block).next);
  }
  log_.set(shared_.bytes, shared_.bytes - arena_.length(block));
  arena_.release(block);
}

std::vector<u64> Dictionaries::blocks() const {
  std::vector<u64> found;
  for (const u64 head : shared_.buckets) {
    for (u64 block = head; block; block = record(block).next) found.push_back(block);
  }
  return found;
}

std::string Dictionaries::audit(const std::map<u64, u64>& users_by_block) const {
  std::map<u64, u64> counted_users;
  u64 bytes = 0;
  for (const u64 block : blocks()) {
    if (find(record(block).id) != block) return "a dictionary cannot be found by its id";
    counted_users[block] = users(block);
    bytes += arena_.length(block);
  }
  if (counted_users != users_by_block) return "a dictionary leaked, or miscounts its users";
  return bytes == shared_.bytes ? "" : "wrong count of the dictionaries' bytes";
}

}  // namespace shmreplay
