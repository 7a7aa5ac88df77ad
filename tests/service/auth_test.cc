// Who gets in: tokens, certificates, and their files.
#include <csignal>

#include <unistd.h>

#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "kernels/base/text_file.h"
#include "server/rpc/auth/pem.h"
#include "server/rpc/auth/token_table.h"
#include "tests/rig/rig.h"

namespace attnd::test {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;
using testing::Not;

constexpr const char* kToken = "7f3a9c1e5b8d2046aa17";
constexpr const char* kOtherToken = "c0de4e11b2a7f9038d55";

constexpr const char* kHealth = "grpc.health.v1.Health";

// The path of each method of each service that a server's reflection lists.
std::vector<std::string> ListAllButHealth() {
  const RigServer rig({});
  const std::string reflection = "grpc.reflection.v1alpha.ServerReflection";
  const auto* pool = google::protobuf::DescriptorPool::generated_pool();
  const std::unique_ptr<Message> answer(
      google::protobuf::MessageFactory::generated_factory()
          ->GetPrototype(pool->FindMessageTypeByName(reflection + "Response"))
          ->New());
  const std::string list_services = "\x3a\x01*";
  EXPECT_TRUE(
      answer->ParseFromString(Caller(rig.address())
                                  .Send("/" + reflection + "/ServerReflectionInfo", list_services)
                                  .value()));
  std::vector<std::string> paths;
  for (const auto word : absl::StrSplit(answer->DebugString(), '"')) {
    const auto* service = pool->FindServiceByName(std::string(word));
    if (service == nullptr || word == kHealth) continue;
    for (int i = 0; i < service->method_count(); ++i) {
      paths.push_back(absl::StrCat("/", word, "/", service->method(i)->name()));
    }
  }
  EXPECT_THAT(paths, testing::IsSupersetOf({HasSubstr("Attnd/StepStream"), HasSubstr(reflection)}));
  return paths;
}

const std::vector<std::string>& AllButHealth() {
  static const std::vector<std::string> paths = ListAllButHealth();
  return paths;
}

void ExpectAllRefused(const Caller& caller, Code code, const std::string& words) {
  for (const std::string& path : AllButHealth()) {
    EXPECT_THAT(caller.Send(path, "").status(), Fails(code, words)) << path;
  }
  EXPECT_THAT(caller.Send(absl::StrCat("/", kHealth, "/Other"), "").status(), Fails(code, words));
}

void ExpectLetIn(const Caller& caller, const std::string& identity) {
  EXPECT_EQ(caller.GetStatus().identity().name(), identity);
  for (const std::string& path : AllButHealth()) {
    EXPECT_THAT(caller.Send(path, "").status(), IsAnAnswerOrARefusal()) << path;
  }
}

// A folder of secrets as Kubernetes mounts one: its files are links through ..data, which is
// swapped.
class Secrets {
 public:
  void Publish(const KeyPair& server, const std::string& client_ca) {
    const std::string version = Substitute("..$0", ++versions_);
    for (const auto& [name, text] :
         {std::pair{"cert", server.certificate}, {"key", server.key}, {"ca", client_ca}}) {
      folder_.Write(version + "/" + name, text);
      if (versions_ == 1) fs::create_symlink(fs::path("..data") / name, path(name));
    }
    fs::create_symlink(version, path("..new"));
    fs::rename(path("..new"), path("..data"));
  }

  std::string path(const std::string& name) const { return folder_.path() / name; }

 private:
  TempDir folder_;
  int versions_ = 0;
};

class Auth : public testing::Test {
 protected:
  Auth() { secrets_.Publish(servers_.Issue("", kLoopbackNames), clients_.certificate()); }

  rpc::AuthOptions Tls(bool mutual) const {
    return {secrets_.path("cert"), secrets_.path("key"), mutual ? secrets_.path("ca") : ""};
  }
  Login Showing(const KeyPair& own, const std::string& token = "") const {
    Login login = token.empty() ? Login() : Login::Bearer(token);
    login.authority = servers_.certificate();
    login.own = own;
    return login;
  }

