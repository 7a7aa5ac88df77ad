// The C++ client of attnd. Requests and responses are the messages of attnd/v1/attnd.proto.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "attnd/credentials.h"
#include "attnd/v1/attnd.pb.h"
#include "attnd/view.h"

namespace attnd::client {

struct CallOptions {
  // For the whole call, however many messages it takes.
  absl::Duration timeout = absl::InfiniteDuration();
  // How long to keep offering a message while the server's queue is full, within `timeout`.
  absl::Duration retry_for = absl::Seconds(30);
  // A stop request cancels the call, on the server too.
  std::stop_token stop;
  // How long to keep trying once the connection has failed, within `timeout`.
  absl::Duration reconnect_for = absl::Seconds(1);
  // If set, each thread that waits for the call calls it twenty times a second, and true cancels
  // the call. It lets an interpreter see its signals.
  std::function<bool()> interrupted;
  // If set, it is called when a GPU has no room for shared memory, to empty an allocator's cache.
  std::function<void()> reclaim;
  // AttendViews, and ProjectViews with a resident weight, may return once they are enqueued on the
  // stream of a GPU that the server shares. They do so for a call with no `indices` that has
  // succeeded before, and give an empty Execution. If it fails after all, its output has NaN and
  // the next such call is ABORTED.
  bool in_stream = false;
};

struct ClientOptions {
  // Whether calls on views share memory with a server on this machine that allows it.
  bool regions = true;
  // Whether to go through the HTTP proxy in grpc_proxy, https_proxy or http_proxy.
  bool proxies = true;
  // Of the leases that the library opens for itself.
  absl::Duration lease_ttl = absl::Seconds(60);
  // As in StreamOptions, for calls on views. Those with tensors on a GPU poll 20 times as long.
  absl::Duration poll_for = absl::Milliseconds(1);
};

// Memory that the server maps, on the host or a GPU.
struct SharedBuffer {
  std::shared_ptr<char> memory;  // It stays valid after `region` has gone.
  std::shared_ptr<void> region;  // The server's use of it.
  absl::Status refusal;          // Why those are null, if the server allows none there.
};

// Gets a call's outcome, on a thread of the library's. The call's tensors are in use until then.
using Completion = std::function<void(absl::StatusOr<v1::Execution>)>;

// Whether a handle was released, outlived its lease, or is from before a restart. What it named has
// to be built again. A call on state that ends as UNAVAILABLE is "cache lost" too, if nothing
// listens at its server's address.
bool IsCacheLost(const absl::Status& status);

// Whether the server's queue was full or it reset the call's stream, so that the same call can
// succeed later.
bool IsBusy(const absl::Status& status);

// Whether the server is about to stop, and so refused a new lease, pool or root sequence.
bool IsDraining(const absl::Status& status);

// A write number above all that this process has drawn. See Client::Step for when it is needed.
uint64_t NextWriteNumber();

class Connection;
class ServerSet;
class StatelessSessions;

// Thread-safe, and cheap to copy: copies share their connections. Calls block, unless they take a
// Completion. Errors carry the server's gRPC code and message. A call is sent again, as CallOptions
// allow, while the server is busy or unreachable, and takes effect once.
//
// A message travels as it is given. A call on views takes the fastest way that works: shared memory
// on the tensors' GPU, then on the host, then the socket. Its `settings` are the request's fields
// other than its tensors and regions.
//
// In a forked child, an inherited client and all that was made through it give FAILED_PRECONDITION,
// and destroying them frees nothing of the parent's. The child can make clients of its own.
class Client {
 public:
  // Connects at the first call. `address` is a gRPC target, such as "127.0.0.1:50051",
  // "dns:///attnd:50051" or "ipv4:10.0.0.1:50051,10.0.0.2:50051". Where it has several servers,
  // stateless calls and new leases take them in turn, and a call on state goes to that state's.
  explicit Client(const std::string& address,
                  Credentials credentials = Credentials::FromEnvironment(),
                  const ClientOptions& options = {});

