// The ends of a channel with no client library in between, so that they can send anything.
#pragma once

#include <memory>

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>

#include "attnd/region.h"
#include "attnd/v1/attnd.grpc.pb.h"
#include "dataplane/mailbox.h"
#include "tests/channel/fixture.h"

namespace attnd::test {

// An OpenChannel stream, which is cancelled with the object.
class ChannelStream {
 public:
  ChannelStream(const std::string& address, const std::string& token, uint64_t lease,
                uint64_t mailbox)
      : stub_(v1::Attnd::NewStub(Caller(address).channel())) {
    if (!token.empty()) context_.AddMetadata("authorization", "Bearer " + token);
    stream_ = stub_->OpenChannel(&context_);
    v1::OpenChannelRequest request;
    request.set_lease(lease);
    request.set_mailbox(mailbox);
    if (stream_->Write(request) && stream_->Read(&response_)) return;
    const grpc::Status refusal = std::exchange(stream_, nullptr)->Finish();
    status_ = {static_cast<Code>(refusal.error_code()), refusal.error_message()};
  }
  ~ChannelStream() {
    if (stream_ == nullptr) return;
    context_.TryCancel();
    std::ignore = stream_->Finish();
  }

  const absl::Status& status() const { return status_; }
  uint64_t key() const { return response_.key(); }

 private:
  std::unique_ptr<v1::Attnd::Stub> stub_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReaderWriter<v1::OpenChannelRequest, v1::OpenChannelResponse>>
      stream_;
  v1::OpenChannelResponse response_;
  absl::Status status_;
};

// A new mailbox in a host region. It trusts none of its counters.
class RawMailbox {
 public:
  using Mailbox = dataplane::Mailbox;

  explicit RawMailbox(const client::Lease& lease)
      : region_(ValueOf(client::HostRegion::Create(lease, sizeof(Mailbox)))),
        box_(new(ValueOf(region_.Bytes()).data()) Mailbox) {}

  uint64_t handle() const { return region_.handle(); }
  Mailbox& box() const { return *box_; }
  uint64_t written() const { return written_; }

  // It does not wait for room.
  void Send(const v1::ChannelRequest& request) {
    const std::string message = request.SerializeAsString();
    for (const char byte : BytesIn(std::vector{static_cast<uint32_t>(message.size())}) + message) {
      box_->ring[written_++ % Mailbox::kRingBytes] = byte;
    }
    box_->written = written_;
    box_->to_server.Ring();
  }
  void Post(uint32_t tag) {
    box_->flags.state = tag;
    box_->to_server.Ring();
  }

 private:
  client::HostRegion region_;
  Mailbox* box_;
  uint64_t written_ = 0;
};

inline absl::Status StatusIn(std::string_view answer) {
  v1::ChannelResponse response;
  if (!response.ParseFromString(std::string(answer)))
    return absl::DataLossError("it does not parse");
  return {static_cast<Code>(response.code()), response.message()};
}

}  // namespace attnd::test
