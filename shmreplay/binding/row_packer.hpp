// Between Python nests and the columns that the copy loops take.
#pragma once

#include "binding/blobs.hpp"
#include "engine/insert.hpp"
#include "steps/plan.hpp"

namespace shmreplay {

// The axes in front of each leaf's own. kAny is settled by the first leaf.
struct Lead {
  static constexpr npy_intp kAny = -1;
  static constexpr int kMostAxes = 3;  // items, steps and the frames of a stack

  int rank = 0;
  npy_intp sizes[kMostAxes] = {1, 1, 1};

  static Lead of(npy_intp size) { return {1, {size, 1, 1}}; }
  static Lead parse(nb::handle sizes);  // a tuple of sizes and None
  nb::object to_tuple() const;
  size_t count() const { return static_cast<size_t>(sizes[0] * sizes[1] * sizes[2]); }
};

// The leaves of a nest that lie in its row's blob: see VaryingLeaves in data/blobs.py.
struct VaryingLeaves {
  explicit VaryingLeaves(nb::handle given);

  const nb::object blob_packer, convert, split, finish, join;
  const BlobPacker& packer;
  const std::vector<size_t> wanted;  // of the blob's leaves, each once
};

// A nest of leaves, and the places in a row of those of fixed size, which are numbered first. For
// the batches of a sequence table, a plan tells from which of an item's rows each leaf comes.
class RowPacker : public Structure {
 public:
  struct Leaf {
    nb::object dtype;
    std::vector<npy_intp> shape;
    u64 offset, bytes;

    PyArray_Descr* descr() const { return reinterpret_cast<PyArray_Descr*>(dtype.ptr()); }
  };

  // See the stub for the arguments. The two functions handle all that is not the common case.
  RowPacker(nb::handle structure, nb::list leaf_list, nb::object flatten_nest,
            nb::object coerce_leaf, nb::handle reads, nb::handle varying_leaves);

  // A new array, or with `data` a view that keeps `owner` alive.
  nb::object array(size_t leaf, const Lead& lead, char* data = nullptr, nb::handle owner = {},
                   bool writable = false) const;

  // The batch of each leaf of varying size in pinned rows, or null if there are none. It has one
  // leading axis, unless the rows are given a shape.
  nb::object read_varying(Engine& engine, const std::vector<u32>& rows,
                          nb::handle shape = {}) const {
    if (!varying) return {};
    const nb::object lead = shape ? nb::borrow(shape) : nb::make_tuple(rows.size());
    return varying->finish(varying->packer.gather(engine, rows, varying->wanted), lead);
  }

  // Each throws unless the copy loops can take these leaves safely.
  void check_fits_rows(const RowShape& shape) const {
    if (!plan.selections.empty() || end_ > shape.bytes || packed_end_ > shape.packed_leaves)
      refuse();
  }
  // For calls that use each leaf's address in a row.
  void check_lies_in_rows(const RowShape& shape) const {
    check_fits_rows(shape);
    if (has_packed_leaves() || varying) refuse();
  }
  void check_fits_batches(const Engine& engine) const {
    if (plan.selections.empty()) return check_fits_rows(engine.header.rows);
    plan.check(engine.memory, {columns_.data(), columns_.size()});
  }
  void check_has_leaves_of(const RowPacker& other) const {
    const auto same_size = [](const Leaf& a, const Leaf& b) { return a.bytes == b.bytes; };
    if (!std::equal(leaves.begin(), leaves.end(), other.leaves.begin(), other.leaves.end(),
                    same_size) ||
        leaf_count() != other.leaf_count())
      refuse();
  }

  bool has_packed_leaves() const { return packed_end_ != 0; }

  std::vector<Leaf> leaves;
  std::optional<VaryingLeaves> varying;
  Plan plan;
  const nb::object flatten, coerce;

 private:
  [[noreturn]] static void refuse() { fail(Fault::value, "the packer is not for this table"); }

  u64 end_ = 0;                      // of the leaves that lie in the row
  u64 packed_end_ = 0;               // one more than the highest number of a packed leaf
  std::vector<Column> columns_;      // with no values
  mutable RecentArrays recent_[32];  // of the first leaves, which bounds the memory kept
};

// The columns of one call, and the arrays that they point into.
class Values {
 public:
  Values(const RowPacker& packer, Lead lead);

  // Checks and converts a caller's values, or throws.
  void read(nb::handle nest);
  // The same for a write, whose rows must then be counted. Returns the sections of each row's blob:
  // those that it has made, or else the given ones.
  nb::handle read_rows(nb::handle nest, nb::handle given_blobs) {
    read(nest);
    if (lead.sizes[0] == Lead::kAny)
      fail(Fault::value, "with no fixed-size leaf, the number of rows must be given");
    return blobs_ ? nb::handle(blobs_) : given_blobs;
  }
  // Takes a caller's arrays or tensors to write into. False unless each can be used just as it is.
  bool adopt(nb::handle nest);
  // Makes arrays to write into, and returns their nest. `varying` has the leaves that need none.
  nb::object allocate(nb::handle varying = {});
  // Encodes only the leaves of varying size. See `split` in the stub.
  nb::object split(nb::handle nest);

  Columns columns() const { return {columns_, packer_.leaves.size()}; }

  Lead lead;

 private:
  static constexpr size_t kInline = 8;
  struct Given {
    nb::object object;
    u64 scalar;
  };

  bool has_shape(size_t leaf, PyArrayObject* array);
  bool take_array(size_t leaf);
  bool take_scalar(size_t leaf);
  [[gnu::noinline]] bool convert(size_t leaf);
  bool walk(nb::handle nest);
  [[gnu::noinline]] void flatten_in_python(nb::handle nest);
  [[gnu::noinline]] void convert_in_python(size_t leaf);
  [[gnu::noinline]] void pack_varying();
  bool columns_overlap() const;
  void point(size_t leaf, void* values);

  const RowPacker& packer_;
  Column inline_columns_[kInline];
  Given inline_given_[kInline];
  std::vector<Column> more_columns_;
  std::vector<Given> more_given_;
  Column* columns_ = inline_columns_;
  Given* given_ = inline_given_;
  nb::object blobs_;
  size_t scratch_used_ = 0;
  alignas(std::max_align_t) char scratch_[2048];  // spares small converted leaves an array
};

// Reads None, or that many lists of bytes and arrays, which `kept` then keeps alive.
std::vector<Blob> parse_blobs(nb::handle blobs, size_t count, std::vector<nb::object>& kept);

// A caller's values together with their blobs: None, or for each row a list of bytes and arrays.
class ParsedPayload {
 public:
  ParsedPayload(Engine& engine, const RowPacker& packer, nb::handle nest, Lead lead,
                nb::handle blobs)
      : ParsedPayload(engine, engine.header.rows, packer, nest, lead, blobs) {}
  // For a load, which may bring the shape of the rows.
  ParsedPayload(Engine& engine, const RowShape& shape, const RowPacker& packer, nb::handle nest,
                Lead lead, nb::handle blobs);

  Payload get() const { return {columns_, blobs_.get(), values_.lead.count()}; }

 private:
  void compress(Engine& engine, const RowShape& shape, std::vector<Blob> plain);

  Values values_;
  Columns columns_;
  std::vector<Column> in_row_;
  std::vector<nb::object> pieces_;
  std::unique_ptr<NewBlobs> blobs_;
};

// Numbers of rows, from an array. Throws unless each is 0 or a row of the table.
std::vector<u32> parse_rows(const Engine& engine, nb::handle array);

}  // namespace shmreplay
