// Marks the functions that CPU and GPU kernels share.
#pragma once

// Inlining is forced because x86 kernels are built with different -m flags: the linker must never
// be offered an AVX-512 copy of a function that baseline code also calls.
#if defined(__CUDACC__) || defined(__HIPCC__)
#define ATTND_SHARED __host__ __device__ __forceinline__
#else
#define ATTND_SHARED __attribute__((always_inline)) inline
#endif
