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
inline client::Lease OpenLease(const Session& session) {
  return ValueOf(client::Lease::Open(session.client, absl::Seconds(10), session.call));
}

}  // namespace attnd::cli
