#include "kernels/gpu/select.h"

#include <algorithm>

#include "kernels/base/status_macros.h"
#include "kernels/gpu/kernels/select/plan.h"
#include "kernels/gpu/staging.h"

namespace attnd::gpu {
namespace {

// 128 MiB hold the grades of 256 queries on 128K keys, which is a block to choose for each place
// that an H100 has.
constexpr int64_t kMostGrades = int64_t{32} << 20;

class Selection final : public Work {
 public:
  Selection(const Call& call, const SelectOp& operation)
      : call_(call),
        operation_(operation),
        lists_(operation.selector.ListsFor(*operation.problem)),
        spec_(*std::ranges::find_if(call.gpu.score_kernels,
                                    [&](const ScoreSpec& spec) {
                                      return spec.supports(*operation.problem, operation.selector);
                                    })),
        staging_(call, *operation.problem, operation.tensors, false) {}

  bool CopiesIn() const override { return staging_.CopiesIn(); }

  absl::Status Prepare() override {
    ATTND_TRY(staging_.Prepare());
    const Problem& problem = *operation_.problem;
    // A call that takes no turns is cut too, as it can be cancelled only between pieces.
    const Seconds piece = call_.piece > Seconds() ? call_.piece : RunControl().piece;
    plan_ = PlanSelect(problem, operation_.selector, spec_.tiling(problem, operation_.selector),
                       {call_.gpu.multiprocessors, kMostGrades, piece});
    if (plan_.pieces.empty()) return absl::OkStatus();
    ATTND_TRY(call_.tables.Get<ScoreItem>(plan_.items, score_.items));
    ATTND_TRY(call_.tables.Get<GradedQuery>(plan_.queries, queries_));
    ATTND_TRY(StageOwnTensors());
    return AllocateScratch();
  }

  absl::Status Enqueue(Launcher& launcher) override {
    ATTND_TRY(staging_.EnqueueAppend(launcher.stream()));
    return launcher.InPieces(plan_.pieces.size(), false, [&](size_t piece, StreamHandle stream) {
      return Launch(plan_.pieces[piece], stream);
    });
  }

  absl::Status Fetch() override {
    if (plan_.pieces.empty() || !ResultGoesToHost()) return absl::OkStatus();
    return call_.context.Download(operation_.own.indices, indices_, ResultBytes(), call_.stop);
  }

 private:
  bool ResultGoesToHost() const { return operation_.own.indices_memory == Memory::kHost; }
  int64_t EntriesIn(int64_t rows) const { return rows * lists_.heads * lists_.entries; }
  int64_t ResultBytes() const {
    return EntriesIn(operation_.problem->query_rows()) * int64_t{sizeof(int32_t)};
  }

  absl::Status StageOwnTensors() {
    score_.block = operation_.selector.block;
    if (score_.block == 0) {
      const Problem& problem = *operation_.problem;
      const int64_t bytes = problem.query_rows() * problem.q_heads * int64_t{sizeof(float)};
      ATTND_ASSIGN(void* weights, staging_.StageInput(operation_.own.weights, bytes));
      score_.weights = static_cast<float*>(weights);
    }
    void* indices = operation_.own.indices;
    if (ResultGoesToHost()) {
      ATTND_ASSIGN(indices, call_.context.Allocate(ResultBytes()));
    }
    indices_ = static_cast<int32_t*>(indices);
    return absl::OkStatus();
  }

  absl::Status AllocateScratch() {
    const int64_t bytes =
        std::ranges::max(plan_.pieces, {}, &SelectPiece::grades).grades * int64_t{sizeof(uint32_t)};
    ATTND_ASSIGN(void* grades, call_.context.Allocate(bytes));
    score_.grades = static_cast<uint32_t*>(grades);
    const auto wants_maxima = [&](const GradedQuery& query) {
      return WantsMaxima(lists_.entries, query.candidates.size());
    };
    if (score_.block > 0 || std::ranges::none_of(plan_.queries, wants_maxima)) {
      return absl::OkStatus();
    }
    ATTND_ASSIGN(void* maxima, call_.context.Allocate(bytes / kGradeGroup));
    score_.maxima = static_cast<uint32_t*>(maxima);
    return absl::OkStatus();
  }

  absl::Status Launch(const SelectPiece& piece, StreamHandle stream) {
    if (score_.block > 0) {
      ATTND_GPU_TRY(MemsetAsync(score_.grades, 0, piece.grades * sizeof(uint32_t), stream));
    }
    if (piece.blocks > 0) {
      ScoreArguments score = score_;
      score.items += piece.first_item;
      ATTND_GPU_CHECK(spec_.launch(staging_.arguments(), score, piece.blocks, stream));
    }
    const ChooseArguments choose{.queries = queries_ + piece.first_row,
                                 .lists_per_query = lists_.heads,
                                 .count = lists_.entries,
                                 .grades = score_.grades,
                                 .maxima = score_.maxima,
                                 .indices = indices_ + EntriesIn(piece.first_row)};
    ATTND_GPU_CHECK(LaunchChoose(choose, piece.rows * lists_.heads, stream));
    return absl::OkStatus();
  }

  const Call& call_;
  const SelectOp& operation_;
  const KeyLists lists_;
  const ScoreSpec& spec_;
  Staging staging_;
  SelectPlan plan_;
  ScoreArguments score_{};  // Its items are those of all pieces.
  const GradedQuery* queries_ = nullptr;
  int32_t* indices_ = nullptr;
};

}  // namespace

std::unique_ptr<Work> MakeWork(const Call& call, const SelectOp& operation) {
  return std::make_unique<Selection>(call, operation);
}

}  // namespace attnd::gpu
