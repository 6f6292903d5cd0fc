#include "binding/blobs.hpp"

#include "binding/conversion.hpp"
#include "binding/rows.hpp"

namespace shmreplay {
namespace {

constexpr npy_intp kVaries = Conversion::kAny;

[[noreturn]] void refuse_blob() { fail(Fault::value, "the sizes in a blob do not fit its length"); }

u64 item_size(nb::handle dtype) {
  return static_cast<u64>(PyDataType_ELSIZE(reinterpret_cast<PyArray_Descr*>(dtype.ptr())));
}

i64 length_at(std::string_view lengths, size_t i) {
  i64 length;
  std::memcpy(&length, lengths.data() + i * sizeof length, sizeof length);
  return length;
}

bool is_plain_number(PyObject* value) {
  return PyFloat_CheckExact(value) || PyLong_CheckExact(value) || PyBool_Check(value) ||
         PyArray_IsScalar(value, Generic);
}

bool fits_shape(const std::vector<npy_intp>& shape, const npy_intp* sizes, int rank) {
  return std::equal(
      shape.begin(), shape.end(), sizes, sizes + rank,
      [](npy_intp wanted, npy_intp size) { return wanted == kVaries || wanted == size; });
}

// Null unless the element is of that kind.
nb::object encode_element(char box, PyObject* element) {
  if (!element) return {};
  if (box == 'U') {
    if (!PyUnicode_Check(element)) return {};
    if (PyUnicode_IS_COMPACT_ASCII(element)) return checked(PyUnicode_AsASCIIString(element));
    return checked(PyUnicode_AsEncodedString(element, nullptr, "surrogatepass"));  // UTF-8
  }
  return PyBytes_Check(element) ? nb::borrow(element) : nb::object();
}

// No pickle is empty, so one that is stands for None. With no `unpickle`, pickles stay bytes.
nb::object decode_element(char box, std::string_view bytes, nb::handle unpickle) {
  const auto size = static_cast<Py_ssize_t>(bytes.size());
  if (box == 'U') return checked(PyUnicode_DecodeUTF8(bytes.data(), size, "surrogatepass"));
  if (box == 'O' && !size) return nb::none();
  const nb::object copy = checked(PyBytes_FromStringAndSize(bytes.data(), size));
  return box == 'O' && !unpickle.is_none() ? unpickle(copy) : copy;
}

// An object array of the elements that next() gives.
template <class Next>
nb::object decode_elements(const npy_intp* shape, size_t rank, Next next) {
  const nb::object array = checked(PyArray_SimpleNew(static_cast<int>(rank), shape, NPY_OBJECT));
  for (npy_intp i = 0, count = PyArray_SIZE(as_array(array)); i < count; ++i) {
    PyObject* const element = next().release().ptr();
    Py_XSETREF(elements<PyObject*>(array)[i], element);
  }
  return array;
}

nb::object split_elements(nb::handle data, nb::handle length_array, char box, nb::handle unpickle) {
  std::string_view rest = bytes_of_blob(data);
  const std::vector<i64> lengths = to_vector<i64>(length_array);
  const auto count = static_cast<npy_intp>(lengths.size());
  return decode_elements(&count, 1, [&, next = lengths.begin()]() mutable {
    const auto length = static_cast<u64>(*next++);
    if (length > rest.size()) refuse_blob();
    return decode_element(box, std::exchange(rest, rest.substr(length)).substr(0, length),
                          unpickle);
  });
}

BlobBytes listed_blobs(const nb::list& blobs) {
  BlobBytes given{{}, nb::tuple(blobs)};
  for (const nb::handle blob : given.owner) given.blobs.push_back(bytes_of_blob(blob));
  return given;
}

nb::list unpack_one(const BlobPacker& packer, nb::handle blob, nb::handle unpickle) {
  std::vector<nb::object> values(packer.leaf_count());
  packer.unpack(bytes_of_blob(blob), blob, unpickle, values.data());
  nb::list list;
  for (const nb::object& value : values) list.append(value);
  return list;
}

nb::list read_described(const nb::list& blobs, nb::handle describe) {
  DescribedReader reader(describe);
  nb::list items;
  for (const nb::handle blob : nb::tuple(blobs))
    items.append(reader.read(bytes_of_blob(blob), blob));
  return items;
}

nb::list gather_described(Engine& engine, nb::handle rows, nb::handle describe) {
  const BlobBytes copies = copy_plain_blobs(engine, parse_rows(engine, rows));
  DescribedReader reader(describe);
  nb::list items;
  for (const std::string_view blob : copies.blobs) items.append(reader.read(blob, copies.owner));
  return items;
}

}  // namespace

std::string_view bytes_of_blob(nb::handle blob) {
  if (blob.is_none()) return {};
  if (!PyArray_Check(blob.ptr()) || PyArray_TYPE(as_array(blob)) != NPY_UINT8 ||
      !PyArray_IS_C_CONTIGUOUS(as_array(blob))) {
    throw nb::type_error("a blob is a C-contiguous array of uint8");
  }
  return {elements<char>(blob), static_cast<size_t>(PyArray_SIZE(as_array(blob)))};
}

BlobPacker::BlobPacker(nb::list leaf_list, nb::bytes prefix, u64 most_bytes, nb::object check_size)
    : prefix_(std::move(prefix)), most_bytes_(most_bytes), check_size_(std::move(check_size)) {
  for (const nb::handle entry : leaf_list) {
    const char box = nb::isinstance<nb::str>(entry[0]) ? nb::cast<char>(entry[0]) : '\0';
    Leaf leaf{box ? dtype_of(NPY_INT64) : nb::borrow(entry[0]), {}, box};
    for (const nb::handle size : entry[1]) {
      leaf.shape.push_back(size.is_none() ? kVaries : nb::cast<npy_intp>(size));
      varying_ += size.is_none();
    }
    check_leaf(leaf.dtype, leaf.shape.size());
    leaves_.push_back(std::move(leaf));
    sections_ += box ? 2 : 1;
  }
  if (prefix_.size()) ++sections_;
}

// False unless the value can be stored as it is or, if `lenient`, is a usual stand-in for such an
// array. For a boxed leaf, `array` gets the lengths of its elements, and `joined` their bytes.
bool BlobPacker::take(const Leaf& leaf, nb::handle value, bool lenient, nb::object& array,
                      nb::object& joined) const {
  PyObject* const object = value.ptr();
  if (!leaf.box) {
    array = is_plain_number(object) ? checked(PyArray_FROM_O(object)) : nb::borrow(value);
    if (is_array_of(leaf.dtype, array) && PyArray_IS_C_CONTIGUOUS(as_array(array)))
      return fits_shape(leaf.shape, PyArray_DIMS(as_array(array)), PyArray_NDIM(as_array(array)));
    if (!lenient) return false;
    npy_intp shape[kMostDimensions];
    std::copy(leaf.shape.begin(), leaf.shape.end(), shape);
    const size_t rank = leaf.shape.size();
    const Conversion conversion(value, leaf.dtype, shape, rank);
    // A broadcast array can be far too large to copy.
    if (!conversion || conversion.bytes() > most_bytes_) return false;
    array = nb::borrow(conversion.ready());
    if (array) return true;
    array = make_array(leaf.dtype, shape, rank, nullptr, {}, true);
    return conversion.write(elements<char>(array));
  }
  PyObject* const* given = &object;
  npy_intp count = 1;
  const npy_intp* sizes = &count;
  int rank = 0;
  nb::object listed;
  if (PyArray_CheckExact(object)) {
    if (PyArray_TYPE(as_array(value)) != NPY_OBJECT || !PyArray_ISCARRAY_RO(as_array(value)))
      return false;
    given = elements<PyObject*>(value);
    count = PyArray_SIZE(as_array(value));
    sizes = PyArray_DIMS(as_array(value));
    rank = PyArray_NDIM(as_array(value));
  } else if (lenient && (PyList_CheckExact(object) || PyTuple_CheckExact(object))) {
    listed = checked(PySequence_Tuple(object));
    given = PySequence_Fast_ITEMS(listed.ptr());
    count = PySequence_Fast_GET_SIZE(listed.ptr());
    rank = 1;
  }
  if (!fits_shape(leaf.shape, sizes, rank)) return false;
  array = make_array(leaf.dtype, sizes, leaf.shape.size(), nullptr, {}, true);
  std::string all;
  for (npy_intp i = 0; i < count; ++i) {
    joined = encode_element(leaf.box, given[i]);
    if (!joined) return false;
    const Py_ssize_t length = elements<i64>(array)[i] = PyBytes_GET_SIZE(joined.ptr());
    if (count > 1) all.append(PyBytes_AS_STRING(joined.ptr()), static_cast<size_t>(length));
  }
  if (count != 1) joined = nb::bytes(all.data(), all.size());
  return true;
}

nb::object BlobPacker::pack_row(PyObject* const* values, nb::handle convert) const {
  const nb::object sizes =
      checked(PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(varying_ * sizeof(i64))));
  char* next_size = PyBytes_AS_STRING(sizes.ptr());
  const nb::object pieces = checked(PyList_New(static_cast<Py_ssize_t>(sections_)));
  PyObject_GC_UnTrack(pieces.ptr());  // bytes and numbers make no cycle
  auto add = [next = PySequence_Fast_ITEMS(pieces.ptr())](nb::handle piece) mutable {
    *next++ = piece.inc_ref().ptr();
  };
  if (prefix_.size()) add(prefix_);
  add(sizes);
  const bool converts = !convert.is_none();
  u64 bytes = 0;
  for (size_t number = 0; number < leaves_.size(); ++number) {
    const Leaf& leaf = leaves_[number];
    const nb::handle value = values[number];
    nb::object array, joined;
    if (leaf.box == 'O' || !take(leaf, value, converts, array, joined)) {
      if (!converts) return nb::none();
      if (!take(leaf, convert(number, value), true, array, joined))
        fail(Fault::signature, "leaf ", number, " could not be converted");
    }
    bytes += static_cast<u64>(PyArray_NBYTES(as_array(array)));
    if (leaf.box) bytes += static_cast<u64>(PyBytes_GET_SIZE(joined.ptr()));
    if (bytes > most_bytes_) check_size_(bytes, "the item");
    for (size_t axis = 0; axis < leaf.shape.size(); ++axis) {
      if (leaf.shape[axis] != kVaries) continue;
      std::memcpy(next_size, PyArray_DIMS(as_array(array)) + axis, sizeof(i64));
      next_size += sizeof(i64);
    }
    add(array);
    if (leaf.box) add(joined);
  }
  return pieces;
}

