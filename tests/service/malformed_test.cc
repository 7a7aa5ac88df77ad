// Every malformed request gets INVALID_ARGUMENT with the field's name, and harms no later call.
#include <cmath>
#include <future>
#include <list>

#include <gmock/gmock.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>

#include "attnd/tensor.h"
#include "tests/support/process.h"
#include "tests/support/samples.h"

namespace attnd::test {
namespace {

using namespace std::string_literals;
using testing::HasSubstr;

constexpr int64_t kHuge = std::numeric_limits<int64_t>::max();

class Malformed : public testing::Test {
 protected:
  // Goes round the client library, which would split or refuse some of these itself.
  grpc::Status Send(const std::string& method, const std::string& bytes) {
    const grpc::Slice slice(bytes);
    const grpc::ByteBuffer request(&slice, 1);
    grpc::ByteBuffer response;
    grpc::ClientContext context;
    std::promise<grpc::Status> result;
    stub_.UnaryCall(&context, "/attnd.v1.Attnd/" + method, {}, &request, &response,
                    [&](const grpc::Status& status) { result.set_value(status); });
    return result.get_future().get();
  }

  void ExpectRefused(const std::string& method, const std::string& bytes,
                     const std::string& words) {
    const grpc::Status status = Send(method, bytes);
    EXPECT_EQ(status.error_code(), grpc::INVALID_ARGUMENT) << words;
    EXPECT_THAT(status.error_message(), HasSubstr(words));
    EXPECT_OK(AttendAndCompare(client_, sample_)) << "after " << words;
  }

  // Returns a good request to spoil. The next call, or the end of the test, sends it.
  v1::AttendRequest& Refuses(const std::string& words) {
    TearDown();
    words_ = words;
    return request_ = ToRequest(sample_);
  }

  void TearDown() override {
    if (!words_.empty()) ExpectRefused("Attend", request_.SerializeAsString(), words_);
  }

  std::string Good() const { return ToRequest(sample_).SerializeAsString(); }

