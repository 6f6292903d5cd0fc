#pragma once

#include <map>
#include <string_view>

#include "storage/arena.hpp"

namespace shmreplay {

// A writer's own copy of a dictionary.
struct Dictionary {
  static constexpr u64 kMostBytes = 2 << 20;  // it is copied under the lock

  explicit Dictionary(std::string content)
      : bytes(std::move(content)), id(std::hash<std::string>{}(bytes) | 1) {}

  const std::string bytes;
  const u64 id;  // never 0
};

// The dictionaries that a table's stored blobs use. Each is a block of the arena, named by its
// offset, and counts the blobs that use it. All of it is logged, so changes need the table's lock
// and an open transaction.
class Dictionaries {
 public:
  struct Shared {
    u64 bytes;
    u64 buckets[256];  // by id
  };

  Dictionaries(Shared& shared, Arena& arena, char* data, UndoLog& log)
      : shared_(shared), arena_(arena), data_(data), log_(log) {}

  // These two need no lock, for the dictionary of a pinned row.
  static u64 id_of(const char* arena, u64 block) { return record_in(arena, block).id; }
  static std::string_view bytes_of(const char* arena, u64 block) {
    return {arena + block + sizeof(Record), Arena::length(arena, block) - sizeof(Record)};
  }

  static u64 block_bytes(const Dictionary& dictionary) {
    return sizeof(Record) + dictionary.bytes.size();
  }
  // 0 if the table does not have it.
  u64 find(u64 id) const;
  // The new block has no user. The caller gives it one, or removes it, before it lets the lock go.
  u64 add(const Dictionary& dictionary);
  void remove(u64 block);

  u64 users(u64 block) const { return record(block).users; }
  void set_users(u64 block, u64 count) { log_.set_in_arena(record(block).users, count); }

  std::vector<u64> blocks() const;
  // Checks the records against how many blobs use each block. Returns a fault or "".
  std::string audit(const std::map<u64, u64>& users_by_block) const;

 private:
  struct Record {
    u64 id, users;
    u64 next;  // in its bucket
  };

  static const Record& record_in(const char* arena, u64 block) {
    return *reinterpret_cast<const Record*>(arena + block);
  }
  Record& record(u64 block) const { return *reinterpret_cast<Record*>(data_ + block); }
  u64& bucket(u64 id) const { return shared_.buckets[id >> 56]; }

  Shared& shared_;
  Arena& arena_;
  char* const data_;
  UndoLog& log_;
};

}  // namespace shmreplay
