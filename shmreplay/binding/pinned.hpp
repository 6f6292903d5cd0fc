// What the bindings that draw items share.
#pragma once

#include <cmath>

#include "binding/rows.hpp"

namespace shmreplay {

// Never released: the module outlives every call.
inline nb::handle replay_sample_type, sample_info_type;

inline size_t parse_count(nb::handle count) {
  if (PyFloat_Check(count.ptr()) && std::fmod(PyFloat_AS_DOUBLE(count.ptr()), 1) == 0)
    return parse_count(nb::int_(count));
  if (PyBool_Check(count.ptr()) || !PyIndex_Check(count.ptr())) {
    throw nb::type_error(
        text("the batch size must be an integer, not ", Py_TYPE(count.ptr())->tp_name).c_str());
  }
  const Py_ssize_t value = PyNumber_AsSsize_t(count.ptr(), nullptr);
  if (value == -1 && PyErr_Occurred()) throw nb::python_error();
  if (value < 1 || value > kMaxBatch) {
    fail(Fault::value, "the batch size must be from 1 to ", kMaxBatch, ", not ",
         nb::str(count).c_str());
  }
  return static_cast<size_t>(value);
}

class InfoArrays {
 public:
  explicit InfoArrays(size_t count)
      : arrays_{new_field<0, i64>(count), new_field<1, double>(count), new_field<2, i64>(count),
                new_field<3, double>(count), new_field<4, i32>(count)},
        infos{elements<i64>(arrays_[0]), elements<double>(arrays_[1]), elements<i64>(arrays_[2]),
              elements<double>(arrays_[3]), elements<i32>(arrays_[4])} {}

  nb::object of_batch(size_t count) const {
    const auto field = [&](size_t number) {
      const nb::object& array = arrays_[number];
      const auto size = static_cast<Py_ssize_t>(count);
      return PyArray_SIZE(as_array(array)) == size
                 ? array
                 : checked(PySequence_GetSlice(array.ptr(), 0, size));
    };
    return retype_tuple(sample_info_type,
                        nb::make_tuple(field(0), field(1), field(2), field(3), field(4)));
  }

  nb::object of_item(size_t i) const {
    const nb::object info = retype_tuple(
        sample_info_type, nb::make_tuple(infos.key[i], infos.probability[i], infos.table_size[i],
                                         infos.priority[i], infos.times_sampled[i]));
    PyObject_GC_UnTrack(info.ptr());  // numbers make no cycle
    return info;
  }

 private:
  template <int kNumber, class Element>
  static nb::object new_field(size_t count) {
    // Neither is ever released: the module outlives every call.
    static auto* const recent = new RecentArrays;
    static auto* const dtype = PyArray_DescrFromType(kTypeNumber<Element>);
    const auto size = static_cast<npy_intp>(count);
    return recent->make(reinterpret_cast<PyObject*>(dtype), &size, 1);
  }

  nb::object arrays_[5];

 public:
  const Infos infos;
};

// Items whose rows stay as they are for as long as this, or a view that it gave, exists.
struct Pinned {
  Pinned(SharedEngine shared, Purpose purpose, size_t most)
      : engine(std::move(shared)), pins(engine->index.leases, purpose), info(most) {}

  size_t count() const { return pins.rows().size(); }
  const u32* rows() const { return pins.rows().data(); }

  // The data of their batch.
  nb::object read(const RowPacker& packer) const {
    packer.check_fits_batches(*engine);
    Values values(packer, Lead::of(static_cast<npy_intp>(count())));
    nb::object data = values.allocate(packer.read_varying(*engine, pins.rows()));
    read_into(values.columns(), *engine, packer, pins.rows(), seed);
    return data;
  }

  const SharedEngine engine;
  Pins pins;
  InfoArrays info;
  u64 seed = 0;  // for the draw of goals
};

void bind_mixing(nb::module_& module);

}  // namespace shmreplay