// Both work on tuples, since a conversion runs code that could change a list.
nb::object BlobPacker::pack(nb::handle values, nb::handle convert) const {
  const nb::tuple row(values);
  if (row.size() != leaves_.size()) fail(Fault::value, "wrong number of leaves");
  return pack_row(PySequence_Fast_ITEMS(row.ptr()), convert);
}

nb::list BlobPacker::pack_rows(nb::handle column_list, nb::handle convert) const {
  std::vector<nb::tuple> columns;
  for (const nb::handle column : column_list) {
    columns.emplace_back(column);
    if (columns.back().size() != columns[0].size()) fail(Fault::value, "the columns differ");
  }
  if (columns.size() != leaves_.size() || columns.empty())
    fail(Fault::value, "wrong number of leaves");
  std::vector<PyObject*> row(columns.size());
  nb::list blobs;
  for (size_t i = 0; i < columns[0].size(); ++i) {
    for (size_t leaf = 0; leaf < row.size(); ++leaf) row[leaf] = columns[leaf][i].ptr();
    blobs.append(pack_row(row.data(), convert));
  }
  return blobs;
}

// Calls visit(leaf number, shape, found) for each leaf.
template <class Visit>
void BlobPacker::locate(std::string_view blob, Visit visit) const {
  u64 offset = prefix_.size();
  const auto next_section = [&](u64 bytes) {
    const u64 begin = round_up(offset, Blob::kAlignment);
    if (begin > blob.size() || bytes > blob.size() - begin) refuse_blob();
    offset = begin + bytes;
    return std::string_view(blob.data() + begin, bytes);
  };
  const std::string_view sizes = next_section(varying_ * sizeof(i64));
  size_t next_size = 0;
  for (size_t number = 0; number < leaves_.size(); ++number) {
    const Leaf& leaf = leaves_[number];
    npy_intp shape[kMostDimensions];
    u64 bytes = item_size(leaf.dtype);
    for (size_t axis = 0; axis < leaf.shape.size(); ++axis) {
      shape[axis] = leaf.shape[axis] == kVaries ? length_at(sizes, next_size++) : leaf.shape[axis];
      if (shape[axis] < 0 || __builtin_mul_overflow(bytes, static_cast<u64>(shape[axis]), &bytes))
        refuse_blob();
    }
    Found found{next_section(bytes), {}};
    if (leaf.box) {
      i64 total = 0;
      for (size_t i = 0; i < bytes / sizeof(i64); ++i) {
        const i64 length = length_at(found.array, i);
        if (length < 0 || __builtin_add_overflow(total, length, &total)) refuse_blob();
      }
      found.elements = next_section(static_cast<u64>(total));
    }
    visit(number, shape, found);
  }
}

