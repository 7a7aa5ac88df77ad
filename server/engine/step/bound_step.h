// A batch that is described once and then run layer by layer, whatever carries its tensors.
#pragma once

#include <list>
#include <memory>
#include <optional>
#include <vector>

#include "server/engine/engine.h"
#include "server/store/kv/step.h"

namespace attnd::engine {

// A batch that has been validated, and the caller's wishes for it.
struct PlacedBatch {
  explicit PlacedBatch(const store::Budget& budget) : batch(budget) {}

  store::Batch batch;
  Placement placement;  // Names the pool's device.
};

// What a layer does with its queries, if it has any.
enum class QueryUse : uint8_t { kNone, kAttend, kSelect };

// What follows from a batch for all layers that are alike: those of one group, with the same type,
// heads and options but for the values of scales and sinks.
class Binding {
 public:
  Binding(int32_t group, QueryUse use, Problem problem, store::Charge charge);

  // It has the scales and sinks of the layer that was last bound.
  const Problem& problem() const { return problem_; }
  const Choice& choice() const { return choice_; }
  int64_t plan_items() const { return plan_items_; }

  // Points the sequences into `table`, which the store has lent the layer, and finds the keys that
  // they share. That is done again only when the table changes.
  void UseTable(const store::Batch& batch, const PageTable& table);
  // For a layer that is about to run. The first on a table is planned by its worker, as it may be
  // the only one. So is every layer whose plans are too large to keep.
  std::optional<Plans> PlansForLayer();

 private:
  friend class BoundStep;

  bool Takes(int32_t group, QueryUse use, const Problem& options) const;

  const int32_t group_;
  const QueryUse use_;
  store::Charge charge_;
  Problem problem_;
  Choice choice_;
  int64_t plan_items_ = 0;
  bool has_run_ = false;
  std::optional<Plans> plans_;
  int64_t plan_bytes_ = 0;  // In the charge.
  // It is not kept alive, as only the batch's own copy is counted.
  std::weak_ptr<const std::vector<int32_t>> table_;
};

// It serves one layer at a time.
class BoundStep {
 public:
  BoundStep(Engine& engine, std::unique_ptr<PlacedBatch> placed)
      : engine_(engine), placed_(std::move(placed)) {}

  Engine& engine() const { return engine_; }
  store::Batch& batch() const { return placed_->batch; }
  const std::string& device() const { return placed_->placement.device; }

  // `options` has the layer's type, heads and options, and no sequences. The first layer of its
  // kind chooses the kernels and checks the size of their plans. The result is good until the next
  // call.
  absl::StatusOr<Binding*> Bind(const store::Layer& layer, QueryUse use, Problem options);
  // The kernel and plan of a fused layer's projection, which are chosen once for each shape.
  absl::StatusOr<std::shared_ptr<const PlannedProjection>> Bind(
      const Projection& projection, const ProjectionPlacement& placement);

 private:
  absl::StatusOr<Choice> Choose(QueryUse use, const Problem& problem) const;

  Engine& engine_;
  const std::unique_ptr<PlacedBatch> placed_;
  std::list<Binding> bindings_;  // The most recently used first.
  std::vector<std::shared_ptr<const PlannedProjection>> projections_;
};

}  // namespace attnd::engine
