// Attends two tokens on the server that argv[1] names, and prints the result.
#include <iostream>
#include <vector>

#include <attnd/client.h>
#include <attnd/tensor.h>

int main(int argc, char** argv) {
  using attnd::client::FromFloats;
  constexpr auto kF32 = attnd::v1::DATA_TYPE_F32;

  attnd::v1::AttendRequest request;
  *request.mutable_q() = FromFloats(kF32, {2, 1, 1}, std::vector<float>{0, 0});
  *request.mutable_k() = FromFloats(kF32, {2, 1, 1}, std::vector<float>{1, 1});
  *request.mutable_v() = FromFloats(kF32, {2, 1, 1}, std::vector<float>{2, 4});
  request.mutable_options()->set_causal(true);

  const attnd::client::Client client(argc > 1 ? argv[1] : "127.0.0.1:50051");
  const auto response = client.Attend(request, {.timeout = absl::Seconds(30)});
  if (!response.ok()) {
    std::cerr << response.status() << "\n";
    return 1;
  }
  const std::vector<float> out = attnd::client::ToFloats(response->out());
  std::cout << out[0] << " " << out[1] << "\n";  // 2 3
}
