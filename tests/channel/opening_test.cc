// Which transport a channel gets, who may open one, and what closes it.
#include <csignal>
#include <cstdio>

#include <nlohmann/json.hpp>
#include <sys/wait.h>
#include <unistd.h>

#include "absl/strings/str_split.h"
#include "dataplane/ucx.h"
#include "kernels/base/status_macros.h"
#include "tests/channel/raw_channel.h"

namespace attnd::test {
namespace {

constexpr client::ClientOptions kNoRegions = {.regions = false};

// A client with a model, whose steps are checked against those of a second model.
struct User {
  explicit User(const ServerProcess& server, const client::Credentials& credentials = {},
                const client::ClientOptions& options = {})
      : lease(
            ValueOf(client::Lease::Open(client::Client(server.address(), credentials, options)))) {}

  absl::StatusOr<Channel> Open(Transport transport = Transport::kAuto) const {
    return model.cache().OpenChannel({.transport = transport});
  }
  absl::Status Step(Channel& channel) {
    Forward forward = RandomForward(model.spec(), tokens, 1);
    ATTND_TRY(RunOnChannel(channel, model.BatchFor(tokens), forward));
    model.Advance(tokens);
    return CompareOutputs(forward, twin.Feed(tokens, 1));
  }
  // The transport that a step takes.
  Transport Taken(Transport wanted = Transport::kAuto) {
    Channel channel = ValueOf(Open(wanted));
    EXPECT_OK(Step(channel));
    return channel.transport();
  }