  const Authority servers_;
  const Authority clients_;
  Secrets secrets_;
  const TempDir files_;
  const std::string tokens_ =
      files_.Write("tokens", Substitute("ann $0\nbob $1\n", kToken, kOtherToken));
};

TEST_F(Auth, EveryRpcButHealthNeedsAToken) {
  const RigServer rig({.rpc = {.auth = {.token_file = tokens_}}});
  const std::string token = kToken;
  const std::vector<std::pair<Login, std::string>> strangers = {
      {{}, "no token"},
      {{{token}}, "no token"},
      {{{"Basic " + token}}, "no token"},
      {{{"Bearer " + token, "Bearer " + token}}, "no token"},
      {Login::Bearer("ann"), "wrong"},
      {Login::Bearer(token.substr(0, token.size() - 1)), "wrong"},
      {Login::Bearer(token + "0"), "wrong"}};
  for (const auto& [login, words] : strangers) {
    const Caller stranger(rig.address(), login);
    ExpectAllRefused(stranger, Code::kUnauthenticated, words);
    EXPECT_TRUE(stranger.Serving().value());
  }
  EXPECT_EQ(rig.Metric(R"(attnd_errors_total{code="UNAUTHENTICATED",method="Step"})"),
            strangers.size());
  EXPECT_THAT(Caller(rig.address()).Send("Attend", std::string(2 << 20, 'x')).status(),
              Fails(Code::kUnauthenticated, "no token"));
  EXPECT_EQ(rig.Metric(R"(attnd_received_bytes_total{method="Attend"})"), 0);
  // A watch that is let in never ends.
  EXPECT_THAT(Caller(rig.address())
                  .Send(absl::StrCat("/", kHealth, "/Watch"), "", {std::chrono::milliseconds(300)})
                  .status(),
              Fails(Code::kDeadlineExceeded, ""));
  ExpectLetIn(Caller(rig.address(), Login::Bearer(token)), "ann");
  ExpectLetIn(Caller(rig.address(), {{Substitute("bearer  $0", kOtherToken)}}), "bob");
}

TEST_F(Auth, EveryRpcButHealthNeedsACertificate) {
  const RigServer rig({.rpc = {.auth = Tls(true)}});
  for (const auto& [own, words] : {std::pair{KeyPair(), "no client certificate"},
                                   {clients_.Issue("", "IP:127.0.0.1"), "names nobody"}}) {
    const Caller stranger(rig.address(), Showing(own));
    ExpectAllRefused(stranger, Code::kUnauthenticated, words);
    EXPECT_TRUE(stranger.Serving().value());
  }
  // These get no connection.
  for (const Login& login :
       {Login(), Showing(servers_.Issue("ann")), Showing(clients_.Issue("ann", "", -1))}) {
    ExpectAllRefused(Caller(rig.address(), login), Code::kUnavailable, "");
  }
  for (const auto& [alternatives, identity] :
       {std::pair{"DNS:a.test,URI:spiffe://test/a,URI:spiffe://test/b", "spiffe://test/a"},
        {"email:a@a.test,DNS:b.test,DNS:a.test", "b.test"},
        {"", "ann"}}) {
    ExpectLetIn(Caller(rig.address(), Showing(clients_.Issue("ann", alternatives))), identity);
  }
}

TEST_F(Auth, WithBothACallNeedsBothAndTheTokenNamesIt) {
  rpc::AuthOptions both = Tls(true);
  both.token_file = tokens_;
  const RigServer rig({.rpc = {.auth = both}});
  const KeyPair anns = clients_.Issue("ann");
  ExpectAllRefused(Caller(rig.address(), Showing(anns)), Code::kUnauthenticated, "no token");
  ExpectAllRefused(Caller(rig.address(), Showing({}, kToken)), Code::kUnauthenticated,
                   "no client certificate");
  ExpectLetIn(Caller(rig.address(), Showing(anns, kOtherToken)), "bob");
}

TEST_F(Auth, TlsAloneNamesNobody) {
  const RigServer rig({.rpc = {.auth = Tls(false)}});
  ExpectLetIn(Caller(rig.address(), Showing(clients_.Issue("ann"), kToken)), "");
}

TEST_F(Auth, CertificatesAreReloadedUnlessTheyAreOfNoUse) {
  ServerProcess server({"--device", "cpu", "--tls-cert", secrets_.path("cert"), "--tls-key",
                        secrets_.path("key"), "--tls-client-ca", secrets_.path("ca")});
  const auto logs = [&](const char* words) {
    return Eventually([&] { return server.err().find(words) != std::string::npos; });
  };
  const auto connect = [&](const Login& login) {
    return Caller(server.address(), login).Try("GetStatus", "");
  };
  const Login old_login = Showing(clients_.Issue("ann"));
  const Caller connected(server.address(), old_login);
  const uint64_t lease = connected.OpenLease();
  const Authority next;
  const KeyPair pair = next.Issue("", kLoopbackNames);
  const Login new_login{.authority = next.certificate(), .own = next.Issue("ann")};

  secrets_.Publish({pair.certificate, next.Issue("other").key}, next.certificate());
  ASSERT_TRUE(logs("it is not the key of the first certificate"));
  EXPECT_OK(connect(old_login));
  secrets_.Publish({pair.certificate + next.certificate().substr(0, 200), pair.key},
                   next.certificate());
  ASSERT_TRUE(logs("certificate 2 is damaged or cut short"));
  EXPECT_OK(connect(old_login));

  secrets_.Publish(pair, next.certificate());
  ASSERT_TRUE(logs("TLS files reloaded"));
  EXPECT_THAT(connect({.authority = next.certificate(), .own = old_login.own}),
              Fails(Code::kUnavailable, ""));
  // A new certificate with the old name finds the old state, and connections stay.
  const std::string renewal = Substitute("lease: $0", lease);
  EXPECT_OK(Caller(server.address(), new_login).Try("RenewLease", renewal));
  EXPECT_OK(connected.Try("RenewLease", renewal));
}

TEST_F(Auth, NoPartOfAPemFilePassesForTheWhole) {
  const KeyPair pair = servers_.Issue("a");
  const std::string chain = pair.certificate + servers_.certificate();
  const auto whole = [](size_t size, const std::string& text) {
    return size + 1 == text.size() || size == text.size();
  };
  for (size_t size = 0; size <= chain.size(); ++size) {
    EXPECT_EQ(rpc::CheckCertificates(chain.substr(0, size)).ok(),
              whole(size, pair.certificate) || whole(size, chain))
        << size;
  }
  for (size_t size = 0; size <= pair.key.size(); ++size) {
    EXPECT_EQ(rpc::CheckKey(pair.key.substr(0, size), chain).ok(), whole(size, pair.key)) << size;
  }
}

TEST_F(Auth, TokensAreReloadedAndARevokedOneEndsItsStreams) {
  const RigServer rig({.rpc = {.auth = {.token_file = tokens_}}});
  const Caller ann(rig.address(), Login::Bearer(kToken));
  const Caller bob(rig.address(), Login::Bearer(kOtherToken));
  const auto attend = [](const Caller& caller) {
    const uint64_t lease = caller.OpenLease();
    const uint64_t pool =
        caller.CreatePool(lease, RampPool("SERVER", "layers: 0 page_size: 1 pages: 1"));
    return RampStep(pool, caller.CreateSequence(lease, pool), 0, {7}, 1);
  };
  const v1::StepRequest anns = attend(ann);
  v1::StepRequest bobs = attend(bob);
  StepStream anns_stream = ann.OpenStream();
  StepStream bobs_stream = bob.OpenStream();
  ASSERT_OK(anns_stream.Step(anns).status());
  ASSERT_OK(bobs_stream.Step(bobs).status());

  files_.Write("tokens", Substitute("ann a-token-that-is-new 1MiB\neve $0\n", kOtherToken));
  const Caller ann_again(rig.address(), Login::Bearer("a-token-that-is-new"));
  ASSERT_TRUE(Eventually([&] { return ann_again.Try("GetStatus", "").ok(); }));
  ExpectAllRefused(ann, Code::kUnauthenticated, "revoked");
  EXPECT_THAT(anns_stream.Step(anns).status(), Fails(Code::kUnauthenticated, "revoked"));
  bobs.clear_batch();
  EXPECT_THAT(bobs_stream.Step(bobs).status(), Fails(Code::kUnauthenticated, "another identity"));
  EXPECT_THAT(MeansOf(ann_again.Step(anns)), testing::ElementsAre(7));
  EXPECT_EQ(ann_again.GetStatus().identity().max_bytes(), 1 << 20);

  files_.Write("tokens", "");
  EXPECT_TRUE(Eventually([&] { return absl::IsUnauthenticated(ann_again.Try("GetStatus", "")); }));
}

TEST_F(Auth, TokensFromAPipeAreReadOnce) {
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  const Descriptor reader(ends[0]);
  const std::string line = Substitute("ann $0\n", kToken);
  ASSERT_EQ(write(Descriptor(ends[1]).get(), line.data(), line.size()), std::ssize(line));
  rpc::AuthOptions options = Tls(false);
  options.token_file = Substitute("/dev/fd/$0", reader.get());
  const RigServer rig({.rpc = {.auth = options}});
  // By the time that a certificate has been reloaded twice, the tokens would have been too.
  for (int round = 0; round < 2; ++round) {
    const Authority next;
    secrets_.Publish(next.Issue("", kLoopbackNames), "");
    Login login = Login::Bearer(kToken);
    login.authority = next.certificate();
    ASSERT_TRUE(Eventually([&] { return Caller(rig.address(), login).IsServing(); }));
    EXPECT_OK(Caller(rig.address(), login).Try("GetStatus", ""));
  }
}

TEST_F(Auth, TheLogHoldsNoTokenOrTensor) {
  ServerProcess server({"--device", "cpu", "--log-level", "debug", "--token-file", tokens_},
                       {"GRPC_TRACE=all"});
  const Caller ann(server.address(), Login::Bearer(kToken));
  const std::string marks(16, '@');
  const std::string tensor = Substitute("dtype: DATA_TYPE_F32 shape: [1, 1, 4] data: '$0'", marks);
  const std::string request = Substitute("q { $0 } k { $0 } v { $0 }", tensor);
  EXPECT_OK(ann.Try("Attend", request + "sequences { queries: 1 keys: 1 }"));
  std::string told = ann.Try("Attend", request + "sequences { queries: 2 keys: 1 }").ToString();
  told += Caller(server.address(), Login::Bearer(Substitute("$0!", kToken)))
              .Try("Attend", request)
              .ToString();
  // A bad file keeps the old tokens.
  files_.Write("tokens", Substitute("$0 bob $1\n", kToken, kOtherToken));
  ASSERT_TRUE(Eventually([&] { return server.err().find("line 1: ") != std::string::npos; }));
  EXPECT_EQ(ann.GetStatus().identity().name(), "ann");
  server.Signal(SIGTERM);
  EXPECT_EQ(server.Wait(), 0);

  told += server.err();
  EXPECT_THAT(told, testing::AllOf(HasSubstr("was refused"), HasSubstr("Attend from ")));
  for (const char* secret : {kToken, kOtherToken, "@@@@", "40 40 40 40"}) {
    EXPECT_THAT(told, Not(HasSubstr(secret)));
  }
}

TEST(TokenFile, ReadsTheSameHoweverItWasSaved) {
  const TempDir files;
  const std::string clean = "ann a#1 8GiB\nann a2\nbob b 010\nzoë z";
  for (const std::string& text :
       {clean, "\xEF\xBB\xBF" + clean, absl::StrReplaceAll(clean, {{"\n", "\n\xEF\xBB\xBF"}}),
        absl::StrReplaceAll(clean, {{"\n", "\r\n"}}), absl::StrReplaceAll(clean, {{"\n", "\r"}}),
        "# Ours.\n\n" + clean + " #1\n\n",
        absl::StrReplaceAll(clean, {{"\n", " \t\n\n "}, {" ", "\t "}, {"8GiB", "8 Gi"}})}) {
    const auto table = rpc::TokenTable::Parse(ReadTextFile(files.Write("file", text)).value());
    ASSERT_OK(table.status());
    EXPECT_EQ(table->tokens(), 4);
    for (const auto& [token, name] : {std::pair{"a#1", "ann"}, {"a2", "ann"}, {"z", "zoë"}}) {
      EXPECT_THAT(table->IdentityOf(token), testing::Pointee(std::string(name)));
    }
    EXPECT_EQ(table->QuotaOf("ann"), int64_t{8} << 30);
    EXPECT_EQ(table->QuotaOf("bob"), 10);
    EXPECT_EQ(table->QuotaOf("zoë"), std::nullopt);
  }
  EXPECT_THAT(ReadTextFile(files.Write("file", {"\xFF\xFEz\0", 4})).status(),
              Fails(Code::kInvalidArgument, "UTF-16"));
}

TEST(TokenFile, AFaultIsNamedByItsLineAndNotItsWords) {
  for (const auto& [line, words] : Cases{{"hush", "one word"},
                                         {"bob b hush", "a size"},
                                         {"bob hush -1", "a size"},
                                         {"bob hush 1.5GiB", "a size"},
                                         {"bob hush 1 2", "a size"},
                                         {"bob hush 9EiB", "a size"},
                                         {"bob hushé", "printable ASCII"},
                                         {"b\xF6r hush", "UTF-8"},
                                         {"bob hush1", "token to another identity"},
                                         {"ann hush2 2KiB", "another quota"}}) {
    const absl::Status status = rpc::TokenTable::Parse("ann hush1 1KiB\n\n" + line).status();
    EXPECT_THAT(status, Fails(Code::kInvalidArgument, words)) << line;
    EXPECT_THAT(status.ToString(), testing::AllOf(HasSubstr("line 3: "), Not(HasSubstr("hush"))));
  }
}

}  // namespace
}  // namespace attnd::test
