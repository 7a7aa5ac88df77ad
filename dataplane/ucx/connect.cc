// Makes the two ends of a UCX link.
#include <map>
#include <thread>

#include "dataplane/ucx/link.h"
#include "kernels/base/status_macros.h"

namespace attnd::dataplane {
namespace {

class Listener final : public UcxListener {
 public:
  Listener(ucx::Context context, ucx::Worker worker)
      : context_(std::move(context)), worker_(std::move(worker)) {}
  ~Listener() override {
    thread_ = {};
    if (listener_ != nullptr) ATTND_UCX(ucp_listener_destroy)(listener_);
  }

  absl::Status Start(const ucx::Address& address) {
    const ucp_listener_params_t parameters{
        .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
        .sockaddr = address.get(),
        .conn_handler = {[](ucp_conn_request_h request, void* self) {
                           static_cast<Listener*>(self)->On(request);
                         },
                         this}};
    ATTND_TRY(ucx::ToStatus(ATTND_UCX(ucp_listener_create)(worker_.get(), &parameters, &listener_),
                            "listening"));
    ucp_listener_attr_t bound{.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    ATTND_TRY(ucx::ToStatus(ATTND_UCX(ucp_listener_query)(listener_, &bound), "listening"));
    // The port has the same place in an address of either family.
    port_ = ntohs(reinterpret_cast<const sockaddr_in&>(bound.sockaddr).sin_port);
    thread_ = std::jthread([this](const std::stop_token& stop) {
      const std::stop_callback wake(stop, [this] { worker_.Wake(); });
      for (worker_.Progress(); !stop.stop_requested(); worker_.Progress()) {
        if (worker_.Arm() && !stop.stop_requested()) worker_.Sleep(std::chrono::minutes(1));
      }
    });
    return absl::OkStatus();
  }

  int port() const override { return port_; }

  absl::StatusOr<std::shared_ptr<UcxLink>> Await(uint64_t key, int64_t most_bytes) override {
    ATTND_ASSIGN(std::unique_ptr<ucx::Link> link, ucx::Link::Open(context_, key, most_bytes));
    const std::lock_guard lock(mutex_);
    awaited_[key] = link.get();
    return std::shared_ptr<UcxLink>(link.release(), [this, key](const ucx::Link* own) {
      {
        const std::lock_guard relock(mutex_);
        awaited_.erase(key);
      }
      delete own;
    });
  }

  bool reaches_cuda() const override {
    ucp_context_attr_t attributes{.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    return ATTND_UCX(ucp_context_query)(context_.get(), &attributes) == UCS_OK &&
           (attributes.memory_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA)) != 0;
  }

 private:
  // A key serves once.
  void On(ucp_conn_request_h request) {
    ucp_conn_request_attr_t client{.field_mask = UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID};
    const bool shown = ATTND_UCX(ucp_conn_request_query)(request, &client) == UCS_OK;
    const std::lock_guard lock(mutex_);
    if (const auto awaited = awaited_.extract(shown ? client.client_id : 0)) {
      awaited.mapped()
          ->Connect({.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = request})
          .IgnoreError();  // The link reports it.
    } else {
      ATTND_UCX(ucp_listener_reject)(listener_, request);
    }
  }

  const ucx::Context context_;
  const ucx::Worker worker_;
  ucp_listener_h listener_ = nullptr;
  int port_ = 0;
  std::mutex mutex_;
  std::map<uint64_t, ucx::Link*> awaited_;
  std::jthread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<UcxListener>> ListenForUcx(const std::string& host, int port) {
  ATTND_ASSIGN(const ucx::Address address, ucx::Address::Of(host, port));
  ATTND_ASSIGN(ucx::Context context, ucx::OpenContext(address, UcxMayReachGpu()));
  ATTND_ASSIGN(ucx::Worker worker, ucx::Worker::Open(context, 0));
  auto listener = std::make_unique<Listener>(std::move(context), std::move(worker));
  ATTND_TRY(listener->Start(address));
  return listener;
}

absl::StatusOr<std::unique_ptr<UcxLink>> ConnectByUcx(const std::string& host, int port,
                                                      uint64_t key) {
  constexpr int64_t kMostAnswerBytes = 1 << 20;
  ATTND_ASSIGN(const ucx::Address address, ucx::Address::Of(host, port));
  ATTND_ASSIGN(const ucx::Context context, ucx::OpenContext(address, /*wants_gpu=*/false));
  ATTND_ASSIGN(std::unique_ptr<ucx::Link> link, ucx::Link::Open(context, key, kMostAnswerBytes));
  ATTND_TRY(link->Connect(
      {.field_mask = UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR,
       .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER | UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID,
       .sockaddr = address.get()}));
  return link;
}

}  // namespace attnd::dataplane
