// What the hardware allows: rows copied to and from shared memory, with no lock, check or index.
#include <sys/mman.h>

#include <cstdint>
#include <cstring>

namespace {

constexpr std::uint64_t kHugePage = 2 << 20;
constexpr int kMadviseCollapse = 25;
constexpr std::uint64_t kRowsAhead = 16;

std::uint64_t state = 1, cursor = 0;

std::uint64_t random_below(std::uint64_t bound) {
  state = state * 6364136223846793005 + 1442695040888963407;
  return (state >> 32) * bound >> 32;
}

}  // namespace

extern "C" {

// On huge pages where the kernel allows, as a table's rows are. `bytes` is a multiple of their
// size.
char* map_rows(int fd, std::uint64_t bytes) {
  void* room = mmap(nullptr, bytes + kHugePage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  char* rows = static_cast<char*>(room) + -reinterpret_cast<std::uintptr_t>(room) % kHugePage;
  if (mmap(rows, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) != rows)
    return nullptr;
  std::memset(rows, 1, bytes);
  for (std::uint64_t at = 0; at < bytes; at += kHugePage)
    madvise(rows + at, kHugePage, kMadviseCollapse);
  return rows;
}

void unmap_rows(char* rows, std::uint64_t bytes) { munmap(rows, bytes); }

void read_rows(const char* rows, std::uint64_t capacity, std::uint64_t row_bytes, char* batch,
               std::uint64_t count, std::uint64_t repeats) {
  const char* chosen[kRowsAhead];
  for (const char*& row : chosen) row = rows + random_below(capacity) * row_bytes;
  while (repeats--) {
    for (std::uint64_t i = 0; i < count; ++i) {
      const char*& row = chosen[i % kRowsAhead];
      std::memcpy(batch + i * row_bytes, row, row_bytes);
      row = rows + random_below(capacity) * row_bytes;
      for (std::uint64_t at = 0; at < row_bytes && at < 256; at += 64) __builtin_prefetch(row + at);
      __builtin_prefetch(row + row_bytes - 1);
    }
  }
}

void write_rows(char* rows, std::uint64_t capacity, std::uint64_t row_bytes, const char* batch,
                std::uint64_t count, std::uint64_t repeats) {
  while (repeats--) {
    for (std::uint64_t i = 0; i < count; ++i) {
      cursor = cursor + 1 < capacity ? cursor + 1 : 0;
      std::memcpy(rows + cursor * row_bytes, batch + i * row_bytes, row_bytes);
    }
  }
}
}
