# Finds a toolchain for the AMD module, and sets ATTND_HAS_HIP. With one, it gives the target
# hip::host, the compiler ATTND_HIP_CLANG and the function attnd_compile_hip.
set(ATTND_HIP_HOST module.cc xcds.cc)
set(ATTND_HIP_KERNELS decode.hip general.hip merge.hip prefill.hip probe.hip projection.hip)
list(TRANSFORM ATTND_HIP_HOST PREPEND ${PROJECT_SOURCE_DIR}/kernels/mi300x/)
list(TRANSFORM ATTND_HIP_KERNELS PREPEND ${PROJECT_SOURCE_DIR}/kernels/mi300x/kernels/)

set(ATTND_HIP_TOOLS ${PROJECT_BINARY_DIR}/tools/hip CACHE PATH
  "Where scripts/test unpacks enough of HIP to compile and link the module without ROCm")
set(ATTND_HAS_HIP OFF)
set(ATTND_HAS_ROCM OFF)  # Without it, the module is for checking: its runtime knows no gfx942.
set(oldest 6.0)  # The first release for MI300X.

# Sets ATTND_HAS_ROCPROFILER. AMD calls the SDK's counting interface experimental, and has changed it
# between releases. One that counters.cc does not fit costs the counters, and not the whole module.
function(attnd_find_rocprofiler)
  # This header came with rocprofiler-sdk 1.0, in ROCm 7.
  find_path(ATTND_ROCPROFILER_INCLUDE rocprofiler-sdk/counter_config.h HINTS ${hip_INCLUDE_DIR})
  if(ATTND_ROCPROFILER_INCLUDE AND NOT ATTND_HAS_ROCPROFILER)
    set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
    try_compile(ATTND_HAS_ROCPROFILER SOURCES ${PROJECT_SOURCE_DIR}/kernels/mi300x/counters.cc
      CMAKE_FLAGS "-DINCLUDE_DIRECTORIES=${PROJECT_SOURCE_DIR};${ATTND_ROCPROFILER_INCLUDE}"
      LINK_LIBRARIES absl::statusor OUTPUT_VARIABLE errors)
  endif()
  if(NOT ATTND_HAS_ROCPROFILER)
    message(STATUS "No L2 counters on AMD: they need a rocprofiler-sdk 1.x that fits\n${errors}")
  endif()
endfunction()

if(ATTND_HIP)
  # ROCm's package looks for its own dependencies on this path.
  list(APPEND CMAKE_PREFIX_PATH $ENV{ROCM_PATH} /opt/rocm)
  set(HIP_PLATFORM amd)
  set(GPU_TARGETS gfx942)  # Or it runs a tool that asks the GPU.
  set(AMDGPU_TARGETS gfx942)
  find_package(hip CONFIG QUIET)
endif()

if(ATTND_HIP AND hip_FOUND AND hip_VERSION VERSION_GREATER_EQUAL oldest)
  # AMD's packages bring their own clang. A distribution's hipcc knows which of its own to call.
  find_program(CMAKE_HIP_COMPILER clang++ NO_DEFAULT_PATH
    PATHS ${HIP_PACKAGE_PREFIX_DIR}/lib/llvm/bin ${HIP_PACKAGE_PREFIX_DIR}/llvm/bin)
  find_program(CMAKE_HIP_COMPILER hipcc REQUIRED HINTS ${hip_BIN_INSTALL_DIR})
  set(ATTND_HIP_CLANG ${CMAKE_HIP_COMPILER})
  set(ATTND_HIP_FLAGS --rocm-path=${HIP_PACKAGE_PREFIX_DIR})
  set(ATTND_HAS_HIP ON)
  set(ATTND_HAS_ROCM ON)
  if(ATTND_ROCPROFILER)
    attnd_find_rocprofiler()
  endif()
  message(STATUS "Building the AMD module with HIP ${hip_VERSION}")
elseif(ATTND_HIP AND EXISTS ${ATTND_HIP_TOOLS}/usr/include/hip/hip_runtime.h)
  find_program(ATTND_HIP_CLANG clang++-22 REQUIRED)
  find_library(ATTND_HIP_RUNTIME libamdhip64.so.5 REQUIRED)
  file(GLOB bitcode ${ATTND_HIP_TOOLS}/usr/lib/llvm-*/lib/clang/*/amdgcn/bitcode)
  # These headers ask for a macro that clang no longer defines.
  set(ATTND_HIP_FLAGS --rocm-path=${ATTND_HIP_TOOLS}/usr --hip-version=5.7.1
    --rocm-device-lib-path=${bitcode} -D__AMDGCN_WAVEFRONT_SIZE=64)
  if(NOT TARGET hip::host)
    add_library(hip::host INTERFACE IMPORTED)
  endif()
  set_target_properties(hip::host PROPERTIES
    INTERFACE_INCLUDE_DIRECTORIES ${ATTND_HIP_TOOLS}/usr/include
    INTERFACE_COMPILE_DEFINITIONS __HIP_PLATFORM_AMD__
    INTERFACE_LINK_LIBRARIES ${ATTND_HIP_RUNTIME})
  set(ATTND_HAS_HIP ON)
  message(STATUS "Building the AMD module only to check it, as ROCm is not installed")
else()
  message(STATUS "No AMD module: it needs ATTND_HIP=ON and ROCm ${oldest} or later")
endif()

# Compiles the given sources for gfx942, and lists their objects in `objects`. CMake's own HIP
# language needs a whole ROCm, and this way CI runs the commands that an owner's build does.
function(attnd_compile_hip objects)
  list(TRANSFORM ATTND_AMD_HEADERS PREPEND -D OUTPUT_VARIABLE headers)
  set(flags -x hip -std=c++20 -O3 -fPIC -fvisibility=hidden --offload-arch=gfx942
    -mcode-object-version=5 -include hip/hip_runtime.h -I${PROJECT_SOURCE_DIR} ${ATTND_HIP_FLAGS}
    ${headers} -Wall $<$<BOOL:${ATTND_WERROR}>:-Werror>)
  if(NOT ATTND_HAS_ROCM)  # For scripts/lint, whose clang-tidy may not read ROCm's own headers.
    file(GENERATE OUTPUT ${PROJECT_BINARY_DIR}/hip_flags/compile_flags.txt
      CONTENT "$<JOIN:${flags};--offload-device-only,\n>\n")
  endif()
  file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/hip)
  foreach(source IN LISTS ARGN)
    cmake_path(GET source STEM stem)
    set(object ${CMAKE_CURRENT_BINARY_DIR}/hip/${stem}.o)
    add_custom_command(OUTPUT ${object}
      COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} ${ATTND_HIP_CLANG} ${flags}
        -MD -MF ${object}.d -c ${source} -o ${object}
      DEPENDS ${source} DEPFILE ${object}.d COMMENT "Building ${stem} for gfx942"
      COMMAND_EXPAND_LISTS VERBATIM)
    list(APPEND made ${object})
  endforeach()
  set(${objects} ${made} PARENT_SCOPE)
endfunction()
