#pragma once

#include <atomic>

#include "common/basics.hpp"

namespace shmreplay {

constexpr u64 kHugePage = 2 << 20;

u64 page_size();

// A sparse file, mapped whole and once, at an address that huge pages can back.
// Touching a byte that allocate() has not covered can raise SIGBUS. The mapping starts out
// inaccessible, because mlockall() would otherwise allocate every hole.
class Segment {
 public:
  explicit Segment(int fd);  // duplicates the descriptor
  ~Segment();
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;

  int fd() const { return fd_; }
  u64 size() const { return size_; }
  char* data() const { return data_; }
  bool is_on_disk() const { return is_on_disk_; }
  // Lets this process read and write these bytes of data().
  void expose(u64 begin, u64 end) const;
  // A second mapping, whose bytes below `end` can be read and not written. Calls must not race.
  char* read_only(u64 end);

  // False if the file system is full. On a disk, or unless `exactly`, it may fill up a huge page.
  [[nodiscard]] bool allocate(u64 begin, u64 end, bool exactly = false) const;
  // Best effort. The bytes then read as zeros, and must be allocated before they are touched.
  void deallocate(u64 begin, u64 end) const;
  // Best effort, for one allocated huge page. False where the kernel will never do it.
  bool collapse(u64 offset) const;

  bool shares_file_system_with(const Segment& other) const;
  u64 allocated_bytes() const;
  u64 free_bytes() const;  // of its file system

 private:
  char* map() const;
  void cache_as_huge_page(u64 offset) const;
  void protect(char* mapping, u64 begin, u64 end, int protection) const;

  int fd_;
  u64 size_ = 0;
  bool is_on_disk_ = false;
  char* data_ = nullptr;
  char* read_only_ = nullptr;
  u64 readable_bytes_ = 0;
  mutable std::atomic<bool> may_collapse_ = true;
};

}  // namespace shmreplay
