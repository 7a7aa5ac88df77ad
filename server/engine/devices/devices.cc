#include "server/engine/devices/devices.h"

#include <algorithm>
#include <array>
#include <filesystem>

#include <dlfcn.h>
#include <spdlog/spdlog.h>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "kernels/base/status_macros.h"
#include "kernels/cpu/backend.h"

namespace attnd::engine {
namespace {

namespace fs = std::filesystem;

constexpr std::array<const char*, 2> kModuleKinds = {"cuda", "hip"};

// Modules lie in ../lib/attnd, seen from the binary that holds this code. They are never unloaded.
fs::path ModulePath(const std::string& kind) {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&ModulePath), &self);
  const fs::path name = self.dli_fname == nullptr ? "" : self.dli_fname;
  std::error_code ignored;
  const fs::path binary =
      fs::canonical(name.extension() == ".so" ? name : "/proc/self/exe", ignored);
  return binary.parent_path().parent_path() / "lib/attnd" / ("libattnd_" + kind + ".so");
}

absl::StatusOr<const Module*> LoadModule(const std::string& kind) {
  const fs::path path = ModulePath(kind);
  if (std::error_code ignored; !fs::exists(path, ignored)) {
    return absl::UnimplementedError(
        absl::StrCat("this build has no ", kind, " module (", path.string(), ")"));
  }
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  const auto* module =
      static_cast<const Module*>(library == nullptr ? nullptr : dlsym(library, "attnd_module"));
  if (module == nullptr) return absl::FailedPreconditionError(dlerror());
  if (std::string_view(module->version) != ATTND_VERSION) {
    return absl::FailedPreconditionError(absl::StrCat(
        path.string(), " is from release ", module->version, ", but the server is " ATTND_VERSION));
  }
  return module;
}

absl::StatusOr<int> CountGpus(const std::string& kind, const BackendOptions& options) {
  ATTND_ASSIGN(const Module* module, LoadModule(kind));
  return module->count_devices(options);
}

// A machine with no module or no driver is an ordinary CPU machine. One that has a runtime with no
// GPU for it is worth a line.
spdlog::level::level_enum LevelOf(const absl::Status& no_gpus) {
  if (absl::IsUnimplemented(no_gpus) || absl::IsNotFound(no_gpus)) return spdlog::level::debug;
  return absl::IsUnavailable(no_gpus) ? spdlog::level::info : spdlog::level::warn;
}

absl::StatusOr<Backend> OpenDevice(const std::string& name, const BackendOptions& options) {
  if (name == "cpu") return cpu::OpenBackend(options);
  const std::pair<std::string, std::string> parts = absl::StrSplit(name, absl::MaxSplits(':', 1));
  int index = 0;
  if (std::ranges::count(kModuleKinds, parts.first) == 0 ||
      !absl::SimpleAtoi(parts.second, &index) || index < 0 || parts.second != absl::StrCat(index)) {
    return absl::InvalidArgumentError("expected auto, cpu, cuda:N or hip:N");
  }
  ATTND_ASSIGN(const Module* module, LoadModule(parts.first));
  ATTND_ASSIGN(const int count, module->count_devices(options));
  if (index >= count) {
    return absl::NotFoundError(
        absl::StrCat("this machine has ", count, " ", parts.first, count == 1 ? " GPU" : " GPUs"));
  }
  return module->open(index, options);
}

class DeviceList {
 public:
  explicit DeviceList(const BackendOptions& options) : options_(options) {}

  absl::Status Add(const std::string& name) {
    const auto named = [&](const Backend& backend) { return backend.device.name == name; };
    if (std::ranges::any_of(backends_, named)) return absl::OkStatus();
    ATTND_ASSIGN(Backend backend, OpenDevice(name, options_));
    const DeviceInfo& device = backend.device;
    if (!device.caveat.empty() && device.caveat_applies) {
      spdlog::warn("{}: {}", name, device.caveat);
    }
    for (const std::string& warning : device.warnings) spdlog::warn("{}: {}", name, warning);
    backends_.push_back(std::move(backend));
    return absl::OkStatus();
  }

  absl::Status AddAuto() {
    bool has_gpu = false;
    for (const std::string kind : kModuleKinds) {
      const absl::StatusOr<int> count = CountGpus(kind, options_);
      if (!count.ok()) {
        spdlog::log(LevelOf(count.status()), "no {} devices: {}", kind,
                    std::string(count.status().message()));
      }
      if (absl::IsUnavailable(count.status())) {
        idle_modules_.push_back(absl::StrCat("no ", kind, " devices: ", count.status().message()));
      }
      for (int index = 0; index < count.value_or(0); ++index) {
        const absl::Status added = Add(absl::StrCat(kind, ":", index));
        if (!added.ok()) {
          spdlog::warn("{}:{} is not used: {}", kind, index, std::string(added.message()));
        }
        has_gpu |= added.ok();
      }
    }
    return has_gpu ? absl::OkStatus() : Add("cpu");
  }

  // Status has only devices to show, so the first also tells of modules that found none.
  std::vector<Backend> Take() {
    for (const std::string& note : idle_modules_) {
      std::string& caveat = backends_.front().device.caveat;
      absl::StrAppend(&caveat, caveat.empty() ? "" : "; ", note);
    }
    return std::move(backends_);
  }

 private:
  BackendOptions options_;
  std::vector<Backend> backends_;
  std::vector<std::string> idle_modules_;
};

}  // namespace

absl::StatusOr<std::vector<Backend>> OpenDevices(const std::vector<std::string>& names,
                                                 const BackendOptions& options) {
  DeviceList list(options);
  for (const std::string& name : names) {
    const absl::Status added = name == "auto" ? list.AddAuto() : list.Add(name);
    if (!added.ok()) {
      return absl::Status(added.code(), absl::StrCat("--device ", name, ": ", added.message()));
    }
  }
  return list.Take();
}

}  // namespace attnd::engine
