# A toolchain file for 64-bit Arm Linux. `scripts/build --arm` uses it, and makes the sysroot that it
# names by default. The baseline is Armv8.0: only the files of kernels/cpu/a64fx are compiled for SVE.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)

cmake_path(SET sysroot NORMALIZE ${CMAKE_CURRENT_LIST_DIR}/../build/tools/arm64)
set(ATTND_SYSROOT ${sysroot} CACHE PATH "The root of the Arm libraries and their headers")
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES ATTND_SYSROOT)
set(CMAKE_SYSROOT ${ATTND_SYSROOT})
set(CMAKE_CROSSCOMPILING_EMULATOR qemu-aarch64 -cpu a64fx -L ${ATTND_SYSROOT})

# Programs, such as protoc, are this machine's. All else is the sysroot's.
set(CMAKE_FIND_ROOT_PATH_MODE_PROGRAM NEVER)
foreach(kind LIBRARY INCLUDE PACKAGE)
  set(CMAKE_FIND_ROOT_PATH_MODE_${kind} ONLY)
endforeach()
set(ENV{PKG_CONFIG_SYSROOT_DIR} ${ATTND_SYSROOT})
set(ENV{PKG_CONFIG_LIBDIR}
  ${ATTND_SYSROOT}/usr/lib/aarch64-linux-gnu/pkgconfig:${ATTND_SYSROOT}/usr/share/pkgconfig)

set(ATTND_CUDA OFF CACHE BOOL "")
set(ATTND_HIP OFF CACHE BOOL "")
