#include "server/scheduler/cache_model.h"

#include <algorithm>

#include "server/scheduler/scheduler.h"
#include "server/scheduler/tile_cache.h"

namespace attnd::scheduler {
namespace {

// A stretch of a sampled replay lasts for this many items a worker, where the budget allows it.
constexpr int64_t kWavesPerStretch = 16;
constexpr int64_t kMostStretches = 8;

// Replays one domain's items.
class Replay {
 public:
  Replay(const Problem& problem, const CacheDomain& domain, int32_t tile_keys,
         std::span<const WorkItem> items)
      : problem_(problem), domain_(domain), tile_keys_(tile_keys), items_(items) {}

  // Starts at item `first` with an empty cache, makes `warm_up` reads uncounted, and returns the
  // K/V traffic of the next `reads`.
  Traffic Run(size_t first, int64_t warm_up, int64_t reads) const {
    TileCache cache(domain_.cache_bytes);
    std::vector<WorkItem> workers(domain_.workers);  // `keys` shrinks as a worker reads.
    const int64_t key_bytes = BytesPerKey(problem_);
    Traffic traffic;
    size_t next = first;
    int64_t done = -warm_up;
    for (bool busy = true; busy && done < reads;) {
      busy = false;
      for (WorkItem& work : workers) {
        while (work.keys.size() == 0 && next < items_.size()) work = items_[next++];
        if (work.keys.size() == 0) continue;
        busy = true;
        const int32_t tile = work.keys.begin / tile_keys_;
        const int32_t tile_end =
            std::min((tile + 1) * tile_keys_, problem_.sequences[work.sequence].keys);
        const int32_t end = std::min(tile_end, work.keys.end);
        const bool hit = cache.Read(IdOf(work, tile), (tile_end - tile * tile_keys_) * key_bytes);
        if (done++ >= 0) {
          (hit ? traffic.hit_bytes : traffic.miss_bytes) +=
              static_cast<double>((end - work.keys.begin) * key_bytes);
        }
        work.keys.begin = end;
      }
    }
    return traffic;
  }

  int64_t ReadsOf(const WorkItem& item) const {
    return item.keys.size() == 0
               ? 0
               : CeilDiv(item.keys.end, tile_keys_) - item.keys.begin / tile_keys_;
  }

  // The share of K/V bytes that hit, from about `budget` of the domain's `reads` tile reads.
  double HitRate(int64_t reads, int64_t budget) const {
    if (reads <= budget) return Run(0, 0, reads).hit_rate();
    const int64_t wave = CeilDiv<int64_t>(reads, std::ssize(items_)) * domain_.workers;
    const int64_t stretches =
        std::clamp<int64_t>(budget / (wave * kWavesPerStretch), 1, kMostStretches);
    const int64_t length = budget / stretches;
    std::vector<Traffic> samples;
    size_t first = 0;
    int64_t skipped = 0;
    for (int64_t stretch = 0; stretch < stretches; ++stretch) {
      const int64_t start = (reads - length) / (2 * stretches) * (2 * stretch + 1);
      while (skipped + ReadsOf(items_[first]) <= start) skipped += ReadsOf(items_[first++]);
      samples.push_back(Run(first, length / 4, length - length / 4));
    }
    return Total(samples).hit_rate();
  }

 private:
  // The tile's first vector in K.
  uint64_t IdOf(const WorkItem& item, int32_t tile) const {
    const uint64_t row = problem_.sequences[item.sequence].key_row + tile * tile_keys_;
    return row * problem_.kv_heads + item.kv_head;
  }

  const Problem& problem_;
  CacheDomain domain_;
  int32_t tile_keys_;
  std::span<const WorkItem> items_;
};

}  // namespace

Traffic Total(std::span<const Traffic> domains) {
  Traffic total;
  for (const Traffic& domain : domains) {
    total.hit_bytes += domain.hit_bytes;
    total.miss_bytes += domain.miss_bytes;
  }
  return total;
}

std::vector<Traffic> ModelTraffic(const Problem& problem, const Topology& topology,
                                  const Plan& plan, int64_t max_reads) {
  std::vector<Traffic> domains;
  for (size_t domain = 0; domain < plan.domains.size(); ++domain) {
    const Replay replay(problem, topology.domains[domain], plan.tiling.keys, plan.domains[domain]);
    int64_t reads = 0;
    double kv_bytes = 0;
    double q_bytes = 0;
    for (const WorkItem& item : plan.domains[domain]) {
      reads += replay.ReadsOf(item);
      kv_bytes += static_cast<double>(item.keys.size() * BytesPerKey(problem));
      q_bytes += static_cast<double>(item.rows()) * problem.key_dim * SizeOf(problem.dtype);
    }
    const double hits = kv_bytes * replay.HitRate(reads, max_reads / std::ssize(plan.domains));
    domains.push_back({.hit_bytes = hits, .miss_bytes = kv_bytes - hits + q_bytes});
  }
  return domains;
}

}  // namespace attnd::scheduler
