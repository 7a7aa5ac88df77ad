#include "tests/client/proxy.h"

#include <array>
#include <cerrno>
#include <stdexcept>
#include <utility>

#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

namespace attnd::test {
namespace {

sockaddr_in Loopback(uint16_t port) {
  return {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

// Appends what has arrived. Returns false once the peer has gone.
bool Receive(int socket, std::string& bytes) {
  std::array<char, 1 << 16> buffer;
  const ssize_t size = recv(socket, buffer.data(), buffer.size(), MSG_DONTWAIT);
  if (size > 0) bytes.append(buffer.data(), size);
  return size > 0 || (size < 0 && errno == EAGAIN);
}

void Send(int socket, const std::string& bytes) {
  if (!bytes.empty()) send(socket, bytes.data(), bytes.size(), MSG_NOSIGNAL);
}

}  // namespace

std::string Http2Frame(char type, char flags, char stream, const std::string& payload) {
  return std::string{0, 0, static_cast<char>(payload.size()), type, flags, 0, 0, 0, stream} +
         payload;
}

Proxy::Proxy(const std::string& server_address)
    : listener_(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)) {
  sockaddr_in address = Loopback(0);
  socklen_t size = sizeof(address);
  auto* name = reinterpret_cast<sockaddr*>(&address);
  if (bind(listener_, name, size) != 0 || listen(listener_, 16) != 0 ||
      getsockname(listener_, name, &size) != 0) {
    throw std::runtime_error("the proxy cannot listen");
  }
  port_ = ntohs(address.sin_port);
  Retarget(server_address);
  thread_ = std::jthread([this](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
      const std::lock_guard lock(mutex_);
      Accept();
      for (Link& link : links_) {
        if (link.client >= 0 && !Relay(link)) Close(link);
      }
    }
  });
}

Proxy::~Proxy() {
  thread_ = {};
  for (Link& link : links_) Close(link);
  close(listener_);
}

void Proxy::Retarget(const std::string& server_address) {
  const std::lock_guard lock(mutex_);
  server_port_ = std::stoi(server_address.substr(server_address.rfind(':') + 1));
}

void Proxy::AnswerNext(std::string frames) {
  const std::lock_guard lock(mutex_);
  next_answer_ = std::move(frames) + Http2Frame(7, 0, 0, {0, 0, 0, 1, 0, 0, 0, 0});
}

void Proxy::DropAnswers() {
  const std::lock_guard lock(mutex_);
  drops_answers_ = true;
  for (Link& link : links_) link.drops_answers = true;
}

void Proxy::HoldRequests() {
  const std::lock_guard lock(mutex_);
  holds_requests_ = true;
  for (Link& link : links_) link.holds_requests = true;
}

int64_t Proxy::held_bytes() {
  const std::lock_guard lock(mutex_);
  int64_t bytes = 0;
  for (const Link& link : links_) bytes += std::ssize(link.held);
  return bytes;
}

void Proxy::Cut() {
  const std::lock_guard lock(mutex_);
  drops_answers_ = holds_requests_ = false;
  for (Link& link : links_) {
    if (link.held.empty()) Close(link);
    if (link.client >= 0) close(std::exchange(link.client, -1));
  }
}

void Proxy::DeliverHeld() {
  const std::lock_guard lock(mutex_);
  holds_requests_ = false;
  for (Link& link : links_) {
    Send(link.server, std::exchange(link.held, ""));
    link.holds_requests = false;
  }
}

void Proxy::Accept() {
  const int client = accept4(listener_, nullptr, nullptr, SOCK_CLOEXEC);
  if (client < 0) return;
  Link& link = links_.emplace_back();
  link.client = client;
  link.drops_answers = drops_answers_;
  link.holds_requests = holds_requests_;
  link.answer = std::exchange(next_answer_, "");
  if (!link.answer.empty()) {
    link.holds_requests = link.drops_answers = true;
    Send(client, Http2Frame(4, 0, 0, ""));
  }
  link.server = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const sockaddr_in address = Loopback(server_port_);
  if (connect(link.server, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0) {
    Close(link);
  }
}

bool Proxy::Relay(Link& link) {
  std::string answers;
  if (!Receive(link.client, link.held) || !Receive(link.server, answers)) return false;
  if (link.held.starts_with("CONNECT ") && link.held.ends_with("\r\n\r\n")) {
    Send(link.client, "HTTP/1.1 200 Connected\r\n\r\n");
    link.held.clear();
  }
  // The end of the frame header that opens the first call.
  if (link.held.find(std::string{1, 4, 0, 0, 0, 1}) != std::string::npos) {
    Send(link.client, std::exchange(link.answer, ""));
  }
  if (!link.holds_requests) Send(link.server, std::exchange(link.held, ""));
  if (!link.drops_answers) Send(link.client, answers);
  return true;
}

void Proxy::Close(Link& link) {
  for (int* end : {&link.client, &link.server}) {
    if (*end >= 0) close(std::exchange(*end, -1));
  }
}

}  // namespace attnd::test
