// Targets of several servers, draining, and credentials.
#include <array>
#include <atomic>
#include <csignal>
#include <future>
#include <optional>
#include <set>
#include <thread>

#include <arpa/inet.h>
#include <dlfcn.h>
#include <gmock/gmock.h>
#include <netdb.h>

#include "absl/time/clock.h"
#include "attnd/region.h"
#include "client/cpp/transport/target.h"
#include "kernels/base/descriptor.h"
#include "tests/client/fixture.h"
#include "tests/client/proxy.h"
#include "tests/support/certificates.h"

namespace {
std::atomic<bool> fail_next_lookup = false;
}  // namespace

// Stands in front of the C library's, for the client.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" int getaddrinfo(const char* host, const char* port, const addrinfo* hints,
                           addrinfo** found) {
  if (fail_next_lookup.exchange(false)) return EAI_AGAIN;
  return reinterpret_cast<decltype(&getaddrinfo)>(dlsym(RTLD_NEXT, "getaddrinfo"))(host, port,
                                                                                   hints, found);
}

namespace attnd::test {
namespace {

using client::Client;
using client::Credentials;
using client::IsCacheLost;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

// A sequence that has had one token, of value 2.
struct Cache {
  explicit Cache(const Client& client, absl::Duration ttl = absl::Seconds(60))
      : lease(ValueOf(Lease::Open(client, ttl))),
        pool(ValueOf(Pool::Create(lease, TinySpec(v1::PAGE_OWNER_SERVER)))),
        sequence(OneSequence(lease, pool)) {
    EXPECT_EQ(OnlyValue(client.Step(MeanStep(pool, sequence, 0, {2}))), 2);
  }

  v1::StepRequest Next() const { return MeanStep(pool, sequence, 1, {4}); }

  Lease lease;
  Pool pool;
  client::Sequence sequence;
};

// How many servers answer a run of stateless calls, all of which must succeed.
size_t CountAnswering(const Client& client) {
  std::set<uint64_t> epochs;
  for (int i = 0; i < 12; ++i) epochs.insert(ValueOf(client.GetStatus()).epoch());
  return epochs.size();
}

// A DNS server on loopback, for which every name has the one address 127.0.0.`host`.
class Resolver {
 public:
  Resolver() {
    sockaddr_in own = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof(own);
    const timeval patience = {.tv_usec = 10'000};
    EXPECT_EQ(bind(socket_.get(), reinterpret_cast<sockaddr*>(&own), size), 0);
    getsockname(socket_.get(), reinterpret_cast<sockaddr*>(&own), &size);
    setsockopt(socket_.get(), SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience));
    address = absl::StrCat("127.0.0.1:", ntohs(own.sin_port));
    thread_ = std::jthread([this](const std::stop_token& stop) {
      while (!stop.stop_requested()) Answer();
    });
  }

  std::string address;
  std::atomic<char> host = 1;

 private:
  void Answer() const {
    constexpr int kHeaderBytes = 12;
    std::string packet(512, 0);
    sockaddr peer{};
    socklen_t size = sizeof(peer);
    if (recvfrom(socket_.get(), packet.data(), packet.size(), 0, &peer, &size) <= 0) return;
    packet.resize(packet.find('\0', kHeaderBytes) +
                  5);  // The question: a name, a type and a class.
    const bool ipv4 = packet[packet.size() - 3] == 1;
    packet.replace(2, 10, {'\x81', '\x80', 0, 1, 0, ipv4, 0, 0, 0, 0});
    if (ipv4) packet += {'\xc0', kHeaderBytes, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4, 127, 0, 0, host};
    sendto(socket_.get(), packet.data(), packet.size(), 0, &peer, size);
  }

