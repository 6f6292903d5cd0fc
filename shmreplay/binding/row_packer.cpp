#include "binding/row_packer.hpp"

#include "binding/conversion.hpp"
#include "binding/tensors.hpp"

namespace shmreplay {
namespace {

// From a Plan of data/plans.py.
Plan parse_plan(nb::handle given) {
  Plan plan;
  plan.goals = nb::cast<std::vector<double>>(given.attr("goals"));
  plan.n_step = nb::cast<u32>(given.attr("n_step"));
  plan.discount = nb::cast<double>(given.attr("discount"));
  plan.reads_single_rewards = nb::cast<bool>(given.attr("reads_single_rewards"));
  for (const nb::handle pair : given.attr("selections")) {
    const nb::object each = pair[0];
    plan.selections.emplace_back(
        nb::cast<Origin>(each.attr("origin")), nb::cast<std::vector<i32>>(each.attr("offsets")),
        nb::cast<Pick>(each.attr("pick")), nb::cast<bool>(each.attr("zero_padding")),
        nb::cast<u32>(each.attr("frames")), nb::cast<u32>(pair[1]));
  }
  for (const nb::handle each : given.attr("outputs"))
    plan.outputs.push_back(
        {nb::cast<Reading>(each[0]), nb::cast<u32>(each[1]), nb::cast<u64>(each[2])});
  return plan;
}

}  // namespace

Lead Lead::parse(nb::handle sizes) {
  Lead lead;
  for (const nb::handle size : sizes) {
    if (lead.rank == kMostAxes) fail(Fault::value, "too many leading axes");
    lead.sizes[lead.rank++] = size.is_none() ? kAny : nb::cast<npy_intp>(size);
  }
  return lead;
}

nb::object Lead::to_tuple() const {
  nb::list list;
  for (int axis = 0; axis < rank; ++axis)
    list.append(sizes[axis] == kAny ? nb::none() : nb::cast(sizes[axis]));
  return nb::tuple(list);
}

VaryingLeaves::VaryingLeaves(nb::handle given)
    : blob_packer(given.attr("packer")),
      convert(given.attr("convert")),
      split(given.attr("split")),
      finish(given.attr("finish")),
      join(given.attr("join")),
      packer(nb::cast<const BlobPacker&>(blob_packer)),
      wanted(nb::cast<std::vector<size_t>>(given.attr("wanted"))) {}

RowPacker::RowPacker(nb::handle structure, nb::list leaf_list, nb::object flatten_nest,
                     nb::object coerce_leaf, nb::handle reads, nb::handle varying_leaves)
    : Structure(structure), flatten(std::move(flatten_nest)), coerce(std::move(coerce_leaf)) {
  for (const nb::handle entry : leaf_list) {
    Leaf leaf{nb::borrow(entry[0]), nb::cast<std::vector<npy_intp>>(entry[1]),
              nb::cast<u64>(entry[2]), 0};
    check_leaf(leaf.dtype, leaf.shape.size() + Lead::kMostAxes);
    leaf.bytes = nb::cast<u64>(leaf.dtype.attr("itemsize"));
    for (const npy_intp size : leaf.shape) leaf.bytes *= static_cast<u64>(size);
    if (leaf.offset >= kPacked) {
      packed_end_ = std::max(packed_end_, leaf.offset - kPacked + 1);
    } else {
      end_ = std::max(end_, leaf.offset + leaf.bytes);
    }
    columns_.push_back({leaf.offset, leaf.bytes, nullptr});
    leaves.push_back(std::move(leaf));
  }
  if (!varying_leaves.is_none()) varying.emplace(varying_leaves);
  if (varying ? leaf_count() <= leaves.size() : leaf_count() != leaves.size())
    fail(Fault::value, "the structure does not match its leaves");
  if (!reads.is_none()) plan = parse_plan(reads);
}

nb::object RowPacker::array(size_t number, const Lead& lead, char* data, nb::handle owner,
                            bool writable) const {
  const Leaf& leaf = leaves[number];
  npy_intp shape[kMostDimensions];
  const npy_intp* const end =
      std::copy(leaf.shape.begin(), leaf.shape.end(), std::copy_n(lead.sizes, lead.rank, shape));
  const auto rank = static_cast<size_t>(end - shape);
  if (!data && number < std::size(recent_)) return recent_[number].make(leaf.dtype, shape, rank);
  return make_array(leaf.dtype, shape, rank, data, owner, writable);
}

Values::Values(const RowPacker& packer, Lead leading_axes) : lead(leading_axes), packer_(packer) {
  if (packer.leaf_count() <= kInline) return;
  more_columns_.resize(packer.leaves.size());
  more_given_.resize(packer.leaf_count());
  columns_ = more_columns_.data();
  given_ = more_given_.data();
}

void Values::point(size_t leaf, void* values) {
  columns_[leaf] = {packer_.leaves[leaf].offset, packer_.leaves[leaf].bytes,
                    static_cast<char*>(values)};
}

bool Values::has_shape(size_t number, PyArrayObject* array) {
  const std::vector<npy_intp>& shape = packer_.leaves[number].shape;
  const npy_intp* const sizes = PyArray_DIMS(array);
  if (PyArray_NDIM(array) != lead.rank + static_cast<int>(shape.size())) return false;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] != sizes[static_cast<size_t>(lead.rank) + axis]) return false;
  }
  for (int axis = 0; axis < lead.rank; ++axis) {
    if (lead.sizes[axis] == Lead::kAny) lead.sizes[axis] = sizes[axis];
    if (lead.sizes[axis] != sizes[axis]) return false;
  }
  return PyArray_IS_C_CONTIGUOUS(array);
}

