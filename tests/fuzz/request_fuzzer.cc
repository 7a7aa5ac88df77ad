// Sends bytes to every unary method and to a StepStream, and runs the calls that are accepted.
#include <algorithm>

#include "server/rpc/convert/requests.h"
#include "tests/fuzz/calls.h"
#include "tests/fuzz/device.h"
#include "tests/fuzz/local_server.h"
#include "tests/fuzz/target.h"

namespace attnd::fuzz {
namespace {

using Code = absl::StatusCode;
using Handles = std::vector<store::Handle>;

constexpr int64_t kRegionBytes = 4096;
// A refusal travels in headers, of which gRPC takes 8 KiB, and a byte may take three there.
constexpr size_t kMostRefusalBytes = 2048;

// Handle 1 is a lease, and 2 a host region, which no unary call can make.
Handles FirstHandles(store::Store& store, store::Identity& caller) {
  const store::Handle lease = store.leases().Open(caller, std::chrono::hours(1)).value();
  const auto map = [] {
    return store::RegionMemory{.buffer = HeapBuffer(kRegionBytes), .size = kRegionBytes};
  };
  return {lease, store.regions().Add({caller, lease}, map).value()->handle};
}

// A few bytes can ask these two for minutes of work. Cancelled, they are still validated whole.
bool IsSlow(const Message& request) {
  if (dynamic_cast<const v1::TuneRequest*>(&request) != nullptr) return true;
  const auto* const plan = dynamic_cast<const v1::ExplainPlanRequest*>(&request);
  if (plan == nullptr) return false;
  const auto tiles = [](int64_t size, double tile) { return 1 + static_cast<double>(size) / tile; };
  double reads = 0;
  for (const v1::Sequence& each : plan->sequences()) {
    reads += tiles(each.queries(), 64) * tiles(each.keys(), 64) * tiles(plan->q_heads(), 1);
  }
  return reads > 2000;
}

void CheckRefusal(const absl::Status& refusal) {
  const std::string text = refusal.ToString();
  Require(refusal.code() != Code::kInternal && refusal.code() != Code::kUnknown &&
              refusal.code() != Code::kUnavailable && refusal.code() != Code::kUnimplemented,
          "a refusal blames the request", text);
  Require(!refusal.message().empty() && text.size() <= kMostRefusalBytes,
          "a refusal has a short message", text);
}

// Returns whether it was accepted, and adds the handles that it was given.
bool Send(LocalServer& server, Call call, Handles& handles, rpc::StreamState& stream) {
  if (const std::unique_ptr<Message> request = call.Request()) {
    bool changed = false;
    ChangeNumbers(*request, IsHandle, [&](uint64_t number) {
      if (number == 0 || number > handles.size()) return number;
      changed = true;
      return handles[number - 1];
    });
    if (changed) call.bytes = request->SerializeAsString();
    call.cancelled |= IsSlow(*request);
  }
  const rpc::Method& method = Methods()[call.method];
  const bool streamed = method.kind == rpc::CallKind::kStream;
  rpc::StreamState own;
  const auto reply = server.Send(method, call.bytes, call.cancelled, streamed ? stream : own);
  Require(server.engine().admission().held_bytes() == 0, "a call gives back its room in the queue");
  if (!reply.ok()) {
    CheckRefusal(reply.status());
    if (streamed) {  // The error ends the stream, and the next request opens another.
      stream.step.reset();
      stream.selection = {};
    }
    return absl::IsCancelled(reply.status());
  }
  const std::unique_ptr<Message> response = call.Response(*reply);
  Require(response != nullptr && FitTensors(*response), "a response is well formed", call.name());
  ChangeNumbers(*response, IsHandle, [&](uint64_t handle) {
    if (std::ranges::count(handles, handle) == 0) handles.push_back(handle);
    return handle;
  });
  return true;
}

}  // namespace

bool Run(std::string_view input) {
  static LocalServer& server = *new LocalServer;
  store::Store& store = server.engine().store();
  Handles handles = FirstHandles(store, server.caller());
  bool accepted = true;
  for (rpc::StreamState stream; Call & call : Decode(input)) {
    accepted &= Send(server, std::move(call), handles, stream);
  }
  for (const store::Handle handle : handles) store.leases().Close(server.caller(), handle);
  RequireEmpty(store, server.caller());
  return accepted;
}

}  // namespace attnd::fuzz