  const Descriptor socket_{socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0)};
  std::jthread thread_;
};

TEST(SeveralServers, ACacheStaysOnOneThatHasLeftItsName) {
  const ServerProcess first;
  const std::string port = first.address().substr(first.address().rfind(':'));
  const Process second("attnd", {"--device", "cpu", "--listen", "127.0.0.2" + port,
                                 "--metrics-listen", "127.0.0.1:0"});
  Resolver resolver;
  const Client client(absl::StrCat("dns://", resolver.address, "/attnd.test", port));
  const Cache cache(client, absl::Seconds(2));
  EXPECT_EQ(cache.pool.address(), first.address());
  ASSERT_TRUE(Eventually([&] { return Client("127.0.0.2" + port).GetStatus().ok(); }));
  resolver.host = 2;
  EXPECT_EQ(Cache(client).pool.address(), "127.0.0.2" + port);
  absl::SleepFor(absl::Seconds(2.5));
  EXPECT_EQ(OnlyValue(client::StepStream(client).Step(cache.Next())), 3);
}

TEST(HttpProxy, CarriesCallsToANameThatOnlyItKnows) {
  const ServerProcess server;
  const Proxy proxy(server.address());
  Resolver resolver;
  resolver.host = 2;  // Nothing listens there.
  const std::string target = absl::StrCat("dns://", resolver.address, "/attnd.test:1");
  const auto status = [&](const std::string& through) {
    Process run("attnctl", {"--server", target, "status"},
                {"grpc_proxy=http://me:secret@" + through, "no_grpc_proxy="});
    return run.Wait() == 0 ? "" : run.err();
  };
  EXPECT_EQ(status(proxy.address()), "");
  EXPECT_THAT(status(absl::StrCat("127.0.0.1:", server.metrics_port())),
              AllOf(HasSubstr("its HTTP proxy answered HTTP/1.1 4"), Not(HasSubstr("secret"))));
}

TEST(Target, TellsNamesFromAddresses) {
  for (const char* text :
       {"127.0.0.1:1", "[::1]:1", "dns:///127.0.0.1:1", "ipv4:127.0.0.1:1", "unix:///run/attnd"}) {
    EXPECT_TRUE(client::Target(text).fixed()) << text;
  }
  for (const char* text : {"attnd.test:7", "dns:attnd.test:7", "dns:///attnd.test:7",
                           "dns://127.0.0.1:53/attnd.test:7"}) {
    const client::Target target(text);
    EXPECT_FALSE(target.fixed()) << text;
    EXPECT_EQ(target.host + " " + target.port, "attnd.test 7");
  }
  EXPECT_THAT(*client::Target("ipv6:[::1]:1,[::1]:2").Addresses(client::Budget({})),
              ElementsAre("[::1]:1", "[::1]:2"));
  for (const char* text : {"", "a:b", "a:65536", "xds:///a", "dns://a/b:1", "ipv4:a:1", "unix:"}) {
    EXPECT_TRUE(absl::IsInvalidArgument(Client(text).GetStatus().status())) << text;
  }
  EXPECT_FALSE(client::AreSeveralServers({"127.0.0.1:1", "[::1]:1"}));
}

TEST(SeveralServers, StateStaysWhereItWasMadeAndIsLostWithItsServer) {
  Cluster cluster;
  const Client client(cluster.target());
  EXPECT_TRUE(Eventually([&] { return CountAnswering(client) == 3; }));
  const std::array<Cache, 3> caches = {Cache(client), Cache(client), Cache(client)};
  std::set<std::string> addresses;
  client::StepStream stream(client);
  const Client stranger(cluster.target());
  for (const Cache& cache : caches) {
    addresses.insert(cache.lease.client().address());
    const std::array handle = {cache.sequence.handle()};
    EXPECT_EQ(OnlyValue(stream.Step(cache.Next())), 3);
    ASSERT_OK(client::Sequence::TruncateAll(stranger, handle, std::array<int64_t, 1>{1}));
    EXPECT_EQ(OnlyValue(stranger.Step(cache.Next())), 3);
    ASSERT_OK(client::Sequence::TruncateAll(client, handle, std::array<int64_t, 1>{1}));

    const v1::ProjectRequest product = RandomProjection(2, 4, 3);
    const Weight weight =
        ValueOf(Weight::Upload(cache.lease, product.inline_weight(), product.bias()));
    v1::ProjectRequest resident;
    resident.set_weight(weight.handle());
    *resident.mutable_x() = product.x();
    for (const Client* each : {&client, &client, &stranger}) {
      EXPECT_LT(ErrorOf(ValueOf(each->Project(resident)).y(), product), 1e-5);
    }
  }
  EXPECT_EQ(addresses.size(), 3);

  cluster.Kill(caches[0].lease.client().address());
  for (int i = 0; i < 6; ++i) {
    Sample sample(MakeProblem(DType::kF32, 8, {{3, 5}}), i);
    EXPECT_OK(AttendAndCompare(client, sample));
    EXPECT_OK(Lease::Open(client).status());
  }
  const absl::Status lost = stream.Step(caches[0].Next()).status();
  EXPECT_TRUE(IsCacheLost(lost)) << lost;
  EXPECT_TRUE(IsCacheLost(caches[0].sequence.Fork(kOnce).status()));
  EXPECT_FALSE(IsCacheLost(caches[0].lease.client().GetStatus(kOnce).status()));
  EXPECT_EQ(OnlyValue(stream.Step(caches[1].Next())), 3);
  EXPECT_EQ(ValueOf(client.Servers()).size(), 2);
}

TEST(SeveralServers, ADrainingOneKeepsItsCachesAndGetsNothingNew) {
  Cluster cluster({"--shutdown-grace-seconds", "600"});
  const Client client(cluster.target());
  std::optional<Cache> cache(std::in_place, client);
  const Client draining = cache->lease.client();
  cluster.At(draining.address()).Signal(SIGTERM);
  EXPECT_TRUE(Eventually([&] { return ValueOf(draining.GetStatus()).draining(); }));
  for (int i = 0; i < 4; ++i) EXPECT_NE(Cache(client).lease.client().address(), draining.address());
  EXPECT_TRUE(Eventually([&] { return CountAnswering(client) == 2; }));
  EXPECT_TRUE(client::IsDraining(Lease::Open(draining, absl::Seconds(60), kOnce).status()));
  EXPECT_EQ(OnlyValue(client::StepStream(client).Step(cache->Next())), 3);
  EXPECT_OK(cache->sequence.Fork().status());

  Process status("attnctl", {"--server", cluster.target(), "status", "--all"});
  EXPECT_EQ(status.Wait(), 0);
  EXPECT_THAT(status.out(), testing::ContainsRegex(draining.address() + "\n[^\n]*\ndraining"));
  cache.reset();
  EXPECT_EQ(cluster.At(draining.address()).Wait(), 0);
}

TEST(DrainingServer, HandsANewLeaseToItsSuccessor) {
  ServerProcess old({"--device", "cpu", "--shutdown-grace-seconds", "600"});
  const ServerProcess successor;
  const Cache cache{Client(old.address())};
  Proxy proxy(old.address());
  const Client client(proxy.address());
  old.Signal(SIGTERM);
  EXPECT_TRUE(Eventually([&] { return ValueOf(client.GetStatus()).draining(); }));
  auto lease = std::async(std::launch::async, [&] {
    return Lease::Open(client, absl::Seconds(60), {.reconnect_for = absl::Minutes(2)}).status();
  });
  EXPECT_TRUE(Eventually([&] {
    return MetricValue(old.Get("/metrics").body, R"(attnd_calls_total{method="OpenLease"})") > 1;
  }));
  proxy.Retarget(successor.address());
  proxy.Cut();
  EXPECT_OK(lease.get());
}

TEST(SeveralServers, AreReachedWithoutTheProxyThatTheirNameIsExemptFrom) {
  const ServerProcess server;
  const std::string port = server.address().substr(server.address().rfind(':'));
  // The server's metrics port stands for a proxy, and connects nobody.
  const std::string proxy = absl::StrCat("http_proxy=http://127.0.0.1:", server.metrics_port());
  for (const std::string& target :
       {"localhost" + port, absl::StrCat("ipv4:", server.address(), ",", server.address())}) {
    Process status("attnctl", {"--server", target, "status", "--all"},
                   {proxy, "no_grpc_proxy=.svc,localhost"});
    EXPECT_EQ(status.Wait(), 0) << status.err();
  }
}

TEST(UnreachableServer, KeepsACacheThroughAnOutageLongerThanItsLease) {
  const ServerProcess server;
  Proxy proxy(server.address());
  const Client client(proxy.address());
  const Client other(server.address());
  const Cache cache(client, absl::Seconds(2));
  ServerProcess dead;
  dead.Signal(SIGKILL);
  dead.Wait();
  proxy.Retarget(dead.address());  // It then accepts connections, and closes them.
  proxy.Cut();
  // Another client's calls keep the lease alive meanwhile.
  for (const absl::Time end = absl::Now() + absl::Seconds(3); absl::Now() < end;) {
    ASSERT_FALSE(IsCacheLost(cache.pool.Inspect(kOnce).status()));
    ASSERT_OK(other.Step(MeanStep(cache.pool, cache.sequence, 1, {})).status());
  }
  proxy.Retarget(server.address());
  const auto renewals = [&] {
    return MetricValue(server.Get("/metrics").body, R"(attnd_calls_total{method="RenewLease"})");
  };
  const double before = renewals();
  EXPECT_TRUE(Eventually([&] { return renewals() > before; }));
  EXPECT_OK(cache.lease.status());
  EXPECT_EQ(OnlyValue(client.Step(cache.Next())), 3);
}

TEST(Lease, StaysWithOneAddressThoughALookupFailedAsItOpened) {
  const ServerProcess server;
  const Client client("localhost" + server.address().substr(server.address().rfind(':')));
  fail_next_lookup = true;
  EXPECT_EQ(ValueOf(Lease::Open(client)).client().address(), server.address());
  EXPECT_FALSE(fail_next_lookup);
}

TEST(Variables, ThatMeanNothingAreRefused) {
  const ServerProcess server;
  Process status("attnctl", {"--server", server.address(), "status"},
                 {"ATTND_CLIENT_PORT=tcp://127.0.0.1:1", "ATTND_CLIENT_CAFILE=ca.crt"});
  EXPECT_EQ(status.Wait(), 1);
  EXPECT_THAT(status.err(), HasSubstr("ATTND_CLIENT_CAFILE is set"));
}

TEST(UnreachableServer, MayStillHoldAnotherClientsHandle) {
  const ServerProcess holder;
  const ServerProcess other;
  ServerProcess dead;
  dead.Signal(SIGKILL);
  dead.Wait();
  const Cache cache{Client(holder.address())};
  const auto beside = [&](const std::string& address) {
    return Client(absl::StrCat("ipv4:", other.address(), ",", address));
  };
  EXPECT_TRUE(IsCacheLost(beside(dead.address()).Step(cache.Next(), kOnce).status()));

  Proxy proxy(dead.address());
  const Client stranger = beside(proxy.address());
  const absl::Status unknown = stranger.Step(cache.Next(), kOnce).status();
  EXPECT_TRUE(absl::IsUnavailable(unknown) && !IsCacheLost(unknown)) << unknown;
  proxy.Retarget(holder.address());
  EXPECT_EQ(OnlyValue(stranger.Step(cache.Next(), {.reconnect_for = absl::Minutes(2)})), 3);
}

class Secured : public testing::Test {
 protected:
  static constexpr char kToken[] = "0123456789-secret-token";

