// Frames that came as JPEG files, and must not be encoded again.
//
// A file is decoded where it comes in, which also checks it. So the code that cuts, compares and
// assembles steps sees only pixels. The encoder then finds each frame's file by those pixels.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "storage/jpeg.hpp"

namespace shmreplay {

class GivenFiles {
 public:
  using List = std::vector<std::shared_ptr<const GivenFiles>>;

  GivenFiles(const FrameShape& of_a_frame, size_t count)
      : shape(of_a_frame), pixels_(new char[count * shape.bytes()]), entries_(count) {}

  char* frame(size_t number) const { return pixels_.get() + number * shape.bytes(); }
  // Notes the file that a frame was decoded from. Threads may do so for different frames.
  void keep(size_t number, std::string_view file) {
    entries_[number] = {hash_of(frame(number), shape), frame(number), std::string(file)};
  }

  // These two need the GIL. Writes find the files for as long as `files` has an owner.
  static void publish(const std::shared_ptr<GivenFiles>& files) {
    std::sort(files->entries_.begin(), files->entries_.end());
    const auto is_gone = [](const auto& each) { return each.expired(); };
    published_.erase(std::remove_if(published_.begin(), published_.end(), is_gone),
                     published_.end());
    published_.push_back(files);
  }
  static List list() {
    List live;
    for (const auto& each : published_) {
      if (auto files = each.lock()) live.push_back(std::move(files));
    }
    return live;
  }

  // A listed file that decodes to just these pixels, or else a new one.
  static std::string file_for(const List& list, const JpegFormat& format, const char* pixels) {
    const FrameShape& shape = format.frame;
    const Entry wanted{list.empty() ? 0 : hash_of(pixels, shape), nullptr, {}};
    for (const auto& files : list) {
      if (files->shape.key() != shape.key()) continue;
      auto [entry, end] = std::equal_range(files->entries_.begin(), files->entries_.end(), wanted);
      for (; entry != end; ++entry) {
        if (entry->pixels && !std::memcmp(entry->pixels, pixels, shape.bytes())) return entry->file;
      }
    }
    return encode_jpeg(pixels, format);
  }

  const FrameShape shape;

 private:
  struct Entry {
    size_t hash;
    const char* pixels;  // null if the frame had no file
    std::string file;

    bool operator<(const Entry& other) const { return hash < other.hash; }
  };

  static size_t hash_of(const char* pixels, const FrameShape& shape) {
    return std::hash<std::string_view>{}({pixels, shape.bytes()});
  }

  static inline std::vector<std::weak_ptr<const GivenFiles>> published_;

  const std::unique_ptr<char[]> pixels_;
  std::vector<Entry> entries_;
};

}  // namespace shmreplay
