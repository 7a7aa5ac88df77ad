// Tensors in shared memory: the host's, and a GPU's where there is one.
#include <cstdlib>
#include <thread>

#include <gmock/gmock.h>

#include "tests/client/fixture.h"
#include "tests/client/gpu_buffer.h"
#include "tests/client/region_buffer.h"

namespace attnd::test {
namespace {

using testing::HasSubstr;

constexpr int64_t kRegionBytes = 8 << 20;

Sample MixedBatch() {
  Problem problem = MakeProblem(DType::kBF16, 128, {{1, 700}, {150, 150}, {0, 3}, {4, 90}}, 8, 2);
  problem.rules.causal = true;
  return {problem, 0};
}

client::SharedMemory OnHost(const Lease& lease) {
  return ValueOf(client::ShareHost(lease.state(), kRegionBytes, client::Budget({})));
}

// The parameter says whether the region is on a GPU.
class Regions : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    std::string devices = "cpu";
    if (GetParam()) {
      const char* chosen = std::getenv("ATTND_TEST_DEVICES");
      devices = chosen == nullptr ? "auto" : chosen;
    }
    service_ =
        std::make_unique<Service>(std::vector<std::string>{"--device", devices, "--gpu-regions"});
    const v1::GetStatusResponse status = ValueOf(client().GetStatus());
    const auto device = std::ranges::find_if(status.devices(), [](const v1::Device& candidate) {
      return candidate.name().starts_with(GetParam() ? "cuda" : "cpu");
    });
    if (device == status.devices().end()) GTEST_SKIP() << "there is no GPU";
    device_ = *device;
    Share(false);
  }

  void Share(bool with_event) {
    const Lease& lease = service_->lease;
    if (!GetParam()) {
      buffer_ = std::make_unique<RegionBuffer>(OnHost(lease));
      return;
    }
    gpu_ = std::make_unique<GpuBuffer>(device_, kRegionBytes, with_event);
    buffer_ = std::make_unique<RegionBuffer>(client::SharedMemory{
        gpu_->made.memory, gpu_->gpu,
        ValueOf(client::Region::RegisterCuda(lease, gpu_->ipc, kRegionBytes))});
  }

  const client::Client& client() const { return service_->client; }

  // Moves a request's inputs and outputs into the region.
  template <typename Request>
  Request Shared(Request request) {
    const TensorBytes bytes = BytesOf(sample_.problem);
    for (v1::Tensor* tensor : {request.mutable_q(), request.mutable_k(), request.mutable_v()}) {
      buffer_->Place(*tensor);
    }
    buffer_->Spoil(*request.mutable_regions()->mutable_out() = buffer_->Reserve(bytes.out));
    buffer_->Spoil(*request.mutable_regions()->mutable_lse() = buffer_->Reserve(bytes.lse));
    return request;
  }

  v1::AttendRequest SharedAttend() {
    v1::AttendRequest request = Shared(ToRequest(sample_));
    request.mutable_placement()->set_device(device_.name());
    return request;
  }

  template <typename Response>
  absl::Status Compare(const absl::StatusOr<Response>& response) {
    if (!response.ok()) return response.status();
    EXPECT_EQ(response->execution().device(), device_.name());
    return CompareOutputs(buffer_->Fetch(response->out()), buffer_->Fetch(response->lse()),
                          sample_);
  }

  std::unique_ptr<Service> service_;
  v1::Device device_;
  std::unique_ptr<GpuBuffer> gpu_;
  std::unique_ptr<RegionBuffer> buffer_;
  Sample sample_ = MixedBatch();
};

TEST_P(Regions, CarryAnAttend) { EXPECT_OK(Compare(client().Attend(SharedAttend()))); }

TEST_P(Regions, CarryUnaryAndStreamedSteps) {
  for (const v1::PageOwner owner : {v1::PAGE_OWNER_CALLER, v1::PAGE_OWNER_SERVER}) {
    const Prefill prefill(service_->lease, sample_, owner, 16, 2, device_.name());
    v1::StepRequest step = Shared(prefill.step);
    EXPECT_OK(Compare(client().Step(step)));
    buffer_->Spoil(step.regions().out());
    step.set_layer(1);
    EXPECT_OK(Compare(client::StepStream(client()).Step(step)));
  }
}

