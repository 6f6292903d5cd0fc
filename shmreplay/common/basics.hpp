// Integer names, the clock and the error type that the whole core shares.
#pragma once

#include <time.h>

#include <cstdint>
#include <cstring>
#include <sstream>
#include <stdexcept>
#include <string>

namespace shmreplay {

using u8 = std::uint8_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;
using i32 = std::int32_t;
using i64 = std::int64_t;

constexpr i64 kMillisecond = 1'000'000;
constexpr i64 kSecond = 1000 * kMillisecond;

inline i64 read_clock(clockid_t clock) {
  timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec * kSecond + time.tv_nsec;
}

inline i64 now() { return read_clock(CLOCK_MONOTONIC); }

// Up to one scheduler tick behind now(), and cheap enough for every call.
inline i64 coarse_now() { return read_clock(CLOCK_MONOTONIC_COARSE); }

inline timespec time_after(clockid_t clock, i64 nanoseconds) {
  const i64 then = read_clock(clock) + nanoseconds;
  return {then / kSecond, then % kSecond};
}

constexpr u64 round_up(u64 value, u64 unit) { return (value + unit - 1) / unit * unit; }

constexpr u64 round_down(u64 value, u64 unit) { return value / unit * unit; }

// GCC takes a function that only prefetches for one without effect, and drops calls of it.
inline void fetch_ahead(const void* address) {
  __builtin_prefetch(address);
  asm volatile("");
}

// Also takes the line from other processors' caches, which saves a second round trip.
inline void fetch_to_write(const void* address) {
#ifdef __x86_64__
  asm volatile("prefetchw (%0)" : : "r"(address));  // which GCC emits only for named processors
#else
  __builtin_prefetch(address, 1);
  asm volatile("");
#endif
}

// Compiles a function's loops for wider vectors too. The loader picks the version for the
// processor. AVX-512 pays for arithmetic, but not for loops that mostly store.
#ifdef __x86_64__
#define SHMREPLAY_VECTORISED [[gnu::target_clones("avx2", "default")]]
#define SHMREPLAY_VECTORISED_ARITHMETIC [[gnu::target_clones("avx512f", "avx2", "default")]]
#else
#define SHMREPLAY_VECTORISED
#define SHMREPLAY_VECTORISED_ARITHMETIC
#endif

constexpr u64 kCacheLine = 64;

// Neither of these touches the memory, so it need not exist.
inline void fetch_ahead(const void* start, u64 bytes) {
  for (u64 at = 0; at < bytes; at += kCacheLine) fetch_ahead(static_cast<const char*>(start) + at);
}
inline void fetch_to_write(const void* start, u64 bytes) {
  for (u64 at = 0; at < bytes; at += kCacheLine)
    fetch_to_write(static_cast<const char*>(start) + at);
}

// Consecutive entries of a pool. Work on rows goes span by span, in loops without decisions.
struct Span {
  u32 first, count;

  u32 end() const { return first + count; }
  u32 last() const { return first + count - 1; }
};

// Calls visit(n) for each bit n that is set.
template <class Visit>
void for_each_bit(u64 bits, Visit visit) {
  for (; bits; bits &= bits - 1) visit(static_cast<u32>(__builtin_ctzll(bits)));
}

// Which bits of word number `word` of a bitmap stand for entries of the span, which reaches it.
inline u64 bits_within(Span span, u32 word) {
  u64 bits = ~u64{0};
  if (word == span.first / 64) bits <<= span.first % 64;
  if (word == span.last() / 64) bits &= ~u64{0} >> (63 - span.last() % 64);
  return bits;
}

// Each maps to one Python exception.
enum class Fault { value, order, deadline, signature, finished, stopped, out_of_space, system };

struct Error : std::runtime_error {
  Error(Fault kind, const std::string& message, int number = 0)
      : std::runtime_error(message), fault(kind), error_number(number) {}
  Fault fault;
  int error_number;  // of a system call
};

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  stream.imbue(std::locale::classic());
  (stream << ... << parts);
  return stream.str();
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Fault fault, const Parts&... parts) {
  throw Error(fault, text(parts...));
}

[[noreturn]] inline void fail_call(const char* call, int error_number) {
  throw Error(Fault::system, text(call, " failed: ", std::strerror(error_number)), error_number);
}

// "1 item", "7,318 items".
inline std::string counted(u64 count, const char* noun) {
  std::string digits = std::to_string(count);
  for (size_t at = digits.size(); at > 3; at -= 3) digits.insert(at - 3, ",");
  return text(digits, ' ', noun, count == 1 ? "" : "s");
}

}  // namespace shmreplay
