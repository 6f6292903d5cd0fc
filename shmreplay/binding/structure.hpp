#pragma once

#include "binding/python.hpp"

namespace shmreplay {

// The shape of a nest: it takes nests apart and puts them together.
class Structure {
 public:
  // From a nest whose leaves are the numbers from 0, each once.
  explicit Structure(nb::handle numbers);

  size_t leaf_count() const { return seen_.size(); }

  // Calls found(leaf number, value). False if the nest is not plainly of this structure. Unless
  // same_types, one kind of sequence may stand for another.
  template <class Found>
  bool walk(PyObject* nest, Found found, bool same_types = false) const {
    return walk(root_, nest, found, same_types);
  }

  // The nest of make(leaf number).
  template <class Make>
  nb::object build(Make make) const {
    return build(root_, make);
  }

 private:
  struct Node {
    enum class Kind { leaf, none, dict, list, tuple } kind;
    size_t leaf = 0;
    std::vector<Node> children;
    std::vector<nb::object> keys;   // of a dict; the fields of a namedtuple
    nb::object tuple_type;          // of a namedtuple
    mutable nb::object alike_type;  // the last other namedtuple seen to have the same fields
    nb::object dataclass;  // that the namedtuple stands for, and that is built in its place
    mutable nb::object alike_dataclass;
  };

  Node parse(nb::handle numbers);
  static bool has_same_fields(const Node& node, PyObject* nest);
  static bool is_dataclass_for(const Node& node, PyObject* nest, bool same_types);
  static nb::object make_dataclass(const Node& node, nb::handle values);

  template <class Found>
  [[gnu::noinline]] static bool walk_dataclass(const Node& node, PyObject* nest, Found& found,
                                               bool same_types) {
    if (!is_dataclass_for(node, nest, same_types)) return false;
    for (size_t i = 0; i < node.children.size(); ++i) {
      const nb::object child = nb::steal(PyObject_GetAttr(nest, node.keys[i].ptr()));
      if (!child) {
        if (!PyErr_ExceptionMatches(PyExc_AttributeError)) throw nb::python_error();
        PyErr_Clear();
        return false;
      }
      if (!walk(node.children[i], child.ptr(), found, same_types)) return false;
    }
    return true;
  }

  template <class Found>
  static bool walk(const Node& node, PyObject* nest, Found& found, bool same_types) {
    const auto size = static_cast<Py_ssize_t>(node.children.size());
    if (node.kind == Node::Kind::leaf) {
      found(node.leaf, nest);
      return true;
    }
    if (node.kind == Node::Kind::none) return nest == Py_None;
    if (node.kind == Node::Kind::dict) {
      if (!PyDict_CheckExact(nest) && !PyODict_CheckExact(nest)) return false;
      if (PyDict_GET_SIZE(nest) != size) return false;
      Py_ssize_t position = 0;
      for (size_t i = 0; i < node.children.size(); ++i) {
        // Most dicts have the signature's own keys in its own order, and need no look-up.
        PyObject *key, *child;
        if (!PyDict_Next(nest, &position, &key, &child) || key != node.keys[i].ptr())
          child = PyDict_GetItem(nest, node.keys[i].ptr());
        if (!child) return false;
        if (node.children[i].kind == Node::Kind::leaf) {
          found(node.children[i].leaf, child);
        } else if (!walk(node.children[i], child, found, same_types)) {
          return false;
        }
      }
      return true;
    }
    const auto* const type = reinterpret_cast<PyObject*>(Py_TYPE(nest));
    const bool own_type = node.tuple_type                 ? type == node.tuple_type.ptr()
                          : node.kind == Node::Kind::list ? PyList_CheckExact(nest)
                                                          : PyTuple_CheckExact(nest);
    const bool sequence =
        own_type || (!same_types && (PyTuple_CheckExact(nest) || PyList_CheckExact(nest) ||
                                     type == node.alike_type.ptr() || has_same_fields(node, nest)));
    if (!sequence) return walk_dataclass(node, nest, found, same_types);
    if (PySequence_Fast_GET_SIZE(nest) != size) return false;
    for (size_t i = 0; i < node.children.size(); ++i) {
      if (!walk(node.children[i], PySequence_Fast_ITEMS(nest)[i], found, same_types)) return false;
    }
    return true;
  }

  template <class Make>
  static nb::object build(const Node& node, Make& make) {
    const auto size = static_cast<Py_ssize_t>(node.children.size());
    if (node.kind == Node::Kind::leaf) return make(node.leaf);
    if (node.kind == Node::Kind::none) return nb::none();
    if (node.kind == Node::Kind::dict) {
      nb::object dict = checked(PyDict_New());
      for (size_t i = 0; i < node.children.size(); ++i) {
        if (PyDict_SetItem(dict.ptr(), node.keys[i].ptr(), build(node.children[i], make).ptr())) {
          throw nb::python_error();
        }
      }
      return dict;
    }
    nb::object sequence =
        checked(node.kind == Node::Kind::list ? PyList_New(size) : PyTuple_New(size));
    for (size_t i = 0; i < node.children.size(); ++i) {
      PySequence_Fast_ITEMS(sequence.ptr())[i] = build(node.children[i], make).release().ptr();
    }
    if (!node.tuple_type) return sequence;
    if (node.dataclass) return make_dataclass(node, sequence);
    return retype_tuple(node.tuple_type, sequence);
  }

  std::vector<size_t> seen_;
  Node root_;
};

}  // namespace shmreplay
