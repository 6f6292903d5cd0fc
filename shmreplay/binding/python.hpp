// What every binding needs: NumPy's C API, the GIL, and the conversion of plain arguments.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#define NPY_NO_DEPRECATED_API NPY_1_23_API_VERSION
#define NPY_TARGET_VERSION NPY_1_23_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL shmreplay_numpy_api
#ifndef SHMREPLAY_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include <optional>

#include "common/large_vectors.hpp"
#include "engine/engine.hpp"

namespace shmreplay {

namespace nb = nanobind;
using namespace nb::literals;

using SharedEngine = std::shared_ptr<Engine>;

inline nb::object checked(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

inline PyArrayObject* as_array(nb::handle object) {
  return reinterpret_cast<PyArrayObject*>(object.ptr());
}

template <class Element>
Element* elements(nb::handle array) {
  return static_cast<Element*>(PyArray_DATA(as_array(array)));
}

template <class Element>
constexpr int kTypeNumber = std::is_same_v<Element, double>  ? NPY_FLOAT64
                            : std::is_same_v<Element, float> ? NPY_FLOAT32
                            : std::is_same_v<Element, i64>   ? NPY_INT64
                            : std::is_same_v<Element, u64>   ? NPY_UINT64
                            : std::is_same_v<Element, i32>   ? NPY_INT32
                            : std::is_same_v<Element, u32>   ? NPY_UINT32
                                                             : NPY_UINT8;

inline nb::object dtype_of(int type_number) {
  return checked(reinterpret_cast<PyObject*>(PyArray_DescrFromType(type_number)));
}

// From this size on, a new array reuses the memory of one that was dropped: see batch_memory.cpp.
constexpr u64 kLargeArrayBytes = 256 << 10;
nb::object new_large_array(nb::handle dtype, const npy_intp* shape, size_t rank);

template <class Element, class... Sizes>
nb::object new_array(Sizes... sizes) {
  const npy_intp shape[] = {static_cast<npy_intp>(sizes)...};
  if ((sizeof(Element) * ... * static_cast<u64>(sizes)) >= kLargeArrayBytes)
    return new_large_array(dtype_of(kTypeNumber<Element>), shape, sizeof...(sizes));
  return checked(PyArray_SimpleNew(sizeof...(sizes), shape, kTypeNumber<Element>));
}

template <class Element>
nb::object to_array(const Element* values, size_t count) {
  nb::object array = new_array<Element>(count);
  std::copy_n(values, count, elements<Element>(array));
  return array;
}

template <class Element>
nb::object to_array(const std::vector<Element>& values) {
  return to_array(values.data(), values.size());
}

// The elements of an array that casts safely, copied so that no thread can change them once
// checked.
template <class Element>
std::vector<Element> to_vector(nb::handle object) {
  const nb::object array =
      checked(PyArray_FROMANY(object.ptr(), kTypeNumber<Element>, 0, 0, NPY_ARRAY_CARRAY_RO));
  const Element* const first = elements<Element>(array);
  const size_t count = static_cast<size_t>(PyArray_SIZE(as_array(array)));
  std::vector<Element> values;
  reserve_large(values, count);
  values.assign(first, first + count);
  return values;
}

constexpr size_t kMostDimensions = 32;  // NumPy 1.26's

// Throws unless plain bytes can stand for arrays of that dtype and rank.
void check_leaf(nb::handle dtype, size_t rank);

// A new array, or with `data` a view that keeps `owner` alive.
nb::object make_array(nb::handle dtype, const npy_intp* shape, size_t rank, char* data,
                      nb::handle owner, bool writable);

// Gives the small arrays of earlier batches out again, once nothing else refers to them. Making and
// freeing them would be a third of a small sample. The GIL guards it.
class RecentArrays {
 public:
  nb::object make(nb::handle dtype, const npy_intp* shape, size_t rank);

 private:
  nb::object kept_[2];  // a loop still holds one batch as it asks for the next
};

inline bool is_array_of(nb::handle dtype, nb::handle value) {
  if (!PyArray_CheckExact(value.ptr())) return false;
  auto* const wanted = reinterpret_cast<PyArray_Descr*>(dtype.ptr());
  PyArray_Descr* const given = PyArray_DESCR(as_array(value));
  return given == wanted || (given->kind == wanted->kind && PyArray_EquivTypes(given, wanted));
}

inline std::string attribute_text(nb::handle object, const char* name) {
  return nb::cast<std::string>(checked(PyObject_Str(nb::getattr(object, name).ptr())));
}

// An instance of a tuple subclass, such as a namedtuple, without running its Python constructor.
nb::object retype_tuple(nb::handle type, nb::handle tuple);

// Each takes a NumPy array, and names what is wrong with it.
std::vector<i64> parse_keys(nb::handle array);
std::vector<double> parse_priorities(nb::handle array);

// None, one number, or an array of `count` numbers.
class ParsedPriorities {
 public:
  ParsedPriorities(nb::handle priorities, size_t count) : given_(!priorities.is_none()) {
    if (given_) parse(priorities, count);
  }
  Priorities get() const {
    return !given_         ? Priorities{}
           : many_.empty() ? Priorities{&one_, 0}
                           : Priorities{many_.data(), 1};
  }
  void check(const Engine& engine, size_t count) const { engine.index.check(get(), count); }

 private:
  void parse(nb::handle priorities, size_t count);

  bool given_;
  double one_ = 1;
  std::vector<double> many_;
};

// Takes the GIL back, if it gave it up, when it is destroyed. So declare it after every local that
// owns a Python object.
class PythonCaller final : public Caller {
 public:
  // Signals reach the main thread only. Another thread's wait ends when `while_waiting` raises.
  explicit PythonCaller(nb::handle timeout, nb::handle while_waiting = Py_None)
      : Caller(timeout.is_none() ? kForever : parse_timeout(timeout)),
        while_waiting_(while_waiting) {}
  PythonCaller() : Caller(kForever) {}
  ~PythonCaller() { take_gil(); }

  void let_threads_run() override {
    if (!thread_) thread_ = PyEval_SaveThread();
  }
  void check_signals() override;
  void warn(const std::string& message) override;
  void take_gil() {
    if (thread_) PyEval_RestoreThread(std::exchange(thread_, nullptr));
  }

 private:
  static i64 parse_timeout(nb::handle timeout);

  const nb::handle while_waiting_ = Py_None;
  PyThreadState* thread_ = nullptr;
};

// A handle's random numbers. A forked child draws its own.
class HandleRandom {
 public:
  explicit HandleRandom(u64 seed) : random_(seed), batch_seeds_(~seed) {}

  Random& get() {
    if (generation_ != fork_generation) *this = HandleRandom(system_random_bits());
    return random_;
  }
  // For what a batch draws without the table's lock. The GIL guards these.
  u64 batch_seed() {
    get();
    return batch_seeds_.bits();
  }

 private:
  Random random_, batch_seeds_;
  u32 generation_ = fork_generation;
};

// Sets the Python exception that stands for the error.
void set_python_error(const Error& error);
// The same for any exception, in a function that nanobind does not wrap.
void set_python_error(const std::exception_ptr& thrown);

// Calls write(caller), and returns keys_so_far(). If it throws, those are the exception's `keys`.
template <class Write, class Keys>
nb::object keys_of(nb::handle timeout, nb::handle while_waiting, Write write, Keys keys_so_far) {
  try {
    try {
      PythonCaller caller(timeout, while_waiting);
      write(caller);
    } catch (const Error& error) {
      set_python_error(error);
      throw nb::python_error();
    }
  } catch (const nb::python_error& error) {
    nb::setattr(error.value(), "keys", keys_so_far());
    throw;
  }
  return keys_so_far();
}

void bind_structures(nb::module_& module);
void bind_batch_memory(nb::module_& module);
void bind_conversion(nb::module_& module);
void bind_tensors(nb::module_& module);
void bind_blobs(nb::module_& module);
void bind_ragged(nb::module_& module);
void bind_row_packer(nb::module_& module);
nb::class_<Engine> bind_engine(nb::module_& module);
void bind_status(nb::class_<Engine>& engine);
void bind_writing(nb::module_& module, nb::class_<Engine>& engine);
void bind_streams(nb::module_& module);
void bind_sampling(nb::module_& module, nb::class_<Engine>& engine);
void bind_rows(nb::class_<Engine>& engine);
void bind_compression(nb::module_& module, nb::class_<Engine>& engine);
void bind_claims(nb::module_& module, nb::class_<Engine>& engine);
void bind_snapshots(nb::module_& module);
void bind_transport(nb::module_& module, nb::class_<Engine>& engine);

}  // namespace shmreplay
