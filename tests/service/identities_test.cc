// What two callers of one server cannot do to each other.
#include <cmath>

#include "absl/strings/str_replace.h"
#include "attnd/tensor.h"
#include "tests/rig/memfds.h"
#include "tests/rig/rig.h"

namespace attnd::test {
namespace {

using testing::Each;

constexpr const char* kPagesOfTwo = "layers: 0 page_size: 2 pages: 4";
constexpr const char* kVector = "dtype: DATA_TYPE_F32 shape: 4 table: true";
constexpr const char* kAToken = "dtype: DATA_TYPE_F32 shape: [1, 1, 4] data: '0123456789abcdef'";
constexpr const char* kARow = "dtype: DATA_TYPE_F32 shape: [1, 4] data: '0123456789abcdef'";

std::string Matrix(int outputs, int inputs) {
  return Substitute("dtype: DATA_TYPE_F32 shape: [$0, $1]", outputs, inputs);
}
std::string Filled(size_t count, float value) { return BytesIn(std::vector(count, value)); }

// An identity with a lease.
class Tenant : public Caller {
 public:
  Tenant(const RigServer& rig, const std::string& token)
      : Caller(rig.address(), Login::Bearer(token)) {}

  absl::StatusOr<uint64_t> AddRegion(const Descriptor& file, uint64_t to, const std::string& key,
                                     int64_t size = kMemfdBytes) const {
    auto request = FromText<v1::RegisterRegionRequest>(Substitute("lease: $0 size: $1", to, size));
    request.set_region_key(key);
    return Offer(GetStatus().regions().socket(), request.SerializeAsString(), {file.get()});
  }
  int64_t bytes() const { return GetStatus().identity().bytes(); }

