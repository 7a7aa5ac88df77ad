#include "server/scheduler/models/cache_model.h"

#include <algorithm>
#include <random>

#include "server/scheduler/attention/scheduler.h"
#include "server/scheduler/models/tile_cache.h"

namespace attnd::scheduler {
namespace {

// A stretch of a sampled replay lasts for this many items a worker, where the budget allows it.
constexpr int64_t kWavesPerStretch = 16;
constexpr int64_t kMostStretches = 8;

// Replays one domain's items.
class Replay {
 public:
  Replay(const Problem& problem, const CacheDomain& domain, const Tiling& tiling,
         std::span<const WorkItem> items, std::minstd_rand& random)
      : problem_(problem),
        cache_bytes_(domain.cache_bytes),
        workers_(domain.workers * tiling.items_per_worker),
        tile_keys_(tiling.keys),
        items_(items),
        random_(random) {}

  // Starts at item `first` with an empty cache, makes `warm_up` reads uncounted, and returns the
  // K/V traffic of the next `reads`.
  Traffic Run(size_t first, int64_t warm_up, int64_t reads) {
    TileCache cache(cache_bytes_);
    // The running items. Each one's `keys` shrinks as it reads, and it is removed after its last
    // tile.
    std::vector<WorkItem> workers;
    const int64_t key_bytes = BytesPerKey(problem_);
    Traffic traffic;
    size_t next = first;
    for (int64_t done = -warm_up; done < reads;) {
      if (workers.empty()) next = StartWave(next, workers);
      if (workers.empty()) break;
      WorkItem& work = workers[random_() * workers.size() / std::minstd_rand::modulus];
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
      if (work.keys.size() > 0) continue;
      work = workers.back();
      workers.pop_back();
    }
    return traffic;
  }

  int64_t ReadsOf(const WorkItem& item) const {
    return item.keys.size() == 0
               ? 0
               : CeilDiv(item.keys.end, tile_keys_) - item.keys.begin / tile_keys_;
  }

  // The share of K/V bytes that hit, from about `budget` of the domain's `reads` tile reads.
  double HitRate(int64_t reads, int64_t budget) {
    if (reads <= budget) return Run(0, 0, reads).hit_rate();
    const int64_t wave = CeilDiv<int64_t>(reads, std::ssize(items_)) * workers_;
    const int64_t stretches =
        std::clamp<int64_t>(budget / (wave * kWavesPerStretch), 1, kMostStretches);
    const int64_t length = budget / stretches;
    // Hits fall as a wave goes on, so only whole waves are a fair sample.
    const int64_t warm_up = length / 4 / wave * wave;
    const int64_t counted = length < wave ? length : (length - warm_up) / wave * wave;
    std::vector<Traffic> samples;
    size_t first = 0;
    int64_t skipped = 0;
    for (int64_t stretch = 0; stretch < stretches; ++stretch) {
      // A stretch starts near the middle of its share of the reads. The middle itself is often
      // where one head gives way to the next, which is not typical.
      const int64_t start = (reads - length) / (101 * stretches) * (101 * stretch + 47);
      while (skipped + ReadsOf(items_[first]) <= start) skipped += ReadsOf(items_[first++]);
      samples.push_back(Run(first, warm_up, counted));
    }
    return Total(samples).hit_rate();
  }

 private:
  // Gives out the items from `next` on, and returns the first that is left.
  size_t StartWave(size_t next, std::vector<WorkItem>& workers) const {
    for (; next < items_.size() && std::ssize(workers) < workers_; ++next) {
      if (items_[next].keys.size() > 0) workers.push_back(items_[next]);
    }
    return next;
  }

  // A tile's id is the index of its first vector in K. The model does not see the entries of an
  // index list, and takes each query's to start at a place of its own among the keys.
  uint64_t IdOf(const WorkItem& item, int32_t tile) const {
    constexpr int64_t kLargePrime = 2'654'435'761;
    const Sequence& sequence = problem_.sequences[item.sequence];
    if (problem_.lists) {
      tile = static_cast<int32_t>((tile + item.first_query * kLargePrime) %
                                  CeilDiv(sequence.keys, tile_keys_));
    }
    const uint64_t row = sequence.key_row + tile * tile_keys_;
    return row * problem_.kv_heads + item.kv_head;
  }

  const Problem& problem_;
  int64_t cache_bytes_;
  int32_t workers_;
  int32_t tile_keys_;
  std::span<const WorkItem> items_;
  std::minstd_rand& random_;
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
  std::minstd_rand random;
  for (size_t domain = 0; domain < plan.domains.size(); ++domain) {
    Replay replay(problem, topology.domains[domain], plan.tiling, plan.domains[domain], random);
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
