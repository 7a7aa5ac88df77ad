#include "tests/fuzz/local_server.h"

#include <future>

#include "tests/fuzz/device.h"

namespace attnd::fuzz {
namespace {

constexpr int64_t kLimitBytes = 1 << 20;
constexpr std::chrono::seconds kPatience(1);

std::unique_ptr<engine::Engine> StartEngine(telemetry::Metrics& metrics) {
  std::vector<Backend> backends;
  backends.push_back(OpenCpu());
  // The checks at start are far too slow in this build.
  const auto pass = [](const auto&, const auto&, Seconds) { return absl::OkStatus(); };
  // NOLINTNEXTLINE(performance-unnecessary-value-param)
  const auto pass_layer = [](const auto&, auto, auto, Seconds) { return absl::OkStatus(); };
  const auto pass_select = [](const auto&, Seconds) { return absl::OkStatus(); };
  const engine::EngineOptions options{.memory = {.queue_bytes = 8 * kLimitBytes,
                                                 .message_bytes = kLimitBytes,
                                                 .pool_bytes = kLimitBytes,
                                                 .weight_bytes = kLimitBytes},
                                      .checkers = {pass, pass, pass_layer, pass_select}};
  return engine::Engine::Start(std::move(backends), options, metrics).value();
}

}  // namespace

LocalServer::LocalServer()
    : engine_(StartEngine(metrics_)),
      authenticator_(
          rpc::Authenticator::Start({.max_identity_bytes = 4 * kLimitBytes}, engine_->store())
              .value()),
      services_{.engine = *engine_, .authenticator = *authenticator_, .gpu_regions = true} {}

absl::StatusOr<std::string> LocalServer::Send(const rpc::Method& method, const std::string& request,
                                              bool cancelled, rpc::StreamState& stream) {
  ATTND_TRY(services_.CheckRequestSize(std::ssize(request)));
  engine::Admission::Reservation reservation(engine_->admission(), caller());
  if (method.queued) ATTND_TRY(reservation.Open(std::ssize(request)));
  rpc::RequestBytes bytes{engine_->buffers().Take(std::ssize(request)), std::ssize(request)};
  request.copy(bytes.data.get(), request.size());

  const std::stop_source stop;
  const auto cancel = [&] {
    stop.request_stop();
    engine_->FlushStopped();
  };
  const auto reply = std::make_shared<std::promise<absl::StatusOr<absl::Cord>>>();
  std::future<absl::StatusOr<absl::Cord>> replied = reply->get_future();
  const std::unique_ptr<rpc::Call> call = method.make(
      services_,
      {*authenticator_->Identify({}).value(), bytes, reservation, stream, stop.get_token(),
       [reply](absl::StatusOr<absl::Cord> response) { reply->set_value(std::move(response)); }});
  if (cancelled) cancel();
  call->Start();
  if (replied.wait_for(kPatience) == std::future_status::timeout) cancel();
  ATTND_ASSIGN(const absl::Cord response, replied.get());
  return std::string(response);
}

}  // namespace attnd::fuzz
