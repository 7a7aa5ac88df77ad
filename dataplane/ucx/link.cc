#include "dataplane/ucx/link.h"

#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"

namespace attnd::dataplane::ucx {
namespace {

constexpr unsigned kHandler = 0;

// What an active message holds.
enum class Part : uint8_t { kBoth, kMessage, kPayload };

}  // namespace

// With kBoth, the message follows it and the data is the payload.
struct Link::Header {
  uint64_t key;
  uint64_t part;
};

struct Link::Outgoing {
  Outgoing(Link& link, Part part) : link(link), header(sizeof(Header), 0) {
    const Header fields{link.key_, static_cast<uint64_t>(part)};
    std::memcpy(header.data(), &fields, sizeof(fields));
    ++link.sends_;
  }
  ~Outgoing() { --link.sends_; }

  Link& link;
  std::string header;
  std::string message;
};

Link::Link(Context context, Worker worker, uint64_t key, int64_t most_bytes)
    : context_(std::move(context)),
      key_(key),
      most_bytes_(most_bytes),
      worker_(std::move(worker)) {}

absl::StatusOr<std::unique_ptr<Link>> Link::Open(const Context& context, uint64_t key,
                                                 int64_t most_bytes) {
  ATTND_ASSIGN(Worker worker, Worker::Open(context, key));
  auto link = std::make_unique<Link>(context, std::move(worker), key, most_bytes);
  const ucp_am_handler_param_t handler{
      .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                    UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
      .id = kHandler,
      .flags = UCP_AM_FLAG_WHOLE_MSG | UCP_AM_FLAG_PERSISTENT_DATA,
      .cb =
          [](void* argument, const void* header, size_t header_bytes, void* data, size_t bytes,
             const ucp_am_recv_param_t* received) {
            Link& self = *static_cast<Link*>(argument);
            self.failure_.Update(self.Arrive({static_cast<const char*>(header), header_bytes}, data,
                                             bytes, received->recv_attr));
            return UCS_OK;
          },
      .arg = link.get()};
  ucp_worker_h own = link->worker_.get();
  ATTND_TRY(ToStatus(ATTND_UCX(ucp_worker_set_am_recv_handler)(own, &handler), "making a worker"));
  ucp_worker_attr_t attributes{.field_mask = UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER};
  ATTND_TRY(ToStatus(ATTND_UCX(ucp_worker_query)(own, &attributes), "making a worker"));
  link->most_header_bytes_ = attributes.max_am_header;
  return link;
}

// A forced close does not wait for the peer, and ends the operations that are under way.
Link::~Link() {
  if (endpoint_ == nullptr) return;
  const ucp_request_param_t forced{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                   .flags = UCP_EP_CLOSE_FLAG_FORCE};
  void* const request = ATTND_UCX(ucp_ep_close_nbx)(endpoint_, &forced);
  if (UCS_PTR_IS_PTR(request)) {
    while (ATTND_UCX(ucp_request_check_status)(request) == UCS_INPROGRESS) worker_.Progress();
    ATTND_UCX(ucp_request_free)(request);
  }
  // UCX ends them in a callback, which it does not count as progress.
  for (int i = 0; i < 4 && sends_ + fetches_ > 0; ++i) worker_.Progress();
}

absl::Status Link::Connect(ucp_ep_params_t peer) {
  peer.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
  peer.err_mode = UCP_ERR_HANDLING_MODE_PEER;
  peer.err_handler = {[](void* self, ucp_ep_h /*endpoint*/, ucs_status_t status) {
                        static_cast<Link*>(self)->failure_.Update(ToStatus(status, "connected"));
                      },
                      this};
  const std::lock_guard lock(mutex_);
  failure_.Update(
      ToStatus(ATTND_UCX(ucp_ep_create)(worker_.get(), &peer, &endpoint_), "connecting"));
  Wake();
  return failure_;
}

absl::Status Link::Register(std::span<char> memory) {
  const ucp_mem_map_params_t parameters{
      .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
      .address = memory.data(),
      .length = memory.size()};
  ucp_mem_h mapped = nullptr;
  ATTND_TRY(
      ToStatus(ATTND_UCX(ucp_mem_map)(context_.get(), &parameters, &mapped), "registering memory"));
  const std::lock_guard lock(mutex_);
  registration_.reset(mapped, [context = context_](ucp_mem_h own) {
    ATTND_UCX(ucp_mem_unmap)(context.get(), own);
  });
  memory_ = memory;
  return absl::OkStatus();
}

absl::Status Link::Send(std::string message, std::span<const char> payload) {
  const std::lock_guard lock(mutex_);
  ATTND_TRY(failure_);
  if (endpoint_ == nullptr) return absl::UnavailableError("no client has connected by UCX");
  if (sizeof(Header) + message.size() <= most_header_bytes_) {
    auto both = std::make_unique<Outgoing>(*this, Part::kBoth);
    both->header += message;
    return Start(std::move(both), payload);
  }
  auto first = std::make_unique<Outgoing>(*this, Part::kMessage);
  first->message = std::move(message);
  const std::span<const char> data = first->message;
  ATTND_TRY(Start(std::move(first), data));
  return Start(std::make_unique<Outgoing>(*this, Part::kPayload), payload);
}

absl::Status Link::Start(std::unique_ptr<Outgoing> outgoing, std::span<const char> data) {
  const ucp_request_param_t parameters{
      .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA,
      .cb = {.send =
                 [](void* request, ucs_status_t status, void* argument) {
                   const std::unique_ptr<Outgoing> sent(static_cast<Outgoing*>(argument));
                   sent->link.failure_.Update(ToStatus(status, "sending"));
                   ATTND_UCX(ucp_request_free)(request);
                 }},
      .user_data = outgoing.get()};
  void* const request =
      ATTND_UCX(ucp_am_send_nbx)(endpoint_, kHandler, outgoing->header.data(),
                                 outgoing->header.size(), data.data(), data.size(), &parameters);
  if (UCS_PTR_IS_PTR(request)) std::ignore = outgoing.release();
  if (UCS_PTR_IS_ERR(request)) failure_.Update(ToStatus(UCS_PTR_STATUS(request), "sending"));
  return failure_;
}

absl::Status Link::Arrive(std::string_view header, void* data, size_t bytes, uint64_t attributes) {
  Header fields{};
  if (header.size() >= sizeof(fields)) std::memcpy(&fields, header.data(), sizeof(fields));
  if (fields.key != key_ || !failure_.ok()) return absl::OkStatus();
  const auto part = static_cast<Part>(fields.part);
  if ((part != Part::kPayload && std::exchange(has_message_, true)) ||
      (part != Part::kMessage && std::exchange(has_payload_, true))) {
    return absl::InvalidArgumentError("the peer has sent a message out of turn");
  }
  const int64_t room = part == Part::kMessage ? most_bytes_ : std::ssize(memory_) - offset_;
  if (std::cmp_greater(bytes, room)) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the peer has sent ", bytes, " bytes, but there is room for ", room));
  }
  if (part == Part::kMessage) message_.resize(bytes);
  if (part == Part::kBoth) message_ = header.substr(sizeof(fields));
  if (bytes == 0) return absl::OkStatus();
  if ((attributes & (UCP_AM_RECV_ATTR_FLAG_DATA | UCP_AM_RECV_ATTR_FLAG_RNDV)) == 0) {
    return absl::InternalError("UCX has given data that cannot be fetched");
  }
  return Fetch(data, part == Part::kMessage ? message_ : memory_.subspan(offset_, bytes));
}

