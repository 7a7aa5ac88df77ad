#include "tests/rig/caller.h"

#include <cmath>

#include <google/protobuf/text_format.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>

#include "attnd/tensor.h"
#include "attnd/v1/attnd.grpc.pb.h"

namespace attnd::test {
namespace {

absl::Status FromGrpc(const grpc::Status& status, const grpc::ClientContext& context) {
  absl::Status converted(static_cast<Code>(status.error_code()), status.error_message());
  if (context.GetServerTrailingMetadata().contains("attnd-draining")) {
    converted.SetPayload("attnd-draining", {});
  }
  return converted;
}

void Sign(grpc::ClientContext& context, const Login& login) {
  for (const std::string& value : login.authorization) context.AddMetadata("authorization", value);
}

}  // namespace

bool AwaitOperation(grpc::CompletionQueue& queue) {
  void* tag = nullptr;
  bool succeeded = false;
  return queue.Next(&tag, &succeeded) && succeeded;
}

void MergeText(const std::string& text, Message& message) {
  if (!google::protobuf::TextFormat::MergeFromString(text, &message)) {
    throw std::runtime_error("not a " + message.GetTypeName() + ": " + text);
  }
}

v1::DataType WireType(DType dtype) {
  if (dtype == DType::kF32) return v1::DATA_TYPE_F32;
  return dtype == DType::kF16 ? v1::DATA_TYPE_F16 : v1::DATA_TYPE_BF16;
}

std::string Damaged(std::string bytes, std::mt19937& random) {
  for (uint32_t left = 1 + random() % 2; left > 0; --left) {
    bytes[random() % bytes.size()] = static_cast<char>(random() % 2 == 0 ? random() : random() % 8);
  }
  return bytes;
}

struct StepStream::State {
  std::unique_ptr<v1::Attnd::Stub> stub;
  grpc::ClientContext context;
  std::unique_ptr<grpc::ClientReaderWriter<v1::StepRequest, v1::StepResponse>> stream;
};

StepStream::StepStream(const std::shared_ptr<grpc::Channel>& channel, const Login& login)
    : state_(std::make_unique<State>()) {
  Sign(state_->context, login);
  state_->stub = v1::Attnd::NewStub(channel);
  state_->stream = state_->stub->StepStream(&state_->context);
}

StepStream::~StepStream() { Cancel(); }

void StepStream::Send(const v1::StepRequest& request) { state_->stream->Write(request); }

StepResult StepStream::Receive() {
  if (v1::StepResponse response; state_->stream->Read(&response)) return response;
  const absl::Status status = FromGrpc(state_->stream->Finish(), state_->context);
  return status.ok() ? absl::DataLossError("the stream ended with no response") : status;
}

absl::Status StepStream::Close() {
  state_->stream->WritesDone();
  return FromGrpc(state_->stream->Finish(), state_->context);
}

void StepStream::Cancel() { state_->context.TryCancel(); }

Caller::Caller(const std::string& address, Login login) : login_(std::move(login)) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  const auto credentials =
      login_.authority.empty()
          ? grpc::InsecureChannelCredentials()
          : grpc::SslCredentials({login_.authority, login_.own.key, login_.own.certificate});
  channel_ = grpc::CreateCustomChannel(address, credentials, arguments);
}

