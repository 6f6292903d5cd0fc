#include "binding/structure.hpp"

namespace shmreplay {
namespace {

// Set in data/nests.py, on the namedtuple class that stands for a dataclass.
constexpr const char* kDataclassAttribute = "__shmreplay_dataclass__";

nb::object flatten(const Structure& structure, nb::handle nest, bool same_types) {
  nb::object leaves = checked(PyList_New(static_cast<Py_ssize_t>(structure.leaf_count())));
  const bool fits = structure.walk(
      nest.ptr(),
      [&](size_t leaf, PyObject* value) {
        PySequence_Fast_ITEMS(leaves.ptr())[leaf] = Py_NewRef(value);
      },
      same_types);
  return fits ? leaves : nb::none();
}

nb::object unflatten(const Structure& structure, const nb::list& leaves) {
  if (leaves.size() != structure.leaf_count()) fail(Fault::value, "wrong number of leaves");
  return structure.build([&](size_t leaf) { return nb::object(leaves[leaf]); });
}

}  // namespace

Structure::Structure(nb::handle numbers) : root_(parse(numbers)) {
  std::sort(seen_.begin(), seen_.end());
  for (size_t leaf = 0; leaf < seen_.size(); ++leaf) {
    if (seen_[leaf] != leaf) fail(Fault::value, "leaves must be numbered from 0, each once");
  }
}

Structure::Node Structure::parse(nb::handle numbers) {
  Node node{};
  if (numbers.is_none()) {
    node.kind = Node::Kind::none;
  } else if (nb::isinstance<nb::dict>(numbers)) {
    node.kind = Node::Kind::dict;
    for (const auto [key, child] : nb::borrow<nb::dict>(numbers)) {
      PyObject* own_key = key.inc_ref().ptr();
      // Keys that are written as literals are then the same objects.
      if (PyUnicode_CheckExact(own_key)) PyUnicode_InternInPlace(&own_key);
      node.keys.push_back(nb::steal(own_key));
      node.children.push_back(parse(child));
    }
  } else if (PyList_Check(numbers.ptr()) || PyTuple_Check(numbers.ptr())) {
    node.kind = PyList_Check(numbers.ptr()) ? Node::Kind::list : Node::Kind::tuple;
    if (node.kind == Node::Kind::tuple && !PyTuple_CheckExact(numbers.ptr())) {
      node.tuple_type = nb::borrow(numbers.type());
      for (const nb::handle field : nb::getattr(node.tuple_type, "_fields", nb::tuple()))
        node.keys.push_back(nb::borrow(field));
      if (nb::hasattr(node.tuple_type, kDataclassAttribute))
        node.dataclass = node.tuple_type.attr(kDataclassAttribute);
    }
    for (const nb::handle child : numbers) node.children.push_back(parse(child));
    if (node.tuple_type && node.keys.size() != node.children.size())
      fail(Fault::value, "a namedtuple must have a value for each of its fields");
  } else {
    node.kind = Node::Kind::leaf;
    node.leaf = seen_.emplace_back(nb::cast<size_t>(numbers));
  }
  return node;
}

// Another process has its own class for the signature's namedtuple.
bool Structure::has_same_fields(const Node& node, PyObject* nest) {
  if (!node.tuple_type || !PyTuple_Check(nest)) return false;
  const nb::handle type = nb::handle(nest).type();
  if (!nb::getattr(type, "_fields", nb::none()).equal(node.tuple_type.attr("_fields")))
    return false;
  node.alike_type = nb::borrow(type);
  return true;
}

// Unless same_types, any plain dataclass with the namedtuple's fields will do, since another
// process has its own class. One that may be a mapping or an array is left to Python.
bool Structure::is_dataclass_for(const Node& node, PyObject* nest, bool same_types) {
  const nb::handle type = nb::handle(nest).type();
  if (type.is(node.dataclass)) return true;
  if (same_types || !node.tuple_type) return false;
  if (type.is(node.alike_dataclass)) return true;
  const nb::object fields = nb::getattr(type, "__dataclass_fields__", nb::none());
  if (fields.is_none() || !nb::tuple(fields).equal(node.tuple_type.attr("_fields"))) return false;
  for (const char* const name : {"__getitem__", "__array__", "dtype"}) {
    if (nb::hasattr(nest, name)) return false;
  }
  node.alike_dataclass = nb::borrow(type);
  return true;
}

// Runs no __init__ or __post_init__, which may expect one item's values and not a batch's.
nb::object Structure::make_dataclass(const Node& node, nb::handle values) {
  const nb::handle object_type(reinterpret_cast<PyObject*>(&PyBaseObject_Type));
  nb::object instance = object_type.attr("__new__")(node.dataclass);
  for (size_t i = 0; i < node.keys.size(); ++i) {
    PyObject* const value = PySequence_Fast_ITEMS(values.ptr())[i];
    // As object.__setattr__, which a frozen dataclass allows.
    if (PyObject_GenericSetAttr(instance.ptr(), node.keys[i].ptr(), value))
      throw nb::python_error();
  }
  return instance;
}

void bind_structures(nb::module_& module) {
  nb::class_<Structure>(module, "Structure")
      .def(nb::init<nb::handle>(), "numbers"_a.none())
      .def("flatten", flatten, "nest"_a.none(), "same_types"_a = false)
      .def("unflatten", unflatten, "leaves"_a);
}

}  // namespace shmreplay
