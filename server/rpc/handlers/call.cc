#include "server/rpc/handlers/call.h"

#include "kernels/base/status_macros.h"
#include "server/base/errors.h"
#include "server/base/no_throw.h"
#include "server/rpc/convert/borrowed_tensors.h"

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

absl::Status Services::AdmitCopies(const Operands& operands,
                                   engine::Admission::Reservation& reservation) const {
  if (!engine.memory().copies_to_host) return absl::OkStatus();
  return reservation.Add(operands.bytes_in_host_regions());
}

void Call::Start() {
  const absl::Status status = engine::NoThrow([this] { return Handle(); });
  if (!status.ok()) Reply(status);
}

absl::Status Call::Parse(google::protobuf::Message& request) const {
  RequestBytes& bytes = exchange_.request;
  ATTND_ASSIGN(const int64_t borrowed, ParseBorrowing(std::span(bytes.data.get(), bytes.size),
                                                      services_.engine.has_cpu(), request));
  if (borrowed == 0) {
    bytes = {};
    return absl::OkStatus();
  }
  // What was copied is now held twice. A little of that is part of what any call costs.
  constexpr int64_t kUncountedBytes = 8 << 10;
  const int64_t copied = bytes.size - borrowed;
  return copied <= kUncountedBytes ? absl::OkStatus() : Admit(copied);
}

void Call::Reply(absl::StatusOr<absl::Cord> response) {
  exchange_.request = {};  // The client's next request can then have the same buffer.
  std::exchange(exchange_.reply, nullptr)(std::move(response));
}

}  // namespace attnd::rpc
