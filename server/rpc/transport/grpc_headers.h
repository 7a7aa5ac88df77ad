// gRPC's headers and trailers, as its HTTP/2 protocol spells them.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "server/rpc/transport/handler.h"

namespace attnd::rpc {

using HeaderFields = std::vector<std::pair<std::string, std::string>>;

// Keeps what the server needs of a request's headers, however many there are.
class HeaderReader {
 public:
  void Add(absl::string_view name, absl::string_view value);
  bool is_grpc() const { return is_grpc_; }
  CallHeaders& headers() { return headers_; }
  const CallHeaders& headers() const { return headers_; }

 private:
  CallHeaders headers_;
  bool is_grpc_ = false;
  int authorizations_ = 0;
};

HeaderFields ResponseHeaders(bool request_is_grpc);
// Each payload of the status becomes a trailer of its name.
HeaderFields Trailers(const absl::Status& status);

}  // namespace attnd::rpc
