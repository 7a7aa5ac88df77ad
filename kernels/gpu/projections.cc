#include "kernels/gpu/projections.h"

#include <optional>

#include "kernels/api/rules/latent_stages.h"
#include "kernels/base/status_macros.h"
#include "kernels/gpu/attention.h"
#include "kernels/gpu/kernels/split_heads.h"
#include "kernels/gpu/rows.h"
#include "kernels/gpu/weight.h"

namespace attnd::gpu {
namespace {

// One projection of dense operands.
class ProjectionLaunch {
 public:
  ProjectionLaunch(const Call& call, const BoundProjection& bound) : call_(call), bound_(bound) {}

  int64_t x_row_bytes() const { return RowBytes(bound_.projection.inputs); }
  int64_t y_row_bytes() const { return RowBytes(bound_.projection.outputs); }
  const uint32_t* cancel() const { return arguments_.cancel; }

  absl::Status Prepare(const void* x, void* y) {
    const Projection& projection = bound_.projection;
    arguments_ = {.x = x,
                  .y = y,
                  .weight = static_cast<const DeviceWeight*>(bound_.weight)->packed(),
                  .dtype = projection.dtype,
                  .tokens = projection.tokens,
                  .inputs = projection.inputs,
                  .outputs = projection.outputs};
    if (!call_.context.high_priority()) {
      ATTND_ASSIGN(arguments_.cancel, call_.context.TakeTickets());
    }
    const ProjectionPlan& plan = *bound_.plan;
    const Seconds tile(2.0 * plan.shape.tokens * plan.shape.outputs * projection.inputs /
                       call_.gpu.flops_per_second);
    pieces_ = CutIntoPieces(
        plan.domains, {spec().follows_tiles ? call_.piece : Seconds(), call_.gpu.multiprocessors},
        [tile](const OutputTile&) { return tile; });
    return call_.tables.Get(plan.domains, pieces_, arguments_.tiles);
  }

  // Tiles take equal times and a piece has whole waves of them, so pieces need not overlap.
  absl::Status Enqueue(Launcher& launcher) const {
    return launcher.InPieces(pieces_.size(), false, [&](size_t piece, StreamHandle stream) {
      ProjectionArguments arguments = arguments_;
      arguments.tiles += pieces_[piece].offset;
      arguments.domains = pieces_[piece].domains;
      return ToStatus(spec().launch(bound_.projection, *bound_.plan, arguments,
                                    call_.gpu.multiprocessors, stream),
                      spec().name);
    });
  }

 private:
  const ProjectionSpec& spec() const {
    return static_cast<const DeviceProjectionKernel*>(bound_.kernel)->spec();
  }
  int64_t RowBytes(int64_t elements) const { return elements * SizeOf(bound_.projection.dtype); }

  const Call& call_;
  const BoundProjection& bound_;
  ProjectionArguments arguments_{};
  std::vector<Piece> pieces_;
};

class LoneProjection final : public Work {
 public:
  LoneProjection(const Call& call, const BoundProjection& bound, std::span<const TokenRows> rows)
      : bound_(call, bound), rows_(call, rows, bound_.x_row_bytes(), bound_.y_row_bytes()) {}

  bool CopiesIn() const override { return rows_.CopiesIn(); }

  absl::Status Prepare() override {
    ATTND_TRY(rows_.Prepare());
    return bound_.Prepare(rows_.x(), rows_.y());
  }

  absl::Status Enqueue(Launcher& launcher) override {
    StreamHandle stream = launcher.stream();
    ATTND_TRY(rows_.EnqueueGather(stream));
    ATTND_TRY(bound_.Enqueue(launcher));
    return rows_.EnqueueScatter(stream);
  }

  absl::Status Fetch() override { return rows_.Fetch(); }

 private:
  ProjectionLaunch bound_;
  DenseRows rows_;
};

// What both kinds of fused layer do. All that lies between x and y is in the stream context's
// device memory.
class Layer : public Work {
 public:
  bool CopiesIn() const final { return rows_.CopiesIn(); }

  absl::Status Fetch() final {
    ATTND_TRY(attention_.CheckLists());
    return rows_.Fetch();
  }

 protected:
  Layer(const Call& call, const AttentionOp& attention, const BoundProjection& first,
        const BoundProjection& out, std::span<const TokenRows> rows)
      : call_(call),
        memory_(rows.front().memory),
        first_(call, first),
        out_(call, out),
        rows_(call, rows, first_.x_row_bytes(), out_.y_row_bytes()),
        tensors_(OnDevice(attention.tensors)),
        attention_(call, *attention.problem, tensors_, attention.passes) {}

  // Call it once tensors_ has q, k, v and out. The first projection writes `projected`, and the
  // last reads `attended`.
  absl::Status PrepareAround(void* projected, const void* attended) {
    ATTND_TRY(rows_.Prepare());
    if (const int64_t bytes = attention_.bytes().bias; bytes > 0 && memory_ == Memory::kHost) {
      ATTND_ASSIGN(tensors_.bias, call_.context.Upload(tensors_.bias, bytes, call_.stop));
    }
    ATTND_TRY(first_.Prepare(rows_.x(), projected));
    ATTND_TRY(attention_.Prepare());
    attention_.StoreUnless(first_.cancel());
    return out_.Prepare(attended, rows_.y());
  }

