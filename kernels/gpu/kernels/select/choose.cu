// A block takes one list. A radix search finds the lowest grade that is chosen, and the candidates
// that reach it are then written in their own order. The grades stay in registers if they fit.
//
// The n best keys lie in the n groups with the highest maxima. So for a long list the block first
// chooses those groups, and then reads no others.
#include "kernels/api/rules/lists.h"
#include "kernels/gpu/kernels/scan.cuh"
#include "kernels/gpu/kernels/select/grades.cuh"

namespace attnd::gpu {
namespace {

constexpr int kThreads = 512;
constexpr int kRun = 4;   // The grades in one load.
constexpr int kRuns = 8;  // Of a thread.
constexpr int kChunk = kThreads * kRuns * kRun;
constexpr int kDigitBits = 11;
constexpr uint32_t kBins = 1 << kDigitBits;
constexpr int kMostGroups = 4096;
static_assert(kThreads * kRun == kBins, "a thread has one run of the histogram's bins");

struct alignas(16) Run {
  uint32_t words[kRun];
};

// The grades above `grade` are chosen, and the first `ties` that equal it.
struct Threshold {
  uint32_t grade;
  int32_t ties;
};

// The bin that has the threshold.
struct Bin {
  uint32_t digit;
  int32_t wanted;  // Of its grades.
  bool whole;
};

struct Shared {
  // The highest grades first, and zeros between passes. The extra bin saves a branch, and is not
  // read.
  alignas(16) uint32_t bins[kBins + 1];
  // A byte for each run. Its low bits mark the grades above the threshold, and its high bits ties.
  uint64_t marks[kThreads];
  int32_t groups[kMostGroups];
  BlockScan<kThreads> scan;
  Bin found;
};
static_assert(sizeof(uint64_t) == kRuns);

// Candidates in rising order, at places from 0 on.
struct Source {
  const uint32_t* grades;  // By candidate.
  const int32_t* groups;   // The places go through these, or if it is null, on from `first`.
  int32_t first;
  int32_t places;

  // It covers whole runs, whose further grades are those of hidden candidates.
  static __device__ __forceinline__ Source Over(const uint32_t* grades, KeyRange candidates) {
    const int32_t first = candidates.begin / kRun * kRun;
    return {grades, nullptr, first, candidates.size() == 0 ? 0 : candidates.end - first};
  }

  __device__ __forceinline__ int32_t CandidateAt(uint32_t place) const {
    if (groups == nullptr) return first + place;
    return groups[place / kGradeGroup] * kGradeGroup + place % kGradeGroup;
  }
};

// All threads call each method.
class Chooser {
 public:
  __device__ __forceinline__ Chooser(const Source& source, Shared& shared)
      : source_(source), shared_(shared) {}

  // Writes `first_entry` plus each of the best `count` candidates, and returns how many there are.
  __device__ __forceinline__ int32_t Choose(int32_t count, int32_t first_entry, int32_t* list) {
    Threshold threshold = source_.places > count ? Search(count) : Threshold{kHiddenGrade, 0};
    int32_t written = 0;
    for (int32_t chunk = 0; chunk < source_.places; chunk += kChunk) {
      Load(chunk);
      written += Write(threshold, first_entry, list + written);
    }
    return written;
  }

 private:
  __device__ __forceinline__ void Load(int32_t chunk) {
    if (chunk == chunk_) return;
    chunk_ = chunk;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int32_t place = chunk + (run * kThreads + threadIdx.x) * kRun;
      runs_[run] = {};
      if (place >= source_.places) continue;
      runs_[run] = *reinterpret_cast<const Run*>(source_.grades + source_.CandidateAt(place));
    }
  }

