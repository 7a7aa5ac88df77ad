#include "kernels/cpu/host/host.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <memory>
#include <set>

#include <hwloc.h>
#include <pthread.h>
#include <sched.h>
#include <sys/auxv.h>

namespace attnd::cpu {
namespace {

using Machine = std::unique_ptr<hwloc_topology, decltype(&hwloc_topology_destroy)>;
using CpuSet = std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)>;

// A core memory group of the A64FX. Linux often reports no caches there.
constexpr int kCmgCores = 12;
constexpr int64_t kCmgCacheBytes = 8 << 20;
// The chip has up to this many more cores, which are the operating system's.
constexpr int kMostAssistants = 4;

std::vector<int> CpusOf(hwloc_obj_t object) {
  std::vector<int> cpus;
  for (int cpu = hwloc_bitmap_first(object->cpuset); cpu >= 0;
       cpu = hwloc_bitmap_next(object->cpuset, cpu)) {
    cpus.push_back(cpu);
  }
  return cpus;
}

hwloc_obj_t LastCacheOf(hwloc_obj_t core) {
  hwloc_obj_t cache = nullptr;
  for (hwloc_obj_t above = core; above != nullptr; above = above->parent) {
    if (hwloc_obj_type_is_dcache(above->type) != 0) cache = above;
  }
  return cache;
}

// A core's L3, or its NUMA node where that is smaller or there is no L3.
hwloc_obj_t DomainOf(hwloc_obj_t core) {
  hwloc_obj_t domain = core;
  while (domain->parent != nullptr && domain->type != HWLOC_OBJ_L3CACHE &&
         domain->memory_arity == 0) {
    domain = domain->parent;
  }
  return domain;
}

// NUMA nodes that divide one cache each get their part of it.
int64_t CacheBytesOf(hwloc_obj_t domain, hwloc_obj_t core) {
  hwloc_obj_t cache = LastCacheOf(core);
  if (cache == nullptr) return 0;
  return static_cast<int64_t>(cache->attr->cache.size) * hwloc_bitmap_weight(domain->cpuset) /
         hwloc_bitmap_weight(cache->cpuset);
}

// What hwloc says of an object or of one above it, or nothing.
std::string InfoOf(hwloc_obj_t object, const char* name) {
  for (hwloc_obj_t above = object; above != nullptr; above = above->parent) {
    if (const char* value = hwloc_obj_get_info_by_name(above, name)) return value;
  }
  return "";
}

Processor X86ProcessorOf(hwloc_obj_t cpu) {
  const std::string vendor = InfoOf(cpu, "CPUVendor");
  if (vendor == "GenuineIntel") return Processor::kIntel;
  const int64_t family = std::strtol(InfoOf(cpu, "CPUFamilyNumber").c_str(), nullptr, 10);
  return vendor == "AuthenticAMD" && family >= 0x19 ? Processor::kZen3OrLater : Processor::kOther;
}

std::string ModelOf(hwloc_obj_t cpu) {
  const std::string model = InfoOf(cpu, "CPUModel");
  return model.empty() ? "CPU" : model;
}

// With those that the process's cgroup may not use.
int AllCpusOf(hwloc_obj_t object) { return hwloc_bitmap_weight(object->complete_cpuset); }

// An A64FX, or an assumed topology of its shape. A real machine of that shape, such as a virtual
// one that shows a single L2, has no cores to leave to the system.
bool HasCmgs(hwloc_topology_t machine, bool a64fx) {
  const int last = hwloc_get_nbobjs_by_type(machine, HWLOC_OBJ_PU) - 1;
  hwloc_obj_t cpu = hwloc_get_obj_by_type(machine, HWLOC_OBJ_PU, last);  // Never an assistant.
  const int cpus = AllCpusOf(DomainOf(cpu));
  if (cpus > kCmgCores + kMostAssistants) return false;
  if (a64fx) return true;
  if (hwloc_topology_is_thissystem(machine) != 0) return false;
  hwloc_obj_t cache = LastCacheOf(cpu);
  return cpus >= kCmgCores && cache != nullptr && cache->type == HWLOC_OBJ_L2CACHE &&
         AllCpusOf(cache) >= cpus;
}

// They have NUMA nodes of their own, or else the lowest numbers in their CMGs' nodes.
CpuSet AssistantsOf(hwloc_topology_t machine) {
  CpuSet assistants(hwloc_bitmap_alloc(), hwloc_bitmap_free);
  for (hwloc_obj_t node = hwloc_get_obj_by_type(machine, HWLOC_OBJ_NUMANODE, 0); node != nullptr;
       node = node->next_cousin) {
    const int cpus = AllCpusOf(node);
    int count = cpus <= kMostAssistants ? cpus : cpus - kCmgCores;
    for (int cpu = -1; count > 0 && count <= kMostAssistants; --count) {
      cpu = hwloc_bitmap_next(node->complete_cpuset, cpu);
      hwloc_bitmap_set(assistants.get(), cpu);
    }
  }
  return assistants;
}

// A restriction that would leave no CPU fails, and changes nothing.
void KeepToUsableCpus(hwloc_topology_t machine, bool cmgs) {
  const CpuSet assistants = AssistantsOf(machine);  // Before the nodes lose any CPUs.
  const CpuSet usable(hwloc_bitmap_alloc(), hwloc_bitmap_free);
  if (hwloc_topology_is_thissystem(machine) != 0 &&
      hwloc_get_cpubind(machine, usable.get(), HWLOC_CPUBIND_THREAD) == 0) {
    hwloc_topology_restrict(machine, usable.get(), 0);
  }
  if (!cmgs) return;
  hwloc_bitmap_andnot(usable.get(), hwloc_get_root_obj(machine)->cpuset, assistants.get());
  hwloc_topology_restrict(machine, usable.get(), 0);
}

// The nearest NUMA node, or null if that has no memory or the process may use none.
hwloc_obj_t NodeOf(hwloc_obj_t core) {
  hwloc_obj_t above = core;
  while (above != nullptr && above->memory_arity == 0) above = above->parent;
  hwloc_obj_t node = above == nullptr ? nullptr : above->memory_first_child;
  return node != nullptr && node->total_memory > 0 ? node : nullptr;
}

// Takes one core from each domain in turn, and one domain from each node in turn, so that a few
// threads still get every cache and every memory.
std::vector<hwloc_obj_t> CoresAcrossDomains(hwloc_topology_t machine) {
  std::map<hwloc_obj_t, int> taken;
  std::map<hwloc_obj_t, std::set<hwloc_obj_t>> domains_by_node;
  std::multimap<std::pair<int, size_t>, hwloc_obj_t> by_turn;
  const int depth = hwloc_get_type_or_below_depth(machine, HWLOC_OBJ_CORE);
  for (hwloc_obj_t core = hwloc_get_obj_by_depth(machine, depth, 0); core != nullptr;
       core = core->next_cousin) {
    // A core that has a NUMA node to itself outlasts a restriction, with no CPUs.
    if (hwloc_bitmap_iszero(core->cpuset) != 0) continue;
    std::set<hwloc_obj_t>& neighbours = domains_by_node[NodeOf(core)];
    neighbours.insert(DomainOf(core));
    by_turn.emplace(std::pair(taken[DomainOf(core)]++, neighbours.size()), core);
  }
  std::vector<hwloc_obj_t> cores;
  for (const auto& [turn, core] : by_turn) cores.push_back(core);
  return cores;
}

// Lists the domains and homes of `cores` in the machine's order, and returns each domain's number.
std::map<hwloc_obj_t, int> ListDomains(std::vector<hwloc_obj_t> cores, bool cmgs, Host& host) {
  std::ranges::sort(cores, {}, &hwloc_obj::logical_index);
  const bool placed =
      std::ranges::all_of(cores, NodeOf) && NodeOf(cores.front()) != NodeOf(cores.back());
  std::map<hwloc_obj_t, int> numbers;
  for (hwloc_obj_t core : cores) {
    hwloc_obj_t domain = DomainOf(core);
    if (!numbers.emplace(domain, numbers.size()).second) continue;
    const int node = placed ? static_cast<int>(NodeOf(core)->os_index) : 0;
    if (host.homes.empty() || host.homes.back().number != node) host.homes.push_back({node});
    host.topology.domains.push_back(
        {.workers = 0,
         .cache_bytes = cmgs ? kCmgCacheBytes : CacheBytesOf(domain, core),
         .home = static_cast<int32_t>(host.homes.size()) - 1});
  }
  return numbers;
}

}  // namespace

