#include "attnd/client.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <optional>

#include <grpcpp/grpcpp.h>

#include "absl/random/random.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "attnd/v1/attnd.grpc.pb.h"
#include "client/cpp/split.h"

namespace attnd::client {
namespace {

// Every server takes a call of this size, so sending one needs no question about limits first.
constexpr PartLimits kAlwaysFits = {.bytes = 64 << 10, .sequences = 256};

std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  return grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments);
}

// The time and the stop token that all messages of one call share.
struct Budget {
  explicit Budget(const CallOptions& options)
      : deadline(absl::Now() + options.timeout), retry_for(options.retry_for), stop(options.stop) {}

  absl::Time deadline;
  absl::Duration retry_for;
  std::stop_token stop;
};

// Returns false, without a pause, if it would last until `end`. A stop request cuts it short.
bool BackOff(int attempt, absl::Time end, const std::stop_token& stop) {
  const absl::Duration pause =
      absl::Milliseconds(2 << std::min(attempt, 8)) * absl::Uniform(absl::BitGen(), 0.5, 1.5);
  if (absl::Now() + pause >= end) return false;
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(lock, stop, absl::ToChronoNanoseconds(pause),
                                         [] { return false; });
  return true;
}

}  // namespace

class Client::Connection {
 public:
  using Stub = v1::Attnd::Stub;

  explicit Connection(const std::string& address)
      : address_(address), stub_(OpenChannel(address)) {}

  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                             Response*),
                                const Request& request, const Budget& budget) {
    const absl::Time give_up = std::min(budget.deadline, absl::Now() + budget.retry_for);
    grpc::Status status;
    for (int attempt = 0;; ++attempt) {
      grpc::ClientContext context;
      context.set_deadline(absl::ToChronoTime(budget.deadline));
      const std::stop_callback cancel(budget.stop, [&] { context.TryCancel(); });
      Response response;
      status = (stub_.*method)(&context, request, &response);
      if (status.ok()) return response;
      const bool busy = context.GetServerTrailingMetadata().contains("attnd-busy");
      if (!busy || !BackOff(attempt, give_up, budget.stop)) break;
    }
    {
      // The server may have been restarted with other limits.
      const std::lock_guard lock(mutex_);
      limits_.reset();
    }
    const auto code = static_cast<absl::StatusCode>(status.error_code());
    if (code != absl::StatusCode::kUnavailable) return absl::Status(code, status.error_message());
    return absl::UnavailableError(
        absl::StrCat("attnd at ", address_, " is unavailable: ", status.error_message()));
  }

  absl::StatusOr<PartLimits> Limits(const Budget& budget) {
    if (const std::lock_guard lock(mutex_); limits_) return *limits_;
    const auto status = Call(&Stub::GetStatus, v1::GetStatusRequest(), budget);
    if (!status.ok()) return status.status();
    // The queue holds a call's request and response at once, and perhaps still the last call's.
    const v1::Limits& limits = status->limits();
    const int64_t share = limits.max_queue_bytes() / 4;
    const std::lock_guard lock(mutex_);
    limits_ = {.bytes = std::min(limits.max_message_bytes(), share),
               .sequences = std::min(limits.max_sequences(), share / 1024)};
    return *limits_;
  }

 private:
  const std::string address_;
  Stub stub_;
  std::mutex mutex_;
  std::optional<PartLimits> limits_;
};

Client::Client(const std::string& address) : connection_(std::make_shared<Connection>(address)) {}

absl::StatusOr<v1::AttendResponse> Client::Attend(const v1::AttendRequest& request,
                                                  const CallOptions& options) const {
  const Budget budget(options);
  const SendAttend send = [&](const v1::AttendRequest& part) {
    return connection_->Call(&Connection::Stub::Attend, part, budget);
  };
  if (Fits(request, kAlwaysFits)) return send(request);
  const absl::StatusOr<PartLimits> limits = connection_->Limits(budget);
  if (!limits.ok()) return limits.status();
  // Fits is more exact than the splitter, so it may pass a sequence alone that a batch would cut.
  const bool whole = !request.options().batch_invariant() && Fits(request, *limits);
  return whole ? send(request) : AttendInParts(request, *limits, send);
}

absl::StatusOr<v1::GetStatusResponse> Client::GetStatus(const CallOptions& options) const {
  return connection_->Call(&Connection::Stub::GetStatus, v1::GetStatusRequest(), Budget(options));
}

absl::StatusOr<v1::ExplainPlanResponse> Client::ExplainPlan(const v1::ExplainPlanRequest& request,
                                                            const CallOptions& options) const {
  return connection_->Call(&Connection::Stub::ExplainPlan, request, Budget(options));
}

}  // namespace attnd::client
