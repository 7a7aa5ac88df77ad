#include "attnd/client.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "client/cpp/split/split_attend.h"
#include "client/cpp/transport/servers.h"

namespace attnd::client {
namespace {

bool UsesRegions(const v1::AttendRequest& request) {
  return request.q().has_slice() || request.k().has_slice() || request.v().has_slice() ||
         request.regions().has_out() || request.regions().has_lse() ||
         request.regions().await_event_of() != 0 ||
         std::ranges::any_of(request.sequences(), [](const v1::Sequence& sequence) {
           return sequence.mask().has_slice();
         });
}

absl::StatusOr<v1::AttendResponse> AttendInRegions(Connection& connection,
                                                   v1::AttendRequest request,
                                                   const Budget& budget) {
  const auto encode = [&](RegionGuard& guard, Encoder& encoder) {
    if (request.has_q()) guard.Stamp(*request.mutable_q());
    if (request.has_k()) guard.Stamp(*request.mutable_k());
    if (request.has_v()) guard.Stamp(*request.mutable_v());
    for (v1::Sequence& sequence : *request.mutable_sequences()) {
      if (sequence.has_mask()) guard.Stamp(*sequence.mutable_mask());
    }
    guard.Stamp(*request.mutable_regions());
    encoder.AddFields(request);
  };
  v1::AttendResponse response;
  absl::Status status = RegionGuard::Run(connection, budget, encode, [&](const Encoder& encoder) {
    return connection.Send("Attend", encoder, response, budget);
  });
  if (!status.ok()) return status;
  return response;
}

// Any one region of the request. All of them are on the same server.
uint64_t RegionOf(const v1::AttendRequest& request) {
  uint64_t region = std::max({request.q().slice().region(), request.k().slice().region(),
                              request.v().slice().region(), AnyRegionOf(request.regions())});
  for (const v1::Sequence& sequence : request.sequences()) {
    region = std::max(region, sequence.mask().slice().region());
  }
  return region;
}

absl::StatusOr<v1::AttendResponse> AttendOn(Connection& connection,
                                            const v1::AttendRequest& request,
                                            const Budget& budget) {
  if (UsesRegions(request)) return AttendInRegions(connection, request, budget);
  const SendAttend send = [&](const v1::AttendRequest& part) {
    return connection.Call<v1::AttendResponse>("Attend", part, budget);
  };
  const auto fits = [&](PartLimits limits) { return Fits(request, limits); };
  const absl::StatusOr<PartLimits> limits = connection.LimitsFor(fits, budget);
  if (!limits.ok()) return limits.status();
  return fits(*limits) ? send(request) : AttendInParts(request, *limits, send);
}

template <typename Response>
absl::StatusOr<Response> CallAny(const Client& client, const char* method, const Message& request,
                                 const CallOptions& options) {
  const auto server = client.server_set() ? client.server_set()->Any() : client.connection();
  return server->Call<Response>(method, request, Budget::Stateless(options));
}

}  // namespace

bool IsCacheLost(const absl::Status& status) {
  return (absl::IsNotFound(status) || absl::IsUnavailable(status)) &&
         absl::StartsWith(status.message(), "cache lost");
}

bool IsBusy(const absl::Status& status) { return Has(ErrorTag::kBusy, status); }

bool IsDraining(const absl::Status& status) { return Has(ErrorTag::kDraining, status); }

Client::Client(const std::string& address, Credentials credentials) {
  Target target(address);
  auto secrets = std::make_shared<Secrets>(std::move(credentials));
  if (target.fixed()) {
    connection_ = std::make_shared<Connection>(EndpointOf(target, address, std::move(secrets)));
  } else {
    server_set_ = std::make_shared<ServerSet>(std::move(target), std::move(secrets));
  }
}

const std::string& Client::address() const {
  return server_set_ ? server_set_->text() : connection_->transport().address();
}

absl::StatusOr<std::vector<Client>> Client::Servers(const CallOptions& options,
                                                    bool with_draining) const {
  const auto want = with_draining ? ServerSet::Want::kAllWithDraining : ServerSet::Want::kAll;
  const Budget budget = Budget::Stateless(options);
  absl::StatusOr<std::vector<Client>> servers;
  absl::Status status = Retry(budget, [&] {
    servers = FindServers(*this, want, budget);
    return servers.status();
  });
  if (!status.ok()) return status;
  return servers;
}

absl::StatusOr<v1::AttendResponse> Client::Attend(const v1::AttendRequest& request,
                                                  const CallOptions& options) const {
  const uint64_t region = RegionOf(request);
  const Budget budget(options, region != 0);
  return Route(*this, region, budget, [&](const Client& server) {
    return AttendOn(*server.connection(), request, budget);
  });
}

absl::StatusOr<v1::GetStatusResponse> Client::GetStatus(const CallOptions& options) const {
  return CallAny<v1::GetStatusResponse>(*this, "GetStatus", v1::GetStatusRequest(), options);
}

absl::StatusOr<v1::ExplainPlanResponse> Client::ExplainPlan(const v1::ExplainPlanRequest& request,
                                                            const CallOptions& options) const {
  return CallAny<v1::ExplainPlanResponse>(*this, "ExplainPlan", request, options);
}

absl::StatusOr<v1::ExplainProjectionResponse> Client::ExplainProjection(
    const v1::ExplainProjectionRequest& request, const CallOptions& options) const {
  return CallAny<v1::ExplainProjectionResponse>(*this, "ExplainProjection", request, options);
}

absl::StatusOr<v1::TuneResponse> Client::Tune(const v1::TuneRequest& request,
                                              const CallOptions& options) const {
  return CallAny<v1::TuneResponse>(*this, "Tune", request, options);
}

}  // namespace attnd::client
