// Tensors in shared memory: real memfds, and a stand-in for a GPU's IPC memory and events.
#include <bit>
#include <csignal>
#include <cstring>

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "attnd/tensor.h"
#include "tests/rig/memfds.h"
#include "tests/rig/rig.h"

namespace attnd::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;

constexpr int64_t kRow = kRampDim * sizeof(float);

class Regions : public testing::Test {
 protected:
  std::string Request(const std::string& text) const {
    return FromText<v1::RegisterRegionRequest>(Substitute("lease: $0 $1", rig_.lease, text))
        .SerializeAsString();
  }

  // Moves a tensor's bytes to the host region.
  void Share(v1::Tensor& tensor, int64_t offset) const {
    const int64_t size = std::ssize(tensor.data());
    EXPECT_EQ(pwrite(file_.get(), tensor.data().data(), size, offset), size);
    *tensor.mutable_slice() = Slice(region_, offset, size);
  }

  float FloatAt(int64_t offset) const {
    float value = 0;
    EXPECT_EQ(pread(file_.get(), &value, sizeof(value), offset), sizeof(value));
    return value;
  }

  // Its answer, 3, goes to offset 512.
  v1::StepRequest SharedStep() const {
    v1::StepRequest request = RampStep(pool_, rig_.CreateSequence(rig_.lease, pool_), 0, {2, 4}, 1);
    Share(*request.mutable_q(), 0);
    Share(*request.mutable_k(), 128);
    Share(*request.mutable_v(), 256);
    *request.mutable_regions()->mutable_out() = Slice(region_, 512, kRow);
    return request;
  }

  std::string GpuRequest(const std::string& cuda) const {
    return Substitute("lease: $0 size: 1024 cuda { device: '$1' memory_handle: '$2' $3 }",
                      rig_.lease, rig_.GetStatus().devices(0).name(), std::string(64, 'm'), cuda);
  }

  // The same step in a GPU region that starts at float 16 of the stand-in.
  v1::StepRequest GpuStep() {
    const std::string event = "offset: 64 event_handle: '" + std::string(64, 'e') + "'";
    const uint64_t gpu = rig_.Get<v1::Region>("RegisterRegion", GpuRequest(event)).region();
    v1::StepRequest request = SharedStep();
    for (v1::Tensor* tensor : {request.mutable_q(), request.mutable_k(), request.mutable_v()}) {
      tensor->mutable_slice()->set_region(gpu);
    }
    request.mutable_regions()->mutable_out()->set_region(gpu);
    request.mutable_regions()->set_await_event_of(gpu);
    return request;
  }

  const TempDir folder_;
  const std::string path_ = folder_.path() / "regions";
  Rig rig_{{.rpc = {.region_socket = path_, .gpu_regions = true}, .all_long = true}};
  const uint64_t pool_ =
      rig_.CreatePool(rig_.lease, RampPool("SERVER", "layers: 0 page_size: 2 pages: 9"));
  const Descriptor file_ = Memfd();
  const uint64_t region_ = Offer(path_, Request("size: 4096 request_id: 1"), {file_.get()}).value();
};

TEST_F(Regions, AStepReadsAndWritesThem) {
  v1::StepRequest request = SharedStep();
  *request.mutable_regions()->mutable_lse() = Slice(region_, 528, 4);
  const v1::StepResponse response = rig_.Step(request).value();
  EXPECT_EQ(response.out().slice().offset(), 512);
  EXPECT_THAT(response.lse().shape(), ElementsAre(1, 1));
  EXPECT_NEAR(FloatAt(512), 3, 1e-5);
  EXPECT_NEAR(FloatAt(528), 0.6931, 1e-3);
  EXPECT_EQ(rig_.GetStatus().regions().socket(), path_);
  EXPECT_EQ(Offer(path_, Request("size: 4096 request_id: 1"), {file_.get()}).value(), region_);
}

