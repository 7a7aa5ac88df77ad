// Carries a channel's layers as ordinary steps, one call each, and undoes a step by truncating.
// Those calls may be split, or take different streams, so it keeps a selection itself.
#pragma once

#include <future>

#include "attnd/cache.h"
#include "client/cpp/channel/carrier.h"

namespace attnd::client {

class StreamCarrier final : public Carrier {
 public:
  // It borrows both.
  StreamCarrier(const Cache& cache, const v1::PoolSpec& spec) : cache_(cache), spec_(spec) {}

  Transport transport() const override { return Transport::kStream; }
  absl::StatusOr<bool> Begin(const Batch& batch, int64_t layer_bytes,
                             const Budget& budget) override;
  absl::Status Post(const PostedLayer& layer, const Budget& budget) override;
  absl::Status Wait(const Budget& budget) override;
  absl::Status Run(const PostedLayer& layer, const Budget& budget) override;
  absl::StatusOr<v1::Execution> End(bool commit, const Budget& budget) override;

  // Has the server check that it could take the batch's pages now.
  absl::Status Check(const v1::StepBatch& batch, const Budget& budget) const;

 private:
  absl::Status Count(const absl::StatusOr<v1::Execution>& ran);
  // Makes `selection_` the output of a layer that keeps it, or the indices of one that uses it.
  absl::Status BindSelection(const Batch& batch, v1::StepRequest& settings, Tensors& tensors);

  const Cache& cache_;
  const v1::PoolSpec& spec_;
  Batch batch_;
  bool writes_ = false;  // The layer in flight does.
  bool wrote_ = false;
  bool in_doubt_ = false;
  v1::Execution total_;
  v1::Tensor selection_;
  Batch selected_for_;  // Null until the step has kept a selection.
  int64_t selection_block_ = 0;
  std::stop_source stop_;
  std::future<absl::StatusOr<v1::Execution>> posted_;
};

}  // namespace attnd::client
