#include "client/python/binding/calls.h"

#include <mutex>
#include <thread>

#include <sys/eventfd.h>
#include <unistd.h>

#include "client/cpp/base/fork.h"
#include "client/cpp/base/workers.h"
#include "kernels/base/descriptor.h"

namespace attnd::python {
namespace {

struct Pending {
  client::OwningProcess origin;
  std::stop_source stop;
  Descriptor ended{eventfd(0, EFD_CLOEXEC)};
  std::mutex running;
  std::function<PyObject*()> result;
};

// It also destroys the work, whose arguments may hold the last reference to a pool.
std::function<PyObject*()> Perform(Work& work, const client::CallOptions& options) {
  try {
    return std::exchange(work, nullptr)(options);
  } catch (const std::exception&) {
    return [error = std::current_exception()]() -> PyObject* { std::rethrow_exception(error); };
  }
}

PyObject* Block(client::CallOptions& options, Work& work) {
  struct {
    std::stop_source stop;
    std::thread::id caller = std::this_thread::get_id();
    PyThreadState* saved = nullptr;
  } call;
  options.stop = call.stop.get_token();
  options.interrupted = [&call, closed = std::move(options.interrupted)] {
    if (closed && closed()) return true;
    // Only the main thread handles signals.
    if (std::this_thread::get_id() != call.caller || gettid() != getpid()) return false;
    PyEval_RestoreThread(call.saved);
    if (!call.stop.stop_requested() && PyErr_CheckSignals() != 0) call.stop.request_stop();
    call.saved = PyEval_SaveThread();
    return call.stop.stop_requested();
  };
  options.reclaim = [&call] {
    if (std::this_thread::get_id() != call.caller || call.stop.stop_requested()) return;
    PyEval_RestoreThread(call.saved);
    PyObject* const cuda = PyImport_ImportModule("torch.cuda");
    if (cuda != nullptr) Py_XDECREF(PyObject_CallMethod(cuda, "empty_cache", nullptr));
    Py_XDECREF(cuda);
    if (PyErr_Occurred() != nullptr) call.stop.request_stop();
    call.saved = PyEval_SaveThread();
  };
  call.saved = PyEval_SaveThread();
  const std::function<PyObject*()> result = Perform(work, options);
  PyEval_RestoreThread(call.saved);
  return call.stop.stop_requested() ? nullptr : result();
}

Pending& PendingOf(Arguments arguments, size_t count) {
  if (arguments.size() != count) Raise(absl::InternalError("wrong number of arguments"));
  return *static_cast<Pending*>(const_cast<void*>(HeldBy(arguments[0], kMemory).object.get()));
}

}  // namespace

PyObject* Run(Arguments how, PyObject* subject, Work work) {
  const auto [blocks, timeout, reconnect] = ReadAll<bool, double, double>(how);
  client::CallOptions options = {.timeout = absl::Seconds(timeout),
                                 .retry_for = absl::InfiniteDuration(),
                                 .reconnect_for = absl::Seconds(reconnect)};
  if (PyCapsule_CheckExact(subject)) {
    const Held& held = HeldBy(subject, PyCapsule_GetName(subject));
    options.interrupted = [closed = held.closed] { return closed->load(); };
  }
  if (blocks) return Block(options, work);
  const auto pending = std::make_shared<Pending>();
  if (pending->ended.get() < 0) return PyErr_SetFromErrno(PyExc_OSError);
  options.stop = pending->stop.get_token();
  PyObject* const pair =
      Checked(Py_BuildValue("Ni", NewHandle(pending, kMemory), pending->ended.get()));
  client::StartCall(
      subject, options, [pending, work = std::move(work)](const client::CallOptions& left) mutable {
        if (const std::lock_guard lock(pending->running); !left.stop.stop_requested()) {
          pending->result = Perform(work, left);
        }
        eventfd_write(pending->ended.get(), 1);
      });
  return pair;
}

PyObject* Finish(Arguments pending) {
  Pending& call = PendingOf(pending, 1);
  const std::lock_guard lock(call.running);
  return std::exchange(call.result, nullptr)();
}

PyObject* Cancel(Arguments arguments) {
  Pending& call = PendingOf(arguments, 2);
  if (call.origin.inherited()) return Py_NewRef(Py_None);
  const bool waits = arguments[1] == Py_True;
  PyThreadState* const saved = PyEval_SaveThread();
  call.stop.request_stop();
  if (waits) {
    const std::lock_guard lock(call.running);
    call.result = nullptr;
  }
  PyEval_RestoreThread(saved);
  return Py_NewRef(Py_None);
}

PyObject* Guarded(absl::FunctionRef<PyObject*()> call) {
  try {
    return call();
  } catch (const PythonError&) {
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
    return nullptr;
  }
}

}  // namespace attnd::python
