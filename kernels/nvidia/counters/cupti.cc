#include "kernels/nvidia/counters/cupti.h"

#include <cstdlib>

#include <cuda.h>
#include <dlfcn.h>

#include "absl/strings/str_cat.h"

namespace attnd::cuda {

std::string Cupti::DefaultFile() {
  const char* chosen = std::getenv("ATTND_CUPTI_LIBRARY");
  if (chosen != nullptr && *chosen != 0) return chosen;
  return absl::StrCat("libcupti.so.", CUDA_VERSION / 1000);
}

absl::StatusOr<Cupti> Cupti::Load(const std::string& file) {
  if (void* handle = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL)) return Cupti(handle);
  return absl::FailedPreconditionError(absl::StrCat(
      "CUPTI did not load (", dlerror(), "): install it, or set ATTND_CUPTI_LIBRARY to its path"));
}

absl::StatusOr<void*> Cupti::Find(const char* name) const {
  if (void* function = dlsym(handle_, name)) return function;
  return absl::FailedPreconditionError(
      absl::StrCat("this CUPTI has no ", name, ": that of CUDA 12.6 or later is needed"));
}

absl::Status Cupti::ToStatus(const char* name, CUptiResult result) const {
  if (result == CUPTI_SUCCESS) return absl::OkStatus();
  const char* text = nullptr;
  ATTND_ASSIGN(void* const describe, Find("cuptiGetResultString"));
  reinterpret_cast<decltype(&cuptiGetResultString)>(describe)(result, &text);
  const std::string failure = absl::StrCat(name, ": ", text == nullptr ? "failed" : text);
  switch (result) {
    case CUPTI_ERROR_HARDWARE_BUSY:
      return absl::UnavailableError(absl::StrCat(
          "a profiler, DCGM or another server holds the GPU's counters (", failure, ")"));
    case CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED:
      return absl::FailedPreconditionError(
          absl::StrCat("this process runs under a profiler or sanitizer (", failure, ")"));
    case CUPTI_ERROR_INSUFFICIENT_PRIVILEGES:
      return absl::PermissionDeniedError(absl::StrCat(
          "the GPU's counters need CAP_PERFMON or CAP_SYS_ADMIN, or the driver's option "
          "NVreg_RestrictProfilingToAdminUsers=0 (",
          failure, ")"));
    case CUPTI_ERROR_HARDWARE:
    case CUPTI_ERROR_OUT_OF_MEMORY:
    case CUPTI_ERROR_UNKNOWN:
      return absl::UnavailableError(failure);
    default:
      return absl::FailedPreconditionError(failure);
  }
}

}  // namespace attnd::cuda
