#include "attnd/pool.h"

#include <algorithm>
#include <array>
#include <vector>

#include "attnd/tensor.h"
#include "client/cpp/base/workers.h"
#include "client/cpp/state/sessions.h"
#include "kernels/api/problem.h"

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

// In the order of ReadPagesResponse's fields.
constexpr std::array kPageMembers = {&PageTensors::k, &PageTensors::v, &PageTensors::k_scales,
                                     &PageTensors::v_scales};
constexpr std::array kPageNames = {"k", "v", "k_scales", "v_scales"};
// An absent one is an empty message.
using PageMessages = std::array<const v1::Tensor*, kPageMembers.size()>;
using PageOperands = std::array<std::optional<Operand>, kPageMembers.size()>;

// Of one of `count` pages.
int64_t PageBytes(const PageTensors& tensors, int64_t count) {
  int64_t bytes = 0;
  for (const auto member : kPageMembers) bytes += (tensors.*member).bytes();
  return bytes / std::max<int64_t>(1, count);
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

// The types and shapes in which so many pages travel.
absl::StatusOr<PageTensors> FormsOf(const v1::PoolSpec& spec, int64_t layer, Pages pages) {
  constexpr int64_t kRecordBytes = sizeof(MlaRecord);
  const v1::LayerGroup& group = GroupOf(spec, layer);
  ATTND_TRY(CheckLayer(group, layer));
  const int64_t rows = std::ssize(pages) * group.page_size();
  const v1::DataType dtype = TypeOf(spec, group);
  PageTensors forms;
  forms.k = {dtype, {rows, group.kv_heads(), group.mla_record() ? kRecordBytes : group.key_dim()}};
  if (IsQuantized(dtype) && !group.mla_record() && group.key_scales().empty() &&
      group.value_scales().empty()) {
    forms.k_scales = {v1::DATA_TYPE_F32, {rows, group.kv_heads()}};
  }
  if (group.v_in_k()) return forms;
  forms.v = {dtype, {rows, group.kv_heads(), group.value_dim()}};
  forms.v_scales = forms.k_scales;
  return forms;
}

absl::Status CheckPages(const v1::PoolSpec& spec, int64_t layer, Pages pages,
                        const PageTensors& tensors) {
  ATTND_ASSIGN(const PageTensors forms, FormsOf(spec, layer, pages));
  if (forms.k_scales && !tensors.k_scales) {
    return Refuse("layer ", layer, " keeps a scale for each token and head, so its pages need ",
                  "k_scales and v_scales: move those too, or create the group with key_scales");
  }
  for (size_t i = 0; i < kPageMembers.size(); ++i) {
    const TensorView& given = tensors.*kPageMembers[i];
    const TensorView& form = forms.*kPageMembers[i];
    if (given.gpu != TensorView::kHost) return Refuse("pages must be on the host");
    if (form) ATTND_TRY(CheckShape(kPageNames[i], given, form.dtype, form.shape));
    if (form || !given) continue;
    const bool of_values = !forms.v && i % 2 == 1;
    return Refuse(kPageNames[i], " is given, but the layer ",
                  of_values ? "has v_in_k" : "keeps no scale for each token");
  }
  return absl::OkStatus();
}

absl::Status CopyScales(const v1::Tensor& read, const TensorView& scales) {
  if (!scales) return absl::OkStatus();
  return IsWellFormed(read, 2) ? Copy(TensorView::Of(read), scales) : WrongSize();
}

absl::Status SendPages(Connection& connection, uint64_t pool, int64_t layer, Pages pages,
                       PageOperands operands, const Budget& budget) {
  return WriteInOrder(connection, pool, budget, [&](const v1::WriteOrder& order) {
    using Request = v1::WritePagesRequest;
    Request request;
    request.set_pool(pool);
    request.set_layer(layer);
    request.mutable_pages()->Assign(pages.begin(), pages.end());
    *request.mutable_order() = order;
    const auto encode = [&](RegionGuard& guard, Encoder& encoder) {
      encoder.AddFields(request);
      constexpr std::array kNumbers = {Request::kKFieldNumber, Request::kVFieldNumber,
                                       Request::kKScalesFieldNumber, Request::kVScalesFieldNumber};
      for (size_t i = 0; i < operands.size(); ++i) guard.Encode(kNumbers[i], operands[i], encoder);
    };
    return RegionGuard::Run(connection, budget, encode, [&](const Encoder& encoder) {
      v1::WritePagesResponse response;
      return connection.Send("WritePages", encoder, {response}, budget);
    });
  });
}

absl::Status WriteMessages(const Pool& pool, Connection& connection, int64_t layer, Pages pages,
                           const PageMessages& given, const CallOptions& options) {
  const bool in_regions = std::ranges::any_of(given, &v1::Tensor::has_slice);
  PageOperands operands;
  PageTensors views;
  for (size_t i = 0; i < given.size(); ++i) {
    if (given[i]->ByteSizeLong() == 0) continue;
    operands[i] = Operand::Of(*given[i], true);
    ATTND_ASSIGN(views.*kPageMembers[i], ViewOf(kPageNames[i], in_regions ? nullptr : given[i]));
  }
  if (!in_regions) return pool.WritePages(layer, pages, views, options);
  return SendPages(connection, pool.handle(), layer, pages, std::move(operands), Budget(options));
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
  if (NeedsSelection(settings)) {
    return Refuse("only a channel keeps a selection between layers: use one, or send the indices");
  }
  ATTND_TRY(CheckStepViews(settings, tensors, width));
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
  ATTND_ASSIGN(PageTensors views, FormsOf(spec_, layer, pages));
  using Response = v1::ReadPagesResponse;
  constexpr std::array kFields = {&Response::mutable_k, &Response::mutable_v,
                                  &Response::mutable_k_scales, &Response::mutable_v_scales};
  Response whole;
  for (size_t i = 0; i < kFields.size(); ++i) {
    TensorView& view = views.*kPageMembers[i];
    if (view) view = Allocate(view.dtype, view.shape, *(whole.*kFields[i])());
  }
  ATTND_TRY(ReadPages(layer, pages, views, options));
  return whole;
}

absl::Status Pool::ReadPages(int64_t layer, Pages pages, const TensorView& k, const TensorView& v,
                             const CallOptions& options) const {
  return ReadPages(layer, pages, PageTensors{k, v}, options);
}

absl::Status Pool::ReadPages(int64_t layer, Pages pages, const PageTensors& tensors,
                             const CallOptions& options) const {
  ATTND_TRY(CheckPages(spec_, layer, pages, tensors));
  const Budget budget(options);
  Connection& connection = lease()->connection();
  v1::ReadPagesRequest request;
  request.set_pool(handle());
  request.set_layer(layer);
  const int64_t count = std::ssize(pages);
  return InRuns(connection, count, PageBytes(tensors, count), budget, [&](Range run) {
    Assign(*request.mutable_pages(), pages, run);
    const Range rows = run.Times(GroupOf(spec_, layer).page_size());
    v1::ReadPagesResponse rest;
    const Reply reply = {rest, RowsOf(tensors.k, rows), RowsOf(tensors.v, rows)};
    ATTND_TRY(connection.Call("ReadPages", request, reply, budget));
    ATTND_TRY(CopyScales(rest.k_scales(), RowsOf(tensors.k_scales, rows)));
    return CopyScales(rest.v_scales(), RowsOf(tensors.v_scales, rows));
  });
}

absl::Status Pool::WritePages(int64_t layer, Pages pages, const v1::Tensor& k, const v1::Tensor& v,
                              const CallOptions& options) const {
  const v1::Tensor none;
  return WriteMessages(*this, lease()->connection(), layer, pages, {&k, &v, &none, &none}, options);
}

absl::Status Pool::WritePages(int64_t layer, Pages pages, const v1::ReadPagesResponse& read,
                              const CallOptions& options) const {
  return WriteMessages(*this, lease()->connection(), layer, pages,
                       {&read.k(), &read.v(), &read.k_scales(), &read.v_scales()}, options);
}

absl::Status Pool::WritePages(int64_t layer, Pages pages, const TensorView& k, const TensorView& v,
                              const CallOptions& options) const {
  return WritePages(layer, pages, PageTensors{k, v}, options);
}

absl::Status Pool::WritePages(int64_t layer, Pages pages, const PageTensors& tensors,
                              const CallOptions& options) const {
  ATTND_TRY(CheckTargets("pages", pages));
  ATTND_TRY(CheckRange("pages", pages, GroupOf(spec_, layer)));
  ATTND_TRY(CheckPages(spec_, layer, pages, tensors));
  const Budget budget(options);
  Connection& connection = lease()->connection();
  const int64_t count = std::ssize(pages);
  return InRuns(connection, count, PageBytes(tensors, count), budget, [&](Range run) {
    const Range rows = run.Times(GroupOf(spec_, layer).page_size());
    PageOperands operands;
    std::ranges::transform(kPageMembers, operands.begin(),
                           [&](auto member) { return Operand::Of(RowsOf(tensors.*member, rows)); });
    return SendPages(connection, handle(), layer, pages.subspan(run.begin, run.size()),
                     std::move(operands), budget);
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
