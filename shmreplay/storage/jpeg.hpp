// Between one frame's pixels and a JPEG file. Any thread may call these, without the GIL.
#pragma once

#include <string>
#include <string_view>
#include <tuple>

#include "common/basics.hpp"

namespace shmreplay {

struct FrameShape {
  static constexpr u64 kLongestSide = 65500;

  u64 height, width, channels;
  bool is_planar;  // the channels come first

  u64 bytes() const { return height * width * channels; }
  auto key() const { return std::tie(height, width, channels, is_planar); }
};

// How a packed leaf, which is one frame or several, is encoded.
struct JpegFormat {
  FrameShape frame;
  int quality;  // 0 for a leaf that is no JPEG
};

std::string encode_jpeg(const char* pixels, const JpegFormat& format);

// A file that is unsound is a value fault, and so is one whose header has another shape, of which
// nothing is decoded. Returns the file without whatever follows its end.
std::string_view decode_jpeg(std::string_view file, const FrameShape& shape, char* pixels);

FrameShape read_jpeg_header(std::string_view file);

// Roughly what it takes either way, in nanoseconds.
constexpr u64 time_for_jpeg(u64 raw_bytes) { return 5'000 + raw_bytes; }

}  // namespace shmreplay
