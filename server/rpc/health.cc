#include "server/rpc/health.h"

#include "grpc/health/v1/health.pb.h"
#include "server/rpc/convert/wire.h"
#include "server/rpc/service.h"
#include "server/rpc/small_handler.h"

namespace attnd::rpc {
namespace {

using grpc::health::v1::HealthCheckRequest;
using grpc::health::v1::HealthCheckResponse;

absl::Cord HealthResponse(HealthCheckResponse::ServingStatus status) {
  HealthCheckResponse response;
  response.set_status(status);
  return Serialize(response);
}

}  // namespace

class Health::Probe final : public SmallHandler<HealthCheckRequest> {
 public:
  Probe(Health& health, ServerCall& call, bool watches)
      : SmallHandler(call), health_(health), watches_(watches) {}
  ~Probe() override {
    const std::lock_guard lock(health_.mutex_);
    health_.watchers_.erase(&call());
  }

 private:
  void Answer(const HealthCheckRequest& request) override {
    if (!request.service().empty() && request.service() != kServiceName) {
      return watches_ ? call().Respond(HealthResponse(HealthCheckResponse::SERVICE_UNKNOWN))
                      : call().Finish(absl::NotFoundError("the server has no such service"));
    }
    const std::lock_guard lock(health_.mutex_);
    if (watches_) health_.watchers_.insert(&call());
    call().Respond(HealthResponse(health_.serving_ ? HealthCheckResponse::SERVING
                                                   : HealthCheckResponse::NOT_SERVING));
  }

  Health& health_;
  const bool watches_;
};

std::optional<Route> Health::Open(ServerCall& call) {
  const bool watches = call.headers().path == "/grpc.health.v1.Health/Watch";
  if (!watches && call.headers().path != "/grpc.health.v1.Health/Check") return std::nullopt;
  return Route{.handler = std::make_unique<Probe>(*this, call, watches),
               .kind = watches ? CallKind::kWatch : CallKind::kUnary,
               .authenticated = false};
}

void Health::Fail() {
  const std::lock_guard lock(mutex_);
  if (!std::exchange(serving_, false)) return;
  for (ServerCall* call : watchers_)
    call->Respond(HealthResponse(HealthCheckResponse::NOT_SERVING));
}

}  // namespace attnd::rpc
