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
static_assert(kRuns * kRun == 32, "a word has a bit for each of a thread's grades");
constexpr int kDigitBits = 11;
constexpr uint32_t kBins = 1 << kDigitBits;
constexpr int kMostGroups = 4096;
static_assert(kThreads * kRun == kBins, "a thread has one run of the histogram's bins");

struct alignas(16) Run {
  uint32_t words[kRun];
};

// Where a radix search stands. The grades above `top` are chosen, and `wanted` of the next ones.
struct Search {
  uint32_t top;
  int32_t wanted;
  int bits;  // The low bits of `top` that are still open. With none, the next grades equal it.

  __device__ __forceinline__ bool ended() const { return bits == 0 || wanted == 0; }
  __device__ __forceinline__ int shift() const { return max(bits - kDigitBits, 0); }

  // The last wanted grade is number `number`, from 1, of the `size` in bin `digit`.
  __device__ __forceinline__ Search Within(uint32_t digit, int32_t number, int32_t size) const {
    const uint32_t highest = top - (digit << shift());
    const uint32_t lowest = highest >> shift() << shift();
    // No visible candidate's grade shares a bin with kHiddenGrade.
    if (lowest == kHiddenGrade) return {kHiddenGrade, 0, 0};
    return number == size ? Search{lowest - 1, 0, 0} : Search{highest, number, shift()};
  }
};

struct Shared {
  // The highest grades first, and zeros between passes. The extra bin saves a branch, and is not
  // read.
  alignas(16) uint32_t bins[kBins + 1];
  alignas(8) uint8_t marks[kThreads * kRuns];  // For each run, a bit for each of its grades.
  int32_t groups[kMostGroups];
  BlockScan<kThreads> scan;
  Search search;
};

// Candidates in rising order, at places from 0 on.
struct Source {
  const uint32_t* grades;  // By candidate.
  bool in_groups;          // The places go through Shared::groups, or else on from `first`.
  int32_t first;
  int32_t places;

  // It covers whole runs, whose further grades are those of hidden candidates.
  static __device__ __forceinline__ Source Over(const uint32_t* grades, KeyRange candidates) {
    const int32_t first = candidates.begin / kRun * kRun;
    return {grades, false, first, candidates.size() == 0 ? 0 : candidates.end - first};
  }
};

// All threads call each method. The block is bound by its instructions, at about 300 a microsecond
// for each thread, so every one that is done for each grade counts.
class Chooser {
 public:
  __device__ __forceinline__ Chooser(const Source& source, Shared& shared)
      : source_(source), shared_(shared) {}

  // Writes `first_entry` plus each of the best `count` candidates, and returns how many there are.
  __device__ __forceinline__ int32_t Choose(int32_t count, int32_t first_entry, int32_t* list) {
    Search search = source_.places > count ? Search{~0U, count, 32} : Search{kHiddenGrade, 0, 0};
    int32_t written = 0;
    int32_t loaded = -1;
    for (;; search = Narrow(search)) {
      const bool ended = search.ended();
      for (int32_t chunk = 0; chunk < source_.places; chunk += kChunk) {
        if (chunk != loaded) Load(chunk);
        loaded = chunk;
        if (ended) {
          written += Write(chunk, Take(search), first_entry, list + written);
        } else {
          Count(chunk, search);
        }
      }
      if (ended) return written;
    }
  }

 private:
  __device__ __forceinline__ uint32_t CandidateAt(uint32_t place) const {
    if (!source_.in_groups) return source_.first + place;
    return shared_.groups[place / kGradeGroup] * kGradeGroup + place % kGradeGroup;
  }

  __device__ __forceinline__ void Load(int32_t chunk) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int32_t place = chunk + (run * kThreads + threadIdx.x) * kRun;
      const uint32_t* grades = source_.grades + CandidateAt(min(place, source_.places - 1));
      runs_[run] = {};
      if (place < source_.places) runs_[run] = *reinterpret_cast<const Run*>(grades);
    }
  }

  __device__ __forceinline__ void Count(int32_t chunk, const Search& search) {
    const int shift = search.shift();
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (chunk + run * kThreads * kRun >= source_.places) break;
#pragma unroll
      for (const uint32_t grade : runs_[run].words) {
        const uint32_t digit = (search.top - grade) >> shift;
        atomicAdd(&shared_.bins[digit < kBins ? digit : kBins], 1U);
      }
    }
  }

  // To the bin that has the last wanted grade.
  __device__ __forceinline__ Search Narrow(const Search& search) {
    __syncthreads();
    Run& bins = reinterpret_cast<Run*>(shared_.bins)[threadIdx.x];
    const Run own = bins;
    bins = {};
    const uint32_t sum = own.words[0] + own.words[1] + own.words[2] + own.words[3];
    uint32_t number = search.wanted - shared_.scan.Sum(sum).before;
    if (number - 1 < sum) {
      uint32_t digit = threadIdx.x * kRun;
      uint32_t size = own.words[0];
#pragma unroll
      for (int i = 1; i < kRun; ++i) {
        if (number <= size) break;
        number -= size;
        size = own.words[i];
        ++digit;
      }
      shared_.search = search.Within(digit, number, size);
    }
    __syncthreads();
    return shared_.search;
  }

  // Whether each of the thread's own 32 neighbouring places has a grade above `top`. Other threads
  // hold those, so that loads coalesce. A barrier must come before the next call.
  __device__ __forceinline__ uint32_t MarkAbove(uint32_t top) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      uint32_t marks = 0;
#pragma unroll
      for (int i = 0; i < kRun; ++i) marks += runs_[run].words[i] > top ? 1 << i : 0;
      shared_.marks[run * kThreads + threadIdx.x] = marks;
    }
    __syncthreads();
    const auto squeeze = [](uint32_t four_runs) {
      const uint32_t pairs = four_runs | four_runs >> kRun;
      return (pairs & 0xff) | (pairs >> 8 & 0xff00);
    };
    const uint64_t own = reinterpret_cast<const uint64_t*>(shared_.marks)[threadIdx.x];
    return squeeze(own) | squeeze(own >> 32) << 16;
  }

  // Marks the thread's own places that are chosen, and uses up the ties that are wanted.
  __device__ __forceinline__ uint32_t Take(Search& search) {
    uint32_t chosen = MarkAbove(search.top);
    if (search.wanted == 0) return chosen;
    __syncthreads();
    uint32_t ties = MarkAbove(search.top - 1) & ~chosen;
    const PrefixSum sum = shared_.scan.Sum(__popc(ties));
    for (int32_t left = search.wanted - sum.before; left > 0 && ties != 0; --left) {
      chosen |= ties & -ties;
      ties &= ties - 1;
    }
    search.wanted = max(search.wanted - static_cast<int32_t>(sum.total), 0);
    __syncthreads();
    return chosen;
  }

  // Returns how many all threads have written.
  __device__ __forceinline__ int32_t Write(int32_t chunk, uint32_t chosen, int32_t first_entry,
                                           int32_t* list) {
    const PrefixSum sum = shared_.scan.Sum(__popc(chosen));
    const uint32_t first_place = chunk + threadIdx.x * kRuns * kRun;
    for (list += sum.before; chosen != 0; chosen &= chosen - 1) {
      *list++ = first_entry + CandidateAt(first_place + __popc(~chosen & (chosen - 1)));
    }
    __syncthreads();
    return sum.total;
  }

  const Source source_;
  Shared& shared_;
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
#pragma unroll 1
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
    source = {grades, true, 0, chosen * kGradeGroup};
  }
#pragma unroll 1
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
