#include "binding/conversion.hpp"

#include <cmath>
#include <limits>

#include "binding/tensors.hpp"
#include "storage/moves.hpp"

namespace shmreplay {
namespace {

constexpr u64 kLongConversionBytes = 512 << 10;
constexpr i64 kExactInDouble = i64{1} << 53;

template <class To, class From>
[[gnu::always_inline]] inline To same_bits(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// A float16, which not every compiler has.
enum class Half : std::uint16_t {};

// False if that makes an infinity of a finite number. With no branch, the compiler uses vectors.
[[gnu::always_inline]] inline bool round_to_half(double number, Half& to) {
  constexpr i64 kLeastExponent = 1023 - 14, kInfinity = 0x7c00;
  const auto if_positive = [](i64 value) { return value & ~(value >> 63); };
  const i64 bits = same_bits<i64>(number), size = bits & std::numeric_limits<i64>::max();
  const i64 exponent = if_positive((size >> 52) - kLeastExponent);
  // Adding 2^42 times the number's power of two rounds it to 10 places, which are the sum's last.
  const auto large = same_bits<double>(static_cast<u64>(exponent + kLeastExponent + 42) << 52);
  const i64 rounded = (exponent << 10) + (same_bits<i64>(std::abs(number) + large) & 0xfff);
  const i64 capped = rounded - if_positive(rounded - kInfinity);
  const i64 nan_bit = ((i64{0x7ff} << 52) - size) >> 63 & 0x200;
  to = static_cast<Half>((bits >> 48 & 0x8000) | capped | nan_bit);
  return (rounded < kInfinity) | (size >> 52 == 0x7ff);
}

// Rounds floats from 0 to 1 to the nearest of 256 levels. False if one is NaN or out of that range.
SHMREPLAY_VECTORISED_ARITHMETIC bool round_to_levels(const float* __restrict from,
                                                     u8* __restrict to, size_t count) {
  constexpr float kSlack = 1e-5f;  // resizing a white image gives values such as 1.0000004
  u32 farthest = 0;                // from 0.5, as bits, which put NaN above all numbers
  for (size_t i = 0; i < count; ++i) {
    farthest = std::max(farthest, same_bits<u32>(std::abs(from[i] - 0.5f)));
    to[i] = static_cast<u8>(same_bits<u32>(from[i] * 255 + 0x1.8p23f));  // its last bit is worth 1
  }
  return farthest <= same_bits<u32>(0.5f + kSlack);
}

// The rule: a number may be rounded to a float, and may change in no other way.
template <class To, class From>
[[gnu::always_inline]] inline bool cast_number(From from, To& to) {
  using Limits = std::numeric_limits<To>;
  if constexpr (std::is_same_v<To, bool>) {
    to = from == From{1};
    return to | (from == From{0});
  } else if constexpr (std::is_same_v<To, Half>) {
    const auto number = static_cast<double>(from);
    if (std::is_same_v<From, long double> && std::isinf(number) != std::isinf(from)) return false;
    return round_to_half(number, to);
  } else if constexpr (std::is_floating_point_v<To>) {
    to = static_cast<To>(from);
    if constexpr (std::is_floating_point_v<From>) return std::isinf(to) == std::isinf(from);
    return true;
  } else if constexpr (std::is_floating_point_v<From>) {
    // Both bounds are powers of two, and so exact.
    const bool inside = from >= static_cast<From>(Limits::min()) &&
                        from < 2 * static_cast<From>(Limits::max() / 2 + 1);
    to = static_cast<To>(inside ? from : 0);
    return inside & (static_cast<From>(to) == from);
  } else {
    to = static_cast<To>(from);
    return (static_cast<From>(to) == from) & ((to > 0) == (from > 0));
  }
}

// Returns visit(a zero of that type), or false for any type but the usual ones.
template <class Visit>
[[gnu::always_inline]] inline bool with_usual_type(int type_number, Visit visit) {
  switch (type_number) {
    case NPY_FLOAT32:
      return visit(float{});
    case NPY_FLOAT64:
      return visit(double{});
    case NPY_BOOL:
      return visit(bool{});
    case NPY_UINT8:
      return visit(u8{});
    case NPY_INT32:
      return visit(i32{});
    case NPY_INT64:
      return visit(i64{});
    default:
      return false;
  }
}

// The same for the types of arrays that are cast. Python widens any other to one of these.
template <class Visit>
[[gnu::always_inline]] inline bool with_source_type(int type_number, Visit visit) {
  if (type_number == NPY_UINT64 || type_number == NPY_ULONGLONG) return visit(u64{});
  if (type_number == NPY_LONGLONG) return visit(i64{});
  if (type_number == NPY_LONGDOUBLE) return visit(0.0L);
  return with_usual_type(type_number, visit);
}

// The same for the types that are cast to.
template <class Visit>
[[gnu::always_inline]] inline bool with_number_type(int type_number, Visit visit) {
  switch (type_number) {
    case NPY_INT8:
      return visit(std::int8_t{});
    case NPY_INT16:
      return visit(std::int16_t{});
    case NPY_UINT16:
      return visit(std::uint16_t{});
    case NPY_UINT32:
      return visit(u32{});
    case NPY_UINT64:
    case NPY_ULONGLONG:
      return visit(u64{});
    case NPY_LONGLONG:
      return visit(i64{});
    case NPY_FLOAT16:
      return visit(Half{});
    default:
      return with_usual_type(type_number, visit);
  }
}

// An array's layout with as few axes as it can have, the innermost first. It has at least two.
struct Strided {
  explicit Strided(PyArrayObject* array) : data(static_cast<char*>(PyArray_DATA(array))) {
    sizes[0] = 1;
    strides[0] = PyArray_ITEMSIZE(array);
    for (int axis = PyArray_NDIM(array); axis-- > 0;) {
      const npy_intp size = PyArray_DIM(array, axis), stride = PyArray_STRIDE(array, axis);
      if (size == 1) continue;
      if (stride == sizes[rank - 1] * strides[rank - 1]) {
        sizes[rank - 1] *= size;
      } else {
        sizes[rank] = size;
        strides[rank++] = stride;
      }
    }
    for (; rank < 2; ++rank) sizes[rank] = 1, strides[rank] = 0;
  }

  // Calls line(first byte) for each line of sizes[1] runs, in C order. A run is sizes[0]
  // neighbouring elements.
  template <class Line>
  [[gnu::always_inline]] void for_each_line(Line line) const {
    npy_intp places[kMostDimensions + 1];
    std::fill_n(places, rank, 0);
    for (const char* first = data;;) {
      line(first);
      size_t axis = 2;
      for (; axis < rank && ++places[axis] == sizes[axis]; ++axis) {
        first -= (sizes[axis] - 1) * strides[axis];
        places[axis] = 0;
      }
      if (axis == rank) return;
      first += strides[axis];
    }
  }

  const char* data;
  size_t rank = 1;
  npy_intp sizes[kMostDimensions + 1], strides[kMostDimensions + 1];
};

// With a constant step, as between the pixels of one colour, the compiler uses vectors.
template <class Unit, npy_intp kStep>
SHMREPLAY_VECTORISED void copy_every(const char* __restrict from, npy_intp count,
                                     char* __restrict to) {
  for (npy_intp i = 0; i < count; ++i)
    std::memcpy(to + i * npy_intp{sizeof(Unit)}, from + i * kStep * npy_intp{sizeof(Unit)},
                sizeof(Unit));
}

template <class Unit>
auto copy_every_for(npy_intp stride) {
  constexpr npy_intp kBytes = sizeof(Unit);
  return stride == 2 * kBytes   ? copy_every<Unit, 2>
         : stride == 3 * kBytes ? copy_every<Unit, 3>
         : stride == 4 * kBytes ? copy_every<Unit, 4>
                                : nullptr;
}

void copy_strided(const Strided& from, char* out) {
  constexpr npy_intp kLongLine = 32;
  const npy_intp bytes = from.sizes[0] * from.strides[0];
  const npy_intp count = from.sizes[1], stride = from.strides[1];
  const auto copy_line = count < kLongLine ? nullptr
                         : bytes == 1      ? copy_every_for<u8>(stride)
                         : bytes == 4      ? copy_every_for<u32>(stride)
                                           : nullptr;
  if (copy_line) {
    return from.for_each_line(
        [&](const char* line) { copy_line(line, count, std::exchange(out, out + count * bytes)); });
  }
  with_copy_for(static_cast<u64>(bytes), [&](auto copy) {
    from.for_each_line([=, to = out](const char* line) mutable {
#pragma GCC unroll 4
      for (npy_intp i = 0; i < count; ++i, to += bytes)
        copy(to, line + i * stride, static_cast<u64>(bytes));
    });
  });
}

template <class To, class From>
[[gnu::always_inline]] inline bool cast_run(const char* run, size_t count, To* __restrict to) {
  // A NumPy bool may be any byte.
  const auto* const from =
      reinterpret_cast<const std::conditional_t<std::is_same_v<From, bool>, u8, From>*>(run);
  // As wide as the numbers, so that the vectors of a loop need no packing.
  std::conditional_t<sizeof(From) == 8, u64, std::conditional_t<sizeof(From) == 4, u32, u8>> lost{};
  for (size_t i = 0; i < count; ++i) lost |= !cast_number(static_cast<From>(from[i]), to[i]);
  return !lost;
}

// Many environments observe in float64, so narrowing floats has the widest vectors.
template <class To, class From>
SHMREPLAY_VECTORISED_ARITHMETIC bool narrow_run(const char* run, size_t count, To* __restrict to) {
  if constexpr (std::is_same_v<To, float>) {
    // A finite result fits, which is quicker to see.
    u32 largest = 0;
#pragma GCC unroll 2
    for (size_t i = 0; i < count; ++i) {
      to[i] = static_cast<float>(reinterpret_cast<const From*>(run)[i]);
      largest = std::max(largest, same_bits<u32>(to[i]) << 1);
    }
    if (largest < 0xff000000) return true;
  }
  return cast_run<To, From>(run, count, to);
}

template <class To, class From>
[[gnu::noinline]] bool cast_strided(const Strided& from, To* out) {
  constexpr bool kNarrows = (std::is_same_v<From, double> && std::is_same_v<To, float>) ||
                            (std::is_floating_point_v<From> && std::is_same_v<To, Half>);
  const auto count = static_cast<size_t>(from.sizes[0]);
  bool fits = true;
  from.for_each_line([&](const char* run) {
    for (npy_intp i = 0; i < from.sizes[1]; ++i, run += from.strides[1], out += count) {
      if constexpr (kNarrows) {
        fits &= count >= 8 ? narrow_run<To, From>(run, count, out)
                           : cast_run<To, From>(run, count, out);
      } else {
        fits &= cast_run<To, From>(run, count, out);
      }
    }
  });
  return fits;
}

bool write_array(nb::handle given, nb::handle dtype, u64 bytes, char* out) {
  PyArrayObject* const array = as_array(given);
  if (!bytes) return false;
  const Strided from(array);
  const bool is_same = is_array_of(dtype, given), is_native = PyArray_ISBEHAVED_RO(array);
  const int from_type = PyArray_TYPE(array);
  PythonCaller caller;
  if (bytes >= kLongConversionBytes) caller.let_threads_run();
  if (is_same) return copy_strided(from, out), true;
  const auto cast_from = [&](auto number) {
    return with_number_type(reinterpret_cast<PyArray_Descr*>(dtype.ptr())->type_num, [&](auto to) {
      return cast_strided<decltype(to), decltype(number)>(from,
                                                          reinterpret_cast<decltype(to)*>(out));
    });
  };
  return is_native && with_source_type(from_type, cast_from);
}

bool is_plain_list(nb::handle value) {
  return PyList_CheckExact(value.ptr()) || PyTuple_CheckExact(value.ptr());
}

bool is_python_number(nb::handle value) {
  return PyLong_Check(value.ptr()) || PyFloat_Check(value.ptr());
}

template <class To>
[[gnu::always_inline]] inline bool cast_object(PyObject* number, To& to) {
  if (PyFloat_CheckExact(number)) return cast_number(PyFloat_AS_DOUBLE(number), to);
  if (!PyLong_Check(number))
    return PyFloat_Check(number) && cast_number(PyFloat_AS_DOUBLE(number), to);
  int overflow;
  const i64 integer = PyLong_AsLongLongAndOverflow(number, &overflow);
  // In a list with a float, NumPy would round such an integer twice.
  if (std::is_same_v<To, float> && (integer > kExactInDouble || integer < -kExactInDouble))
    return false;
  return !overflow && cast_number(integer, to);
}

}  // namespace

bool store_number(PyObject* number, int type_number, void* out) {
  return with_number_type(type_number, [&](auto to) {
    return cast_object(number, to) && std::memcpy(out, &to, sizeof to);
  });
}

Conversion::Conversion(nb::handle value, nb::handle dtype, npy_intp* shape, size_t rank)
    : dtype_(dtype),
      descr_(reinterpret_cast<PyArray_Descr*>(dtype.ptr())),
      shape_(shape),
      rank_(rank) {
  const bool is_own =
      PyArray_CheckExact(value.ptr()) || is_plain_list(value) || is_python_number(value);
  value_ = is_own ? nb::borrow(value) : read_foreign(value, descr_);
  fits_ = value_ && PyArray_ISNBO(descr_->byteorder) && settle(value_, 0);
}

// Follows the first element of each list, so that no memory is asked for a shape that is wrong.
bool Conversion::settle(nb::handle value, size_t axis) {
  const auto agrees = [this](size_t at, npy_intp size) {
    if (shape_[at] == kAny) shape_[at] = size;
    return shape_[at] == size;
  };
  if (PyArray_CheckExact(value.ptr())) {
    if (axis + static_cast<size_t>(PyArray_NDIM(as_array(value))) != rank_) return false;
    for (size_t at = axis; at < rank_; ++at) {
      if (!agrees(at, PyArray_DIMS(as_array(value))[at - axis])) return false;
    }
    return true;
  }
  if (is_plain_list(value)) {
    const Py_ssize_t size = PySequence_Fast_GET_SIZE(value.ptr());
    return axis < rank_ && size && agrees(axis, size) &&
           settle(nb::borrow(PySequence_Fast_ITEMS(value.ptr())[0]), axis + 1);
  }
  if (is_python_number(value)) return axis == rank_;
  const nb::object array = read_foreign(value, descr_);
  return array && PyArray_CheckExact(array.ptr()) && settle(array, axis);
}

nb::handle Conversion::ready() const {
  const bool is_ready = is_array_of(dtype_, value_) && PyArray_IS_C_CONTIGUOUS(as_array(value_));
  return is_ready ? nb::handle(value_) : nb::handle();
}

u64 Conversion::bytes() const {
  u64 bytes = static_cast<u64>(PyDataType_ELSIZE(descr_));
  for (size_t axis = 0; axis < rank_; ++axis) {
    if (__builtin_mul_overflow(bytes, static_cast<u64>(shape_[axis]), &bytes)) return ~u64{0};
  }
  return bytes;
}

bool Conversion::write(nb::handle value, size_t axis, char*& out) const {
  const auto element_bytes = static_cast<u64>(PyDataType_ELSIZE(descr_));
  if (PyArray_CheckExact(value.ptr())) {
    PyArrayObject* const array = as_array(value);
    const npy_intp* const sizes = PyArray_DIMS(array);
    if (!std::equal(shape_ + axis, shape_ + rank_, sizes, sizes + PyArray_NDIM(array)))
      return false;
    u64 bytes = element_bytes;
    for (size_t at = axis; at < rank_; ++at) bytes *= static_cast<u64>(shape_[at]);
    return write_array(value, dtype_, bytes, std::exchange(out, out + bytes));
  }
  if (is_python_number(value)) {
    return axis == rank_ &&
           store_number(value.ptr(), descr_->type_num, std::exchange(out, out + element_bytes));
  }
  if (!is_plain_list(value)) {
    const nb::object array = read_foreign(value, descr_);
    return array && PyArray_CheckExact(array.ptr()) && write(array, axis, out);
  }
  if (axis == rank_ || PySequence_Fast_GET_SIZE(value.ptr()) != shape_[axis]) return false;
  const npy_intp size = shape_[axis];
  npy_intp done = 0;
  if (axis + 1 == rank_) {
    with_number_type(descr_->type_num, [&](auto zero) {
      PyObject* const* const numbers = PySequence_Fast_ITEMS(value.ptr());
      auto* const to = reinterpret_cast<decltype(zero)*>(out);
      npy_intp i = 0;
      while (i < size && cast_object(numbers[i], to[i])) ++i;
      done = i;
      return true;
    });
    out += static_cast<u64>(done) * element_bytes;
  }
  for (; done < size; ++done) {
    // Other threads may have run meanwhile.
    if (PySequence_Fast_GET_SIZE(value.ptr()) != size) return false;
    if (!write(nb::borrow(PySequence_Fast_ITEMS(value.ptr())[done]), axis + 1, out)) return false;
  }
  return true;
}

nb::object converted_array(nb::handle value, nb::handle dtype, npy_intp* shape, size_t rank) {
  const Conversion conversion(value, dtype, shape, rank);
  if (!conversion) return {};
  if (const nb::handle ready = conversion.ready()) return nb::borrow(ready);
  nb::object array = make_array(dtype, shape, rank, nullptr, {}, true);
  return conversion.write(elements<char>(array)) ? array : nb::object();
}

void bind_conversion(nb::module_& module) {
  module.def(
      "convert",
      [](nb::handle value, nb::handle dtype, const nb::tuple& sizes) {
        if (sizes.size() > kMostDimensions) return nb::object(nb::none());
        check_leaf(dtype, sizes.size());
        npy_intp shape[kMostDimensions], *next = shape;
        for (const nb::handle size : sizes)
          *next++ = size.is_none() ? Conversion::kAny : nb::cast<npy_intp>(size);
        const nb::object array = converted_array(value, dtype, shape, sizes.size());
        return array ? array : nb::none();
      },
      "value"_a.none(), "dtype"_a, "shape"_a);
  module.def("to_levels", [](nb::handle image) {
    const nb::object floats =
        checked(PyArray_FROMANY(image.ptr(), NPY_FLOAT32, 0, 0, NPY_ARRAY_CARRAY_RO));
    PyArrayObject* const array = as_array(floats);
    const nb::object levels =
        checked(PyArray_SimpleNew(PyArray_NDIM(array), PyArray_DIMS(array), NPY_UINT8));
    const auto count = static_cast<size_t>(PyArray_SIZE(array));
    PythonCaller caller;
    if (count * sizeof(float) >= kLongConversionBytes) caller.let_threads_run();
    const bool fits = round_to_levels(elements<float>(floats), elements<u8>(levels), count);
    caller.take_gil();
    return fits ? levels : nb::none();
  });
}

}  // namespace shmreplay
