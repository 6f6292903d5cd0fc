// The loops of data/ragged.py: cutting one array into many, and padding many into one.
#include "binding/row_packer.hpp"

namespace shmreplay {
namespace {

// Part i has the shape (*shapes[i], *values.shape[1:]). With no starts, the parts follow in turn.
nb::list split_array(nb::handle given, nb::handle shape_array, nb::handle start_array) {
  const nb::object values = checked(PyArray_FROM_OF(given.ptr(), NPY_ARRAY_C_CONTIGUOUS));
  PyArrayObject* const array = as_array(values);
  const std::vector<i64> sizes = to_vector<i64>(shape_array);
  const size_t count = nb::len(shape_array), own_rank = count ? sizes.size() / count : 0;
  const std::vector<i64> starts =
      start_array.is_none() ? std::vector<i64>() : to_vector<i64>(start_array);
  const size_t rank = own_rank + static_cast<size_t>(PyArray_NDIM(array)) - 1;
  const auto refuse = [] { fail(Fault::value, "the parts do not fit the array"); };
  if (!PyArray_NDIM(array) || rank > kMostDimensions ||
      (!start_array.is_none() && starts.size() != count))
    refuse();
  npy_intp shape[kMostDimensions];
  std::copy(PyArray_DIMS(array) + 1, PyArray_DIMS(array) + PyArray_NDIM(array), shape + own_rank);
  const i64 length = PyArray_DIM(array, 0), step = length ? PyArray_NBYTES(array) / length : 0;
  nb::list parts;
  i64 start = 0;
  for (size_t i = 0; i < count; ++i) {
    i64 size = 1;
    for (size_t axis = 0; axis < own_rank; ++axis) {
      shape[axis] = sizes[i * own_rank + axis];
      if (shape[axis] < 0 || __builtin_mul_overflow(size, shape[axis], &size)) refuse();
    }
    if (!starts.empty()) start = starts[i];
    if (start < 0 || size > length - start) refuse();
    parts.append(make_array(reinterpret_cast<PyObject*>(PyArray_DESCR(array)), shape, rank,
                            PyArray_BYTES(array) + start * step, values,
                            PyArray_ISWRITEABLE(array)));
    start += size;
  }
  return parts;
}

nb::object offsets_along(const nb::list& arrays, int axis) {
  std::vector<i32> offsets(1);
  offsets.reserve(arrays.size() + 1);
  u64 total = 0;
  for (const nb::handle array : arrays) {
    const bool plain =
        PyArray_Check(array.ptr()) && axis >= 0 && axis < PyArray_NDIM(as_array(array));
    total += plain  ? static_cast<u64>(PyArray_DIM(as_array(array), axis))
             : axis ? nb::cast<u64>(array.attr("shape")[axis])
                    : nb::len(array);
    offsets.push_back(static_cast<i32>(total));
  }
  if (total > std::numeric_limits<i32>::max())
    fail(Fault::value, "int32 offsets cannot reach ", counted(total, "value"),
         "; pack fewer elements at a time");
  return to_array(offsets);
}

void freeze_arrays(const nb::list& arrays) {
  for (const nb::handle array : arrays) {
    if (PyArray_Check(array.ptr())) PyArray_CLEARFLAGS(as_array(array), NPY_ARRAY_WRITEABLE);
  }
}

// The elements of a Ragged, at every level, as C-contiguous arrays of one dtype.
class Padder {
 public:
  Padder(nb::handle ragged, nb::handle ragged_type, nb::handle dtype,
         const std::vector<npy_intp>& least_shape)
      : dtype_(nb::borrow(dtype)), ragged_type_(nb::borrow(ragged_type)), shape_(least_shape) {
    shape_.insert(shape_.begin(), 0);
    if (!PyArray_DescrCheck(dtype.ptr()) || shape_.size() > kMostDimensions)
      fail(Fault::value, "such elements cannot be padded");
    root_ = read(ragged, 0);
  }

  std::vector<npy_intp> largest_shape() const { return shape_; }

  nb::object pad(const std::vector<npy_intp>& shape, size_t mask_rank, nb::handle fill,
                 bool at_end) const {
    if (!std::equal(shape.begin(), shape.end(), shape_.begin(), shape_.end(),
                    std::greater_equal<>()) ||
        !mask_rank || mask_rank > shape.size() || !is_array_of(dtype_, fill) ||
        PyArray_SIZE(as_array(fill)) != 1)
      fail(Fault::value, "the elements or the padding do not fit");
    const bool has_objects = PyArray_TYPE(as_array(fill)) == NPY_OBJECT;
    const nb::object array =
        has_objects
            ? checked(PyArray_SimpleNew(static_cast<int>(shape.size()), shape.data(), NPY_OBJECT))
            : make_array(dtype_, shape.data(), shape.size(), nullptr, {}, true);
    const nb::object mask =
        make_array(dtype_of(NPY_BOOL), shape.data(), mask_rank, nullptr, {}, true);
    const Target values(array, elements<char>(fill), at_end, false), flags(mask, "", at_end, true);
    {
      PythonCaller caller;
      if (!has_objects && values.steps[0] >= kLongCopyBytes) caller.let_threads_run();
      values.place(root_, sizes_.data(), 0, elements<char>(array));
      flags.place(root_, sizes_.data(), 0, elements<char>(mask));
    }
    if (has_objects) PyArray_INCREF(as_array(array));  // a new one holds only nulls
    return nb::make_tuple(array, mask);
  }

