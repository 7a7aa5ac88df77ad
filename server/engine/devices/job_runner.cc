#include "server/engine/devices/job_runner.h"

#include "absl/container/inlined_vector.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "server/base/no_throw.h"
#include "server/engine/devices/joined_attention.h"

namespace attnd::engine {

// A shared launch is short, so it runs to its end even if some of its calls are cancelled. If it
// fails, each call runs alone and gets its own answer.
void JobRunner::Run(std::span<Job> jobs, const RunControl& control,
                    absl::FunctionRef<void()> enqueued) {
  if (jobs.size() > 1) {
    const Launch launch{control, enqueued};
    if (const auto shared = Attempt(jobs, launch); shared.ok()) {
      for (Job& job : jobs) Conclude(job, shared, launch.start);
      return;
    }
  }
  for (Job& job : jobs) {
    if (job.call.stop.stop_requested()) {
      job.result = absl::CancelledError("stopped in the queue");
      continue;
    }
    Launch launch{control, enqueued};
    launch.control.stop = job.call.stop;
    Conclude(job, Attempt({&job, 1}, launch), launch.start);
  }
}

absl::StatusOr<Report> JobRunner::Attempt(std::span<const Job> jobs, Launch launch) {
  launch.report.device = backend_.device.name;
  launch.report.calls = std::ssize(jobs);
  const auto run = [&]<typename Kind>(const Kind&) {
    absl::InlinedVector<const Kind*, 8> batch;
    for (const Job& job : jobs) batch.push_back(&std::get<Kind>(job.call.work));
    return Run(Batch<Kind>(batch), launch);
  };
  ATTND_TRY(NoThrow([&] { return std::visit(run, jobs.front().call.work); }));
  metrics_.batch_calls.Observe(static_cast<double>(jobs.size()));
  return std::move(launch.report);
}

absl::Status JobRunner::Run(Batch<AttentionWork> batch, Launch& launch) {
  const auto execute = [&](const AttentionOp& operation) {
    const bool empty = operation.passes.empty() && operation.tensors.slots.empty();
    return empty ? absl::OkStatus() : Execute(operation, launch);
  };
  if (batch.size() == 1) return Attend(*batch.front(), launch, execute);

  const JoinedAttention joined(batch);
  AttentionWork work = joined.work();
  ATTND_TRY(CheckPlanSizes(*work.problem, work.route).status());
  std::vector<AttentionRows> callers;
  for (const AttentionWork* call : batch) callers.push_back(RowsOf(*call));
  if (batch.front()->tensors.memory == Memory::kDevice) {
    return Attend(work, launch, [&](const AttentionOp& operation) {
      return Execute(GatheredAttentionOp{operation, callers}, launch);
    });
  }
  const JoinedHostTensors tensors(callers, work);
  ATTND_TRY(Attend(work, launch, execute));
  tensors.Scatter();
  return absl::OkStatus();
}

absl::Status JobRunner::Run(Batch<ProjectionWork> batch, Launch& launch) {
  absl::InlinedVector<TokenRows, 1> rows;
  int32_t tokens = 0;
  for (const ProjectionWork* call : batch) tokens += rows.emplace_back(call->rows).tokens;
  const ProjectionWork& first = *batch.front();
  ATTND_ASSIGN(const auto planned, Resize(first.planned, tokens));
  Report& report = launch.report;
  report.kernel = planned->kernel.name;
  report.precision = planned->kernel.kernel->precision();
  ProjectionOp operation{planned->With(nullptr), rows};
  report.plan = Clock::now() - launch.start;

  std::unique_ptr<Weight> packed;
  if (const auto* given = std::get_if<InlineWeight>(&first.weight)) {
    const Projection& sizes = planned->projection;
    ATTND_ASSIGN(packed, backend_.runtime->Pack(sizes.dtype, sizes.outputs, sizes.inputs,
                                                given->weight, given->bias));
    operation.bound.weight = packed.get();
    report.copy = Clock::now() - launch.start - report.plan;
  } else {
    operation.bound.weight = std::get<const Weight*>(first.weight);
  }
  ATTND_TRY(Execute(operation, launch));
  report.projections = {projector_.Count(*planned)};
  return absl::OkStatus();
}

absl::Status JobRunner::Run(Batch<FusedWork> batch, Launch& launch) {
  LayerProjections layer = batch.front()->projections;
  absl::InlinedVector<TokenRows, 1> rows;
  int32_t tokens = 0;
  for (const FusedWork* call : batch) tokens += rows.emplace_back(call->projections.rows).tokens;
  for (ResidentProjection& each : layer.resident) {
    ATTND_ASSIGN(each.planned, Resize(each.planned, tokens));
  }
  const auto execute = [&](const AttentionOp& attention) -> absl::Status {
    const Operation operation = layer.Around(attention, rows);
    launch.report.plan = Clock::now() - launch.start;
    ATTND_TRY(Execute(operation, launch));
    Count(layer, launch.report);
    return absl::OkStatus();
  };
  if (batch.size() == 1) return Attend(batch.front()->attention, launch, execute);

  std::vector<const AttentionWork*> attention;
  std::vector<int32_t> positions;
  for (const FusedWork* call : batch) {
    attention.push_back(&call->attention);
    const std::span<const int32_t> own = call->projections.positions;
    positions.insert(positions.end(), own.begin(), own.end());
  }
  layer.positions = positions;
  const JoinedAttention joined(attention);
  ATTND_TRY(CheckPlanSizes(*joined.work().problem, joined.work().route).status());
  return Attend(joined.work(), launch, execute);
}

absl::Status JobRunner::Run(Batch<SelectOp> batch, Launch& launch) const {
  launch.report.kernel = kSelectKernel;
  return Execute(*batch.front(), launch);
}

JobRunner::Passes JobRunner::Plan(const AttentionWork& work, Report& report) {
  Passes planned{work.plans ? *work.plans : plans_.Get(*work.problem, work.route)};
  auto& [plans, passes] = planned;
  for (size_t pass = 0; pass < kPasses; ++pass) {
    if (plans[pass] == nullptr) continue;
    const CheckedKernel& chosen = *work.route.kernels[pass];
    const Kernel& kernel = *chosen.kernel;
    if (plans[pass]->plan.size() > 0) passes.push_back({&kernel, &plans[pass]->plan});
    if (report.kernel != chosen.name) {
      absl::StrAppend(&report.kernel, report.kernel.empty() ? "" : "+", chosen.name);
    }
    if (kernel.precision() != Precision::kExact) report.precision = kernel.precision();
  }
  return planned;
}

void JobRunner::Count(const AttentionWork& work, const Passes& ran) {
  const Problem& problem = *work.problem;
  const Plans& plans = ran.plans;
  metrics_.batch_sequences.Observe(static_cast<double>(problem.sequences.size()));
  metrics_.query_tokens.Increment(static_cast<double>(problem.query_rows()));
  metrics_.key_tokens.Increment(static_cast<double>(problem.key_rows()));
  for (size_t pass = 0; pass < kPasses; ++pass) {
    if (plans[pass] == nullptr) continue;
    work.route.kernels[pass]->flops->Increment(plans[pass]->flops);
    traffic_.Count(plans[pass]);
  }
}

void JobRunner::Count(const LayerProjections& layer, Report& report) const {
  for (const ResidentProjection& each : layer.resident) {
    report.projections.push_back(projector_.Count(*each.planned));
  }
}

absl::Status JobRunner::Attend(const AttentionWork& work, Launch& launch,
                               absl::FunctionRef<absl::Status(const AttentionOp&)> run) {
  const Passes planned = Plan(work, launch.report);
  launch.report.plan = Clock::now() - launch.start;
  ATTND_TRY(run({work.problem, work.tensors, planned.passes}));
  Count(work, planned);
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<const PlannedProjection>> JobRunner::Resize(
    const std::shared_ptr<const PlannedProjection>& planned, int32_t tokens) {
  Projection projection = planned->projection;
  if (projection.tokens == tokens) return planned;
  projection.tokens = tokens;
  return projector_.Choose(projection, planned->placement);
}

absl::Status JobRunner::Execute(const Operation& operation, Launch& launch) const {
  const std::unique_ptr<Completion> completion =
      backend_.runtime->Enqueue(operation, launch.control);
  launch.enqueued();
  ATTND_ASSIGN(const KernelTimes times, completion->Wait());
  launch.report.queue = times.wait;
  launch.report.copy += times.copy;
  launch.report.compute = times.kernel;
  return absl::OkStatus();
}

void JobRunner::Conclude(Job& job, absl::StatusOr<Report> result, Clock::time_point start) const {
  job.result = std::move(result);
  if (!job.result.ok()) return;
  Report& report = *job.result;
  report.queue += start - job.submitted;
  metrics_.queue_seconds.Observe(report.queue.count());
  metrics_.plan_seconds.Observe(report.plan.count());
  metrics_.copy_seconds.Observe(report.copy.count());
  metrics_.kernel_seconds.Observe(report.compute.count());
}

}  // namespace attnd::engine
