#include "storage/jpeg.hpp"

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <optional>
#include <vector>

#include "storage/libjpeg.hpp"

namespace shmreplay {
namespace {

constexpr u64 kLinesAtOnce = 16;
// Many webcams pad their data to a whole word. More than that is a sign of damage.
constexpr int kMostPaddingBytes = 7;

struct JpegMessage {
  explicit JpegMessage(JpegObject* object) { object->errors->format(object, text); }
  bool has(const char* words) const { return std::strstr(text, words); }

  char text[200];
};

[[noreturn]] void leave_libjpeg(JpegObject* object) { std::longjmp(*object->on_failure, 1); }

// After most warnings libjpeg makes up the rest of the picture, so all but the quirks of real
// cameras are errors. Its messages are told by their text, since their numbers vary by version.
void on_jpeg_message(JpegObject* object, int level) {
  if (level >= 0) return;
  const JpegMessage warning(object);
  if (warning.has("extraneous bytes") && object->errors->numbers[0] <= kMostPaddingBytes) return;
  if (warning.has("unknown JFIF revision") || warning.has("Invalid SOS parameters")) return;
  leave_libjpeg(object);
}

// A thread's compressor or decompressor. It serves many frames, since a new one asks the processor
// what it can do, which in a virtual machine takes a seventh as long as a small frame.
class JpegCall {
 public:
  static JpegCall& of_this_thread(bool decompresses) {
    // The tables that read_header() drops are freed only with it, and slow its allocator down.
    constexpr u32 kMostUses = 16;
    thread_local std::optional<JpegCall> calls[2];
    std::optional<JpegCall>& call = calls[decompresses];
    if (!call || !call->has_finished || ++call->uses_ == kMostUses) call.emplace(decompresses);
    call->has_finished = false;
    return *call;
  }

  explicit JpegCall(bool decompresses) {
    object.errors = library.std_error(&errors_);
    errors_.on_error = leave_libjpeg;
    errors_.on_message = on_jpeg_message;
    object.on_failure = &on_failure_;
    run([&] {
      if (!decompresses)
        return library.CreateCompress(&object, library.version, library.compressor_bytes);
      library.CreateDecompress(&object, library.version, library.decompressor_bytes);
    });
  }
  ~JpegCall() { library.destroy(&object); }

  // An error jumps out of `calls`, which therefore must hold nothing that has a destructor.
  template <class Calls>
  [[gnu::noinline]] void run(Calls calls) {
    if (setjmp(on_failure_)) fail(Fault::value, JpegMessage(&object).text);
    calls();
  }

  void read_header(std::string_view file) {
    // Or those of the last file would stand in for the ones that a motion JPEG frame leaves out.
    std::fill(std::begin(object.tables), std::end(object.tables), nullptr);
    run([&] {
      library.mem_src(&object, file.data(), file.size());
      library.read_header(&object, true);
    });
  }

  const Libjpeg& library = libjpeg();
  JpegObject object{};
  bool has_finished = false;  // its frame, so that it can take another

 private:
  u32 uses_ = 0;
  JpegErrors errors_;
  std::jmp_buf on_failure_;
};

SHMREPLAY_VECTORISED void split_channels(const u8* __restrict pixels, u64 count, u8* __restrict red,
                                         u8* __restrict green, u8* __restrict blue) {
  for (u64 i = 0; i < count; ++i) {
    red[i] = pixels[3 * i];
    green[i] = pixels[3 * i + 1];
    blue[i] = pixels[3 * i + 2];
  }
}

SHMREPLAY_VECTORISED void join_channels(const u8* red, const u8* green, const u8* blue, u64 count,
                                        u8* __restrict pixels) {
  for (u64 i = 0; i < count; ++i) {
    pixels[3 * i] = red[i];
    pixels[3 * i + 1] = green[i];
    pixels[3 * i + 2] = blue[i];
  }
}

// A few lines of a frame at a time, with each pixel's channels together, as libjpeg has them. Those
// of a planar frame are a copy, and the others are the frame's own.
class Band {
 public:
  Band(const FrameShape& shape, const char* pixels)
      : shape_(shape),
        pixels_(reinterpret_cast<u8*>(const_cast<char*>(pixels))),
        copy_(shape.is_planar && shape.channels == 3 ? kLinesAtOnce * shape.width * 3 : 0) {}