 private:
  ServerProcess server_;
  client::Client client_{server_.address()};
  grpc::GenericStub stub_{
      grpc::CreateChannel(server_.address(), grpc::InsecureChannelCredentials())};
  Sample sample_{MakeProblem(DType::kF32, 8, {{3, 5}, {2, 2}}, 4, 2), 0};
  v1::AttendRequest request_;
  std::string words_;
};

v1::Tensor Zeros(int64_t tokens, int64_t heads, int64_t dim) {
  return client::MakeTensor(v1::DATA_TYPE_F32, {tokens, heads, dim},
                            std::string(tokens * heads * dim * 4, 0));
}

TEST_F(Malformed, Tensors) {
  Refuses("q is missing").Clear();
  Refuses("k is missing").clear_k();
  Refuses("v is missing").clear_v();
  Refuses("q.dtype is DATA_TYPE_UNSPECIFIED").mutable_q()->clear_dtype();
  Refuses("q.dtype is DATA_TYPE_BOOL").mutable_q()->set_dtype(v1::DATA_TYPE_BOOL);
  Refuses("k.dtype is 77").mutable_k()->set_dtype(static_cast<v1::DataType>(77));
  Refuses("v.dtype is DATA_TYPE_F16, but q's").mutable_v()->set_dtype(v1::DATA_TYPE_F16);
  Refuses("q.shape has 4 dimensions").mutable_q()->add_shape(1);
  Refuses("k.shape has 0 dimensions").mutable_k()->clear_shape();
  Refuses("q.shape[0] (tokens) is -1").mutable_q()->set_shape(0, -1);
  Refuses("q.shape[0] (tokens) is 9223").mutable_q()->set_shape(0, kHuge);
  Refuses("k.shape[1] (heads) is 0").mutable_k()->set_shape(1, 0);
  Refuses("q.shape[1] (heads) is 4097").mutable_q()->set_shape(1, 4097);
  Refuses("v.shape[2] (head size) is 0").mutable_v()->set_shape(2, 0);
  Refuses("q.shape[2] (head size) is 577").mutable_q()->set_shape(2, 577);
  Refuses("q.data has 639 bytes").mutable_q()->mutable_data()->pop_back();
  Refuses("k.data has 449 bytes").mutable_k()->mutable_data()->push_back(0);
  Refuses("v.data has 0 bytes").mutable_v()->clear_data();
  *Refuses("k has 3 heads, which does not divide q's 4").mutable_k() = Zeros(7, 3, 8);
  *Refuses("k has head size 9, but q has 8").mutable_k() = Zeros(7, 2, 9);
  *Refuses("v has 6 tokens, but k has 7").mutable_v() = Zeros(6, 2, 8);
  *Refuses("v has 1 heads, but k has 2").mutable_v() = Zeros(7, 1, 8);
  Refuses("v_dim_in_k is 0").set_v_dim_in_k(0);
  Refuses("v_dim_in_k is 9").set_v_dim_in_k(9);
}

TEST_F(Malformed, Sequences) {
  Refuses("sequences[1].queries is -1").mutable_sequences(1)->set_queries(-1);
  Refuses("sequences[0].keys is -1").mutable_sequences(0)->set_keys(-1);
  Refuses("sequences[1].keys is 9223").mutable_sequences(1)->set_keys(kHuge);
  Refuses("sequences[1].queries is 4294967298").mutable_sequences(1)->set_queries((1LL << 32) + 2);
  Refuses("sequences have 6 queries, but q has 5").mutable_sequences(0)->set_queries(4);
  Refuses("sequences have 6 keys, but k has 7").mutable_sequences(0)->set_keys(4);
  Refuses("sequences[0].query_position").mutable_sequences(0)->set_query_position(-kHuge);
  Refuses("sequences[0].key_position").mutable_sequences(0)->set_key_position(kHuge);
  const auto mask = [&](const std::string& words) -> v1::Tensor& {
    return *Refuses("sequences[1].mask" + words).mutable_sequences(1)->mutable_mask();
  };
  mask(".dtype") = client::MakeTensor(v1::DATA_TYPE_F32, {2, 2}, std::string(16, 0));
  mask(".shape has 1") = client::MakeTensor(v1::DATA_TYPE_BOOL, {4}, "1111");
  mask(".shape[0] (queries) is 1") = client::MakeTensor(v1::DATA_TYPE_BOOL, {1, 2}, "11");
  mask(".shape[1] (keys) is 3") = client::MakeTensor(v1::DATA_TYPE_BOOL, {2, 3}, "111111");
  mask(".data has 3") = client::MakeTensor(v1::DATA_TYPE_BOOL, {2, 2}, "111");
  v1::AttendRequest& many = Refuses("sequences has 65538 entries");
  for (int i = 0; i < 1 << 16; ++i) many.add_sequences();
}

TEST_F(Malformed, OptionsAndPlacement) {
  const auto options = [&](const std::string& words) {
    return Refuses("options." + words).mutable_options();
  };
  options("window_left is -1")->set_window_left(-1);
  options("window_right is -1")->set_window_right(-1);
  options("chunk is 0")->set_chunk(0);
  options("scale is nan")->set_scale(NAN);
  options("scale is inf")->set_scale(INFINITY);
  for (const float softcap : {0.0F, -1.0F, NAN, INFINITY})
    options("softcap is")->set_softcap(softcap);
  options("sinks has 1 entries, but q has 4")->add_sinks(0);
  options("alibi_slopes has 1 entries")->add_alibi_slopes(0);
  options("sinks[0] is inf")->mutable_sinks()->Resize(4, INFINITY);
  options("sinks[0] is nan")->mutable_sinks()->Resize(4, NAN);
  options("alibi_slopes[0] is -inf")->mutable_alibi_slopes()->Resize(4, -INFINITY);
  options("precision is 9")->set_precision(static_cast<v1::Precision>(9));
  const auto placement = [&](const std::string& words) {
    return Refuses("placement." + words).mutable_placement();
  };
  placement("mapping is -3")->set_mapping(static_cast<v1::Mapping>(-3));
  placement("device is \"tpu\", but must be one of: cpu")->set_device("tpu");
  placement("kernel is \"fast\"")->set_kernel("fast");
  placement("kernel must be at most 256 bytes")->set_kernel(std::string(100'000, 'x'));
}

TEST_F(Malformed, Encoding) {
  ExpectRefused("Attend", Good().substr(0, 100), "q is cut short");
  ExpectRefused("Attend", "\0\0\0"s, "the request is not a valid attnd.v1.AttendRequest");
  ExpectRefused("Attend", "\x08\x01", "q is not encoded as message");
  ExpectRefused("Attend", "\x0a\xff\xff\xff\xff\x0f", "q is cut short");
  ExpectRefused("Attend", Good() + "\x32\x02\x78\x01", "options has field number 15");
  ExpectRefused("Attend", Good() + "\x3a\x03\x0a\x01\xff", "placement.device must be");
  ExpectRefused("GetStatus", "\x08\x01", "the request has field number 1");
  std::string empty_sequences;
  for (int i = 0; i < 3'000'000; ++i) empty_sequences += "\x2a\0"s;
  ExpectRefused("Attend", empty_sequences, "sequences[2097152] takes the request past its limit");
}

TEST_F(Malformed, RandomDamageIsAnsweredOrRefused) {
  std::mt19937 random(1);
  v1::AttendRequest small;
  *small.mutable_q() = *small.mutable_k() = *small.mutable_v() = Zeros(2, 1, 1);
  small.add_sequences()->set_queries(2);
  small.mutable_sequences(0)->set_keys(2);
  *small.mutable_sequences(0)->mutable_mask() =
      client::MakeTensor(v1::DATA_TYPE_BOOL, {2, 1}, "11");
  small.mutable_options()->set_chunk(3);
  small.mutable_options()->add_sinks(1);
  for (int round = 0; round < 2000; ++round) {
    std::string bytes = small.SerializeAsString();
    for (int i = 0; i <= round % 2; ++i)
      bytes[random() % bytes.size()] = static_cast<char>(random());
    EXPECT_THAT(Send("Attend", bytes).error_code(),
                testing::AnyOf(grpc::OK, grpc::INVALID_ARGUMENT));
  }
}

TEST_F(Malformed, ExplainPlan) {
  v1::ExplainPlanRequest good;
  good.set_dtype(v1::DATA_TYPE_BF16);
  good.set_q_heads(4096);
  good.set_kv_heads(2);
  good.set_key_dim(8);
  good.set_value_dim(8);
  good.add_sequences()->set_queries(4);
  EXPECT_TRUE(Send("ExplainPlan", good.SerializeAsString()).ok());
  std::list<std::pair<std::string, v1::ExplainPlanRequest>> cases;
  const auto refuses = [&](const char* words) -> auto& {
    return cases.emplace_back(words, good).second;
  };
  refuses("dtype is").clear_dtype();
  refuses("q_heads is 0").clear_q_heads();
  refuses("kv_heads is 3").set_kv_heads(3);
  refuses("key_dim is 600").set_key_dim(600);
  refuses("value_dim is -1").set_value_dim(-1);
  refuses("sequences is empty").clear_sequences();
  refuses("sequences[0].keys").mutable_sequences(0)->set_keys(kHuge);
  refuses("topology is \"tpu\", but must be one of: mi300x").set_topology("tpu");
  for (const auto& [words, request] : cases) {
    ExpectRefused("ExplainPlan", request.SerializeAsString(), words);
  }
  good.mutable_sequences(0)->set_queries(1 << 30);
  EXPECT_EQ(Send("ExplainPlan", good.SerializeAsString()).error_code(), grpc::RESOURCE_EXHAUSTED);
}

}  // namespace
}  // namespace attnd::test
