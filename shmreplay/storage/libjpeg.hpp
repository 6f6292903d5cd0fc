// The part of libjpeg's interface that the core calls. Pillow brings the library, and
// data/compression.py hands over the functions' addresses before a table with Jpeg is used.
#pragma once

#include <csetjmp>

#include "common/basics.hpp"

namespace shmreplay {

struct JpegObject;

// What jpeg_std_error() fills in.
struct JpegErrors {
  void (*on_error)(JpegObject*);
  void (*on_message)(JpegObject*, int level);  // a warning's level is negative
  void (*print)(JpegObject*);
  void (*format)(JpegObject*, char* text);
  void (*reset)(JpegObject*);
  int code;
  int numbers[20];  // of the message
  char rest[128];
};

// The start of libjpeg's source of bytes.
struct JpegSource {
  const u8* next;
  size_t left;
};

// A compressor or a decompressor. They begin alike, in every version of the interface.
struct JpegObject {
  enum ColourSpace : int { grey = 1, rgb = 2 };

  JpegErrors* errors;
  void *memory, *progress;
  std::jmp_buf* on_failure;  // the field that libjpeg leaves to its caller
  int is_decompressor, state;
  JpegSource* source;  // in a compressor, the destination
  u32 width, height;
  int channels;
  int colour_space;  // of the input

  // In a decompressor.
  int output_colour;
  char options[132];
  void* tables[12];  // for quantisation and Huffman codes
  char rest[400];
};

// With jpeglib.h's names, less "jpeg_".
struct Libjpeg {
  // The library refuses to create an object unless these agree with its own.
  int version;
  size_t compressor_bytes, decompressor_bytes;

  JpegErrors* (*std_error)(JpegErrors*);
  void (*CreateCompress)(JpegObject*, int version, size_t bytes);
  void (*CreateDecompress)(JpegObject*, int version, size_t bytes);
  void (*destroy)(JpegObject*);

  void (*mem_dest)(JpegObject*, u8** file, unsigned long* bytes);
  void (*set_defaults)(JpegObject*);
  void (*set_quality)(JpegObject*, int quality, int is_baseline);
  void (*start_compress)(JpegObject*, int writes_tables);
  u32 (*write_scanlines)(JpegObject*, u8** lines, u32 count);
  void (*finish_compress)(JpegObject*);

  void (*mem_src)(JpegObject*, const char* file, unsigned long bytes);
  int (*read_header)(JpegObject*, int needs_image);
  int (*start_decompress)(JpegObject*);
  u32 (*read_scanlines)(JpegObject*, u8** lines, u32 most);
  int (*finish_decompress)(JpegObject*);
};

inline Libjpeg loaded_libjpeg{};

inline const Libjpeg& libjpeg() {
  if (!loaded_libjpeg.version) fail(Fault::value, "it is a JPEG file, and the table has no Jpeg");
  return loaded_libjpeg;
}

}  // namespace shmreplay
