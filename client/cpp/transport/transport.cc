#include "client/cpp/transport/transport.h"

#include <algorithm>
#include <array>

#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>

#include "absl/strings/cord.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/time/clock.h"
#include "client/cpp/transport/grpc_call.h"

namespace attnd::client {
namespace {

// By ErrorTag. The first two are the server's trailers too.
constexpr std::array kTags = {"attnd-busy", "attnd-draining", "attnd-gone"};

constexpr char kBalanced[] = R"({"loadBalancingConfig": [{"round_robin": {}}],
                                 "healthCheckConfig": {"serviceName": "attnd.v1.Attnd"}})";

const char* NameOf(ErrorTag tag) { return kTags[static_cast<size_t>(tag)]; }

std::shared_ptr<grpc::Channel> OpenChannel(const Endpoint& endpoint, const Pems& pems) {
  grpc::ChannelArguments arguments;
  if (endpoint.balanced) arguments.SetServiceConfigJSON(kBalanced);
  if (endpoint.direct) arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  if (!endpoint.authority.empty()) {
    arguments.SetString(GRPC_ARG_DEFAULT_AUTHORITY, endpoint.authority);
  }
  // A server that has moved is otherwise looked for at its old address for 30 seconds.
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1'000);
  arguments.SetMaxReceiveMessageSize(-1);
  // Otherwise all clients of a process share one socket, and wait behind each other's tensors.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // The client retries for itself, and gRPC's layer for that would hold on to borrowed bytes.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 400);
  // Despite its name, this is how long one attempt to connect may take.
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, 5'000);
  // With keepalive on, its timeout also bounds how long sent bytes may go unacknowledged. A server
  // refuses pings that are under five minutes apart.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 360'000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 10'000);
  const auto credentials = endpoint.secrets->tls()
                               ? grpc::SslCredentials({pems.ca, pems.key, pems.cert})
                               : grpc::InsecureChannelCredentials();
  return grpc::CreateCustomChannel(endpoint.address, credentials, arguments);
}

// gRPC reconnects only while some thread polls the channel, and a call that fails at once does not.
// Without this, a server that is back would stay unavailable for up to five seconds.
void HelpReconnect(grpc::Channel& channel, absl::Time deadline) {
  if (channel.GetState(false) != GRPC_CHANNEL_TRANSIENT_FAILURE) return;
  channel.WaitForConnected(
      absl::ToChronoTime(std::min(deadline, absl::Now() + absl::Milliseconds(50))));
}

// gRPC only logs why a handshake failed, and a server says nothing to a peer that it cannot read.
std::string HintFor(const std::string& error, const Secrets& secrets) {
  const Credentials& given = secrets.given();
  const auto has = [&](const char* words) { return absl::StrContains(error, words); };
  if (has("is not in peer certificate")) {
    return " (give a name that its certificate has, as ATTND_CLIENT_SERVER_NAME does)";
  }
  // gRPC drops every address when it cannot load the files.
  if (secrets.tls() && has("empty address list")) {
    return given.cert.empty() ? " (cannot use the CA file " + given.ca + ")"
                              : absl::StrCat(" (cannot use the certificate ", given.cert,
                                             " with the key ", given.key, ", or the CA file)");
  }
  const bool connecting = has("failed to connect") || has("connections to all backends failing");
  if (!connecting || has("Failed to connect to remote host")) return "";
  const std::string own =
      given.cert.empty() ? "" : "it does not accept the certificate " + given.cert;
  if (has("Ssl handshake failed")) {
    return absl::StrCat(
        " (it does not use TLS, or its certificate has expired or is not signed by ",
        given.ca.empty() ? "an authority of this system" : "the CA " + given.ca,
        own.empty() ? "" : ", or ", own, ")");
  }
  // gRPC reports the alert that refuses a certificate as a failed read.
  if (!has("Socket closed") && !has("Connection reset") && !has("Broken pipe") &&
      !has("read failed")) {
    return "";
  }
  if (!secrets.tls()) return " (if it uses TLS, give its CA, as ATTND_CLIENT_CA does)";
  return own.empty() ? " (it may not use TLS)" : " (it may be that " + own + ")";
}

}  // namespace

absl::Status Tagged(ErrorTag tag, absl::Status error) {
  error.SetPayload(NameOf(tag), absl::Cord());
  return error;
}

bool Has(ErrorTag tag, const absl::Status& status) {
  return status.GetPayload(NameOf(tag)).has_value();
}

Transport::~Transport() {
  if (channel_ == nullptr) return;
  if (endpoint_.origin.inherited()) {
    Abandon(std::move(channel_));
    return;
  }
  const GrpcSection section;
  channel_ = nullptr;
}

absl::Status Transport::CheckProcess() const {
  absl::Status status = endpoint_.origin.Check();
  status.Update(CheckGrpcUsable());
  return status;
}

