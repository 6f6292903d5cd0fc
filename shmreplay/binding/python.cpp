#include "binding/python.hpp"

namespace shmreplay {
namespace {

constexpr double kLongestTimeout = 1e9;  // seconds

void require_array(nb::handle array) {
  if (!PyArray_Check(array.ptr())) throw nb::type_error("expected a NumPy array");
}

double parse_number(nb::handle number, const char* what) {
  const double value = PyFloat_AsDouble(number.ptr());
  if (value == -1 && PyErr_Occurred()) {
    const bool overflow = PyErr_ExceptionMatches(PyExc_OverflowError);
    if (!overflow && !PyErr_ExceptionMatches(PyExc_TypeError)) throw nb::python_error();
    PyErr_Clear();
    if (overflow) fail(Fault::value, what, " is too large for a float");
    throw nb::type_error(
        text(what, " must be a number or None, not ", Py_TYPE(number.ptr())->tp_name).c_str());
  }
  return value;
}

}  // namespace

void check_leaf(nb::handle dtype, size_t rank) {
  if (!PyArray_DescrCheck(dtype.ptr()) ||
      PyDataType_REFCHK(reinterpret_cast<PyArray_Descr*>(dtype.ptr())) || rank > kMostDimensions) {
    fail(Fault::value, "shared memory cannot hold this leaf");
  }
}

nb::object make_array(nb::handle dtype, const npy_intp* shape, size_t rank, char* data,
                      nb::handle owner, bool writable) {
  auto* const descr = reinterpret_cast<PyArray_Descr*>(dtype.ptr());
  if (!data) {
    u64 bytes = static_cast<u64>(PyDataType_ELSIZE(descr));
    for (size_t axis = 0; axis < rank; ++axis) bytes *= static_cast<u64>(shape[axis]);
    if (bytes >= kLargeArrayBytes) return new_large_array(dtype, shape, rank);
  }
  dtype.inc_ref();  // NumPy takes a reference over
  nb::object array =
      checked(PyArray_NewFromDescr(&PyArray_Type, descr, static_cast<int>(rank), shape, nullptr,
                                   data, data && writable ? NPY_ARRAY_WRITEABLE : 0, nullptr));
  if (data && PyArray_SetBaseObject(as_array(array), owner.inc_ref().ptr()))
    throw nb::python_error();
  return array;
}

nb::object retype_tuple(nb::handle type, nb::handle tuple) {
  const nb::object arguments = checked(PyTuple_Pack(1, tuple.ptr()));
  return checked(
      PyTuple_Type.tp_new(reinterpret_cast<PyTypeObject*>(type.ptr()), arguments.ptr(), nullptr));
}

std::vector<i64> parse_keys(nb::handle array) {
  require_array(array);
  if (PyArray_SIZE(as_array(array)) == 0) return {};
  if (!PyArray_ISINTEGER(as_array(array))) {
    throw nb::type_error(
        text("keys must be integers below 2**63, as insert and a sample's info.key give them, not ",
             attribute_text(array, "dtype"))
            .c_str());
  }
  if (PyArray_ITEMSIZE(as_array(array)) < 8) {
    throw nb::type_error(
        text("keys need all 64 bits, and these are ", attribute_text(array, "dtype"),
             ", so they no longer name their items. JAX narrows integers to 32 bits unless "
             "jax_enable_x64 is set: keep batch.info.key in NumPy, outside jit and device_put")
            .c_str());
  }
  const std::vector<i64> keys =
      to_vector<i64>(checked(PyArray_FROMANY(array.ptr(), NPY_INT64, 0, 0, NPY_ARRAY_FORCECAST)));
  i64 sign_bits = 0;
  for (const i64 key : keys) sign_bits |= key;
  if (sign_bits < 0)
    fail(Fault::value,
         "keys lie between 0 and 2**63, as insert and sample give them; one of these does not");
  return keys;
}

std::vector<double> parse_priorities(nb::handle array) {
  require_array(array);
  if (!PyArray_CanCastSafely(PyArray_TYPE(as_array(array)), NPY_FLOAT64)) {
    throw nb::type_error(text("priorities must be real numbers that fit a float64, not ",
                              attribute_text(array, "dtype"))
                             .c_str());
  }
  return to_vector<double>(array);
}

void ParsedPriorities::parse(nb::handle priorities, size_t count) {
  if (!PyArray_Check(priorities.ptr()) || PyArray_NDIM(as_array(priorities)) == 0) {
    one_ = parse_number(priorities, "a priority");
    return;
  }
  many_ = parse_priorities(priorities);
  if (PyArray_NDIM(as_array(priorities)) != 1 || many_.size() != count) {
    fail(Fault::value, "priorities must be one number or have shape (", count, ",), not ",
         attribute_text(priorities, "shape"));
  }
}

i64 PythonCaller::parse_timeout(nb::handle timeout) {
  if (PyBool_Check(timeout.ptr()))
    throw nb::type_error("timeout must be seconds or None, not a bool");
  const double seconds = parse_number(timeout, "timeout");
  if (!(seconds >= 0))
    fail(Fault::value, "timeout must be at least 0 seconds, or None to wait; got ", seconds);
  return seconds > kLongestTimeout ? kForever : static_cast<i64>(seconds * kSecond);
}

void PythonCaller::check_signals() {
  take_gil();
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
  if (!while_waiting_.is_none()) while_waiting_();
}

void PythonCaller::warn(const std::string& message) {
  take_gil();
  nb::module_::import_("shmreplay.common.log").attr("logger")().attr("warning")("%s", message);
}

void set_python_error(const Error& error) {
  const auto ours = [](const char* name) {
    return nb::module_::import_("shmreplay.errors").attr(name);
  };
  nb::object type;
  switch (error.fault) {
    case Fault::value:
      type = nb::borrow(PyExc_ValueError);
      break;
    case Fault::order:
      type = nb::borrow(PyExc_RuntimeError);
      break;
    case Fault::system:
      type = nb::borrow(PyExc_OSError);
      break;
    case Fault::deadline:
      type = ours("DeadlineExceededError");
      break;
    case Fault::signature:
      type = ours("SignatureError");
      break;
    case Fault::finished:
      type = ours("TableFinishedError");
      break;
    case Fault::stopped:
      type = ours("ServerStoppedError");
      break;
    case Fault::out_of_space:
      type = ours("OutOfSpaceError");
      break;
  }
  if (!error.error_number) return PyErr_SetString(type.ptr(), error.what());
  PyErr_SetObject(type.ptr(), nb::make_tuple(error.error_number, error.what()).ptr());
}

void set_python_error(const std::exception_ptr& thrown) {
  try {
    nb::cpp_function([&] { std::rethrow_exception(thrown); })();  // for nanobind to translate
  } catch (nb::python_error& error) {
    error.restore();
  }
}

}  // namespace shmreplay
