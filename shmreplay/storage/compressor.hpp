#pragma once

#include "storage/dictionaries.hpp"
#include "storage/payoff.hpp"
#include "storage/stored_blob.hpp"
#include "storage/zstd.hpp"

namespace shmreplay {

// One leaf of a row, or one piece of its plain blob.
struct RawPart {
  std::string_view bytes;
  bool is_to_compress;
  std::string_view encoded = {};  // by another codec, if it is to be stored as that
};

// A stored blob that is not in the table yet.
struct CompressedRow {
  std::string bytes;
  std::shared_ptr<const Dictionary> dictionary;  // null if it needs none

  // A long part that is stored as it is stays in the writer's memory, to be copied only once.
  struct Borrowed {
    size_t place;  // in `bytes`, which lacks it
    std::string_view part;
  };
  std::vector<Borrowed> borrowed;

  u64 size() const;
  void write(char* blob) const;
};

// Compresses one writer's rows, and chooses their dictionary. One thread at a time.
//
// A dictionary is a few earlier rows. The compressor keeps drafting a new one from the latest rows,
// and tries the draft on a few of those that follow. Once the drafts would have saved more than a
// dictionary takes, it moves to the newest. So data that gains nothing never gets one.
class Compressor {
 public:
  // The first `packed_leaves` parts are packed leaves. Without `may_renew`, the dictionary stays.
  // The parts' bytes must outlast the result.
  CompressedRow compress(const std::vector<RawPart>& parts, u64 packed_leaves, bool may_renew);

 private:
  // A dictionary, with zstd's digest of each of its parts that is not empty.
  struct Digested {
    std::shared_ptr<const Dictionary> dictionary;
    std::vector<ZstdObject> parts;

    const void* for_part(size_t number) const {
      return number < parts.size() ? parts[number].get() : nullptr;
    }
  };

  static Digested digest(const std::vector<std::string>& parts, int level);
  std::string_view compress_part(std::string_view raw, const void* digested, int level);
  CompressedRow compress_with(const Digested& digested, const std::vector<RawPart>& parts,
                              u64 packed_leaves, bool is_trial);
  void note_outcome(size_t number, std::string_view raw, bool has_shrunk);
  void add_to_next_draft(const std::vector<RawPart>& parts);
  void end_round(bool may_renew);

  const ZstdObject context_ = owned(zstd().createCCtx(), zstd().freeCCtx);
  std::unique_ptr<char[]> scratch_;
  u64 scratch_bytes_ = 0;
  Digested current_, draft_;
  std::vector<Payoff> payoffs_;  // by part

  // A round takes the rows of the next draft, `spacing_` apart, while it tries the last draft.
  std::vector<std::string> next_draft_;
  u32 spacing_ = 1;
  u32 rows_in_round_ = 0;
  u64 raw_bytes_in_round_ = 0, bytes_in_round_ = 0;
  i64 saving_missed_ = 0;  // by not having moved to the drafts
};

}  // namespace shmreplay
