// Decode's two products, which read K and V where they lie and widen them in registers. A panel's
// rows share each load. Up to 16 sums leave half of the registers for operands, and memory, which
// gives an A64FX core about 10 bytes a cycle, is slower than the arithmetic.
#include "kernels/cpu/a64fx/detect.h"
#include "kernels/cpu/a64fx/sve_elements.h"
#include "kernels/cpu/a64fx/sve_kernels.h"
#include "kernels/cpu/simd/with_type.h"

namespace attnd::a64fx::sve {
namespace {

constexpr int kSums = 16;
static_assert(cpu::kStoredRowsStep % kSums == 0);

// Moves `upcoming` on. Where cache lines are as long as a run, its first piece stands for all of
// it.
class Prefetcher {
 public:
  explicit Prefetcher(cpu::Upcoming& upcoming) : upcoming_(upcoming), line_(CacheLineBytes()) {}

  // Prefetches what is due after reading this many more bytes.
  void Advance(int64_t bytes) {
    constexpr int kPieceBytes = cpu::Upcoming::kPieceBytes;
    for (bool due = upcoming_.Earn(bytes); due; due = upcoming_.Earn(0)) {
      const char* const* run = upcoming_.TakeRun();
      for (uint64_t at = 0; at < cpu::Upcoming::kRunBytes; at += line_) {
        __builtin_prefetch(run[at / kPieceBytes] + at % kPieceBytes, 0, cpu::kIntoL2);
      }
    }
  }

