# Sets ATTND_HAS_CUDA, and enables the language if it is true.
set(ATTND_HAS_CUDA OFF)
set(oldest 12.5)  # The first with cudaGetDriverEntryPointByVersion.
if(ATTND_CUDA)
  find_package(CUDAToolkit ${oldest} QUIET)
endif()

if(ATTND_CUDA AND CUDAToolkit_FOUND AND CUDAToolkit_NVCC_EXECUTABLE)
  if(NOT CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE} CACHE FILEPATH "CUDA compiler" FORCE)
  endif()
  enable_language(CUDA)
  set(CMAKE_CUDA_STANDARD 20)
  if(CMAKE_VERSION VERSION_LESS 3.25.2)  # Debian 12's CMake does not know this flag of nvcc.
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  endif()
  set(ATTND_HAS_CUDA ON)
  message(STATUS "Building the NVIDIA module with CUDA ${CUDAToolkit_VERSION}")
else()
  message(STATUS "No NVIDIA module: it needs ATTND_CUDA=ON and CUDA Toolkit ${oldest} or later")
endif()
