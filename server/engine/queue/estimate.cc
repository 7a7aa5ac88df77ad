#include "server/engine/queue/estimate.h"

#include <algorithm>

#include "kernels/api/rules/lists.h"
#include "kernels/base/overloaded.h"
#include "server/scheduler/models/explain.h"

namespace attnd::engine {
namespace {

// Between pageable host memory and a GPU.
constexpr double kCopyBytesPerSecond = 1e10;
// Covers slow types and options, a device that high-priority calls or other programs share, and a
// low clock.
constexpr double kMargin = 100;
// Tiles pad what is smaller than this, so it may take as long.
constexpr int32_t kPaddedSize = 64;
// On a CPU, the softmax costs as much as the products of a head of this size.
constexpr int32_t kSoftmaxSize = 16;
// For each key of a sequence that one worker reads alone, while the rest of the device idles.
constexpr Seconds kSerialKey(1e-6);
// Some ten settings, of six runs or more.
constexpr int kRunsToTune = 60;
constexpr Seconds kPlanningItem(200e-9);
constexpr Seconds kReplayingRead(20e-9);

Seconds Computing(const DeviceInfo& device, double flops, double read_bytes) {
  return Seconds(std::max(flops / device.flops_per_second, read_bytes / device.bytes_per_second));
}

Seconds Projecting(const DeviceInfo& device, const Projection& projection) {
  return Computing(device, projection.flops(), static_cast<double>(WeightBytes(projection)));
}

// The keys that a block of queries reads, on average. Under a window that is few of them.
int64_t MeanKeysRead(const Visibility& visibility, const Sequence& sequence) {
  constexpr int32_t kBlock = 256;
  constexpr int64_t kSamples = 8;
  if (sequence.queries <= kBlock) return visibility.KeysOf(sequence, 0, sequence.queries).size();
  int64_t total = 0;
  for (int64_t i = 0; i < kSamples; ++i) {
    const auto first = static_cast<int32_t>((sequence.queries - kBlock) * i / (kSamples - 1));
    total += visibility.KeysOf(sequence, first, kBlock).size();
  }
  return total / kSamples;
}

// The products of each query with the keys that it sees, one for each of the head sizes `sizes`.
// `from_above` takes each query to see all that any query of its sequence sees.
Seconds Multiplying(const DeviceInfo& device, const Problem& problem,
                    std::initializer_list<int32_t> sizes, bool from_above) {
  const Visibility visibility(problem.rules);
  double keys = 0;
  double pairs = 0;
  for (const Sequence& sequence : problem.sequences) {
    if (sequence.queries == 0) continue;
    const KeyRange seen = visibility.KeysOf(sequence, 0, sequence.queries);
    int64_t each = from_above ? seen.size() : MeanKeysRead(visibility, sequence);
    if (problem.lists) each = std::min<int64_t>(each, MostListed(*problem.lists, seen));
    const auto own_pairs = static_cast<double>(each * sequence.queries);
    pairs += own_pairs;
    keys += problem.lists ? own_pairs : seen.size();  // With lists, each query reads its own.
  }
  const int32_t least = from_above || device.is_gpu() ? kPaddedSize : kSoftmaxSize;
  int32_t dims = 0;
  for (const int32_t size : sizes) dims += std::max(size, least);
  return Computing(device, 2.0 * dims * problem.q_heads * pairs,
                   keys * static_cast<double>(problem.kv_heads * scheduler::BytesPerKey(problem)));
}

Seconds Attending(const DeviceInfo& device, const Problem& problem, bool from_above = false) {
  return Multiplying(device, problem, {problem.key_dim, problem.value_dim}, from_above);
}

Seconds Moving(const DeviceInfo& device, int64_t bytes, Memory memory) {
  const bool copied = device.is_gpu() && memory == Memory::kHost;
  return Seconds(static_cast<double>(bytes) /
                 (copied ? kCopyBytesPerSecond : device.bytes_per_second));
}

Seconds MovingListsAndBias(const DeviceInfo& device, const AttentionWork& work) {
  if (!work.problem->lists && !work.problem->bias) return {};
  const TensorBytes bytes = BytesOf(*work.problem);
  return Moving(device, bytes.indices, work.tensors.indices_memory) +
         Moving(device, bytes.bias, work.tensors.memory);
}

void AddProjecting(const DeviceInfo& device, const Projection& projection, TimeEstimate& time) {
  const Seconds alone = Projecting(device, projection);
  time.whole += alone;
  time.shareable += alone - Computing(device, projection.flops(), 0);
}

TimeEstimate TimeOf(const DeviceInfo& device, const AttentionWork& work) {
  const TensorBytes bytes = BytesOf(*work.problem, std::ssize(work.tensors.slots));
  return {Attending(device, *work.problem) + MovingListsAndBias(device, work) +
          Moving(device, bytes.q + bytes.k + bytes.v + bytes.outputs(), work.tensors.memory)};
}

TimeEstimate TimeOf(const DeviceInfo& device, const ProjectionWork& work) {
  const Projection& projection = work.planned->projection;
  TimeEstimate time{
      Moving(device, InputBytes(projection) + OutputBytes(projection), work.rows.memory)};
  AddProjecting(device, projection, time);
  return time;
}

TimeEstimate TimeOf(const DeviceInfo& device, const FusedWork& work) {
  const Problem& problem = *work.attention.problem;
  const LayerProjections& layer = work.projections;
  TimeEstimate time{
      Attending(device, problem) + MovingListsAndBias(device, work.attention) +
      Moving(device, InputBytes(layer.first()) + OutputBytes(layer.last()), layer.rows.memory)};
  for (const Projection& product : layer.Products(problem)) AddProjecting(device, product, time);
  return time;
}

TimeEstimate TimeOf(const DeviceInfo& device, const SelectOp& work) {
  const Problem& problem = *work.problem;
  const TensorBytes bytes = BytesOf(problem, std::ssize(work.tensors.slots));
  return {Multiplying(device, problem, {problem.key_dim}, false) +
          Moving(device, bytes.q + bytes.k, work.tensors.memory) +
          Moving(device, SelectedBytes(problem, work.selector), work.own.indices_memory)};
}

Seconds AllowanceFor(const DeviceInfo& device, const AttentionOp& operation) {
  const Problem& problem = *operation.problem;
  const TensorBytes bytes = BytesOf(problem, std::ssize(operation.tensors.slots));
  int32_t longest = 0;
  for (const Sequence& sequence : problem.sequences) longest = std::max(longest, sequence.keys);
  return kMargin * Attending(device, problem, true) + longest * kSerialKey +
         AllowanceToMove(bytes.q + bytes.k + bytes.v + bytes.masks + bytes.indices + bytes.bias +
                         bytes.outputs());
}

Seconds AllowanceFor(const DeviceInfo& device, const Projection& projection) {
  Projection padded = projection;
  padded.inputs = std::max(projection.inputs, kPaddedSize);
  padded.outputs = std::max(projection.outputs, kPaddedSize);
  return kMargin * Projecting(device, padded) +
         AllowanceToMove(InputBytes(projection) + OutputBytes(projection));
}

}  // namespace

TimeEstimate Estimate(const DeviceInfo& device, const Work& work) {
  return std::visit([&](const auto& each) { return TimeOf(device, each); }, work);
}

Seconds EstimateTuning(const DeviceInfo& device, const Problem& problem) {
  return kRunsToTune * Attending(device, problem);
}

Seconds EstimateTuning(const DeviceInfo& device, const Projection& projection) {
  return kRunsToTune * Projecting(device, projection);
}

Seconds EstimateExplaining(const Problem& problem, const Tiling& tiling, int64_t items) {
  int32_t longest = 0;
  for (const Sequence& sequence : problem.sequences) longest = std::max(longest, sequence.keys);
  const int64_t reads = std::min(items * CeilDiv(longest, tiling.keys), scheduler::kExplainedReads);
  return scheduler::kMappings.size() * (items * kPlanningItem + reads * kReplayingRead);
}

Seconds Allowance(const DeviceInfo& device, const Operation& operation) {
  const Overloaded allowance{
      [&](const AttentionOp& op) { return AllowanceFor(device, op); },
      [&](const GatheredAttentionOp& op) { return AllowanceFor(device, op.attention); },
      [&](const ProjectionOp& op) { return AllowanceFor(device, op.bound.projection); },
      [&](const FusedLayerOp& op) {
        return AllowanceFor(device, op.layer.qkv.projection) + AllowanceFor(device, op.attention) +
               AllowanceFor(device, op.layer.out.projection);
      },
      [&](const LatentLayerOp& op) {
        const LatentLayer& layer = op.layer;
        const auto [absorb, expand] = LatentSizes::Of(layer).HeadProjections(*op.attention.problem);
        return AllowanceFor(device, layer.down.projection) +
               (layer.q_up ? AllowanceFor(device, layer.q_up->projection) : Seconds()) +
               AllowanceFor(device, absorb) + AllowanceFor(device, op.attention) +
               AllowanceFor(device, expand) + AllowanceFor(device, layer.out.projection);
      },
      [&](const SelectOp& op) {
        return AllowanceFor(device, AttentionOp{op.problem, op.tensors}) +
               AllowanceToMove(SelectedBytes(*op.problem, op.selector));
      }};
  return std::visit(allowance, operation);
}

Seconds AllowanceToMove(int64_t bytes) {
  return Seconds(kMargin * static_cast<double>(bytes) / kCopyBytesPerSecond);
}

}  // namespace attnd::engine