TEST_F(Regions, AttendTakesTensorsAndMasksFromThem) {
  Problem problem = MakeProblem(DType::kF32, 8, {{3, 5}, {2, 9}}, 2, 1);
  reference::AddMask(problem, 7);
  Sample sample(problem, 0);
  v1::AttendRequest request = ToRequest(sample);
  Share(*request.mutable_k(), 1024);
  Share(*request.mutable_sequences(1)->mutable_mask(), 16);
  TakeOutputs(rig_.Call<v1::AttendResponse>("Attend", request).value(), sample);
  EXPECT_OK(reference::Compare(sample));
}

TEST_F(Regions, AStreamKeepsItsOwnCopyOfTheTables) {
  const uint64_t pool =
      rig_.CreatePool(rig_.lease, RampPool("CALLER", "layers: 0 page_size: 1 pages: 2"));
  v1::StepRequest request = RampStep(pool, 0, 0, {6}, 1);
  *request.mutable_batch() = FromText<v1::StepBatch>(
      Substitute("pool: $0 sequences { queries: 1 keys: 1 } tables {}", pool));
  v1::GroupTables& tables = *request.mutable_batch()->mutable_tables(0);
  Share(*tables.mutable_block_table() = client::FromInts({1, 1}, std::vector{1}), 0);
  Share(*tables.mutable_slots() = client::FromInts({1}, std::vector{1}), 0);
  StepStream stream = rig_.OpenStream();
  EXPECT_THAT(MeansOf(stream.Step(request)), ElementsAre(6));
  v1::Tensor junk = client::FromInts({1}, std::vector{1 << 30});
  Share(junk, 0);
  request.clear_batch();
  request.mutable_order()->set_number(2);
  EXPECT_THAT(MeansOf(stream.Step(request)), ElementsAre(6));
}

TEST_F(Regions, UnregisteringInMidCallIsDeferred) {
  const v1::StepRequest request = SharedStep();
  auto running = rig_.HeldStep(request);
  ASSERT_OK(rig_.Try("UnregisterRegion", Substitute("region: $0", region_)));
  EXPECT_THAT(rig_.Step(request).status(), Fails(Code::kNotFound, "cache lost: region"));
  EXPECT_NE(ftruncate(file_.get(), 0), 0);
  EXPECT_EQ(rig_.device.pinned_bytes, kMemfdBytes);
  rig_.Resume();
  ASSERT_OK(running.get().status());
  EXPECT_NEAR(FloatAt(512), 3, 1e-5);
  EXPECT_EQ(rig_.Metric("attnd_regions"), 0);
  EXPECT_TRUE(Eventually([&] { return rig_.device.pinned_bytes == 0; }));
}

TEST_F(Regions, AFenceWaitsForEarlierCallsAndRefusesLateOnes) {
  const v1::StepRequest request = SharedStep();
  auto running = rig_.HeldStep(request);
  auto fence = std::async(std::launch::async, [&] {
    EXPECT_OK(rig_.Try("FenceRegion", Substitute("region: $0 generation: 4", region_)));
    return FloatAt(512);
  });
  v1::StepRequest late = request;
  late.mutable_q()->mutable_slice()->set_offset(1);  // So that it never runs.
  EXPECT_TRUE(Eventually([&] { return absl::IsAborted(rig_.Step(late).status()); }));
  rig_.Resume();
  EXPECT_NEAR(fence.get(), 3, 1e-5);
  EXPECT_OK(running.get().status());
  ASSERT_OK(rig_.Try("FenceRegion", Substitute("region: $0 generation: 2", region_)));
  EXPECT_THAT(rig_.Step(request).status(),
              Fails(Code::kAborted, "q.slice.generation is 0, but the region's is 4"));
}