  std::vector<std::string> Flags() const {
    const KeyPair own = authority_.Issue("", "DNS:attnd.test");
    return {"--tls-cert",      files_.Write("server.crt", own.certificate),
            "--tls-key",       files_.Write("server.key", own.key),
            "--tls-client-ca", good_.ca,
            "--token-file",    files_.Write("tokens", absl::StrCat("alice ", kToken, " 1GiB\n"))};
  }

  const TempDir files_;
  const Authority authority_;
  const KeyPair alice_ = authority_.Issue("alice");
  const Credentials good_ = {
      .ca = files_.Write("ca.crt", authority_.certificate()),
      .cert = files_.Write("alice.crt", alice_.certificate),
      .key = files_.Write("alice.key", alice_.key),
      .server_name = "attnd.test",
      .token_file = files_.Write("token", absl::StrCat("\xEF\xBB\xBF", kToken, " \r\n"))};
};

TEST_F(Secured, EveryPathCarriesTheCredentialsAndVerifiesTheServiceName) {
  Cluster cluster(Flags());
  const Client client(cluster.target(), good_);
  EXPECT_TRUE(Eventually([&] { return CountAnswering(client) == 3; }));
  const Cache cache(client);
  const auto region = ValueOf(client::HostRegion::Create(cache.lease, 64));
  v1::StepRequest step = cache.Next();
  *step.mutable_regions()->mutable_out() = region.Slice(0, 4);
  ASSERT_OK(client::StepStream(client).Step(step).status());
  EXPECT_EQ(std::string(ValueOf(region.Bytes()).data(), 4), Column({3}).data());

  Process status("attnctl",
                 {"status", "--ca", good_.ca, "--server-name", "attnd.test", "--token-file",
                  good_.token_file, "--server", cache.lease.client().address()},
                 {"ATTND_CLIENT_CERT=" + good_.cert, "ATTND_CLIENT_KEY=" + good_.key,
                  "ATTND_CLIENT_TOKEN=the-flag-comes-first"});
  EXPECT_EQ(status.Wait(), 0) << status.err();
  EXPECT_THAT(status.out(), AllOf(HasSubstr("identity alice"), HasSubstr("quota of 1 GiB")));
}

TEST_F(Secured, ErrorsSayWhatIsWrongAndHoldNoToken) {
  const Cluster cluster(Flags(), 1);
  const auto expect = [&](const Credentials& credentials, const std::string& words,
                          const std::string& target = "") {
    const Client client(target.empty() ? cluster.target() : target, credentials);
    EXPECT_THAT(client.GetStatus(kOnce).status().ToString(),
                AllOf(testing::ContainsRegex(words), Not(HasSubstr("secret"))));
  };
  const auto with = [&](std::string Credentials::* field, const std::string& value) {
    Credentials changed = good_;
    changed.*field = value;
    return changed;
  };
  const Authority other;
  const KeyPair mallory = other.Issue("alice");
  expect({}, "if it uses TLS");
  expect({}, "if it uses TLS", cluster.target() + "," + cluster.target().substr(5));
  expect(good_, "not use TLS", ServerProcess().address());
  expect(with(&Credentials::ca, files_.Write("other.crt", other.certificate())), "not signed by");
  expect(with(&Credentials::server_name, ""), "ATTND_CLIENT_SERVER_NAME");
  expect(with(&Credentials::ca, "/no/such/file"), "cannot read the CA file /no/such/file");
  expect(with(&Credentials::ca, files_.Write("huge", std::string(1 << 20, 'a'))), "over 1048575");
  expect(with(&Credentials::ca, good_.token_file), "has no CERTIFICATE");
  expect(with(&Credentials::key, ""), "must be given together");
  expect(with(&Credentials::key, alice_.key), "must be a file's path");
  Credentials stranger = with(&Credentials::key, files_.Write("mallory.key", mallory.key));
  expect(stranger, "cannot use the certificate");
  stranger.cert = files_.Write("mallory.crt", mallory.certificate);
  expect(stranger, "does not accept the certificate");
  expect(with(&Credentials::token_file, ""), "UNAUTHENTICATED");
  expect(with(&Credentials::token_file, files_.Write("wrong", "a-wrong-secret")),
         "UNAUTHENTICATED");
  expect(with(&Credentials::token_file, files_.path() / "tokens"), "must be just one token");
  expect(with(&Credentials::token_file, files_.Write("wide", {"\xFF\xFEt\0", 4})), "UTF-16");
  expect(with(&Credentials::token, kToken), "both given");
}

TEST_F(Secured, ReplacedFilesAreTakenUp) {
  const Cluster cluster(Flags(), 1);
  Credentials stale = good_;
  stale.ca = files_.Write("stale.crt", Authority().certificate());
  const Client client(cluster.target(), stale);
  EXPECT_TRUE(absl::IsUnavailable(client.GetStatus(kOnce).status()));
  files_.Write("stale.crt", authority_.certificate());
  const Cache cache(client);
  client::StepStream stream(client);
  ASSERT_OK(stream.Step(MeanStep(cache.pool, cache.sequence, 1, {})).status());

  files_.Write("tokens", "alice the-second-secret-token\n");
  EXPECT_TRUE(Eventually([&] { return absl::IsUnauthenticated(client.GetStatus().status()); }));
  files_.Write("token", "the-second-secret-token");
  EXPECT_TRUE(Eventually([&] { return client.GetStatus().ok(); }));
  EXPECT_EQ(OnlyValue(stream.Step(cache.Next())), 3);
}

}  // namespace
}  // namespace attnd::test
