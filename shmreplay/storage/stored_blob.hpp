// How a compressed table stores a row's blob. data/compression.py describes the format, which
// checkpoints share.
#pragma once

#include <string_view>
#include <vector>

#include "storage/given_files.hpp"

namespace shmreplay {

// The offset of a Column whose leaf is packed: it lies in the stored blob, not in the row. The low
// bits count the packed leaves before it.
constexpr u64 kPacked = u64{1} << 62;

constexpr u64 kLongestNumber = 10;  // in bytes

void append_number(std::string& bytes, u64 number);

// The stored bytes of a leaf that is JPEG frames: their files from `given`, or else new ones.
// Empty if those are no shorter than the leaf.
std::string encode_frames(std::string_view leaf, const JpegFormat& format,
                          const GivenFiles::List& given);

// One leaf, or one piece of a plain blob.
struct StoredPart {
  u64 raw_bytes = 0;
  std::string_view stored;  // encoded if it is shorter than raw_bytes
};

// Reads the parts in order. It checks every bound, for a blob may come from a file. An empty
// blob has no parts.
class PartReader {
 public:
  explicit PartReader(std::string_view blob);

  bool at_end() const { return rest_.empty(); }
  StoredPart next();

  u64 raw_bytes = 0;      // of all parts
  u64 packed_leaves = 0;  // how many of the parts, from the first on, are packed leaves

 private:
  std::string_view rest_;
};

// A stored blob, with the dictionary that it needs, if any. What does not decode is a value fault.
struct StoredBlob {
  std::string_view bytes, dictionary;

  // This reads the first kLongestNumber bytes at most.
  u64 raw_bytes() const;

  // The pieces after the packed leaves, laid out as a table that does not compress has them.
  u64 plain_blob_bytes() const;
  // It leaves the room of the skipped pieces, which are listed in order, as it is.
  void decode_plain_blob(char* to, const std::vector<u64>& skipped = {}) const;
  // Throws unless all of it decodes, and its packed leaves have those sizes.
  void check(const std::vector<u64>& leaf_bytes, std::vector<char>& scratch) const;
};

// Goes once through a stored blob's parts, and decodes those that are asked for. Any thread may use
// one, and readers know nothing else of how a part is coded.
class PartDecoder {
 public:
  explicit PartDecoder(const StoredBlob& blob) : parts_(blob.bytes), dictionary_(blob.dictionary) {}

  // Leaves must be asked for in rising order.
  void decode_leaf(u64 number, char* to, u64 leaf_bytes);

  u64 packed_leaves() const { return parts_.packed_leaves; }
  bool at_end() const { return parts_.at_end(); }
  // Moves on to the next part, and gives its sizes.
  const StoredPart& next();
  void decode(char* to) const;
  // Has `files` keep those of the part, if it has any, as the frames from `first` on.
  void keep_files(GivenFiles& files, size_t first) const;

 private:
  PartReader parts_, dictionary_;  // part n of the dictionary serves part n of the blob
  u64 passed_ = 0;
  StoredPart part_;
  std::string_view part_of_dictionary_;
};

// Roughly, in nanoseconds.
constexpr u64 time_to_decode(u64 raw_bytes) { return 200 + raw_bytes / 4; }

}  // namespace shmreplay