  // The target, or the server's own address if the client is from Servers or from a lease.
  const std::string& address() const;

  // A client of each server that answers now, in the order of their addresses. It is an error if
  // there is none.
  absl::StatusOr<std::vector<Client>> Servers(const CallOptions& options = {},
                                              bool with_draining = false) const;

  // A batch too large for one message is split by sequence, then by KV head, then by ranges of
  // queries and keys, and its results are put together again. The times in `execution` are then
  // sums over the parts. A call that uses a region is never split.
  absl::StatusOr<v1::AttendResponse> Attend(const v1::AttendRequest& request,
                                            const CallOptions& options = {}) const;
  // Host tensors of over 8 MiB are cut by sequence and KV head in any case, and several parts are
  // under way at once, so that copies overlap the work.
  absl::StatusOr<v1::Execution> AttendViews(const v1::AttendRequest& settings,
                                            const Tensors& tensors,
                                            const CallOptions& options = {}) const;
  void AttendAsync(v1::AttendRequest settings, Tensors tensors, const CallOptions& options,
                   Completion done) const;

  // A call too large for one message is split by tokens, and an inline weight by outputs too,
  // unless it uses a region. See Weight for one that stays on the server.
  absl::StatusOr<v1::ProjectResponse> Project(const v1::ProjectRequest& request,
                                              const CallOptions& options = {}) const;
  absl::StatusOr<v1::Execution> ProjectViews(const v1::ProjectRequest& settings,
                                             const ProjectionTensors& tensors,
                                             const CallOptions& options = {}) const;
  void ProjectAsync(v1::ProjectRequest settings, ProjectionTensors tensors,
                    const CallOptions& options, Completion done) const;

  // Memory on the host, or on the GPU of that CUDA ordinal. Calls on views to the server that maps
  // it copy no dense view that starts at a multiple of 16 bytes in it. After a failed call, the
  // server may use it until the next. A forked child gets its own copy of host memory.
  absl::StatusOr<SharedBuffer> Share(int64_t bytes, int gpu = TensorView::kHost,
                                     const CallOptions& options = {}) const;

  // Appends to one layer of a pool and attends to it, or with `fused` runs a whole attention layer.
  // StepStream does the same with less delay, and Pool::Step on views.
  //
  // Leave `order` unset, and the client numbers the write. After DEADLINE_EXCEEDED, CANCELLED or
  // UNAVAILABLE it may or may not have landed. In a caller's pool, step again. In the server's,
  // truncate to the batch's positions and start again at the first layer; or set order.number from
  // NextWriteNumber() beforehand, and send the same request again.
  //
  // A step too large for one message is split by sequence, then by tokens, unless it uses a region
  // or has its own `order`. It is checked as a whole first, so it frees the same pages and a
  // refusal changes nothing. In the server's pool, a fused step's sequence can be split by tokens
  // only if it is causal.
  absl::StatusOr<v1::StepResponse> Step(const v1::StepRequest& request,
                                        const CallOptions& options = {}) const;

  absl::StatusOr<v1::GetStatusResponse> GetStatus(const CallOptions& options = {}) const;

  absl::StatusOr<v1::ExplainPlanResponse> ExplainPlan(const v1::ExplainPlanRequest& request,
                                                      const CallOptions& options = {}) const;

  absl::StatusOr<v1::ExplainProjectionResponse> ExplainProjection(
      const v1::ExplainProjectionRequest& request, const CallOptions& options = {}) const;

  absl::StatusOr<v1::TuneResponse> Tune(const v1::TuneRequest& request,
                                        const CallOptions& options = {}) const;

  // For the library's other classes. A client has either the connection of one address, or a set.
  explicit Client(std::shared_ptr<Connection> connection);
  const std::shared_ptr<Connection>& connection() const { return connection_; }
  const std::shared_ptr<ServerSet>& server_set() const { return server_set_; }

 private:
  std::shared_ptr<Connection> connection_;
  std::shared_ptr<ServerSet> server_set_;
  std::shared_ptr<StatelessSessions> sessions_;
};

}  // namespace attnd::client
