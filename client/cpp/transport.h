// Single attempts at calls. transport.cc, which also has RawStepStream, is all that sees gRPC.
#pragma once

#include <memory>
#include <stop_token>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "client/cpp/wire.h"

namespace grpc {
class Channel;
}

namespace attnd::client {

struct Transport {
  explicit Transport(std::string target);

  // `method` is a unary RPC's name in the proto.
  absl::Status Send(const char* method, Pieces request, Message& response, absl::Time deadline,
                    const std::stop_token& stop) const;

  std::string address;
  std::shared_ptr<grpc::Channel> channel;
};

}  // namespace attnd::client