absl::StatusOr<std::shared_ptr<grpc::Channel>> Transport::Prepare(grpc::ClientContext& context,
                                                                  absl::Time deadline) {
  const absl::StatusOr<std::string> token = endpoint_.secrets->Token();
  if (!token.ok()) return token.status();
  if (!token->empty()) context.AddMetadata("authorization", "Bearer " + *token);

  std::unique_lock lock(mutex_);
  // A connection that fails may need certificates that have been renewed since.
  if (channel_ == nullptr || out_of_reach_) {
    absl::StatusOr<Pems> pems = endpoint_.secrets->ReadPems();
    if (!pems.ok() && channel_ == nullptr) return pems.status();
    // A fork loses the timer by which a channel reconnects.
    if (pems.ok() && (channel_ == nullptr || *pems != pems_ || IsForkedChild())) {
      pems_ = *std::move(pems);
      channel_ = OpenChannel(endpoint_, pems_);
    }
  }
  std::shared_ptr<grpc::Channel> channel = channel_;
  lock.unlock();
  HelpReconnect(*channel, deadline);
  return channel;
}

absl::Status Transport::ErrorOf(const grpc::Status& status, const grpc::ClientContext& context,
                                const std::stop_token& stop) {
  const auto code = static_cast<absl::StatusCode>(status.error_code());
  if (code == absl::StatusCode::kCancelled && stop.stop_requested()) return Stopped();
  const std::string& message = status.error_message();
  const auto has = [&](ErrorTag tag) {
    return context.GetServerTrailingMetadata().contains(NameOf(tag));
  };
  const std::string who = "attnd at " + address();
  if (has(ErrorTag::kDraining)) {
    return Tagged(ErrorTag::kDraining, {code, absl::StrCat(who, " is draining: ", message)});
  }
  // The server is there, and has turned the stream away, so the call is tried again as a busy one.
  const bool turned_away = code == absl::StatusCode::kUnavailable ||
                           code == absl::StatusCode::kResourceExhausted ||
                           code == absl::StatusCode::kCancelled;
  if (turned_away &&
      (absl::StrContains(message, "RST_STREAM") || absl::StrContains(message, "GOAWAY"))) {
    return Tagged(ErrorTag::kBusy,
                  absl::UnavailableError(absl::StrCat(who, " is unavailable: ", message)));
  }
  if (code == absl::StatusCode::kUnavailable) {
    const absl::Status error(code, absl::StrCat(who, " is unavailable: ", message,
                                                HintFor(message, *endpoint_.secrets)));
    out_of_reach_ = true;
    return absl::StrContains(message, "Connection refused") ? Tagged(ErrorTag::kGone, error)
                                                            : error;
  }
  // A server that shuts down ends or cancels its streams.
  if (status.ok() || code == absl::StatusCode::kCancelled) {
    return absl::UnavailableError(
        absl::StrCat(who, " is unavailable: ", status.ok() ? "it ended the stream" : message));
  }
  if (code != absl::StatusCode::kDeadlineExceeded) out_of_reach_ = false;
  return has(ErrorTag::kBusy) ? Tagged(ErrorTag::kBusy, {code, message})
                              : absl::Status(code, message);
}

absl::Status Transport::Send(const char* method, Pieces request, Message& response,
                             const Budget& budget, std::string* peer) {
  if (absl::Status status = CheckProcess(); !status.ok()) return status;
  const GrpcSection section;
  grpc::ByteBuffer sent;
  if (absl::Status status = Borrow(request, sent); !status.ok()) return status;
  const std::string path = absl::StrCat(kService, method);
  grpc::CompletionQueue queue;
  grpc::ClientContext context;
  const auto channel = Prepare(context, budget.deadline);
  if (!channel.ok()) return channel.status();
  context.set_deadline(absl::ToChronoTime(budget.deadline));
  const std::stop_callback cancel(budget.stop, [&] { context.TryCancel(); });
  const auto call = grpc::GenericStub(*channel).PrepareUnaryCall(&context, path, sent, &queue);
  grpc::ByteBuffer answer;
  grpc::Status status;
  call->StartCall();
  call->Finish(&answer, &status, &status);
  void* tag = nullptr;
  bool ok = false;
  while (queue.AsyncNext(&tag, &ok, absl::ToChronoTime(absl::Now() + GrpcSection::kSlice)) ==
         grpc::CompletionQueue::TIMEOUT) {
    const GrpcSection::Break for_forks;
  }
  // gRPC lets a call succeed without its message, which would decode as an empty answer.
  if (status.ok() && !answer.Valid()) {
    status = {absl::Now() >= budget.deadline ? grpc::DEADLINE_EXCEEDED : grpc::CANCELLED,
              "the call ended without its answer"};
  }
  if (!status.ok()) return ErrorOf(status, context, budget.stop);
  out_of_reach_ = false;
  if (peer != nullptr) {
    *peer = absl::StrReplaceAll(context.peer(),
                                {{"ipv4:", ""}, {"ipv6:", ""}, {"%5B", "["}, {"%5D", "]"}});
  }
  return Decode(Received().Take(answer), response);
}

}  // namespace attnd::client
