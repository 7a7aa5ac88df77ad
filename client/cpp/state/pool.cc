#include "attnd/pool.h"

#include <algorithm>
#include <array>
#include <vector>

#include "attnd/tensor.h"
#include "client/cpp/base/workers.h"
#include "client/cpp/state/sessions.h"

namespace attnd::client {
namespace {

using Pages = std::span<const int64_t>;

// What one page number costs, on the wire and in the server's memory together.
constexpr int64_t kNumberBytes = 32;

// Calls `send` for runs of `count` pages that each fit a message, and at least once.
absl::Status InRuns(Connection& connection, int64_t count, int64_t page_bytes, const Budget& budget,
                    absl::FunctionRef<absl::Status(Range)> send) {
  const auto most = [&](PartLimits limits) {
    return (limits.bytes - kMessageBytes) / (page_bytes + kNumberBytes);
  };
  const auto fits = [&](PartLimits tried) { return count <= most(tried); };
  ATTND_ASSIGN(const PartLimits limits, connection.LimitsFor(fits, budget));
  Range run;
  do {
    run = {run.end, std::min(count, run.end + std::max<int64_t>(1, most(limits)))};
    ATTND_TRY(send(run));
  } while (run.end < count);
  return absl::OkStatus();
}

void Assign(google::protobuf::RepeatedField<int64_t>& field, Pages pages, Range run) {
  field.Assign(pages.begin() + run.begin, pages.begin() + run.end);
}

int64_t PageBytes(const v1::PoolSpec& spec, int64_t layer) {
  const v1::LayerGroup& group = GroupOf(spec, layer);
  return group.page_size() * group.kv_heads() * ElementSize(spec.dtype()) *
         (group.key_dim() + (group.v_in_k() ? 0 : group.value_dim()));
}

// The server sees one run of pages at a time, so it would find a bad page only after earlier runs
// were written.
absl::Status CheckRange(const char* name, Pages pages, const v1::LayerGroup& group) {
  for (size_t i = 0; i < pages.size() && group.pages() > 0; ++i) {
    if (pages[i] >= 0 && pages[i] < group.pages()) continue;
    return Refuse(name, "[", i, "] is ", pages[i], ", but must be 0 to ", group.pages() - 1);
  }
  return absl::OkStatus();
}

absl::Status CheckTargets(const char* name, Pages targets, Pages sources = {}) {
  std::vector<int64_t> sorted(targets.begin(), targets.end());
  std::ranges::sort(sorted);
  if (const auto twice = std::ranges::adjacent_find(sorted); twice != sorted.end()) {
    return Refuse(name, " names page ", *twice, " twice");
  }
  for (const int64_t page : sources) {
    if (std::ranges::binary_search(sorted, page)) {
      return Refuse(name, " names page ", page, ", which is also a source");
    }
  }
  return absl::OkStatus();
}

// The shapes of K and V in so many pages. That of V is empty with v_in_k.
absl::StatusOr<std::array<TensorView::Sizes, 2>> ShapesOf(const v1::PoolSpec& spec, int64_t layer,
                                                          Pages pages) {
  const v1::LayerGroup& group = GroupOf(spec, layer);
  ATTND_TRY(CheckLayer(group, layer));
  const int64_t rows = std::ssize(pages) * group.page_size();
  std::array<TensorView::Sizes, 2> shapes = {{{rows, group.kv_heads(), group.key_dim()}}};
  if (!group.v_in_k()) shapes[1] = {rows, group.kv_heads(), group.value_dim()};
  return shapes;
}

absl::Status CheckPages(const v1::PoolSpec& spec, int64_t layer, Pages pages, const TensorView& k,
                        const TensorView& v) {
  ATTND_ASSIGN(const auto shapes, ShapesOf(spec, layer, pages));
  if (k.gpu != TensorView::kHost || v.gpu != TensorView::kHost)
    return Refuse("pages must be on the host");
  ATTND_TRY(CheckShape("k", k, spec.dtype(), shapes[0]));
  if (!shapes[1].empty()) return CheckShape("v", v, spec.dtype(), shapes[1]);
  return v ? Refuse("v is given, but the layer has v_in_k") : absl::OkStatus();
}

absl::Status SendPages(Connection& connection, uint64_t pool, int64_t layer, Pages pages,
                       Operands operands, const Budget& budget) {
  return WriteInOrder(connection, pool, budget, [&](const v1::WriteOrder& order) {
    v1::WritePagesRequest request;
    request.set_pool(pool);
    request.set_layer(layer);
    request.mutable_pages()->Assign(pages.begin(), pages.end());
    *request.mutable_order() = order;
    const auto encode = [&](RegionGuard& guard, Encoder& encoder) {
      encoder.AddFields(request);
      operands.Encode({0, request.kKFieldNumber, request.kVFieldNumber}, 0, guard, encoder);
    };
    return RegionGuard::Run(connection, budget, encode, [&](const Encoder& encoder) {
      v1::WritePagesResponse response;
      return connection.Send("WritePages", encoder, {response}, budget);
    });
  });
}

}  // namespace

Pool::Pool(const Lease& lease, Kind kind, const v1::Pool& pool)
    : Leased(lease.state(), kind, pool.pool()),
      spec_(pool.spec()),
      sessions_(std::make_shared<Sessions>(lease.client().connection(), lease.state())) {}

absl::StatusOr<Pool> Pool::Create(const Lease& lease, const v1::PoolSpec& spec,
                                  const CallOptions& options) {
  v1::CreatePoolRequest request;
  request.set_lease(lease.handle());
  *request.mutable_spec() = spec;
  request.set_request_id(RandomId());
  v1::Pool pool;
  ATTND_TRY(
      CallForState(lease.state()->connection(), "CreatePool", request, pool, Budget(options)));
  return Pool(lease, Kind::kPool, pool);
}

absl::StatusOr<Pool> Pool::Borrow(const Lease& lease, uint64_t handle, const CallOptions& options) {
  v1::Pool named;
  named.set_pool(handle);
  ATTND_ASSIGN(const v1::Pool pool, Pool(lease, Kind::kBorrowed, named).Inspect(options));
  return Pool(lease, Kind::kBorrowed, pool);
}

absl::StatusOr<v1::Pool> Pool::Inspect(const CallOptions& options) const {
  v1::InspectPoolRequest request;
  request.set_pool(handle());
  return lease()->connection().Call<v1::Pool>("InspectPool", request, Budget(options));
}

absl::Status Pool::Delete(const CallOptions& options) const {
  return lease()->Free(Kind::kPool, std::array{handle()}, options);
}

absl::StatusOr<v1::Execution> Pool::Step(const Batch& batch, const v1::StepRequest& settings,
                                         const Tensors& tensors, const CallOptions& options) const {
  ATTND_TRY(lease()->origin().Check());
  if (batch == nullptr || batch->pool() != handle()) return Refuse("the batch is of another pool");
  const v1::LayerGroup& group = GroupOf(spec_, settings.layer());
  ATTND_TRY(CheckLayer(group, settings.layer()));
  int64_t width = group.value_dim();
  if (settings.has_fused()) {
    const auto facts = lease()->connection().FactsOf(settings.fused().out_weight());
    width = facts ? facts->outputs : tensors.out.shape.empty() ? 0 : tensors.out.shape.back();
  }
  ATTND_TRY(CheckStepOutputs(settings, tensors, width));
  const Budget budget = BudgetFor(*lease()->connection().settings(), tensors.q, options, true);
  const Staging::Device device = spec_.device();
  return WithSafeOutputs(tensors, [&](const Tensors& safe) -> absl::StatusOr<v1::Execution> {
    const std::shared_ptr<Session> session = sessions_->Take();
    const Stepper::Route route = {session->staging, device, lease()->numbers()};
    ATTND_ASSIGN(auto response,
                 session->stepper.Run(batch, {settings, *batch, safe, width}, &route, budget));
    return std::move(*response.mutable_execution());
  });
}

void Cache::StepAsync(Batch batch, v1::StepRequest settings, Tensors tensors,
                      const CallOptions& options, Completion done) const {
  StartCall(this, options,
            [this, batch = std::move(batch), settings = std::move(settings),
             tensors = std::move(tensors), done = std::move(done)](const CallOptions& left) {
              done(Step(batch, settings, tensors, left));
            });
}

absl::StatusOr<SharedBuffer> Pool::Share(int64_t bytes, int gpu, const CallOptions& options) const {
  ATTND_TRY(lease()->origin().Check());
  return sessions_->sharing().Expose(gpu, spec_.device(), bytes, Budget(options));
}

absl::StatusOr<v1::ReadPagesResponse> Pool::ReadPages(int64_t layer, Pages pages,
                                                      const CallOptions& options) const {
  ATTND_ASSIGN(const auto shapes, ShapesOf(spec_, layer, pages));
  v1::ReadPagesResponse whole;
  const TensorView k = Allocate(spec_.dtype(), shapes[0], *whole.mutable_k());
  const TensorView v =
      shapes[1].empty() ? TensorView() : Allocate(spec_.dtype(), shapes[1], *whole.mutable_v());
  ATTND_TRY(ReadPages(layer, pages, k, v, options));
  return whole;
}

absl::Status Pool::ReadPages(int64_t layer, Pages pages, const TensorView& k, const TensorView& v,
                             const CallOptions& options) const {
  ATTND_TRY(CheckPages(spec_, layer, pages, k, v));
  const Budget budget(options);
  Connection& connection = lease()->connection();
  v1::ReadPagesRequest request;
  request.set_pool(handle());
  request.set_layer(layer);
  return InRuns(connection, std::ssize(pages), PageBytes(spec_, layer), budget, [&](Range run) {
    Assign(*request.mutable_pages(), pages, run);
    const Range rows = run.Times(GroupOf(spec_, layer).page_size());
    v1::ReadPagesResponse rest;
    return connection.Call("ReadPages", request, {rest, RowsOf(k, rows), RowsOf(v, rows)}, budget);
  });
}

absl::Status Pool::WritePages(int64_t layer, Pages pages, const v1::Tensor& k, const v1::Tensor& v,
                              const CallOptions& options) const {
  const bool has_v = v.ByteSizeLong() > 0;
  if (k.has_slice() || v.has_slice()) {
    return SendPages(lease()->connection(), handle(), layer, pages,
                     {{std::nullopt, Operand::Of(k, true), Operand::Of(v, has_v)}},
                     Budget(options));
  }
  ATTND_ASSIGN(const TensorView keys, ViewOf("k", k, 3));
  ATTND_ASSIGN(const TensorView values, has_v ? ViewOf("v", v, 3) : TensorView());
  return WritePages(layer, pages, keys, values, options);
}

absl::Status Pool::WritePages(int64_t layer, Pages pages, const TensorView& k, const TensorView& v,
                              const CallOptions& options) const {
  ATTND_TRY(CheckTargets("pages", pages));
  ATTND_TRY(CheckRange("pages", pages, GroupOf(spec_, layer)));
  ATTND_TRY(CheckPages(spec_, layer, pages, k, v));
  const Budget budget(options);
  Connection& connection = lease()->connection();
  return InRuns(connection, std::ssize(pages), PageBytes(spec_, layer), budget, [&](Range run) {
    const Range rows = run.Times(GroupOf(spec_, layer).page_size());
    return SendPages(connection, handle(), layer, pages.subspan(run.begin, run.size()),
                     Operands::Inline({.k = RowsOf(k, rows), .v = RowsOf(v, rows)}), budget);
  });
}

absl::Status Pool::CopyPages(int64_t group, Pages sources, Pages targets,
                             const CallOptions& options) const {
  if (sources.size() != targets.size()) {
    return Refuse("targets has ", targets.size(), " pages, but sources has ", sources.size());
  }
  ATTND_TRY(CheckTargets("targets", targets, sources));
  if (group >= 0 && group < spec_.groups_size()) {
    ATTND_TRY(CheckRange("sources", sources, spec_.groups(static_cast<int>(group))));
    ATTND_TRY(CheckRange("targets", targets, spec_.groups(static_cast<int>(group))));
  }
  const Budget budget(options);
  Connection& connection = lease()->connection();
  v1::CopyPagesRequest request;
  request.set_pool(handle());
  request.set_group(group);
  return InRuns(connection, std::ssize(sources), kNumberBytes, budget, [&](Range run) {
    Assign(*request.mutable_sources(), sources, run);
    Assign(*request.mutable_targets(), targets, run);
    return WriteInOrder(connection, handle(), budget, [&](const auto& order) {
      *request.mutable_order() = order;
      return connection.Call<v1::CopyPagesResponse>("CopyPages", request, budget).status();
    });
  });
}

}  // namespace attnd::client
