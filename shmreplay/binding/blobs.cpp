// Between arrays of varying size and the pieces of a blob. data/blobs.py describes the format.
#include "binding/row_packer.hpp"

namespace shmreplay {
namespace {

constexpr npy_intp kVaries = -1;

class BlobPacker {
 public:
  BlobPacker(nb::list leaf_list, nb::bytes prefix, u64 most_bytes)
      : prefix_(std::move(prefix)), most_bytes_(most_bytes) {
    for (const nb::handle entry : leaf_list) {
      const bool boxed = entry[0].is_none();
      Leaf leaf{boxed ? checked(reinterpret_cast<PyObject*>(PyArray_DescrFromType(NPY_INT64)))
                      : nb::borrow(entry[0]),
                {},
                boxed};
      for (const nb::handle size : entry[1]) {
        leaf.shape.push_back(size.is_none() ? kVaries : nb::cast<npy_intp>(size));
        varying_ += size.is_none();
      }
      check_leaf(leaf.dtype, leaf.shape.size());
      leaves_.push_back(std::move(leaf));
    }
  }

  // None unless each value can be stored just as it is.
  nb::object pack(const nb::list& values, bool boxes_are_encoded) const {
    if (values.size() != leaves_.size()) fail(Fault::value, "wrong number of leaves");
    const nb::object sizes = checked(
        PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(varying_ * sizeof(i64))));
    char* next_size = PyBytes_AS_STRING(sizes.ptr());
    nb::list pieces;
    if (prefix_.size()) pieces.append(prefix_);
    pieces.append(sizes);
    u64 bytes = 0;
    for (size_t number = 0; number < leaves_.size(); ++number) {
      const Leaf& leaf = leaves_[number];
      if (leaf.boxed && !boxes_are_encoded) return nb::none();
      const nb::object value = values[number];
      const nb::object array = leaf.boxed         ? value[0]
                               : is_number(value) ? checked(PyArray_FROM_O(value.ptr()))
                                                  : value;
      if (!fits(leaf, array)) return nb::none();
      bytes += static_cast<u64>(PyArray_NBYTES(as_array(array)));
      if (bytes > most_bytes_) return nb::none();
      for (size_t axis = 0; axis < leaf.shape.size(); ++axis) {
        if (leaf.shape[axis] != kVaries) continue;
        std::memcpy(next_size, PyArray_DIMS(as_array(array)) + axis, sizeof(i64));
        next_size += sizeof(i64);
      }
      pieces.append(array);
      if (leaf.boxed) pieces.append(value[1]);
    }
    return pieces;
  }

  // The leaves, as views of the blob. Checks every bound, for a blob may come from a file.
  nb::list unpack(nb::handle blob, u64 start) const {
    Reader reader(blob, start + prefix_.size());
    const char* next_size = reader.take(varying_ * sizeof(i64));
    nb::list values;
    for (const Leaf& leaf : leaves_) {
      npy_intp shape[kMostDimensions];
      for (size_t axis = 0; axis < leaf.shape.size(); ++axis) {
        shape[axis] = leaf.shape[axis];
        if (shape[axis] != kVaries) continue;
        std::memcpy(shape + axis, next_size, sizeof(i64));
        next_size += sizeof(i64);
      }
      const nb::object array = reader.view(leaf.dtype, shape, leaf.shape.size());
      values.append(leaf.boxed ? nb::object(nb::make_tuple(array, reader.elements_of(array)))
                               : array);
    }
    return values;
  }

  // Appends the nests of the blobs from len(items) on, for as long as they have this prefix.
  void unpack_run(const Structure& structure, const nb::list& blobs, nb::list items) const {
    if (structure.leaf_count() != leaves_.size()) fail(Fault::value, "wrong number of leaves");
    for (size_t i = items.size(); i < blobs.size() && has_prefix(blobs[i]); ++i) {
      const nb::list values = unpack(blobs[i], 0);
      items.append(structure.build([&](size_t leaf) { return nb::object(values[leaf]); }));
    }
  }