absl::StatusOr<std::string> Caller::Send(const std::string& method, const std::string& request,
                                         const CallLimits& limits) const {
  const std::string path = method.starts_with('/') ? method : "/attnd.v1.Attnd/" + method;
  const grpc::Slice slice(request);
  grpc::ByteBuffer response;
  grpc::ClientContext context;
  Sign(context, login_);
  context.set_deadline(std::chrono::system_clock::now() + limits.timeout);
  const std::stop_callback cancel(limits.stop, [&] { context.TryCancel(); });
  grpc::CompletionQueue queue;
  grpc::Status status;
  const auto call = grpc::GenericStub(channel_).PrepareUnaryCall(
      &context, path, grpc::ByteBuffer(&slice, 1), &queue);
  call->StartCall();
  call->Finish(&response, &status, nullptr);
  AwaitOperation(queue);
  if (!status.ok()) return FromGrpc(status, context);
  if (!response.Valid()) {
    // The deadline can pass between the arrival of the status and the reading of the message.
    const bool late = std::chrono::system_clock::now() >= context.deadline();
    return absl::Status(late ? Code::kDeadlineExceeded : Code::kDataLoss, "no message came");
  }
  grpc::Slice whole;
  response.DumpToSingleSlice(&whole);
  return std::string(whole.begin(), whole.end());
}

absl::StatusOr<std::string> Caller::SendText(const std::string& method,
                                             const std::string& text) const {
  const auto* service = v1::Tensor::descriptor()->file()->FindServiceByName("Attnd");
  const std::unique_ptr<Message> request(
      google::protobuf::MessageFactory::generated_factory()
          ->GetPrototype(service->FindMethodByName(method)->input_type())
          ->New());
  MergeText(text, *request);
  return Send(method, request->SerializeAsString());
}

void Caller::ExpectRefusals(const std::string& method, const Message& good,
                            const Cases& cases) const {
  for (const auto& [change, words] : cases) {
    const std::unique_ptr<Message> request(good.New());
    request->CopyFrom(good);
    MergeText(change, *request);
    EXPECT_THAT(Send(method, request->SerializeAsString()).status(),
                Fails(Code::kInvalidArgument, words))
        << change;
  }
}

bool Caller::IsServing() const { return Serving().value_or(false); }

uint64_t Caller::OpenLease(double ttl_seconds) const {
  return Get<v1::Lease>("OpenLease", Substitute("ttl_seconds: $0", ttl_seconds)).lease();
}

uint64_t Caller::CreatePool(uint64_t lease, const std::string& spec) const {
  return Get<v1::Pool>("CreatePool", Substitute("lease: $0 spec { $1 }", lease, spec)).pool();
}

v1::Pool Caller::InspectPool(uint64_t pool) const {
  return Get<v1::Pool>("InspectPool", Substitute("pool: $0", pool));
}

uint64_t Caller::CreateSequence(uint64_t lease, uint64_t pool) const {
  const std::string request = Substitute("lease: $0 pool: $1 count: 1", lease, pool);
  return Get<v1::SequenceHandles>("CreateSequences", request).sequences(0);
}

uint64_t Caller::Fork(uint64_t lease, uint64_t parent) const {
  const std::string request = Substitute("lease: $0 parents: $1", lease, parent);
  return Get<v1::SequenceHandles>("ForkSequences", request).sequences(0);
}

absl::Status Caller::Truncate(uint64_t sequence, int64_t length, uint64_t number) const {
  return Try("TruncateSequences", Substitute("sequences: $0 lengths: $1 order { number: $2 }",
                                             sequence, length, number));
}

v1::SequenceState Caller::InspectSequence(uint64_t sequence) const {
  return Get<v1::InspectSequencesResponse>("InspectSequences",
                                           Substitute("sequences: $0", sequence))
      .sequences(0);
}

uint64_t Caller::BeginUpload(uint64_t lease, const std::string& spec,
                             const std::string& rest) const {
  return Get<v1::Weight>("BeginUpload", Substitute("lease: $0 spec { $1 } $2", lease, spec, rest))
      .weight();
}

absl::Status Caller::UploadChunk(uint64_t weight, int64_t offset, const std::string& data) const {
  auto request =
      FromText<v1::UploadChunkRequest>(Substitute("weight: $0 offset: $1", weight, offset));
  request.set_data(data);
  return Send("UploadChunk", request.SerializeAsString()).status();
}

