// cuDNN's graph library, loaded at run time, and its descriptors.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include <cudnn_graph.h>

#include "absl/status/status.h"

namespace attnd::cudnn {

struct Library {
  decltype(&cudnnCreate) create;
  decltype(&cudnnSetStream) set_stream;
  decltype(&cudnnGetErrorString) error_name;
  decltype(&cudnnGetLastErrorString) last_error;
  decltype(&cudnnBackendCreateDescriptor) create_descriptor;
  decltype(&cudnnBackendDestroyDescriptor) destroy_descriptor;
  decltype(&cudnnBackendSetAttribute) set;
  decltype(&cudnnBackendGetAttribute) get;
  decltype(&cudnnBackendFinalize) finalize;
  decltype(&cudnnBackendExecute) execute;
};

// Loads ATTND_CUDNN_LIBRARY, or without it libcudnn.so.9. Null unless that is cuDNN 9.10 or later.
const Library* FindLibrary();

// What follows needs the library.
absl::Status ToStatus(cudnnStatus_t status);

// Setters chain. After a failure they do nothing, and `status` keeps it.
class Descriptor {
 public:
  using Attribute = cudnnBackendAttributeName_t;

  explicit Descriptor(cudnnBackendDescriptorType_t type);

  template <typename T>
  Descriptor& Set(Attribute name, cudnnBackendAttributeType_t type, const T& value) {
    return SetAll(name, type, std::span(&value, 1));
  }
  template <typename T, size_t Extent>
  Descriptor& SetAll(Attribute name, cudnnBackendAttributeType_t type,
                     std::span<const T, Extent> values) {
    if (!status_.ok()) return *this;
    status_ = ToStatus(FindLibrary()->set(get(), name, type, std::ssize(values),
                                          static_cast<const void*>(values.data())));
    return *this;
  }
  // Keeps the parts alive, and takes over their failures.
  Descriptor& Link(Attribute name, const std::vector<Descriptor>& parts);
  Descriptor& Finalize();

  cudnnBackendDescriptor_t get() const { return handle_.get(); }
  const absl::Status& status() const { return status_; }

 private:
  std::vector<std::shared_ptr<const void>> parts_;
  std::shared_ptr<std::remove_pointer_t<cudnnBackendDescriptor_t>> handle_;
  absl::Status status_;
};

}  // namespace attnd::cudnn
