#include "tests/channel/fixture.h"

#include "attnd/sharded_pool.h"

namespace attnd::test {

std::vector<std::string> ServerArguments(std::vector<std::string> more) {
  more.insert(more.end(), {"--device", TestDevices("cpu"), "--poison-buffers"});
  return WithUcx(std::move(more));
}

ServerProcess& SharedServer(size_t index) {
  static std::array<std::unique_ptr<ServerProcess>, 2> servers;
  std::unique_ptr<ServerProcess>& server = servers.at(index);
  if (server == nullptr) server = std::make_unique<ServerProcess>(ServerArguments());
  return *server;
}

int TestGpu() {
  static const int gpu = GpuOf(ValueOf(client::Client(SharedServer().address()).GetStatus()));
  return gpu;
}

double OpenChannels(const ServerProcess& server, Transport transport) {
  return MetricValue(server.Get("/metrics").body, Substitute("attnd_channels{transport=\"$0\"}",
                                                             testing::PrintToString(transport)));
}

void PrintTo(const Way& way, std::ostream* out) {
  PrintTo(way.transport, out);
  *out << std::array{"", "_by_heads", "_by_keys"}.at(static_cast<size_t>(way.shards))
       << (way.from_gpu ? "_from_gpu" : "");
}

std::vector<Way> Ways(std::initializer_list<Shards> shards, bool with_gpu) {
  std::vector<Way> ways;
  for (const Shards each : shards) {
    for (const Transport transport : kChannelTransports) {
      ways.push_back({transport, each, false});
      if (with_gpu && TestDevices("").starts_with("cuda")) ways.push_back({transport, each, true});
    }
  }
  return ways;
}

void Twins::SetUp() {
  if (transport() == Transport::kUcx && !HasUcx()) GTEST_SKIP() << "there is no UCX";
  ASSERT_EQ(gpu() != client::TensorView::kHost, GetParam().from_gpu);
}

std::vector<v1::PageOwner> Twins::Owners() {
  if (GetParam().shards == Shards::kByKeys) return {v1::PAGE_OWNER_SERVER};
  return {v1::PAGE_OWNER_SERVER, v1::PAGE_OWNER_CALLER};
}

std::unique_ptr<Model> Twins::NewModel(const v1::PoolSpec& spec, int sequences) const {
  using client::ShardedPool;
  if (GetParam().shards == Shards::kNone) return std::make_unique<Model>(lease_, spec, sequences);
  const std::array servers = {lease_.client(), client::Client(SharedServer(1).address())};
  auto pool = GetParam().shards == Shards::kByHeads
                  ? ShardedPool::ByHeads(servers, spec)
                  : ShardedPool::ByKeys(servers, spec, 3 * kPageSize);
  return std::make_unique<Model>(std::make_shared<ShardedPool>(ValueOf(std::move(pool))), spec,
                                 sequences);
}

void Twins::Start(const v1::PoolSpec& spec, int sequences) {
  channel_.reset();
  model_ = NewModel(spec, sequences);
  twin_ = NewModel(spec, sequences);
  channel_ = std::make_unique<Channel>(Open());
}

absl::Status Twins::Try(const client::Batch& batch, Forward forward) {
  return RunOnChannel(*channel_, batch, forward, {gpu()});
}

void Twins::ExpectTwinAgrees(const Tokens& tokens, const Forward& done, Forward fresh) {
  ASSERT_OK(RunByCalls(twin_->cache(), twin_->BatchFor(tokens), fresh));
  EXPECT_OK(CompareOutputs(done, fresh));
  EXPECT_EQ(model_->State(), twin_->State());
  model_->Advance(tokens);
  twin_->Advance(tokens);
}

void Twins::ExpectSame(const Tokens& tokens, const Forward& forward) {
  SCOPED_TRACE(testing::PrintToString(tokens) + " after " +
               testing::PrintToString(model_->lengths()));
  Forward done = forward;
  ASSERT_OK(RunOnChannel(*channel_, model_->BatchFor(tokens), done, {gpu()}));
  EXPECT_EQ(channel_->transport(), transport());
  ExpectTwinAgrees(tokens, done, forward);
}

}  // namespace attnd::test
