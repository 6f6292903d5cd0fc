// Between leaves of varying size and the pieces of a blob. data/blobs.py describes the format.
#pragma once

#include <unordered_map>

#include "binding/structure.hpp"

namespace shmreplay {

// Plain blobs to read. That of a row which has none is empty.
struct BlobBytes {
  std::vector<std::string_view> blobs;
  nb::object owner;  // keeps them alive, unless they lie in the arena
};

// See the stub for the methods that Python calls. Reading checks every bound, for a blob may come
// from a file.
class BlobPacker {
 public:
  BlobPacker(nb::list leaf_list, nb::bytes prefix, u64 most_bytes, nb::object check_size);

  nb::object pack(nb::handle values, nb::handle convert) const;
  nb::list pack_rows(nb::handle columns, nb::handle convert) const;

  // Sets a value for each leaf, or for each that is `wanted`. Arrays are views, which keep the
  // array `owner` alive.
  void unpack(std::string_view blob, nb::handle owner, nb::handle unpickle, nb::object* values,
              const u8* wanted = nullptr) const;
  nb::list join(const BlobBytes& given, const std::vector<size_t>& wanted) const;
  nb::list gather(Engine& engine, const std::vector<u32>& rows,
                  const std::vector<size_t>& wanted) const;

  size_t leaf_count() const { return leaves_.size(); }

 private:
  struct Leaf {
    nb::object dtype;  // for text, bytes and objects, that of their lengths
    std::vector<npy_intp> shape;
    char box;  // the kind of such a dtype: U, S or O. For numbers, 0
  };
  // Where a leaf lies in one blob. Only a boxed one has `elements`.
  struct Found {
    std::string_view array, elements;
  };

  nb::object pack_row(PyObject* const* values, nb::handle convert) const;
  bool take(const Leaf& leaf, nb::handle value, bool lenient, nb::object& array,
            nb::object& joined) const;
  template <class Visit>
  void locate(std::string_view blob, Visit visit) const;

  const nb::bytes prefix_;
  const u64 most_bytes_;
  const nb::object check_size_;
  std::vector<Leaf> leaves_;
  size_t varying_ = 0;   // axes, of all the leaves
  size_t sections_ = 1;  // of a blob
};

// Reads items that describe themselves. `describe` takes the text of a description, and returns
// its Structure and BlobPacker.
class DescribedReader {
 public:
  explicit DescribedReader(nb::handle describe) : describe_(describe) {}

  nb::object read(std::string_view blob, nb::handle owner);

 private:
  struct Known {
    nb::object pair;
    const Structure* structure = nullptr;
    const BlobPacker* packer = nullptr;
  };

  const nb::handle describe_;
  std::unordered_map<std::string, Known> known_;
  const std::pair<const std::string, Known>* latest_ = nullptr;
  std::vector<nb::object> values_;
};

// The bytes of a C-contiguous array of uint8. None has none.
std::string_view bytes_of_blob(nb::handle blob);

}  // namespace shmreplay
