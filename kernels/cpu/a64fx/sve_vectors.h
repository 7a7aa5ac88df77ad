// Short names for whole SVE vectors, and arrays of them that stay in registers.
//
// Everything here and in the other sve_ headers is inlined by force, so that the linker is never
// offered code for SVE in place of the baseline's.
#pragma once

#include <cstdint>

#include <arm_sve.h>

#include "kernels/base/host_device.h"

namespace attnd::a64fx::sve {

using Floats = svfloat32_t;
using Ints = svint32_t;
using Bits = svuint32_t;

// A multiple of 4 up to 64, and not always a power of two.
ATTND_SHARED int64_t Lanes() { return static_cast<int64_t>(svcntw()); }
ATTND_SHARED svbool_t All() { return svptrue_b8(); }
// The lanes that hold elements [first, count).
ATTND_SHARED svbool_t Within(int64_t first, int64_t count) { return svwhilelt_b32(first, count); }

// These two take the index of a whole vector.
template <typename Element>
ATTND_SHARED auto Load(const Element* from, int64_t vector = 0) {
  return svld1_vnum(All(), from, vector);
}

ATTND_SHARED void Store(float* to, int64_t vector, Floats x) { svst1_vnum(All(), to, vector, x); }

// From memory this is one LD1RW, which takes no arithmetic pipe. A64FX runs the indexed FMLA, which
// would save the load, at half rate.
ATTND_SHARED Floats Splat(float x) { return svdup_f32(x); }

// sum += a * b. The merging form leaves the sum in its register, whereas the don't-care form lets
// the compiler copy it.
ATTND_SHARED void AddProduct(Floats& sum, Floats a, Floats b) { sum = svmla_m(All(), sum, a, b); }

// Returns its argument, and keeps the compiler from working it out again for each use.
template <typename Element>
ATTND_SHARED const Element* Opaque(const Element* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// An SVE vector has no size at compile time, so it can be neither an array's element nor a member.
// This is an array of Count local variables. In loops that are fully unrolled, the compiler keeps
// them in registers.
template <int Count>
class Registers {
 public:
  // Calls body(Registers) with vectors of zeros.
  template <typename Body, typename... Made>
  ATTND_SHARED static void Zeroed(Body body, Made*... made) {
    if constexpr (sizeof...(Made) == Count) {
      body(Registers(made...));
    } else {
      Floats next = Splat(0);
      Zeroed(body, made..., &next);
    }
  }

  template <typename... Made>
  ATTND_SHARED explicit Registers(Made*... made) : vectors_{made...} {}

  ATTND_SHARED Floats& operator[](int index) const { return *vectors_[index]; }

  // Calls body(index) for each vector, unrolled.
  template <typename Body>
  ATTND_SHARED void Each(Body body) const {
#pragma GCC unroll 32
    for (int index = 0; index < Count; ++index) body(index);
  }

 private:
  Floats* vectors_[Count];
};

}  // namespace attnd::a64fx::sve
