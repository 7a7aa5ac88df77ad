// Every malformed call on state is refused with the field's name, and changes nothing.
#include <random>

#include "attnd/tensor.h"
#include "tests/rig/rig.h"

namespace attnd::test {
namespace {

class MalformedState : public testing::Test {
 protected:
  MalformedState() {
    step_ = RampStep(servers_, sequence_, 0, {1, 2}, 1);
    callers_step_ = step_;
    *callers_step_.mutable_batch() = FromText<v1::StepBatch>(
        Substitute("pool: $0 sequences { queries: 1 keys: 3 } tables {}", callers_));
    *Tables(callers_step_).mutable_block_table() = client::FromInts({1, 2}, std::vector{1, 0});
    *Tables(callers_step_).mutable_slots() = client::FromInts({2}, std::vector{3, 0});
  }

  static v1::GroupTables& Tables(v1::StepRequest& request) {
    return *request.mutable_batch()->mutable_tables(0);
  }

  std::string State() const {
    return rig_.InspectPool(servers_).DebugString() +
           rig_.InspectSequence(sequence_).DebugString() +
           rig_.SendText("ReadPages", Substitute("pool: $0 pages: [0, 1, 2, 3]", callers_)).value();
  }

  // Merges each case into the part of `good` that `part` picks.
  template <typename Request, typename Part>
  void Refuses(const std::string& method, const Request& good, const Part& part,
               const Cases& cases) {
    const std::string before = State();
    for (const auto& [change, words] : cases) {
      Request request = good;
      MergeText(change, part(request));
      EXPECT_THAT(rig_.Send(method, request.SerializeAsString()).status(),
                  Fails(Code::kInvalidArgument, words))
          << change;
    }
    EXPECT_EQ(State(), before);
  }
  template <typename Request>
  void Refuses(const std::string& method, const Request& good, const Cases& cases) {
    Refuses(method, good, [](Request& request) -> Message& { return request; }, cases);
  }

  void Refuses(const std::string& method, const std::string& start, const Cases& cases) {
    for (const auto& [rest, words] : cases) {
      EXPECT_THAT(rig_.Try(method, absl::StrCat(start, " ", rest)),
                  Fails(Code::kInvalidArgument, words))
          << rest;
    }
  }

