#include "storage/segment.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "sync/liveness.hpp"

namespace shmreplay {
namespace {

constexpr int kMadvisePopulateRead = 22;  // MADV_POPULATE_READ, of Linux 5.14
constexpr int kMadviseCollapse = 25;      // MADV_COLLAPSE, which headers before Linux 6.1 lack

struct stat file_status(int fd) {
  struct stat status;
  if (fstat(fd, &status) != 0) fail_call("fstat", errno);
  return status;
}

bool lies_on_disk(int fd) {
  struct statfs status;
  if (fstatfs(fd, &status) != 0) fail_call("fstatfs", errno);
  return status.f_type != TMPFS_MAGIC;
}

}  // namespace

u64 page_size() { return static_cast<u64>(sysconf(_SC_PAGESIZE)); }

Segment::Segment(int fd) : fd_(fcntl(fd, F_DUPFD_CLOEXEC, kLowestDescriptor)) {
  if (fd_ < 0) fail_call("duplicating a segment's descriptor", errno);
  try {
    size_ = static_cast<u64>(file_status(fd_).st_size);
    if (size_ == 0 || size_ % kHugePage) fail(Fault::system, "a segment has been truncated");
    is_on_disk_ = lies_on_disk(fd_);
    data_ = map();
  } catch (...) {
    close(fd_);
    throw;
  }
}

Segment::~Segment() {
  munmap(data_, size_);
  if (read_only_) munmap(read_only_, size_);
  close(fd_);
}

char* Segment::map() const {
  void* room = mmap(nullptr, size_ + kHugePage, PROT_NONE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (room == MAP_FAILED) {
    fail(Fault::system, "cannot reserve ", size_, " bytes of address space (", std::strerror(errno),
         "); raise `ulimit -v`, or give the table's storage a lower max_bytes");
  }
  char* const start = static_cast<char*>(room);
  const u64 skip = -reinterpret_cast<std::uintptr_t>(start) % kHugePage;
  if (mmap(start + skip, size_, PROT_NONE, MAP_SHARED | MAP_FIXED, fd_, 0) == MAP_FAILED) {
    const int error_number = errno;
    munmap(start, size_ + kHugePage);
    fail_call("mmap", error_number);
  }
  if (skip) munmap(start, skip);
  munmap(start + skip + size_, kHugePage - skip);
  // A core dump would read every hole, and so allocate the whole limit.
  madvise(start + skip, size_, MADV_DONTDUMP);
  return start + skip;
}

void Segment::protect(char* mapping, u64 begin, u64 end, int protection) const {
  begin = round_down(begin, page_size());
  end = std::min(round_up(end, page_size()), size_);
  if (begin < end && mprotect(mapping + begin, end - begin, protection) != 0)
    fail_call("mprotect", errno);
}

void Segment::expose(u64 begin, u64 end) const {
  protect(data_, begin, end, PROT_READ | PROT_WRITE);
}

char* Segment::read_only(u64 end) {
  if (!read_only_) read_only_ = map();
  if (end > readable_bytes_) {
    protect(read_only_, readable_bytes_, end, PROT_READ);
    readable_bytes_ = end;
  }
  return read_only_;
}

// Not posix_fallocate: where a file system lacks the call, glibc writes zeros instead, and those
// could land on another process's data.
bool Segment::allocate(u64 begin, u64 end, bool exactly) const {
  while (begin < end) {
    // An interrupted call is undone, so short calls are what makes progress under a timer signal.
    const u64 page = begin / kHugePage * kHugePage;
    const u64 bytes = std::min(end, page + kHugePage) - begin;
    // Collapsing fills holes, and far faster than fallocate does, but needs one page to start from.
    if (bytes >= (exactly ? kHugePage : kHugePage / 4) && may_collapse_ &&
        fallocate(fd_, 0, static_cast<off_t>(begin), 1) == 0 && !collapse(page)) {
      may_collapse_ = false;
    }
    // A disk's file may be cached in huge pages, and a write to one needs room for all of it.
    const u64 first = is_on_disk_ ? page : begin, length = is_on_disk_ ? kHugePage : bytes;
    if (fallocate(fd_, 0, static_cast<off_t>(first), static_cast<off_t>(length)) == 0) {
      begin += bytes;
    } else if (errno == ENOSPC || errno == EDQUOT || errno == ENOMEM) {
      return false;
    } else if (errno == EOPNOTSUPP) {
      fail(Fault::system, "this file system cannot reserve space (it has no fallocate); ",
           "keep the table on a local one, such as ext4, XFS or tmpfs");
    } else if (errno != EINTR) {
      fail_call("fallocate", errno);
    }
  }
  return true;
}

void Segment::deallocate(u64 begin, u64 end) const {
  if (begin >= end) return;
  (void)fallocate(fd_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(begin),
                  static_cast<off_t>(end - begin));
}

// A fault in a mapping with this advice caches one huge page, and no more. The advice cannot be
// taken back, so the mapping is one of its own.
void Segment::cache_as_huge_page(u64 offset) const {
  void* const page =
      mmap(nullptr, kHugePage, PROT_READ, MAP_SHARED, fd_, static_cast<off_t>(offset));
  if (page == MAP_FAILED) return;
  if (madvise(page, kHugePage, MADV_HUGEPAGE) == 0 && madvise(page, kHugePage, MADV_RANDOM) == 0)
    madvise(page, 1, kMadvisePopulateRead);
  munmap(page, kHugePage);
}

bool Segment::collapse(u64 offset) const {
  // Collapsing would otherwise read a file's pages in one by one, and then copy them.
  if (is_on_disk_) cache_as_huge_page(offset);
  expose(offset, offset + kHugePage);
  for (int attempt = 0; attempt < 3; ++attempt) {
    if (madvise(data_ + offset, kHugePage, kMadviseCollapse) == 0) {
      // Collapsing maps the page, which would keep posix_fadvise from dropping it from the cache.
      if (is_on_disk_) madvise(data_ + offset, kHugePage, MADV_DONTNEED);
      return true;
    }
    if (errno != EAGAIN) break;
  }
  return errno != EINVAL;
}

bool Segment::shares_file_system_with(const Segment& other) const {
  return file_status(fd_).st_dev == file_status(other.fd_).st_dev;
}

u64 Segment::allocated_bytes() const { return static_cast<u64>(file_status(fd_).st_blocks) * 512; }

u64 Segment::free_bytes() const {
  struct statvfs status;
  if (fstatvfs(fd_, &status) != 0) fail_call("fstatvfs", errno);
  return status.f_bavail * status.f_frsize;
}

}  // namespace shmreplay
