// The online softmax of one row, with every score modifier. One lane of each group holds the row.
#pragma once

#include <cfloat>

#include "kernels/api/rules/bias.h"
#include "kernels/gpu/kernels/places.h"
#include "kernels/mi300x/kernels/key_tiles.h"
#include "kernels/mi300x/kernels/row.h"

namespace attnd::mi300x {

// The relative error is about 1e-6. Near 0 it is the Taylor series, as the exponential form
// cancels.
ATTND_DEVICE float Tanh(float x) {
  const float u = x * x;
  // Each step uses one constant. A second constant would need a pair of vector registers, and a
  // wait for any load into the unused one.
  const float series = x - x * u * (1.0F / 3) * (1 - u * 0.4F);
  const float quotient = 1 - 2 * __builtin_amdgcn_rcpf(Exp2(2 * kLog2E * x) + 1);
  return fabsf(x) < 0.125F ? series : quotient;
}

// Only a `General` one takes a bias and index lists. Its keys are then the places of places.h.
template <typename T, bool General = false>
class OnlineSoftmax {
 public:
  // `key_unit` is what the keys have been divided by.
  ATTND_DEVICE OnlineSoftmax(const Row& row, float key_unit)
      : row_(row),
        keys_(General && row.arguments.lists.keys ? row.item.keys
                                                  : row.keys().Within(row.item.keys)),
        slope_(row.slope()) {
    const gpu::Arguments& arguments = row.arguments;
    origin_ = AlibiOriginOf(row.sequence, row.query, row.keys()).key;
    scale_ = arguments.scale * key_unit;
    if (arguments.key_scales) scale_ *= Load<float>(arguments.key_scales + row.item.kv_head);
    scale_ = BitCast<float>(Uniform(BitCast<int>(scale_)));
    plain_ = arguments.softcap == 0 && !arguments.alibi_slopes && !(General && arguments.bias) &&
             scale_ > 1e-30F && scale_ < 1e30F;
  }

  // Turns q.k of the keys from `key` on into probabilities. If the row's maximum moves, it first
  // calls decay(the factor that rescales everything accumulated so far).
  template <int Blocks, typename Decay>
  ATTND_DEVICE Probabilities<T, Blocks> Absorb(Scores<Blocks>& scores, int32_t key, Decay decay) {
    const int32_t own = key + 4 * Group();
    const int32_t end = key + Blocks * kBlock;
    if (__builtin_expect(!plain_, 0)) Modify(scores, own);
    if (__builtin_expect(key < keys_.begin || end > keys_.end, 0)) HideByPosition(scores, own);
    if (__builtin_expect(IsMasked(end), 0)) HideByMask(scores, own);

    float top = max_;
    scores.Map([&](float score, int) {
      top = fmaxf(top, score);
      return score;
    });
    // After the first tiles this is rare, so most need no exchange between lanes.
    if (AnyLane(top > max_)) {
      top = fmaxf(top, Exchange(top, 16));
      top = fmaxf(top, Exchange(top, 32));
      const float factor = top > max_ ? Exp2((max_ - top) * (unit() * kLog2E)) : 1;
      max_ = top;
      sum_ *= factor;
      decay(factor);
    }

    // One multiply-add in place of these two would not give 0 for the largest of huge scores.
    scores.Map([&](float score, int) { return Exp2((score - max_) * (unit() * kLog2E)); });
    Probabilities<T, Blocks> probabilities;
    Floats sums = scores.blocks[0];
#pragma unroll
    for (int block = 0; block < Blocks; ++block) {
      if (block > 0) sums += scores.blocks[block];
      probabilities.blocks[block] = RoundQuickly<T>(scores.blocks[block]);
    }
    sum_ += (sums[0] + sums[2]) + (sums[1] + sums[3]);
    return probabilities;
  }

  ATTND_DEVICE Total Finish() const {
    float sum = sum_ + Exchange(sum_, 16);
    sum += Exchange(sum, 32);
    return {sum == 0 ? kNoScore : max_ * unit(), sum};
  }