  const Tokens tokens = {3, 1, 2};
  client::Lease lease;
  Model model{lease, ModelSpec()};
  Model twin{lease, ModelSpec()};
};

Transport BestWithoutMemory() { return HasUcx() ? Transport::kUcx : Transport::kStream; }

TEST(Choice, SharedMemoryComesFirstAndThenUcx) {
  EXPECT_EQ(User(SharedServer()).Taken(), Transport::kMemory);
  User remote(SharedServer(), {}, kNoRegions);
  EXPECT_EQ(remote.Taken(), BestWithoutMemory());
  EXPECT_THAT(remote.Open(Transport::kMemory).status(), Fails(Code::kFailedPrecondition, ""));
}

TEST(Choice, AServerThatOffersNeitherGetsStepStream) {
  const ServerProcess server({"--device", "cpu", "--no-same-user-regions"});
  User user(server);
  EXPECT_EQ(user.Taken(), Transport::kStream);
  EXPECT_THAT(user.Open(Transport::kMemory).status(), Fails(Code::kFailedPrecondition, "--region"));
  EXPECT_THAT(user.Open(Transport::kUcx).status(),
              Fails(Code::kFailedPrecondition, "--ucx-listen"));
  EXPECT_THAT(ChannelStream(server.address(), "", user.lease.handle(), 0).status(),
              Fails(Code::kFailedPrecondition, "--ucx-listen"));
}

TEST(Choice, AClientWithTlsGetsUcxOnlyByAsking) {
  const TempDir files;
  const Authority authority;
  const KeyPair own = authority.Issue("", kLoopbackNames);
  const ServerProcess server(
      WithUcx({"--device", "cpu", "--tls-cert", files.Write("cert", own.certificate), "--tls-key",
               files.Write("key", own.key)}));
  const client::Credentials credentials = {.ca = files.Write("ca", authority.certificate())};
  EXPECT_EQ(User(server, credentials).Taken(), Transport::kMemory);
  User remote(server, credentials, kNoRegions);
  EXPECT_EQ(remote.Taken(), Transport::kStream);
  EXPECT_EQ(remote.Taken(BestWithoutMemory()), BestWithoutMemory());
}

TEST(Choice, BeyondTheMostChannelsItIsStepStream) {
  const ServerProcess server(WithUcx({"--device", "cpu", "--max-channels", "1"}));
  User user(server);
  EXPECT_EQ(ValueOf(user.lease.client().GetStatus()).limits().max_channels(), 1);
  {
    Channel only = ValueOf(user.Open(Transport::kMemory));
    const auto over_the_limit = Fails(Code::kResourceExhausted, "--max-channels");
    EXPECT_THAT(user.Open(Transport::kMemory).status(), over_the_limit);
    if (HasUcx()) {
      EXPECT_THAT(user.Open(Transport::kUcx).status(), over_the_limit);
    }
    EXPECT_EQ(user.Taken(), Transport::kStream);
    EXPECT_OK(user.Step(only));
  }
  EXPECT_TRUE(Eventually([&] { return user.Open(Transport::kMemory).ok(); }));
}

TEST(Access, AnothersLeaseOrMailboxIsAsGoodAsNone) {
  const TempDir files;
  const ServerProcess server(
      WithUcx({"--device", "cpu", "--token-file", files.Write("tokens", "ann a\nbob b")}));
  const User ann(server, {.token = "a"});
  const User bob(server, {.token = "b"});
  const RawMailbox anns(ann.lease);
  const RawMailbox bobs(bob.lease);
  const auto open = [&](const char* token, const User& user, uint64_t mailbox) {
    return ChannelStream(server.address(), token, user.lease.handle(), mailbox).status();
  };
  EXPECT_THAT(open("b", ann, bobs.handle()), Fails(Code::kNotFound, "lease"));
  EXPECT_THAT(open("b", ann, 0), Fails(Code::kNotFound, "lease"));
  EXPECT_THAT(open("b", bob, anns.handle()), Fails(Code::kNotFound, "region"));
  EXPECT_THAT(open("", ann, anns.handle()), Fails(Code::kUnauthenticated, ""));
  const auto small =
      ValueOf(client::HostRegion::Create(bob.lease, sizeof(dataplane::Mailbox) - 16));
  EXPECT_THAT(open("b", bob, small.handle()), Fails(Code::kInvalidArgument, "mailbox"));
  EXPECT_OK(open("b", bob, bobs.handle()));
}

// The answer to an End with no step.
absl::Status Greet(dataplane::UcxLink& link) {
  ATTND_TRY(link.Send(FromText<v1::ChannelRequest>("end {}").SerializeAsString(), {}));
  std::string answer;
  absl::StatusOr<bool> received = false;
  EXPECT_TRUE(Eventually([&] { return (received = link.Receive(answer)).value_or(true); }));
  ATTND_TRY(received.status());
  return StatusIn(answer);
}

TEST(Access, AUcxKeyServesOneConnectionWhileItsChannelIsOpen) {
  if (!HasUcx()) GTEST_SKIP() << "there is no UCX";
  const ServerProcess& server = SharedServer();
  User user(server);
  const int port = ValueOf(user.lease.client().GetStatus()).ucx_port();
  const auto connect = [&](uint64_t key) {
    return ValueOf(dataplane::ConnectByUcx("127.0.0.1", port, key));
  };
  const auto turned_away = Fails(Code::kUnavailable, "");
  std::unique_ptr<dataplane::UcxLink> link;
  uint64_t unused_key = 0;
  {
    const ChannelStream used(server.address(), "", user.lease.handle(), 0);
    const ChannelStream unused(server.address(), "", user.lease.handle(), 0);
    ASSERT_OK(used.status());
    unused_key = unused.key();
    EXPECT_NE(used.key(), unused_key);
    EXPECT_THAT(Greet(*connect(used.key() ^ 2)), turned_away);
    EXPECT_THAT(Greet(*connect(0)), turned_away);
    link = connect(used.key());
    EXPECT_OK(Greet(*link));
    EXPECT_THAT(Greet(*connect(used.key())), turned_away);
    EXPECT_OK(Greet(*link));
  }
  ASSERT_TRUE(Eventually([&] { return OpenChannels(server, Transport::kUcx) == 0; }));
  EXPECT_THAT(Greet(*link), turned_away);
  EXPECT_THAT(Greet(*connect(unused_key)), turned_away);
  EXPECT_EQ(user.Taken(Transport::kUcx), Transport::kUcx);
}

class Lifetime : public testing::TestWithParam<Transport> {
 protected:
  void SetUp() override {
    if (GetParam() == Transport::kUcx && !HasUcx()) GTEST_SKIP() << "there is no UCX";
  }
};
INSTANTIATE_TEST_SUITE_P(On, Lifetime, testing::ValuesIn(kChannelTransports),
                         testing::PrintToStringParamName());

TEST_P(Lifetime, ARevokedTokenBeginsNoStep) {
  const TempDir files;
  const ServerProcess server(
      WithUcx({"--device", "cpu", "--token-file", files.Write("tokens", "ann old")}));
  User user(server, {.token_file = files.Write("token", "old")});
  Channel channel = ValueOf(user.Open(GetParam()));
  ASSERT_OK(user.Step(channel));
  files.Write("tokens", "ann new");
  const Caller renewed(server.address(), Login::Bearer("new"));
  ASSERT_TRUE(Eventually([&] { return renewed.Try("GetStatus", "").ok(); }));
  EXPECT_THAT(user.Step(channel), Fails(Code::kUnauthenticated, "revoked"));
  files.Write("token", "new");
  ASSERT_TRUE(Eventually([&] { return user.lease.client().GetStatus().ok(); }));
  EXPECT_OK(user.Step(channel));
  EXPECT_EQ(channel.transport(), GetParam());
}

// A channel that connected again would have lost its recordings.
TEST(Tokens, AChannelInSharedMemoryOutlastsTheTokenThatOpenedIt) {
  const TempDir files;
  const ServerProcess server(
      {"--device", "cpu", "--token-file", files.Write("tokens", "ann old\nbob other")});
  User user(server, {.token_file = files.Write("token", "old")});
  Channel channel = ValueOf(user.Open(Transport::kMemory));
  ASSERT_OK(user.Step(channel));
  files.Write("tokens", "ann new\nbob other");
  files.Write("token", "new");
  const Caller renewed(server.address(), Login::Bearer("new"));
  ASSERT_TRUE(Eventually(
      [&] { return renewed.Try("GetStatus", "").ok() && user.lease.client().GetStatus().ok(); }));
  EXPECT_OK(user.Step(channel));
  EXPECT_EQ(MetricValue(server.Get("/metrics").body, R"(attnd_calls_total{method="OpenChannel"})"),
            1);

  files.Write("token", "other");
  EXPECT_TRUE(Eventually([&] { return !user.Step(channel).ok(); }));
}

// The pool and its sequences are another lease's, so they outlast the channel's.
TEST_P(Lifetime, ClosingTheLeaseClosesTheChannelAndUndoesItsStep) {
  if (GetParam() == Transport::kStream) GTEST_SKIP() << "the server knows of no channel";
  User user(SharedServer());
  client::Lease lease = ValueOf(client::Lease::Open(user.lease.client()));
  const auto borrowed = ValueOf(client::Pool::Borrow(lease, user.model.pool().handle()));
  Channel channel = ValueOf(borrowed.OpenChannel({.transport = GetParam()}));
  ASSERT_OK(user.Step(channel));
  const Forward forward = RandomForward(user.model.spec(), {9, 9, 9}, 2);
  ASSERT_OK(channel.Begin(user.model.BatchFor({9, 9, 9})));
  ASSERT_OK(channel.Run(forward[0].settings, forward[0].views()));
  ASSERT_OK(lease.Close());
  EXPECT_TRUE(Eventually([&] { return OpenChannels(SharedServer(), GetParam()) == 0; }));
  EXPECT_EQ(user.model.State(), user.twin.State());
  EXPECT_FALSE(channel.End().ok());
  EXPECT_PRED1(client::IsCacheLost, user.Step(channel));
}

TEST_P(Lifetime, AfterItsOwnLeaseHasClosedTheCacheIsLost) {
  User user(SharedServer());
  Channel channel = ValueOf(user.Open(GetParam()));
  ASSERT_OK(user.Step(channel));
  ASSERT_OK(user.lease.Close());
  for (int i = 0; i < 2; ++i) EXPECT_PRED1(client::IsCacheLost, user.Step(channel));
}

TEST_P(Lifetime, AfterARestartTheCacheIsLost) {
  ServerProcess server(WithUcx({"--device", "cpu"}));
  User user(server);
  Channel idle = ValueOf(user.Open(GetParam()));
  Channel stepping = ValueOf(user.Open(GetParam()));
  ASSERT_OK(user.Step(idle));
  const Forward forward = RandomForward(user.model.spec(), user.tokens, 2);
  ASSERT_OK(stepping.Begin(user.model.BatchFor(user.tokens)));
  server.Signal(SIGKILL);
  server.Wait();
  const Process again("attnd", WithUcx({"--device", "cpu", "--listen", server.address(),
                                        "--metrics-listen", "127.0.0.1:0"}));
  ASSERT_TRUE(Eventually([&] { return client::Client(server.address()).GetStatus().ok(); }));
  EXPECT_PRED1(client::IsCacheLost, stepping.Run(forward[0].settings, forward[0].views()));
  EXPECT_PRED1(client::IsCacheLost, stepping.End().status());
  for (Channel* each : {&idle, &stepping}) EXPECT_PRED1(client::IsCacheLost, user.Step(*each));
  EXPECT_EQ(User(server).Taken(GetParam()), GetParam());
}

void ExpectOwnChannelsWithoutUcx() {
  EXPECT_EQ(User(SharedServer()).Taken(), Transport::kMemory);
  User remote(SharedServer(), {}, kNoRegions);
  EXPECT_EQ(remote.Taken(), Transport::kStream);
  EXPECT_THAT(remote.Open(Transport::kUcx).status(),
              Fails(Code::kFailedPrecondition, HasUcx() ? "forked" : "--ucx-listen"));
}

TEST_P(Lifetime, AForkedChildIsRefusedDisturbsNothingAndCanOpenItsOwn) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "ThreadSanitizer cannot start threads after a fork";
#endif
  User user(SharedServer());
  auto channel = std::make_unique<Channel>(ValueOf(user.Open(GetParam())));
  const Forward forward = RandomForward(user.model.spec(), user.tokens, 1);
  const client::Batch batch = user.model.BatchFor(user.tokens);
  ASSERT_OK(channel->Begin(batch));
  ASSERT_OK(channel->Run(forward[0].settings, forward[0].views()));
  std::ignore = std::fflush(stdout);
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    for (const absl::Status& status :
         {channel->Post(forward[1].settings, forward[1].views()), channel->Wait(),
          channel->End().status(), channel->Begin(batch), user.Open(GetParam()).status()}) {
      EXPECT_THAT(status, Fails(Code::kFailedPrecondition, "a client of its own"));
    }
    EXPECT_OK(channel->Abandon());
    channel.reset();
    EXPECT_NO_THROW(ExpectOwnChannelsWithoutUcx());
    std::ignore = std::fflush(stdout);
    _exit(HasFailure() ? 1 : 0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  for (int i = 1; i < kModelLayers; ++i) {
    ASSERT_OK(channel->Run(forward[i].settings, forward[i].views()));
  }
  ASSERT_OK(channel->End().status());
  EXPECT_OK(CompareOutputs(forward, user.twin.Feed(user.tokens, 1)));
}

TEST(ChannelMetrics, CountChannelsStepsAndLayersByTransport) {
  const ServerProcess server(WithUcx({"--device", "cpu"}));
  User user(server);
  user.Taken(Transport::kStream);
  for (const Transport transport : {Transport::kMemory, Transport::kUcx}) {
    if (transport == Transport::kUcx && !HasUcx()) continue;
    const auto count = [&](const char* name, const char* label) {
      return MetricValue(server.Get("/metrics").body,
                         Substitute("attnd_channel_$0_total{$1,transport=\"$2\"}", name, label,
                                    testing::PrintToString(transport)));
    };
    EXPECT_EQ(OpenChannels(server, transport), 0);
    {
      Channel channel = ValueOf(user.Open(transport));
      for (int i = 0; i < 2; ++i) ASSERT_OK(user.Step(channel));
      EXPECT_EQ(OpenChannels(server, transport), 1);
      const Forward forward = RandomForward(user.model.spec(), user.tokens, 2);
      ASSERT_OK(channel.Begin(user.model.BatchFor(user.tokens)));
      ASSERT_OK(channel.Run(forward[0].settings, forward[0].views()));
      EXPECT_OK(channel.Abandon());
      EXPECT_FALSE(channel.Begin(user.model.BatchFor({1000, 1, 1})).ok());
    }
    EXPECT_EQ(count("steps", "result=\"committed\""), 2);
    EXPECT_EQ(count("steps", "result=\"undone\""), 1);
    EXPECT_EQ(count("posts", "kind=\"layer\""), 2 * kModelLayers + 1);
    EXPECT_EQ(count("posts", "kind=\"call\""), 0);
    EXPECT_TRUE(Eventually([&] { return OpenChannels(server, transport) == 0; }));
  }
}

TEST(AttnctlOnAChannel, TimesDecodeSteps) {
  const ServerProcess& server = SharedServer();
  for (const auto& [flag, label] : {std::pair{"channel", "memory"}, {"ucx", "ucx"}}) {
    if (std::string_view(flag) == "ucx" && !HasUcx()) continue;
    const auto layers = [&] {
      return MetricValue(
          server.Get("/metrics").body,
          Substitute("attnd_channel_posts_total{kind=\"layer\",transport=\"$0\"}", label));
    };
    const double before = layers();
    Process attnctl("attnctl",
                    absl::StrSplit(Substitute("bench decode --batch 3 --heads 4 --kv-heads 2 "
                                              "--head-dim 64 --seq 999 --repeats 40 --json "
                                              "--transport $0",
                                              flag),
                                   ' '),
                    {"ATTND_SERVER=" + server.address()});
    ASSERT_EQ(attnctl.Wait(), 0) << attnctl.err();
    const auto result = nlohmann::json::parse(attnctl.out());
    EXPECT_EQ(result.at("transport"), flag);
    EXPECT_GT(result.at("kernel_us"), 0);
    EXPECT_GT(result.at("round_trip_us"), 0);
    EXPECT_LT(result.at("relative_error"), 6e-3);
    EXPECT_GE(layers() - before, 40);
  }
}

}  // namespace
}  // namespace attnd::test
