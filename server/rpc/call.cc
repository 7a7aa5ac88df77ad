#include "server/rpc/call.h"

#include <spdlog/spdlog.h>

#include "server/engine/no_throw.h"
#include "server/rpc/wire.h"

namespace attnd::rpc {
namespace {

// A client cancels when its deadline passes, which is a little before the server's copy of it does.
constexpr std::chrono::milliseconds kDeadlineSkew(50);

}  // namespace

Call::Call(const Services& services, const Exchange& exchange)
    : services_(services),
      exchange_(exchange),
      received_bytes_(static_cast<int64_t>(exchange.request.Length())),
      reservation_(services.engine.admission()) {}

void Call::Start() {
  const absl::Status status = engine::NoThrow([this] { return Handle(); });
  if (!status.ok()) Reply(status);
}

absl::Status Call::Parse(google::protobuf::Message& request) {
  return rpc::Parse(exchange_.request, request);
}

void Call::Reply(absl::StatusOr<grpc::ByteBuffer> response) {
  absl::Status status = response.status();
  if (absl::IsCancelled(status) &&
      std::chrono::system_clock::now() + kDeadlineSkew >= exchange_.context.deadline()) {
    status = absl::DeadlineExceededError(status.message());
  }
  if (status.ok()) {
    exchange_.response.Swap(&*response);
  } else {
    spdlog::log(absl::IsInternal(status) ? spdlog::level::err : spdlog::level::debug,
                "{} from {} failed: {}", exchange_.method, exchange_.context.peer(),
                status.ToString());
  }
  if (status.GetPayload(engine::kBusy)) exchange_.context.AddTrailingMetadata(engine::kBusy, "1");
  services_.metrics.RecordCall(
      {.method = exchange_.method,
       .code = status.code(),
       .seconds = Seconds(std::chrono::steady_clock::now() - arrived_).count(),
       .received_bytes = received_bytes_,
       .sent_bytes = static_cast<int64_t>(exchange_.response.Length())});
  // Abseil's codes are gRPC's.
  Finish({static_cast<grpc::StatusCode>(status.code()), std::string(status.message())});
}

void Call::OnCancel() {
  stop_.request_stop();
  services_.engine.FlushStopped();
}

}  // namespace attnd::rpc
