#include "storage/compressor.hpp"

#include <algorithm>

#include "storage/planes.hpp"

namespace shmreplay {
namespace {

constexpr int kLevel = 1;
// This level leaves the bytes that match nothing as they are. Coding them takes a quarter of the
// time, and saves little where rows shrink that many times.
constexpr int kQuickLevel = -1;
constexpr u64 kLeastRatioForQuickLevel = 8;
// Decoding takes several times as long as a copy, so a part must shrink by a fifth.
constexpr u64 kShareToSave = 5;
constexpr u64 kShortestBorrowed = 512;
constexpr u32 kRowsInADraft = 8;
// Both are prime, so that they meet every environment of a vector.
constexpr u32 kWidestSpacing = 31, kWidestTrialSpacing = 23;
// A draft is tried on the rows that are most like it, so it seems better than it will be.
constexpr i64 kSavingForRenewal = 2;

constexpr u64 kMostPartsInADraft = 64;
constexpr u64 kMostDraftBytesForAPart = 256 << 10;
constexpr u64 kMostDraftBytes = Dictionary::kMostBytes / 2;
constexpr u64 kMostScratchKept = 4 << 20;

// zstd would take a dictionary that starts with its magic number for one of its own format.
constexpr size_t kLeadingZeros = 8;

// Tries both ways on a sample. Only a part that is too long for a dictionary is worth the trial.
bool gains_from_planes(void* context, std::string_view raw, char* scratch) {
  constexpr u64 kSampleBytes = 64 << 10;
  if (raw.size() < planes::kBlockBytes) return false;
  const auto compressed_size = [&](const char* sample) {
    return zstd().compressCCtx(context, scratch, 2 * kSampleBytes, sample, kSampleBytes, kLevel);
  };
  const std::string_view sample = raw.substr(raw.size() / 2, kSampleBytes);
  const size_t plain = compressed_size(sample.data());
  return compressed_size(planes::split(sample).data()) < plain - plain / 16;
}

}  // namespace

u64 CompressedRow::size() const {
  u64 total = bytes.size();
  for (const Borrowed& each : borrowed) total += each.part.size();
  return total;
}

void CompressedRow::write(char* blob) const {
  size_t done = 0;
  for (const auto& [place, part] : borrowed) {
    blob += bytes.copy(blob, place - done, done);
    blob += part.copy(blob, part.size());
    done = place;
  }
  bytes.copy(blob, bytes.size() - done, done);
}

Compressor::Digested Compressor::digest(const std::vector<std::string>& parts, int level) {
  u64 raw_bytes = 0;
  for (const std::string& part : parts) raw_bytes += part.size();
  if (raw_bytes == 0) return {};
  Digested digested;
  std::string bytes;
  append_number(bytes, raw_bytes);
  append_number(bytes, 0);
  for (const std::string& part : parts) {
    append_number(bytes, part.size());
    append_number(bytes, part.size());
    bytes += part;
    digested.parts.push_back(
        part.empty()
            ? ZstdObject(nullptr, zstd().freeCDict)
            : owned(zstd().createCDict(part.data(), part.size(), level), zstd().freeCDict));
  }
  digested.dictionary = std::make_shared<Dictionary>(std::move(bytes));
  return digested;
}

// Returns the part itself unless it shrinks by enough to be worth decoding.
std::string_view Compressor::compress_part(std::string_view raw, const void* digested, int level) {
  if (raw.empty()) return raw;
  if (scratch_bytes_ < raw.size()) {
    scratch_.reset(new char[raw.size()]);
    scratch_bytes_ = raw.size();
  }
  char* const to = scratch_.get();
  const size_t room = raw.size() - raw.size() / kShareToSave - 1;
  if (gains_from_planes(context_.get(), raw, to)) {
    to[0] = planes::kMark;
    const size_t size = zstd().compressCCtx(context_.get(), to + 1, room - 1,
                                            planes::split(raw).data(), raw.size(), kLevel);
    return zstd().isError(size) ? raw : std::string_view{to, size + 1};
  }
  const size_t size =
      digested
          ? zstd().compress_usingCDict(context_.get(), to, room, raw.data(), raw.size(), digested)
          : zstd().compressCCtx(context_.get(), to, room, raw.data(), raw.size(), level);
  return zstd().isError(size) ? raw : std::string_view{to, size};
}

CompressedRow Compressor::compress_with(const Digested& digested, const std::vector<RawPart>& parts,
                                        u64 packed_leaves, bool is_trial) {
  u64 raw_bytes = 0;
  for (const RawPart& part : parts) raw_bytes += part.bytes.size();
  CompressedRow row;
  row.bytes.reserve(2 * kLongestNumber + 8 * parts.size());
  append_number(row.bytes, raw_bytes);
  append_number(row.bytes, packed_leaves);
  for (size_t number = 0; number < parts.size(); ++number) {
    const std::string_view raw = parts[number].bytes;
    const bool is_tried = parts[number].is_to_compress && payoffs_[number].should_try(raw.size());
    std::string_view stored = parts[number].encoded.empty() ? raw : parts[number].encoded;
    if (is_tried) stored = compress_part(raw, digested.for_part(number), kLevel);
    const bool has_shrunk = stored.size() < raw.size();
    const bool is_borrowed = !has_shrunk && raw.size() >= kShortestBorrowed;
    append_number(row.bytes, raw.size());
    append_number(row.bytes, stored.size());
    if (is_borrowed) {
      if (row.borrowed.empty()) row.borrowed.reserve(parts.size() - number);
      row.borrowed.push_back({row.bytes.size(), raw});
    } else {
      row.bytes += stored;
    }
    if (is_tried && has_shrunk && digested.for_part(number)) row.dictionary = digested.dictionary;
    if (!is_trial && parts[number].is_to_compress) note_outcome(number, raw, has_shrunk);
  }
  return row;
}

void Compressor::note_outcome(size_t number, std::string_view raw, bool has_shrunk) {
  if (has_shrunk) return payoffs_[number].count_success();
  const bool may_get_dictionary =
      number < kMostPartsInADraft && raw.size() <= kMostDraftBytesForAPart;
  payoffs_[number].count_miss(raw, may_get_dictionary, [&](std::string_view sample) {
    // Only repeats count. A still camera's few places have few values, and its frames many.
    return compress_part(sample, nullptr, kQuickLevel).size() < sample.size();
  });
}

void Compressor::add_to_next_draft(const std::vector<RawPart>& parts) {
  size_t count = std::min<size_t>(parts.size(), kMostPartsInADraft);
  while (count && payoffs_[count - 1].is_skipped()) --count;
  if (next_draft_.size() < count) next_draft_.resize(count);
  // Where not all fit, the latest rows get the room.
  const u64 rows_to_come = kRowsInADraft + 1 - rows_in_round_ / spacing_;
  u64 total = 0;
  for (const std::string& drafted : next_draft_) total += drafted.size();
  for (size_t number = 0; number < count; ++number) {
    std::string& drafted = next_draft_[number];
    const u64 wanted = rows_to_come * parts[number].bytes.size();
    const bool fits =
        drafted.size() + wanted <= kMostDraftBytesForAPart && total + wanted <= kMostDraftBytes;
    if (!parts[number].is_to_compress || payoffs_[number].is_skipped() || !fits) continue;
    if (drafted.empty()) drafted.assign(kLeadingZeros, 0);
    drafted += parts[number].bytes;
    total += wanted;
  }
}

void Compressor::end_round(bool may_renew) {
  // Whatever throws below, the next round starts afresh.
  const std::vector<std::string> drafted = std::exchange(next_draft_, {});
  const bool shrinks_well = raw_bytes_in_round_ >= kLeastRatioForQuickLevel * bytes_in_round_;
  raw_bytes_in_round_ = bytes_in_round_ = rows_in_round_ = 0;
  draft_ = digest(drafted, shrinks_well ? kQuickLevel : kLevel);
  // The first rounds with anything to draft are short, so that a writer soon has a dictionary.
  spacing_ = draft_.dictionary ? std::min(2 * spacing_ + 1, kWidestSpacing) : 1;
  saving_missed_ = std::max<i64>(0, saving_missed_);
  if (!may_renew || !draft_.dictionary) return;
  if (saving_missed_ < kSavingForRenewal * static_cast<i64>(draft_.dictionary->bytes.size()))
    return;
  current_ = std::exchange(draft_, {});
  saving_missed_ = 0;
}

CompressedRow Compressor::compress(const std::vector<RawPart>& parts, u64 packed_leaves,
                                   bool may_renew) {
  if (payoffs_.size() < parts.size()) payoffs_.resize(parts.size());
  CompressedRow row = compress_with(current_, parts, packed_leaves, false);
  ++rows_in_round_;
  for (const RawPart& part : parts)
    raw_bytes_in_round_ += part.encoded.empty() ? part.bytes.size() : part.encoded.size();
  bytes_in_round_ += row.size();
  const u32 trial_spacing = std::min(spacing_, kWidestTrialSpacing);
  if (draft_.dictionary && rows_in_round_ % trial_spacing == 0) {
    const size_t with_draft = compress_with(draft_, parts, packed_leaves, true).size();
    const i64 saving = static_cast<i64>(row.size()) - static_cast<i64>(with_draft);
    saving_missed_ += saving * trial_spacing;
  }
  if (rows_in_round_ % spacing_ == 0) add_to_next_draft(parts);
  if (rows_in_round_ >= kRowsInADraft * spacing_) end_round(may_renew);
  if (scratch_bytes_ > kMostScratchKept) {
    scratch_.reset();
    scratch_bytes_ = 0;
  }
  return row;
}

}  // namespace shmreplay
