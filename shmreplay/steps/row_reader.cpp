#include "steps/row_reader.hpp"

#include <optional>

#include "storage/blobs.hpp"
#include "storage/rewrites.hpp"

namespace shmreplay {

void RowReader::read_from_rows(const u32* rows, size_t count, Columns columns, size_t first) {
  const Rewrites rewrites(memory_);
  const bool may_be_mutable = memory_.header.rows.mutable_bytes;
  bool has_mutable = false;
  u64 bytes = 0;
  for (const Column& column : columns) {
    has_mutable |= may_be_mutable && rewrites.is_mutable(column);
    bytes += column.bytes;
  }
  memory_.will_read_rows(rows, count, columns);
  share_work(count, time_to_copy(count, bytes), [&](size_t begin, size_t end) {
    if (has_mutable)
      return rewrites.gather_whole(rows + begin, end - begin, columns, first + begin);
    gather(memory_.row_array(), rows + begin, end - begin, columns, first + begin);
  });
}

void RowReader::read_with_packed(const u32* rows, size_t count, Columns columns, size_t first) {
  constexpr u64 kFetchedAhead = 512;
  std::vector<Column> in_row, in_blob;
  for (const Column& column : columns) {
    if (column.bytes) (column.offset >= kPacked ? in_blob : in_row).push_back(column);
  }
  if (!in_row.empty()) read_from_rows(rows, count, {in_row.data(), in_row.size()}, first);
  if (in_blob.empty() || count == 0) return;

  // In this order, one pass over a row's blob finds all its leaves.
  std::sort(in_blob.begin(), in_blob.end(),
            [](const Column& one, const Column& other) { return one.offset < other.offset; });
  const Columns packed{in_blob.data(), in_blob.size()};
  for (size_t i = 0; i < count; ++i) fetch_ahead(memory_.blobs + rows[i]);
  will_read_blobs(memory_, rows, count);
  const u64 nanoseconds = list_places(rows, count, packed, first);
  const Place* const places = places_.data() + places_.size() - count * packed.count;
  const char* const arena = memory_.arena_data().data();
  share_work(count, nanoseconds, [&](size_t begin, size_t end) {
    for (size_t i = begin; i < end; ++i) {
      if (i + 1 < end && rows[i + 1])
        fetch_ahead(arena + blob_of(memory_, rows[i + 1]) - 1, kFetchedAhead);
      fill_places(rows[i], packed, places + i * packed.count);
    }
  });
}

// Says how each place gets its leaf, so that no thread has to wait for another. Returns about how
// many nanoseconds they all take.
u64 RowReader::list_places(const u32* rows, size_t count, Columns packed, size_t first) {
  make_room(count * packed.count);
  const size_t first_new = places_.size();
  const bool decodes = has_shrunk(memory_.header);
  const auto time_for = memory_.header.rows.jpeg_formats ? time_for_jpeg : time_to_decode;
  u64 nanoseconds = 0;
  for (size_t i = 0; i < count; ++i) {
    for (const Column& column : packed) {
      const u64 key = (column.offset - kPacked) << 32 | rows[i];
      Place place{column.values + (first + i) * column.bytes, key, 0, Place::zeros};
      if (rows[i]) {
        size_t& original = original_of(key);
        if (original == 0) {
          place.way = Place::decoded;
          original = places_.size();
        } else if (original < first_new) {
          place.way = Place::copied;
          place.related = original;
        } else {
          place.way = Place::with_original;
          place.related = std::exchange(places_[original].related, places_.size());
        }
      }
      nanoseconds += place.way == Place::decoded && decodes ? time_for(column.bytes)
                                                            : time_to_copy(1, column.bytes);
      places_.push_back(place);
    }
  }
  return nanoseconds;
}

// Keeps the hash table at most half full.
void RowReader::make_room(size_t more) {
  const size_t needed = places_.size() + more + 1;
  if (2 * needed <= originals_.size()) return;
  originals_.assign(size_t{4} << (63 - __builtin_clzll(needed)), 0);
  places_.reserve(originals_.size() / 2);
  if (places_.empty()) places_.emplace_back();
  for (size_t number = 1; number < places_.size(); ++number) {
    if (places_[number].way == Place::decoded) original_of(places_[number].key) = number;
  }
}

// 0 if that leaf has none yet.
size_t& RowReader::original_of(u64 key) {
  const size_t mask = originals_.size() - 1;
  size_t slot = key * 0x9e3779b97f4a7c15 >> __builtin_clzll(mask);
  while (originals_[slot] && places_[originals_[slot]].key != key) slot = (slot + 1) & mask;
  return originals_[slot];
}

void RowReader::fill_places(u32 row, Columns packed, const Place* places) const {
  std::optional<PartDecoder> decoder;
  for (const Column& column : packed) {
    const Place& place = *places++;
    if (place.way == Place::zeros) {
      std::memset(place.value, 0, column.bytes);
    } else if (place.way == Place::copied) {
      std::memcpy(place.value, places_[place.related].value, column.bytes);
    } else if (place.way == Place::decoded) {
      if (!decoder) decoder.emplace(stored_blob_of(memory_, row));
      decoder->decode_leaf(column.offset - kPacked, place.value, column.bytes);
      for (size_t same = place.related; same; same = places_[same].related)
        std::memcpy(places_[same].value, place.value, column.bytes);
    }
  }
}

}  // namespace shmreplay
