#include "server/rpc/service.h"

#include <spdlog/spdlog.h>

#include "server/base/no_throw.h"
#include "server/rpc/channels/channels.h"
#include "server/rpc/handlers/attend_calls.h"
#include "server/rpc/handlers/lease_calls.h"
#include "server/rpc/handlers/page_calls.h"
#include "server/rpc/handlers/pool_calls.h"
#include "server/rpc/handlers/projection_calls.h"
#include "server/rpc/handlers/region_calls.h"
#include "server/rpc/handlers/sequence_calls.h"
#include "server/rpc/handlers/status_call.h"
#include "server/rpc/handlers/step_calls.h"
#include "server/rpc/handlers/tune_call.h"
#include "server/rpc/transport/server_call.h"

namespace attnd::rpc {
namespace {

// A client cancels when its deadline passes, which is a little before the server's copy of it does.
constexpr std::chrono::milliseconds kDeadlineSkew(50);

}  // namespace

// Each request of a stream counts as one call.
class Service::MethodHandler final : public Handler {
 public:
  MethodHandler(const Service& service, const Endpoint& endpoint, ServerCall& call,
                store::Identity& caller, StreamSlots::Slot slot)
      : service_(service),
        services_(service.services_),
        endpoint_(endpoint),
        call_(call),
        caller_(caller),
        slot_(std::move(slot)) {
    // A stream keeps a batch or a channel, so it must stay with one identity.
    stream_.authenticate =
        [&authenticator = services_.authenticator, &caller, certificate = call.certificate(),
         authorization = call.headers().authorization](std::string_view token) -> absl::Status {
      const std::string newer = token.empty() ? "" : "Bearer " + std::string(token);
      std::optional<std::string_view> header = authorization;
      if (!newer.empty()) header = newer;
      ATTND_ASSIGN(const store::Identity* const now, authenticator.Identify({certificate, header}));
      if (now == &caller) return absl::OkStatus();
      return absl::UnauthenticatedError("the stream's token has been given to another identity");
    };
  }

 private:
  Verdict Admit(int64_t bytes, std::function<void()> resume) override {
    arrived_ = engine::Clock::now();
    absl::Status allowed = stream_.authenticate({});
    allowed.Update(services_.CheckRequestSize(bytes));
    if (!allowed.ok()) return {allowed};
    reservation_ =
        std::make_unique<engine::Admission::Reservation>(services_.engine.admission(), caller_);
    if (!endpoint_.method.queued && bytes <= kMostUnqueuedBytes) return {};
    // A large request is not taken without room for as much again. That holds its copy while it is
    // parsed and then its response, so that it is not refused once its bytes have been sent.
    const int64_t spare = bytes > ServerCall::kInitialWindow ? bytes : 0;
    const bool can_wait = resume != nullptr;
    const absl::Status refusal = reservation_->Open(bytes, spare, std::move(resume));
    return {refusal, can_wait && refusal.GetPayload(kBusy).has_value()};
  }

  void OnLost(const absl::Status& cause, int64_t received) override {
    received_ = received;
    Record(cause, 0).IgnoreError();
  }

  void OnRequest(RequestBytes request) override {
    arrived_ = engine::Clock::now();
    received_ = request.size;
    request_ = std::move(request);
    const absl::Status started = engine::NoThrow([this] {
      // A token may have been revoked while the message was on its way.
      ATTND_TRY(stream_.authenticate({}));
      running_ = endpoint_.method.make(
          services_, {caller_, request_, *reservation_, stream_, call_.stop_token(),
                      [this](absl::StatusOr<absl::Cord> response) { Reply(std::move(response)); }});
      return absl::OkStatus();
    });
    started.ok() ? running_->Start() : Reply(started);
    reservation_->ReleaseSpare();
  }

  void OnAnswered() override {
    running_ = nullptr;
    request_ = {};
    reservation_.reset();
    if (endpoint_.method.kind == CallKind::kStream) service_.after_step_();
  }

  void Reply(absl::StatusOr<absl::Cord> response) const {
    const absl::Status status = Record(response.status(), response.ok() ? response->size() : 0);
    status.ok() ? call_.Respond(*std::move(response)) : call_.Finish(status);
  }

  // Returns the status that the client is to get.
  absl::Status Record(absl::Status status, size_t sent) const {
    const engine::Clock::time_point now = engine::Clock::now();
    if (absl::IsCancelled(status) && now + kDeadlineSkew >= call_.headers().deadline) {
      status = absl::DeadlineExceededError(status.message());
    }
    endpoint_.series.Record({.code = status.code(),
                             .seconds = Seconds(now - arrived_).count(),
                             .received_bytes = received_,
                             .sent_bytes = static_cast<int64_t>(sent)});
    if (!status.ok()) {
      spdlog::log(absl::IsInternal(status) ? spdlog::level::err : spdlog::level::debug,
                  "{} from {} failed: {}", endpoint_.method.name, call_.peer(), status.ToString());
    }
    return status;
  }

  const Service& service_;
  const Services& services_;
  const Endpoint& endpoint_;
  ServerCall& call_;
  store::Identity& caller_;
  const StreamSlots::Slot slot_;
  StreamState stream_;

  // Of the present request.
  engine::Clock::time_point arrived_ = engine::Clock::now();
  int64_t received_ = 0;
  std::unique_ptr<engine::Admission::Reservation> reservation_;
  RequestBytes request_;
  std::unique_ptr<Call> running_;
};

std::vector<Method> UnaryMethods() {
  std::vector<Method> methods = {StatusMethod(), TuneMethod(), StepMethod()};
  for (const auto& more : {AttendMethods(), LeaseMethods(), PoolMethods(), PageMethods(),
                           SequenceMethods(), RegionMethods(), ProjectionMethods()}) {
    methods.insert(methods.end(), more.begin(), more.end());
  }
  return methods;
}

Service::Service(Services services, telemetry::Metrics& metrics, std::function<void()> after_step)
    : services_(std::move(services)),
      after_step_(std::move(after_step)),
      streams_(services_.limits.streams) {
  std::vector<Method> methods = UnaryMethods();
  methods.push_back(StepStreamMethod());
  methods.push_back(OpenChannelMethod());
  for (const Method& method : methods) {
    endpoints_.emplace(absl::StrCat("/", kServiceName, "/", method.name),
                       Endpoint{method, metrics.DeclareMethod(method.name)});
  }
}

const Service::Endpoint* Service::Find(const std::string& path) const {
  const auto found = endpoints_.find(path);
  return found == endpoints_.end() ? nullptr : &found->second;
}

absl::StatusOr<Route> Service::Open(const Endpoint& endpoint, ServerCall& call,
                                    store::Identity& caller) {
  const bool stream = endpoint.method.kind == CallKind::kStream;
  StreamSlots::Slot slot = stream ? streams_.Take() : StreamSlots::None();
  if (stream && slot == nullptr) {
    return Exhausted("the server keeps at most ", services_.limits.streams,
                     " streams open (--max-streams): close some");
  }
  return Route{std::make_unique<MethodHandler>(*this, endpoint, call, caller, std::move(slot)),
               endpoint.method.kind, true, caller.name.empty() ? nullptr : &caller.backlog_bytes};
}

}  // namespace attnd::rpc
