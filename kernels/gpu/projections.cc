#include "kernels/gpu/projections.h"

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

// All that lies between x and y is in the stream context's device memory.
class Layer final : public Work {
 public:
  Layer(const Call& call, const Problem& problem, Tensors tensors, std::span<const Pass> passes,
        const FusedLayer& layer)
      : call_(call),
        layer_(layer),
        qkv_(call, layer.qkv),
        out_(call, layer.out),
        rows_(call, layer.rows, qkv_.x_row_bytes(), out_.y_row_bytes()),
        split_{.rules = layer.heads,
               .dtype = problem.dtype,
               .tokens = static_cast<int32_t>(problem.query_rows()),
               .q_heads = problem.q_heads,
               .kv_heads = problem.kv_heads,
               .key_dim = problem.key_dim,
               .value_dim = problem.value_dim},
        tensors_(OnDevice(std::move(tensors))),
        attention_(call, problem, tensors_, passes) {}

  bool CopiesIn() const override { return rows_.CopiesIn(); }

  absl::Status Prepare() override {
    StreamContext& context = call_.context;
    const TensorBytes& bytes = attention_.bytes();
    ATTND_TRY(rows_.Prepare());
    ATTND_ASSIGN(void* qkv, context.Allocate(bytes.q + bytes.k + bytes.v));
    split_.qkv = qkv;
    ATTND_ASSIGN(tensors_.q = split_.q, context.Allocate(bytes.q));
    ATTND_ASSIGN(tensors_.k = split_.k, context.Allocate(bytes.k));
    ATTND_ASSIGN(tensors_.v = split_.v, context.Allocate(bytes.v));
    ATTND_ASSIGN(tensors_.out, context.Allocate(bytes.out));
    if (bytes.bias > 0 && layer_.rows.front().memory == Memory::kHost) {
      ATTND_ASSIGN(tensors_.bias, context.Upload(tensors_.bias, bytes.bias, call_.stop));
    }
    if (layer_.heads.rotary != nullptr) {
      ATTND_TRY(call_.tables.Get(layer_.positions, split_.positions));
    }
    ATTND_TRY(qkv_.Prepare(rows_.x(), qkv));
    ATTND_TRY(attention_.Prepare());
    attention_.StoreUnless(qkv_.cancel());
    return out_.Prepare(tensors_.out, rows_.y());
  }

  absl::Status Enqueue(Launcher& launcher) override {
    StreamHandle stream = launcher.stream();
    ATTND_TRY(rows_.EnqueueGather(stream));
    // A cancelled projection leaves another call's values in q, and attention's first blocks run
    // even so. Only a y that is written in place could show what they make of them.
    if (!call_.context.high_priority() && layer_.rows.front().memory == Memory::kDevice) {
      const TensorBytes& bytes = attention_.bytes();
      ATTND_GPU_TRY(
          MemsetAsync(const_cast<void*>(split_.qkv), 0, bytes.q + bytes.k + bytes.v, stream));
    }
    ATTND_TRY(qkv_.Enqueue(launcher));
    ATTND_GPU_CHECK(LaunchSplitHeads(split_, stream));
    // Cancelled attention leaves rows unwritten, and another call's must not reach y from there.
    if (!call_.context.high_priority()) {
      ATTND_GPU_TRY(MemsetAsync(tensors_.out, 0, attention_.bytes().out, stream));
    }
    ATTND_TRY(attention_.Enqueue(launcher));
    ATTND_TRY(out_.Enqueue(launcher));
    return rows_.EnqueueScatter(stream);
  }

  absl::Status Fetch() override {
    ATTND_TRY(attention_.CheckLists());
    return rows_.Fetch();
  }

 private:
  const Call& call_;
  const FusedLayer& layer_;
  ProjectionLaunch qkv_;
  ProjectionLaunch out_;
  DenseRows rows_;
  HeadSplit split_;
  Tensors tensors_;
  Attention attention_;
};

}  // namespace

std::unique_ptr<Work> MakeWork(const Call& call, const ProjectionOp& operation) {
  return std::make_unique<LoneProjection>(call, operation.bound, operation.rows);
}

std::unique_ptr<Work> MakeWork(const Call& call, const FusedLayerOp& operation) {
  const auto& [problem, tensors, passes] = operation.attention;
  return std::make_unique<Layer>(call, *problem, tensors, passes, operation.layer);
}

}  // namespace attnd::gpu
