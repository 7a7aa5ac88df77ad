#include "server/rpc/handlers/page_calls.h"

#include <numeric>

#include "absl/container/flat_hash_set.h"
#include "server/rpc/convert/pool_requests.h"
#include "server/rpc/handlers/state_call.h"
#include "server/store/kv/pages.h"

namespace attnd::rpc {
namespace {

constexpr store::ByPart<int> kPartFields = {
    v1::ReadPagesResponse::kKFieldNumber, v1::ReadPagesResponse::kVFieldNumber,
    v1::ReadPagesResponse::kKScalesFieldNumber, v1::ReadPagesResponse::kVScalesFieldNumber};

// A caller's pool, and the thread that moves its pages.
struct CallersPool {
  store::Selection selection;
  const store::Pool& pool;
  TaskQueue* mover;
};

absl::StatusOr<CallersPool> FindCallersPool(StateCall& call, store::Handle handle) {
  ATTND_ASSIGN(const store::Selection found, call.store().pools().Find(call.caller(), handle));
  ATTND_TRY(CheckOwner(*found.pool, false));
  ATTND_ASSIGN(engine::Worker* const worker,
               call.engine().router().FindWorker("pool", found.pool->spec.device));
  return CallersPool{found, *found.pool, &worker->mover()};
}

absl::Status ReadPages(StateCall& call, const v1::ReadPagesRequest& request) {
  ATTND_ASSIGN(const CallersPool found, FindCallersPool(call, request.pool()));
  ATTND_ASSIGN(const store::Layer* const layer, found.pool.layout.Find(request.layer()));
  const store::GroupSpec& group = found.pool.spec.groups[layer->group];
  ATTND_ASSIGN(const auto pages, ReadPageList("pages", request.pages(), group));
  const store::PageBytes page = found.pool.layout.page_bytes[layer->group];
  const int64_t count = std::ssize(pages);
  const int64_t bytes = count * std::reduce(page.begin(), page.end());
  ATTND_TRY(call.services().CheckResponseSize(bytes));
  ATTND_TRY(call.Admit(bytes + store::StagingBytes(page, count)));
  const v1::DataType dtype = ToWire(kPoolDTypes, found.pool.spec.TypeOf(group));
  return call.InTurn(
      found.selection, std::nullopt, found.mover, [=, &call, &group]() -> StateCall::Result {
        const int64_t tokens = count * group.page_size;
        const OutputTensor scales(v1::DATA_TYPE_F32, {tokens, group.kv_heads});
        store::ByPart<OutputTensor> tensors = {
            OutputTensor(dtype, {tokens, group.kv_heads, StoredKeySize(group)}),
            OutputTensor(dtype, {tokens, group.kv_heads, group.value_dim}), scales, scales};
        store::ByPart<void*> targets{};
        for (const store::Part part : store::kParts) {
          ATTND_TRY(tensors[part].Allocate(call.engine().buffers(), count * page[part]));
          targets[part] = tensors[part].data();
        }
        ATTND_TRY(store::ReadPages(call.held(), *layer, pages, targets));
        Response response;
        for (const store::Part part : store::kParts) {
          if (page[part] > 0) response.Add(kPartFields[part], tensors[part]);
        }
        return response.Finish(v1::ReadPagesResponse());
      });
}

// Runs `write` in the writer's turn, unless it is a retry.
absl::Status WriteInTurn(StateCall& call, const CallersPool& found, uint64_t writer,
                         const store::WriteId& id, std::function<absl::Status()> write) {
  return call.InTurn(found.selection, writer, found.mover,
                     [&call, writer, id, write = std::move(write)]() -> StateCall::Result {
                       ATTND_TRY(WriteOnce(call.held(), writer, id, write));
                       return EmptyResponse();
                     });
}

absl::Status WritePages(StateCall& call, const v1::WritePagesRequest& request) {
  ATTND_ASSIGN(const CallersPool found, FindCallersPool(call, request.pool()));
  ATTND_ASSIGN(const store::Layer* const layer, found.pool.layout.Find(request.layer()));
  const store::GroupSpec& group = found.pool.spec.groups[layer->group];
  ATTND_ASSIGN(const auto pages, ReadPageList("pages", request.pages(), group));
  ATTND_TRY(CheckDistinct("pages", "page", pages));
  ATTND_TRY(CheckPages(request, found.pool.spec, group, std::ssize(pages)));
  ATTND_ASSIGN(const store::WriteOrder order, ReadOrder(request.order(), found.pool));
  Operands& operands = call.operands();
  store::ByPart<const void*> sources{};
  ATTND_ASSIGN(sources[store::kKeys], operands.OnHost("k", request.k()));
  ATTND_ASSIGN(sources[store::kValues], operands.OnHost("v", request.v()));
  ATTND_ASSIGN(sources[store::kKeyScales], operands.OnHost("k_scales", request.k_scales()));
  ATTND_ASSIGN(sources[store::kValueScales], operands.OnHost("v_scales", request.v_scales()));
  ATTND_TRY(call.Admit(
      store::StagingBytes(found.pool.layout.page_bytes[layer->group], std::ssize(pages))));
  return WriteInTurn(call, found, order.writer,
                     IdOfWrite(order.number, store::WriteKind::kWritePages, layer->number, pages),
                     [=, &call] { return store::WritePages(call.held(), *layer, pages, sources); });
}

absl::Status CopyPages(StateCall& call, const v1::CopyPagesRequest& request) {
  ATTND_ASSIGN(const CallersPool found, FindCallersPool(call, request.pool()));
  ATTND_TRY(InRange("group", request.group(), 0, std::ssize(found.pool.spec.groups) - 1));
  const auto index = static_cast<int32_t>(request.group());
  const store::GroupSpec& group = found.pool.spec.groups[index];
  ATTND_ASSIGN(const auto sources, ReadPageList("sources", request.sources(), group));
  ATTND_ASSIGN(const auto targets, ReadPageList("targets", request.targets(), group));
  ATTND_TRY(CheckCount("targets", std::ssize(targets), std::ssize(sources), std::ssize(sources)));
  ATTND_TRY(CheckDistinct("targets", "page", targets));
  const absl::flat_hash_set<int32_t> read(sources.begin(), sources.end());
  for (const int32_t page : targets) {
    if (read.contains(page)) return Invalid("targets names page ", page, ", but it is a source");
  }
  ATTND_ASSIGN(const store::WriteOrder order, ReadOrder(request.order(), found.pool));
  return WriteInTurn(call, found, order.writer,
                     IdOfWrite(order.number, store::WriteKind::kCopyPages, index, sources, targets),
                     [=, &call] { return store::CopyPages(call.held(), index, sources, targets); });
}

}  // namespace

std::vector<Method> PageMethods() {
  return {StateMethod<ReadPages>("ReadPages"), StateMethod<WritePages>("WritePages"),
          StateMethod<CopyPages>("CopyPages")};
}

}  // namespace attnd::rpc
