# What the NVIDIA and AMD modules have in common. Each compiles these sources for itself.
set(ATTND_GPU_HOST
  attention.cc call.cc device.cc gathered_attention.cc memory.cc pinned.cc projections.cc
  rows.cc select.cc staging.cc stream_context.cc stream_pool.cc table_cache.cc weight.cc
  kernels/select/plan.cc)
set(ATTND_GPU_KERNELS kernels/lists.cu kernels/pages.cu kernels/split_heads.cu
  kernels/latent/parts.cu kernels/latent/product.cu kernels/select/choose.cu kernels/select/score.cu)
list(TRANSFORM ATTND_GPU_HOST PREPEND ${PROJECT_SOURCE_DIR}/kernels/gpu/)
list(TRANSFORM ATTND_GPU_KERNELS PREPEND ${PROJECT_SOURCE_DIR}/kernels/gpu/)

# kernels/gpu knows no vendor. Whatever includes it is compiled with one of these lists of macros.
set(ATTND_NVIDIA_HEADERS
  [[ATTND_VENDOR_RUNTIME_HEADER="kernels/nvidia/common/vendor.h"]]
  [[ATTND_VENDOR_KERNEL_HEADER="kernels/nvidia/common/portable.cuh"]])
set(ATTND_AMD_HEADERS
  [[ATTND_VENDOR_RUNTIME_HEADER="kernels/mi300x/common/vendor.h"]]
  [[ATTND_VENDOR_KERNEL_HEADER="kernels/mi300x/common/portable.h"]])

# Makes lib/attnd/lib<name>.so from the shared host code and the given sources.
function(attnd_gpu_module name)
  add_library(${name} MODULE ${ATTND_GPU_HOST} ${ARGN})
  target_link_libraries(${name} PRIVATE attnd_api absl::synchronization)
  target_link_options(${name} PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)
  # Both modules can be loaded at once, and their shared code has the same names.
  set_target_properties(${name} PROPERTIES
    CXX_VISIBILITY_PRESET hidden LIBRARY_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/attnd)
  add_dependencies(attnd_modules ${name})
endfunction()