TEST_F(Regions, EverySliceIsChecked) {
  const v1::StepRequest good = SharedStep();
  const v1::StepRequest gpu = GpuStep();
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"q { slice { offset: -16 } }", "q.slice.offset is -16, but must be 0 to 4080"},
      {"q { slice { offset: 4096 } }", "q.slice.offset is 4096"},
      {"k { slice { offset: 9223372036854775792 } }", "k.slice.offset is 9223"},
      {"v { slice { offset: 8 } }", "v.slice.offset is 8, but must be a multiple of 16"},
      {"q { slice { size: 32 } }", "q.slice has 32 bytes"},
      {"regions { out { size: -16 } }", "regions.out.size is -16, but must be 16"},
      {"regions { out { offset: 4096 } }", "regions.out.offset is 4096"},
      {"regions { out { offset: 144 } }",
       "regions.out at offset 144 overlaps the call's tensor at offset 128"},
      {"regions { lse { region: $0 offset: 512 size: 4 } }", "regions.lse at offset 512 overlaps"},
      {"regions { await_event_of: $0 }", "registered without an event"},
      {"k { slice { region: $1 } }", "but must be on the host, as q is"},
      {"regions { out { region: $1 } }", "regions.out is in a region on"}};
  for (const auto& [change, words] : cases) {
    v1::StepRequest request = good;
    MergeText(Substitute(change, region_, gpu.q().slice().region()), request);
    EXPECT_THAT(rig_.Step(request).status(), Fails(Code::kInvalidArgument, words)) << change;
  }
  v1::StepRequest request = gpu;
  request.mutable_regions()->clear_out();
  EXPECT_THAT(rig_.Step(request).status(), Fails(Code::kInvalidArgument, "with no regions.out"));
  request = gpu;
  MergeText(Substitute("dtype: DATA_TYPE_BOOL shape: [1, 1] slice { region: $0 size: 1 }",
                       gpu.q().slice().region()),
            *request.mutable_batch()->mutable_sequences(0)->mutable_mask());
  EXPECT_THAT(rig_.Step(request).status(), Fails(Code::kInvalidArgument, "mask is in a region on"));
  EXPECT_OK(rig_.Step(good).status());
}

TEST_F(Regions, TheSocketTakesOnlyOneSealedMemfd) {
  std::vector<Descriptor> silent;
  silent.reserve(3);
  for (int i = 0; i < 3; ++i) silent.push_back(Socket(path_));
  const auto refused = [&](const std::string& bytes, const std::vector<int>& files,
                           const std::string& words) {
    EXPECT_THAT(Offer(path_, bytes, files).status(), Fails(Code::kInvalidArgument, words));
  };
  const std::string good = Request("size: 4096");
  const Descriptor plain(open(folder_.Write("plain", std::string(kMemfdBytes, 0)).c_str(), O_RDWR));
  refused(good, {Memfd(F_SEAL_GROW).get()}, "F_SEAL_SHRINK");
  refused(good, {plain.get()}, "F_SEAL_SHRINK");
  refused(good, {Memfd(F_SEAL_SHRINK | F_SEAL_WRITE).get()}, "sealed against writing");
  refused(good, {}, "no descriptors");
  refused(Request("size: 4097"), {file_.get()}, "size is 4097, but the memfd has 4096");
  refused(Request("size: -1"), {file_.get()}, "size is -1");
  refused(Request("size: 1 cuda {}"), {file_.get()}, "cuda is set");
  refused("\xff\xff\xff", {file_.get()}, "is not a valid");
  refused(std::string(5000, 'x'), {file_.get()}, "over 512 bytes");
  if (const Descriptor huge(memfd_create("test", MFD_ALLOW_SEALING | MFD_HUGETLB));
      huge.get() >= 0) {
    ASSERT_EQ(fcntl(huge.get(), F_ADD_SEALS, F_SEAL_SHRINK), 0);
    refused(good, {huge.get()}, "huge pages");
  }

  // The pipe reads as ended only if the server has closed every copy of its other end.
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe2(ends.data(), O_NONBLOCK | O_CLOEXEC), 0);
  const Descriptor reader(ends[0]);
  refused(good, std::vector(9, ends[1]), "several descriptors");
  close(ends[1]);
  char byte = 0;
  EXPECT_TRUE(Eventually([&] { return read(reader.get(), &byte, 1) == 0; }));

  const Descriptor vast(memfd_create("test", MFD_ALLOW_SEALING));
  ASSERT_EQ(ftruncate(vast.get(), int64_t{1} << 44) | fcntl(vast.get(), F_ADD_SEALS, F_SEAL_SHRINK),
            0);
  EXPECT_THAT(Offer(path_, Request("size: 17592186044416"), {vast.get()}).status(),
              Fails(Code::kResourceExhausted, ""));
  EXPECT_OK(Offer(path_, good, {file_.get()}).status());
}

