#include "kernels/nvidia/blackwell/image.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "kernels/nvidia/common/vendor.h"

// The build lists the images, of which there are none without the Tile compiler.
#define ATTND_IMAGE(symbol, path, ...)                                             \
  asm(".pushsection .attnd_tile, \"a\"\n.balign 16\n" #symbol ":\n.incbin \"" path \
      "\"\n.popsection");                                                          \
  extern "C" __attribute__((visibility("hidden"))) const char symbol;
#include "images.inc"
#undef ATTND_IMAGE

namespace attnd::blackwell {
namespace {

using cuda::FindInDriver;

absl::Status Check(CUresult result) {
  if (result == CUDA_SUCCESS) return absl::OkStatus();
  const char* text = nullptr;
  FindInDriver<PFN_cuGetErrorString_v6000>("cuGetErrorString")(result, &text);
  return absl::InternalError(absl::StrCat("the driver cannot load a Tile kernel: ",
                                          text == nullptr ? "unknown error" : text));
}

// For all devices. It is never unloaded.
absl::StatusOr<CUkernel> Load(const Image& image) {
  static std::mutex mutex;
  static std::map<const void*, CUkernel> loaded;
  const std::scoped_lock lock(mutex);
  if (const auto found = loaded.find(image.code); found != loaded.end()) return found->second;
  const auto load = FindInDriver<PFN_cuLibraryLoadData_v12000>("cuLibraryLoadData");
  const auto kernel_of = FindInDriver<PFN_cuLibraryGetKernel_v12000>("cuLibraryGetKernel");
  CUlibrary library = nullptr;
  CUkernel kernel = nullptr;
  ATTND_TRY(Check(load(&library, image.code, nullptr, nullptr, 0, nullptr, nullptr, 0)));
  ATTND_TRY(Check(kernel_of(&kernel, library, "attend")));
  return loaded[image.code] = kernel;
}

}  // namespace

const std::vector<Image>& Images() {
#define ATTND_IMAGE(symbol, path, architecture, rows, keys, type, dim, form) \
  {{architecture, {rows, keys}, DType::type, dim, Form::form}, &(symbol)},
  static const std::vector<Image> images = {
#include "images.inc"
  };
#undef ATTND_IMAGE
  return images;
}

// Tile code uses all that its architecture has, so it runs on no other.
bool HasTileCode(const cudaDeviceProp& device) {
  return std::ranges::any_of(Images(), [&](const Image& image) {
    return image.variant.architecture == ArchitectureOf(device);
  });
}

absl::StatusOr<CUfunction> FindTileKernel(const Variant& variant) {
  static const auto function_of =
      FindInDriver<PFN_cuKernelGetFunction_v12000>("cuKernelGetFunction");
  const auto image = std::ranges::find(Images(), variant, &Image::variant);
  if (image == Images().end()) return absl::InternalError("this build lacks a Tile kernel");
  ATTND_ASSIGN(CUkernel kernel, Load(*image));
  CUfunction function = nullptr;
  ATTND_TRY(Check(function_of(&function, kernel)));
  return function;
}

// The driver reads a block's threads and shared memory from the kernel. The runtime numbers its
// errors as the driver does.
cudaError_t LaunchTileKernel(CUfunction kernel, dim3 blocks, void** parameters,
                             cudaStream_t stream) {
  static const auto launch = FindInDriver<PFN_cuLaunchKernel_v4000>("cuLaunchKernel");
  return static_cast<cudaError_t>(
      launch(kernel, blocks.x, blocks.y, 1, 1, 1, 1, 0, stream, parameters, nullptr));
}

}  // namespace attnd::blackwell