bool Values::take_array(size_t leaf) {
  const nb::handle object = given_[leaf].object;
  if (!is_array_of(packer_.leaves[leaf].dtype, object) || !has_shape(leaf, as_array(object)))
    return false;
  point(leaf, PyArray_DATA(as_array(object)));
  return true;
}

bool Values::convert(size_t number) {
  const RowPacker::Leaf& leaf = packer_.leaves[number];
  npy_intp shape[kMostDimensions];
  const npy_intp* const end =
      std::copy(leaf.shape.begin(), leaf.shape.end(), std::copy_n(lead.sizes, lead.rank, shape));
  const auto rank = static_cast<size_t>(end - shape);
  const Conversion conversion(given_[number].object, leaf.dtype, shape, rank);
  if (!conversion || conversion.bytes() > NPY_MAX_INTP / 2) return false;
  nb::object array = nb::borrow(conversion.ready());
  char* bytes = scratch_ + scratch_used_;
  if (array) {
    bytes = elements<char>(array);
  } else {
    if (conversion.bytes() <= sizeof scratch_ - scratch_used_) {
      scratch_used_ += round_up(conversion.bytes(), alignof(std::max_align_t));
    } else {
      // Wide vectors are stored faster at the start of a cache line.
      array = new_array<u8>(conversion.bytes() + kCacheLine);
      bytes = elements<char>(array) + -reinterpret_cast<u64>(elements<char>(array)) % kCacheLine;
    }
    if (!conversion.write(bytes)) return false;
  }
  std::copy_n(shape, lead.rank, lead.sizes);
  if (array) given_[number].object = std::move(array);
  point(number, bytes);
  return true;
}

bool Values::take_scalar(size_t number) {
  const RowPacker::Leaf& leaf = packer_.leaves[number];
  const int type_number = leaf.descr()->type_num;
  if (lead.rank || !leaf.shape.empty() || leaf.bytes > sizeof(u64) ||
      !PyTypeNum_ISNUMBER(type_number))
    return false;
  PyObject* const value = given_[number].object.ptr();
  u64& scalar = given_[number].scalar;
  point(number, &scalar);
  if (Py_TYPE(value) == leaf.descr()->typeobj) {
    PyArray_ScalarAsCtype(value, &scalar);
    return true;
  }
  return store_number(value, type_number, &scalar);
}

bool Values::walk(nb::handle nest) {
  const auto note = [this](size_t leaf, PyObject* value) {
    given_[leaf].object = nb::borrow(value);
  };
  return packer_.walk(nest.ptr(), note);
}

