// Calls that a CPU server accepts. Handle 1 is a lease, 2 a region, and those that calls make
// follow.
#include <algorithm>

#include <google/protobuf/text_format.h>
#include <zlib.h>

#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "tests/fuzz/calls.h"
#include "tests/fuzz/target.h"

namespace attnd::fuzz {
namespace {

// Each call is its method, a space, and its request in the text format, and ends with a semicolon.
// Tensors may leave out their data, and `#` stands for "dtype: DATA_TYPE_".
std::string Seed(const std::string& text) {
  std::vector<Call> calls;
  for (const absl::string_view each : absl::StrSplit(text, ';', absl::SkipWhitespace())) {
    const std::pair<std::string, std::string> parts =
        absl::StrSplit(absl::StripAsciiWhitespace(each), absl::MaxSplits(' ', 1));
    Call& call = calls.emplace_back();
    while (call.name() != parts.first) ++call.method;
    const std::unique_ptr<Message> request = call.Request();
    Require(google::protobuf::TextFormat::ParseFromString(
                absl::StrReplaceAll(parts.second, {{"#", "dtype: DATA_TYPE_"}}), request.get()),
            "a seed parses", parts.second);
    FitTensors(*request);
    call.bytes = request->SerializeAsString();
  }
  return Encode(calls);
}

std::string Upload(int handle, const std::string& spec, int bytes) {
  const std::string data(bytes, '<');
  return absl::StrCat("BeginUpload lease: 1 spec {", spec, "}; UploadChunk weight: ", handle,
                      " data: '", data, "'; FinishUpload weight: ", handle,
                      " crc32: ", crc32(0, reinterpret_cast<const Bytef*>(data.data()), bytes),
                      ";");
}

std::vector<std::string> Stateless() {
  return {"GetStatus;",
          R"(Attend q {#F32 shape: [3, 4, 5]} k {#F32 shape: [7, 2, 5]} v {#F32 shape: [7, 2, 6]}
               options {causal: true};)",
          R"(Attend q {#BF16 shape: [12, 2, 8]} k {#BF16 shape: [20, 1, 8]} v_dim_in_k: 4
               sequences {queries: 11 keys: 15 mask {#BOOL shape: [11, 3]}}
               sequences {queries: 1 keys: 5 query_position: 9 key_position: 6}
               options {scale: 0.5 window_left: 7 window_right: 1 chunk: 16 softcap: 30
                        alibi_slopes: [0.5, 1] sinks: [0, -1] batch_invariant: true}
               placement {device: 'cpu' mapping: MAPPING_HEAD_FIRST};)",
          R"(Attend q {#F16 shape: [1, 2, 4] slice {region: 2}} k {#F16 shape: [300, 1, 4]}
               v {#F16 shape: [300, 1, 3] slice {region: 2 offset: 1024}}
               regions {out {region: 2 offset: 64 size: 12} lse {region: 2 offset: 128 size: 8}};
             FenceRegion region: 2 generation: 1; UnregisterRegion region: 2;)",
          R"(Attend q {#BF16 shape: [5, 4, 8]} k {#BF16 shape: [20, 2, 8]} v_dim_in_k: 4
               sequences {queries: 3 keys: 15} sequences {queries: 2 keys: 5 key_position: 1}
               indices {#I32 shape: [5, 2, 3]} bias {#BF16 shape: [2, 1, 3, 15]}
               options {index_block: 4 causal: true};)",
          R"(ExplainPlan topology: 'mi300x' #BF16 q_heads: 8 kv_heads: 2 key_dim: 128 value_dim: 64
               sequences {queries: 300 keys: 500} options {causal: true};)",
          R"(ExplainPlan #F32 q_heads: 4 kv_heads: 4 key_dim: 16 value_dim: 16
               sequences {queries: 1 keys: 3000} sequences {queries: 2 keys: 7};)",
          R"(Tune batch {#F16 q_heads: 2 kv_heads: 1 key_dim: 8 value_dim: 8
                         sequences {queries: 1 keys: 64}} page_size: 16 kv_dtype: DATA_TYPE_FP8;
             Tune projection {#BF16 tokens: 3 inputs: 5 outputs: 7};)",
          R"(ExplainProjection topology: 'h100' #F16 tokens: 900 inputs: 512 outputs: 300 tile: 64
               cache_bytes: 65536;
             ExplainProjection #F32 tokens: 3 inputs: 5 outputs: 7;)",
          R"(Project x {#F16 shape: [19, 5]} inline_weight {#F16 shape: [7, 5]}
               bias {#F16 shape: [7]} options {stationary: STATIONARY_WEIGHT};)"};
}

std::vector<std::string> Stateful() {
  return {R"(OpenLease ttl_seconds: 600; RenewLease lease: 3; CloseLease lease: 3;)",
          Upload(3, "#BF16 shape: [6, 4] bias: true", 60) +
              R"(Project x {#BF16 shape: [3, 4]} weight: 3 regions {out {region: 2 size: 36}};
             ReleaseWeights weights: 3;)",
          R"(CreatePool lease: 1 request_id: 1 spec {owner: PAGE_OWNER_CALLER #INT8
           groups {layers: [0, 9] kv_heads: 1 key_dim: 5 value_dim: 3 page_size: 4 pages: 6
                   key_scales: [0.5, 2] value_scales: [1, 1]}};
         WritePages pool: 3 pages: [1, 0] k {#INT8 shape: [8, 1, 5]} v {#INT8 shape: [8, 1, 3]}
           order {number: 1};
         CopyPages pool: 3 sources: 1 targets: 2 order {number: 2};
         ReadPages pool: 3 layer: 9 pages: [2, 2]; InspectPool pool: 3; DeletePool pool: 3;)",
          R"(CreatePool lease: 1 spec {owner: PAGE_OWNER_CALLER #FP8
           groups {layers: 0 kv_heads: 2 key_dim: 6 value_dim: 5 v_in_k: true page_size: 3 pages: 8}};
         Step batch {pool: 3 sequences {queries: 1 keys: 7} sequences {queries: 1 keys: 9}
                     tables {block_table {#I32 shape: [2, 3]} slots {#I64 shape: [1]}}}
           q {#F16 shape: [2, 4, 6]} k {#F16 shape: [1, 2, 6]} order {number: 1 writer: 7}
           want_lse: true;)",
          R"(CreatePool lease: 1 spec {owner: PAGE_OWNER_CALLER #F32
           groups {layers: 0 kv_heads: 2 key_dim: 5 value_dim: 3 page_size: 3 pages: 3 #INT8}
           groups {layers: 1 kv_heads: 1 key_dim: 576 value_dim: 512 v_in_k: true page_size: 2
                   pages: 2 #FP8 mla_record: true}};
         WritePages pool: 3 pages: 1 k {#INT8 shape: [3, 2, 5]} v {#INT8 shape: [3, 2, 3]}
           k_scales {#F32 shape: [3, 2]} v_scales {#F32 shape: [3, 2]} order {number: 1};
         WritePages pool: 3 layer: 1 pages: 0 k {#FP8 shape: [2, 1, 656]} order {number: 2};
         CopyPages pool: 3 sources: 1 targets: 2 order {number: 3}; ReadPages pool: 3 pages: 2;
         Step batch {pool: 3 sequences {queries: 1 keys: 2}
                     tables {group: 1 block_table {#I32 shape: [1, 1]} slots {#I32 shape: [1]}}}
           layer: 1 q {#BF16 shape: [1, 1, 576]} k {#BF16 shape: [1, 1, 576]}
           indices {#I32 shape: [1, 2] slice {region: 2}} order {number: 4};)",
          // Both forms of Select, and a selection that is kept, which takes a stream.
          R"(CreatePool lease: 1 spec {owner: PAGE_OWNER_SERVER #F16
           groups {layers: 0 kv_heads: 1 key_dim: 4 value_dim: 4 v_in_k: true page_size: 2 pages: 8
                   #FP8}
           groups {layers: 1 kv_heads: 2 key_dim: 4 value_dim: 4 page_size: 3 pages: 8
                   window_left: 5}};
         CreateSequences lease: 1 pool: 3 count: 1;
         StepStream batch {pool: 3 sequences {sequence: 4 queries: 9}} q {#F16 shape: [9, 2, 4]}
           k {#F16 shape: [9, 1, 4]} select {count: 2 block: 3 local_blocks: 1 keep: true}
           order {number: 1};
         StepStream layer: 1 q {#F16 shape: [9, 2, 4]} k {#F16 shape: [9, 2, 4]}
           v {#F16 shape: [9, 2, 4]} use_selection: true bias {#F32 shape: [2, 9, 9]}
           order {number: 2};
         Step batch {pool: 3 sequences {sequence: 4 queries: 1 position: 9}}
           q {#F16 shape: [1, 3, 4]} k {#F16 shape: [1, 1, 4]} options {causal: true}
           select {count: 5 weights {#F32 shape: [1, 3]}} regions {out {region: 2 size: 20}}
           order {number: 3};)",
          Upload(3, "#BF16 shape: [2, 3, 4] table: true", 48),
          // Keys that are shared, and enough to be cut in parts.
          R"(CreatePool lease: 1 spec {owner: PAGE_OWNER_CALLER #BF16
           groups {layers: 0 kv_heads: 1 key_dim: 4 value_dim: 4 page_size: 512 pages: 1}};
         Step batch {pool: 3 sequences {queries: 1 keys: 2100} sequences {queries: 2 keys: 1030}
                     tables {block_table {#I64 shape: [2, 5]}}} q {#BF16 shape: [3, 1, 4]};)",
          R"(CreatePool lease: 1 spec {owner: PAGE_OWNER_SERVER #F32
           groups {layers: 0 kv_heads: 1 key_dim: 4 value_dim: 4 page_size: 2 pages: 16
                   window_left: 3 rewind_tokens: 1}};
         CreateSequences lease: 1 pool: 3 count: 1 request_id: 1;
         Step batch {pool: 3 sequences {sequence: 4 queries: 9}} q {#F32 shape: [9, 2, 4]}
           k {#F32 shape: [9, 1, 4]} v {#F32 shape: [9, 1, 4]} order {number: 1};
         ForkSequences lease: 1 parents: 4;
         Step batch {pool: 3 sequences {sequence: 4 queries: 1 position: 9}
                     sequences {sequence: 5 queries: 1 position: 9 mask {#BOOL shape: [1, 7]}}}
           q {#F32 shape: [2, 2, 4]} k {#F32 shape: [2, 1, 4]} v {#F32 shape: [2, 1, 4]}
           options {causal: true} order {number: 2};
         TruncateSequences sequences: 5 lengths: 8 order {number: 3};
         InspectSequences sequences: [4, 5]; ReleaseSequences sequences: 4;)",
          Upload(3, "#F16 shape: [16, 5]", 160) + Upload(4, "#F16 shape: [5, 8]", 80) +
              Upload(5, "#F32 shape: [4] table: true", 16) +
              Upload(6, "#F32 shape: [7, 2] table: true", 56) +
              R"(CreatePool lease: 1 spec {owner: PAGE_OWNER_SERVER #F16
               groups {layers: 0 kv_heads: 1 key_dim: 4 value_dim: 4 page_size: 2 pages: 6}};
             CreateSequences lease: 1 pool: 7 count: 1;
             Step batch {pool: 7 sequences {sequence: 8 queries: 3} positions {#I32 shape: [3]}}
               fused {hidden {#F16 shape: [3, 5]} qkv_weight: 3 out_weight: 4 q_norm: 5 k_norm: 5
                      norm_epsilon: 1e-6 rotary: 6} indices {#I32 shape: [3, 2]} bias {#F16 shape: [3]}
               order {number: 1};)",
          Upload(3, "#F16 shape: [9, 5]", 90) + Upload(4, "#F16 shape: [5, 6]", 60) +
              Upload(5, "#F16 shape: [10, 3]", 60) +
              Upload(6, "#F16 shape: [2, 4, 3] table: true", 48) +
              Upload(7, "#F16 shape: [2, 3, 4] table: true", 48) +
              Upload(8, "#F32 shape: [4] table: true", 16) +
              Upload(9, "#F32 shape: [7, 2] table: true", 56) +
              R"(CreatePool lease: 1 spec {owner: PAGE_OWNER_SERVER #F16
               groups {layers: 0 kv_heads: 1 key_dim: 6 value_dim: 4 v_in_k: true page_size: 2
                       pages: 6}};
             CreateSequences lease: 1 pool: 10 count: 1;
             Step batch {pool: 10 sequences {sequence: 11 queries: 3}} options {scale: 0.5}
               fused {hidden {#F16 shape: [3, 5]} qkv_weight: 3 out_weight: 4 k_norm: 8 rotary: 9
                      latent {q_weight: 5 k_up: 6 v_up: 7}} order {number: 1};)"};
}

}  // namespace

std::vector<std::string> Seeds() {
  std::vector<std::string> seeds;
  for (const auto& texts : {Stateless(), Stateful()}) {
    std::ranges::transform(texts, std::back_inserter(seeds), Seed);
  }
  return seeds;
}

}  // namespace attnd::fuzz
