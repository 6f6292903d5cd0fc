// Proof of life: a lock on one byte of a file, which the kernel drops when its process ends.
#pragma once

#include "common/basics.hpp"

namespace shmreplay {

// In a process that was started with 2>&-, a lower descriptor would receive its error messages.
constexpr int kLowestDescriptor = 3;

// Rises in each forked child. Whatever recorded an earlier value belongs to the parent.
extern u32 fork_generation;

// Open-file-description locks: closing another descriptor of the file does not drop them.
bool try_lock_byte(int fd, u64 byte);
void unlock_byte(int fd, u64 byte);
// Whether a description other than fd's holds the byte.
bool byte_is_locked(int fd, u64 byte);

// Tells this process's PID namespace from others.
u32 pid_namespace();

// A private description of an open file, to hold locks through. A forked child would share it and
// keep its dead parent looking alive, so the child closes it at once; and it is never mapped,
// because an inherited mapping would do the same.
class LifeLine {
 public:
  explicit LifeLine(int file);
  ~LifeLine();
  LifeLine(const LifeLine&) = delete;
  LifeLine& operator=(const LifeLine&) = delete;

  int fd() const { return fd_; }

 private:
  int fd_;
  u32 generation_ = fork_generation;
};

}  // namespace shmreplay
