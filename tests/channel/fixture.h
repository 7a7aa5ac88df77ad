// Servers, and a pair of models of which one steps on a channel and the other by calls.
//
// ATTND_TEST_DEVICES is the servers' --device, and "cpu" by default. With an NVIDIA GPU, channels
// are also opened for tensors on that GPU.
#pragma once

#include <array>

#include "tests/channel/model.h"
#include "tests/rig/caller.h"
#include "tests/support/process.h"
#include "tests/support/samples.h"

namespace attnd::test {

inline constexpr std::array kChannelTransports = {Transport::kMemory, Transport::kUcx,
                                                  Transport::kStream};

// For a server on the devices under test, with UCX if there is any.
std::vector<std::string> ServerArguments(std::vector<std::string> more = {});
// One of two, which last for all tests.
ServerProcess& SharedServer(size_t index = 0);
// The CUDA ordinal of the GPU under test, or TensorView::kHost.
int TestGpu();

// attnd_channels, for a transport that the server sees.
double OpenChannels(const ServerProcess& server, Transport transport);

enum class Shards : uint8_t { kNone, kByHeads, kByKeys };

struct Way {
  Transport transport;
  Shards shards;
  bool from_gpu;
};

void PrintTo(const Way& way, std::ostream* out);
// With each transport.
std::vector<Way> Ways(std::initializer_list<Shards> shards, bool with_gpu = true);

class Twins : public testing::TestWithParam<Way> {
 protected:
  void SetUp() override;

  static Transport transport() { return GetParam().transport; }
  static int gpu() { return GetParam().from_gpu ? TestGpu() : client::TensorView::kHost; }
  // Those that the sharding allows.
  static std::vector<v1::PageOwner> Owners();

  // Makes both models anew, and the channel.
  void Start(const v1::PoolSpec& spec = ModelSpec(), int sequences = 3);
  const client::Lease& lease() const { return lease_; }
  Model& model() { return *model_; }
  Model& twin() { return *twin_; }
  Channel& channel() { return *channel_; }
  Channel Open() { return ValueOf(model_->cache().OpenChannel({gpu(), transport()})); }

  Forward Draw(const Tokens& tokens) { return RandomForward(model_->spec(), tokens, ++seed_); }
  // On the channel alone.
  absl::Status Try(const client::Batch& batch, Forward forward);
  // Expects that `done`, which has run on the model, matches `fresh` once that has run on the twin.
  void ExpectTwinAgrees(const Tokens& tokens, const Forward& done, Forward fresh);
  // Steps both models, and expects the same bits, lengths and pages.
  void ExpectSame(const Tokens& tokens, const Forward& forward);
  void ExpectSame(const Tokens& tokens) { ExpectSame(tokens, Draw(tokens)); }

 private:
  std::unique_ptr<Model> NewModel(const v1::PoolSpec& spec, int sequences) const;

  client::Lease lease_ = ValueOf(client::Lease::Open(client::Client(SharedServer().address())));
  std::unique_ptr<Model> model_;
  std::unique_ptr<Model> twin_;
  std::unique_ptr<Channel> channel_;
  uint32_t seed_ = 0;
};

}  // namespace attnd::test