bool IsA64fx() {
#ifdef __aarch64__
  // With this capability, Linux answers for the register. Its implementer is 0x46, and its part 1.
  if ((getauxval(AT_HWCAP) & HWCAP_CPUID) != 0) {
    uint64_t id = 0;
    asm volatile("mrs %0, midr_el1" : "=r"(id));
    return (id & 0xff00fff0) == 0x46000010;
  }
#endif
  return false;
}

absl::StatusOr<Host> DescribeHost(int threads, std::optional<double> cpu_limit, bool a64fx) {
  hwloc_topology_t handle = nullptr;
  if (hwloc_topology_init(&handle) != 0) return absl::InternalError("hwloc could not start");
  const Machine machine(handle, hwloc_topology_destroy);
  if (hwloc_topology_load(handle) != 0) {
    return absl::InternalError("hwloc could not read this machine's topology");
  }
  const bool cmgs = HasCmgs(handle, a64fx);
  KeepToUsableCpus(handle, cmgs);

  std::vector<hwloc_obj_t> cores = CoresAcrossDomains(handle);
  const auto core_count = static_cast<int>(cores.size());
  if (threads == 0) {
    // Rounded down: one thread too many gets the whole group throttled.
    threads = std::clamp(static_cast<int>(cpu_limit.value_or(core_count)), 1, core_count);
  }
  cores.resize(std::min(threads, core_count));

  Host host{.model = a64fx ? "Fujitsu A64FX" : ModelOf(cores.front()),
            .processor = a64fx ? Processor::kA64fx : X86ProcessorOf(cores.front()),
            .memory_bytes = static_cast<int64_t>(hwloc_get_root_obj(handle)->total_memory)};
  const bool l3 = DomainOf(cores.front())->type == HWLOC_OBJ_L3CACHE;
  host.topology.domain_kind = l3 ? "L3" : "NUMA";
  if (cmgs) host.topology.domain_kind = "CMG";
  const std::map<hwloc_obj_t, int> numbers = ListDomains(cores, cmgs, host);
  for (int thread = 0; thread < threads; ++thread) {
    hwloc_obj_t core = cores[thread % core_count];
    const int number = numbers.at(DomainOf(core));
    CacheDomain& domain = host.topology.domains[number];
    ++domain.workers;
    // With cores to spare the machine is probably shared, and every tenant would pick the same
    // first cores. A worker then keeps to its domain, and the kernel finds it a free core there.
    const std::vector<int> own = CpusOf(threads < core_count ? DomainOf(core) : core);
    host.slots.push_back({number, own, domain.home});
    std::ranges::copy(own, std::back_inserter(host.homes[domain.home].cpus));
  }
  if (host.homes.size() == 1) host.homes.clear();
  return host;
}

void PinThisThread(const std::vector<int>& cpus) {
  std::vector<cpu_set_t> set(std::ranges::max(cpus) / CPU_SETSIZE + 1);
  const size_t bytes = set.size() * sizeof(cpu_set_t);
  for (const int cpu : cpus) CPU_SET_S(cpu, bytes, set.data());
  pthread_setaffinity_np(pthread_self(), bytes, set.data());
}

}  // namespace attnd::cpu