absl::Status Caller::FinishUpload(uint64_t weight, const std::string& all) const {
  uint32_t crc = ~0U;  // Bit by bit, so that it owes nothing to the server's library.
  for (const char byte : all) {
    crc ^= static_cast<uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ (crc % 2 * 0xEDB88320);
  }
  return Try("FinishUpload", Substitute("weight: $0 crc32: $1", weight, ~crc));
}

uint64_t Caller::Upload(uint64_t lease, const std::string& spec, const std::string& data) const {
  const uint64_t weight = BeginUpload(lease, spec);
  absl::Status status = UploadChunk(weight, 0, data);
  status.Update(FinishUpload(weight, data));
  if (!status.ok()) throw std::runtime_error(status.ToString());
  return weight;
}

uint64_t Caller::Upload(uint64_t lease, const reference::Linear& linear) const {
  return Upload(
      lease,
      Substitute("dtype: $0 shape: [$1, $2] bias: $3", v1::DataType_Name(WireType(linear.dtype)),
                 linear.outputs, linear.inputs, !linear.bias.empty()),
      BytesIn(linear.weight) + BytesIn(linear.bias));
}

absl::StatusOr<bool> Caller::Serving() const {
  const absl::StatusOr<std::string> answer = Send("/grpc.health.v1.Health/Check", "");
  if (!answer.ok()) return answer.status();
  return *answer == "\x08\x01";  // status: SERVING
}

std::future<StepResult> Caller::StepLater(const v1::StepRequest& request,
                                          const CallLimits& limits) const {
  return std::async(std::launch::async, [=, this] { return Step(request, limits); });
}

std::string RampPool(const std::string& owner, const std::string& group) {
  return Substitute(
      "owner: PAGE_OWNER_$0 dtype: DATA_TYPE_F32 groups { kv_heads: 1 key_dim: $1 value_dim: $1 $2 "
      "}",
      owner, kRampDim, group);
}

v1::Tensor RampTensor(const std::vector<float>& numbers) {
  std::vector<float> values;
  for (const float number : numbers) values.insert(values.end(), kRampDim, number);
  return client::FromFloats(v1::DATA_TYPE_F32, {std::ssize(numbers), 1, kRampDim}, values);
}

v1::StepRequest RampStep(uint64_t pool, uint64_t sequence, int64_t position,
                         const std::vector<float>& numbers, uint64_t number) {
  auto request = FromText<v1::StepRequest>(Substitute(
      "batch { pool: $0 sequences { sequence: $1 position: $2 appended: $3 queries: 1 } }"
      "options { causal: true } order { number: $4 }",
      pool, sequence, position, numbers.size(), number));
  *request.mutable_q() = RampTensor({0});
  if (!numbers.empty()) *request.mutable_k() = *request.mutable_v() = RampTensor(numbers);
  return request;
}

std::string SparseRampPool(const std::string& owner) {
  return RampPool(owner, "layers: 0 v_in_k: true page_size: 2 pages: 16") +
         Substitute(
             "groups { layers: [1, 2] kv_heads: 1 key_dim: $0 value_dim: $0 page_size: 3 "
             "pages: 16 }",
             kRampDim);
}

v1::StepRequest RampSelect(uint64_t pool, uint64_t sequence, int64_t position,
                           const std::vector<float>& numbers, uint64_t number, int64_t count) {
  v1::StepRequest request = RampStep(pool, sequence, position, numbers, number);
  request.clear_v();
  *request.mutable_q() = RampTensor({1});
  request.mutable_select()->set_count(count);
  *request.mutable_select()->mutable_weights() =
      client::FromFloats(v1::DATA_TYPE_F32, {1, 1}, std::vector{1.0F});
  return request;
}

std::vector<float> MeansOf(const StepResult& result) {
  const std::vector<float> out = client::ToFloats(result.value().out());
  std::vector<float> means;
  for (size_t i = 0; i < out.size(); i += kRampDim)
    means.push_back(std::round(out[i] * 1000) / 1000);
  return means;
}

}  // namespace attnd::test