absl::Status Link::Fetch(void* data, std::span<char> to) {
  const ucp_request_param_t parameters{
      .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA,
      .cb = {.recv_am =
                 [](void* request, ucs_status_t status, size_t /*bytes*/, void* argument) {
                   Link& self = *static_cast<Link*>(argument);
                   self.failure_.Update(ToStatus(status, "receiving"));
                   --self.fetches_;
                   ATTND_UCX(ucp_request_free)(request);
                 }},
      .user_data = this};
  void* const request =
      ATTND_UCX(ucp_am_recv_data_nbx)(worker_.get(), data, to.data(), to.size(), &parameters);
  if (UCS_PTR_IS_PTR(request)) ++fetches_;
  return UCS_PTR_IS_ERR(request) ? ToStatus(UCS_PTR_STATUS(request), "receiving")
                                 : absl::OkStatus();
}

// The peer may have its answer before this end has heard that its own sends are over.
absl::StatusOr<bool> Link::Receive(std::string& message) {
  const std::lock_guard lock(mutex_);
  const auto whole = [this] { return has_message_ && has_payload_ && fetches_ + sends_ == 0; };
  while (ATTND_UCX(ucp_worker_progress)(worker_.get()) != 0 && !whole()) continue;
  ATTND_TRY(failure_);
  if (!whole()) return false;
  has_message_ = has_payload_ = false;
  message.swap(message_);
  return true;
}

void Link::Sleep(std::chrono::nanoseconds limit) {
  if (const std::lock_guard lock(mutex_); !worker_.Arm()) return;
  worker_.Sleep(limit);
}

}  // namespace attnd::dataplane::ucx
