// The blobs that a write brings, one to each of its values.
#pragma once

#include "engine/engine.hpp"

namespace shmreplay {

using JpegFormats = std::vector<JpegFormat>;  // by packed leaf, or empty

// Returns what a RowShape calls these formats: a hash, so it is the same in every process. Each
// that writes such rows calls this first, with the GIL held.
u64 name_jpeg_formats(const JpegFormats& formats);

class NewBlobs {
 public:
  virtual ~NewBlobs() = default;

  // What a value's blob takes. Until the value has been prepared, that is before compression.
  virtual u64 bytes(size_t value) const = 0;
  // Without the lock: gets values from `first` on ready for allocate() and write(), in place of
  // those before. Returns how many, from 1 to `count`. If `rows` is given, it readies all those
  // whose row there is not 0.
  virtual size_t prepare(Caller&, size_t, size_t count, const u32*) { return count; }
  // Under the lock: gives the row a blob that has room for that value. May throw Shortfall.
  virtual void allocate(Blobs& blobs, u32 row, size_t value) const = 0;
  virtual void write(char* blob, size_t value) const = 0;
};

// For a table that does not compress.
class PlainBlobs final : public NewBlobs {
 public:
  explicit PlainBlobs(std::vector<Blob> blobs) : blobs_(std::move(blobs)) {}

  u64 bytes(size_t value) const override { return blobs_[value].bytes(); }
  void allocate(Blobs& blobs, u32 row, size_t value) const override;
  void write(char* blob, size_t value) const override { blobs_[value].write(blob); }

 private:
  const std::vector<Blob> blobs_;
};

// Rows that are compressed already, as a checkpoint holds them.
class StoredBlobs : public NewBlobs {
 public:
  explicit StoredBlobs(std::vector<CompressedRow> rows) : rows_(std::move(rows)) {}

  u64 bytes(size_t value) const override { return row_of(value).size(); }
  void allocate(Blobs& blobs, u32 row, size_t value) const override;
  void write(char* blob, size_t value) const override;

 protected:
  const CompressedRow& row_of(size_t value) const { return rows_.at(value - first_); }

  std::vector<CompressedRow> rows_;
  size_t first_ = 0;  // the value that rows_ starts with
};

// Compresses packed leaves and plain blobs, a piece of the write at a time. It borrows one of the
// engine's compressors, so it is made and destroyed with the GIL held.
class CompressingBlobs final : public StoredBlobs {
 public:
  // `packed` has all of a row's packed leaves or none, and `plain` a blob for each value or none.
  CompressingBlobs(Engine& engine, const RowShape& shape, std::vector<Column> packed,
                   std::vector<Blob> plain);
  ~CompressingBlobs() override;

  // Goes on with other values, as for the constructor. This needs no GIL.
  void replace_values(std::vector<Column> packed, std::vector<Blob> plain);

  u64 bytes(size_t value) const override;
  size_t prepare(Caller& caller, size_t first, size_t count, const u32* rows) override;

 private:
  bool is_prepared(size_t value) const { return value >= first_ && value - first_ < rows_.size(); }
  std::vector<std::string> encode_jpeg_leaves(size_t first, size_t count, const u32* rows) const;
  void list_parts(size_t value, std::vector<RawPart>& parts) const;

  Engine& engine_;
  const u64 listed_pieces_;
  const u32 packed_leaves_;
  const JpegFormats& jpeg_formats_;
  const GivenFiles::List given_files_;
  std::vector<Column> packed_;
  std::vector<Blob> plain_;
  u64 packed_bytes_ = 0;
  std::unique_ptr<Compressor> compressor_;
};

}  // namespace shmreplay
