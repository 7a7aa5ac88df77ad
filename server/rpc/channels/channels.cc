#include "server/rpc/channels/channels.h"

#include <openssl/rand.h>

#include "server/base/no_throw.h"
#include "server/channel/mailbox_end.h"
#include "server/channel/ucx_end.h"
#include "server/rpc/channels/session.h"
#include "server/rpc/convert/wire.h"

namespace attnd::rpc {
namespace {

class OpenChannel final : public Call {
 public:
  using Call::Call;

 private:
  absl::Status Handle() override {
    v1::OpenChannelRequest request;
    ATTND_TRY(Parse(request));
    if (stream().channel != nullptr) return Unmet("the stream has opened a channel already");
    return services().channels->Open(services(), caller(), request, stream(),
                                     [this](const absl::StatusOr<uint64_t>& key) {
                                       if (!key.ok()) return Reply(key.status());
                                       v1::OpenChannelResponse response;
                                       response.set_key(*key);
                                       Reply(Serialize(response));
                                     });
  }
};

absl::StatusOr<std::shared_ptr<dataplane::Mailbox>> FindMailbox(store::Store& store,
                                                                const store::Identity& caller,
                                                                store::Handle handle) {
  ATTND_ASSIGN(const auto region, store.regions().Find(caller, handle));
  const store::RegionMemory& memory = region->memory();
  if (!memory.device.empty() || std::cmp_less(memory.size, sizeof(dataplane::Mailbox))) {
    return Invalid("mailbox must be a host region of at least ", sizeof(dataplane::Mailbox),
                   " bytes");
  }
  return std::shared_ptr<dataplane::Mailbox>(
      region, static_cast<dataplane::Mailbox*>(memory.buffer->data()));
}

absl::StatusOr<uint64_t> DrawKey() {
  uint64_t key = 0;
  if (RAND_bytes(reinterpret_cast<unsigned char*>(&key), sizeof(key)) == 1) return key | 1;
  return absl::InternalError("there are no random numbers");
}

}  // namespace

Channels::Channels(std::unique_ptr<dataplane::UcxListener> ucx, std::chrono::microseconds poll,
                   Seconds stall_limit, telemetry::Metrics& metrics)
    : ucx_(std::move(ucx)),
      poll_(poll),
      stall_limit_(stall_limit),
      in_memory_(metrics.DeclareTransport("memory")),
      over_ucx_(metrics.DeclareTransport("ucx")) {}

absl::Status Channels::Open(const Services& services, store::Identity& caller,
                            const v1::OpenChannelRequest& request, StreamState& stream,
                            std::function<void(absl::StatusOr<uint64_t>)> opened) {
  store::Store& store = services.engine.store();
  ATTND_ASSIGN(const auto lease, store.leases().Find(caller, request.lease()));
  std::shared_ptr<dataplane::Mailbox> mailbox;
  if (request.mailbox() != 0) {
    ATTND_ASSIGN(mailbox, FindMailbox(store, caller, request.mailbox()));
  } else if (ucx_ == nullptr) {
    return Unmet("mailbox is missing, and the server was started without --ucx-listen");
  }
  ChannelTerms terms{.services = services,
                     .caller = caller,
                     .authenticate = stream.authenticate,
                     .lease_handle = request.lease(),
                     .lease = lease,
                     .metrics = mailbox ? in_memory_ : over_ucx_,
                     .poll = poll_,
                     .stall_limit = stall_limit_,
                     .reaches_cuda = !mailbox && ucx_->reaches_cuda()};
  const auto connect = [this, &services,
                        mailbox](uint64_t& key) -> absl::StatusOr<std::unique_ptr<channel::End>> {
    if (mailbox) return std::make_unique<channel::MailboxEnd>(mailbox);
    ATTND_ASSIGN(key, DrawKey());
    ATTND_ASSIGN(auto link, ucx_->Await(key, services.max_message_bytes()));
    return std::make_unique<channel::UcxEnd>(std::move(link));
  };

  const std::lock_guard lock(mutex_);
  running_.remove_if([](const Running& each) { return each.ended.load(); });
  if (std::ssize(running_) >= services.limits.channels) {
    return Exhausted("the server keeps at most ", services.limits.channels,
                     " channels open (--max-channels): close some");
  }
  std::list<Running> added(1);
  Running& own = added.front();
  try {
    own.thread = std::jthread([&own, terms = std::move(terms), connect,
                               opened = std::move(opened)](const std::stop_token& stop) {
      uint64_t key = 0;
      auto end = engine::NoThrow([&] { return connect(key); });
      opened(end.ok() ? absl::StatusOr<uint64_t>(key) : end.status());
      if (end.ok()) ChannelSession(terms, *std::move(end), stop).Run();
      own.ended = true;
    });
  } catch (const std::system_error& error) {
    return Exhausted("the server cannot start a thread for the channel: ", error.what());
  }
  stream.channel = {&own, [source = own.thread.get_stop_source(),
                           &engine = services.engine](void* /*own*/) mutable {
                      source.request_stop();
                      engine.resumer().Post([&engine] { engine.FlushStopped(); });
                    }};
  running_.splice(running_.end(), added);
  return absl::OkStatus();
}

Method OpenChannelMethod() {
  Method method = MethodOf<OpenChannel>("OpenChannel");
  method.kind = CallKind::kStream;
  return method;
}

}  // namespace attnd::rpc
