#include <atomic>
#include <latch>
#include <thread>

#include <gtest/gtest.h>
#include <sched.h>

#include "kernels/api/plan.h"
#include "kernels/cpu/backend.h"
#include "kernels/cpu/host/cpu_limit.h"
#include "kernels/cpu/host/host.h"
#include "kernels/cpu/host/thread_pool.h"
#include "server/scheduler/attention/scheduler.h"
#include "tests/support/machine.h"
#include "tests/support/process.h"
#include "tests/support/samples.h"

namespace attnd::cpu {
namespace {

TEST(CpuLimit, TakesTheTightestAncestorInV2) {
  const test::TempDir root;
  root.Write("proc/self/cgroup", "0::/pods/one\n");
  root.Write("sys/fs/cgroup/pods/one/cpu.max", "max 100000\n");
  EXPECT_EQ(CgroupCpuLimit(root.path()), std::nullopt);
  root.Write("sys/fs/cgroup/cpu.max", "800000 100000\n");
  root.Write("sys/fs/cgroup/pods/cpu.max", "250000 100000\n");
  EXPECT_EQ(CgroupCpuLimit(root.path()), 2.5);
}

TEST(CpuLimit, ReadsV1MountedAtTheContainersRoot) {
  const test::TempDir root;
  root.Write("proc/self/cgroup", "5:cpuset:/\n4:cpu,cpuacct:/docker/abc\n");
  root.Write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  root.Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(CgroupCpuLimit(root.path()), std::nullopt);
  root.Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n");
  EXPECT_EQ(CgroupCpuLimit(root.path()), 0.5);
}

Host Synthetic(const char* machine, int threads, std::optional<double> limit) {
  const test::OtherMachine other(machine);
  return DescribeHost(threads, limit, false).value();
}

TEST(Host, SeatsOneWorkerOnEachCoreOfEachL3) {
  const Host host = Synthetic("package:2 l3:2(size=33554432) core:3 pu:2", 0, std::nullopt);
  EXPECT_EQ(host.topology.domain_kind, "L3");
  ASSERT_EQ(host.topology.domains.size(), 4);
  EXPECT_EQ(host.topology.domains[3].workers, 3);
  EXPECT_EQ(host.topology.domains[3].cache_bytes, 32 << 20);
  EXPECT_EQ(host.slots[1].cpus, (std::vector{6, 7}));
}

TEST(Host, KeepsWithinTheCpuLimit) {
  const char* machine = "package:2 l3:2 core:3 pu:1";
  const Host host = Synthetic(machine, 0, 2.9);
  EXPECT_EQ(host.topology.workers(), 2);
  EXPECT_EQ(host.topology.domains.size(), 2);
  EXPECT_EQ(host.slots[1].cpus, (std::vector{3, 4, 5}));
  EXPECT_EQ(Synthetic(machine, 0, 0.1).topology.workers(), 1);
  EXPECT_EQ(Synthetic(machine, 20, 2).topology.workers(), 20);
}

TEST(Host, UsesNumaNodesWhereThereIsNoL3) {
  const Host host = Synthetic("numa:4 l2:1(size=8388608) core:12 pu:1", 0, std::nullopt);
  ASSERT_EQ(host.topology.domains.size(), 4);
  EXPECT_EQ(host.topology.domains[0].workers, 12);
  EXPECT_EQ(host.topology.domains[0].cache_bytes, 8 << 20);
}

TEST(PrefillKernels, ReadALongHistoryOnceAndOnEveryWorker) {
  constexpr int32_t kWorkers = 16;
  constexpr int32_t kKeys = 1 << 16;
  const Backend backend = OpenBackend({.cpu_threads = kWorkers}).value();
  Problem problem = test::MakeProblem(DType::kBF16, 128, {{16, kKeys}}, 4, 1);
  problem.rules.causal = true;
  for (const auto& kernel : backend.kernels) {
    if (kernel->for_decode()) continue;
    SCOPED_TRACE(kernel->name());
    const Plan plan = scheduler::MakePlan(problem, backend.device.topology,
                                          kernel->TilingFor(problem), scheduler::Mapping::kAuto);
    int64_t keys = 0;
    for (const auto& items : plan.domains) {
      for (const WorkItem& item : items) keys += item.keys.size();
    }
    EXPECT_EQ(keys, kKeys);
    EXPECT_GE(plan.size(), kWorkers);
  }
}

TEST(ItemQueue, FollowsItsDomainAndThenHelpsOthers) {
  const Plan plan{.domains = {{{.sequence = 1}}, {{.sequence = 2}, {.sequence = 3}}}};
  ItemQueue queue(plan.domains);
  for (const int32_t expected : {2, 3, 1}) EXPECT_EQ(queue.Next({1, 1})->sequence, expected);
  EXPECT_EQ(queue.Next({}), nullptr);
}

TEST(ThreadPool, PinsItsWorkersAndSurvivesAFailedAllocation) {
  const int cpu = sched_getcpu();
  ThreadPool pool({{0, {cpu}}, {1, {cpu}}});
  const auto fail = [](Worker&) { throw std::bad_alloc(); };
  EXPECT_TRUE(absl::IsResourceExhausted(pool.Run(fail, 2, false)));
  EXPECT_TRUE(absl::IsResourceExhausted(ThreadPool::RunHere(fail)));
  std::atomic<int> pinned = 0;
  std::latch both(2);
  const auto check = [&](Worker&) {
    cpu_set_t set;
    sched_getaffinity(0, sizeof(set), &set);
    if (CPU_COUNT(&set) == 1 && CPU_ISSET(cpu, &set)) ++pinned;
    both.arrive_and_wait();
  };
  EXPECT_OK(pool.Run(check, 2, false));
  EXPECT_EQ(pinned, 2);
}

// The only worker is inside a task that ends only after the high-priority ones have.
TEST(ThreadPool, HighPriorityTasksPassALongOneInOtherScratch) {
  ThreadPool pool({CoreSlot{0, {sched_getcpu()}}});
  std::latch started(1);
  std::atomic<int> passed = 0;
  const auto patient = [&](Worker& worker) {
    worker.scratch() = {1};
    started.count_down();
    for (; passed < 3; std::this_thread::yield()) worker.MakeWay();
    EXPECT_EQ(worker.scratch(), std::vector<float>{1});
  };
  const auto high_priority = [&](Worker& worker) {
    worker.scratch() = {2, 3};
    worker.MakeWay();
    ++passed;
  };
  const std::jthread caller([&] { EXPECT_OK(pool.Run(patient, 1, false)); });
  started.wait();
  for (int i = 0; i < 3; ++i) EXPECT_OK(pool.Run(high_priority, 1, true));
  EXPECT_EQ(passed, 3);
}

TEST(ThreadPool, LongTasksEndUnderAFloodOfHighPriorityOnes) {
  const int cpu = sched_getcpu();
  ThreadPool pool({{0, {cpu}}, {0, {cpu}}});
  const auto flood = [&](const std::stop_token& stop) {
    while (!stop.stop_requested()) EXPECT_OK(pool.Run([](Worker&) {}, 2, true));
  };
  const std::jthread first(flood);
  const std::jthread second(flood);
  for (int round = 0; round < 20; ++round) {
    std::atomic<int> taken = 0;
    std::atomic<int> done = 0;
    const auto task = [&](Worker& worker) {
      for (; taken++ < 500; ++done) worker.MakeWay();
    };
    EXPECT_OK(pool.Run(task, 1 + round % 2, false));
    EXPECT_EQ(done, 500);
  }
}

TEST(CpuKernels, AreChosenByTheGroupWhenItIsTallOrHasLists) {
  const Backend backend = OpenBackend({}).value();
  for (const auto& kernel : backend.kernels) {
    if (kernel->for_decode()) continue;
    SCOPED_TRACE(kernel->name());
    Problem problem = test::MakeProblem(DType::kBF16, 128, {{1, 4096}}, 128);
    const bool exact = kernel->precision() == Precision::kExact;
    EXPECT_EQ(kernel->CrossoverFor(problem).queries, exact ? 0 : kMaxDecodeQueries);
    problem.q_heads = 8;
    EXPECT_EQ(kernel->CrossoverFor(problem).queries, kMaxDecodeQueries);
    problem.lists = {.entries = 2048};
    const auto decode = scheduler::Phase::Decode(kernel->CrossoverFor(problem).queries);
    EXPECT_TRUE(decode.decodes() && decode.Has({.queries = 1 << 20}));
  }
}

}  // namespace
}  // namespace attnd::cpu
