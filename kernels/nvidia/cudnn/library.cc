#include "kernels/nvidia/cudnn/library.h"

#include <array>
#include <cstdlib>
#include <optional>

#include <dlfcn.h>

#include "absl/strings/str_cat.h"

namespace attnd::cudnn {
namespace {

constexpr size_t kOldest = 91000;

// It is never unloaded.
std::optional<Library> Load() {
  const char* chosen = std::getenv("ATTND_CUDNN_LIBRARY");
  if (chosen != nullptr && *chosen == 0) return std::nullopt;
  void* file = dlopen(chosen == nullptr ? "libcudnn.so.9" : chosen, RTLD_NOW | RTLD_LOCAL);
  if (file == nullptr) return std::nullopt;
  const auto find = [&]<typename Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(file, name));
    return function != nullptr;
  };
  decltype(&cudnnGetVersion) version = nullptr;
  Library library{};
  const bool usable = find(version, "cudnnGetVersion") && version() >= kOldest &&
                      find(library.create, "cudnnCreate") &&
                      find(library.set_stream, "cudnnSetStream") &&
                      find(library.error_name, "cudnnGetErrorString") &&
                      find(library.last_error, "cudnnGetLastErrorString") &&
                      find(library.create_descriptor, "cudnnBackendCreateDescriptor") &&
                      find(library.destroy_descriptor, "cudnnBackendDestroyDescriptor") &&
                      find(library.set, "cudnnBackendSetAttribute") &&
                      find(library.get, "cudnnBackendGetAttribute") &&
                      find(library.finalize, "cudnnBackendFinalize") &&
                      find(library.execute, "cudnnBackendExecute");
  return usable ? std::optional(library) : std::nullopt;
}

}  // namespace

const Library* FindLibrary() {
  static const std::optional<Library> library = Load();
  return library ? &*library : nullptr;
}

absl::Status ToStatus(cudnnStatus_t status) {
  if (status == CUDNN_STATUS_SUCCESS) return absl::OkStatus();
  std::array<char, 512> reason{};
  FindLibrary()->last_error(reason.data(), reason.size());
  return absl::InternalError(absl::StrCat(FindLibrary()->error_name(status), ": ", reason.data()));
}

Descriptor::Descriptor(cudnnBackendDescriptorType_t type) {
  cudnnBackendDescriptor_t handle = nullptr;
  status_ = ToStatus(FindLibrary()->create_descriptor(type, &handle));
  if (status_.ok()) handle_.reset(handle, FindLibrary()->destroy_descriptor);
}

Descriptor& Descriptor::Link(Attribute name, const std::vector<Descriptor>& parts) {
  std::vector<cudnnBackendDescriptor_t> handles;
  for (const Descriptor& part : parts) {
    status_.Update(part.status());
    handles.push_back(part.get());
    parts_.push_back(std::make_shared<const Descriptor>(part));
  }
  return SetAll(name, CUDNN_TYPE_BACKEND_DESCRIPTOR,
                std::span<const cudnnBackendDescriptor_t>(handles));
}

Descriptor& Descriptor::Finalize() {
  if (status_.ok()) status_ = ToStatus(FindLibrary()->finalize(get()));
  return *this;
}

}  // namespace attnd::cudnn