  const Call& call_;
  const Memory memory_;
  ProjectionLaunch first_;
  ProjectionLaunch out_;
  DenseRows rows_;
  Tensors tensors_;
  Attention attention_;
};

class GroupedLayer final : public Layer {
 public:
  GroupedLayer(const Call& call, const AttentionOp& attention, const FusedLayer& layer)
      : Layer(call, attention, layer.qkv, layer.out, layer.rows),
        layer_(layer),
        split_{.rules = layer.heads,
               .dtype = attention.problem->dtype,
               .tokens = layer.qkv.projection.tokens,
               .q_heads = attention.problem->q_heads,
               .kv_heads = attention.problem->kv_heads,
               .key_dim = attention.problem->key_dim,
               .value_dim = attention.problem->value_dim} {}

  absl::Status Prepare() override {
    StreamContext& context = call_.context;
    const TensorBytes& bytes = attention_.bytes();
    ATTND_ASSIGN(void* qkv, context.Allocate(bytes.q + bytes.k + bytes.v));
    split_.qkv = qkv;
    ATTND_ASSIGN(tensors_.q = split_.q, context.Allocate(bytes.q));
    ATTND_ASSIGN(tensors_.k = split_.k, context.Allocate(bytes.k));
    ATTND_ASSIGN(tensors_.v = split_.v, context.Allocate(bytes.v));
    ATTND_ASSIGN(tensors_.out, context.Allocate(bytes.out));
    if (layer_.heads.rotary != nullptr) {
      ATTND_TRY(call_.tables.Get(layer_.positions, split_.positions));
    }
    return PrepareAround(qkv, tensors_.out);
  }

  absl::Status Enqueue(Launcher& launcher) override {
    StreamHandle stream = launcher.stream();
    ATTND_TRY(rows_.EnqueueGather(stream));
    // A cancelled projection leaves another call's values in q, and attention's first blocks run
    // even so. Only a y that is written in place could show what they make of them.
    if (!call_.context.high_priority() && memory_ == Memory::kDevice) {
      const TensorBytes& bytes = attention_.bytes();
      ATTND_GPU_TRY(
          MemsetAsync(const_cast<void*>(split_.qkv), 0, bytes.q + bytes.k + bytes.v, stream));
    }
    ATTND_TRY(first_.Enqueue(launcher));
    ATTND_GPU_CHECK(LaunchSplitHeads(split_, stream));
    // Cancelled attention leaves rows unwritten, and another call's must not reach y from there.
    if (!call_.context.high_priority()) {
      ATTND_GPU_TRY(MemsetAsync(tensors_.out, 0, attention_.bytes().out, stream));
    }
    ATTND_TRY(attention_.Enqueue(launcher));
    ATTND_TRY(out_.Enqueue(launcher));
    return rows_.EnqueueScatter(stream);
  }

 private:
  const FusedLayer& layer_;
  HeadSplit split_;
};

class MlaLayer final : public Layer {
 public:
  MlaLayer(const Call& call, const AttentionOp& attention, const LatentLayer& layer)
      : Layer(call, attention, layer.down, layer.out, layer.rows),
        problem_(*attention.problem),
        layer_(layer) {}

  absl::Status Prepare() override {
    ATTND_ASSIGN(void* memory,
                 call_.context.Allocate(LatentSizes::Of(layer_).StageBytes(problem_)));
    stages_ = std::make_unique<LatentStages>(problem_, layer_, memory);
    const LatentStages& stages = *stages_;
    stages.LendTo(tensors_);
    if (layer_.heads.rotary != nullptr) ATTND_TRY(call_.tables.Get(layer_.positions, positions_));
    if (layer_.q_up) {
      ATTND_TRY(q_up_.emplace(call_, *layer_.q_up).Prepare(stages.normed_query(), stages.query));
    }
    return PrepareAround(stages.down, stages.expand.y.data);
  }

  absl::Status Enqueue(Launcher& launcher) override {
    StreamHandle stream = launcher.stream();
    const LatentStages& stages = *stages_;
    ATTND_TRY(rows_.EnqueueGather(stream));
    // Cancelled projections and attention leave rows unwritten, and the stages after them run even
    // so. What another call left there must not reach y.
    if (!call_.context.high_priority()) {
      ATTND_GPU_TRY(MemsetAsync(stages.down, 0, stages.written_bytes, stream));
    }
    ATTND_TRY(first_.Enqueue(launcher));
    if (q_up_) {
      ATTND_GPU_CHECK(LaunchHeadParts(stages.query_latent, nullptr, stream));
      ATTND_TRY(q_up_->Enqueue(launcher));
    }
    ATTND_GPU_CHECK(LaunchHeadParts(stages.key_and_rotary, positions_, stream));
    ATTND_GPU_CHECK(call_.gpu.multiply_heads(stages.absorb, stream));
    ATTND_TRY(attention_.Enqueue(launcher));
    ATTND_GPU_CHECK(call_.gpu.multiply_heads(stages.expand, stream));
    ATTND_TRY(out_.Enqueue(launcher));
    return rows_.EnqueueScatter(stream);
  }

 private:
  const Problem& problem_;
  const LatentLayer& layer_;
  std::unique_ptr<const LatentStages> stages_;
  std::optional<ProjectionLaunch> q_up_;
  const int32_t* positions_ = nullptr;
};

}  // namespace

std::unique_ptr<Work> MakeWork(const Call& call, const ProjectionOp& operation) {
  return std::make_unique<LoneProjection>(call, operation.bound, operation.rows);
}

std::unique_ptr<Work> MakeWork(const Call& call, const FusedLayerOp& operation) {
  return std::make_unique<GroupedLayer>(call, operation.attention, operation.layer);
}

std::unique_ptr<Work> MakeWork(const Call& call, const LatentLayerOp& operation) {
  return std::make_unique<MlaLayer>(call, operation.attention, operation.layer);
}

}  // namespace attnd::gpu
