// Values between Python and C++, through the limited API. All of it needs the GIL.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include <Python.h>

#include "attnd/client.h"

namespace attnd::python {

// Thrown when a Python exception has been set.
struct PythonError {};

template <typename T>
T Checked(T result) {
  if (PyErr_Occurred() != nullptr) throw PythonError();
  return result;
}

[[noreturn]] void Raise(const absl::Status& status);

// A capsule shares a C++ object. Destroying one may call a server, so that is left to another
// thread, and done for all of them by CloseAll. Capsules of `memory` are exempt from both.
PyObject* NewHandle(std::shared_ptr<const void> object, const char* kind);
struct Held {
  std::shared_ptr<const void> object;
  // Each call on the object has a copy, and ends when it is set.
  std::shared_ptr<std::atomic<bool>> closed = std::make_shared<std::atomic<bool>>();
};
Held& HeldBy(PyObject* handle, const char* kind);
void CloseAll();

// What Python calls a type of object. A closed one raises `closed`.
template <typename T>
struct Kind;
inline constexpr char kMemory[] = "memory";

// The object of any handle, which is closed from then on.
struct Taken : Held {};

struct Bytes {
  std::string value;
};

inline void Read(PyObject* from, bool& to) { to = Checked(PyObject_IsTrue(from)) != 0; }
inline void Read(PyObject* from, int64_t& to) { to = Checked(PyLong_AsLongLong(from)); }
inline void Read(PyObject* from, double& to) { to = Checked(PyFloat_AsDouble(from)); }
void Read(PyObject* from, uint64_t& to);
void Read(PyObject* from, std::string& to);  // From bytes.
void Read(PyObject* from, google::protobuf::MessageLite& to);
void Read(PyObject* from, Taken& to);
// None, or a type's code, a buffer or a DLPack capsule, and a CUDA stream. The caller keeps it
// alive.
void Read(PyObject* from, client::TensorView& to);
// From a tuple of those, in the order of the members. It may leave out the last ones.
void Read(PyObject* from, client::Tensors& to);
void Read(PyObject* from, client::PageTensors& to);

template <typename T>
void Read(PyObject* from, std::shared_ptr<T>& to) {
  using Plain = std::remove_const_t<T>;
  const auto& object = HeldBy(from, Kind<Plain>::kName).object;
  if (object == nullptr) Raise(Kind<Plain>::Closed());
  to = std::const_pointer_cast<T>(std::static_pointer_cast<const T>(object));
}

template <typename T>
void Read(PyObject* from, std::optional<T>& to) {
  if (from != Py_None) Read(from, to.emplace());
}

template <typename T>
void Read(PyObject* from, std::vector<T>& to) {
  to.resize(Checked(PyList_Size(from)));
  for (size_t i = 0; i < to.size(); ++i) Read(Checked(PyList_GetItem(from, i)), to[i]);
}

// These give a new reference, or null with an exception set.
inline PyObject* Write(uint64_t value) { return PyLong_FromUnsignedLongLong(value); }
inline PyObject* Write(const std::string& text) {
  return PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace");
}
inline PyObject* Write(const Bytes& bytes) {
  return PyBytes_FromStringAndSize(bytes.value.data(), std::ssize(bytes.value));
}
inline PyObject* Write(const google::protobuf::MessageLite& message) {
  return Write(Bytes{message.SerializeAsString()});
}

template <typename T>
PyObject* Write(const std::shared_ptr<T>& object) {
  return NewHandle(object, Kind<std::remove_const_t<T>>::kName);
}

template <typename... T>
PyObject* Write(const std::tuple<T...>& values);
template <typename T>
PyObject* Write(const absl::StatusOr<T>& result);

template <typename T>
PyObject* Write(const std::vector<T>& values) {
  PyObject* const list = PyList_New(std::ssize(values));
  for (size_t i = 0; list != nullptr && i < values.size(); ++i)
    PyList_SetItem(list, i, Write(values[i]));
  return Checked(list);
}

template <typename... T>
PyObject* Write(const std::tuple<T...>& values) {
  const std::string format = "(" + std::string(sizeof...(T), 'N') + ")";
  return std::apply(
      [&](const auto&... each) { return Py_BuildValue(format.c_str(), Write(each)...); }, values);
}

// These raise the error.
inline PyObject* Write(const absl::Status& status) {
  if (!status.ok()) Raise(status);
  return Py_NewRef(Py_None);
}

template <typename T>
PyObject* Write(const absl::StatusOr<T>& result) {
  if (!result.ok()) Raise(result.status());
  return Write(*result);
}

}  // namespace attnd::python
