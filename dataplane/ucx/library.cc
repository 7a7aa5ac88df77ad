#include "dataplane/ucx/library.h"

#include <cstdlib>
#include <cstring>
#include <vector>

#include <netdb.h>
#include <poll.h>
#include <unistd.h>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/time/time.h"
#include "kernels/base/status_macros.h"

namespace attnd::dataplane::ucx {
namespace {

bool IsLoopback(const sockaddr& address) {
  if (address.sa_family == AF_INET6) {
    return IN6_IS_ADDR_LOOPBACK(&reinterpret_cast<const sockaddr_in6&>(address).sin6_addr);
  }
  return ntohl(reinterpret_cast<const sockaddr_in&>(address).sin_addr.s_addr) >> 24 ==
         IN_LOOPBACKNET;
}

// For a value of UCX_TLS: "all", a list of transports, or "^" and a list of those to leave out.
std::string WithoutGpus(const std::string& transports) {
  if (transports == "all") return "^cuda,rocm";
  if (transports.starts_with('^')) return transports + ",cuda,rocm";
  std::vector<std::string> names = absl::StrSplit(transports, ',');
  std::erase_if(names, [](const std::string& name) {
    return name.starts_with("cuda") || name.starts_with("gdr") || name.starts_with("rocm");
  });
  return absl::StrJoin(names, ",");
}

}  // namespace

void* Library() {
  static void* const library = dlopen("libucp.so.0", RTLD_NOW);
  return library;
}

absl::Status ToStatus(ucs_status_t status, const char* doing) {
  if (status == UCS_OK || status == UCS_INPROGRESS) return absl::OkStatus();
  return absl::UnavailableError(
      absl::StrCat("UCX failed while ", doing, ": ", ATTND_UCX(ucs_status_string)(status)));
}

absl::StatusOr<Address> Address::Of(const std::string& host, int port) {
  const addrinfo wanted{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &wanted, &found)) {
    return absl::UnavailableError(absl::StrCat("cannot resolve ", host, ": ", gai_strerror(error)));
  }
  Address address{.size = found->ai_addrlen, .loopback = IsLoopback(*found->ai_addr)};
  std::memcpy(&address.storage, found->ai_addr, found->ai_addrlen);
  freeaddrinfo(found);
  return address;
}

absl::StatusOr<Context> OpenContext(const Address& address, bool wants_gpu) {
  if (Library() == nullptr) {
    return absl::FailedPreconditionError("UCX is not installed: libucp.so.0 cannot be loaded");
  }
  // A child inherits the descriptors of UCX's own thread, but not the thread.
  static const pid_t first_user = getpid();
  if (getpid() != first_user) {
    return absl::FailedPreconditionError("this process was forked from one that had used UCX");
  }
  ucp_config_t* config = nullptr;
  ATTND_TRY(ToStatus(ATTND_UCX(ucp_config_read)(nullptr, nullptr, &config), "reading UCX_*"));
  if (address.loopback) ATTND_UCX(ucp_config_modify)(config, "NET_DEVICES", "lo");
  if (!wants_gpu) {
    const char* const transports = std::getenv("UCX_TLS");
    const std::string on_host = WithoutGpus(transports == nullptr ? "all" : transports);
    ATTND_UCX(ucp_config_modify)(config, "TLS", on_host.c_str());
    ATTND_UCX(ucp_config_modify)(config, "WARN_INVALID_CONFIG", "n");  // If it has neither.
  }
  // Over TCP, newer releases would copy a large message in fragments, at a quarter of the speed.
  if (std::getenv("UCX_RNDV_SCHEME") == nullptr) {
    ATTND_UCX(ucp_config_modify)(config, "RNDV_SCHEME", "put_zcopy");
  }
  // So that a server that starts again can have its port at once.
  ATTND_UCX(ucp_config_modify)(config, "CM_REUSEADDR", "y");
  const ucp_params_t parameters{
      .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
      .features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP,
      .mt_workers_shared = 1};
  ucp_context_h context = nullptr;
  const ucs_status_t status =
      ATTND_UCX(ucp_init_version)(UCP_API_MAJOR, UCP_API_MINOR, &parameters, config, &context);
  ATTND_UCX(ucp_config_release)(config);
  ATTND_TRY(ToStatus(status, "starting"));
  return Context(context, ATTND_UCX(ucp_cleanup));
}

absl::StatusOr<Worker> Worker::Open(const Context& context, uint64_t key) {
  const ucp_worker_params_t parameters{
      .field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE | UCP_WORKER_PARAM_FIELD_CLIENT_ID,
      .thread_mode = UCS_THREAD_MODE_SERIALIZED,
      .client_id = key};
  ucp_worker_h made = nullptr;
  ATTND_TRY(
      ToStatus(ATTND_UCX(ucp_worker_create)(context.get(), &parameters, &made), "making a worker"));
  Worker worker;
  worker.worker_.reset(made, [context](ucp_worker_h own) { ATTND_UCX(ucp_worker_destroy)(own); });
  ATTND_TRY(ToStatus(ATTND_UCX(ucp_worker_get_efd)(made, &worker.events_), "making a worker"));
  return worker;
}

void Worker::Progress() const {
  while (ATTND_UCX(ucp_worker_progress)(get()) != 0) continue;
}

bool Worker::Arm() const { return ATTND_UCX(ucp_worker_arm)(get()) == UCS_OK; }

void Worker::Sleep(std::chrono::nanoseconds limit) const {
  pollfd events{events_, POLLIN};
  const timespec time = absl::ToTimespec(absl::FromChrono(limit));
  ppoll(&events, 1, &time, nullptr);
}

void Worker::Wake() const { ATTND_UCX(ucp_worker_signal)(get()); }

}  // namespace attnd::dataplane::ucx
