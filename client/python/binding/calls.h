// Turns C++ functions into Python's. Those that call a server run without the GIL.
#pragma once

#include <functional>
#include <span>

#include "client/python/binding/convert.h"

namespace attnd::python {

using Arguments = std::span<PyObject* const>;
// It needs no GIL, and gives a function that makes its result with the GIL.
using Work = std::function<std::function<PyObject*()>(const client::CallOptions&)>;

// `how` is whether to block, the timeout and the seconds to reconnect, and `subject` is what the
// call is on. If it does not block, it gives a pending call and a descriptor that becomes readable
// when that has ended.
PyObject* Run(Arguments how, PyObject* subject, Work work);

// The result of a pending call that has ended.
PyObject* Finish(Arguments pending);
// Asks a pending call to end. If the second argument is true, it returns only once the call has
// left its own arguments alone.
PyObject* Cancel(Arguments arguments);

// Returns null for a C++ exception, with Python's set.
PyObject* Guarded(absl::FunctionRef<PyObject*()> call);

template <typename... Parameters>
std::tuple<std::remove_cvref_t<Parameters>...> ReadAll(Arguments arguments) {
  if (arguments.size() != sizeof...(Parameters))
    Raise(absl::InternalError("wrong number of arguments"));
  std::tuple<std::remove_cvref_t<Parameters>...> values;
  size_t next = 0;
  std::apply([&](auto&... each) { (Read(arguments[next++], each), ...); }, values);
  return values;
}

inline PyObject* Invoke(PyObject* (*function)(Arguments), Arguments arguments) {
  return function(arguments);
}

template <typename Result, typename... Parameters>
PyObject* Invoke(Result (*function)(Parameters...), Arguments arguments) {
  return Write(std::apply(function, ReadAll<Parameters...>(arguments)));
}

template <typename Result, typename... Parameters>
PyObject* Invoke(Result (*function)(const client::CallOptions&, Parameters...),
                 Arguments arguments) {
  constexpr size_t kHow = 3;
  if (arguments.size() <= kHow) Raise(absl::InternalError("wrong number of arguments"));
  auto work = [function, values = ReadAll<Parameters...>(arguments.subspan(kHow))](
                  const client::CallOptions& options) mutable {
    Result result = std::apply([&](auto&... each) { return function(options, each...); }, values);
    return [result = std::move(result)] { return Write(result); };
  };
  return Run(arguments.first(kHow), arguments[kHow], std::move(work));
}

template <auto kFunction>
PyMethodDef Method(const char* name) {
  const auto call = +[](PyObject*, PyObject* const* arguments, Py_ssize_t count) {
    return Guarded([&] { return Invoke(kFunction, Arguments(arguments, count)); });
  };
  // NOLINTNEXTLINE(bugprone-casting-through-void): the flag tells Python its real type.
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call)), METH_FASTCALL};
}

}  // namespace attnd::python
