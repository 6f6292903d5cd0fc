// The codec's functions, and stored blobs on their way to and from a checkpoint.
#include "binding/compression.hpp"

#include <map>
#include <optional>

#include "storage/libjpeg.hpp"
#include "sync/workers.hpp"

namespace shmreplay {
namespace {

// Returns a function that sets a pointer to the library's function of that name.
auto finder(const nb::callable& address_of) {
  return [&address_of](auto& function, const char* name) {
    using Pointer = std::remove_reference_t<decltype(function)>;
    function = reinterpret_cast<Pointer>(nb::cast<std::uintptr_t>(address_of(name)));
  };
}

void load_zstd(nb::callable address_of) {
  Zstd found;
  const auto find = finder(address_of);
  find(found.isError, "ZSTD_isError");
  find(found.createCCtx, "ZSTD_createCCtx");
  find(found.freeCCtx, "ZSTD_freeCCtx");
  find(found.createDCtx, "ZSTD_createDCtx");
  find(found.freeDCtx, "ZSTD_freeDCtx");
  find(found.createCDict, "ZSTD_createCDict");
  find(found.freeCDict, "ZSTD_freeCDict");
  find(found.compressCCtx, "ZSTD_compressCCtx");
  find(found.compress_usingCDict, "ZSTD_compress_usingCDict");
  find(found.decompress_usingDict, "ZSTD_decompress_usingDict");
  if (!loaded_zstd.isError) loaded_zstd = found;  // other threads may be using them
}

void load_libjpeg(nb::callable address_of, int version, size_t compressor_bytes,
                  size_t decompressor_bytes) {
  Libjpeg found;
  found.version = version;
  found.compressor_bytes = compressor_bytes;
  found.decompressor_bytes = decompressor_bytes;
  const auto find = finder(address_of);
  find(found.std_error, "jpeg_std_error");
  find(found.CreateCompress, "jpeg_CreateCompress");
  find(found.CreateDecompress, "jpeg_CreateDecompress");
  find(found.destroy, "jpeg_destroy");
  find(found.mem_dest, "jpeg_mem_dest");
  find(found.set_defaults, "jpeg_set_defaults");
  find(found.set_quality, "jpeg_set_quality");
  find(found.start_compress, "jpeg_start_compress");
  find(found.write_scanlines, "jpeg_write_scanlines");
  find(found.finish_compress, "jpeg_finish_compress");
  find(found.mem_src, "jpeg_mem_src");
  find(found.read_header, "jpeg_read_header");
  find(found.start_decompress, "jpeg_start_decompress");
  find(found.read_scanlines, "jpeg_read_scanlines");
  find(found.finish_decompress, "jpeg_finish_decompress");
  if (!loaded_libjpeg.version) loaded_libjpeg = found;
}

// From a JpegFormat of data/jpeg_frames.py, or None.
JpegFormat parse_jpeg_format(nb::handle given) {
  if (given.is_none()) return {};
  const FrameShape frame{nb::cast<u64>(given[0]), nb::cast<u64>(given[1]), nb::cast<u64>(given[2]),
                         nb::cast<bool>(given[3])};
  return {frame, nb::cast<int>(given[4])};
}

void set_jpeg_formats(RowShape& shape, nb::list given) {
  JpegFormats formats;
  for (const nb::handle each : given) formats.push_back(parse_jpeg_format(each));
  if (formats.size() != shape.packed_leaves) fail(Fault::value, "each packed leaf needs a format");
  shape.jpeg_formats = name_jpeg_formats(formats);
}

// Returns their pixels, as a read-only array of that many rows, which owns them.
nb::object publish_files(const std::shared_ptr<GivenFiles>& files, size_t rows, u64 row_bytes) {
  using Owner = std::shared_ptr<GivenFiles>;
  GivenFiles::publish(files);
  const nb::capsule owner(new Owner(files),
                          [](void* kept) noexcept { delete static_cast<Owner*>(kept); });
  const npy_intp shape[] = {static_cast<npy_intp>(rows), static_cast<npy_intp>(row_bytes)};
  return make_array(dtype_of(NPY_UINT8), shape, 2, files->frame(0), owner, false);
}

std::string_view bytes_in(nb::handle frames, u64 frame_bytes) {
  const bool fits = PyArray_Check(frames.ptr()) && PyArray_IS_C_CONTIGUOUS(as_array(frames));
  const auto bytes = static_cast<size_t>(fits ? PyArray_NBYTES(as_array(frames)) : 0);
  if (!fits || bytes % frame_bytes) fail(Fault::value, "the array is no whole number of frames");
  return {elements<char>(frames), bytes};
}

nb::object decode_files(nb::list given, nb::handle format) {
  const FrameShape shape = parse_jpeg_format(format).frame;
  const auto files = std::make_shared<GivenFiles>(shape, given.size());
  std::vector<std::optional<std::string_view>> listed(given.size());
  for (size_t i = 0; i < listed.size(); ++i) {
    const nb::object frame = given[i];
    if (PyBytes_Check(frame.ptr())) {
      listed[i].emplace(PyBytes_AS_STRING(frame.ptr()), nb::len(frame));
    } else {
      bytes_in(frame, shape.bytes()).copy(files->frame(i), shape.bytes());
    }
  }
  {
    PythonCaller caller;
    caller.let_threads_run();
    const u64 time = listed.size() * time_for_jpeg(shape.bytes());
    share_work(listed.size(), time, [&](size_t begin, size_t end) {
      for (size_t i = begin; i < end; ++i) {
        try {
          if (listed[i]) files->keep(i, decode_jpeg(*listed[i], shape, files->frame(i)));
        } catch (const Error& error) {
          fail(Fault::value, listed.size() > 1 ? text("file ", i) : "this one",
               " is refused: ", error.what());
        }
      }
    });
  }
  return publish_files(files, listed.size(), shape.bytes());
}

nb::list encode_files(nb::handle frames, nb::handle given_format) {
  const JpegFormat format = parse_jpeg_format(given_format);
  const std::string_view pixels = bytes_in(frames, format.frame.bytes());
  const GivenFiles::List given = GivenFiles::list();
  std::vector<std::string> files(pixels.size() / format.frame.bytes());
  {
    PythonCaller caller;
    caller.let_threads_run();
    share_work(files.size(), time_for_jpeg(pixels.size()), [&](size_t begin, size_t end) {
      for (size_t i = begin; i < end; ++i)
        files[i] = GivenFiles::file_for(given, format, pixels.data() + i * format.frame.bytes());
    });
  }
  nb::list list;
  for (const std::string& file : files) list.append(nb::bytes(file.data(), file.size()));
  return list;
}

nb::object header_of(nb::bytes file) {
  const FrameShape shape = read_jpeg_header({file.c_str(), file.size()});
  return nb::make_tuple(shape.height, shape.width, shape.channels);
}

StoredBlob view_of(const CompressedRow& row) {
  return {row.bytes, row.dictionary ? row.dictionary->bytes : std::string_view{}};
}

nb::object stored_blobs(Engine& engine, nb::handle row_array) {
  const std::vector<u32> rows = parse_rows(engine, row_array);
  if (!engine.memory.config.compresses()) fail(Fault::value, "the table does not compress");
  const char* const arena = engine.memory.arena_data().data();
  std::vector<i64> lengths(rows.size());
  std::vector<u64> ids(rows.size());
  u64 total = 0;
  for (size_t i = 0; i < rows.size(); ++i) {
    const u64 blob = blob_of(engine.memory, rows[i]);
    if (!blob) continue;
    lengths[i] = static_cast<i64>(Arena::length(arena, blob));
    total += Arena::length(arena, blob);
    const u64 dictionary = Arena::tag(arena, blob);
    if (dictionary) ids[i] = Dictionaries::id_of(arena, dictionary);
  }
  const nb::object bytes = new_array<u8>(total);
  {
    char* to = elements<char>(bytes);
    PythonCaller caller;
    if (total >= kLongCopyBytes) caller.let_threads_run();
    for (const u32 row : rows) {
      const std::string_view stored = stored_blob_of(engine.memory, row).bytes;
      to += stored.copy(to, stored.size());
    }
  }
  return nb::make_tuple(bytes, to_array(lengths), to_array(ids));
}

nb::bytes dictionary_of(Engine& engine, u32 row) {
  if (!engine.memory.config.compresses()) fail(Fault::value, "the table does not compress");
  const std::string_view dictionary = stored_blob_of(engine.memory, row).dictionary;
  return nb::bytes(dictionary.data(), dictionary.size());
}

// Returns each packed leaf as uint8, with zeros for a row that has none, and each plain blob.
nb::object decode_stored(nb::handle bytes, nb::handle lengths, nb::handle ids,
                         nb::dict dictionaries, const std::vector<u64>& leaf_bytes,
                         nb::dict kept_formats) {
  const std::vector<CompressedRow> rows = parse_stored_rows(bytes, lengths, ids, dictionaries);
  nb::list leaves, blobs;
  std::vector<char*> leaf_values, blob_values;
  u64 raw_bytes = 0;
  std::vector<std::shared_ptr<GivenFiles>> kept(leaf_bytes.size());
  for (const auto [leaf, format] : kept_formats) {
    const FrameShape shape = parse_jpeg_format(format).frame;
    const u64 frames = rows.size() * round_up(leaf_bytes.at(nb::cast<size_t>(leaf)), shape.bytes());
    kept[nb::cast<size_t>(leaf)] = std::make_shared<GivenFiles>(shape, frames / shape.bytes());
  }
  for (size_t leaf = 0; leaf < leaf_bytes.size(); ++leaf) {
    raw_bytes += rows.size() * leaf_bytes[leaf];
    const nb::object array = kept[leaf] ? nb::none() : new_array<u8>(rows.size(), leaf_bytes[leaf]);
    leaves.append(array);
    leaf_values.push_back(kept[leaf] ? kept[leaf]->frame(0) : elements<char>(array));
  }
  for (const CompressedRow& row : rows) {
    const u64 size = view_of(row).plain_blob_bytes();
    const nb::object blob = size ? new_array<u8>(size) : nb::none();
    blobs.append(blob);
    raw_bytes += size;
    blob_values.push_back(size ? elements<char>(blob) : nullptr);
  }
  {
    PythonCaller caller;
    caller.let_threads_run();
    share_work(rows.size(), time_to_decode(raw_bytes), [&](size_t begin, size_t end) {
      for (size_t i = begin; i < end; ++i) {
        PartDecoder decoder(view_of(rows[i]));
        for (size_t leaf = 0; leaf < leaf_bytes.size(); ++leaf) {
          char* const value = leaf_values[leaf] + i * leaf_bytes[leaf];
          if (decoder.packed_leaves()) {
            decoder.decode_leaf(leaf, value, leaf_bytes[leaf]);
            if (kept[leaf])
              decoder.keep_files(*kept[leaf], i * leaf_bytes[leaf] / kept[leaf]->shape.bytes());
          } else {
            std::memset(value, 0, leaf_bytes[leaf]);
          }
        }
        if (blob_values[i]) view_of(rows[i]).decode_plain_blob(blob_values[i]);
      }
    });
  }
  for (size_t leaf = 0; leaf < leaf_bytes.size(); ++leaf) {
    if (kept[leaf]) leaves[leaf] = publish_files(kept[leaf], rows.size(), leaf_bytes[leaf]);
  }
  return nb::make_tuple(leaves, blobs);
}

}  // namespace

std::vector<CompressedRow> parse_stored_rows(nb::handle byte_array, nb::handle length_array,
                                             nb::handle id_array, const nb::dict& dictionaries) {
  std::string_view rest = bytes_of_blob(byte_array);
  const std::vector<i64> lengths = to_vector<i64>(length_array);
  const std::vector<u64> ids = to_vector<u64>(id_array);
  if (ids.size() != lengths.size()) fail(Fault::value, "there must be one id to a stored blob");

  std::map<u64, std::shared_ptr<const Dictionary>> used;
  std::vector<CompressedRow> rows(lengths.size());
  for (size_t i = 0; i < rows.size(); ++i) {
    const auto length = static_cast<size_t>(lengths[i]);
    if (length > rest.size()) fail(Fault::value, "the stored blobs are shorter than their lengths");
    rows[i].bytes = rest.substr(0, length);
    rest.remove_prefix(length);
    if (!ids[i]) continue;
    std::shared_ptr<const Dictionary>& dictionary = used[ids[i]];
    if (!dictionary) {
      const nb::int_ id(ids[i]);
      if (!dictionaries.contains(id)) fail(Fault::value, "a stored blob's dictionary is missing");
      const nb::bytes given = nb::cast<nb::bytes>(dictionaries[id]);
      if (given.size() > Dictionary::kMostBytes) fail(Fault::value, "a dictionary is too large");
      // Its id is worked out anew, so that a wrong one cannot stand for another dictionary.
      dictionary = std::make_shared<Dictionary>(std::string(given.c_str(), given.size()));
    }
    rows[i].dictionary = dictionary;
  }
  if (!rest.empty()) fail(Fault::value, "the stored blobs are longer than their lengths");
  return rows;
}

void check_stored_rows(const std::vector<CompressedRow>& rows, const std::vector<u64>& leaf_bytes,
                       const std::vector<u8>& describes_itself) {
  if (!describes_itself.empty() && describes_itself.size() != rows.size())
    fail(Fault::value, "there must be one flag to a stored blob");
  u64 time = 0;
  for (const CompressedRow& row : rows) time += time_to_decode(row.bytes.size());  // at least
  share_work(rows.size(), time, [&](size_t begin, size_t end) {
    std::vector<char> scratch;
    for (size_t i = begin; i < end; ++i) {
      const bool has_leaves = describes_itself.empty() || !describes_itself[i];
      view_of(rows[i]).check(has_leaves ? leaf_bytes : std::vector<u64>{}, scratch);
    }
  });
}

void bind_compression(nb::module_& module, nb::class_<Engine>& engine) {
  module.def("load_zstd", load_zstd, "address_of"_a);
  module.def("decode_stored", decode_stored, "bytes"_a, "lengths"_a, "ids"_a, "dictionaries"_a,
             "leaf_bytes"_a, "kept_formats"_a);
  module.def("load_libjpeg", load_libjpeg, "address_of"_a, "version"_a, "compressor_bytes"_a,
             "decompressor_bytes"_a);
  module.def("set_jpeg_formats", set_jpeg_formats, "shape"_a, "formats"_a);
  module.def("decode_jpeg", decode_files, "frames"_a, "format"_a);
  module.def("encode_jpeg", encode_files, "frames"_a, "format"_a);
  module.def("read_jpeg_header", header_of, "file"_a);
  module.def("thread_count", thread_count);
  module.def("force_thread_count", force_thread_count, "count"_a);
  module.attr("PACKED") = kPacked;
  engine.def("stored_blobs", stored_blobs, "rows"_a).def("dictionary_of", dictionary_of, "row"_a);
}

}  // namespace shmreplay