void Values::flatten_in_python(nb::handle nest) {
  const nb::object found = packer_.flatten(nest);
  for (size_t leaf = 0; leaf < packer_.leaf_count(); ++leaf) given_[leaf].object = found[leaf];
}

void Values::convert_in_python(size_t leaf) {
  given_[leaf].object = packer_.coerce(leaf, given_[leaf].object, lead.to_tuple());
  if (!take_array(leaf)) fail(Fault::signature, "leaf ", leaf, " could not be converted");
}

void Values::pack_varying() {
  const VaryingLeaves& varying = *packer_.varying;
  const size_t first = packer_.leaves.size(), count = packer_.leaf_count() - first;
  const nb::tuple values =
      nb::steal<nb::tuple>(checked(PyTuple_New(static_cast<Py_ssize_t>(count))).release());
  for (size_t place = 0; place < count; ++place) {
    nb::object value = given_[first + place].object;
    if (lead.rank == 1 && PyList_CheckExact(value.ptr()) && lead.sizes[0] == Lead::kAny)
      lead.sizes[0] = PyList_GET_SIZE(value.ptr());
    const bool lists_rows = lead.rank == 1 && PyList_CheckExact(value.ptr()) &&
                            lead.sizes[0] == PyList_GET_SIZE(value.ptr());
    if (lead.rank && !lists_rows) {
      const nb::object rows_and_lead = varying.split(place, value, lead.to_tuple());
      value = rows_and_lead[0];
      lead = Lead::parse(rows_and_lead[1]);
    }
    PyTuple_SET_ITEM(values.ptr(), place, value.release().ptr());
  }
  blobs_ = lead.rank ? nb::object(varying.packer.pack_rows(values, varying.convert))
                     : nb::make_tuple(varying.packer.pack(values, varying.convert));
}

nb::object Values::split(nb::handle nest) {
  if (!walk(nest)) flatten_in_python(nest);
  if (packer_.varying) pack_varying();
  nb::list fixed;
  for (size_t leaf = 0; leaf < packer_.leaves.size(); ++leaf) fixed.append(given_[leaf].object);
  return nb::make_tuple(fixed, lead.to_tuple(), blobs_ ? nb::object(nb::list(blobs_)) : nb::none());
}

[[gnu::flatten]] void Values::read(nb::handle nest) {
  if (!walk(nest)) flatten_in_python(nest);
  if (packer_.varying) pack_varying();
  const size_t count = packer_.leaves.size();
  for (size_t leaf = 0; leaf < count; ++leaf) {
    if (!take_array(leaf) && !take_scalar(leaf) && !convert(leaf)) convert_in_python(leaf);
  }
}

bool Values::columns_overlap() const {
  std::vector<std::pair<const char*, const char*>> ranges;
  for (const Column& column : columns()) {
    if (column.bytes)
      ranges.emplace_back(column.values, column.values + column.bytes * lead.count());
  }
  std::sort(ranges.begin(), ranges.end());
  for (size_t i = 1; i < ranges.size(); ++i) {
    if (ranges[i].first < ranges[i - 1].second) return true;
  }
  return false;
}

bool Values::adopt(nb::handle nest) {
  if (packer_.varying || !walk(nest)) return false;
  for (size_t leaf = 0; leaf < packer_.leaves.size(); ++leaf) {
    if (nb::object array = share_tensor(given_[leaf].object))
      given_[leaf].object = std::move(array);
    if (!take_array(leaf) || !PyArray_ISWRITEABLE(as_array(given_[leaf].object))) return false;
  }
  return !columns_overlap();
}

nb::object Values::allocate(nb::handle varying) {
  if (packer_.varying && !varying) fail(Fault::value, "leaves of varying size must be read first");
  return packer_.build([&](size_t leaf) -> nb::object {
    if (leaf >= packer_.leaves.size()) return varying[leaf - packer_.leaves.size()];
    nb::object array = packer_.array(leaf, lead);
    point(leaf, PyArray_DATA(as_array(array)));
    return array;
  });
}

