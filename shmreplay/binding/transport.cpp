// Compressed leaves on their way to a reader on another machine.
#include <map>
#include <unordered_map>

#include "binding/compression.hpp"

namespace shmreplay {
namespace {

// Some of the parts of a row's stored blob. data/blobs.py describes the sections of a plain blob.
struct PartChoice {
  std::vector<u64> parts;  // by their numbers, rising; none stands for all
  std::vector<u64> sizes;  // those to keep of the first section, by their places in it
  u64 packed_leaves;       // of the table

  // Appends the blob, or a dictionary, with only these parts.
  void append(const StoredBlob& blob, bool is_dictionary, std::string& bytes) const {
    if (parts.empty()) return (void)bytes.append(blob.bytes);
    std::vector<StoredPart> chosen;
    std::string kept_sizes;
    u64 raw_bytes = 0;
    PartDecoder decoder(blob);
    for (u64 number = 0; !decoder.at_end() && chosen.size() < parts.size(); ++number) {
      StoredPart part = decoder.next();
      if (number != parts[chosen.size()]) continue;
      if (number == packed_leaves) {
        if (!is_dictionary) kept_sizes = sizes_in(decoder, part.raw_bytes);
        part = {kept_sizes.size(), kept_sizes};
      }
      chosen.push_back(part);
      raw_bytes += part.raw_bytes;
    }
    if (chosen.empty()) return;
    const auto leaves = std::lower_bound(parts.begin(), parts.end(), packed_leaves) - parts.begin();
    append_number(bytes, raw_bytes);
    append_number(bytes, static_cast<u64>(leaves));
    for (const StoredPart& part : chosen) {
      append_number(bytes, part.raw_bytes);
      append_number(bytes, part.stored.size());
      bytes += part.stored;
    }
  }

  std::string sizes_in(const PartDecoder& first_section, u64 section_bytes) const {
    std::string all(section_bytes, '\0'), kept;
    first_section.decode(all.data());
    for (const u64 place : sizes) kept.append(all, place * sizeof(i64), sizeof(i64));
    return kept;
  }

  // What makes a dictionary's id into that of these parts of it.
  u64 hash() const {
    u64 hash = 0;
    for (const u64 part : parts) hash = (hash + part + 1) * 0x9e3779b97f4a7c15;
    return hash;
  }
};

nb::object stored_parts(Engine& engine, nb::handle row_array, std::vector<u64> parts,
                        std::vector<u64> sizes, nb::handle known) {
  Memory& memory = engine.memory;
  if (!memory.config.compresses()) fail(Fault::value, "the table does not compress");
  const PartChoice choice{std::move(parts), std::move(sizes), memory.header.rows.packed_leaves};
  const u64 hash = choice.hash();
  const std::vector<u32> rows = parse_rows(engine, row_array);
  const char* const arena = memory.arena_data().data();
  std::unordered_map<u32, u32> place_of_row;
  std::vector<u32> places;
  std::string bytes;
  std::vector<i64> lengths;
  std::vector<u64> ids;
  std::map<u64, std::string_view> used;
  {
    PythonCaller caller;
    caller.let_threads_run();
    will_read_blobs(memory, rows.data(), rows.size());
    for (const u32 row : rows) {
      const auto [found, is_new] = place_of_row.try_emplace(row, static_cast<u32>(ids.size()));
      places.push_back(found->second);
      if (!is_new) continue;
      const StoredBlob blob = stored_blob_of(memory, row);
      const size_t before = bytes.size();
      choice.append(blob, false, bytes);
      lengths.push_back(static_cast<i64>(bytes.size() - before));
      ids.push_back(0);
      if (blob.dictionary.empty()) continue;
      const u64 id = Dictionaries::id_of(arena, Arena::tag(arena, blob_of(memory, row)));
      ids.back() = (id ^ hash) | 1;  // 0 stands for none
      used[ids.back()] = blob.dictionary;
    }
  }
  for (const u64 id : to_vector<u64>(known)) used.erase(id);
  nb::dict dictionaries;
  for (const auto& [id, whole] : used) {
    std::string chosen;
    choice.append({whole, {}}, true, chosen);
    dictionaries[nb::int_(id)] = nb::bytes(chosen.data(), chosen.size());
  }
  return nb::make_tuple(to_array(places), nb::bytes(bytes.data(), bytes.size()), to_array(lengths),
                        to_array(ids), dictionaries);
}

void join_stacks(nb::handle stacks, u32 frames, u64 strips) {
  if (!PyArray_Check(stacks.ptr()) || !PyArray_ISCARRAY(as_array(stacks)) ||
      PyArray_TYPE(as_array(stacks)) != NPY_UINT8 || PyArray_NDIM(as_array(stacks)) != 2)
    throw nb::type_error("stacks are the rows of a writable, C-contiguous array of uint8");
  const auto count = static_cast<size_t>(PyArray_DIM(as_array(stacks), 0));
  const auto bytes = static_cast<u64>(PyArray_DIM(as_array(stacks), 1));
  if (!frames || !strips || bytes % frames || bytes / frames % strips)
    fail(Fault::value, "a stack is no whole number of strips");
  const FrameLayout layout{frames, strips, bytes / frames / strips};
  char* const first = elements<char>(stacks);
  PythonCaller caller;
  caller.let_threads_run();
  join_in_place(layout, first, count);
}

}  // namespace

void bind_transport(nb::module_& module, nb::class_<Engine>& engine) {
  engine.def("stored_parts", stored_parts, "rows"_a, "parts"_a, "sizes"_a, "known"_a);
  module.def("join_stacks", join_stacks, "stacks"_a, "frames"_a, "strips"_a);
}

}  // namespace shmreplay