  const uint64_t lease = OpenLease();
  const std::string key = Get<v1::Lease>("RenewLease", Substitute("lease: $0", lease)).region_key();
};

// One of each kind of state, by the name that stands for its handle in a request.
using State = std::map<std::string, uint64_t>;

State MakeState(const Tenant& owner, const Descriptor& file) {
  const uint64_t lease = owner.lease;
  const uint64_t pool = owner.CreatePool(lease, RampPool("SERVER", kPagesOfTwo));
  return {{"LEASE", lease},
          {"POOL", pool},
          {"PAGES", owner.CreatePool(lease, RampPool("CALLER", kPagesOfTwo))},
          {"SEQUENCE", owner.CreateSequence(lease, pool)},
          {"QKV", owner.Upload(lease, Matrix(12, 4), Filled(48, 1))},
          {"WEIGHT", owner.Upload(lease, Matrix(4, 4), Filled(16, 1))},
          {"NORM", owner.Upload(lease, kVector, Filled(4, 1))},
          {"ROTARY", owner.Upload(lease, Matrix(8, 4) + " table: true", Filled(32, 1))},
          {"UPLOAD", owner.BeginUpload(lease, Matrix(1, 1))},
          {"REGION", owner.AddRegion(file, lease, owner.key).value()}};
}

std::string With(const State& state, const std::string& request) {
  std::vector<std::pair<std::string, std::string>> handles;
  for (const auto& [name, handle] : state) handles.emplace_back("$" + name, std::to_string(handle));
  return absl::StrReplaceAll(request, handles);
}

// Requests that succeed for the owner in this order. Those that free state come last.
Cases UsesOfState() {
  const std::string step = "batch { pool: $POOL sequences { sequence: $SEQUENCE queries: 1 } } ";
  const std::string slice = "region: $REGION size: 16";
  const std::string page =
      "dtype: DATA_TYPE_F32 shape: [2, 1, 4] slice { region: $REGION size: 32 }";
  const std::string fused =
      absl::StrCat("order { number: 3 } fused { hidden { ", kARow,
                   " } qkv_weight: $QKV out_weight: $WEIGHT q_norm: $NORM rotary: $ROTARY }");
  return {
      {"RenewLease", "lease: $LEASE"},
      {"CreatePool",
       "lease: $LEASE request_id: 1 spec { " + RampPool("SERVER", kPagesOfTwo) + " }"},
      {"InspectPool", "pool: $POOL"},
      {"ReadPages", "pool: $PAGES pages: 0"},
      {"WritePages",
       Substitute("$0 k { $1 } v { $1 }", "pool: $PAGES pages: 0 order { number: 1 }", page)},
      {"CopyPages", "pool: $PAGES sources: 0 targets: 1 order { number: 2 }"},
      {"CreateSequences", "lease: $LEASE pool: $POOL count: 1"},
      {"ForkSequences", "lease: $LEASE parents: $SEQUENCE"},
      {"InspectSequences", "sequences: $SEQUENCE"},
      {"Step",
       step + Substitute("q { $0 } k { $0 } v { $0 } order { number: 1 } regions { out { $1 } }",
                         kAToken, slice)},
      {"TruncateSequences", "sequences: $SEQUENCE lengths: 0 order { number: 2 }"},
      {"StepStream", step + fused},
      {"BeginUpload", "lease: $LEASE spec { " + Matrix(1, 1) + " }"},
      {"UploadChunk", R"(weight: $UPLOAD data: '\0\0\0\0')"},
      {"FinishUpload", "weight: $UPLOAD crc32: 558161692"},
      {"Project", absl::StrCat("weight: $WEIGHT x { ", Matrix(1, 4), " slice { ", slice, " } }")},
      {"Attend", Substitute("q { $0 } k { $0 } v { dtype: DATA_TYPE_F32 shape: [1, 1, 4] slice { "
                            "$1 } } sequences { queries: 1 keys: 1 }",
                            kAToken, slice)},
      {"RegisterRegion", Substitute("$0 size: 16 cuda { device: 'cpu' memory_handle: '$1' }",
                                    "lease: $LEASE", std::string(64, 'm'))},
      {"FenceRegion", "region: $REGION generation: 1"},
      {"UnregisterRegion", "region: $REGION"},
      {"ReleaseWeights", "weights: [$WEIGHT, $NORM, $UPLOAD]"},
      {"ReleaseSequences", "sequences: $SEQUENCE"},
      {"DeletePool", "pool: $PAGES"},
      {"CloseLease", "lease: $LEASE"}};
}

bool Frees(const std::string& method) {
  return method.starts_with("Release") || method == "UnregisterRegion" || method == "DeletePool" ||
         method == "CloseLease";
}

class Identities : public testing::Test {
 protected:
  const TempDir folder_;
  RigServer rig_{
      {.rpc = {.region_socket = folder_.path() / "regions",
               .gpu_regions = true,
               .auth = {.token_file = folder_.Write("tokens", "ann a 0\nbob b 0\ncid c"),
                        .max_identity_bytes = 1 << 20}},
       .all_long = true,
       .projects = true,
       .before_start = [](DeviceInfo& device, DeviceControls&) { device.name = "cpu"; }}};
  const Tenant ann_{rig_, "a"};
  const Tenant bob_{rig_, "b"};
  const Descriptor file_ = Memfd();
};

TEST(UsesOfState, HasEveryRpcThatTakesAHandle) {
  std::vector<std::string> in_phase = {"GetStatus", "ExplainPlan", "ExplainProjection", "Tune",
                                       "OpenLease"};
  in_phase.emplace_back("OpenChannel");  // channel_test tries it with another's handles.
  for (const auto& use : UsesOfState()) in_phase.push_back(use.first);
  const auto* service = v1::Tensor::descriptor()->file()->FindServiceByName("Attnd");
  for (int i = 0; i < service->method_count(); ++i) {
    EXPECT_THAT(in_phase, testing::Contains(service->method(i)->name()));
  }
}

TEST_F(Identities, AnothersHandleIsAsGoodAsNoneInEveryPlaceOfEveryRpc) {
  const State anns = MakeState(ann_, file_);
  const State bobs = MakeState(bob_, file_);
  const int64_t held = ann_.bytes();
  constexpr uint64_t kNone = uint64_t{1} << 60;
  for (const auto& [method, request] : UsesOfState()) {
    for (const auto& [name, handle] : anns) {
      if (request.find("$" + name) == std::string::npos) continue;
      State mixed = bobs;
      mixed[name] = kNone;
      const absl::Status missing = bob_.Try(method, With(mixed, request));
      mixed[name] = handle;
      const absl::Status foreign = bob_.Try(method, With(mixed, request));
      EXPECT_EQ(
          foreign.ToString(),
          absl::StrReplaceAll(missing.ToString(), {{absl::StrCat(kNone), absl::StrCat(handle)}}));
      EXPECT_THAT(foreign, Frees(method)
                               ? Fails(Code::kOk, "")
                               : Fails(Code::kNotFound, absl::StrCat(" ", handle, " ").c_str()))
          << method << " " << name;
    }
    if (Frees(method)) continue;
    EXPECT_OK(bob_.Try(method, With(bobs, request))) << method;
  }
  EXPECT_EQ(ann_.bytes(), held);
  for (const auto& [method, request] : UsesOfState()) {
    EXPECT_OK(ann_.Try(method, With(anns, request))) << method;
  }
  EXPECT_TRUE(Eventually([&] { return ann_.bytes() == 0; }));
}

TEST_F(Identities, TheRegionSocketNeedsTheLeasesKeyAndALiveToken) {
  for (const std::string& key : {std::string(), bob_.key, ann_.key.substr(1), ann_.key + "0"}) {
    EXPECT_EQ(bob_.AddRegion(file_, ann_.lease, key).status(), store::Lost("lease", ann_.lease));
    for (const bool gpu : {false, true}) {
      auto request = FromText<v1::RegisterRegionRequest>(
          Substitute("lease: $0 size: 16 cuda { device: 'cpu' memory_handle: '$1' }", ann_.lease,
                     std::string(64, 'm')));
      request.set_region_key(key);
      if (!gpu) request.clear_cuda();
      const std::vector<int> files(gpu ? 0 : 1, file_.get());
      EXPECT_EQ(Offer(SameUserSocket(bob_), request.SerializeAsString(), files).status(),
                store::Lost("lease", ann_.lease));
    }
  }
  EXPECT_EQ(ann_.bytes(), 0);
  EXPECT_OK(ann_.AddRegion(file_, ann_.lease, ann_.key).status());
  EXPECT_EQ(ann_.bytes(), kMemfdBytes);

  folder_.Write("tokens", "bob b");
  ASSERT_TRUE(Eventually([&] { return !ann_.Try("GetStatus", "").ok(); }));
  EXPECT_EQ(bob_.AddRegion(file_, ann_.lease, ann_.key).status(), store::Lost("lease", ann_.lease));
}

TEST_F(Identities, AnothersCallsDoNotKeepALeaseAlive) {
  const uint64_t lease = ann_.OpenLease(1);
  const uint64_t pool = ann_.CreatePool(lease, RampPool("SERVER", kPagesOfTwo));
  EXPECT_TRUE(Eventually([&] {
    bob_.Try("RenewLease", Substitute("lease: $0", lease)).IgnoreError();
    bob_.Try("DeletePool", Substitute("pool: $0", pool)).IgnoreError();
    bob_.AddRegion(file_, lease, bob_.key).IgnoreError();
    return ann_.bytes() == 0;
  }));
}

TEST_F(Identities, AQuotaCoversEveryKindOfStateAndOnlyItsOwners) {
  const Tenant cid(rig_, "c");
  const std::string lease = Substitute("lease: $0 ", cid.lease);
  const std::string large = RampPool("SERVER", "layers: 0 page_size: 1024 pages: 20");  // 640 KiB.
  const uint64_t pool = cid.CreatePool(cid.lease, large);
  const int64_t held = cid.bytes();
  EXPECT_GE(held, 640 << 10);
  EXPECT_EQ(cid.GetStatus().identity().max_bytes(), 1 << 20);
  EXPECT_EQ(ann_.GetStatus().identity().max_bytes(), 0);

  const auto over = Fails(Code::kResourceExhausted, "at most 1048576 bytes for identity \"cid\"");
  EXPECT_THAT(cid.Try("CreatePool", lease + "spec { " + large + " }"), over);
  EXPECT_THAT(cid.Try("BeginUpload", lease + "spec { " + Matrix(256, 256) + " }"), over);
  EXPECT_THAT(cid.Try("CreateSequences", lease + Substitute("pool: $0 count: 60000", pool)), over);
  ASSERT_EQ(ftruncate(file_.get(), 1 << 19), 0);
  EXPECT_THAT(cid.AddRegion(file_, cid.lease, cid.key, 1 << 19).status(), over);
  auto batch = FromText<v1::StepRequest>(Substitute("batch { pool: $0 }", pool));
  for (int i = 0; i < 20000; ++i) batch.mutable_batch()->add_sequences();
  EXPECT_THAT(cid.OpenStream().Step(batch).status(), over);
  EXPECT_TRUE(Eventually([&] { return cid.bytes() == held; }));

  for (int i = 0; i < 2; ++i) ann_.CreatePool(ann_.lease, large);
  ASSERT_OK(cid.Try("DeletePool", Substitute("pool: $0", pool)));
  EXPECT_OK(cid.Try("CreatePool", lease + "spec { " + large + " }"));
}

TEST_F(Identities, ANewPoolHoldsNothingOfAnOldOne) {
  const std::string spec = RampPool("CALLER", "layers: 0 page_size: 64 pages: 2");
  for (const Tenant* tenant : {&ann_, &bob_, &ann_}) {
    const std::string pool = Substitute("pool: $0 ", tenant->CreatePool(tenant->lease, spec));
    const auto pages = tenant->Get<v1::ReadPagesResponse>("ReadPages", pool + "pages: [0, 1]");
    EXPECT_EQ(pages.k().data() + pages.v().data(), Filled(1024, 0));
    auto write = FromText<v1::WritePagesRequest>(pool + "pages: [0, 1] order { number: 1 }");
    *write.mutable_k() = *write.mutable_v() = RampTensor(std::vector(128, 7.0F));
    ASSERT_OK(tenant->Send("WritePages", write.SerializeAsString()).status());
    ASSERT_OK(tenant->Try("DeletePool", pool));
  }
}

// A region shows its owner whatever a cancelled call has written, and the stages of a layer pass
// their results through memory that all callers use in turn.
TEST_F(Identities, ACancelledLayerWritesNothingOfAnEarlierCall) {
  constexpr int kTokens = kMemfdBytes / (kRampDim * sizeof(float));
  const auto layer = [&](const Tenant& tenant, float hidden) {
    const uint64_t pool =
        tenant.CreatePool(tenant.lease, RampPool("SERVER", "layers: 0 page_size: 256 pages: 1"));
    auto step = FromText<v1::StepRequest>(Substitute(
        "batch { pool: $0 sequences { sequence: $1 queries: $2 } } order { number: 1 }"
        "fused { qkv_weight: $3 out_weight: $4 }",
        pool, tenant.CreateSequence(tenant.lease, pool), kTokens,
        tenant.Upload(tenant.lease, Matrix(64 * 4 + 8, 4), Filled((64 * 4 + 8) * 4, 0.25)),
        tenant.Upload(tenant.lease, Matrix(4, 64 * 4), Filled(64 * 4 * 4, 1.0 / 256))));
    *step.mutable_fused()->mutable_hidden() = client::FromFloats(
        v1::DATA_TYPE_F32, {kTokens, kRampDim}, std::vector(kTokens * kRampDim, hidden));
    return step;
  };
  const v1::StepRequest anns = layer(ann_, NAN);
  v1::StepRequest bobs = layer(bob_, 1);
  v1::RegionSlice& out = *bobs.mutable_regions()->mutable_out();
  out = Slice(bob_.AddRegion(file_, bob_.lease, bob_.key).value(), 0, kMemfdBytes);
  constexpr int kRounds = 24;
  for (int round = 1; round <= kRounds; ++round) {
    const auto start = std::chrono::steady_clock::now();
    ASSERT_OK(ann_.Step(anns).status());
    const auto taken =
        std::chrono::ceil<std::chrono::microseconds>(std::chrono::steady_clock::now() - start);
    bob_.Step(bobs, round < kRounds ? CallLimits{taken * round / kRounds} : CallLimits())
        .IgnoreError();
    ASSERT_OK(
        bob_.Try("FenceRegion", Substitute("region: $0 generation: $1", out.region(), round)));
    out.set_generation(round);
    std::vector<float> seen(kTokens * kRampDim);
    ASSERT_EQ(pread(file_.get(), seen.data(), kMemfdBytes, 0), kMemfdBytes);
    EXPECT_THAT(seen, Each(testing::AnyOf(round < kRounds ? 0 : 1, testing::FloatNear(1, 1e-4))));
  }
}

TEST(SharedLaunch, KeepsOneIdentitysValuesOutOfAnothersResult) {
  const TempDir folder;
  RigServer rig({.rpc = {.auth = {.token_file = folder.Write("tokens", "ann a\nbob b")}}});
  const Tenant ann(rig, "a");
  const Tenant bob(rig, "b");
  const auto attend = [](const Tenant& tenant, const std::vector<float>& values) {
    auto request = FromText<v1::AttendRequest>("sequences { queries: 1 keys: 3 }");
    *request.mutable_q() = RampTensor({values[0] * 0});
    *request.mutable_k() = *request.mutable_v() = RampTensor(values);
    return std::async(std::launch::async, [&tenant, request] {
      return tenant.Call<v1::AttendResponse>("Attend", request).value();
    });
  };
  const std::vector<float> poison(3, NAN);
  auto first = rig.Hold([&] { return attend(ann, poison); });
  std::vector<std::future<v1::AttendResponse>> waiting;
  for (const Tenant* tenant : {&ann, &bob, &ann}) {
    waiting.push_back(attend(*tenant, tenant == &bob ? std::vector{1.0F, 2.0F, 6.0F} : poison));
    EXPECT_TRUE(rig.Reaches(R"(attnd_queue_depth{device="$0"})", waiting.size()));
  }
  rig.Resume();
  first.wait();
  const v1::AttendResponse bobs = waiting[1].get();
  EXPECT_EQ(bobs.execution().batched_calls(), 3);
  EXPECT_THAT(client::ToFloats(bobs.out()), Each(testing::FloatEq(3)));
}

}  // namespace
}  // namespace attnd::test
