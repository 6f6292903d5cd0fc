// The functions of libzstd that the core calls. The `zstandard` package holds the library, and
// data/compression.py hands over their addresses before a compressed table is used.
#pragma once

#include <memory>

#include "common/basics.hpp"

namespace shmreplay {

// With zstd.h's names, less "ZSTD_". All belong to its stable interface. Contexts are opaque.
struct Zstd {
  unsigned (*isError)(size_t result);
  void* (*createCCtx)();
  size_t (*freeCCtx)(void* context);
  void* (*createDCtx)();
  size_t (*freeDCtx)(void* context);
  void* (*createCDict)(const void* dictionary, size_t bytes, int level);
  size_t (*freeCDict)(void* digested);
  size_t (*compressCCtx)(void* context, void* to, size_t room, const void* from, size_t bytes,
                         int level);
  size_t (*compress_usingCDict)(void* context, void* to, size_t room, const void* from,
                                size_t bytes, const void* digested);
  size_t (*decompress_usingDict)(void* context, void* to, size_t room, const void* from,
                                 size_t bytes, const void* dictionary, size_t dictionary_bytes);
};

inline Zstd loaded_zstd{};

inline const Zstd& zstd() {
  if (!loaded_zstd.isError) fail(Fault::order, "the codec has not been loaded");
  return loaded_zstd;
}

// A context or a digested dictionary, with the function that frees it.
using ZstdObject = std::unique_ptr<void, size_t (*)(void*)>;

inline ZstdObject owned(void* object, size_t (*free_object)(void*)) {
  if (!object) throw std::bad_alloc();
  return {object, free_object};
}

}  // namespace shmreplay
