// A faulty network between a client and a test's server.
#pragma once

#include <cstdint>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

namespace attnd::test {

std::string Http2Frame(char type, char flags, char stream, const std::string& payload);

// Relays loopback connections, and serves as an HTTP proxy for those that ask it to.
// A fault applies to those that are open at the time, and to
// new ones until Cut or DeliverHeld.
class Proxy {
 public:
  explicit Proxy(const std::string& server_address);
  ~Proxy();

  std::string address() const { return "127.0.0.1:" + std::to_string(port_); }
  // Where new connections go.
  void Retarget(const std::string& server_address);

  // The next connection is not relayed: these HTTP/2 frames answer its first call, and it goes
  // away.
  void AnswerNext(std::string frames);

  void DropAnswers();
  void HoldRequests();
  int64_t held_bytes();

  // Closes the clients' ends. The server's stay open while they have requests to deliver.
  void Cut();
  void DeliverHeld();

 private:
  struct Link {
    int client = -1;
    int server = -1;
    bool drops_answers = false;
    bool holds_requests = false;
    std::string held;
    std::string answer;
  };

  void Accept();
  static bool Relay(Link& link);
  static void Close(Link& link);

  const int listener_;
  uint16_t port_ = 0;
  std::mutex mutex_;
  uint16_t server_port_ = 0;
  std::vector<Link> links_;
  std::string next_answer_;
  bool drops_answers_ = false;
  bool holds_requests_ = false;
  std::jthread thread_;
};

}  // namespace attnd::test
