#include "server/engine/planning/checked_kernel.h"

#include "server/base/errors.h"

namespace attnd::engine {

bool Fits(const CheckedKernel& checked, const Problem& problem) {
  const Precision precision = checked.kernel->precision();
  return checked.check.ok() && (precision == Precision::kExact || precision == problem.precision) &&
         checked.kernel->Supports(problem);
}

bool Fits(const CheckedProjectionKernel& checked, const Projection& projection) {
  return checked.check.ok() && checked.kernel->Supports(projection);
}

absl::Status OnlyDisabledKernels() {
  return absl::UnimplementedError("only a kernel that failed its check at start takes this call");
}

absl::Status Unfit(const char* field, const std::string& name, const absl::Status& check) {
  return Unmet(field, " is \"", name, "\", which ",
               check.ok() ? "does not support this call's type, sizes or options"
                          : "failed its check at start");
}

}  // namespace attnd::engine
