#include "kernels/cpu/a64fx/sve_elements.h"

#include "kernels/cpu/a64fx/sve_kernels.h"
#include "kernels/cpu/simd/with_type.h"

namespace attnd::a64fx::sve {
namespace {

// These two round as ToFp8 and ToInt8 do. A code is its lane's low byte.
Bits Fp8Codes(Floats x) {
  const Floats magnitude = svmin_x(All(), svabs_x(All(), x), 448);
  const Bits normal = svsub_x(All(), RoundOff<20>(svreinterpret_u32(magnitude)), 120 << 3);
  const Bits subnormal = svreinterpret_u32(svadd_x(All(), magnitude, 0x1p14F));
  const Bits code = svsel(svcmplt(All(), magnitude, 0x1p-6F), subnormal, normal);
  const Bits sign = svand_x(All(), svlsr_x(All(), svreinterpret_u32(x), 24), 0x80);
  return svsel(IsNaN(x), svdup_u32(0x7f), svorr_x(All(), code, sign));
}

// The conversion saturates, and makes NaN 0.
Bits Int8Codes(Floats x) {
  const Ints rounded = svcvt_s32_x(All(), svrintn_x(All(), x));
  return svreinterpret_u32(svmax_x(All(), svmin_x(All(), rounded, 127), -128));
}

// Stores change(x) for each vector x of the row.
template <DType Type, typename Change>
ATTND_SHARED void WidenRow(const void* from, int count, float* to, Change change) {
  for (int64_t first = 0; first < count; first += Lanes()) {
    const svbool_t active = Within(first, count);
    Floats x = LoadAs<Type>(active, static_cast<const char*>(from) + first * SizeOf(Type));
    if constexpr (Type == DType::kFp8) x = svmul_x(All(), x, cpu::kFp8Unit);
    svst1(active, to + first, change(x));
  }
}

}  // namespace

void Widen(DType type, const void* from, int count, float* to) {
  cpu::WithType(type,
                [=]<DType Type>() { WidenRow<Type>(from, count, to, [](Floats x) { return x; }); });
}

void Dequantize(DType type, const void* from, int count, float scale, float* to) {
  const auto scaled = [=](Floats x) { return svmul_x(All(), x, scale); };
  if (type == DType::kFp8) return WidenRow<DType::kFp8>(from, count, to, scaled);
  WidenRow<DType::kInt8>(from, count, to, scaled);
}

void Narrow(DType type, const float* from, int count, void* to) {
  cpu::WithFloatType(type, [=]<DType Type>() {
    for (int64_t first = 0; first < count; first += Lanes()) {
      const svbool_t active = Within(first, count);
      StoreAs<Type>(active, static_cast<char*>(to) + first * SizeOf(Type),
                    svld1(active, from + first));
    }
  });
}

void Quantize(DType type, const float* from, int count, float scale, void* to) {
  for (int64_t first = 0; first < count; first += Lanes()) {
    const svbool_t active = Within(first, count);
    const Floats x = svdiv_x(All(), svld1(active, from + first), scale);
    svst1b(active, static_cast<uint8_t*>(to) + first,
           type == DType::kFp8 ? Fp8Codes(x) : Int8Codes(x));
  }
}

}  // namespace attnd::a64fx::sve
