#include "server/rpc/handlers/pool_calls.h"

#include "server/rpc/convert/pool_requests.h"
#include "server/rpc/convert/responses.h"
#include "server/rpc/handlers/state_call.h"

namespace attnd::rpc {
namespace {

// It answers behind the housekeeper's work, when idle memory has been freed.
absl::Status DeletePool(StateCall& call, const v1::DeletePoolRequest& request) {
  call.store().pools().Delete(call.caller(), request.pool());
  return call.On(call.store().housekeeper(), EmptyResponse);
}

absl::StatusOr<v1::Pool> DescribePool(StateCall& call, store::Handle handle) {
  ATTND_ASSIGN(const store::Selection found, call.store().pools().Find(call.caller(), handle));
  return ToMessage(*found.pool, UseOf(*found.pool));
}

absl::Status CreatePool(StateCall& call, const v1::CreatePoolRequest& request) {
  ATTND_ASSIGN(const store::PoolSpec spec, ReadPoolSpec(request.spec()));
  ATTND_TRY(call.HoldLease(request.lease()));
  return call.On(call.store().housekeeper(), [&call, &request, spec]() -> StateCall::Result {
    ATTND_ASSIGN(const store::Handle handle,
                 call.store().pools().Create(call.Name(request, "CreatePool"), spec));
    ATTND_ASSIGN(const v1::Pool pool, DescribePool(call, handle));
    return Serialize(pool);
  });
}

absl::Status InspectPool(StateCall& call, const v1::InspectPoolRequest& request) {
  ATTND_ASSIGN(const v1::Pool pool, DescribePool(call, request.pool()));
  return call.Answer(pool);
}

}  // namespace

std::vector<Method> PoolMethods() {
  return {StateMethod<CreatePool>("CreatePool"), StateMethod<InspectPool>("InspectPool"),
          StateMethod<DeletePool>("DeletePool")};
}

}  // namespace attnd::rpc
