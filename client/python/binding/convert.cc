#include "client/python/binding/convert.h"

#include <algorithm>
#include <set>

#include <dlpack/dlpack.h>

#include "attnd/tensor.h"
#include "client/cpp/base/workers.h"

namespace attnd::python {
namespace {

using Object = std::shared_ptr<const void>;

std::set<Held*>& OpenHandles() {
  static auto* const handles = new std::set<Held*>;
  return *handles;
}

void DropLater(Object object) {
  if (object == nullptr) return;
  try {
    // The thread holds the last reference, even if it is done before this one.
    const auto kept = std::make_shared<Object>(std::move(object));
    client::StartCall(nullptr, {}, [kept](const client::CallOptions&) { kept->reset(); });
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it has been dropped here.
  }
}

void ReadViews(PyObject* tuple, std::initializer_list<client::TensorView*> views) {
  const Py_ssize_t count = std::min<Py_ssize_t>(Checked(PyTuple_Size(tuple)), std::ssize(views));
  for (Py_ssize_t i = 0; i < count; ++i) Read(PyTuple_GetItem(tuple, i), *views.begin()[i]);
}

}  // namespace

void Raise(const absl::Status& status) {
  PyObject* const errors = Checked(PyImport_ImportModule("attnd.errors"));
  PyObject* const error = PyObject_CallMethod(
      errors, "from_status", "iNiii", status.raw_code(), Write(std::string(status.message())),
      client::IsBusy(status), client::IsDraining(status), client::IsCacheLost(status));
  Py_DECREF(errors);
  if (error != nullptr) PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(error)), error);
  Py_XDECREF(error);
  throw PythonError();
}

PyObject* NewHandle(Object object, const char* kind) {
  auto* const held = new Held{std::move(object)};
  if (kind != kMemory) OpenHandles().insert(held);
  return PyCapsule_New(held, kind, [](PyObject* capsule) {
    const std::unique_ptr<Held> own(&HeldBy(capsule, PyCapsule_GetName(capsule)));
    if (OpenHandles().erase(own.get()) > 0) DropLater(std::move(own->object));
  });
}

Held& HeldBy(PyObject* handle, const char* kind) {
  void* const held = PyCapsule_GetPointer(handle, kind);
  if (held == nullptr) throw PythonError();
  return *static_cast<Held*>(held);
}

void CloseAll() {
  for (Held* const held : OpenHandles()) DropLater(std::move(held->object));
}

void Read(PyObject* from, uint64_t& to) {
  PyObject* const number = Checked(PyNumber_Index(from));
  to = PyLong_AsUnsignedLongLong(number);
  Py_DECREF(number);
  if (PyErr_Occurred() == nullptr) return;
  PyErr_Clear();
  Raise(client::Refuse("a handle must be from 0 to 2**64 - 1"));
}

void Read(PyObject* from, std::string& to) {
  const char* const data = Checked(PyBytes_AsString(from));
  to.assign(data, PyBytes_Size(from));
}

void Read(PyObject* from, google::protobuf::MessageLite& to) {
  const char* const data = Checked(PyBytes_AsString(from));
  if (PyBytes_Size(from) > INT32_MAX || !to.ParseFromArray(data, PyBytes_Size(from))) {
    Raise(client::Refuse("an argument is not a ", to.GetTypeName(), " of under 2 GiB"));
  }
}

void Read(PyObject* from, Taken& to) {
  std::swap<Held>(to, HeldBy(from, Checked(PyCapsule_GetName(from))));
  *to.closed = true;
}

void Read(PyObject* from, client::TensorView& to) {
  if (from == Py_None) return;
  PyObject* const source = Checked(PyTuple_GetItem(from, 1));
  const auto dtype = static_cast<v1::DataType>(Checked(PyLong_AsLong(PyTuple_GetItem(from, 0))));
  if (PyCapsule_CheckExact(source)) {
    const DLTensor& tensor =
        static_cast<DLManagedTensor*>(Checked(PyCapsule_GetPointer(source, "dltensor")))->dl_tensor;
    to = client::TensorView::Dense(dtype, {tensor.shape, tensor.shape + tensor.ndim},
                                   static_cast<char*>(tensor.data) + tensor.byte_offset);
    for (int i = 0; tensor.strides != nullptr && i < tensor.ndim; ++i) {
      to.strides[i] = tensor.strides[i] * client::ElementSize(dtype);
    }
    if (tensor.device.device_type != kDLCUDA) return;
    to.gpu = tensor.device.device_id;
    to.stream = Checked(PyLong_AsVoidPtr(Checked(PyTuple_GetItem(from, 2))));
    return;
  }
  // It asks for no format, since bf16 has none.
  Py_buffer buffer;
  Checked(PyObject_GetBuffer(source, &buffer, PyBUF_STRIDES));
  to = {dtype,
        {buffer.shape, buffer.shape + buffer.ndim},
        {buffer.strides, buffer.strides + buffer.ndim},
        static_cast<char*>(buffer.buf)};
  PyBuffer_Release(&buffer);
}

void Read(PyObject* from, client::Tensors& to) {
  ReadViews(from, {&to.q, &to.k, &to.v, &to.out, &to.lse, &to.indices, &to.bias, &to.weights});
}

void Read(PyObject* from, client::PageTensors& to) {
  ReadViews(from, {&to.k, &to.v, &to.k_scales, &to.v_scales});
}

}  // namespace attnd::python
