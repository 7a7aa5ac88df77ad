#include "server/rpc/handlers/sequence_calls.h"

#include "server/rpc/convert/pool_requests.h"
#include "server/rpc/convert/responses.h"
#include "server/rpc/handlers/state_call.h"
#include "server/store/kv/sequences.h"

namespace attnd::rpc {
namespace {

using Handles = google::protobuf::RepeatedField<uint64_t>;

v1::SequenceHandles ToHandles(const std::vector<store::Handle>& handles) {
  v1::SequenceHandles message;
  message.mutable_sequences()->Assign(handles.begin(), handles.end());
  return message;
}

absl::StatusOr<store::Selection> FindSequences(StateCall& call, const char* field,
                                               const Handles& handles) {
  ATTND_TRY(CheckCount(field, handles.size(), 1, kMaxSequences));
  return call.store().pools().FindSequences(call.caller(), field,
                                            {handles.data(), static_cast<size_t>(handles.size())});
}

absl::Status CreateSequences(StateCall& call, const v1::CreateSequencesRequest& request) {
  ATTND_TRY(InRange("count", request.count(), 1, kMaxSequences));
  const store::Request name = call.Name(request, "CreateSequences");
  ATTND_ASSIGN(std::vector<store::Handle> handles, call.store().leases().Recall(name));
  if (handles.empty()) {
    ATTND_ASSIGN(const store::Selection found,
                 call.store().pools().Find(call.caller(), request.pool()));
    ATTND_TRY(CheckOwner(*found.pool, true));
    ATTND_ASSIGN(const store::Sequences made, MakeSequences(found.pool, request.count()));
    ATTND_ASSIGN(handles, call.store().pools().AddSequences(name, made, store::Lineage::kRoot));
  }
  return call.Answer(ToHandles(handles));
}

absl::Status ForkSequences(StateCall& call, const v1::ForkSequencesRequest& request) {
  const store::Request name = call.Name(request, "ForkSequences");
  ATTND_ASSIGN(const std::vector<store::Handle> earlier, call.store().leases().Recall(name));
  if (!earlier.empty()) return call.Answer(ToHandles(earlier));
  ATTND_TRY(call.HoldLease(request.lease()));
  ATTND_ASSIGN(store::Selection parents, FindSequences(call, "parents", request.parents()));
  return call.InTurn(
      std::move(parents), std::nullopt, nullptr, [&call, name]() -> StateCall::Result {
        ATTND_ASSIGN(const store::Sequences children, Fork(call.held()));
        ATTND_ASSIGN(const auto handles,
                     call.store().pools().AddSequences(name, children, store::Lineage::kFork));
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
  return call.InTurn(
      std::move(found), std::nullopt, nullptr, [=, &call, &request]() -> StateCall::Result {
        ATTND_TRY(
            Truncate(call.held(), std::span(request.lengths().data(), count), order.number, only));
        return EmptyResponse();
      });
}

absl::Status InspectSequences(StateCall& call, const v1::InspectSequencesRequest& request) {
  ATTND_ASSIGN(store::Selection found, FindSequences(call, "sequences", request.sequences()));
  const int64_t numbers = request.sequences_size() * (std::ssize(found.pool->layout.layers) +
                                                      std::ssize(found.pool->spec.groups) + 5);
  ATTND_TRY(call.services().CheckResponseSize(numbers * 5));  // The longest varint of a length.
  ATTND_TRY(call.Admit(numbers * int64_t{sizeof(int64_t)}));
  return call.InTurn(std::move(found), std::nullopt, nullptr, [&call]() -> StateCall::Result {
    v1::InspectSequencesResponse response;
    for (const auto& sequence : call.held().sequences()) {
      *response.add_sequences() = ToMessage(Summarize(*sequence));
    }
    return Serialize(response);
  });
}

absl::Status ReleaseSequences(StateCall& call, const v1::ReleaseSequencesRequest& request) {
  call.store().pools().ReleaseSequences(
      call.caller(), std::span(request.sequences().data(), request.sequences_size()));
  return call.Answer(v1::ReleaseSequencesResponse());
}

}  // namespace

std::vector<Method> SequenceMethods() {
  return {StateMethod<CreateSequences>("CreateSequences"),
          StateMethod<ForkSequences>("ForkSequences"),
          StateMethod<TruncateSequences>("TruncateSequences"),
          StateMethod<InspectSequences>("InspectSequences"),
          StateMethod<ReleaseSequences>("ReleaseSequences")};
}

}  // namespace attnd::rpc