void BlobPacker::unpack(std::string_view blob, nb::handle owner, nb::handle unpickle,
                        nb::object* values, const u8* wanted) const {
  locate(blob, [&](size_t number, const npy_intp* shape, Found found) {
    if (wanted && !wanted[number]) return;
    const Leaf& leaf = leaves_[number];
    const size_t rank = leaf.shape.size();
    if (!leaf.box) {
      values[number] = make_array(leaf.dtype, shape, rank, const_cast<char*>(found.array.data()),
                                  owner, PyArray_ISWRITEABLE(as_array(owner)));
      return;
    }
    size_t i = 0;
    const auto next = [&] {
      const auto bytes = found.elements.substr(0, static_cast<u64>(length_at(found.array, i++)));
      found.elements.remove_prefix(bytes.size());
      return decode_element(leaf.box, bytes, unpickle);
    };
    values[number] = rank ? decode_elements(shape, rank, next) : next();
  });
}

nb::list BlobPacker::join(const BlobBytes& given, const std::vector<size_t>& wanted) const {
  struct Joining {
    i64* next_shape = nullptr;  // null unless the leaf is wanted
    u64 array_bytes = 0, element_bytes = 0;
    char *array = nullptr, *elements = nullptr;
  };
  const size_t count = given.blobs.size();
  std::vector<Joining> outputs(leaves_.size());
  std::vector<nb::object> shapes;
  for (const size_t number : wanted) {
    if (number >= leaves_.size() || outputs[number].next_shape) fail(Fault::value, "no such leaf");
    shapes.push_back(new_array<i64>(count, leaves_[number].shape.size()));
    outputs[number].next_shape = elements<i64>(shapes.back());
  }
  std::vector<Found> places;
  places.reserve(count * wanted.size());
  const auto note = [&](size_t number, const npy_intp* shape, const Found& found) {
    Joining& output = outputs[number];
    if (!output.next_shape) return;
    output.next_shape = std::copy_n(shape, leaves_[number].shape.size(), output.next_shape);
    output.array_bytes += found.array.size();
    output.element_bytes += found.elements.size();
    places.push_back(found);
  };
  // A row with no blob has the least shape, and its elements have no bytes.
  std::vector<std::vector<npy_intp>> least_shapes;
  std::vector<std::string> zeros;
  for (const std::string_view blob : given.blobs) {
    if (!blob.empty()) {
      locate(blob, note);
      continue;
    }
    zeros.reserve(leaves_.size());  // so that none moves
    for (size_t number = 0; number < leaves_.size(); ++number) {
      if (number == zeros.size()) {
        u64 bytes = item_size(leaves_[number].dtype);
        for (npy_intp& size : least_shapes.emplace_back(leaves_[number].shape))
          bytes *= static_cast<u64>(size = std::max<npy_intp>(size, 0));
        zeros.emplace_back(bytes, '\0');
      }
      note(number, least_shapes[number].data(), {zeros[number], {}});
    }
  }

  nb::list joined;
  u64 total = 0;
  for (size_t i = 0; i < wanted.size(); ++i) {
    const Leaf& leaf = leaves_[wanted[i]];
    Joining& output = outputs[wanted[i]];
    const auto size = static_cast<npy_intp>(output.array_bytes / item_size(leaf.dtype));
    const nb::object array = make_array(leaf.dtype, &size, 1, nullptr, {}, true);
    output.array = elements<char>(array);
    total += output.array_bytes + output.element_bytes;
    if (leaf.box) {
      const nb::object bytes = new_array<u8>(output.element_bytes);
      output.elements = elements<char>(bytes);
      joined.append(nb::make_tuple(bytes, shapes[i], array));
    } else {
      joined.append(nb::make_tuple(array, shapes[i], nb::none()));
    }
  }
  const auto is_unwanted = [](const Joining& output) { return !output.next_shape; };
  outputs.erase(std::remove_if(outputs.begin(), outputs.end(), is_unwanted), outputs.end());
  {
    PythonCaller caller;
    if (total >= kLongCopyBytes) caller.let_threads_run();
    for (const Found* found = places.data(); found != places.data() + places.size();) {
      for (Joining& output : outputs) {
        output.array = std::copy(found->array.begin(), found->array.end(), output.array);
        output.elements =
            std::copy(found->elements.begin(), found->elements.end(), output.elements);
        ++found;
      }
    }
  }
  return joined;
}

