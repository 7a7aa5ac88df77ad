// What a channel was opened with.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string_view>

#include "server/rpc/handlers/call.h"
#include "server/telemetry/metrics.h"

namespace attnd::rpc {

struct ChannelTerms {
  const Services& services;
  store::Identity& caller;
  std::function<absl::Status(std::string_view token)> authenticate;  // As StreamState's.
  store::Handle lease_handle;
  std::shared_ptr<store::Lease> lease;
  const telemetry::ChannelMetrics& metrics;
  std::chrono::microseconds poll;
  Seconds stall_limit;  // Of a wait for the client that keeps memory from other clients.
  bool reaches_cuda;    // Whether tensors can arrive in an NVIDIA GPU's memory.
};

}  // namespace attnd::rpc