TEST_F(Regions, AStepWaitsForItsEventWithoutHoldingTheDevice) {
  const v1::StepRequest request = GpuStep();
  rig_.device.event_ready = false;
  EXPECT_TRUE(
      absl::IsDeadlineExceeded(rig_.Step(request, {std::chrono::milliseconds(50)}).status()));
  EXPECT_EQ(rig_.InspectSequence(request.batch().sequences(0).sequence()).lengths(0), 0);
  const int polls = rig_.device.event_polls;
  auto waiting = rig_.StepLater(request);
  EXPECT_TRUE(Eventually([&] { return rig_.device.event_polls > polls; }));
  EXPECT_OK(rig_.Step(SharedStep()).status());
  std::vector<float>& memory = rig_.device.ipc_memory;
  std::fill_n(&memory[16 + 256 / 4], 2 * kRampDim, 8.0F);
  rig_.device.event_ready = true;
  EXPECT_FALSE(waiting.get().value().has_lse());
  // ThreadSanitizer sees the order that this lock gives, and not the order that a socket gives.
  EXPECT_TRUE(Eventually([&] { return rig_.engine->admission().held_bytes() == 0; }));
  EXPECT_NEAR(memory[16 + 512 / 4], 8, 1e-5);
}

TEST_F(Regions, ListsAndABiasLieWithTheOtherTensorsAndUnderNoOutput) {
  v1::StepRequest request = SharedStep();
  Share(*request.mutable_indices() = client::FromInts({1, 1}, std::vector{1}), 640);
  Share(*request.mutable_bias() = client::FromFloats(v1::DATA_TYPE_F32, {1}, std::vector{5.0F}),
        768);
  rig_.ExpectRefusals("Step", request,
                      {{"regions { out { offset: 640 } }", "overlaps"},
                       {"regions { out { offset: 768 } }", "overlaps"}});
  ASSERT_OK(rig_.Step(request).status());
  EXPECT_NEAR(FloatAt(512), 4, 1e-5);

  v1::StepRequest on_gpu = GpuStep();
  *on_gpu.mutable_indices() = request.indices();
  rig_.ExpectRefusals("Step", on_gpu, {{"", "indices is on the host, but must be in a region"}});
  on_gpu.mutable_indices()->mutable_slice()->set_region(on_gpu.q().slice().region());
  rig_.device.ipc_memory[16 + 640 / 4] = std::bit_cast<float>(2);
  rig_.ExpectRefusals(
      "Step", on_gpu,
      {{"", "indices[0] has 2"}, {"bias { dtype: 1 data: '1234' }", "bias is on the host"}});
}

TEST_F(Regions, SelectReadsAndWritesThem) {
  const uint64_t pool = rig_.CreatePool(rig_.lease, SparseRampPool("SERVER"));
  v1::StepRequest request =
      RampSelect(pool, rig_.CreateSequence(rig_.lease, pool), 0, {1, 9, 2}, 1, 1);
  Share(*request.mutable_select()->mutable_weights(), 64);
  *request.mutable_regions()->mutable_out() = Slice(region_, 128, 4);
  rig_.ExpectRefusals("Step", request,
                      {{"regions { out { offset: 64 } }", "overlaps"},
                       {"select { count: 2 }", "regions.out.size is 4, but must be 8"}});
  EXPECT_EQ(rig_.Step(request).value().out().dtype(), v1::DATA_TYPE_I32);
  EXPECT_EQ(std::bit_cast<int32_t>(FloatAt(128)), 1);
}

