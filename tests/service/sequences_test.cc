// Leases, and sequences in the server's pages: order, retries, windows, streams and shutdown.
#include <csignal>

#include "server/engine/devices/host_memory.h"
#include "tests/service/rig.h"

namespace attnd::test {
namespace {

using testing::ElementsAre;

// One sequence in a pool of its own.
struct Ramp {
  Ramp(const Caller& caller, uint64_t lease, const std::string& group)
      : caller(caller),
        pool(caller.CreatePool(lease, RampPool("SERVER", group))),
        sequence(caller.CreateSequence(lease, pool)) {}

  v1::StepRequest Request(int64_t position, const std::vector<float>& numbers,
                          uint64_t number) const {
    return RampStep(pool, sequence, position, numbers, number);
  }
  StepResult Step(int64_t position, const std::vector<float>& numbers, uint64_t number) const {
    return caller.Step(Request(position, numbers, number));
  }
  int64_t length() const { return caller.InspectSequence(sequence).lengths(0); }
  int64_t free_pages() const { return caller.InspectPool(pool).free_pages(0); }
  absl::Status Release() const {
    return caller.Try("ReleaseSequences", Substitute("sequences: $0", sequence));
  }

  const Caller& caller;
  uint64_t pool;
  uint64_t sequence;
};

constexpr const char* kFourPages = "layers: 0 page_size: 2 pages: 4";

TEST(Sequences, AppendsMustMeetTheLength) {
  Rig rig;
  const Ramp ramp(rig, rig.lease, kFourPages);
  EXPECT_THAT(MeansOf(ramp.Step(0, {1, 2, 3}, 1)), ElementsAre(2));
  EXPECT_THAT(ramp.Step(4, {9}, 2).status(),
              Fails(Code::kFailedPrecondition, "position is 4, but layer 0 has 3 tokens"));
  EXPECT_THAT(ramp.Step(2, {9}, 2).status(), Fails(Code::kFailedPrecondition, "position is 2"));
  EXPECT_THAT(ramp.Step(4, {}, 0).status(), Fails(Code::kFailedPrecondition, "has no k"));
  EXPECT_THAT(MeansOf(ramp.Step(2, {}, 0)), ElementsAre(1.5));
  EXPECT_THAT(MeansOf(ramp.Step(3, {6}, 2)), ElementsAre(3));
}

// Layers that are alike share their kernels and plans. A sink of 0 counts as one more key.
TEST(Sequences, EachLayerOfABatchKeepsItsOwnOptions) {
  Rig rig;
  const std::vector<std::pair<const char*, float>> layers = {
      {"", 6},         {"window_left: 0", 9},   {"sinks: 0", 4.5}, {"sinks: 1.0986123", 3},
      {"scale: 0", 6}, {"window_left: 1", 7.5}, {"chunk: 2", 9},   {"softcap: 1", 6},
      {"chunk: 3", 6}, {"window_left: 2", 6},   {"", 6},           {"sinks: 0", 4.5}};
  const Ramp ramp(rig, rig.lease,
                  "layers: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11] page_size: 2 pages: 4");
  StepStream stream = rig.OpenStream();
  for (int layer = 0; layer < std::ssize(layers); ++layer) {
    v1::StepRequest request = ramp.Request(0, {3, 6, 9}, layer + 1);
    request.set_layer(layer);
    if (layer > 0) request.clear_batch();
    MergeText(layers[layer].first, *request.mutable_options());
    EXPECT_THAT(MeansOf(stream.Step(request)), ElementsAre(layers[layer].second)) << layer;
  }
}

TEST(Sequences, ARetryStoresNothing) {
  Rig rig;
  const Ramp ramp(rig, rig.lease, kFourPages);
  ASSERT_OK(ramp.Step(0, {1, 3}, 5).status());
  EXPECT_THAT(MeansOf(ramp.Step(0, {100, 100}, 5)), ElementsAre(2));
  EXPECT_THAT(ramp.Step(2, {7}, 5).status(), Fails(Code::kAborted, "a different write 5"));
  EXPECT_THAT(rig.Truncate(ramp.sequence, 1, 5), Fails(Code::kAborted, "a different write 5"));
  EXPECT_EQ(ramp.length(), 2);
}

TEST(Sequences, ALateWriteIsAborted) {
  Rig rig;
  const Ramp ramp(rig, rig.lease, kFourPages);
  ASSERT_OK(ramp.Step(0, {2}, 1).status());
  const v1::StepRequest late = ramp.Request(1, {100}, 2);
  ASSERT_OK(rig.Truncate(ramp.sequence, 1, 3));
  EXPECT_THAT(rig.Step(late).status(), Fails(Code::kAborted, "order.number is 2"));
  ASSERT_OK(ramp.Step(1, {4}, 4).status());
  EXPECT_THAT(rig.Step(late).status(), Fails(Code::kAborted, "has already had write 4"));
  EXPECT_THAT(rig.Truncate(ramp.sequence, 1, 3), Fails(Code::kAborted, "order.number is 3"));
  EXPECT_THAT(MeansOf(ramp.Step(2, {}, 0)), ElementsAre(3));
}

TEST(Sequences, AFullPoolChangesNothing) {
  Rig rig;
  const Ramp ramp(rig, rig.lease, kFourPages);
  ASSERT_OK(ramp.Step(0, {1, 1, 1, 1, 1}, 1).status());
  const uint64_t child = rig.Fork(rig.lease, ramp.sequence);
  // One page for the copy of the shared one, and one more for the seventh token.
  EXPECT_THAT(ramp.Step(5, {8, 8}, 2).status(),
              Fails(Code::kResourceExhausted, "needs 2 pages of group 0, but 1 of its 4 are free"));
  EXPECT_EQ(ramp.free_pages(), 1);
  EXPECT_EQ(rig.InspectSequence(ramp.sequence).write_number(), 1);
  EXPECT_EQ(rig.Metric(R"(attnd_pool_used_pages{device="$0"})"), 3);
  EXPECT_EQ(rig.Metric(R"(attnd_pool_pages{device="$0"})"), 4);
  EXPECT_EQ(rig.Metric(R"(attnd_sequences{device="$0"})"), 2);
  ASSERT_OK(rig.Try("ReleaseSequences", Substitute("sequences: $0", child)));
  EXPECT_THAT(MeansOf(ramp.Step(5, {8, 8}, 2)), ElementsAre(3));
}

TEST(Sequences, AFailedStepIsUndoneAndCanBeRetried) {
  Rig rig;
  const Ramp ramp(rig, rig.lease, kFourPages);
  ASSERT_OK(ramp.Step(0, {3}, 1).status());
  const uint64_t child = rig.Fork(rig.lease, ramp.sequence);
  for (std::atomic<int>* failing : {&rig.device.failing_copies, &rig.device.failing_runs}) {
    *failing = 1;
    EXPECT_THAT(ramp.Step(1, {50, 50}, 2).status(), Fails(Code::kUnknown, "the test made"));
    EXPECT_EQ(ramp.length(), 1);
    EXPECT_EQ(ramp.free_pages(), 3);
  }
  EXPECT_THAT(MeansOf(ramp.Step(1, {6, 9}, 2)), ElementsAre(6));
  EXPECT_THAT(MeansOf(rig.Step(RampStep(ramp.pool, child, 1, {5}, 1))), ElementsAre(4));
}

TEST(Sequences, AWindowGoesRoundInASmallPool) {
  Rig rig;
  const Ramp ramp(rig, rig.lease,
                  "layers: 0 page_size: 2 pages: 3 window_left: 2 rewind_tokens: 1");
  ASSERT_OK(ramp.Step(0, {0, 1}, 1).status());
  for (int token = 2; token < 40; ++token) {
    ASSERT_THAT(MeansOf(ramp.Step(token, {static_cast<float>(token)}, token)),
                ElementsAre(token - 1));
  }
  EXPECT_THAT(ramp.Step(20, {}, 0).status(), Fails(Code::kFailedPrecondition, "sees key 17"));
  EXPECT_THAT(rig.Truncate(ramp.sequence, 37, 50), Fails(Code::kFailedPrecondition, "at least 38"));
  ASSERT_OK(rig.Truncate(ramp.sequence, 38, 50));

  // A mask may cover freed keys.
  v1::StepRequest masked = ramp.Request(38, {44}, 51);
  MergeText(
      Substitute("dtype: DATA_TYPE_BOOL shape: [1, 39] data: '$0\\0\\1'", std::string(37, '1')),
      *masked.mutable_batch()->mutable_sequences(0)->mutable_mask());
  EXPECT_THAT(MeansOf(rig.Step(masked)), ElementsAre(40));
  ASSERT_OK(rig.Truncate(ramp.sequence, 0, 52));
  EXPECT_EQ(ramp.free_pages(), 3);
  EXPECT_THAT(MeansOf(ramp.Step(0, {5}, 53)), ElementsAre(5));
}

TEST(Sequences, AppendingAloneFreesNothing) {
  Rig rig;
  const Ramp ramp(rig, rig.lease, "layers: 0 page_size: 1 pages: 8 window_left: 1");
  for (const int position : {0, 4}) {
    v1::StepRequest request = ramp.Request(position, {1, 3, 5, 7}, position + 1);
    request.clear_q();
    EXPECT_FALSE(rig.Step(request).value().has_out());
  }
  EXPECT_THAT(MeansOf(ramp.Step(2, {}, 0)), ElementsAre(2));
}

TEST(Sequences, CallsOnOneSequenceTakeTurnsAndOthersPass) {
  Rig rig({.all_long = true});
  const Ramp ramp(rig, rig.lease, kFourPages);
  const uint64_t other = rig.CreateSequence(rig.lease, ramp.pool);
  auto first = rig.HeldStep(ramp.Request(0, {1, 3}, 1));
  auto fork = rig.Admitted([&] { return rig.Fork(rig.lease, ramp.sequence); });
  EXPECT_OK(rig.Truncate(other, 0, 1));
  rig.Resume();
  EXPECT_THAT(MeansOf(first.get()), ElementsAre(2));
  EXPECT_EQ(rig.InspectSequence(fork.get()).lengths(0), 2);
}

TEST(Sequences, StateThatIsFreedInMidCallLastsUntilItsEnd) {
  Rig rig({.all_long = true});
  const Ramp ramp(rig, rig.lease, kFourPages);
  auto running = rig.HeldStep(ramp.Request(0, {1, 3, 5}, 1));
  ASSERT_OK(ramp.Release());
  EXPECT_EQ(ramp.free_pages(), 2);
  EXPECT_THAT(ramp.Step(3, {1}, 2).status(), Fails(Code::kNotFound, "cache lost: sequence"));
  ASSERT_OK(rig.Try("DeletePool", Substitute("pool: $0", ramp.pool)));
  EXPECT_GT(rig.GetStatus().devices(0).pool_bytes(), 0);
  rig.Resume();
  EXPECT_THAT(MeansOf(running.get()), ElementsAre(3));
  EXPECT_TRUE(rig.Reaches(R"(attnd_pool_bytes{device="$0"})", 0));
}

TEST(Sequences, ACancelledStepGivesBackItsPages) {
  Rig rig({.all_long = true});
  const Ramp ramp(rig, rig.lease, kFourPages);
  const std::stop_source stop;
  auto running = rig.HeldStep(ramp.Request(0, {1, 3, 5}, 1), {.stop = stop.get_token()});
  EXPECT_EQ(ramp.free_pages(), 2);
  stop.request_stop();
  EXPECT_TRUE(absl::IsCancelled(running.get().status()));
  EXPECT_EQ(ramp.length(), 0);
  EXPECT_EQ(ramp.free_pages(), 4);
}

TEST(Sequences, DeadlinesNearTheServiceTimeNeitherLeakNorDouble) {
  for (const bool all_long : {false, true}) {
    constexpr int kAppends = 2000;
    Rig rig({.all_long = all_long});
    const Ramp ramp(rig, rig.lease,
                    "layers: 0 page_size: 3 pages: 667 window_left: 1 rewind_tokens: 5000");
    // The deadline follows the service time: it grows after a miss and shrinks after a success.
    double deadline_us = 100;
    int missed = 0;
    for (int token = 0; token < kAppends; ++token) {
      const v1::StepRequest request =
          ramp.Request(token, {static_cast<float>(token % 8)}, token + 1);
      const auto attempt = [&] {
        return rig.Step(request, {std::chrono::microseconds(static_cast<int64_t>(deadline_us))});
      };
      StepResult result = attempt();
      for (; absl::IsDeadlineExceeded(result.status()); result = attempt(), ++missed) {
        deadline_us = std::max(deadline_us, 1.0) * 1.5;
      }
      deadline_us *= 0.7;
      ASSERT_THAT(MeansOf(result),
                  ElementsAre(token == 0 ? 0 : (token % 8 + (token - 1) % 8) / 2.0));
    }
    EXPECT_GT(missed, 0);
    EXPECT_EQ(ramp.length(), kAppends);
    EXPECT_EQ(ramp.free_pages(), 0);
    ASSERT_OK(ramp.Release());
    EXPECT_TRUE(Eventually([&] { return ramp.free_pages() == 667; }));
    EXPECT_TRUE(rig.Reaches("attnd_queue_bytes", 0));
  }
}

TEST(Leases, ARequestIdMakesStateOnce) {
  Rig rig;
  const std::string create =
      Substitute("lease: $0 request_id: 1 spec { $1 }", rig.lease, RampPool("SERVER", kFourPages));
  const uint64_t pool = rig.Get<v1::Pool>("CreatePool", create).pool();
  EXPECT_EQ(rig.Get<v1::Pool>("CreatePool", create).pool(), pool);
  const std::string two = Substitute("lease: $0 pool: $1 count: 2 request_id: ", rig.lease, pool);
  const auto made = rig.Get<v1::SequenceHandles>("CreateSequences", two + "2");
  EXPECT_EQ(rig.SendText("CreateSequences", two + "2").value(), made.SerializeAsString());
  const std::string fork =
      Substitute("lease: $0 parents: [$1, $1] request_id: 3", rig.lease, made.sequences(0));
  const std::string children = rig.SendText("ForkSequences", fork).value();
  EXPECT_EQ(rig.SendText("ForkSequences", fork).value(), children);
  EXPECT_THAT(rig.Try("CreateSequences", two + "1"),
              Fails(Code::kInvalidArgument, "for CreatePool"));
  EXPECT_EQ(rig.InspectPool(pool).sequences(), 4);
  EXPECT_EQ(rig.Metric(R"(attnd_pools{device="$0"})"), 1);
}

TEST(Leases, AnExpiredLeaseFreesOnlyWhatItOwns) {
  Rig rig({.all_long = true});
  const Ramp ramp(rig, rig.lease, kFourPages);
  ASSERT_OK(ramp.Step(0, {1}, 1).status());
  const uint64_t brief = rig.OpenLease(2);
  const uint64_t child = rig.Fork(brief, ramp.sequence);
  auto running = rig.HeldStep(RampStep(ramp.pool, child, 1, {3}, 1));
  // A later lease expires first, as the call keeps this one.
  rig.OpenLease(2);
  EXPECT_TRUE(rig.Reaches("attnd_leases", 2));
  rig.Resume();
  EXPECT_THAT(MeansOf(running.get()), ElementsAre(2));
  EXPECT_EQ(rig.InspectPool(ramp.pool).sequences(), 2);

  EXPECT_TRUE(Eventually([&] { return ramp.free_pages() == 3; }));
  EXPECT_THAT(rig.Truncate(child, 0, 9), Fails(Code::kNotFound, "cache lost: sequence"));
  EXPECT_THAT(rig.Try("RenewLease", Substitute("lease: $0", brief)),
              Fails(Code::kNotFound, "cache lost: lease"));
  EXPECT_OK(rig.Try("CloseLease", Substitute("lease: $0", brief)));
  EXPECT_THAT(MeansOf(ramp.Step(1, {5}, 2)), ElementsAre(3));
}

TEST(Leases, ClosingOneMakesRoomForAnotherPool) {
  Rig rig({.engine = {.memory = {.pool_bytes = 600}}});
  const uint64_t owner = rig.OpenLease();
  const uint64_t pool = rig.CreatePool(owner, RampPool("SERVER", kFourPages));
  const uint64_t guest = rig.CreateSequence(rig.lease, pool);
  StepStream idle = rig.OpenStream();
  ASSERT_OK(idle.Step(RampStep(pool, guest, 0, {1}, 1)).status());
  const std::string another =
      Substitute("lease: $0 spec { $1 }", rig.lease, RampPool("SERVER", kFourPages));
  EXPECT_THAT(rig.Try("CreatePool", another), Fails(Code::kResourceExhausted, "--max-pool-bytes"));

  ASSERT_OK(rig.Try("CloseLease", Substitute("lease: $0", owner)));
  EXPECT_OK(rig.Try("CreatePool", another));
  EXPECT_THAT(rig.Truncate(guest, 0, 2), Fails(Code::kNotFound, "cache lost"));
  v1::StepRequest again = RampStep(pool, guest, 0, {1}, 1);
  again.clear_batch();
  EXPECT_THAT(idle.Step(again).status(), Fails(Code::kNotFound, "cache lost: pool"));
}

TEST(Leases, TheDefaultLimitsFollowTheCgroup) {
  const TempDir root;
  root.Write("proc/self/cgroup", "0::/pods/one\n");
  root.Write("sys/fs/cgroup/pods/one/memory.max", "max\n");
  EXPECT_EQ(engine::HostMemoryLimit(root.path()), engine::HostMemoryLimit(root.path() / "absent"));
  root.Write("sys/fs/cgroup/pods/memory.max", "5000000\n");
  EXPECT_EQ(engine::HostMemoryLimit(root.path()), 5'000'000);
  root.Write("proc/self/cgroup", "3:cpu:/pods\n2:memory:/hidden\n");
  root.Write("sys/fs/cgroup/memory/memory.limit_in_bytes", "7000000\n");
  EXPECT_EQ(engine::HostMemoryLimit(root.path()), 7'000'000);
}

TEST(Streams, ABatchIsDescribedOnceForAllLayers) {
  Rig rig;
  const Ramp ramp(rig, rig.lease, "layers: [7, 3, 5] page_size: 2 pages: 4");
  StepStream stream = rig.OpenStream();
  const int tables = rig.device.new_tables;
  for (const int layer : {3, 5, 7}) {
    v1::StepRequest request = ramp.Request(0, {0, 0, 3.0F * layer}, layer);
    request.set_layer(layer);
    if (layer != 3) request.clear_batch();
    stream.Send(request);
  }
  for (const int layer : {3, 5, 7}) EXPECT_THAT(MeansOf(stream.Receive()), ElementsAre(layer));
  EXPECT_EQ(rig.device.new_tables, tables + 1);
  EXPECT_OK(stream.Close());
  EXPECT_EQ(rig.Metric(R"(attnd_calls_total{method="StepStream"})"), 3);
  EXPECT_TRUE(rig.Reaches("attnd_queue_bytes", 0));
}

TEST(Streams, AnErrorOrACancellationEndsOne) {
  Rig rig({.all_long = true});
  const Ramp ramp(rig, rig.lease, kFourPages);
  StepStream refused = rig.OpenStream();
  refused.Send({});
  refused.Send(ramp.Request(0, {1}, 1));
  EXPECT_THAT(refused.Receive().status(), Fails(Code::kInvalidArgument, "batch is missing"));

  StepStream cancelled = rig.OpenStream();
  auto running = rig.Hold([&] {
    return std::async(std::launch::async, [&] { return cancelled.Step(ramp.Request(0, {1}, 1)); });
  });
  cancelled.Cancel();
  EXPECT_TRUE(absl::IsCancelled(running.get().status()));
  EXPECT_EQ(ramp.length(), 0);
}

TEST(Streams, ShutdownEndsIdleOnesAndFinishesAcceptedSteps) {
  Rig rig({.all_long = true});
  const Ramp ramp(rig, rig.lease, kFourPages);
  StepStream idle = rig.OpenStream();
  ASSERT_OK(idle.Step(ramp.Request(0, {1}, 1)).status());
  StepStream busy = rig.OpenStream();
  auto running = rig.Hold([&] {
    return std::async(std::launch::async, [&] { return busy.Step(ramp.Request(1, {3}, 2)); });
  });
  auto drained = std::async(std::launch::async, [&] { return rig.server->Shutdown(Seconds(100)); });
  EXPECT_THAT(idle.Receive().status(), Fails(Code::kUnavailable, "shutting down"));
  EXPECT_THAT(rig.OpenStream().Receive().status(), Fails(Code::kUnavailable, "shutting down"));
  rig.Resume();
  EXPECT_THAT(MeansOf(running.get()), ElementsAre(2));
  EXPECT_THAT(busy.Receive().status(), Fails(Code::kUnavailable, "shutting down"));
  EXPECT_TRUE(drained.get());
}

TEST(Restart, SigtermUnderLoadExitsCleanlyAndTheCacheIsLost) {
  ServerProcess server({"--device", "cpu", "--shutdown-grace-seconds", "1"});
  const Caller caller(server.address());
  const Ramp ramp(caller, caller.OpenLease(), "layers: 0 page_size: 4 pages: 2 window_left: 0");
  StepStream stream = caller.OpenStream();
  StepResult result;
  for (int token = 0; (result = stream.Step(ramp.Request(token, {7}, token + 1))).ok(); ++token) {
    ASSERT_THAT(MeansOf(result), ElementsAre(7));
    if (token == 20) server.Signal(SIGTERM);
  }
  EXPECT_THAT(result.status(), Fails(Code::kUnavailable, "shutting down"));
  EXPECT_EQ(server.Wait(), 0);

  const ServerProcess next;
  EXPECT_THAT(Caller(next.address()).Step(ramp.Request(0, {7}, 1)).status(),
              Fails(Code::kNotFound, "cache lost"));
}

}  // namespace
}  // namespace attnd::test
