attnd_sources(sources api)
add_library(attnd_api STATIC ${sources})
target_link_libraries(attnd_api PUBLIC absl::status absl::statusor absl::strings)

attnd_sources(sources reference)
add_library(attnd_reference STATIC ${sources})
target_link_libraries(attnd_reference PUBLIC attnd_api absl::str_format)

attnd_sources(sources cpu/attention cpu/host cpu/latent cpu/projection cpu/select cpu/simd)
add_library(attnd_cpu STATIC ${sources}
  cpu/backend.cc cpu/device.cc cpu/a64fx/detect.cc cpu/x86/micro_kernels.cc)
target_link_libraries(attnd_cpu PUBLIC attnd_api PRIVATE PkgConfig::hwloc Threads::Threads)
target_compile_options(attnd_cpu PRIVATE -ffp-contract=fast)
# GCC limits inlining by the size of a unit, so vector loops have one to themselves.
set_source_files_properties(cpu/simd/vector/portable.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(attnd_cpu PRIVATE cpu/x86/amx.cc cpu/x86/avx2.cc cpu/x86/avx512.cc cpu/x86/bf16.cc
    cpu/x86/bf16_decode.cc cpu/x86/vnni.cc)
  set(dot_vectors -mavx512f -mavx512bw -mavx512dq -mfma)
  set_source_files_properties(cpu/x86/amx.cc cpu/x86/bf16.cc PROPERTIES
    COMPILE_OPTIONS "${dot_vectors};-mavx512bf16")
  set_source_files_properties(cpu/x86/bf16_decode.cc PROPERTIES
    COMPILE_OPTIONS "${dot_vectors};-mavx512bf16;-mavx512vbmi")
  set_source_files_properties(cpu/x86/vnni.cc PROPERTIES COMPILE_OPTIONS "${dot_vectors};-mavx512vnni")
  set_source_files_properties(cpu/x86/avx2.cc PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set_source_files_properties(cpu/x86/avx512.cc PROPERTIES COMPILE_OPTIONS "-mavx512f;-mavx512bw;-mfma")
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  set(ATTND_SVE_OPTIONS -march=armv8.2-a+sve -mtune=a64fx)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # The source keeps dependent instructions apart, and GCC, which has no model of the chip's
    # pipes, would bring them together.
    list(APPEND ATTND_SVE_OPTIONS -fno-tree-ter -fno-schedule-insns -fno-schedule-insns2)
  endif()
  set(sve cpu/a64fx/sve_decode.cc cpu/a64fx/sve_elements.cc cpu/a64fx/sve_kernels.cc cpu/a64fx/sve_prefill.cc
    cpu/a64fx/sve_products.cc cpu/a64fx/sve_softmax.cc)
  target_sources(attnd_cpu PRIVATE ${sve} cpu/a64fx/sdot.cc)
  set_source_files_properties(${sve} PROPERTIES COMPILE_OPTIONS "${ATTND_SVE_OPTIONS}")
  set_source_files_properties(cpu/a64fx/sdot.cc PROPERTIES
    COMPILE_OPTIONS "${ATTND_SVE_OPTIONS};-msve-vector-bits=512")
endif()

include(${PROJECT_SOURCE_DIR}/cmake/cuda.cmake)
# Builds whichever GPU modules this machine can.
add_custom_target(attnd_modules)
if(ATTND_HAS_CUDA)
  add_library(attnd_cuda_general OBJECT nvidia/blackwell/describe.cu nvidia/ampere/decode.cu nvidia/ampere/general.cu
    nvidia/ampere/head_product.cu
    nvidia/common/merge.cu nvidia/ampere/project.cu nvidia/ampere/project_few.cu nvidia/common/widen.cu ${ATTND_GPU_KERNELS})
  set_target_properties(attnd_cuda_general PROPERTIES CUDA_ARCHITECTURES OFF UNITY_BUILD OFF)
  target_compile_options(attnd_cuda_general PRIVATE ${ATTND_CUDA_PORTABLE_CODE})

  add_library(attnd_hopper OBJECT
    nvidia/hopper/prefill/bf16.cu nvidia/hopper/prefill/f16.cu
    nvidia/hopper/prefill/fp8.cu nvidia/hopper/latent.cu nvidia/hopper/prefill/pack.cu nvidia/hopper/prefill/prefill.cu
    nvidia/hopper/project/split.cu nvidia/hopper/project/tiles.cc nvidia/hopper/project/whole.cu
    nvidia/hopper/select/score.cu
    nvidia/common/tensor_map.cc nvidia/hopper/wide/wide.cu)
  set_target_properties(attnd_hopper PROPERTIES CUDA_ARCHITECTURES "90a-real" UNITY_BUILD OFF)
  # Exact division calls a subroutine, and a call serialises the products that are in flight.
  target_compile_options(attnd_hopper PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--use_fast_math>)
  target_link_libraries(attnd_hopper PRIVATE CUDA::toolkit)
  if(ATTND_WERROR)
    set_property(TARGET attnd_hopper PROPERTY CUDA_COMPILER_LAUNCHER
      ${PROJECT_SOURCE_DIR}/cmake/refuse_slow_wgmma.sh ${CMAKE_CUDA_COMPILER_LAUNCHER})
  endif()

  # The runtime is linked statically, and finds the driver when it is first used.
  attnd_gpu_module(attnd_cuda nvidia/blackwell/image.cc nvidia/blackwell/kernels.cc nvidia/module.cc)
  include(${PROJECT_SOURCE_DIR}/cmake/tile.cmake)
  attnd_embed_tile(attnd_cuda nvidia/blackwell/attention.cu nvidia/blackwell/image.cc)
  if(ATTND_CUDNN AND ATTND_CUDNN_INCLUDE)
    target_sources(attnd_cuda PRIVATE nvidia/cudnn/graph.cc nvidia/cudnn/kernel.cc nvidia/cudnn/library.cc)
    target_sources(attnd_cuda_general PRIVATE nvidia/cudnn/passes.cu)
    target_include_directories(attnd_cuda SYSTEM PRIVATE ${ATTND_CUDNN_INCLUDE})
    set_property(SOURCE nvidia/module.cc APPEND PROPERTY COMPILE_DEFINITIONS ATTND_HAS_CUDNN)
    target_link_libraries(attnd_cuda PRIVATE ${CMAKE_DL_LIBS})
  endif()
  if(ATTND_CUPTI_INCLUDE)
    add_library(attnd_cupti STATIC nvidia/counters/counters.cc nvidia/counters/cupti.cc nvidia/counters/pm_sampler.cc)
    target_include_directories(attnd_cupti SYSTEM PUBLIC ${ATTND_CUPTI_INCLUDE})
    target_link_libraries(attnd_cupti PUBLIC attnd_api CUDA::toolkit ${CMAKE_DL_LIBS})
    target_link_libraries(attnd_cuda PRIVATE attnd_cupti)
    set_property(SOURCE nvidia/module.cc APPEND PROPERTY COMPILE_DEFINITIONS ATTND_HAS_CUPTI)
  endif()
  foreach(target attnd_cuda attnd_cuda_general attnd_hopper)
    target_compile_definitions(${target} PRIVATE ${ATTND_NVIDIA_HEADERS})
  endforeach()
  target_link_libraries(attnd_cuda PRIVATE attnd_cuda_general attnd_hopper CUDA::cudart_static)
  install(TARGETS attnd_cuda LIBRARY DESTINATION lib/attnd COMPONENT server)
endif()

if(ATTND_HAS_HIP)
  attnd_compile_hip(hip_objects ${ATTND_HIP_KERNELS} ${ATTND_GPU_KERNELS})
  attnd_gpu_module(attnd_hip ${ATTND_HIP_HOST} ${hip_objects})
  target_compile_definitions(attnd_hip PRIVATE ${ATTND_AMD_HEADERS})
  target_link_libraries(attnd_hip PRIVATE hip::host)
  if(ATTND_ROCPROFILER AND ATTND_HAS_ROCPROFILER)
    # The library is loaded at run time, if it is there. ROCm keeps it beside the HIP runtime.
    target_sources(attnd_hip PRIVATE mi300x/counters.cc)
    # Few builds have this file, so a clash of its names with others could go unseen.
    set_source_files_properties(mi300x/counters.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
    target_include_directories(attnd_hip SYSTEM PRIVATE ${ATTND_ROCPROFILER_INCLUDE})
    target_compile_definitions(attnd_hip PRIVATE ATTND_ROCPROFILER_LIBRARY="librocprofiler-sdk.so.1")
    target_link_libraries(attnd_hip PRIVATE ${CMAKE_DL_LIBS})
  endif()
  if(ATTND_HAS_ROCM)
    set_target_properties(attnd_hip PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
    install(TARGETS attnd_hip LIBRARY DESTINATION lib/attnd COMPONENT server)
  endif()
endif()