TEST_F(Regions, GpuRegistrationIsChecked) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"offset: 8", "cuda.offset is 8"},
      {"offset: -16", "cuda.offset is -16"},
      {"offset: 4096", "too few bytes"},
      {"memory_handle: 'x'", "cuda.memory_handle has 1 bytes"},
      {"event_handle: 'x'", "cuda.event_handle"},
      {"device: 'tpu'", "cuda.device is \"tpu\""}};
  for (const auto& [cuda, words] : cases) {
    EXPECT_THAT(rig_.Try("RegisterRegion", GpuRequest(cuda)), Fails(Code::kInvalidArgument, words));
    const auto request = FromText<v1::RegisterRegionRequest>(GpuRequest(cuda));
    EXPECT_THAT(Offer(SameUserSocket(rig_), request.SerializeAsString(), {}).status(),
                Fails(Code::kInvalidArgument, words));
  }
  EXPECT_THAT(rig_.Try("RegisterRegion", "size: 16"),
              Fails(Code::kInvalidArgument, "cuda is missing"));
}

std::string Registration(uint64_t lease, const std::string& rest = "size: 4096") {
  return FromText<v1::RegisterRegionRequest>(Substitute("lease: $0 $1", lease, rest))
      .SerializeAsString();
}

TEST(SameUser, SharesHostAndGpuMemoryWithNoOption) {
  Rig rig;
  const std::string socket = SameUserSocket(rig);
  const Descriptor file = Memfd();
  const std::string cuda = Substitute("size: 1024 cuda { device: '$0' memory_handle: '$1' }",
                                      rig.GetStatus().devices(0).name(), std::string(64, 'm'));
  const uint64_t host = Offer(socket, Registration(rig.lease), {file.get()}).value();
  const uint64_t gpu = Offer(socket, Registration(rig.lease, cuda), {}).value();
  EXPECT_THAT(Offer(socket, Registration(rig.lease, cuda), {file.get()}).status(),
              Fails(Code::kInvalidArgument, "a descriptor came too"));
  EXPECT_THAT(rig.Try("RegisterRegion", Substitute("lease: $0 $1", rig.lease, cuda)),
              Fails(Code::kFailedPrecondition, "--gpu-regions"));

  const float seven = 7;
  ASSERT_EQ(pwrite(file.get(), &seven, sizeof(seven), 0), sizeof(seven));
  rig.device.ipc_memory[0] = 8;
  for (const uint64_t region : {host, gpu}) {
    auto request = FromText<v1::AttendRequest>("sequences { queries: 1 keys: 1 }");
    *request.mutable_q() = RampTensor({1});
    *request.mutable_q()->mutable_slice() = Slice(region, 0, kRow);
    *request.mutable_k() = *request.mutable_v() = request.q();
    *request.mutable_regions()->mutable_out() = Slice(region, 64, kRow);
    EXPECT_OK(rig.Call<v1::AttendResponse>("Attend", request).status());
  }
  float out = 0;
  ASSERT_EQ(pread(file.get(), &out, sizeof(out), 64), sizeof(out));
  EXPECT_NEAR(out, 7, 1e-5);
  EXPECT_TRUE(Eventually([&] { return rig.engine->admission().held_bytes() == 0; }));
  EXPECT_NEAR(rig.device.ipc_memory[16], 8, 1e-5);
}

TEST(SameUser, AnotherUserIsTurnedAway) {
  if (geteuid() != 0) GTEST_SKIP() << "only root can become another user";
  const Rig rig;
  const std::string socket = SameUserSocket(rig);
  for (const uid_t user : {1000, 65534}) {
    // The system call changes one thread, where glibc's function would change the server's too.
    std::jthread([&] {
      ASSERT_EQ(syscall(SYS_setresuid, -1, user, -1), 0);
      EXPECT_THAT(ReadReply(Socket(socket)).status(), Fails(Code::kPermissionDenied, "own user"));
    }).join();
  }
  std::jthread([&] {
    ASSERT_EQ(syscall(SYS_setresuid, -1, 65534, -1), 0);
    const auto authenticator = rpc::Authenticator::Start({}, rig.engine->store()).value();
    EXPECT_THAT(rpc::RegionSocket::ForSameUser(*rig.engine, *authenticator).status(),
                Fails(Code::kFailedPrecondition, "unmapped users"));
  }).join();
}

