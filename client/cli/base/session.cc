#include "client/cli/base/session.h"

namespace attnd::cli {

client::Lease OpenLease(const Session& session) {
  return ValueOf(client::Lease::Open(session.client, absl::Seconds(10), session.call));
}

Session OnOneServer(Session session) {
  if (session.client.server_set() != nullptr) {
    session.client = ValueOf(session.client.Servers(session.call)).front();
  }
  return session;
}

}  // namespace attnd::cli