 private:
  // An array, or else a Ragged.
  struct Part {
    nb::object array;
    const char* data = nullptr;
    size_t first_size = 0;  // in sizes_
    std::vector<Part> children;
  };

  // Writes each byte of an array once. A mask gets ones in place of the values.
  struct Target {
    Target(nb::handle array, const char* fill_bytes, bool right_aligned, bool marks)
        : rank(static_cast<size_t>(PyArray_NDIM(as_array(array)))),
          fill(fill_bytes, static_cast<size_t>(PyArray_ITEMSIZE(as_array(array)))),
          at_end(right_aligned),
          is_mask(marks) {
      std::copy_n(PyArray_DIMS(as_array(array)), rank, shape);
      steps[rank] = fill.size();
      for (size_t axis = rank; axis--;)
        steps[axis] = steps[axis + 1] * static_cast<u64>(shape[axis]);
      is_one_byte = fill.find_first_not_of(fill[0]) == fill.npos;
    }

    // Pads what `size` values leave free along the axis, and returns where the first goes.
    char* make_room(size_t axis, u64 size, char* to) const {
      const u64 used = size * steps[axis + 1], rest = steps[axis] - used;
      char* const padding = at_end ? to : to + used;
      if (is_one_byte) {
        std::memset(padding, fill[0], rest);
      } else if (rest) {
        for (u64 done = fill.copy(padding, rest); done < rest; done *= 2)
          std::memcpy(padding + done, padding, std::min(done, rest - done));
      }
      return at_end ? to + rest : to;
    }

    void place(const Part& part, const npy_intp* sizes, size_t axis, char* to) const {
      if (part.array) {
        const char* from = part.data;
        return copy(sizes + part.first_size, axis, from, to);
      }
      if (axis == rank) return void(*to = 1);
      to = make_room(axis, part.children.size(), to);
      for (const Part& child : part.children) {
        place(child, sizes, axis + 1, to);
        to += steps[axis + 1];
      }
    }

    void copy(const npy_intp* sizes, size_t axis, const char*& from, char* to) const {
      u64 bytes = steps[axis];
      if (axis < rank) {
        const auto size = static_cast<u64>(sizes[0]);
        to = make_room(axis, size, to);
        bytes = size * steps[axis + 1];
        if (!std::equal(shape + axis + 1, shape + rank, sizes + 1)) {
          for (u64 i = 0; i < size; ++i) copy(sizes + 1, axis + 1, from, to + i * steps[axis + 1]);
          return;
        }
      }
      if (is_mask) return void(std::memset(to, 1, bytes));
      std::memcpy(to, from, bytes);
      from += bytes;
    }

    const size_t rank;
    npy_intp shape[kMostDimensions];
    u64 steps[kMostDimensions + 1];  // the bytes of everything from that axis on
    const std::string_view fill;
    const bool at_end, is_mask;
    bool is_one_byte;
  };

  Part read(nb::handle value, size_t axis) {
    Part part;
    if (!PyArray_Check(value.ptr()) && nb::isinstance(value, ragged_type_)) {
      if (axis == shape_.size()) refuse_rank();
      const nb::tuple children(value);
      part.children.reserve(children.size());
      for (const nb::handle child : children) part.children.push_back(read(child, axis + 1));
      shape_[axis] = std::max(shape_[axis], static_cast<npy_intp>(children.size()));
      return part;
    }
    part.array = is_array_of(dtype_, value) && PyArray_IS_C_CONTIGUOUS(as_array(value))
                     ? nb::borrow(value)
                     : checked(PyArray_FromAny(
                           value.ptr(), reinterpret_cast<PyArray_Descr*>(dtype_.inc_ref().ptr()), 0,
                           0, NPY_ARRAY_C_CONTIGUOUS | NPY_ARRAY_FORCECAST, nullptr));
    PyArrayObject* const array = as_array(part.array);
    if (axis + static_cast<size_t>(PyArray_NDIM(array)) != shape_.size()) refuse_rank();
    part.data = PyArray_BYTES(array);
    part.first_size = sizes_.size();
    for (int own = 0; axis < shape_.size(); ++axis, ++own)
      shape_[axis] = std::max(shape_[axis], sizes_.emplace_back(PyArray_DIM(array, own)));
    return part;
  }

  [[noreturn]] static void refuse_rank() {
    fail(Fault::value, "an element of the Ragged does not have as many axes as its spec");
  }

  const nb::object dtype_, ragged_type_;
  std::vector<npy_intp> shape_;
  std::vector<npy_intp> sizes_;  // of the arrays, copied so that no thread can change them
  Part root_;
};

}  // namespace

void bind_ragged(nb::module_& module) {
  module.def("split_array", split_array, "values"_a, "shapes"_a, "starts"_a.none() = nb::none());
  module.def("offsets_along", offsets_along, "arrays"_a, "axis"_a);
  module.def("freeze", freeze_arrays, "arrays"_a);
  nb::class_<Padder>(module, "Padder")
      .def(nb::init<nb::handle, nb::handle, nb::handle, const std::vector<npy_intp>&>(), "ragged"_a,
           "ragged_type"_a, "dtype"_a, "least_shape"_a)
      .def("largest_shape", &Padder::largest_shape)
      .def("pad", &Padder::pad, "shape"_a, "mask_rank"_a, "fill"_a, "at_end"_a);
}

}  // namespace shmreplay