TEST(SameUser, AnIntegratedGpusCopiesOfRegionsCountAgainstTheQueue) {
  constexpr int64_t kBytes = 1 << 20;
  for (const bool integrated : {false, true}) {
    const Rig rig(
        {.engine = {.memory = {.queue_bytes = kBytes}}, .others = {[&](DeviceInfo& device) {
                                                          device.name = "other";
                                                          device.integrated = integrated;
                                                        }}});
    const Descriptor file = Memfd();
    ASSERT_EQ(ftruncate(file.get(), kBytes), 0);
    const std::string offer = Registration(rig.lease, Substitute("size: $0", kBytes));
    const uint64_t region = Offer(SameUserSocket(rig), offer, {file.get()}).value();
    auto request =
        FromText<v1::AttendRequest>(Substitute("sequences { queries: 1 keys: $0 }", kBytes / kRow));
    *request.mutable_q() = *request.mutable_k() = RampTensor({1});
    request.mutable_k()->set_shape(0, kBytes / kRow);
    *request.mutable_k()->mutable_slice() = Slice(region, 0, kBytes);
    *request.mutable_v() = request.k();
    EXPECT_THAT(
        rig.Call<v1::AttendResponse>("Attend", request).status(),
        integrated ? Fails(Code::kResourceExhausted, "--max-queue-bytes") : Fails(Code::kOk, ""));
  }
}

TEST(SameUser, RegionsDoNotHoldUpADrain) {
  ServerProcess server({"--device", "cpu", "--shutdown-grace-seconds", "3600"});
  const Caller caller(server.address());
  const std::string offer = Registration(caller.OpenLease());
  const Descriptor idle = Socket(SameUserSocket(caller));
  ASSERT_OK(Offer(SameUserSocket(caller), offer, {Memfd().get()}).status());
  server.Signal(SIGTERM);
  EXPECT_EQ(server.Wait(), 0);
  EXPECT_THAT(server.err(), testing::Not(testing::HasSubstr("draining")));
}

TEST(RegionOptions, OnlyTheServersUserSharesMemoryByDefault) {
  const ServerProcess server;
  const v1::Regions regions = Caller(server.address()).GetStatus().regions();
  EXPECT_EQ(regions.socket(), "");
  EXPECT_FALSE(regions.gpu());
  EXPECT_NE(regions.same_user_socket(), "");
  EXPECT_NE(regions.same_user_socket(), Rig().GetStatus().regions().same_user_socket());
}

TEST(RegionOptions, AFlagOrAKeyTurnsThatOff) {
  const TempDir folder;
  const std::string config = folder.Write("attnd.toml", "no-same-user-regions = true");
  for (const std::string& option : {std::string("--no-same-user-regions"), "--config=" + config}) {
    const ServerProcess server({"--device", "cpu", option});
    EXPECT_EQ(Caller(server.address()).GetStatus().regions().ByteSizeLong(), 0);
  }
}

TEST(RegionOptions, TheSocketReplacesOnlyAStaleOneAndIsRemovedAtExit) {
  const TempDir folder;
  const std::string path = folder.path() / "regions";
  Socket(path, bind);
  ServerProcess server({"--device", "cpu", "--region-socket", path});
  EXPECT_EQ(fs::status(path).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  for (const std::string& taken : {path, folder.Write("notes", "mine")}) {
    EXPECT_ANY_THROW(ServerProcess({"--device", "cpu", "--region-socket", taken}));
    EXPECT_TRUE(fs::exists(taken));
  }
  server.Signal(SIGTERM);
  EXPECT_EQ(server.Wait(), 0);
  EXPECT_FALSE(fs::exists(path));
}

}  // namespace
}  // namespace attnd::test
