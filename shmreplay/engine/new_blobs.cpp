#include "engine/new_blobs.hpp"

#include <map>

#include "sync/workers.hpp"

namespace shmreplay {
namespace {

constexpr u64 kLeastCompressedPiece = 1024;  // under compress=True

// A remover that keeps rare rows could leave each with a dictionary of its own.
bool has_room_for_dictionaries(const Header& header) {
  return header.dictionaries.bytes <= (4 << 20) + header.arena.live_bytes / 4;
}

// Never destroyed, because a daemon thread may write while the process exits.
auto& jpeg_formats_by_name = *new std::map<u64, JpegFormats>{{0, {}}};

}  // namespace

u64 name_jpeg_formats(const JpegFormats& formats) {
  std::string all;
  for (const auto& [frame, quality] : formats)
    all += text(frame.height, ' ', frame.width, ' ', frame.channels, frame.is_planar, quality, ' ');
  const u64 name = formats.empty() ? 0 : std::hash<std::string>{}(all) | 1;
  jpeg_formats_by_name.try_emplace(name, formats);
  return name;
}

void PlainBlobs::allocate(Blobs& blobs, u32 row, size_t value) const {
  if (bytes(value)) {
    blobs.allocate(row, bytes(value));
  } else {
    blobs.release({row, 1});
  }
}

void StoredBlobs::allocate(Blobs& blobs, u32 row, size_t value) const {
  if (row_of(value).bytes.empty()) {
    blobs.release({row, 1});
  } else {
    blobs.allocate_stored(row, row_of(value));
  }
}

void StoredBlobs::write(char* blob, size_t value) const { row_of(value).write(blob); }

CompressingBlobs::CompressingBlobs(Engine& engine, const RowShape& shape,
                                   std::vector<Column> packed, std::vector<Blob> plain)
    : StoredBlobs({}),
      engine_(engine),
      listed_pieces_(shape.listed_pieces),
      packed_leaves_(shape.packed_leaves),
      jpeg_formats_(jpeg_formats_by_name.at(shape.jpeg_formats)),
      given_files_(shape.jpeg_formats ? GivenFiles::list() : GivenFiles::List{}) {
  replace_values(std::move(packed), std::move(plain));
  std::vector<std::unique_ptr<Compressor>>& idle = engine.idle_compressors;
  if (idle.empty()) idle.push_back(std::make_unique<Compressor>());
  compressor_ = std::move(idle.back());
  idle.pop_back();
}

CompressingBlobs::~CompressingBlobs() {
  engine_.idle_compressors.push_back(std::move(compressor_));
}

void CompressingBlobs::replace_values(std::vector<Column> packed, std::vector<Blob> plain) {
  if (!packed.empty() && packed.size() != packed_leaves_)
    fail(Fault::value, "a write must bring all the packed leaves of its rows");
  packed_ = std::move(packed);
  plain_ = std::move(plain);
  std::sort(packed_.begin(), packed_.end(),
            [](const Column& one, const Column& other) { return one.offset < other.offset; });
  packed_bytes_ = 0;
  for (const Column& column : packed_) packed_bytes_ += column.bytes;
  rows_.clear();
}

u64 CompressingBlobs::bytes(size_t value) const {
  if (is_prepared(value)) return StoredBlobs::bytes(value);
  return packed_bytes_ + (plain_.empty() ? 0 : plain_[value].bytes());
}

// By value, and then by packed leaf. With no JPEG leaf there are none.
std::vector<std::string> CompressingBlobs::encode_jpeg_leaves(size_t first, size_t count,
                                                              const u32* rows) const {
  if (jpeg_formats_.empty()) return {};
  std::vector<std::string> encoded(count * packed_.size());
  share_work(encoded.size(), time_for_jpeg(count * packed_bytes_), [&](size_t begin, size_t end) {
    for (size_t at = begin; at < end; ++at) {
      const size_t i = at / packed_.size(), leaf = at % packed_.size();
      if (!jpeg_formats_[leaf].quality || (rows && !rows[i])) continue;
      const Column& column = packed_[leaf];
      const std::string_view pixels(column.values + (first + i) * column.bytes, column.bytes);
      encoded[at] = encode_frames(pixels, jpeg_formats_[leaf], given_files_);
    }
  });
  return encoded;
}

void CompressingBlobs::list_parts(size_t value, std::vector<RawPart>& parts) const {
  parts.clear();
  for (const Column& column : packed_)
    parts.push_back({{column.values + value * column.bytes, column.bytes}, true});
  if (plain_.empty()) return;
  const bool takes_all_large = engine_.memory.config.compression == Compression::large_leaves;
  u32 number = 0;
  for (const Blob::Piece& piece : plain_[value].pieces()) {
    const bool is_listed = listed_pieces_ >> std::min<u32>(number++, 63) & 1;
    const bool is_large = takes_all_large && piece.bytes >= kLeastCompressedPiece;
    const std::string_view bytes(static_cast<const char*>(piece.data), piece.bytes);
    parts.push_back({bytes, piece.is_array && (is_listed || is_large)});
  }
}

size_t CompressingBlobs::prepare(Caller& caller, size_t first, size_t count, const u32* rows) {
  if (!rows && is_prepared(first)) return std::min(count, first_ + rows_.size() - first);
  caller.let_threads_run();
  first_ = first;
  rows_.clear();
  const bool may_renew = has_room_for_dictionaries(engine_.header);
  const std::vector<std::string> encoded = encode_jpeg_leaves(first, count, rows);
  std::vector<RawPart> parts;
  parts.reserve(packed_.size());
  rows_.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    if (rows && !rows[i]) {
      rows_.emplace_back();
      continue;
    }
    list_parts(first + i, parts);
    for (size_t leaf = 0; !encoded.empty() && leaf < packed_.size(); ++leaf) {
      parts[leaf].is_to_compress = !jpeg_formats_[leaf].quality;
      parts[leaf].encoded = encoded[i * packed_.size() + leaf];
    }
    rows_.push_back(compressor_->compress(parts, packed_.size(), may_renew));
  }
  return count;
}

}  // namespace shmreplay
