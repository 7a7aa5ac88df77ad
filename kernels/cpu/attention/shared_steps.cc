#include "kernels/cpu/attention/shared_steps.h"

#include <algorithm>

namespace attnd::cpu {
namespace {

int32_t StepsOf(const StepLayout& layout, KeyRange keys) {
  return keys.size() == 0 ? 0 : CeilDiv(keys.end, layout.keys) - keys.begin / layout.keys;
}

}  // namespace

HeadSteps::HeadSteps(const StepLayout& layout, KeyRange keys, char* memory)
    : layout_(layout),
      keys_(keys),
      first_(keys.begin / layout.keys),
      memory_(memory),
      states_(StepsOf(layout, keys)) {}

char* HeadSteps::Await(int32_t index, const StepPacker& packer, const ItemRows& source) {
  const std::atomic<State>& wanted = states_[index - first_];
  for (int32_t at = index - first_; at < std::ssize(states_) && wanted != State::kReady; ++at) {
    State empty = State::kEmpty;
    if (states_[at] != empty || !states_[at].compare_exchange_strong(empty, State::kPacking))
      continue;
    packer.PackStep(source, layout_.KeysOf(first_ + at, keys_), memory_ + at * layout_.bytes);
    states_[at] = State::kReady;
    waiters_.Notify();
  }
  waiters_.Await([&] { return wanted == State::kReady; });
  return memory_ + (index - first_) * layout_.bytes;
}

Ahead HeadSteps::Peek(int32_t index) const {
  const int32_t at = index - first_;
  if (at >= std::ssize(states_) || states_[at] != State::kReady) return {};
  return {memory_ + at * layout_.bytes, layout_.bytes};
}

SharedSteps::SharedSteps(const StepLayout& layout, const Problem& problem, const Plan& plan,
                         Workspace& workspace)
    : layout_(layout) {
  if (problem.lists) return;  // Each item has its own keys.
  for (const auto& items : plan.domains) {
    for (const WorkItem& item : items) {
      Head& head = heads_[{item.sequence, item.kv_head}];
      ++head.items;
      if (item.split == 0) ++head.row_blocks;
    }
  }
  const Visibility visibility(problem.rules);
  const int64_t most_bytes = workspace.room() / 2;
  int64_t sharing = 0;
  for (const auto& [name, head] : heads_) {
    const Sequence& sequence = problem.sequences[name.first];
    const int64_t bytes =
        StepsOf(layout, visibility.KeysOf(sequence, 0, sequence.queries)) * layout.bytes;
    if (head.row_blocks < 2 || bytes == 0 || bytes > most_bytes) continue;
    slot_bytes_ = std::max(slot_bytes_, bytes);
    ++sharing;
  }
  if (sharing == 0) return;
  const int64_t slots = std::min(sharing, most_bytes / slot_bytes_);
  buffer_ = workspace.TryBorrow(slots * slot_bytes_);
  if (buffer_ == nullptr) return;
  for (int64_t slot = slots - 1; slot >= 0; --slot) {
    free_slots_.push_back(static_cast<char*>(buffer_->data()) + slot * slot_bytes_);
  }
}

HeadSteps* SharedSteps::Open(const ItemRows& source) {
  if (buffer_ == nullptr) return nullptr;
  const KeyRange keys = source.SequenceKeys();
  const std::scoped_lock lock(mutex_);
  Head& head = heads_[{source.item().sequence, source.item().kv_head}];
  if (head.steps == nullptr && head.row_blocks > 1 && head.items > 1 && !free_slots_.empty() &&
      StepsOf(layout_, keys) * layout_.bytes <= slot_bytes_) {
    head.steps = std::make_unique<HeadSteps>(layout_, keys, free_slots_.back());
    free_slots_.pop_back();
  }
  return head.steps.get();
}

void SharedSteps::Close(const WorkItem& item) {
  if (buffer_ == nullptr) return;
  const std::scoped_lock lock(mutex_);
  Head& head = heads_[{item.sequence, item.kv_head}];
  if (--head.items > 0 || head.steps == nullptr) return;
  free_slots_.push_back(head.steps->memory());
  head.steps.reset();
}

}  // namespace attnd::cpu
