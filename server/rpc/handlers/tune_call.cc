#include "server/rpc/handlers/tune_call.h"

#include "kernels/base/status_macros.h"
#include "server/engine/devices/footprint.h"
#include "server/engine/tuning/tune_request.h"
#include "server/rpc/convert/checks.h"
#include "server/rpc/convert/enums.h"
#include "server/rpc/convert/projection_requests.h"
#include "server/rpc/convert/requests.h"
#include "server/rpc/convert/tuning_file.h"
#include "server/rpc/convert/wire.h"

namespace attnd::rpc {
namespace {

constexpr int64_t kMostPageSize = 1 << 16;

v1::Setting ToSetting(const engine::Setting& setting) {
  v1::Setting message;
  message.set_kernel(setting.kernel);
  message.set_tile_rows(setting.tile_rows);
  message.set_split_keys(setting.split_keys);
  message.set_mapping(ToWire(kMappings, setting.mapping));
  message.set_stationary(ToWire(kOrders, setting.stationary));
  return message;
}

v1::TuneResponse ToResponse(const engine::TuneResult& result) {
  v1::TuneResponse message;
  message.mutable_tuning()->set_version(kTuningVersion);
  v1::TunedClass& best = *message.mutable_tuning()->add_classes();
  best.set_device_model(result.best.device_model);
  best.set_workers(result.best.workers);
  best.set_shape_class(result.best.shape_class);
  *best.mutable_setting() = ToSetting(result.best.setting);
  for (const engine::Candidate& candidate : result.candidates) {
    v1::Candidate& added = *message.add_candidates();
    *added.mutable_setting() = ToSetting(candidate.setting);
    added.set_kernel_us(candidate.kernel.count() * 1e6);
  }
  return message;
}

absl::StatusOr<Problem> ReadBatch(const v1::TuneRequest& request) {
  const v1::ExplainPlanRequest& batch = request.batch();
  if (!batch.topology().empty() || !batch.placement().kernel().empty() ||
      batch.placement().mapping() != v1::MAPPING_AUTO || batch.options().batch_invariant()) {
    return Invalid(
        "batch sets topology, placement.kernel, placement.mapping or "
        "options.batch_invariant, which leave nothing to tune");
  }
  ATTND_ASSIGN(Problem problem, ReadProblem(batch));
  ATTND_TRY(InRange("page_size", request.page_size(), 0, kMostPageSize));
  problem.page_size = static_cast<int32_t>(request.page_size());
  if (request.kv_dtype() == v1::DATA_TYPE_UNSPECIFIED || request.kv_dtype() == batch.dtype()) {
    return problem;
  }
  ATTND_ASSIGN(problem.quantized, ReadEnum("kv_dtype", request.kv_dtype(), kPoolDTypes));
  if (!IsQuantized(problem.kv_dtype()) || !problem.paged()) {
    return Invalid("kv_dtype is ", EnumName(request.kv_dtype()),
                   ", but must be the batch's, or fp8 or int8 with a page_size");
  }
  // As in a pool that is given no scales. Pools with fixed ones are of the same class.
  problem.scaling = Scaling::kByToken;
  return problem;
}

absl::StatusOr<Projection> ReadProduct(const v1::TuneRequest& request) {
  if (request.has_batch() || request.page_size() != 0 ||
      request.kv_dtype() != v1::DATA_TYPE_UNSPECIFIED) {
    return Invalid("projection is set, so batch, page_size and kv_dtype must be absent");
  }
  const v1::ProjectionOptions& options = request.projection().options();
  if (!request.projection().topology().empty() || !options.kernel().empty() ||
      options.stationary() != v1::STATIONARY_AUTO || options.batch_invariant()) {
    return Invalid(
        "projection sets topology, options.kernel, options.stationary or "
        "options.batch_invariant, which leave nothing to tune");
  }
  return ReadProjection("projection.", request.projection());
}

class Tune final : public Call {
 public:
  using Call::Call;

 private:
  absl::Status Handle() override {
    v1::TuneRequest request;
    ATTND_TRY(Parse(request));
    const auto done = [this](const absl::StatusOr<engine::TuneResult>& result) {
      if (!result.ok()) return Reply(result.status());
      Reply(Serialize(ToResponse(*result)));
    };
    engine::Engine& engine = services().engine;
    if (request.has_projection()) {
      ATTND_ASSIGN(const Projection projection, ReadProduct(request));
      ATTND_TRY(services().limits.CheckWork(projection.flops()));
      std::string device = request.projection().options().device();
      if (device.empty()) device = engine.workers().front()->device().name;
      ATTND_ASSIGN(const engine::Worker* const worker,
                   engine.router().FindWorker("projection.options.device", device));
      ATTND_TRY(Admit(engine::BytesToTune(projection) + engine::PackedBytes(*worker, projection) +
                      engine::ScratchBytes(*worker, projection)));
      return engine::StartTuning(engine.router(), projection, device, {&caller(), &reservation()},
                                 stop_token(), done);
    }
    const Limits& limits = services().limits;
    ATTND_TRY(limits.CheckSequences("batch.sequences", request.batch().sequences_size()));
    ATTND_ASSIGN(Problem problem, ReadBatch(request));
    ATTND_TRY(Admit(engine::BytesToTune(problem)));
    ATTND_TRY(limits.CheckWork(problem));
    return engine::StartTuning(engine.router(), std::move(problem),
                               request.batch().placement().device(), {&caller(), &reservation()},
                               stop_token(), done);
  }
};

}  // namespace

Method TuneMethod() { return MethodOf<Tune>("Tune"); }

}  // namespace attnd::rpc