ParsedPayload::ParsedPayload(Engine& engine, const RowShape& shape, const RowPacker& packer,
                             nb::handle nest, Lead lead, nb::handle blobs)
    : values_(packer, lead), columns_(values_.columns()) {
  packer.check_fits_rows(shape);
  blobs = values_.read_rows(nest, blobs);
  if (blobs.is_none() && !packer.has_packed_leaves()) return;
  if (engine.memory.config.compresses()) {
    compress(engine, shape, parse_blobs(blobs, values_.lead.count(), pieces_));
  } else {
    blobs_ = std::make_unique<PlainBlobs>(parse_blobs(blobs, values_.lead.count(), pieces_));
  }
}

std::vector<Blob> parse_blobs(nb::handle blobs, size_t count, std::vector<nb::object>& kept) {
  std::vector<Blob> parsed;
  if (blobs.is_none()) return parsed;
  parsed.reserve(count);
  for (const nb::handle given : blobs) {
    const nb::object pieces = checked(PySequence_Fast(given.ptr(), "a blob is a list"));
    const auto size = static_cast<size_t>(PySequence_Fast_GET_SIZE(pieces.ptr()));
    Blob& blob = parsed.emplace_back(size);
    if (kept.empty()) kept.reserve(count * size);
    for (size_t i = 0; i < size; ++i) {
      const nb::handle piece = PySequence_Fast_ITEMS(pieces.ptr())[i];
      if (PyBytes_Check(piece.ptr())) {
        const auto bytes = static_cast<u64>(PyBytes_GET_SIZE(piece.ptr()));
        blob.add(PyBytes_AS_STRING(piece.ptr()), bytes, false);
      } else if (PyArray_Check(piece.ptr()) && PyArray_IS_C_CONTIGUOUS(as_array(piece))) {
        const auto bytes = static_cast<u64>(PyArray_NBYTES(as_array(piece)));
        blob.add(PyArray_DATA(as_array(piece)), bytes, true);
      } else {
        throw nb::type_error("a blob is made of bytes and C-contiguous arrays");
      }
      kept.push_back(nb::borrow(piece));
    }
  }
  if (parsed.size() != count) fail(Fault::value, "there must be one blob to a row");
  return parsed;
}

// Moves the packed leaves from the columns to the blobs.
void ParsedPayload::compress(Engine& engine, const RowShape& shape, std::vector<Blob> plain) {
  std::vector<Column> packed;
  for (const Column& column : values_.columns())
    (column.offset >= kPacked ? packed : in_row_).push_back(column);
  columns_ = {in_row_.data(), in_row_.size()};
  blobs_ = std::make_unique<CompressingBlobs>(engine, shape, std::move(packed), std::move(plain));
}

std::vector<u32> parse_rows(const Engine& engine, nb::handle array) {
  std::vector<u32> rows = to_vector<u32>(array);
  const u64 last_unit = engine.memory.used_and_exposed(engine.memory.units());
  for (const u32 row : rows) {
    const u32 unit = row >> engine.header.rows.chunk_bits;
    if (unit > last_unit || (row && !unit)) fail(Fault::value, "no such row");
  }
  return rows;
}

void bind_row_packer(nb::module_& module) {
  nb::class_<RowPacker>(module, "RowPacker")
      .def(nb::init<nb::handle, nb::list, nb::object, nb::object, nb::handle, nb::handle>(),
           "numbers"_a.none(), "leaves"_a, "flatten"_a, "coerce"_a, "plan"_a.none() = nb::none(),
           "varying"_a.none() = nb::none())
      .def(
          "split",
          [](const RowPacker& self, nb::handle nest, nb::handle lead) {
            return Values(self, Lead::parse(lead)).split(nest);
          },
          "nest"_a.none(), "lead"_a)
      .def(
          "with_horizon",
          [](const RowPacker& self, u32 n_step, double discount) {
            auto copy = std::make_unique<RowPacker>(self);
            copy->plan.change_horizon(n_step, discount);
            return copy;
          },
          "n_step"_a, "discount"_a)
      .def("check", &RowPacker::check_fits_batches, "engine"_a);
}

}  // namespace shmreplay
