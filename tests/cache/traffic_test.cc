// The source of a device's L2 figures, as its counters come and go.
#include "tests/rig/rig.h"

namespace attnd::test {
namespace {

using testing::HasSubstr;

TEST(Insight, L2TrafficIsTheHardwaresWheneverThatCanBeRead) {
  Rig rig({.before_start = [](DeviceInfo& info, DeviceControls& controls) {
    info.caveat = "never run on this chip";
    controls.counted_bytes = 0;
  }});
  EXPECT_THAT(rig.GetStatus().devices(0).caveat(), HasSubstr("never run"));
  const auto attend = [&] {
    const Sample sample(MakeProblem(DType::kF32, 8, {{3, 5}}), 0);
    EXPECT_OK(rig.Call<v1::AttendResponse>("Attend", ToRequest(sample)).status());
  };
  const auto bytes = [&](const char* kind, const char* source) {
    return rig.Metric(absl::StrCat("attnd_l2_", kind, R"(_bytes_total{device="$0",domain="0",)",
                                   "source=\"", source, "\"}"));
  };
  const auto in_use = [&](const char* source) {
    return rig.Metric(absl::StrCat(R"(attnd_l2_source{device="$0",source=")", source, "\"}"));
  };
  const auto reason = [&] { return rig.GetStatus().devices(0).l2_model_reason(); };
  EXPECT_EQ(reason(), "");
  EXPECT_EQ(std::pair(in_use("hardware"), in_use("model")), std::pair(1.0, 0.0));
  attend();
  for (const int64_t hits : {100, 250}) {
    rig.device.counted_bytes = hits;
    EXPECT_EQ(bytes("hit", "hardware"), hits);
    EXPECT_EQ(bytes("miss", "hardware"), 2 * hits);
  }
  EXPECT_EQ(bytes("miss", "model"), -1);

  rig.device.counted_bytes = -1;
  // The change is seen without a scrape.
  EXPECT_TRUE(Eventually([&] { return reason() == "the test has no counters"; }));
  EXPECT_EQ(std::pair(in_use("hardware"), in_use("model")), std::pair(0.0, 1.0));
  EXPECT_EQ(bytes("hit", "hardware"), 250);
  EXPECT_EQ(bytes("miss", "model"), 0);
  attend();
  EXPECT_TRUE(Eventually([&] { return bytes("miss", "model") > 0; }));
  EXPECT_EQ(bytes("miss", "hardware"), 500);

  const double modelled = bytes("miss", "model");
  rig.device.counted_bytes = 300;
  EXPECT_EQ(bytes("hit", "hardware"), 300);
  EXPECT_EQ(reason(), "");
  attend();
  EXPECT_EQ(bytes("miss", "model"), modelled);
}

}  // namespace
}  // namespace attnd::test
