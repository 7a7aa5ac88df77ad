#include "attnd/client.h"

#include "absl/strings/match.h"
#include "client/cpp/state/sessions.h"

namespace attnd::client {
namespace {

template <typename Response>
absl::StatusOr<Response> CallAny(const Client& client, const char* method, const Message& request,
                                 const CallOptions& options) {
  return Route(client, 0, Budget::Stateless(options),
               [&](const Server& server, const Budget& budget) {
                 return server->Call<Response>(method, request, budget);
               });
}

}  // namespace

bool IsCacheLost(const absl::Status& status) {
  return (absl::IsNotFound(status) || absl::IsUnavailable(status)) &&
         absl::StartsWith(status.message(), "cache lost");
}

bool IsBusy(const absl::Status& status) { return Has(ErrorTag::kBusy, status); }

bool IsDraining(const absl::Status& status) { return Has(ErrorTag::kDraining, status); }

Client::Client(const std::string& address, Credentials credentials, const ClientOptions& options)
    : sessions_(std::make_shared<StatelessSessions>()) {
  auto settings = std::make_shared<Settings>(address, std::move(credentials), options);
  if (settings->target.fixed()) {
    connection_ = std::make_shared<Connection>(address, std::move(settings));
  } else {
    server_set_ = std::make_shared<ServerSet>(std::move(settings));
  }
}

Client::Client(std::shared_ptr<Connection> connection)
    : connection_(std::move(connection)), sessions_(std::make_shared<StatelessSessions>()) {}

const std::string& Client::address() const {
  return (server_set_ ? server_set_->any() : connection_)->address();
}

absl::StatusOr<SharedBuffer> Client::Share(int64_t bytes, int gpu,
                                           const CallOptions& options) const {
  const auto share = [&](const Server& server,
                         const Budget& budget) -> absl::StatusOr<SharedBuffer> {
    ATTND_ASSIGN(const auto sessions, sessions_->Of(server, budget));
    return sessions->sharing().Expose(gpu, "", bytes, budget);
  };
  return Route(*this, 0, Budget::Stateless(options), share);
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
