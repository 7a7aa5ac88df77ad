// The client and the call options that the global flags describe.
#pragma once

#include "attnd/client.h"
#include "attnd/lease.h"
#include "client/cli/base/failure.h"

namespace attnd::cli {

struct Session {
  client::Client client;
  client::CallOptions call;
  bool json = false;
};

// The lease is short, so that the server soon frees the pool of a command that was killed.
client::Lease OpenLease(const Session& session);

// Binds a session of several servers to the first one, so that what a command learns about a device
// holds for its later calls.
Session OnOneServer(Session session);

}  // namespace attnd::cli
