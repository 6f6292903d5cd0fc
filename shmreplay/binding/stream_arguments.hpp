// Reading a stream's steps, flags and final observations.
#pragma once

#include <cmath>
#include <deque>

#include "binding/conversion.hpp"
#include "binding/row_packer.hpp"
#include "steps/stream_write.hpp"

namespace shmreplay {

// The elements of an array of exactly that type and those leading axes, or null.
template <class Element>
const Element* plain_elements(nb::handle object, int type_number, const Lead& lead) {
  if (!PyArray_CheckExact(object.ptr())) return nullptr;
  PyArrayObject* const array = as_array(object);
  const bool is_plain = PyArray_TYPE(array) == type_number && PyArray_ISCARRAY_RO(array) &&
                        PyArray_NDIM(array) == lead.rank &&
                        static_cast<size_t>(PyArray_SIZE(array)) == lead.count();
  return is_plain ? elements<Element>(object) : nullptr;
}

// A bool for each environment, or null unless they are plainly that.
inline const u8* plain_flags(nb::handle flags, const Lead& lead) {
  static constexpr u8 kFalse = 0, kTrue = 1;
  if (lead.rank == 0 && (PyBool_Check(flags.ptr()) || PyArray_IsScalar(flags.ptr(), Bool)))
    return PyObject_IsTrue(flags.ptr()) ? &kTrue : &kFalse;
  return plain_elements<u8>(flags, NPY_BOOL, lead);
}

// The same for flags in any usual form, such as tensors. `kept` keeps what they are converted to.
inline const u8* given_flags(nb::handle flags, Lead lead, nb::object& kept) {
  if (const u8* const plain = plain_flags(flags, lead)) return plain;
  kept = converted_array(flags, dtype_of(NPY_BOOL), lead.sizes, static_cast<size_t>(lead.rank));
  return kept ? elements<u8>(kept) : nullptr;
}

// The same, for flags that Python has converted. None gives null.
inline const u8* optional_flags(nb::handle flags, const Lead& lead) {
  if (flags.is_none()) return nullptr;
  const u8* const found = plain_flags(flags, lead);
  if (!found) fail(Fault::value, "flags must be an array of bool, with one for each step");
  return found;
}

// A caller's values together with their blobs. With `rows`, each leaf must fit such a row.
class ParsedSteps {
 public:
  ParsedSteps(const RowShape* rows, const RowPacker& packer, nb::handle nest, Lead lead,
              nb::handle blobs)
      : values_(packer, lead) {
    if (rows) packer.check_fits_rows(*rows);
    blobs = values_.read_rows(nest, blobs);
    if (!blobs.is_none()) blobs_ = parse_blobs(blobs, values_.lead.count(), pieces_);
  }
  // From Python's Payload.
  ParsedSteps(const RowShape* rows, nb::handle payload)
      : ParsedSteps(rows, nb::cast<const RowPacker&>(payload[0]), payload[1],
                    Lead::parse(payload[2]), payload[3]) {}

  Steps get() const {
    return {values_.columns(), blobs_.empty() ? nullptr : blobs_.data(), values_.lead.count()};
  }

 private:
  Values values_;
  std::vector<Blob> blobs_;
  std::vector<nb::object> pieces_;
};

// The final observations of a step, and the arrays that they point into.
class ParsedFinals {
 public:
  ParsedFinals(const RowShape* rows, const std::vector<u8>& events) : rows_(rows) {
    for (size_t number = 0; number < events.size(); ++number) {
      if (events[number] & kRestart) ended_.push_back(number);
    }
  }

  // From a Payload that has a whole row for each ended environment.
  void take_rows(nb::handle payload) {
    const Steps steps = parsed_.emplace_back(rows_, payload).get();
    if (steps.count != ended_.size()) fail(Fault::value, "wrong number of final rows");
    for (size_t i = 0; i < ended_.size(); ++i) finals_.push_back({steps, i, ended_[i]});
  }

  // From what the user gave: an observation for each environment, or a batch. False if one lacks.
  bool take_observations(const RowPacker& packer, nb::handle given, const Lead& lead) {
    const bool is_objects =
        PyArray_Check(given.ptr()) && PyArray_TYPE(as_array(given)) == NPY_OBJECT;
    if (given.is_none()) return false;
    if (lead.rank == 0 || !(is_objects || PyList_Check(given.ptr()))) {
      const ParsedSteps& batch = parsed_.emplace_back(rows_, packer, given, lead, Py_None);
      for (const size_t number : ended_) finals_.push_back({batch.get(), number, number});
      return true;
    }
    if (is_objects && PyArray_NDIM(as_array(given)) != 1) return false;
    if (nb::len(given) != lead.count()) return false;
    for (const size_t number : ended_) {
      const nb::object own = given[number];
      if (own.is_none()) return false;
      const ParsedSteps& parsed = parsed_.emplace_back(rows_, packer, own, Lead{}, Py_None);
      finals_.push_back({parsed.get(), 0, number});
    }
    return true;
  }

  const std::vector<FinalObservation>* get() const { return &finals_; }

 private:
  const RowShape* const rows_;
  std::vector<size_t> ended_;
  std::deque<ParsedSteps> parsed_;  // which must not move
  std::vector<FinalObservation> finals_;
};

}  // namespace shmreplay
