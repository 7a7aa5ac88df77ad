// The C++ client of attnd. Requests and responses are the messages of attnd/v1/attnd.proto.
#pragma once

#include <memory>
#include <stop_token>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "attnd/v1/attnd.pb.h"

namespace attnd::client {

struct CallOptions {
  // For the whole call, however many messages it takes.
  absl::Duration timeout = absl::InfiniteDuration();
  // How long to keep offering a message while the server's queue is full, within `timeout`.
  absl::Duration retry_for = absl::Seconds(30);
  // A stop request cancels the call, on the server too.
  std::stop_token stop;
};

// Thread-safe, and cheap to copy: copies share one connection. Every call blocks. Errors carry the
// server's gRPC code and message.
class Client {
 public:
  // Connects at the first call. `address` is a gRPC target, such as "127.0.0.1:50051".
  explicit Client(const std::string& address);

  // A batch too large for one message is split by sequence, then by KV head, then by ranges of
  // queries and keys, and its results are put together again. The times in `execution` are then
  // sums over the parts.
  absl::StatusOr<v1::AttendResponse> Attend(const v1::AttendRequest& request,
                                            const CallOptions& options = {}) const;

  absl::StatusOr<v1::GetStatusResponse> GetStatus(const CallOptions& options = {}) const;

  absl::StatusOr<v1::ExplainPlanResponse> ExplainPlan(const v1::ExplainPlanRequest& request,
                                                      const CallOptions& options = {}) const;

 private:
  class Connection;
  std::shared_ptr<Connection> connection_;
};

}  // namespace attnd::client
