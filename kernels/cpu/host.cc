#include "kernels/cpu/host.h"

#include <algorithm>
#include <map>
#include <memory>

#include <hwloc.h>

namespace attnd::cpu {
namespace {

using Machine = std::unique_ptr<hwloc_topology, decltype(&hwloc_topology_destroy)>;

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

std::string ModelOf(hwloc_obj_t core) {
  for (hwloc_obj_t above = core; above != nullptr; above = above->parent) {
    if (const char* model = hwloc_obj_get_info_by_name(above, "CPUModel")) return model;
  }
  return "CPU";
}

// Takes one core from each domain in turn, so that a few threads still get every cache.
std::vector<hwloc_obj_t> CoresAcrossDomains(hwloc_topology_t machine) {
  std::map<hwloc_obj_t, int> taken;
  std::multimap<int, hwloc_obj_t> by_turn;
  const int depth = hwloc_get_type_or_below_depth(machine, HWLOC_OBJ_CORE);
  for (hwloc_obj_t core = hwloc_get_obj_by_depth(machine, depth, 0); core != nullptr;
       core = core->next_cousin) {
    by_turn.emplace(taken[DomainOf(core)]++, core);
  }
  std::vector<hwloc_obj_t> cores;
  for (const auto& [turn, core] : by_turn) cores.push_back(core);
  return cores;
}

}  // namespace

absl::StatusOr<Host> DescribeHost(int threads, std::optional<double> cpu_limit) {
  hwloc_topology_t handle = nullptr;
  if (hwloc_topology_init(&handle) != 0) return absl::InternalError("hwloc could not start");
  const Machine machine(handle, hwloc_topology_destroy);
  if (hwloc_topology_load(handle) != 0) {
    return absl::InternalError("hwloc could not read this machine's topology");
  }
  if (hwloc_topology_is_thissystem(handle) != 0) {
    const std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)> allowed(
        hwloc_bitmap_alloc(), hwloc_bitmap_free);
    if (hwloc_get_cpubind(handle, allowed.get(), HWLOC_CPUBIND_THREAD) == 0) {
      hwloc_topology_restrict(handle, allowed.get(), 0);
    }
  }

  const std::vector<hwloc_obj_t> cores = CoresAcrossDomains(handle);
  const auto core_count = static_cast<int>(cores.size());
  if (threads == 0) {
    // Rounded down: one thread too many gets the whole group throttled.
    threads = std::clamp(static_cast<int>(cpu_limit.value_or(core_count)), 1, core_count);
  }

  Host host{.model = ModelOf(cores.front()),
            .memory_bytes = static_cast<int64_t>(hwloc_get_root_obj(handle)->total_memory)};
  host.topology.domain_kind = DomainOf(cores.front())->type == HWLOC_OBJ_L3CACHE ? "L3" : "NUMA";
  std::map<hwloc_obj_t, int> indices;
  for (int thread = 0; thread < threads; ++thread) {
    hwloc_obj_t core = cores[thread % core_count];
    hwloc_obj_t domain = DomainOf(core);
    const auto [index, added] = indices.emplace(domain, indices.size());
    if (added) host.topology.domains.push_back({0, CacheBytesOf(domain, core)});
    ++host.topology.domains[index->second].workers;
    // With cores to spare the machine is probably shared, and every tenant would pick the same
    // first cores. A worker then keeps to its domain, and the kernel finds it a free core there.
    host.seats.push_back({index->second, CpusOf(threads < core_count ? domain : core)});
  }
  return host;
}

}  // namespace attnd::cpu
