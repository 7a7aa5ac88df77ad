// NVIDIA's profiling library. It is loaded at run time, so that the module works without it.
#pragma once

#include <string>

#include <cupti_result.h>

#include "kernels/base/status_macros.h"

namespace attnd::cuda {

// A handle to the library, which is never unloaded.
class Cupti {
 public:
  // ATTND_CUPTI_LIBRARY, or else the library of the CUDA release that the module was built with.
  static std::string DefaultFile();
  static absl::StatusOr<Cupti> Load(const std::string& file);

  // UNAVAILABLE means that trying again may help.
  template <typename Parameters>
  absl::Status Call(const char* name, Parameters& parameters) const {
    ATTND_ASSIGN(void* const function, Find(name));
    return ToStatus(name, reinterpret_cast<CUptiResult (*)(Parameters*)>(function)(&parameters));
  }

 private:
  explicit Cupti(void* handle) : handle_(handle) {}

  absl::StatusOr<void*> Find(const char* name) const;
  absl::Status ToStatus(const char* name, CUptiResult result) const;

  void* handle_;
};

// Each of CUPTI's functions takes one struct, which starts with its own size.
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define ATTND_CUPTI_PARAMETERS(type, ...) \
  type { .structSize = type##_STRUCT_SIZE, __VA_ARGS__ }

// The unevaluated call checks the name and the struct against the header.
#define ATTND_CUPTI_CALL(cupti, function, parameters) \
  (void(sizeof(function(&(parameters)))), (cupti).Call(#function, parameters))

}  // namespace attnd::cuda
