#include "storage/stored_blob.hpp"

#include "storage/copy.hpp"
#include "storage/planes.hpp"
#include "storage/zstd.hpp"

namespace shmreplay {
namespace {

// A zstd block takes 4 bytes or more, and gives 128 KiB at most.
constexpr u64 kHighestRatio = 32 << 10;
constexpr u64 kMostPartBytes = u64{1} << 32;  // no item is larger
constexpr char kJpegMark = 1;

[[noreturn]] void refuse_damaged(const char* reason) {
  fail(Fault::value, "compressed data is damaged: ", reason);
}

u64 take_number(std::string_view& bytes) {
  u64 number = 0;
  for (u32 shift = 0; shift < 64 && !bytes.empty(); shift += 7) {
    const u8 byte = static_cast<u8>(bytes.front());
    bytes.remove_prefix(1);
    number |= u64{byte & 0x7fu} << shift;
    if (byte < 0x80) return number;
  }
  refuse_damaged("a size is cut short");
}

bool is_jpeg(const StoredPart& part) {
  return part.stored.size() < part.raw_bytes && part.stored.front() == kJpegMark;
}

// Calls visit(number, file, shape) for each frame of a part that is JPEG.
template <class Visit>
void for_each_file(const StoredPart& part, Visit visit) {
  std::string_view rest = part.stored.substr(1);
  const FrameShape shape{take_number(rest), take_number(rest), take_number(rest),
                         take_number(rest) != 0};
  const bool is_picture = std::max(shape.height, shape.width) <= FrameShape::kLongestSide &&
                          (shape.channels == 1 || shape.channels == 3);
  if (!is_picture || !shape.bytes() || part.raw_bytes % shape.bytes())
    refuse_damaged("a part is no whole number of frames");
  for (u64 number = 0; number < part.raw_bytes / shape.bytes(); ++number) {
    const u64 bytes = take_number(rest);
    if (bytes > rest.size()) refuse_damaged("a frame is longer than its part");
    visit(number, rest.substr(0, bytes), shape);
    rest.remove_prefix(bytes);
  }
}

void decode_zstd(const StoredPart& part, std::string_view dictionary, char* to) {
  thread_local const ZstdObject context = owned(zstd().createDCtx(), zstd().freeDCtx);
  const bool is_in_planes = !part.stored.empty() && part.stored.front() == planes::kMark;
  const std::string_view frame = part.stored.substr(is_in_planes ? 1 : 0);
  const size_t decoded =
      zstd().decompress_usingDict(context.get(), to, part.raw_bytes, frame.data(), frame.size(),
                                  dictionary.data(), dictionary.size());
  if (decoded != part.raw_bytes) refuse_damaged("a part does not decode to its size");
  if (is_in_planes) planes::join(to, part.raw_bytes);
}

}  // namespace

void append_number(std::string& bytes, u64 number) {
  for (; number >= 0x80; number >>= 7) bytes.push_back(static_cast<char>(number | 0x80));
  bytes.push_back(static_cast<char>(number));
}

std::string encode_frames(std::string_view leaf, const JpegFormat& format,
                          const GivenFiles::List& given) {
  const FrameShape& shape = format.frame;
  std::string stored(1, kJpegMark);
  for (const u64 number : {shape.height, shape.width, shape.channels, u64{shape.is_planar}})
    append_number(stored, number);
  for (u64 at = 0; at + shape.bytes() <= leaf.size(); at += shape.bytes()) {
    const std::string file = GivenFiles::file_for(given, format, leaf.data() + at);
    append_number(stored, file.size());
    stored += file;
  }
  const bool can_be_a_part =
      stored.size() < leaf.size() && leaf.size() <= stored.size() * kHighestRatio;
  return can_be_a_part ? stored : std::string();
}

PartReader::PartReader(std::string_view blob) : rest_(blob) {
  if (blob.empty()) return;
  raw_bytes = take_number(rest_);
  packed_leaves = take_number(rest_);
}

StoredPart PartReader::next() {
  StoredPart part;
  part.raw_bytes = take_number(rest_);
  const u64 stored_bytes = take_number(rest_);
  if (stored_bytes > rest_.size()) refuse_damaged("a part is longer than its blob");
  if (part.raw_bytes > kMostPartBytes) refuse_damaged("a part is too large");
  if (stored_bytes > part.raw_bytes || part.raw_bytes > stored_bytes * kHighestRatio)
    refuse_damaged("the two sizes of a part contradict each other");
  part.stored = rest_.substr(0, stored_bytes);
  rest_.remove_prefix(stored_bytes);
  return part;
}

u64 StoredBlob::raw_bytes() const {
  std::string_view start = bytes;
  return take_number(start);
}

const StoredPart& PartDecoder::next() {
  ++passed_;
  part_of_dictionary_ = dictionary_.at_end() ? std::string_view{} : dictionary_.next().stored;
  return part_ = parts_.next();
}

void PartDecoder::decode(char* to) const {
  if (part_.stored.size() == part_.raw_bytes) {
    part_.stored.copy(to, part_.raw_bytes);
  } else if (is_jpeg(part_)) {
    for_each_file(part_, [&](u64 number, std::string_view file, const FrameShape& shape) {
      decode_jpeg(file, shape, to + number * shape.bytes());
    });
  } else {
    decode_zstd(part_, part_of_dictionary_, to);
  }
}

void PartDecoder::keep_files(GivenFiles& files, size_t first) const {
  if (!is_jpeg(part_)) return;
  for_each_file(part_, [&](u64 number, std::string_view file, const FrameShape& shape) {
    if (shape.key() == files.shape.key()) files.keep(first + number, file);
  });
}

void PartDecoder::decode_leaf(u64 number, char* to, u64 leaf_bytes) {
  if (number >= packed_leaves()) refuse_damaged("a leaf is missing");
  while (passed_ <= number) next();
  if (part_.raw_bytes != leaf_bytes) refuse_damaged("a leaf has the wrong size");
  decode(to);
}

u64 StoredBlob::plain_blob_bytes() const {
  PartReader parts(bytes);
  u64 end = 0;
  for (u64 number = 0; !parts.at_end(); ++number) {
    const u64 size = parts.next().raw_bytes;
    if (number >= parts.packed_leaves) end = round_up(end, Blob::kAlignment) + size;
  }
  return end;
}

void StoredBlob::decode_plain_blob(char* to, const std::vector<u64>& skipped) const {
  PartDecoder parts(*this);
  u64 end = 0;
  for (u64 number = 0; !parts.at_end(); ++number) {
    const StoredPart part = parts.next();
    if (number < parts.packed_leaves()) continue;
    const u64 begin = round_up(end, Blob::kAlignment);
    std::memset(to + end, 0, begin - end);
    if (!std::binary_search(skipped.begin(), skipped.end(), number - parts.packed_leaves()))
      parts.decode(to + begin);
    end = begin + part.raw_bytes;
  }
}

void StoredBlob::check(const std::vector<u64>& leaf_bytes, std::vector<char>& scratch) const {
  PartDecoder parts(*this);
  if (parts.packed_leaves() != leaf_bytes.size()) refuse_damaged("wrong number of leaves");
  u64 total = 0;
  for (u64 number = 0; !parts.at_end() || number < leaf_bytes.size(); ++number) {
    const StoredPart part = parts.next();
    if (number < leaf_bytes.size() && part.raw_bytes != leaf_bytes[number])
      refuse_damaged("a leaf has the wrong size");
    total += part.raw_bytes;
    if (part.stored.size() == part.raw_bytes) continue;
    if (scratch.size() < part.raw_bytes) scratch.resize(part.raw_bytes);
    parts.decode(scratch.data());
  }
  if (total != PartReader(bytes).raw_bytes) refuse_damaged("the sizes of the parts do not add up");
}

}  // namespace shmreplay
