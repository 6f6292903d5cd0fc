// From the numbers that users pass, in arrays, tensors and lists, to the bytes of a leaf.
//
// This is the one place that knows which numbers a bool, an integer or a usual float can hold. It
// raises nothing: data/values.py puts what is unusual into a usual form, or says what is wrong.
#pragma once

#include "binding/python.hpp"

namespace shmreplay {

// Stores a Python bool, int or float. False if it is none, or the type cannot hold it.
bool store_number(PyObject* number, int type_number, void* out);

// One value on its way to a dtype and a shape.
class Conversion {
 public:
  static constexpr npy_intp kAny = -1;

  // Sizes that are kAny are settled by the value.
  Conversion(nb::handle value, nb::handle dtype, npy_intp* shape, size_t rank);

  // False if the value is seen not to fit. Nothing else may be called then.
  explicit operator bool() const { return fits_; }
  // An array that has the bytes already, or null.
  nb::handle ready() const;
  u64 bytes() const;
  // False if some number, or the length of some list, does not fit.
  bool write(char* out) const { return write(value_, 0, out); }

 private:
  bool settle(nb::handle value, size_t axis);
  bool write(nb::handle value, size_t axis, char*& out) const;

  const nb::handle dtype_;
  PyArray_Descr* const descr_;
  npy_intp* const shape_;
  const size_t rank_;
  nb::object value_;
  bool fits_;
};

// The value as a C-contiguous array, or null.
nb::object converted_array(nb::handle value, nb::handle dtype, npy_intp* shape, size_t rank);

}  // namespace shmreplay
