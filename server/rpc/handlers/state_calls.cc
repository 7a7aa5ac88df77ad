#include "server/rpc/handlers/state_calls.h"

#include "absl/container/flat_hash_set.h"
#include "server/rpc/convert/pool_requests.h"
#include "server/rpc/convert/responses.h"
#include "server/rpc/handlers/state_call.h"
#include "server/store/kv/pages.h"
#include "server/store/kv/sequences.h"

namespace attnd::rpc {
namespace {

using Bytes = absl::StatusOr<absl::Cord>;
using Handles = google::protobuf::RepeatedField<uint64_t>;

// The encoding of a response that has no fields.
Bytes Empty() { return Serialize(v1::CloseLeaseResponse()); }

absl::Status AnswerLease(StateCall& call, store::Handle handle, store::Clock::duration ttl) {
  v1::Lease response;
  response.set_lease(handle);
  response.set_ttl_seconds(Seconds(ttl).count());
  response.set_region_key(call.services().authenticator.RegionKey(handle));
  return call.Answer(response);
}

absl::Status OpenLease(StateCall& call, const v1::OpenLeaseRequest& request) {
  ATTND_ASSIGN(const auto ttl,
               ReadTtl("ttl_seconds", request.has_ttl_seconds(), request.ttl_seconds()));
  ATTND_ASSIGN(const store::Handle handle, call.store().OpenLease(call.caller(), ttl));
  return AnswerLease(call, handle, ttl);
}

absl::Status RenewLease(StateCall& call, const v1::RenewLeaseRequest& request) {
  ATTND_ASSIGN(const auto lease, call.store().FindLease(call.caller(), request.lease()));
  return AnswerLease(call, request.lease(), lease->ttl());
}

// This and DeletePool answer behind the housekeeper's work, when idle memory has been freed.
absl::Status CloseLease(StateCall& call, const v1::CloseLeaseRequest& request) {
  call.store().CloseLease(call.caller(), request.lease());
  return call.On(call.store().housekeeper(), Empty);
}

absl::Status DeletePool(StateCall& call, const v1::DeletePoolRequest& request) {
  call.store().DeletePool(call.caller(), request.pool());
  return call.On(call.store().housekeeper(), Empty);
}

absl::StatusOr<v1::Pool> DescribePool(StateCall& call, store::Handle handle) {
  ATTND_ASSIGN(const store::Selection found, call.store().FindPool(call.caller(), handle));
  return ToMessage(*found.pool, UseOf(*found.pool));
}

absl::Status CreatePool(StateCall& call, const v1::CreatePoolRequest& request) {
  ATTND_ASSIGN(const store::PoolSpec spec, ReadPoolSpec(request.spec()));
  ATTND_TRY(call.HoldLease(request.lease()));
  return call.On(call.store().housekeeper(), [&call, &request, spec]() -> Bytes {
    ATTND_ASSIGN(const store::Handle handle,
                 call.store().CreatePool(call.Name(request, "CreatePool"), spec));
    ATTND_ASSIGN(const v1::Pool pool, DescribePool(call, handle));
    return Serialize(pool);
  });
}

absl::Status InspectPool(StateCall& call, const v1::InspectPoolRequest& request) {
  ATTND_ASSIGN(const v1::Pool pool, DescribePool(call, request.pool()));
  return call.Answer(pool);
}

// A caller's pool, and the thread that moves its pages.
struct CallersPool {
  store::Selection selection;
  const store::Pool& pool;
  TaskQueue* mover;
};

absl::StatusOr<CallersPool> FindCallersPool(StateCall& call, store::Handle handle) {
  ATTND_ASSIGN(const store::Selection found, call.store().FindPool(call.caller(), handle));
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
  ATTND_TRY(call.services().CheckResponseSize(count * (page.k + page.v)));
  ATTND_TRY(call.Admit(count * (page.k + page.v) + StagingBytes(page, count)));
  const v1::DataType dtype = ToWire(kPoolDTypes, found.pool.spec.dtype);
  return call.InTurn(found.selection, std::nullopt, found.mover, [=, &call, &group]() -> Bytes {
    OutputTensor k(dtype, {count * group.page_size, group.kv_heads, group.key_dim});
    OutputTensor v(dtype, {count * group.page_size, group.kv_heads, group.value_dim});
    ATTND_TRY(k.Allocate(count * page.k));
    ATTND_TRY(v.Allocate(count * page.v));
    ATTND_TRY(store::ReadPages(call.held(), *layer, pages, k.data(), v.data()));
    Response response;
    response.Add(v1::ReadPagesResponse::kKFieldNumber, k);
    if (!group.v_in_k) response.Add(v1::ReadPagesResponse::kVFieldNumber, v);
    return response.Finish(v1::ReadPagesResponse());
  });
}

// Runs `write` in the writer's turn, unless it is a retry.
absl::Status WriteInTurn(StateCall& call, const CallersPool& found, uint64_t writer,
                         const store::WriteId& id, std::function<absl::Status()> write) {
  return call.InTurn(found.selection, writer, found.mover,
                     [&call, writer, id, write = std::move(write)]() -> Bytes {
                       ATTND_TRY(WriteOnce(call.held(), writer, id, write));
                       return Empty();
                     });
}

absl::Status WritePages(StateCall& call, const v1::WritePagesRequest& request) {
  ATTND_ASSIGN(const CallersPool found, FindCallersPool(call, request.pool()));
  ATTND_ASSIGN(const store::Layer* const layer, found.pool.layout.Find(request.layer()));
  const store::GroupSpec& group = found.pool.spec.groups[layer->group];
  ATTND_ASSIGN(const auto pages, ReadPageList("pages", request.pages(), group));
  ATTND_TRY(CheckDistinct("pages", "page", pages));
  ATTND_TRY(CheckKeysAndValues(request, group, std::ssize(pages) * group.page_size,
                               found.pool.spec.dtype, "the pool's"));
  ATTND_ASSIGN(const store::WriteOrder order, ReadOrder(request.order(), found.pool));
  ATTND_ASSIGN(const void* const k, call.operands().OnHost("k", request.k()));
  ATTND_ASSIGN(const void* const v, call.operands().OnHost("v", request.v()));
  ATTND_TRY(
      call.Admit(StagingBytes(found.pool.layout.page_bytes[layer->group], std::ssize(pages))));
  return WriteInTurn(call, found, order.writer,
                     IdOfWrite(order.number, store::WriteKind::kWritePages, layer->number, pages),
                     [=, &call] { return store::WritePages(call.held(), *layer, pages, k, v); });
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

v1::SequenceHandles ToHandles(const std::vector<store::Handle>& handles) {
  v1::SequenceHandles message;
  message.mutable_sequences()->Assign(handles.begin(), handles.end());
  return message;
}

absl::StatusOr<store::Selection> FindSequences(StateCall& call, const char* field,
                                               const Handles& handles) {
  ATTND_TRY(CheckCount(field, handles.size(), 1, kMaxSequences));
  return call.store().FindSequences(call.caller(), field,
                                    {handles.data(), static_cast<size_t>(handles.size())});
}

absl::Status CreateSequences(StateCall& call, const v1::CreateSequencesRequest& request) {
  ATTND_TRY(InRange("count", request.count(), 1, kMaxSequences));
  const store::Request name = call.Name(request, "CreateSequences");
  ATTND_ASSIGN(std::vector<store::Handle> handles, call.store().Recall(name));
  if (handles.empty()) {
    ATTND_ASSIGN(const store::Selection found,
                 call.store().FindPool(call.caller(), request.pool()));
    ATTND_TRY(CheckOwner(*found.pool, true));
    ATTND_ASSIGN(const store::Sequences made, MakeSequences(found.pool, request.count()));
    ATTND_ASSIGN(handles, call.store().AddSequences(name, made, store::Lineage::kRoot));
  }
  return call.Answer(ToHandles(handles));
}

absl::Status ForkSequences(StateCall& call, const v1::ForkSequencesRequest& request) {
  const store::Request name = call.Name(request, "ForkSequences");
  ATTND_ASSIGN(const std::vector<store::Handle> earlier, call.store().Recall(name));
  if (!earlier.empty()) return call.Answer(ToHandles(earlier));
  ATTND_TRY(call.HoldLease(request.lease()));
  ATTND_ASSIGN(store::Selection parents, FindSequences(call, "parents", request.parents()));
  return call.InTurn(std::move(parents), std::nullopt, nullptr, [&call, name]() -> Bytes {
    ATTND_ASSIGN(const store::Sequences children, Fork(call.held()));
    ATTND_ASSIGN(const auto handles,
                 call.store().AddSequences(name, children, store::Lineage::kFork));
    return Serialize(ToHandles(handles));
  });
}

absl::Status TruncateSequences(StateCall& call, const v1::TruncateSequencesRequest& request) {
  const int count = request.sequences_size();
  const Field lengths = "lengths";
  ATTND_TRY(CheckCount(lengths, request.lengths_size(), count, count));
  for (int i = 0; i < count; ++i) ATTND_TRY(InRange(lengths[i], request.lengths(i), 0, kMaxTokens));
  ATTND_TRY(CheckDistinct<uint64_t>("sequences", "sequence",
                                    {request.sequences().begin(), request.sequences().end()}));
  ATTND_ASSIGN(store::Selection found, FindSequences(call, "sequences", request.sequences()));
  ATTND_ASSIGN(const store::WriteOrder order, ReadOrder(request.order(), *found.pool));
  const store::Layer* only = nullptr;
  if (request.has_layer()) {
    ATTND_ASSIGN(only, found.pool->layout.Find(request.layer()));
  }
  return call.InTurn(std::move(found), std::nullopt, nullptr, [=, &call, &request]() -> Bytes {
    ATTND_TRY(
        Truncate(call.held(), std::span(request.lengths().data(), count), order.number, only));
    return Empty();
  });
}

absl::Status InspectSequences(StateCall& call, const v1::InspectSequencesRequest& request) {
  ATTND_ASSIGN(store::Selection found, FindSequences(call, "sequences", request.sequences()));
  const int64_t numbers = request.sequences_size() * (std::ssize(found.pool->layout.layers) +
                                                      std::ssize(found.pool->spec.groups) + 5);
  ATTND_TRY(call.services().CheckResponseSize(numbers * 5));  // The longest varint of a length.
  ATTND_TRY(call.Admit(numbers * int64_t{sizeof(int64_t)}));
  return call.InTurn(std::move(found), std::nullopt, nullptr, [&call]() -> Bytes {
    v1::InspectSequencesResponse response;
    for (const auto& sequence : call.held().sequences()) {
      *response.add_sequences() = ToMessage(Summarize(*sequence));
    }
    return Serialize(response);
  });
}

absl::Status ReleaseSequences(StateCall& call, const v1::ReleaseSequencesRequest& request) {
  call.store().ReleaseSequences(call.caller(),
                                std::span(request.sequences().data(), request.sequences_size()));
  return call.Answer(v1::ReleaseSequencesResponse());
}

absl::Status CheckIpcHandle(const char* field, const std::string& handle) {
  constexpr size_t kBytes = 64;
  if (handle.size() == kBytes) return absl::OkStatus();
  return Invalid(field, " has ", handle.size(), " bytes, but must have ", kBytes);
}

absl::Status RegisterRegion(StateCall& call, const v1::RegisterRegionRequest& request) {
  if (!request.has_cuda()) {
    return Invalid("cuda is missing: host memory is registered on the region socket");
  }
  if (!call.services().gpu_regions) return Unmet("GPU regions are off: see --gpu-regions");
  const v1::CudaIpc& cuda = request.cuda();
  ATTND_TRY(InRange("size", request.size(), 1, store::kMaxRegionSize));
  ATTND_TRY(InRange("cuda.offset", cuda.offset(), 0, store::kMaxRegionSize));
  ATTND_TRY(CheckAligned("cuda.offset", cuda.offset()));
  ATTND_TRY(CheckIpcHandle("cuda.memory_handle", cuda.memory_handle()));
  const bool has_event = !cuda.event_handle().empty();
  if (has_event) ATTND_TRY(CheckIpcHandle("cuda.event_handle", cuda.event_handle()));
  ATTND_ASSIGN(engine::Worker* const worker,
               call.engine().router().FindWorker("cuda.device", cuda.device()));
  ATTND_TRY(call.HoldLease(request.lease()));
  const auto map = [&, worker, has_event]() -> absl::StatusOr<store::RegionMemory> {
    Device& device = *worker->runtime();
    store::RegionMemory memory{.size = request.size(), .device = cuda.device()};
    ATTND_ASSIGN(memory.buffer,
                 device.OpenMemory(cuda.memory_handle(), cuda.offset(), memory.size));
    if (has_event) {
      ATTND_ASSIGN(memory.signal, device.OpenSignal(cuda.event_handle()));
    }
    return memory;
  };
  return call.On(call.store().housekeeper(), [&call, &request, map]() -> Bytes {
    ATTND_ASSIGN(const auto region,
                 call.store().AddRegion(call.Name(request, "RegisterRegion"), map));
    return Serialize(ToMessage(*region));
  });
}

absl::Status FenceRegion(StateCall& call, const v1::FenceRegionRequest& request) {
  ATTND_ASSIGN(const auto region, call.store().FindRegion(call.caller(), request.region()));
  region->Fence(request.generation(),
                [&call] { call.Answer(v1::FenceRegionResponse()).IgnoreError(); });
  return absl::OkStatus();
}

absl::Status UnregisterRegion(StateCall& call, const v1::UnregisterRegionRequest& request) {
  call.store().UnregisterRegion(call.caller(), request.region());
  return call.On(call.store().housekeeper(), Empty);
}

}  // namespace

std::vector<Method> StateMethods() {
  return {StateMethod<OpenLease>("OpenLease"),
          // A full queue must not cost a client its cache.
          StateMethod<RenewLease>("RenewLease", /*queued=*/false),
          StateMethod<CloseLease>("CloseLease"), StateMethod<CreatePool>("CreatePool"),
          StateMethod<InspectPool>("InspectPool"), StateMethod<DeletePool>("DeletePool"),
          StateMethod<ReadPages>("ReadPages"), StateMethod<WritePages>("WritePages"),
          StateMethod<CopyPages>("CopyPages"), StateMethod<CreateSequences>("CreateSequences"),
          StateMethod<ForkSequences>("ForkSequences"),
          StateMethod<TruncateSequences>("TruncateSequences"),
          StateMethod<InspectSequences>("InspectSequences"),
          StateMethod<ReleaseSequences>("ReleaseSequences"),
          StateMethod<RegisterRegion>("RegisterRegion"), StateMethod<FenceRegion>("FenceRegion"),
          StateMethod<UnregisterRegion>("UnregisterRegion")};
}

}  // namespace attnd::rpc
