// What every unary call has in common: admission, cancellation, metrics and the status code.
#pragma once

#include <chrono>
#include <cstdint>
#include <stop_token>

#include <google/protobuf/message.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/server_callback.h>

#include "server/engine/engine.h"
#include "server/telemetry/metrics.h"

namespace attnd::rpc {

// What the calls of one server share.
struct Services {
  engine::Engine& engine;
  telemetry::Metrics& metrics;
  int64_t max_message_bytes;
  uint64_t epoch;
};

// One call as gRPC hands it over.
struct Exchange {
  const char* method;
  grpc::CallbackServerContext& context;
  grpc::ByteBuffer& request;
  grpc::ByteBuffer& response;
};

// Deletes itself when gRPC is done with it.
class Call : public grpc::ServerUnaryReactor {
 public:
  Call(const Services& services, const Exchange& exchange);

  void Start();

 protected:
  // Either returns an error, or sees to it that Reply is called, now or later. Does not block.
  virtual absl::Status Handle() = 0;

  absl::Status Parse(google::protobuf::Message& request);
  // Counts the request, and later any more bytes, against the queue until the call is done.
  absl::Status AdmitRequest() { return reservation_.Add(received_bytes_); }
  absl::Status Admit(int64_t bytes) { return reservation_.Add(bytes); }
  // The call may be deleted before this returns.
  void Reply(absl::StatusOr<grpc::ByteBuffer> response);

  const Services& services() const { return services_; }
  // Requested when the client cancels or goes away, and when the deadline passes.
  std::stop_token stop_token() const { return stop_.get_token(); }

 private:
  void OnCancel() override;
  void OnDone() override { delete this; }

  const Services& services_;
  const Exchange exchange_;
  const int64_t received_bytes_;
  const std::chrono::steady_clock::time_point arrived_ = std::chrono::steady_clock::now();
  engine::Admission::Reservation reservation_;
  std::stop_source stop_;
};

}  // namespace attnd::rpc
