// Prints the median seconds of a gRPC call that only moves bytes, over loopback:
//   attnd_grpc_exchange REQUEST_BYTES RESPONSE_BYTES REPEATS
// Both ends are gRPC C++ on its generic API. Neither encodes, parses or copies a message.
#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <future>
#include <iostream>
#include <limits>
#include <string>
#include <vector>

#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>
#include <malloc.h>

#include "absl/strings/numbers.h"

namespace {

constexpr int kWarmUps = 3;
constexpr int kMost = std::numeric_limits<int>::max();

// The window takes a whole message, and frames and reads are large.
const std::vector<std::pair<const char*, int>> kSettings = {
    {GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, kMost},
    {GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, 256 << 20},
    {GRPC_ARG_HTTP2_MAX_FRAME_SIZE, 4 << 20},
    {GRPC_ARG_HTTP2_WRITE_BUFFER_SIZE, 4 << 20},
    {GRPC_ARG_TCP_READ_CHUNK_SIZE, 1 << 20},
    {GRPC_ARG_TCP_MAX_READ_CHUNK_SIZE, 4 << 20},
    {GRPC_ARG_ENABLE_HTTP_PROXY, 0}};

grpc::ByteBuffer Message(int bytes) {
  const grpc::Slice slice(std::string(bytes, 'x'));
  return {&slice, 1};
}

class Answer final : public grpc::ServerGenericBidiReactor {
 public:
  explicit Answer(const grpc::ByteBuffer& response) : response_(response) { StartRead(&request_); }

 private:
  void OnReadDone(bool ok) override {
    ok ? StartWriteAndFinish(&response_, {}, grpc::Status::OK) : Finish(grpc::Status::CANCELLED);
  }
  void OnDone() override { delete this; }

  grpc::ByteBuffer request_;
  const grpc::ByteBuffer& response_;
};

class Service final : public grpc::CallbackGenericService {
 public:
  explicit Service(int response_bytes) : response_(Message(response_bytes)) {}

 private:
  grpc::ServerGenericBidiReactor* CreateReactor(
      grpc::GenericCallbackServerContext* /*context*/) override {
    return new Answer(response_);
  }

  const grpc::ByteBuffer response_;
};

// Returns the bytes of the response, or -1.
int64_t Exchange(grpc::GenericStub& stub, const grpc::ByteBuffer& request) {
  grpc::ClientContext context;
  grpc::ByteBuffer response;
  std::promise<bool> ended;
  stub.UnaryCall(&context, "/bench.Bytes/Exchange", {}, &request, &response,
                 [&](const grpc::Status& status) { ended.set_value(status.ok()); });
  return ended.get_future().get() ? static_cast<int64_t>(response.Length()) : -1;
}

}  // namespace

int main(int argc, char** argv) {
  int request_bytes = 0;
  int response_bytes = 0;
  int repeats = 0;
  if (argc != 4 || !absl::SimpleAtoi(argv[1], &request_bytes) ||
      !absl::SimpleAtoi(argv[2], &response_bytes) || !absl::SimpleAtoi(argv[3], &repeats) ||
      std::min({request_bytes, response_bytes, repeats}) < 1) {
    std::cerr << "usage: attnd_grpc_exchange REQUEST_BYTES RESPONSE_BYTES REPEATS\n";
    return 2;
  }
  // gRPC reads into memory from malloc. One arena that keeps all it has spares it fresh pages.
  mallopt(M_ARENA_MAX, 1);
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, kMost);

  Service service(response_bytes);
  grpc::ServerBuilder builder;
  grpc::ChannelArguments arguments;
  for (const auto& [name, value] : kSettings) {
    builder.AddChannelArgument(name, value);
    arguments.SetInt(name, value);
  }
  int port = 0;
  builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port);
  builder.RegisterCallbackGenericService(&service);
  const std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  grpc::GenericStub stub(grpc::CreateCustomChannel("127.0.0.1:" + std::to_string(port),
                                                   grpc::InsecureChannelCredentials(), arguments));

  const grpc::ByteBuffer request = Message(request_bytes);
  std::vector<double> seconds;
  for (int i = -kWarmUps; i < repeats; ++i) {
    const auto start = std::chrono::steady_clock::now();
    if (Exchange(stub, request) != response_bytes) {
      std::cerr << "the exchange has failed\n";
      return 1;
    }
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    if (i >= 0) seconds.push_back(took.count());
  }
  std::ranges::sort(seconds);
  std::cout << seconds[seconds.size() / 2] << "\n" << std::flush;
  std::_Exit(0);  // gRPC can take ten seconds to shut down.
}