  // Moves on to the next lines. False if there are none.
  bool advance() {
    top_ += count;
    count = static_cast<u32>(std::min(kLinesAtOnce, shape_.height - top_));
    const u64 line_bytes = shape_.width * shape_.channels;
    u8* const first = copy_.empty() ? pixels_ + top_ * line_bytes : copy_.data();
    for (u32 line = 0; line < count; ++line) lines[line] = first + line * line_bytes;
    return count;
  }
  void read_from_frame() {
    if (copy_.empty()) return;
    join_channels(plane(0), plane(1), plane(2), count * shape_.width, copy_.data());
  }
  void write_to_frame() {
    if (copy_.empty()) return;
    split_channels(copy_.data(), count * shape_.width, plane(0), plane(1), plane(2));
  }

  u8* lines[kLinesAtOnce];
  u32 count = 0;

 private:
  u8* plane(u64 channel) const { return pixels_ + (channel * shape_.height + top_) * shape_.width; }

  const FrameShape shape_;
  u8* const pixels_;
  std::vector<u8> copy_;
  u64 top_ = 0;
};

int colour_space_of(const FrameShape& shape) {
  return shape.channels == 1 ? JpegObject::grey : JpegObject::rgb;
}

}  // namespace

std::string encode_jpeg(const char* pixels, const JpegFormat& format) {
  JpegCall& call = JpegCall::of_this_thread(false);
  const Libjpeg& library = call.library;
  JpegObject* const object = &call.object;
  Band band(format.frame, pixels);
  u8* file = nullptr;
  unsigned long bytes = 0;
  call.run([&] {
    library.mem_dest(object, &file, &bytes);
    object->width = static_cast<u32>(format.frame.width);
    object->height = static_cast<u32>(format.frame.height);
    object->channels = static_cast<int>(format.frame.channels);
    object->colour_space = colour_space_of(format.frame);
    library.set_defaults(object);
    library.set_quality(object, format.quality, true);
    library.start_compress(object, true);
    while (band.advance()) {
      band.read_from_frame();
      library.write_scanlines(object, band.lines, band.count);
    }
    library.finish_compress(object);
  });
  call.has_finished = true;
  const std::unique_ptr<u8, void (*)(void*)> owner(file, std::free);
  return {reinterpret_cast<char*>(file), bytes};
}

std::string_view decode_jpeg(std::string_view file, const FrameShape& shape, char* pixels) {
  JpegCall& call = JpegCall::of_this_thread(true);
  call.read_header(file);
  JpegObject* const object = &call.object;
  if (object->height != shape.height || object->width != shape.width) {
    fail(Fault::value, "its height and width are ", object->height, " and ", object->width,
         ", not ", shape.height, " and ", shape.width);
  }
  if (object->channels != 1 && static_cast<u64>(object->channels) != shape.channels)
    fail(Fault::value, "it has ", object->channels, " channels, not ", shape.channels);
  object->output_colour = colour_space_of(shape);
  Band band(shape, pixels);
  call.run([&] {
    call.library.start_decompress(object);
    while (band.advance()) {
      for (u32 done = 0; done < band.count;)
        done += call.library.read_scanlines(object, band.lines + done, band.count - done);
      band.write_to_frame();
    }
    call.library.finish_decompress(object);
  });
  call.has_finished = true;
  return file.substr(0, file.size() - object->source->left);
}

FrameShape read_jpeg_header(std::string_view file) {
  JpegCall& call = JpegCall::of_this_thread(true);
  call.read_header(file);
  return {call.object.height, call.object.width, static_cast<u64>(call.object.channels), false};
}

}  // namespace shmreplay
