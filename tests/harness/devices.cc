// Takes the place of server/engine/devices/devices.cc in the harness's one binary. The module is
// linked in, so there is no library that a server could load.
#include "server/engine/devices/devices.h"

#include "kernels/base/status_macros.h"

extern "C" const attnd::Module attnd_module;

namespace attnd::engine {

absl::StatusOr<std::vector<Backend>> OpenDevices(const std::vector<std::string>& /*names*/,
                                                 const BackendOptions& options) {
  ATTND_TRY(attnd_module.count_devices({}).status());
  std::vector<Backend> backends;
  ATTND_ASSIGN(backends.emplace_back(), attnd_module.open(0, options));
  return backends;
}

}  // namespace attnd::engine
