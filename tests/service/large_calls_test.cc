// Large requests: read in place, parsed without copies, and kept in buffers that are used again.
#include "server/rpc/convert/borrowed_tensors.h"
#include "server/rpc/transport/frame_filter.h"
#include "tests/rig/rig.h"
#include "tests/service/http2_peer.h"

namespace attnd::test {
namespace {

v1::Tensor Noise(int64_t bytes, uint32_t seed) {
  auto tensor = FromText<v1::Tensor>("dtype: DATA_TYPE_F32 shape: [1, 2]");
  tensor.mutable_data()->resize(bytes);
  std::ranges::generate(*tensor.mutable_data(), std::minstd_rand(seed));
  return tensor;
}

// Expects what protobuf would have parsed, at every address. Returns the bytes that were borrowed.
int64_t ExpectParsedAlike(const std::string& encoded) {
  v1::StepRequest expected;
  EXPECT_TRUE(expected.ParseFromString(encoded));
  int64_t borrowed = 0;
  for (int shift = 0; shift < 8; ++shift) {
    const bool align = shift >= 4;
    std::string bytes = std::string(shift, 0) + encoded;
    v1::StepRequest request;
    borrowed = rpc::ParseBorrowing(std::span(bytes).subspan(shift), align, request).value();
    const auto own = [&](v1::Tensor& tensor) {
      const absl::string_view data = rpc::DataOf(tensor);
      if (std::ssize(data) >= rpc::kLeastBorrowedBytes) {
        EXPECT_TRUE(data.data() >= bytes.data() && data.data() < &bytes.back());
        EXPECT_TRUE(!align || reinterpret_cast<uintptr_t>(data.data()) % alignof(float) == 0);
      }
      if (tensor.has_data()) tensor.set_data(std::string(data));
    };
    if (request.has_q()) own(*request.mutable_q());
    if (request.has_k()) own(*request.mutable_k());
    if (request.has_fused()) own(*request.mutable_fused()->mutable_hidden());
    request.DiscardUnknownFields();
    EXPECT_TRUE(request.SerializeAsString() == expected.SerializeAsString()) << shift;
  }
  return borrowed;
}

TEST(BorrowedTensors, OnlyLargeOnesThatADeviceReadsStayInTheRequest) {
  constexpr int64_t kLarge = rpc::kLeastBorrowedBytes;
  auto request = FromText<v1::StepRequest>("layer: 3 options { causal: true } want_lse: true");
  *request.mutable_q() = Noise(kLarge, 1);
  *request.mutable_k() = Noise(kLarge + 1, 2);
  *request.mutable_v() = Noise(kLarge - 1, 3);
  *request.mutable_fused()->mutable_hidden() = Noise(kLarge, 4);
  *request.mutable_batch()->mutable_positions() = Noise(kLarge, 5);
  EXPECT_EQ(ExpectParsedAlike(request.SerializeAsString()), 3 * kLarge + 1);
}

TEST(BorrowedTensors, TheLastOfAFieldThatComesTwiceWins) {
  std::vector<std::string> parts;
  for (const v1::Tensor& q : {Noise(50'000, 1), Noise(60'001, 2), Noise(7, 3), Noise(0, 4),
                              FromText<v1::Tensor>("slice { size: 4 }"), v1::Tensor()}) {
    v1::StepRequest request;
    *request.mutable_q() = q;
    parts.push_back(request.SerializeAsString());
  }
  for (const std::string& first : parts) {
    for (const std::string& second : parts) ExpectParsedAlike(first + second);
  }
}

TEST(BorrowedTensors, AClientCannotSendTheFieldsOfALoan) {
  v1::StepRequest request;
  *request.mutable_q() = Noise(50'000, 1);
  std::string bytes = request.SerializeAsString();
  v1::StepRequest parsed;
  ASSERT_OK(rpc::ParseBorrowing(bytes, false, parsed).status());
  *parsed.mutable_k() = request.q();
  std::string forged = parsed.SerializeAsString();
  EXPECT_THAT(rpc::ParseBorrowing(forged, false, request).status(),
              Fails(Code::kInvalidArgument, "q has field number"));
}

TEST(FrameFilter, TellsOfDataOnlyInFramesWithoutPadding) {
  rpc::FrameFilter filter;
  const auto ahead_after = [&](const std::string& bytes) {
    for (absl::string_view input = bytes; !input.empty();) filter.Next(input);
    return std::pair(filter.DataAhead().stream, static_cast<int>(filter.DataAhead().bytes));
  };
  EXPECT_EQ(ahead_after(""), std::pair(0, 0));
  ahead_after(NGHTTP2_CLIENT_MAGIC + Http2Peer::Encode(Http2Peer::Headers(3, "/")));
  for (const uint8_t type : {Http2Peer::kData, Http2Peer::kHeaders}) {
    for (const uint8_t flags : {NGHTTP2_FLAG_END_STREAM, NGHTTP2_FLAG_PADDED}) {
      const std::string frame = Http2Peer::Encode({type, flags, 3, std::string(100, 0)});
      const bool plain = type == Http2Peer::kData && flags != NGHTTP2_FLAG_PADDED;
      EXPECT_EQ(ahead_after(frame.substr(0, 5)), std::pair(0, 0));
      EXPECT_EQ(ahead_after(frame.substr(5, 34)), plain ? std::pair(3, 70) : std::pair(0, 0));
      EXPECT_EQ(ahead_after(frame.substr(39)), std::pair(0, 0));
    }
  }
}

TEST(LargeCalls, ConcurrentOnesShareBuffersButNotBytes) {
  const Rig rig;
  std::vector<std::jthread> callers;
  callers.reserve(4);
  for (int caller = 0; caller < 4; ++caller) {
    callers.emplace_back([&, caller] {
      // Two share a connection, so their frames alternate.
      const Caller own(rig.address());
      const Caller& channel = caller < 2 ? static_cast<const Caller&>(rig) : own;
      for (int call = 0; call < 4; ++call) {
        const int32_t tokens = 900 + 150 * call + caller;
        Problem problem =
            MakeProblem(call % 2 == 0 ? DType::kF32 : DType::kBF16, 64, {{tokens, tokens}}, 8, 4);
        problem.rules.causal = true;
        problem.rules.window_left = 3;
        Sample sample(problem, 4 * caller + call);
        TakeOutputs(channel.Call<v1::AttendResponse>("Attend", ToRequest(sample)).value(), sample);
        EXPECT_OK(reference::Compare(sample, 7));
      }
    });
  }
  callers.clear();
  EXPECT_GT(rig.engine->buffers().held_bytes(), 0);
  EXPECT_LE(rig.engine->buffers().held_bytes(), rig.engine->memory().buffer_bytes);
}

TEST(LargeCalls, AnIdleServerGivesItsBuffersBack) {
  Rig rig({.engine = {.buffer_idle_limit = std::chrono::milliseconds(4)}});
  Sample sample(MakeProblem(DType::kF32, 64, {{1, 4096}}), 0);
  auto running = rig.Hold([&] {
    return std::async(std::launch::async,
                      [&] { return rig.Call<v1::AttendResponse>("Attend", ToRequest(sample)); });
  });
  EXPECT_TRUE(Eventually([&] { return rig.device.pinned_bytes >= 2 << 20; }));
  rig.Resume();
  TakeOutputs(running.get().value(), sample);
  EXPECT_OK(reference::Compare(sample));
  EXPECT_TRUE(Eventually([&] { return rig.engine->buffers().held_bytes() == 0; }));
  EXPECT_EQ(rig.device.pinned_bytes, 0);
}

}  // namespace
}  // namespace attnd::test
