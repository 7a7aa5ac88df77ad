// A head's pages lie in its home's memory, and its work runs there.
#include <algorithm>
#include <cmath>
#include <latch>
#include <map>
#include <mutex>
#include <set>
#include <tuple>

#include <gtest/gtest.h>
#include <linux/mempolicy.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/api/rules/head_homes.h"
#include "kernels/cpu/attention/head_pages.h"
#include "kernels/cpu/backend.h"
#include "kernels/cpu/host/home_memory.h"
#include "kernels/cpu/host/host.h"
#include "kernels/cpu/host/thread_pool.h"
#include "server/scheduler/attention/scheduler.h"
#include "server/store/kv/layout.h"
#include "tests/support/machine.h"
#include "tests/support/process.h"
#include "tests/support/samples.h"

namespace attnd::cpu {
namespace {

using scheduler::Mapping;
using Ints = std::vector<int>;

Host Synthetic(const char* shape, int threads = 0) {
  const test::OtherMachine machine(shape);
  return DescribeHost(threads, std::nullopt, false).value();
}

// An A64FX as Linux shows it, with no caches. `nodes` has each NUMA node's CPUs, one to a bit.
Host A64fx(const std::vector<uint64_t>& nodes) {
  const test::TempDir root;
  const auto mask = [](uint64_t cpus) {
    return absl::StrFormat("%08x,%08x\n", cpus >> 32, cpus & 0xffffffff);
  };
  for (size_t node = 0; node < nodes.size(); ++node) {
    const std::string folder = absl::StrCat("sys/devices/system/node/node", node);
    root.Write(folder + "/cpumap", mask(nodes[node]));
    root.Write(folder + "/meminfo", absl::StrCat("Node ", node, " MemTotal: 1000000 kB\n"));
    for (int cpu = 0; cpu < 64; ++cpu) {
      if ((nodes[node] >> cpu & 1) == 0) continue;
      const std::string topology = absl::StrCat("sys/devices/system/cpu/cpu", cpu, "/topology/");
      root.Write(topology + "thread_siblings", mask(uint64_t{1} << cpu));
      root.Write(topology + "core_siblings",
                 mask(nodes[node % 4] | nodes[nodes.size() - 4 + node % 4]));
    }
  }
  const test::OtherMachine no_cpuid("-x86", "HWLOC_COMPONENTS");
  const test::OtherMachine machine(root.path(), "HWLOC_FSROOT");
  return DescribeHost(0, std::nullopt, true).value();
}

void ExpectFourCmgs(const Host& host, int first_cpu, int first_node) {
  EXPECT_EQ(host.topology.domain_kind, "CMG");
  ASSERT_EQ(host.topology.domains.size(), 4);
  ASSERT_EQ(host.homes.size(), 4);
  for (int cmg = 0; cmg < 4; ++cmg) {
    const CacheDomain& domain = host.topology.domains[cmg];
    EXPECT_EQ(std::tuple(domain.workers, domain.cache_bytes, domain.home, host.homes[cmg].number),
              std::tuple(12, 8 << 20, cmg, first_node + cmg));
  }
  std::set<int> taken;
  for (const CoreSlot& slot : host.slots) {
    ASSERT_EQ(slot.cpus.size(), 1);
    EXPECT_GE(slot.cpus[0], first_cpu);
    EXPECT_EQ((slot.cpus[0] - first_cpu) / 12, slot.domain);
    EXPECT_EQ(slot.home, slot.domain);
    taken.insert(slot.cpus[0]);
  }
  EXPECT_EQ(taken.size(), 48);
}

TEST(Cmgs, AreKnownByTheirShapeWhichPromisesNoEvents) {
  const Host host = Synthetic(test::kA64fxShape);
  ExpectFourCmgs(host, 0, 0);
  EXPECT_EQ(host.processor, Processor::kOther);
  EXPECT_EQ(Synthetic(test::kA64fxShape, 1).topology.domain_kind, "CMG");
  EXPECT_EQ(Synthetic("numa:4 l2:12 core:1 pu:1").topology.domain_kind, "NUMA");
  EXPECT_EQ(Synthetic("numa:4 l3:1 l2:1 core:12 pu:1").topology.domain_kind, "L3");
}

TEST(Cmgs, AreNotSeenInARealMachineOfTheirShape) {
  const test::OtherMachine real("1", "HWLOC_THISSYSTEM");
  EXPECT_EQ(Synthetic("l2:1 core:16 pu:1").topology.domain_kind, "NUMA");
}

TEST(Cmgs, LeaveTheAssistantCoresToTheSystem) {
  const auto cmg = [](int index) { return uint64_t{0xfff} << (12 + 12 * index); };
  const Host fugaku = A64fx({1, 2, 0, 0, cmg(0), cmg(1), cmg(2), cmg(3)});
  EXPECT_EQ(fugaku.processor, Processor::kA64fx);
  EXPECT_EQ(fugaku.model, "Fujitsu A64FX");
  ExpectFourCmgs(fugaku, 12, 4);
  ExpectFourCmgs(A64fx({1, 2, 4, 8, cmg(0), cmg(1), cmg(2), cmg(3)}), 12, 4);
  ExpectFourCmgs(A64fx({cmg(0) | 1, cmg(1) | 2, cmg(2), cmg(3)}), 12, 0);
  ExpectFourCmgs(A64fx({cmg(-1), cmg(0), cmg(1), cmg(2)}), 0, 0);
}

Ints HomesOfDomains(const Host& host) {
  Ints homes;
  for (const CacheDomain& domain : host.topology.domains) homes.push_back(domain.home);
  return homes;
}

constexpr const char* kTwoSockets = "package:2 numa:1 l3:3 core:2 pu:1";

TEST(Homes, AreTheNumaNodesThatHaveWorkers) {
  EXPECT_EQ(HomesOfDomains(Synthetic(kTwoSockets)), (Ints{0, 0, 0, 1, 1, 1}));
  EXPECT_EQ(HomesOfDomains(Synthetic(kTwoSockets, 4)), (Ints{0, 0, 1, 1}));
  EXPECT_TRUE(Synthetic(kTwoSockets, 1).homes.empty());
  const Host one_node = Synthetic("l3:3 core:2 pu:1");
  EXPECT_EQ(HomesOfDomains(one_node), (Ints{0, 0, 0}));
  EXPECT_TRUE(one_node.homes.empty());
}

Homes HomesOfHead(int32_t head, int32_t kv_heads, int32_t homes) {
  for (const HeadRange& heads : DivideHeads(kv_heads, homes)) {
    if (heads.Contains(head)) return heads.homes;
  }
  return {0, 0};
}

TEST(Homes, HoldEqualPartsOfAnyNumberOfHeads) {
  for (const int32_t homes : {1, 2, 3, 4, 6, 8}) {
    for (int32_t kv_heads = 1; kv_heads <= 33; ++kv_heads) {
      Ints held(homes);  // In units of 1 / homes of a head.
      int whole = 0;
      for (int32_t head = 0; head < kv_heads; ++head) {
        const Homes own = HomesOfHead(head, kv_heads, homes);
        for (int i = 0; i < own.count; ++i) held.at(own.first + i) += homes / own.count;
        whole += own.count == 1 ? 1 : 0;
      }
      EXPECT_EQ(held, Ints(homes, kv_heads));
      EXPECT_EQ(whole, kv_heads / homes * homes);
    }
  }
  EXPECT_EQ(HomesOfHead(1, 2, 4), (Homes{2, 2}));
}

constexpr Tiling kDecodeTiling{
    .rows = 64, .keys = 32, .row_step = 4, .fold_heads = true, .split_keys = 64};

// How many keys the plan reads for each row.
std::map<std::tuple<int, int, int>, int> KeysByRow(const Plan& plan) {
  std::map<std::tuple<int, int, int>, int> keys;
  for (const std::vector<WorkItem>& items : plan.domains) {
    for (const WorkItem& item : items) {
      keys[{item.sequence, item.first_query, item.first_head}] += item.keys.size();
    }
  }
  return keys;
}

TEST(Homes, PlansRunEachHeadWhereItLiesWhateverTheBatch) {
  std::mt19937 random(1);
  const std::vector hosts = {Synthetic(test::kA64fxShape), Synthetic(test::kA64fxShape, 7),
                             Synthetic(kTwoSockets), Synthetic(kTwoSockets, 3)};
  for (int round = 0; round < 240; ++round) {
    const Topology& topology = hosts[round % 4].topology;
    Problem problem =
        test::RandomProblem(DType::kF16, 8, 8, true, random,
                            {.most_queries = round % 3 == 0 ? 200 : 4, .most_keys = 3000});
    const int32_t group = problem.group_size();
    problem.kv_heads = 1 + round / 4 % 11;
    problem.q_heads = problem.kv_heads * group;
    problem.page_size = 16;
    problem.batch_invariant = round % 5 == 0;
    const auto whole = KeysByRow(MakePlan(problem, {"L3", {{}}}, kDecodeTiling, Mapping::kAuto));
    for (const Mapping mapping : scheduler::kMappings) {
      const Plan plan = MakePlan(problem, topology, kDecodeTiling, mapping);
      ASSERT_EQ(KeysByRow(plan), whole);
      if (mapping == Mapping::kBlockFirst || mapping == Mapping::kHeadFirst) continue;
      for (size_t domain = 0; domain < plan.domains.size(); ++domain) {
        for (const WorkItem& item : plan.domains[domain]) {
          const Homes homes = HomesOfHead(item.kv_head, problem.kv_heads, topology.homes());
          ASSERT_GE(topology.domains[domain].home, homes.first);
          ASSERT_LT(topology.domains[domain].home, homes.first + homes.count);
        }
      }
    }
  }
}

TEST(Homes, OneLongSequenceKeepsEveryCmgBusy) {
  const Topology topology = Synthetic(test::kA64fxShape).topology;
  for (const int32_t kv_heads : {1, 2, 3, 4, 6, 8}) {
    for (const int32_t queries : {1, 2000}) {
      Problem problem =
          test::MakeProblem(DType::kF16, 8, {{queries, 50'000}, {1, 9}}, 4 * kv_heads, kv_heads);
      problem.page_size = 16;
      std::vector<int64_t> costs;
      for (const auto& items : MakePlan(problem, topology, kDecodeTiling, Mapping::kAuto).domains) {
        EXPECT_GE(items.size(), 12);
        costs.push_back(0);
        for (const WorkItem& item : items) costs.back() += scheduler::CostOf(item, kDecodeTiling);
      }
      EXPECT_LE(std::ranges::max(costs), std::ranges::min(costs) * 9 / 8) << kv_heads;
    }
  }
}

TEST(Homes, AWorkerHelpsItsOwnHomeFirst) {
  Plan plan;
  for (int32_t domain = 0; domain < 6; ++domain) plan.domains.push_back({{.sequence = domain}});
  ItemQueue queue(plan.domains);
  for (const int32_t expected : {2, 0, 1, 3, 4, 5}) {
    EXPECT_EQ(queue.Next({.index = 2, .first_near = 0, .near = 3})->sequence, expected);
  }
  EXPECT_EQ(queue.Next({}), nullptr);
}

TEST(Homes, AFewWorkersAreWokenInEachHome) {
  ThreadPool pool(Synthetic(kTwoSockets).slots);
  const auto homes_of_two = [&] {
    std::mutex mutex;
    std::set<std::pair<size_t, size_t>> homes;
    std::latch both(2);
    std::atomic<int> arrived = 0;
    const auto task = [&](Worker& worker) {
      if (arrived++ >= 2) return;
      both.arrive_and_wait();
      const std::lock_guard lock(mutex);
      homes.emplace(worker.domain().first_near, worker.domain().near);
    };
    EXPECT_OK(pool.Run(task, 2, false));
    return homes;
  };
  // A worker that has yet to fall asleep may join uncalled.
  int in_a_row = 0;
  EXPECT_TRUE(test::Eventually([&] {
    const bool even = homes_of_two() == std::set<std::pair<size_t, size_t>>{{0, 3}, {3, 3}};
    in_a_row = even ? in_a_row + 1 : 0;
    return in_a_row == 12;
  }));
}

// Fugaku's numbers, all on the CPU that the test has.
std::vector<NumaNode> FourNodes() {
  const Ints cpus = {sched_getcpu()};
  return {{4, cpus}, {5, cpus}, {6, cpus}, {7, cpus}};
}

TEST(HomeMemory, AsksForEachHeadsPagesOfItsOwnNodes) {
  const store::PoolSpec spec{.dtype = DType::kF16,
                             .groups = {{.layers = {0, 2},
                                         .kv_heads = 6,
                                         .key_dim = 128,
                                         .value_dim = 64,
                                         .page_size = 16,
                                         .pages = 64},
                                        {.layers = {1},
                                         .key_dim = 576,
                                         .value_dim = 512,
                                         .v_in_k = true,
                                         .page_size = 3,
                                         .pages = 99}}};
  const store::Layout layout = store::Layout::Of(spec, 4).value();
  EXPECT_EQ(layout.bytes, store::Layout::Of(spec, 1)->bytes);
  std::vector<std::pair<std::span<std::byte>, Ints>> asked;
  const HomeMemory memory(FourNodes(), [&](std::span<std::byte> pages, std::span<const int> nodes) {
    asked.emplace_back(pages, Ints(nodes.begin(), nodes.end()));
    return absl::OkStatus();
  });
  EXPECT_OK(memory.refusal());
  asked.clear();
  const auto buffer = memory.Allocate(layout.bytes, layout.segments).value();
  const auto nodes_at = [&](const char* address) {
    const auto* byte = reinterpret_cast<const std::byte*>(address);
    for (const auto& [pages, nodes] : asked) {
      if (byte >= pages.data() && byte < pages.data() + pages.size()) return nodes;
    }
    return Ints();
  };

  const std::vector<std::vector<Ints>> expected = {{{4}, {5}, {6}, {7}, {4, 5}, {6, 7}},
                                                   {{4, 5, 6, 7}}};
  for (const store::Layer& layer : layout.layers) {
    const store::GroupSpec& group = spec.groups[layer.group];
    const Problem problem{.kv_heads = group.kv_heads, .page_size = group.page_size};
    const CacheLayer cache = layer.In(buffer->data());
    const Tensors tensors{.caches = {&cache, 1}, .head_strides = {&layer.head_stride, 1}};
    for (int32_t head = 0; head < group.kv_heads; ++head) {
      const HeadPages pages = HeadPagesOf(problem, tensors, 0, head);
      for (int32_t page = 0; page < group.pages; ++page) {
        const int64_t vector = pages.layout.VectorAt(page, group.page_size - 1, pages.head);
        const int32_t value_stride = group.v_in_k ? group.key_dim : group.value_dim;
        ASSERT_EQ(nodes_at(pages.k + vector * group.key_dim * 2), expected[layer.group][head]);
        ASSERT_EQ(nodes_at(pages.v + (vector + 1) * value_stride * 2 - 1),
                  expected[layer.group][head]);
      }
    }
  }
}

TEST(HeadsApart, KeepTheirScalesApartToo) {
  Problem problem = test::MakeProblem(DType::kBF16, 8, {{2, 11}}, 3, 3);
  reference::UsePages(problem, 4, DType::kFp8, Scaling::kByToken);
  test::Sample sample(problem, 0);
  sample.appended = 11;
  Tensors tensors = sample.PrepareRun();
  // Each head has a quarter of its stride for each of K, V and their scales.
  constexpr int64_t kQuarter = 64;
  std::vector<float> memory(3 * 4 * kQuarter, NAN);
  const CacheLayer cache{&memory[0], &memory[kQuarter], &memory[2 * kQuarter],
                         &memory[3 * kQuarter]};
  const int64_t stride = 4 * kQuarter * sizeof(float);
  tensors.caches = {&cache, 1};
  tensors.head_strides = {&stride, 1};
  const Backend backend = OpenBackend({}).value();
  const Kernel& kernel = *backend.kernels.front();
  const Plan plan = scheduler::MakePlan(sample.problem, backend.device.topology,
                                        kernel.TilingFor(problem), Mapping::kAuto);
  const Pass pass{&kernel, &plan};
  ASSERT_OK(
      RunAndWait(*backend.runtime, AttentionOp{&sample.problem, tensors, {&pass, 1}}).status());
  EXPECT_OK(reference::Compare(sample));
  const int64_t slot = sample.pages.slots[0].index;
  EXPECT_EQ(cache.v_scales[2 * 4 * kQuarter + slot],
            sample.pages.after[0].OnHost().v_scales[(slot / 4 * 3 + 2) * 4 + slot % 4]);
}

TEST(HomeMemory, ServesWhenBindingIsRefusedAndSaysSoOnce) {
  int calls = 0;
  const HomeMemory memory(FourNodes(), [&](std::span<std::byte>, std::span<const int>) {
    ++calls;
    return absl::PermissionDeniedError("not here");
  });
  EXPECT_EQ(memory.refusal().message(),
            "not here. A head's pages are placed by first touch, and may move");
  constexpr int64_t kBytes = 5'000'001;
  const auto buffer = memory.Allocate(kBytes, {{{0, 7, {3, 1}}, {7, kBytes - 7, {0, 4}}}}).value();
  EXPECT_EQ(std::ranges::count(std::span(static_cast<char*>(buffer->data()), kBytes), 0), kBytes);
  EXPECT_EQ(calls, 1);
}

TEST(HomeMemory, DoesNotUseUpTheProcesssMappings) {
  int64_t calls = 0;
  const HomeMemory memory(FourNodes(), [&](std::span<std::byte>, std::span<const int>) {
    ++calls;
    return absl::OkStatus();
  });
  std::vector<Segment> segments(HomeMemory::kMostBoundSegments);
  for (int64_t i = 0; i < std::ssize(segments); ++i) segments[i] = {i, 1};
  auto first = memory.Allocate(std::ssize(segments), segments).value();
  calls = 0;
  const auto second = memory.Allocate(1, std::span(segments).first(1)).value();
  EXPECT_EQ(calls, 0);
  first.reset();
  EXPECT_OK(memory.Allocate(1, std::span(segments).first(1)).status());
  EXPECT_EQ(calls, 1);
}

// Of an address, or of the thread. With MPOL_F_NODE, it is the node that holds the page.
int PolicyOf(const void* address, int64_t flags) {
  int mode = -1;
  syscall(SYS_get_mempolicy, &mode, nullptr, 0L, address, flags);
  return mode;
}

// Both homes are the node that the test runs on, which may be the only one.
TEST(HomeMemory, LinuxTakesTheRequests) {
  unsigned cpu = 0;
  unsigned node = 0;
  getcpu(&cpu, &node);
  const NumaNode here{static_cast<int>(node), {static_cast<int>(cpu)}};
  EXPECT_FALSE(HomeMemory({here, {1000, here.cpus}}).refusal().ok());
  const HomeMemory memory({here, here});
  if (!memory.refusal().ok()) GTEST_SKIP() << memory.refusal();
  constexpr int64_t kPart = 3 << 20;
  const auto buffer =
      memory.Allocate(3 * kPart, {{{0, kPart, {1, 1}}, {kPart, kPart, {0, 2}}}}).value();
  const char* data = static_cast<char*>(buffer->data());
  EXPECT_EQ(PolicyOf(data + kPart - 1, MPOL_F_ADDR), MPOL_PREFERRED);
  EXPECT_EQ(PolicyOf(data + kPart, MPOL_F_ADDR), MPOL_INTERLEAVE);
  EXPECT_EQ(PolicyOf(data + 2 * kPart, MPOL_F_ADDR), MPOL_DEFAULT);
  EXPECT_EQ(PolicyOf(data, MPOL_F_ADDR | MPOL_F_NODE), here.number);
  memory.Interleaving([&] {
    EXPECT_EQ(PolicyOf(nullptr, 0), MPOL_INTERLEAVE);
    EXPECT_FALSE(HomeMemory({here, here}).refusal().ok());  // As under numactl.
  });
  EXPECT_EQ(PolicyOf(nullptr, 0), MPOL_DEFAULT);
}

}  // namespace
}  // namespace attnd::cpu