 private:
  struct Leaf {
    nb::object dtype;  // for text and objects, that of their lengths
    std::vector<npy_intp> shape;
    bool boxed;
  };

  class Reader {
   public:
    Reader(nb::handle blob, u64 offset) : blob_(checked_blob(blob)), offset_(offset) {}

    char* take(u64 bytes) {
      const u64 begin = round_up(offset_, Blob::kAlignment),
                size = static_cast<u64>(PyArray_SIZE(as_array(blob_)));
      if (begin > size || bytes > size - begin) refuse();
      offset_ = begin + bytes;
      return elements<char>(blob_) + begin;
    }

    nb::object view(nb::handle dtype, const npy_intp* shape, size_t rank) {
      auto* const descr = reinterpret_cast<PyArray_Descr*>(dtype.ptr());
      u64 bytes = static_cast<u64>(PyDataType_ELSIZE(descr));
      for (size_t axis = 0; axis < rank; ++axis) {
        if (shape[axis] < 0 || __builtin_mul_overflow(bytes, static_cast<u64>(shape[axis]), &bytes))
          refuse();
      }
      return make_array(dtype, shape, rank, take(bytes), blob_,
                        PyArray_ISWRITEABLE(as_array(blob_)));
    }

    nb::object elements_of(nb::handle lengths) {
      npy_intp total = 0;
      for (const i64 length : to_vector<i64>(lengths)) {
        if (length < 0 || __builtin_add_overflow(total, length, &total)) refuse();
      }
      return view(reinterpret_cast<PyObject*>(PyArray_DESCR(as_array(blob_))), &total, 1);
    }

   private:
    [[noreturn]] static void refuse() {
      fail(Fault::value, "the sizes in a blob do not fit its length");
    }

    const nb::handle blob_;
    u64 offset_;
  };

  static nb::handle checked_blob(nb::handle blob) {
    if (!PyArray_Check(blob.ptr()) || PyArray_TYPE(as_array(blob)) != NPY_UINT8 ||
        !PyArray_IS_C_CONTIGUOUS(as_array(blob))) {
      throw nb::type_error("a blob is a C-contiguous array of uint8");
    }
    return blob;
  }

  static bool is_number(nb::handle value) {
    PyObject* const object = value.ptr();
    return PyFloat_CheckExact(object) || PyLong_CheckExact(object) || PyBool_Check(object) ||
           PyArray_IsScalar(object, Generic);
  }

  static bool fits(const Leaf& leaf, nb::handle value) {
    if (!is_array_of(leaf.dtype, value) || !PyArray_IS_C_CONTIGUOUS(as_array(value))) return false;
    const npy_intp* const sizes = PyArray_DIMS(as_array(value));
    return std::equal(
        leaf.shape.begin(), leaf.shape.end(), sizes, sizes + PyArray_NDIM(as_array(value)),
        [](npy_intp wanted, npy_intp size) { return wanted == kVaries || wanted == size; });
  }

  bool has_prefix(nb::handle blob) const {
    return static_cast<size_t>(PyArray_SIZE(as_array(checked_blob(blob)))) >= prefix_.size() &&
           std::memcmp(elements<char>(blob), prefix_.c_str(), prefix_.size()) == 0;
  }

  const nb::bytes prefix_;
  const u64 most_bytes_;
  std::vector<Leaf> leaves_;
  size_t varying_ = 0;
};

}  // namespace

void bind_blobs(nb::module_& module) {
  nb::class_<BlobPacker>(module, "BlobPacker")
      .def(nb::init<nb::list, nb::bytes, u64>(), "leaves"_a, "prefix"_a, "most_bytes"_a)
      .def("pack", &BlobPacker::pack, "values"_a, "boxes_are_encoded"_a)
      .def("unpack", &BlobPacker::unpack, "blob"_a, "start"_a)
      .def("unpack_run", &BlobPacker::unpack_run, "structure"_a, "blobs"_a, "items"_a);
}

}  // namespace shmreplay