  // Counts the grades from `top` down, in bins of 2^shift.
  __device__ __forceinline__ void Count(uint32_t top, int shift) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (chunk_ + run * kThreads * kRun >= source_.places) continue;
#pragma unroll
      for (const uint32_t grade : runs_[run].words) {
        const uint32_t digit = (top - grade) >> shift;
        atomicAdd(&shared_.bins[digit < kBins ? digit : kBins], 1U);
      }
    }
  }

  __device__ __forceinline__ Bin FindBin(int32_t wanted) {
    __syncthreads();
    Run& bins = reinterpret_cast<Run*>(shared_.bins)[threadIdx.x];
    const Run own = bins;
    bins = {};
    wanted -= shared_.scan.Sum(own.words[0] + own.words[1] + own.words[2] + own.words[3]).before;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const auto size = static_cast<int32_t>(own.words[i]);
      if (wanted > 0 && wanted <= size) {
        shared_.found = {threadIdx.x * kRun + i, wanted, wanted == size};
      }
      wanted -= size;
    }
    __syncthreads();
    return shared_.found;
  }

  // There are more places than are wanted.
  __device__ __forceinline__ Threshold Search(int32_t wanted) {
    uint32_t top = ~0U;
    for (int bits = 32; bits > 0; bits -= kDigitBits) {
      const int shift = max(bits - kDigitBits, 0);
      for (int32_t chunk = 0; chunk < source_.places; chunk += kChunk) {
        Load(chunk);
        Count(top, shift);
      }
      const Bin bin = FindBin(wanted);
      top -= bin.digit << shift;
      wanted = bin.wanted;
      const uint32_t lowest = top >> shift << shift;
      // No grade of a visible candidate shares the first pass's last bin with kHiddenGrade.
      if (lowest == kHiddenGrade) return {kHiddenGrade, 0};
      if (bin.whole) return {lowest - 1, 0};
    }
    return {top, wanted};
  }

  // Returns the marks of the thread's own neighbouring places, which loads would not coalesce on.
  __device__ __forceinline__ uint64_t Mark(Threshold threshold) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      uint32_t marks = 0;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (runs_[run].words[i] > threshold.grade) marks |= 1 << i;
        if (runs_[run].words[i] == threshold.grade) marks |= 1 << kRun << i;
      }
      reinterpret_cast<uint8_t*>(shared_.marks)[run * kThreads + threadIdx.x] = marks;
    }
    __syncthreads();
    return shared_.marks[threadIdx.x];
  }

  // Writes the chunk's chosen candidates and returns their number. It uses up the threshold's ties.
  __device__ __forceinline__ int32_t Write(Threshold& threshold, int32_t first_entry,
                                           int32_t* list) {
    constexpr uint64_t kLowBits = 0x0f0f0f0f0f0f0f0f;
    const uint64_t marks = Mark(threshold);
    const uint64_t above = marks & kLowBits;
    const uint64_t tied = threshold.ties > 0 ? marks >> kRun & kLowBits : 0;
    static_assert(kChunk < 1 << 16, "both counts share a word");
    const PrefixSum sum = shared_.scan.Sum(__popcll(above) | __popcll(tied) << 16);
    const auto taken = [&](uint32_t counts) {
      return min(static_cast<int32_t>(counts >> 16), threshold.ties);
    };
    int32_t ties = threshold.ties - taken(sum.before);
    list += (sum.before & 0xffff) + taken(sum.before);
    for (uint64_t bits = above | (ties > 0 ? tied : 0); bits != 0; bits &= bits - 1) {
      const int bit = __popcll(~bits & (bits - 1));
      if ((tied >> bit & 1) != 0 && ties-- <= 0) continue;
      const int run = threadIdx.x * kRuns + bit / 8;
      *list++ = first_entry + source_.CandidateAt(chunk_ + run * kRun + bit % 8);
    }
    const int32_t written = (sum.total & 0xffff) + taken(sum.total);
    threshold.ties -= taken(sum.total);
    __syncthreads();
    return written;
  }

  const Source source_;
  Shared& shared_;
  int32_t chunk_ = -1;  // The first place in `runs_`.
  Run runs_[kRuns];
};

ATTND_SHARED bool StartsWithGroups(int32_t count, int32_t candidates) {
  return count <= kMostGroups && candidates > kChunk && candidates / kGradeGroup > count;
}

__global__ __launch_bounds__(kThreads, 2) void ChooseLists(const ChooseArguments arguments) {
  __shared__ Shared shared;
  LetNextStart();
  const GradedQuery query = arguments.queries[blockIdx.x / arguments.lists_per_query];
  const int64_t first_grade =
      query.first_grade + int64_t{query.pitch} * (blockIdx.x % arguments.lists_per_query);
  uint32_t* const grades = arguments.grades + first_grade;
  int32_t* const list = arguments.indices + int64_t{arguments.count} * blockIdx.x;
  reinterpret_cast<Run*>(shared.bins)[threadIdx.x] = {};
  AwaitPrevious();
  for (int32_t block = query.local.begin + threadIdx.x; block < query.local.end;
       block += kThreads) {
    if (grades[block] != kHiddenGrade) grades[block] = kTopGrade;
  }
  __syncthreads();

  const KeyRange candidates = query.candidates;
  bool of_groups =
      arguments.maxima != nullptr && StartsWithGroups(arguments.count, candidates.size());
  Source source =
      of_groups
          ? Source::Over(arguments.maxima + first_grade / kGradeGroup,
                         {candidates.begin / kGradeGroup, CeilDiv(candidates.end, kGradeGroup)})
          : Source::Over(grades, candidates);
  // Both rounds run the same code, which is then fetched once.
  int32_t chosen = 0;
  for (;; of_groups = false) {
    chosen = Chooser(source, shared)
                 .Choose(arguments.count, of_groups ? 0 : query.first_entry,
                         of_groups ? shared.groups : list);
    if (!of_groups) break;
    source = {grades, shared.groups, 0, chosen * kGradeGroup};
  }
  for (int64_t place = chosen + threadIdx.x; place < arguments.count; place += kThreads) {
    list[place] = kNoIndex;
  }
}

}  // namespace

bool WantsMaxima(int32_t count, int32_t candidates) { return StartsWithGroups(count, candidates); }

Error LaunchChoose(const ChooseArguments& arguments, uint32_t lists, StreamHandle stream) {
  return LaunchOverlapped<ChooseLists>(lists, kThreads, stream, arguments);
}

}  // namespace attnd::gpu
