// Calls a server with no client library in between, so that nothing is numbered, retried or split.
#pragma once

#include <chrono>
#include <future>
#include <memory>
#include <random>
#include <stop_token>
#include <string>
#include <vector>

#include <gmock/gmock.h>

#include "absl/status/statusor.h"
#include "absl/strings/substitute.h"
#include "attnd/v1/attnd.pb.h"
#include "kernels/reference/projection.h"
#include "tests/support/certificates.h"

namespace grpc {
class Channel;
class CompletionQueue;
}  // namespace grpc

namespace attnd::test {

using absl::Substitute;
using Code = absl::StatusCode;
using Message = google::protobuf::Message;
using StepResult = absl::StatusOr<v1::StepResponse>;

// Waits for the one operation that is pending on `queue`, and returns whether it succeeded.
bool AwaitOperation(grpc::CompletionQueue& queue);

// These throw on text that does not parse.
void MergeText(const std::string& text, Message& message);
template <typename T>
T FromText(const std::string& text) {
  T message;
  MergeText(text, message);
  return message;
}

// Matches a Status.
MATCHER_P2(Fails, code, words, "") {
  return arg.code() == code && std::string(arg.message()).find(words) != std::string::npos;
}

// What to merge into a good request, and the words that the refusal must have.
using Cases = std::vector<std::pair<std::string, std::string>>;

template <typename T>
std::string BytesIn(const std::vector<T>& elements) {
  return {reinterpret_cast<const char*>(elements.data()), elements.size() * sizeof(T)};
}
v1::DataType WireType(DType dtype);

// Changes one or two bytes.
std::string Damaged(std::string bytes, std::mt19937& random);
// Matches the codes that a client's mistake may cause, and OK.
MATCHER(IsAnAnswerOrARefusal, "") {
  return testing::Value(
      arg.code(), testing::AnyOf(Code::kOk, Code::kInvalidArgument, Code::kNotFound, Code::kAborted,
                                 Code::kFailedPrecondition, Code::kResourceExhausted));
}

struct CallLimits {
  std::chrono::microseconds timeout = std::chrono::minutes(2);
  std::stop_token stop;
};

struct Login {
  static Login Bearer(const std::string& token) { return {{"Bearer " + token}}; }

  std::vector<std::string> authorization;  // A header for each.
  std::string authority;                   // The server's, or empty for no TLS.
  KeyPair own;
};

// The trailer `attnd-draining` is a payload of the status, here and in Caller.
class StepStream {
 public:
  StepStream(const std::shared_ptr<grpc::Channel>& channel, const Login& login);
  ~StepStream();

  void Send(const v1::StepRequest& request);
  // The next response, or the status that has ended the stream.
  StepResult Receive();
  StepResult Step(const v1::StepRequest& request) {
    Send(request);
    return Receive();
  }
  absl::Status Close();
  void Cancel();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// The methods that return no status throw when a call fails.
class Caller {
 public:
  explicit Caller(const std::string& address, Login login = {});

  // A method of another service is given by its whole path.
  absl::StatusOr<std::string> Send(const std::string& method, const std::string& request,
                                   const CallLimits& limits = {}) const;
  // The request is in protobuf's text format.
  absl::StatusOr<std::string> SendText(const std::string& method, const std::string& text) const;
  absl::Status Try(const std::string& method, const std::string& text) const {
    return SendText(method, text).status();
  }
  template <typename Response>
  Response Get(const std::string& method, const std::string& text) const {
    return Decode<Response>(SendText(method, text)).value();
  }
  template <typename Response>
  absl::StatusOr<Response> Call(const std::string& method, const Message& request,
                                const CallLimits& limits = {}) const {
    return Decode<Response>(Send(method, request.SerializeAsString(), limits));
  }
  // Expects INVALID_ARGUMENT for `good` with each case merged in.
  void ExpectRefusals(const std::string& method, const Message& good, const Cases& cases) const;

  // What gRPC's health service says of the server.
  bool IsServing() const;
  uint64_t OpenLease(double ttl_seconds = 600) const;
  uint64_t CreatePool(uint64_t lease, const std::string& spec) const;
  v1::Pool InspectPool(uint64_t pool) const;
  uint64_t CreateSequence(uint64_t lease, uint64_t pool) const;
  uint64_t Fork(uint64_t lease, uint64_t parent) const;
  absl::Status Truncate(uint64_t sequence, int64_t length, uint64_t number) const;
  v1::SequenceState InspectSequence(uint64_t sequence) const;
  // `spec` is a WeightSpec, and `rest` has the request's other fields.
  uint64_t BeginUpload(uint64_t lease, const std::string& spec, const std::string& rest = "") const;
  absl::Status UploadChunk(uint64_t weight, int64_t offset, const std::string& data) const;
  // With the checksum of `all`.
  absl::Status FinishUpload(uint64_t weight, const std::string& all) const;
  uint64_t Upload(uint64_t lease, const std::string& spec, const std::string& data) const;
  uint64_t Upload(uint64_t lease, const reference::Linear& linear) const;
  // Through gRPC's health service, or the reason for no answer.
  absl::StatusOr<bool> Serving() const;
  v1::GetStatusResponse GetStatus() const { return Get<v1::GetStatusResponse>("GetStatus", ""); }

  StepResult Step(const v1::StepRequest& request, const CallLimits& limits = {}) const {
    return Call<v1::StepResponse>("Step", request, limits);
  }
  std::future<StepResult> StepLater(const v1::StepRequest& request,
                                    const CallLimits& limits = {}) const;
  StepStream OpenStream() const { return {channel_, login_}; }
  const std::shared_ptr<grpc::Channel>& channel() const { return channel_; }

 private:
  template <typename Response>
  static absl::StatusOr<Response> Decode(const absl::StatusOr<std::string>& bytes) {
    if (!bytes.ok()) return bytes.status();
    Response response;
    if (response.ParseFromString(*bytes)) return response;
    return absl::DataLossError("the response does not parse");
  }

  Login login_;
  std::shared_ptr<grpc::Channel> channel_;
};

// Small pools in which an answer can be worked out by hand: f32, one head of size 4. Queries are 0
// and a token's value is one number throughout, so out is the mean of the visible numbers.
inline constexpr int kRampDim = 4;

// `owner` is SERVER or CALLER. `group` has the group's other fields.
std::string RampPool(const std::string& owner, const std::string& group);
v1::Tensor RampTensor(const std::vector<float>& numbers);
// Appends `numbers` to one sequence in the server's pool, with one causal query at the last.
v1::StepRequest RampStep(uint64_t pool, uint64_t sequence, int64_t position,
                         const std::vector<float>& numbers, uint64_t number);
// A pool of the same kind whose layer 0 holds index keys, and whose layers 1 and 2 hold K and V.
std::string SparseRampPool(const std::string& owner);
// As RampStep, but it lists the `count` keys of layer 0 that have the highest positive numbers.
v1::StepRequest RampSelect(uint64_t pool, uint64_t sequence, int64_t position,
                           const std::vector<float>& numbers, uint64_t number, int64_t count);
// The first element of each row of out, rounded to three decimals. Throws if the step failed.
std::vector<float> MeansOf(const StepResult& result);

}  // namespace attnd::test
