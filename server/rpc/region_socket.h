// A Unix socket on which clients pass shared memory. gRPC carries no descriptor, and does not tell
// which user is calling.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/base/descriptor.h"
#include "server/engine/engine.h"
#include "server/rpc/auth/authenticator.h"

namespace attnd::rpc {

// One thread serves all clients, and never waits for one of them.
class RegionSocket {
 public:
  enum class Kind : uint8_t {
    kFile,      // Host memory, from whoever may open the file. That is removed with the object.
    kSameUser,  // Host and GPU memory, from the server's own user, in the abstract namespace.
  };

  // Replaces a socket that nothing listens on, but no other file.
  static absl::StatusOr<std::unique_ptr<RegionSocket>> AtPath(const std::string& path,
                                                              engine::Engine& engine,
                                                              const Authenticator& authenticator);
  // Under a random name.
  static absl::StatusOr<std::unique_ptr<RegionSocket>> ForSameUser(
      engine::Engine& engine, const Authenticator& authenticator);
  RegionSocket(Kind kind, std::string name, Descriptor listener, Descriptor wakeup,
               engine::Engine& engine, const Authenticator& authenticator);
  ~RegionSocket();

  // An absolute path, or an abstract name without its leading zero byte.
  const std::string& name() const { return name_; }

 private:
  struct Packet;
  using Registered = absl::StatusOr<std::shared_ptr<store::Region>>;

  static std::optional<Packet> Receive(int client);
  void Work();
  void Accept(std::vector<Descriptor>& clients) const;
  // Answers one request. Returns whether the connection goes on.
  bool Serve(int client) const;
  Registered Register(const Packet& packet) const;

  const Kind kind_;
  const std::string name_;
  const Descriptor listener_;
  const Descriptor wakeup_;
  engine::Engine& engine_;
  const Authenticator& authenticator_;
  std::thread thread_;
};

}  // namespace attnd::rpc