 private:
  // Plain scores stay unscaled, which saves a multiplication for each.
  ATTND_DEVICE float unit() const { return plain_ ? scale_ : 1; }

  // Whether the mask covers any of the item's keys before `end`.
  ATTND_DEVICE bool IsMasked(int32_t end) const {
    return !row_.shared() && min(end, row_.item.keys.end) > FirstMaskedKey(row_.sequence);
  }

  // In these, `key` is the lane's first.
  template <int Blocks>
  ATTND_DEVICE void Modify(Scores<Blocks>& scores, int32_t key) const {
    scores.Map([&](float score, int) { return score * scale_; });
    if (const float cap = row_.arguments.softcap; cap != 0) {
      // A division would cost as much as tanh does.
      const float inverse = fminf(1 / cap, FLT_MAX);
      scores.Map([&](float score, int) {
        return ModifyScore(score, cap, 0.0F, 0.0F, [&](float ratio) {
          return sizeof(T) == 4 ? tanhf(ratio) : Tanh(score * inverse);
        });
      });
    }
    if (row_.arguments.alibi_slopes) {
      const int32_t first = key - origin_;
      scores.Map([&](float score, int n) {
        const int32_t distance =
            General ? KeyAt(key + scores.OffsetOf(n)) - origin_ : first + scores.OffsetOf(n);
        return ModifyScore(score, 0, slope_, fabsf(static_cast<float>(distance)), Tanh);
      });
    }
    if (General && row_.arguments.bias) AddBias(scores, key);
  }

  ATTND_DEVICE int32_t KeyAt(int32_t place) const {
    return gpu::KeyAt(row_.arguments, row_.sequence, row_.item, place);
  }

  template <int Blocks>
  ATTND_DEVICE void AddBias(Scores<Blocks>& scores, int32_t key) const {
    const gpu::Arguments& arguments = row_.arguments;
    const Bias& shape = arguments.bias_shape;
    const int64_t first = BiasRowOf(shape, row_.sequence, arguments.layout.page_size > 0,
                                    row_.item.sequence, row_.head, row_.query);
    const auto add = [&](const auto* bias) {
      scores.Map([&](float score, int n) {
        const int64_t column = KeyAt(key + scores.OffsetOf(n)) * shape.key_stride;
        return Biased(score, static_cast<float>(bias[first + column]));
      });
    };
    shape.dtype == DType::kF32 ? add(static_cast<const float*>(arguments.bias))
                               : add(static_cast<const T*>(arguments.bias));
  }

  template <int Blocks>
  ATTND_DEVICE void HideByPosition(Scores<Blocks>& scores, int32_t key) const {
    const uint32_t first = key - keys_.begin;
    const uint32_t count = keys_.size();
    scores.Map(
        [&](float score, int n) { return first + scores.OffsetOf(n) < count ? score : kNoScore; });
  }

  // A bit for each score keeps this rare code short, and its registers few.
  template <int Blocks>
  ATTND_DEVICE void HideByMask(Scores<Blocks>& scores, int32_t key) const {
    static_assert(4 * Blocks <= 32);
    const int32_t query = Afresh(row_.query);
    uint32_t hidden = 0;
#pragma nounroll
    for (int n = 0; n < 4 * Blocks; ++n) {
      const int32_t own = min(key + scores.OffsetOf(n), row_.sequence.keys - 1);
      hidden |= uint32_t{MaskHides(row_.sequence, row_.arguments.masks, query, own)} << n;
    }
    scores.Map([&](float score, int n) { return (hidden >> n) % 2 == 0 ? score : kNoScore; });
  }

  const Row& row_;
  const KeyRange keys_;
  const float slope_;
  int32_t origin_;
  float scale_;
  bool plain_;
  float max_ = -FLT_MAX;  // Finite, so that a hidden score's probability is 0 and not NaN.
  float sum_ = 0;         // The sum over this lane's keys.
};

}  // namespace attnd::mi300x