TEST_P(Regions, CarryAProjectionAndAFusedStep) {
  const v1::ProjectRequest whole = RandomProjection(9, 8, 24);
  const auto upload = [&](const v1::Tensor& weight, const v1::Tensor& bias) {
    return ValueOf(Weight::Upload(service_->lease, weight, bias, device_.name()));
  };
  const Weight qkv = upload(whole.inline_weight(), whole.bias());
  v1::ProjectRequest request;
  request.set_weight(qkv.handle());
  buffer_->Place(*request.mutable_x() = whole.x());
  buffer_->Spoil(*request.mutable_regions()->mutable_out() = buffer_->Reserve(9 * 24 * 4));
  EXPECT_LT(ErrorOf(buffer_->Take(ValueOf(client().Project(request)).y()), whole), 1e-5);

  const Weight out = upload(Normal({24, 8}), {});
  const Prefill prefill(service_->lease, Sample(MakeProblem(DType::kF32, 8, {{9, 9}}), 0),
                        v1::PAGE_OWNER_SERVER, 16, 2, device_.name());
  v1::StepRequest step;
  *step.mutable_batch() = prefill.step.batch();
  step.mutable_fused()->set_qkv_weight(qkv.handle());
  step.mutable_fused()->set_out_weight(out.handle());
  *step.mutable_fused()->mutable_hidden() = whole.x();
  const v1::Tensor expected = ValueOf(client().Step(step)).out();
  step.set_layer(1);
  *step.mutable_fused()->mutable_hidden() = request.x();
  *step.mutable_regions() = request.regions();
  EXPECT_LT(ErrorOf(buffer_->Take(ValueOf(client().Step(step)).out()), expected), 1e-5);
}

TEST_P(Regions, RefuseOffsetsOutOfRange) {
  const v1::AttendRequest good = SharedAttend();
  for (const int64_t offset :
       {kRegionBytes - 16, kRegionBytes, int64_t{-16}, int64_t{8}, INT64_MAX - 15}) {
    std::vector bad(2, good);
    bad[0].mutable_k()->mutable_slice()->set_offset(offset);
    bad[1].mutable_regions()->mutable_out()->set_offset(offset);
    for (const v1::AttendRequest& request : bad) {
      const absl::Status status = client().Attend(request).status();
      EXPECT_TRUE(absl::IsInvalidArgument(status) || absl::IsOutOfRange(status)) << status;
    }
  }
  EXPECT_FALSE(buffer_->region().busy());
  EXPECT_OK(Compare(client().Attend(good)));
}

TEST_P(Regions, AreFencedWhileInUseAndGoneAfterwards) {
  const v1::AttendRequest request = SharedAttend();
  {
    const std::jthread fencer([&] {
      for (int i = 0; i < 50; ++i) EXPECT_OK(buffer_->region().Fence());
    });
    for (int i = 0; i < 10; ++i) EXPECT_OK(client().Attend(request).status());
  }
  EXPECT_OK(Compare(client().Attend(request)));
  buffer_.reset();
  EXPECT_TRUE(client::IsCacheLost(client().Attend(request).status()));
}

using GpuRegions = Regions;

TEST_P(GpuRegions, WaitForTheirEvent) {
  Share(true);
  v1::AttendRequest request = SharedAttend();
  const v1::RegionSlice early = request.q().slice();
  const v1::RegionSlice late = *request.mutable_q()->mutable_slice() =
      buffer_->Reserve(early.size());
  request.mutable_regions()->set_await_event_of(buffer_->region().handle());
  // Twice, since a server that saw only the first recording would pass once.
  for (int i = 0; i < 2; ++i) {
    buffer_->Spoil(late);
    gpu_->CopyLater(late.offset(), early.offset(), early.size());
    EXPECT_OK(Compare(client().Attend(request)));
  }
}