 private:
  cpu::Upcoming& upcoming_;
  uint64_t line_;
};

template <DType Type>
int64_t ChunkBytes() {
  return 2 * Lanes() * SizeOf(Type);
}

// Reads half of the chunk with that index, in the form that StoredRows describes. The compiler
// shares what the two halves have in common.
template <DType Type>
Floats LoadHalf(const char* from, int chunk, int half) {
  if constexpr (Type == DType::kBF16) {
    const Bits pairs = svreinterpret_u32(Load(reinterpret_cast<const uint16_t*>(from), chunk));
    return svreinterpret_f32(half == 0 ? svlsl_x(All(), pairs, 16)
                                       : svand_x(All(), pairs, 0xffff0000));
  } else if constexpr (Type == DType::kFp8) {
    const svuint16_t halves = svreinterpret_u16(
        Fp8AsF16(svld1sb_vnum_s16(All(), reinterpret_cast<const int8_t*>(from), chunk)));
    return svcvt_f32_x(All(), svreinterpret_f16(half == 0 ? svunpklo(halves) : svunpkhi(halves)));
  } else {
    return LoadAs<Type>(All(), from, 2 * chunk + half);
  }
}

// Adds neighbouring lanes: a's sums, and then b's.
Floats AddPairs(Floats a, Floats b) { return svadd_x(All(), svuzp1(a, b), svuzp2(a, b)); }

// Stores the totals of kSums vectors, times `scale`. On A64FX, FADDV takes longer than a key's
// product. So lanes are added in pairs, which halves the number of terms in every total at once, as
// long as that number is even.
void StoreTotals(Registers<kSums> sums, float scale, float* totals) {
  const auto four = [&](int first) {
    return AddPairs(AddPairs(sums[first], sums[first + 1]),
                    AddPairs(sums[first + 2], sums[first + 3]));
  };
  if (Lanes() == kSums) {
    const Floats all = AddPairs(AddPairs(four(0), four(4)), AddPairs(four(8), four(12)));
    return Store(totals, 0, svmul_x(All(), all, scale));
  }
  // At other vector lengths, the remaining terms of each total are gathered.
  float terms[kSums / 4 * cpu::kMostLanes];
#pragma GCC unroll 4
  for (int i = 0; i < kSums / 4; ++i) Store(terms, i, four(4 * i));
  const int each = static_cast<int>(Lanes() / 4);
  for (int first = 0; first < kSums; first += Lanes()) {
    const svbool_t active = Within(first, kSums);
    Floats total = Splat(0);
    for (int term = 0; term < each; ++term) {
      const Ints indices = svindex_s32(first * each + term, each);
      total = svadd_x(All(), total, svld1_gather_index(active, terms, indices));
    }
    svst1(active, totals + first, svmul_x(All(), total, scale));
  }
}

// Writes the scores [key][row] of kSums / Rows keys.
template <DType Type, int Rows>
void ScoreKeys(const char* const* keys, int dim, const float* queries, float scale, float* scores) {
  Registers<kSums>::Zeroed([&](auto sums) {
    const int64_t end = int64_t{dim} * SizeOf(Type);
    const int64_t last = end - ChunkBytes<Type>();
    for (int64_t at = 0; at < end; at += ChunkBytes<Type>(), queries += 2 * Rows * Lanes()) {
#pragma GCC unroll 32
      for (int step = 0; step < 2 * kSums; ++step) {
        // Four sums take a chunk's first half, and then its second.
        const int sum = step / 8 * 4 + step % 4;
        const int half = step / 4 % 2;
        AddProduct(sums[sum], LoadHalf<Type>(keys[sum / Rows] + (at < last ? at : last), 0, half),
                   Load(queries, sum % Rows * 2 + half));
      }
    }
    StoreTotals(sums, scale, scores);
  });
}

template <DType Type, int Rows>
[[gnu::flatten, gnu::noinline]] void ScoreAs(const cpu::Panel& panel, cpu::StoredRows keys,
                                             float scale, cpu::Upcoming& ahead) {
  constexpr int kKeys = kSums / Rows;
  const int64_t chunks = (keys.dim + 2 * Lanes() - 1) / (2 * Lanes());
  Prefetcher prefetcher(ahead);
  for (int first = 0; first < keys.count; first += kKeys) {
    const int count = keys.count - first < kKeys ? keys.count - first : kKeys;
    prefetcher.Advance(count * chunks * ChunkBytes<Type>());
    ScoreKeys<Type, Rows>(keys.rows + first, keys.dim, panel.queries, scale,
                          panel.scores + first * Rows);
  }
}

// Adds Chunks chunks of every value, from element `d` on, to `output`. A tile's sum starts from
// zero, so rounding errors grow with the tiles and not with the keys.
template <DType Type, int Rows, int Chunks>
void AccumulateChunks(const cpu::Panel& panel, cpu::StoredRows values, int64_t d, float* output,
                      Prefetcher& prefetcher) {
  constexpr int kCount = Chunks * Rows * 2;
  constexpr int kRunKeys = 8;  // The keys between two bursts of prefetches.
  Registers<kCount>::Zeroed([&](auto sums) {
    const float* probabilities = panel.scores;
    for (int key = 0; key < values.count;) {
      const int end = key + kRunKeys < values.count ? key + kRunKeys : values.count;
      prefetcher.Advance((end - key) * Chunks * ChunkBytes<Type>());
#pragma GCC unroll 1
      for (; key < end; ++key, probabilities += Rows) {
        const char* value = values.rows[key] + d * SizeOf(Type);
        sums.Each([&](int i) {
          AddProduct(sums[i], Splat(probabilities[i / 2 % Rows]),
                     LoadHalf<Type>(value, i / 2 / Rows, i % 2));
        });
      }
    }
    sums.Each([&](int i) {
      Store(output, i, svmla_x(All(), sums[i], Load(output, i), panel.decay[i / 2 % Rows]));
    });
  });
}

// Takes the elements from `d` on in passes of Chunks chunks, and what is left in narrower ones.
template <DType Type, int Rows, int Chunks>
void AccumulateFrom(const cpu::Panel& panel, cpu::StoredRows values, int64_t d,
                    Prefetcher& prefetcher) {
  const int64_t pass = Chunks * 2 * Lanes();
  // The last single chunk ends with the row.
  for (; d + (Chunks > 1 ? pass : 1) <= values.dim; d += pass) {
    AccumulateChunks<Type, Rows, Chunks>(panel, values,
                                         d + pass < values.dim ? d : values.dim - pass,
                                         panel.output + d * Rows, prefetcher);
  }
  if constexpr (Chunks > 1) AccumulateFrom<Type, Rows, Chunks / 2>(panel, values, d, prefetcher);
}

template <DType Type, int Rows>
[[gnu::flatten, gnu::noinline]] void AccumulateAs(const cpu::Panel& panel, cpu::StoredRows values,
                                                  cpu::Upcoming& ahead) {
  Prefetcher prefetcher(ahead);
  AccumulateFrom<Type, Rows, (Rows > 2 ? 2 : 4)>(panel, values, 0, prefetcher);
}

}  // namespace

void ScoreStored(const cpu::Panel& panel, cpu::StoredRows keys, float scale, cpu::Upcoming& ahead) {
  cpu::WithShape(panel, Lanes(), keys.type,
                 [&]<DType Type, int Rows>() { ScoreAs<Type, Rows>(panel, keys, scale, ahead); });
}

void AccumulateStored(const cpu::Panel& panel, cpu::StoredRows values, cpu::Upcoming& ahead) {
  cpu::WithShape(panel, Lanes(), values.type,
                 [&]<DType Type, int Rows>() { AccumulateAs<Type, Rows>(panel, values, ahead); });
}

void ScaleKeys(const cpu::Panel& panel, const float* factors, int count) {
  const svuint32_t keys =
      svdiv_x(All(), svindex_u32(0, 1), static_cast<uint32_t>(Lanes() / panel.line_keys));
  for (int line = 0; line < count; ++line, factors += panel.line_keys) {
    Store(panel.scores, line, svmul_x(All(), Load(panel.scores, line), svtbl(Load(factors), keys)));
  }
}

// Lists the pieces in address order, so that a run is one long cache line.
void ListPieces(const char* const* rows, int count, int row_pieces, const char** pieces) {
  const auto step = static_cast<int64_t>(svcntd());
  for (int row = 0; row < count; ++row, pieces += row_pieces) {
    for (int64_t i = 0; i < row_pieces; i += step) {
      const auto start = reinterpret_cast<uint64_t>(rows[row]) + i * cpu::Upcoming::kPieceBytes;
      svst1(svwhilelt_b64(i, int64_t{row_pieces}), reinterpret_cast<uint64_t*>(pieces + i),
            svindex_u64(start, cpu::Upcoming::kPieceBytes));
    }
  }
}

}  // namespace attnd::a64fx::sve
