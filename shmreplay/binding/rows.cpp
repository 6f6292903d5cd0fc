#include "binding/rows.hpp"

#include "sync/workers.hpp"

namespace shmreplay {
namespace {

nb::object gather_rows(Engine& engine, const RowPacker& packer, nb::handle row_array,
                       nb::handle out, u64 seed) {
  packer.check_fits_batches(engine);
  const std::vector<u32> rows = parse_rows(engine, row_array);
  const nb::object shape = row_array.attr("shape");
  // Leaves of varying size need no Lead, which has fewer axes than a view's offsets can have.
  Values values(packer, packer.leaves.empty() ? Lead{} : Lead::parse(shape));
  if (!out.is_none() && !values.adopt(out)) return nb::none();
  nb::object data =
      out.is_none() ? values.allocate(packer.read_varying(engine, rows, shape)) : nb::borrow(out);
  read_into(values.columns(), engine, packer, rows, seed);
  return data;
}

nb::object bytes_view(char* data, u64 bytes, nb::handle owner, bool writable) {
  const auto length = static_cast<npy_intp>(bytes);
  return make_array(dtype_of(NPY_UINT8), &length, 1, data, owner, writable);
}

u64 plain_blob_bytes(Engine& engine, u32 row) {
  if (engine.memory.config.compresses())
    return stored_blob_of(engine.memory, row).plain_blob_bytes();
  const u64 blob = engine.index.blobs.of(row);
  return blob ? engine.index.blobs.arena.length(blob) : 0;
}

void fetch_blobs_ahead(Memory& memory, const std::vector<u32>& rows) {
  will_read_blobs(memory, rows.data(), rows.size());
  for (const u32 row : rows) {
    const char* const blob = memory.arena_data().data() + blob_of(memory, row);
    fetch_ahead(blob - 1);  // its length
    fetch_ahead(blob);
  }
}

nb::list views_of(const BlobBytes& copies, bool writable) {
  nb::list views;
  for (const std::string_view blob : copies.blobs) {
    views.append(blob.empty() ? nb::none()
                              : bytes_view(const_cast<char*>(blob.data()), blob.size(),
                                           copies.owner, writable));
  }
  return views;
}

nb::list copy_blobs(Engine& engine, nb::handle rows) {
  return views_of(copy_plain_blobs(engine, parse_rows(engine, rows)), true);
}

nb::list blob_views(Engine& engine, nb::handle row_array, nb::handle owner) {
  const std::vector<u32> rows = parse_rows(engine, row_array);
  if (engine.memory.config.compresses()) return views_of(copy_plain_blobs(engine, rows), false);
  will_read_blobs(engine.memory, rows.data(), rows.size());
  nb::list views;
  for (const u32 row : rows) views.append(blob_view(engine, row, owner));
  return views;
}

}  // namespace

void let_threads_run_if_long(Caller& caller, size_t count, Columns columns) {
  u64 bytes = 0;
  bool decodes = false;
  for (const Column& column : columns) {
    bytes += count * column.bytes;
    decodes |= column.offset >= kPacked;
  }
  if (decodes || bytes >= kLongCopyBytes || count >= kLongCallItems) caller.let_threads_run();
}

BlobBytes copy_plain_blobs(Engine& engine, const std::vector<u32>& rows,
                           const std::vector<u64>& skipped) {
  struct Copy {
    u32 row;
    u64 bytes, place;
  };
  Memory& memory = engine.memory;
  std::vector<Copy> copies;
  u64 total = 0;
  fetch_blobs_ahead(memory, rows);
  for (const u32 row : rows) {
    copies.push_back({row, plain_blob_bytes(engine, row), total});
    total += round_up(copies.back().bytes, Blob::kAlignment);
  }
  BlobBytes batch{{}, new_array<u8>(total)};
  char* const start = elements<char>(batch.owner);
  {
    PythonCaller caller;
    if (total >= kLongCopyBytes || memory.config.compresses()) caller.let_threads_run();
    const u64 time = has_shrunk(memory.header) ? time_to_decode(total) : time_to_copy(1, total);
    share_work(copies.size(), time, [&](size_t begin, size_t end) {
      for (size_t i = begin; i < end; ++i) {
        const auto [row, bytes, place] = copies[i];
        if (memory.config.compresses()) {
          stored_blob_of(memory, row).decode_plain_blob(start + place, skipped);
        } else if (bytes) {
          std::memcpy(start + place, memory.arena_data().data() + blob_of(memory, row), bytes);
        }
      }
    });
  }
  for (const Copy& copy : copies) batch.blobs.emplace_back(start + copy.place, copy.bytes);
  return batch;
}

BlobBytes plain_blobs(Engine& engine, const std::vector<u32>& rows,
                      const std::vector<u64>& skipped) {
  Memory& memory = engine.memory;
  if (memory.config.compresses()) return copy_plain_blobs(engine, rows, skipped);
  fetch_blobs_ahead(memory, rows);
  BlobBytes batch;
  batch.blobs.reserve(rows.size());
  for (const u32 row : rows) {
    batch.blobs.emplace_back(memory.arena_data().data() + blob_of(memory, row),
                             plain_blob_bytes(engine, row));
  }
  return batch;
}

nb::object blob_view(Engine& engine, u32 row, nb::handle owner) {
  if (engine.memory.config.compresses()) return views_of(copy_plain_blobs(engine, {row}), false)[0];
  const u64 blob = engine.index.blobs.of(row);
  if (!blob) return nb::none();
  char* const arena = engine.memory.arena_data().read_only(engine.header.backed[kArena]);
  return bytes_view(arena + blob, engine.index.blobs.arena.length(blob), owner, false);
}

void bind_rows(nb::class_<Engine>& engine) {
  engine.def("gather", gather_rows, "packer"_a, "rows"_a, "out"_a.none(), "seed"_a = 0)
      .def("copy_blobs", copy_blobs, "rows"_a)
      .def("blobs", blob_views, "rows"_a, "owner"_a);
}

}  // namespace shmreplay