TEST_P(GpuRegions, RefuseWhatTheyCannotMap) {
  const GpuBuffer other(device_, kRegionBytes);
  std::vector bad(5, other.ipc);
  bad[0].set_memory_handle(std::string(64, '\0'));
  bad[1].mutable_memory_handle()->pop_back();
  bad[2].set_event_handle(std::string(64, '\0'));
  bad[3].set_offset(int64_t{1} << 30);
  bad[4].set_offset(-16);
  const auto refusal = [&](const v1::CudaIpc& memory, int64_t size) {
    return client::Region::RegisterCuda(service_->lease, memory, size).status();
  };
  for (const v1::CudaIpc& memory : bad) {
    EXPECT_EQ(refusal(memory, 16).code(), absl::StatusCode::kInvalidArgument)
        << memory.ShortDebugString();
  }
  EXPECT_EQ(refusal(other.ipc, int64_t{1} << 30).code(), absl::StatusCode::kInvalidArgument);
  EXPECT_OK(refusal(other.ipc, kRegionBytes));
  EXPECT_OK(Compare(client().Attend(SharedAttend())));
}

TEST_P(GpuRegions, CarryTheDecodeBenchmark) {
  Process bench("attnctl", {"--server",    service_->server.address(),
                            "bench",       "decode",
                            "--batch",     "4",
                            "--heads",     "8",
                            "--kv-heads",  "2",
                            "--seq",       "1000",
                            "--head-dim",  "128",
                            "--device",    device_.name(),
                            "--transport", "gpu-region",
                            "--repeats",   "5"});
  EXPECT_EQ(bench.Wait(), 0) << bench.err();
  EXPECT_THAT(bench.out(), HasSubstr("gpu-region"));
}

const auto kName = [](const auto& info) { return info.param ? "Gpu" : "Host"; };
INSTANTIATE_TEST_SUITE_P(, Regions, testing::Bool(), kName);
INSTANTIATE_TEST_SUITE_P(, GpuRegions, testing::Values(true), kName);

TEST(HostRegions, CarryPagesAndTensorsLargerThanAMessage) {
  const Service service({"--max-message-bytes", "1MiB"});
  RegionBuffer buffer(OnHost(service.lease));
  Sample sample(MakeProblem(DType::kF32, 128, {{2, 4096}}), 0);
  const v1::AttendRequest inline_request = ToRequest(sample);
  v1::AttendRequest request = inline_request;
  buffer.Place(*request.mutable_k());
  buffer.Place(*request.mutable_v());
  request.mutable_options()->set_batch_invariant(true);
  const v1::AttendResponse response = ValueOf(service.client.Attend(request));
  EXPECT_OK(CompareOutputs(response.out(), response.lse(), sample));

  const Pool pool =
      ValueOf(Pool::Create(service.lease, SpecFor(sample.problem, v1::PAGE_OWNER_CALLER, 512, 8)));
  const std::vector<int64_t> pages = {7, 6, 5, 4, 3, 2, 1, 0};
  ASSERT_OK(pool.WritePages(0, pages, request.k(), request.v()));
  EXPECT_TRUE(ValueOf(pool.ReadPages(0, pages)).v().data() == inline_request.v().data());
}

TEST(HostRegions, SayWhyTheyCannotBeMade) {
  Service service({"--no-same-user-regions"});
  const auto message = [](const Lease& lease, int64_t size) {
    return std::string(client::HostRegion::Create(lease, size).status().message());
  };
  EXPECT_THAT(message(service.lease, 0), HasSubstr("size is 0"));
  EXPECT_THAT(message(service.lease, INT64_MAX), HasSubstr("cannot make"));
  ASSERT_OK(service.lease.Close());
  EXPECT_THAT(message(service.lease, 16), testing::StartsWith("cache lost"));
  std::filesystem::remove(service.files.path() / "regions");
  EXPECT_THAT(message(service.lease, 16), HasSubstr("on this machine"));

  const ServerProcess plain({"--device", "cpu", "--no-same-user-regions"});
  EXPECT_THAT(message(ValueOf(Lease::Open(client::Client(plain.address()))), 16),
              HasSubstr("--region-socket"));
}

}  // namespace
}  // namespace attnd::test
