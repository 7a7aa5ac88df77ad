#include "server/rpc/handlers/lease_calls.h"

#include "server/rpc/convert/pool_requests.h"
#include "server/rpc/handlers/state_call.h"

namespace attnd::rpc {
namespace {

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
  ATTND_ASSIGN(const store::Handle handle, call.store().leases().Open(call.caller(), ttl));
  return AnswerLease(call, handle, ttl);
}

absl::Status RenewLease(StateCall& call, const v1::RenewLeaseRequest& request) {
  ATTND_ASSIGN(const auto lease, call.store().leases().Find(call.caller(), request.lease()));
  return AnswerLease(call, request.lease(), lease->ttl());
}

// It answers behind the housekeeper's work, when idle memory has been freed.
absl::Status CloseLease(StateCall& call, const v1::CloseLeaseRequest& request) {
  call.store().leases().Close(call.caller(), request.lease());
  return call.On(call.store().housekeeper(), EmptyResponse);
}

}  // namespace

std::vector<Method> LeaseMethods() {
  return {StateMethod<OpenLease>("OpenLease"),
          // A full queue must not cost a client its cache.
          StateMethod<RenewLease>("RenewLease", /*queued=*/false),
          StateMethod<CloseLease>("CloseLease")};
}

}  // namespace attnd::rpc
