#include "server/engine/devices/joined_attention.h"

#include <algorithm>
#include <cstring>

namespace attnd::engine {
namespace {

void CopyOnHost(void* to, const void* from, int64_t bytes) { std::memcpy(to, from, bytes); }

}  // namespace

JoinedAttention::JoinedAttention(std::span<const AttentionWork* const> calls)
    : problem_(*calls.front()->problem),
      work_{.problem = &problem_, .route = calls.front()->route} {
  problem_.sequences.clear();
  problem_.shared.clear();
  std::vector<int32_t> pages;
  for (const AttentionWork* call : calls) Append(*call, pages);
  work_.tensors = {
      .masks = masks_.data(), .caches = caches_, .slots = slots_, .head_strides = head_strides_};
  if (problem_.paged()) {
    work_.tensors.pages = std::make_shared<const std::vector<int32_t>>(std::move(pages));
  }
}

void JoinedAttention::Append(const AttentionWork& call, std::vector<int32_t>& pages) {
  const Tensors& tensors = call.tensors;
  work_.route = work_.route.UnitedWith(call.route);
  int32_t cache = 0;
  if (!tensors.caches.empty()) {
    cache = static_cast<int32_t>(std::ranges::find(caches_, tensors.caches[0].k, &CacheLayer::k) -
                                 caches_.begin());
    if (cache == std::ssize(caches_)) {
      caches_.push_back(tensors.caches[0]);
      head_strides_.push_back(tensors.head_strides.empty() ? 0 : tensors.head_strides[0]);
    }
  }
  for (SharedKeys shared : call.problem->shared) {
    for (int32_t& index : shared.sequences)
      index += static_cast<int32_t>(problem_.sequences.size());
    problem_.shared.push_back(std::move(shared));
  }
  for (Sequence sequence : call.problem->sequences) {
    sequence.query_row = static_cast<int32_t>(problem_.query_rows());
    sequence.key_row = static_cast<int32_t>(problem_.key_rows());
    sequence.mask_offset += std::ssize(masks_);
    sequence.first_page += static_cast<int32_t>(pages.size());
    sequence.cache = cache;
    problem_.sequences.push_back(sequence);
  }
  for (const Slot& slot : tensors.slots) slots_.push_back({slot.index, cache});
  if (tensors.pages != nullptr) {
    pages.insert(pages.end(), tensors.pages->begin(), tensors.pages->end());
  }
  masks_.insert(masks_.end(), tensors.masks, tensors.masks + BytesOf(*call.problem).masks);
}

AttentionRows RowsOf(const AttentionWork& call) {
  const Tensors& tensors = call.tensors;
  return {tensors.q,   tensors.k,   tensors.v,
          tensors.out, tensors.lse, BytesOf(*call.problem, std::ssize(tensors.slots))};
}

JoinedHostTensors::JoinedHostTensors(std::span<const AttentionRows> callers, AttentionWork& joined)
    : callers_(callers) {
  const TensorBytes bytes = BytesOf(*joined.problem, std::ssize(joined.tensors.slots));
  buffer_ = std::make_unique_for_overwrite<char[]>(DenseTensors::BytesFor(bytes));
  dense_ = DenseTensors::In(buffer_.get(), bytes);
  dense_.ForEachInput(callers, CopyOnHost);
  dense_.LendTo(*joined.problem, joined.tensors);
  const auto wants_lse = [](const AttentionRows& caller) { return caller.lse != nullptr; };
  if (std::ranges::none_of(callers, wants_lse)) joined.tensors.lse = nullptr;
}

void JoinedHostTensors::Scatter() const { dense_.ForEachOutput(callers_, CopyOnHost); }

}  // namespace attnd::engine