  static constexpr const char* kGroup = "layers: 0 page_size: 2 pages: 4";
  Rig rig_{{.engine = {.memory = {.pool_bytes = 1 << 20}}}};
  const uint64_t servers_ = rig_.CreatePool(rig_.lease, RampPool("SERVER", kGroup));
  const uint64_t callers_ = rig_.CreatePool(rig_.lease, RampPool("CALLER", kGroup));
  const uint64_t sequence_ = rig_.CreateSequence(rig_.lease, servers_);
  v1::StepRequest step_;
  v1::StepRequest callers_step_;
};

TEST_F(MalformedState, LeasesAndPools) {
  Refuses("OpenLease", std::string(),
          {{"ttl_seconds: 0", "ttl_seconds is 0"},
           {"ttl_seconds: nan", "ttl_seconds is nan"},
           {"ttl_seconds: 1e9", "must be 0.1 to 86400"}});
  const std::string lease = Substitute("lease: $0", rig_.lease);
  Refuses("CreatePool", lease,
          {{"", "spec.owner is PAGE_OWNER_UNSPECIFIED"},
           {"spec { owner: 1 dtype: DATA_TYPE_I32 }", "spec.dtype is DATA_TYPE_I32"},
           {"spec { owner: 1 dtype: 1 }", "spec.groups has 0 entries"},
           {"spec { owner: 1 dtype: 1 groups {} }", "spec.groups[0].layers has 0 entries"},
           {"spec { device: 'tpu' " + RampPool("SERVER", kGroup) + "}", "spec.device is \"tpu\""}});
  auto good = FromText<v1::CreatePoolRequest>(lease + " spec {" + RampPool("SERVER", kGroup) + "}");
  const auto group = [](auto& request) -> Message& {
    return *request.mutable_spec()->mutable_groups(0);
  };
  Refuses("CreatePool", good, group,
          {{"layers: -1", "layers[1] is -1"},
           {"layers: 4096", "layers[1] is 4096"},
           {"layers: 0", "names layer 0 twice"},
           {"kv_heads: 0", "kv_heads is 0"},
           {"key_dim: 577", "key_dim is 577"},
           {"value_dim: -4", "value_dim is -4"},
           {"v_in_k: true value_dim: 5", "value_dim is 5, but must be 1 to 4"},
           {"page_size: 0", "page_size is 0"},
           {"pages: 4294967297", "pages is 4294967297"},
           {"window_left: -1", "window_left is -1"},
           {"window_left: 1 rewind_tokens: -1", "rewind_tokens is -1"},
           {"rewind_tokens: 1", "must be 0 without window_left"},
           {"key_scales: 1", "key_scales must be empty"}});
  good.mutable_spec()->set_dtype(v1::DATA_TYPE_INT8);
  Refuses("CreatePool", good, group,
          {{"key_scales: [1, 1]", "key_scales has 2 entries, but must have 1"},
           {"key_scales: 0", "key_scales[0] is 0"},
           {"value_scales: inf", "value_scales[0] is inf"},
           {"v_in_k: true value_scales: 1", "value_scales must be empty"},
           {"value_scales: 1", "key_scales is empty, but an int8 group needs both"},
           {"key_scales: 1", "value_scales is empty, but an int8 group needs both"}});
  good.mutable_spec()->set_dtype(v1::DATA_TYPE_FP8);
  for (const char* size :
       {"pages: 1000000", "pages: 2147483647 page_size: 1073741824 kv_heads: 4096"}) {
    MergeText(size, group(good));
    EXPECT_THAT(rig_.Send("CreatePool", good.SerializeAsString()).status(),
                Fails(Code::kResourceExhausted, "bytes"));
  }
}

TEST_F(MalformedState, Pages) {
  const std::string pool = Substitute("pool: $0", callers_);
  Refuses("ReadPages", pool, {{"layer: 1", "layer is 1"}, {"pages: [0, 4]", "pages[1] is 4"}});
  Refuses("CopyPages", pool,
          {{"group: 1", "group is 1"},
           {"sources: -1", "sources[0] is -1"},
           {"sources: 0 targets: 4", "targets[0] is 4"},
           {"sources: 0", "targets has 0 entries, but must have 1"},
           {"sources: [0, 1] targets: [2, 2]", "targets names page 2 twice"},
           {"sources: [0, 1] targets: [2, 0]", "page 0, but it is a source"},
           {"sources: 0 targets: 1", "order.number is 0"}});
  auto write = FromText<v1::WritePagesRequest>(pool + " pages: 1 order { number: 1 }");
  Refuses("WritePages", write, {{"", "k is missing"}});
  *write.mutable_k() = *write.mutable_v() = RampTensor({1, 2});
  Refuses("WritePages", write,
          {{"pages: 1", "pages names page 1 twice"},
           {"pages: 2", "k.shape[0] (tokens) is 2, but must be 4"},
           {"v { dtype: DATA_TYPE_FP8 }", "v.dtype is DATA_TYPE_FP8, but the pool's"},
           {"k { data: 'x' }", "k.data has 1 bytes"}});
  EXPECT_THAT(rig_.Try("ReadPages", Substitute("pool: $0", servers_)),
              Fails(Code::kFailedPrecondition, "needs PAGE_OWNER_CALLER"));
}

TEST_F(MalformedState, Sequences) {
  const std::string lease = Substitute("lease: $0", rig_.lease);
  Refuses("CreateSequences", lease,
          {{"count: -1", "count is -1"}, {"count: 65537", "count is 65537"}});
  EXPECT_THAT(rig_.Try("CreateSequences", Substitute("$0 pool: $1 count: 1", lease, callers_)),
              Fails(Code::kFailedPrecondition, "needs PAGE_OWNER_SERVER"));
  const uint64_t stranger =
      rig_.CreateSequence(rig_.lease, rig_.CreatePool(rig_.lease, RampPool("SERVER", kGroup)));
  Refuses("ForkSequences", lease,
          {{"", "parents has 0 entries"},
           {Substitute("parents: [$0, $1]", sequence_, stranger), "parents[1] is in pool"}});
  Refuses("InspectSequences", std::string(), {{"", "sequences has 0 entries"}});
  const std::string one = Substitute("sequences: $0", sequence_);
  Refuses("TruncateSequences", one,
          {{"", "lengths has 0 entries, but must have 1"},
           {"lengths: -1", "lengths[0] is -1"},
           {one + " lengths: [0, 0]", "twice"},
           {"lengths: 0", "order.number is 0"},
           {"lengths: 0 order { number: 1 writer: 2 }", "order.writer is 2"}});
  EXPECT_THAT(rig_.Truncate(sequence_, 1, 1),
              Fails(Code::kFailedPrecondition, "has only 0 tokens"));

  const std::string many = Substitute("$0 pool: $1 count: 65536", lease, servers_);
  for (int i = 0; i < 3; ++i) ASSERT_OK(rig_.Try("CreateSequences", many));
  EXPECT_THAT(rig_.Try("CreateSequences", many),
              Fails(Code::kResourceExhausted, "262144 sequences"));
  EXPECT_EQ(rig_.InspectPool(servers_).sequences(), 3 * 65536 + 1);
}

TEST_F(MalformedState, Steps) {
  Refuses("Step", step_,
          {{"layer: -1", "layer is -1"},
           {"q { dtype: DATA_TYPE_I32 }", "q.dtype is DATA_TYPE_I32, but the pool's"},
           {"k { dtype: DATA_TYPE_F16 }", "k.dtype is DATA_TYPE_F16, but q's"},
           {"v { shape: 1 }", "v.shape has 4 dimensions"},
           {"order { number: 0 }", "order.number is 0"},
           {"options { window_left: -1 }", "options.window_left is -1"},
           {"batch { tables {} }", "batch.tables must be empty"},
           {"batch { placement { device: 'tpu' } }", "batch.placement.device is \"tpu\""},
           {"batch { placement { kernel: 'fast' } }", "placement.kernel is \"fast\""},
           {Substitute("batch { sequences { sequence: $0 } }", sequence_), "twice"}});
  const auto first = [](auto& request) -> Message& {
    return *request.mutable_batch()->mutable_sequences(0);
  };
  Refuses(
      "Step", step_, first,
      {{"queries: -1", "batch.sequences[0].queries is -1"},
       {"queries: 2", "q.shape[0] (the batch's queries) is 1, but must be 2"},
       {"keys: 2", "keys is 2, but must be 0"},
       {"position: -1", "position is -1"},
       {"position: 1073741823", "position is 1073741823"},
       {"appended: -1", "appended is -1"},
       {"appended: 3", "k.shape[0] (tokens) is 2, but must be 3"},
       {"query_position: 9223372036854775807", "query_position is 9223"},
       {"mask { dtype: DATA_TYPE_BOOL shape: [1, 3] data: '111' }", "mask.shape[1] (keys) is 3"}});
  Refuses("Step", callers_step_, first,
          {{"keys: -1", "batch.sequences[0].keys is -1"},
           {"keys: 5", "block_table.shape[1] (pages) is 2, but must be 3"},
           {"sequence: 1", "sequence is 1, but must be 0"},
           {"position: 1", "position is 1, but must be 0"},
           {"appended: 1", "appended is 1, but must be 0"}});
  Refuses("Step", callers_step_,
          {{"batch { tables {} }", "batch.tables names group 0 twice"},
           {"batch { sequences { queries: 1 keys: 1073741824 } }", "takes the batch to"}});
  Refuses("Step", callers_step_, [](auto& request) -> Message& { return Tables(request); },
          {{"group: 1", "batch.tables[0].group is 1"},
           {"block_table { dtype: DATA_TYPE_F32 }", "block_table.dtype is DATA_TYPE_F32"},
           {R"(block_table { data: '\1\0\0\0\4\0\0\0' })", "block_table[0, 1] is 4"},
           {R"(block_table { data: '\377\377\377\377\0\0\0\0' })", "block_table[0, 0] is -1"},
           {"slots { dtype: DATA_TYPE_I64 }", "slots.data has 8 bytes"},
           {R"(slots { data: '\0\0\0\0\10\0\0\0' })", "slots[1] is 8, but must be -1 to 7"},
           {R"(slots { data: '\376\377\377\377\0\0\0\0' })", "slots[0] is -2"},
           {R"(slots { data: '\3\0\0\0\3\0\0\0' })", "names slot 3 twice"}});

  v1::StepRequest request = callers_step_;
  const auto refused = [&](const char* words) { Refuses("Step", request, {{"", words}}); };
  request.clear_v();
  refused("v is missing");
  Tables(request).clear_slots();
  refused("no slots for group 0");
  Tables(request).clear_block_table();
  refused("no block_table for group 0");
  request.clear_q();
  Refuses("Step", request, {{"regions { lse {} }", "regions names an output"}});
  request.clear_k();
  refused("q and k are both missing");
  Refuses("Step", request, {{"q {} v {}", "v is set, but k is missing"}});
}

TEST_F(MalformedState, UnknownHandlesAreLostOrAlreadyFreed) {
  const std::string lease = Substitute("lease: $0 ", rig_.lease);
  const Cases lost = {{"RenewLease", "lease: 5"},
                      {"CreatePool", "lease: 5 spec {" + RampPool("SERVER", kGroup) + "}"},
                      {"InspectPool", "pool: 5"},
                      {"ReadPages", "pool: 5"},
                      {"WritePages", "pool: 5"},
                      {"CopyPages", "pool: 5"},
                      {"CreateSequences", lease + "pool: 5 count: 1"},
                      {"ForkSequences", lease + "parents: 5"},
                      {"InspectSequences", "sequences: 5"},
                      {"Step", "batch { pool: 5 }"},
                      {"BeginUpload", "lease: 5 spec { dtype: 1 shape: [1, 1] }"},
                      {"UploadChunk", "weight: 5"},
                      {"FinishUpload", "weight: 5"},
                      {"Project", "x {} weight: 5"},
                      {"FenceRegion", "region: 5"}};
  for (const auto& [method, request] : lost) {
    EXPECT_THAT(rig_.Try(method, request), Fails(Code::kNotFound, "cache lost")) << method;
  }
  const Cases freed = {{"CloseLease", "lease: 5"},
                       {"DeletePool", "pool: 5"},
                       {"ReleaseSequences", "sequences: 5"},
                       {"ReleaseWeights", "weights: 5"},
                       {"UnregisterRegion", "region: 5"}};
  for (const auto& [method, request] : freed) EXPECT_OK(rig_.Try(method, request));
}

TEST_F(MalformedState, RandomDamageIsAnsweredOrRefused) {
  const auto text = [](auto request, const std::string& fields) {
    MergeText(fields, request);
    return request.SerializeAsString();
  };
  const std::string order = " order { number: 1 }";
  const Cases good = {
      {"Step", step_.SerializeAsString()},
      {"Step", callers_step_.SerializeAsString()},
      {"CreatePool", text(v1::CreatePoolRequest(), Substitute("lease: $0 spec { $1 }", rig_.lease,
                                                              RampPool("SERVER", kGroup)))},
      {"ReadPages", text(v1::ReadPagesRequest(), Substitute("pool: $0 pages: [1, 2]", callers_))},
      {"CopyPages", text(v1::CopyPagesRequest(),
                         Substitute("pool: $0 sources: 1 targets: 2", callers_) + order)},
      {"TruncateSequences", text(v1::TruncateSequencesRequest(),
                                 Substitute("sequences: $0 lengths: 0", sequence_) + order)}};
  std::mt19937 random(1);
  for (int round = 0; round < 6000; ++round) {
    const auto& [method, bytes] = good[round % good.size()];
    ASSERT_THAT(rig_.Send(method, Damaged(bytes, random)).status(), IsAnAnswerOrARefusal());
  }
  ASSERT_OK(rig_.Try("ReleaseSequences", Substitute("sequences: $0", sequence_)));
  EXPECT_EQ(rig_.InspectPool(servers_).free_pages(0), 4);
}

}  // namespace
}  // namespace attnd::test