nb::list BlobPacker::gather(Engine& engine, const std::vector<u32>& rows,
                            const std::vector<size_t>& wanted) const {
  std::vector<u64> skipped;  // each unwanted leaf's last section, which locate() does not read
  u64 section = prefix_.size() ? 1 : 0;
  for (size_t number = 0; number < leaves_.size(); ++number) {
    section += leaves_[number].box ? 2 : 1;
    if (std::find(wanted.begin(), wanted.end(), number) == wanted.end()) skipped.push_back(section);
  }
  return join(plain_blobs(engine, rows, skipped), wanted);
}

nb::object DescribedReader::read(std::string_view blob, nb::handle owner) {
  u32 length = 0;
  if (blob.size() >= sizeof length) std::memcpy(&length, blob.data(), sizeof length);
  if (blob.size() < sizeof length + length)
    fail(Fault::value, "a blob is shorter than its description");
  const std::string_view description = blob.substr(sizeof length, length);
  if (!latest_ || latest_->first != description) {
    auto& entry = *known_.try_emplace(std::string(description)).first;
    if (Known& known = entry.second; !known.packer) {
      known.pair = describe_(nb::bytes(description.data(), description.size()));
      known.structure = nb::cast<const Structure*>(known.pair[0]);
      known.packer = nb::cast<const BlobPacker*>(known.pair[1]);
    }
    latest_ = &entry;
  }
  const Known& known = latest_->second;
  values_.resize(known.packer->leaf_count());
  if (known.structure->leaf_count() != values_.size()) fail(Fault::value, "wrong number of leaves");
  known.packer->unpack(blob, owner, nb::none(), values_.data());
  return known.structure->build([&](size_t leaf) { return std::move(values_[leaf]); });
}

void bind_blobs(nb::module_& module) {
  nb::class_<BlobPacker>(module, "BlobPacker")
      .def(nb::init<nb::list, nb::bytes, u64, nb::object>(), "leaves"_a, "prefix"_a, "most_bytes"_a,
           "check_size"_a)
      .def("pack", &BlobPacker::pack, "values"_a, "convert"_a.none())
      .def("pack_rows", &BlobPacker::pack_rows, "columns"_a, "convert"_a)
      .def("unpack", unpack_one, "blob"_a, "unpickle"_a.none())
      .def(
          "join",
          [](const BlobPacker& self, const nb::list& blobs, const std::vector<size_t>& leaves) {
            return self.join(listed_blobs(blobs), leaves);
          },
          "blobs"_a, "leaves"_a);
  module.def("split_elements", split_elements, "data"_a, "lengths"_a, "kind"_a,
             "unpickle"_a.none());
  module.def("read_described", read_described, "blobs"_a, "describe"_a);
  module.def("gather_described", gather_described, "engine"_a, "rows"_a, "describe"_a);
}

}  // namespace shmreplay
