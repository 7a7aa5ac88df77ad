#include "server/rpc/handlers/call.h"

#include "server/base/errors.h"
#include "server/base/no_throw.h"
#include "server/rpc/convert/wire.h"

namespace attnd::rpc {

absl::Status Services::CheckRequestSize(int64_t bytes) const {
  if (bytes <= max_message_bytes()) return absl::OkStatus();
  return Exhausted("the request has ", bytes, " bytes, but --max-message-bytes is ",
                   max_message_bytes(), ": split the call");
}

absl::Status Services::CheckResponseSize(int64_t bytes) const {
  constexpr int64_t kRestOfResponse = 1 << 10;
  if (bytes + kRestOfResponse <= max_message_bytes()) return absl::OkStatus();
  return Exhausted("the response would have ", bytes + kRestOfResponse,
                   " bytes, but --max-message-bytes is ", max_message_bytes(), ": split the call");
}

void Call::Start() {
  const absl::Status status = engine::NoThrow([this] { return Handle(); });
  if (!status.ok()) Reply(status);
}

absl::Status Call::Parse(google::protobuf::Message& request) const {
  const RequestBytes bytes = std::move(exchange_.request);
  return rpc::Parse(bytes.view(), request);
}

absl::Status Call::AdmitCopies(const Operands& operands) const {
  if (!services_.engine.memory().copies_to_host) return absl::OkStatus();
  return Admit(operands.bytes_in_host_regions());
}

void Call::Reply(absl::StatusOr<absl::Cord> response) {
  std::exchange(exchange_.reply, nullptr)(std::move(response));
}

}  // namespace attnd::rpc
