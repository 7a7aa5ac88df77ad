// Single attempts at calls. Of the library, only transport.cc and raw_stream.cc make
// them through gRPC.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <stop_token>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/cpp/transport/budget.h"
#include "client/cpp/transport/fork.h"
#include "client/cpp/transport/secrets.h"
#include "client/cpp/transport/wire.h"

namespace grpc {
class Channel;
class ClientContext;
class Status;
}  // namespace grpc

namespace attnd::client {

// Detail that a status carries as a payload, beside its code.
enum class ErrorTag : uint8_t {
  kBusy,
  kDraining,
  kGone,  // Nothing listens.
};
absl::Status Tagged(ErrorTag tag, absl::Status error);
bool Has(ErrorTag tag, const absl::Status& status);

struct Endpoint {
  std::string address;    // A gRPC target.
  std::string authority;  // The host that a certificate must name. If empty, gRPC chooses.
  std::shared_ptr<Secrets> secrets;
  bool balanced = false;  // Calls take turns among those of its servers that are healthy.
  bool direct = false;    // It ignores HTTP proxies.
  OwningProcess origin;
};

// Thread-safe.
class Transport {
 public:
  explicit Transport(Endpoint endpoint) : endpoint_(std::move(endpoint)) {}
  ~Transport();

  const Endpoint& endpoint() const { return endpoint_; }
  const std::string& address() const { return endpoint_.address; }

  // `method` is a unary RPC's name in the proto. `peer` gets the address that answered.
  absl::Status Send(const char* method, Pieces request, Message& response, const Budget& budget,
                    std::string* peer = nullptr);

  // Whether this process may make calls.
  absl::Status CheckProcess() const;

  // Streams use the next two as well. Both need a GrpcSection. This one adds the token to
  // `context`.
  absl::StatusOr<std::shared_ptr<grpc::Channel>> Prepare(grpc::ClientContext& context,
                                                         absl::Time deadline);
  // Converts the status of a call that ended without an answer.
  absl::Status ErrorOf(const grpc::Status& status, const grpc::ClientContext& context,
                       const std::stop_token& stop);

 private:
  const Endpoint endpoint_;
  std::mutex mutex_;
  std::shared_ptr<grpc::Channel> channel_;
  Pems pems_;  // Those of the channel.
  std::atomic<bool> out_of_reach_ = false;
};

}  // namespace attnd::client
