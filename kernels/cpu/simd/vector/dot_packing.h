// Quantises and packs the operands of dot products. vector_dots.h says what `Form` gives.
#pragma once

#include <cstdint>
#include <cstring>

#include "kernels/base/host_device.h"
#include "kernels/cpu/simd/dot_kernels.h"
#include "kernels/cpu/simd/vector/vector_math.h"

namespace attnd::cpu {

template <typename Form>
class DotPacking {
 public:
  using Floats = typename Form::Floats;
  using Ints = typename Form::Ints;

  // Magnitudes are compared by their bits, which puts NaN above all others.
  static Ints Larger(Ints a, Ints b) { return a > b ? a : b; }
  static Ints MagnitudeOf(Floats x) { return reinterpret_cast<Ints>(x) & 0x7fffffff; }
  // The largest magnitude as a divisor that leaves no code infinite, and no scale denormal.
  static Floats RangeOf(Ints largest) {
    return reinterpret_cast<Floats>(Larger(largest, MagnitudeOf(Math::Splat(4e-36F))));
  }

  // Stores the codes of vector(0), vector(1), ... up to `count` elements.
  template <bool Unsigned, typename Vector>
  ATTND_SHARED static void StoreCodes(int count, char* to, Vector vector) {
    for (int i = 0; i < count / kDotLanes; i += 4, to += kGranule) {
      Form::template StoreBytes<Unsigned>(vector(i), vector(i + 1), vector(i + 2), vector(i + 3),
                                          to);
    }
  }

  static PackedRow PackRow(const float* from, int count, const float* centre, char* to) {
    const auto* row = reinterpret_cast<const Floats*>(from);
    if constexpr (Form::kInt8) {
      const auto* middle = reinterpret_cast<const Floats*>(centre);
      const auto plain = [=](int i) { return row[i]; };
      const Floats range = RangeOver(count, plain);
      if (middle != nullptr) {
        const auto centred = [=](int i) { return row[i] - middle[i]; };
        const Floats narrower = RangeOver(count, centred);
        if (narrower[0] < range[0]) return Quantize(count, narrower, 1, to, centred);
      }
      return Quantize(count, range, 0, to, plain);
    } else {
      for (int i = 0; i < count / kDotLanes; i += 2, to += sizeof(Floats)) {
        Form::StoreBf16(row[i], row[i + 1], to);
      }
      return {};
    }
  }

  static void PackGroup(const float* from, int count, char* to, int64_t panel_pitch,
                        float* scales) {
    const auto* rows = reinterpret_cast<const Floats*>(from);
    const int vectors = count / kDotLanes;
    Floats inverse[kGroupBytes];
    for (int row = 0; row < kGroupBytes; ++row) {
      const Floats range = RangeOver(count, [=](int i) { return rows[row * vectors + i]; });
      inverse[row] = kLevels / range;
      scales[row] = range[0] / kLevels;
    }
    for (int i = 0; i < vectors; ++i) {
      Ints group = {};
#pragma GCC unroll 4
      for (int row = 0; row < kGroupBytes; ++row) {
        group |= (Form::Round(rows[row * vectors + i] * inverse[row]) & 0xff) << 8 * row;
      }
      GroupAt(to, panel_pitch, i) = group;
    }
  }

  static void PackPair(const char* const* rows, int count, char* to, int64_t panel_pitch) {
    const char* first = rows[0];
    const char* second = rows[1];
    const auto widen = [](const char* row, int i) {
      return reinterpret_cast<Ints>(Form::template Widen<DType::kBF16>(row + i * sizeof(Ints) / 2));
    };
    for (int granule = 0; granule < count / kDotLanes; granule += kGranule / kDotLanes) {
#pragma GCC unroll 4
      for (int i = granule; i < granule + kGranule / kDotLanes; ++i) {
        GroupAt(to, panel_pitch, i) = ((widen(first, i) >> 16) & 0xffff) | widen(second, i);
      }
    }
  }

  static void Transpose(const char* const* rows, int groups, char* to) {
    constexpr int kHalf = kDotLanes / 2;
    for (int first = 0; first < groups; first += kDotLanes) {
      Ints lines[2][kDotLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kDotLanes; ++i) {
        Ints line;
        std::memcpy(&line, rows[i] + first * kGroupBytes, sizeof(line));
        lines[0][i] = line ^ kBiasBits;
      }
#pragma GCC unroll 32
      for (int zip = 0; zip < 4 * kHalf; ++zip) {
        const int i = zip % kHalf;
        const Ints* source = lines[zip / kHalf % 2];
        Ints* target = lines[1 - zip / kHalf % 2];
        target[2 * i] = Math::Shuffle(source[i], source[i + kHalf],
                                      [](int at) { return at % 2 * kDotLanes + at / 2; });
        target[2 * i + 1] = Math::Shuffle(source[i], source[i + kHalf], [](int at) {
          return at % 2 * kDotLanes + kHalf + at / 2;
        });
      }
#pragma GCC unroll 16
      for (int i = 0; i < kDotLanes; ++i) {
        if (first + i < groups) reinterpret_cast<Ints*>(to)[(first + i) * kVectors] = lines[0][i];
      }
    }
  }

 private:
  using Math = VectorMath<Form>;
  static constexpr int kVectors = Form::kColumns / kDotLanes;
  static constexpr float kLevels = 127;
  static constexpr auto kBiasBits = static_cast<int32_t>(Form::kBiasedRight ? 0x80808080 : 0);

  // Vector i of a group that runs across the panels.
  ATTND_SHARED static Ints& GroupAt(char* first_panel, int64_t panel_pitch, unsigned i) {
    return reinterpret_cast<Ints*>(first_panel + i / kVectors * panel_pitch)[i % kVectors];
  }

  // Gives every lane the result over all lanes.
  template <int Distance = kDotLanes / 2, typename Combine>
  ATTND_SHARED static Ints OverLanes(Ints x, Combine combine) {
    x = combine(x, Math::Shuffle(x, x, [](int i) { return i ^ Distance; }));
    if constexpr (Distance > 1) return OverLanes<Distance / 2>(x, combine);
    return x;
  }

  template <typename Vector>
  ATTND_SHARED static Floats RangeOver(int count, Vector vector) {
    Ints largest = {};
    for (int i = 0; i < count / kDotLanes; i += 2) {
      largest = Larger(largest, Larger(MagnitudeOf(vector(i)), MagnitudeOf(vector(i + 1))));
    }
    return RangeOf(OverLanes(largest, Larger));
  }

  template <typename Vector>
  ATTND_SHARED static PackedRow Quantize(int count, Floats range, float centred, char* to,
                                         Vector vector) {
    const Floats inverse = kLevels / range;
    Ints total = {};
    StoreCodes<false>(count, to, [&](int i) {
      const Ints codes = Form::Round(vector(i) * inverse);
      total += (codes << 24) >> 24;  // The code of NaN could overflow the total.
      return codes;
    });
    PackedRow row{.scale = range[0] / kLevels, .centred = centred};
    if (Form::kBiasedRight)
      row.start = -128 * OverLanes(total, [](Ints a, Ints b) { return a + b; })[0];
    return row;
  }
};

}  // namespace attnd::cpu
