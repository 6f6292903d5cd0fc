// Sorting bytes into four planes: every fourth byte from the first on, then from the second on...
//
// Frames that are stacked along their last axis lie byte by byte between each other, so zstd cannot
// see that one stack shares three frames with the next. In planes it can.
#pragma once

#include <algorithm>
#include <string_view>
#include <vector>

#include "common/basics.hpp"

namespace shmreplay::planes {

constexpr u64 kCount = 4;
// Each block is sorted by itself, to fit zstd's window. The last few bytes of a part stay in place.
constexpr u64 kBlockBytes = 512 << 10;
// The first byte of a stored part that is in planes. A zstd frame starts with another.
constexpr char kMark = 0;

inline std::vector<char> split(std::string_view raw) {
  std::vector<char> sorted(raw.begin(), raw.end());
  for (u64 begin = 0; begin < raw.size(); begin += kBlockBytes) {
    const u64 length = std::min(kBlockBytes, raw.size() - begin) / kCount;
    const char* __restrict const from = raw.data() + begin;
    char* __restrict const to = sorted.data() + begin;
    for (u64 i = 0; i < length; ++i) {
      for (u64 plane = 0; plane < kCount; ++plane)
        to[plane * length + i] = from[kCount * i + plane];
    }
  }
  return sorted;
}

// Undoes split(), in place.
inline void join(char* bytes, u64 size) {
  std::vector<char> block;
  for (u64 begin = 0; begin < size; begin += kBlockBytes) {
    const u64 length = std::min(kBlockBytes, size - begin) / kCount;
    block.assign(bytes + begin, bytes + begin + kCount * length);
    const char* __restrict const from = block.data();
    char* __restrict const to = bytes + begin;
    for (u64 i = 0; i < length; ++i) {
      for (u64 plane = 0; plane < kCount; ++plane)
        to[kCount * i + plane] = from[plane * length + i];
    }
  }
}

}  // namespace shmreplay::planes
