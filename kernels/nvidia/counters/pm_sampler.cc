#include "kernels/nvidia/counters/pm_sampler.h"

#include <cupti_pmsampling.h>
#include <cupti_profiler_host.h>
#include <cupti_profiler_target.h>
#include <cupti_target.h>

#include "absl/strings/str_cat.h"

namespace attnd::cuda {
namespace {

// The hit rate itself takes two passes over a kernel, which sampling cannot make. These metrics fit
// in one pass.
constexpr const char* kL2Metric = "lts__t_sectors_srcunit_tex.sum";
// The second is the metric's name on the RTX 50 series.
constexpr std::array kDramMetrics = {"dram__sectors_read.sum", "dram__sectors_op_read.sum"};

// A few milliseconds. It is in cycles because the A100 has no timer for it. A shorter interval
// costs the host more, and a longer one mixes more copies with kernels.
constexpr uint64_t kIntervalCycles = 10'000'000;
constexpr size_t kBufferBytes = size_t{16} << 20;
constexpr uint32_t kDecodedSamples = 256;

}  // namespace

absl::StatusOr<std::unique_ptr<SampleFormat>> SampleFormat::For(const Cupti& cupti,
                                                                const char* chip) {
  absl::Status configured;
  for (const char* dram_metric : kDramMetrics) {
    auto format = std::make_unique<SampleFormat>(cupti);
    configured = format->Configure(chip, dram_metric);
    if (configured.ok()) return format;
  }
  return absl::FailedPreconditionError(
      absl::StrCat("CUPTI cannot sample the L2 of a ", chip, " (", configured.message(), ")"));
}

absl::Status SampleFormat::Configure(const char* chip, const char* dram_metric) {
  auto create =
      ATTND_CUPTI_PARAMETERS(CUpti_Profiler_Host_Initialize_Params,
                             .profilerType = CUPTI_PROFILER_TYPE_PM_SAMPLING, .pChipName = chip);
  ATTND_TRY(ATTND_CUPTI_CALL(cupti_, cuptiProfilerHostInitialize, create));
  evaluator_ = create.pHostObject;

  metrics_ = {kL2Metric, dram_metric};
  auto add =
      ATTND_CUPTI_PARAMETERS(CUpti_Profiler_Host_ConfigAddMetrics_Params, .pHostObject = evaluator_,
                             .ppMetricNames = metrics_.data(), .numMetrics = metrics_.size());
  ATTND_TRY(ATTND_CUPTI_CALL(cupti_, cuptiProfilerHostConfigAddMetrics, add));

  auto size = ATTND_CUPTI_PARAMETERS(CUpti_Profiler_Host_GetConfigImageSize_Params,
                                     .pHostObject = evaluator_);
  ATTND_TRY(ATTND_CUPTI_CALL(cupti_, cuptiProfilerHostGetConfigImageSize, size));
  configuration_.resize(size.configImageSize);
  auto get = ATTND_CUPTI_PARAMETERS(
      CUpti_Profiler_Host_GetConfigImage_Params, .pHostObject = evaluator_,
      .configImageSize = configuration_.size(), .pConfigImage = configuration_.data());
  ATTND_TRY(ATTND_CUPTI_CALL(cupti_, cuptiProfilerHostGetConfigImage, get));

  auto passes = ATTND_CUPTI_PARAMETERS(CUpti_Profiler_Host_GetNumOfPasses_Params,
                                       .configImageSize = configuration_.size(),
                                       .pConfigImage = configuration_.data());
  ATTND_TRY(ATTND_CUPTI_CALL(cupti_, cuptiProfilerHostGetNumOfPasses, passes));
  if (passes.numOfPasses == 1) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat("it takes ", passes.numOfPasses, " passes"));
}

SampleFormat::~SampleFormat() {
  if (evaluator_ == nullptr) return;
  auto destroy =
      ATTND_CUPTI_PARAMETERS(CUpti_Profiler_Host_Deinitialize_Params, .pHostObject = evaluator_);
  ATTND_CUPTI_CALL(cupti_, cuptiProfilerHostDeinitialize, destroy).IgnoreError();
}

absl::StatusOr<Sample> SampleFormat::Evaluate(std::span<const uint8_t> decoded, size_t index) {
  std::array<double, 2> values{};
  auto evaluate = ATTND_CUPTI_PARAMETERS(
      CUpti_Profiler_Host_EvaluateToGpuValues_Params, .pHostObject = evaluator_,
      .pCounterDataImage = decoded.data(), .counterDataImageSize = decoded.size(),
      .rangeIndex = index, .ppMetricNames = metrics_.data(), .numMetrics = metrics_.size(),
      .pMetricValues = values.data());
  ATTND_TRY(ATTND_CUPTI_CALL(cupti_, cuptiProfilerHostEvaluateToGpuValues, evaluate));
  return Sample{values[0], values[1]};
}

absl::StatusOr<std::unique_ptr<PmSampler>> PmSampler::Start(const Cupti& cupti, int device) {
  auto sampler = std::make_unique<PmSampler>(cupti);
  ATTND_TRY(sampler->Open(device));
  return sampler;
}

absl::Status PmSampler::Open(int device) {
  // This may be repeated. It is never undone, as that would end every GPU's sampling.
  auto initialise = ATTND_CUPTI_PARAMETERS(CUpti_Profiler_Initialize_Params);
  ATTND_TRY(ATTND_CUPTI_CALL(cupti_, cuptiProfilerInitialize, initialise));
  const auto index = static_cast<size_t>(device);
  auto chip = ATTND_CUPTI_PARAMETERS(CUpti_Device_GetChipName_Params, .deviceIndex = index);
  ATTND_TRY(ATTND_CUPTI_CALL(cupti_, cuptiDeviceGetChipName, chip));
  ATTND_ASSIGN(format_, SampleFormat::For(cupti_, chip.pChipName));

  auto enable = ATTND_CUPTI_PARAMETERS(CUpti_PmSampling_Enable_Params, .deviceIndex = index);
  ATTND_TRY(ATTND_CUPTI_CALL(cupti_, cuptiPmSamplingEnable, enable));
  sampler_ = enable.pPmSamplingObject;
  // It is this call that claims the counters.
  auto configure = ATTND_CUPTI_PARAMETERS(
      CUpti_PmSampling_SetConfig_Params, .pPmSamplingObject = sampler_,
      .configSize = format_->configuration().size(), .pConfig = format_->configuration().data(),
      .hardwareBufferSize = kBufferBytes, .samplingInterval = kIntervalCycles,
      .triggerMode = CUPTI_PM_SAMPLING_TRIGGER_MODE_GPU_SYSCLK_INTERVAL);
  ATTND_TRY(ATTND_CUPTI_CALL(cupti_, cuptiPmSamplingSetConfig, configure));

  auto size = ATTND_CUPTI_PARAMETERS(
      CUpti_PmSampling_GetCounterDataSize_Params, .pPmSamplingObject = sampler_,
      .pMetricNames = format_->metrics().data(), .numMetrics = format_->metrics().size(),
      .maxSamples = kDecodedSamples);
  ATTND_TRY(ATTND_CUPTI_CALL(cupti_, cuptiPmSamplingGetCounterDataSize, size));
  decoded_.resize(size.counterDataSize);

  auto start = ATTND_CUPTI_PARAMETERS(CUpti_PmSampling_Start_Params, .pPmSamplingObject = sampler_);
  ATTND_TRY(ATTND_CUPTI_CALL(cupti_, cuptiPmSamplingStart, start));
  started_ = true;
  return absl::OkStatus();
}

PmSampler::~PmSampler() {
  if (sampler_ == nullptr) return;
  auto stop = ATTND_CUPTI_PARAMETERS(CUpti_PmSampling_Stop_Params, .pPmSamplingObject = sampler_);
  if (started_) ATTND_CUPTI_CALL(cupti_, cuptiPmSamplingStop, stop).IgnoreError();
  auto disable =
      ATTND_CUPTI_PARAMETERS(CUpti_PmSampling_Disable_Params, .pPmSamplingObject = sampler_);
  ATTND_CUPTI_CALL(cupti_, cuptiPmSamplingDisable, disable).IgnoreError();
}

// Replaces what is in `decoded_` with the oldest samples of the buffer, and returns their number.
absl::StatusOr<size_t> PmSampler::Decode() {
  auto clear = ATTND_CUPTI_PARAMETERS(
      CUpti_PmSampling_CounterDataImage_Initialize_Params, .pPmSamplingObject = sampler_,
      .counterDataSize = decoded_.size(), .pCounterData = decoded_.data());
  ATTND_TRY(ATTND_CUPTI_CALL(cupti_, cuptiPmSamplingCounterDataImageInitialize, clear));

  auto decode = ATTND_CUPTI_PARAMETERS(
      CUpti_PmSampling_DecodeData_Params, .pPmSamplingObject = sampler_,
      .pCounterDataImage = decoded_.data(), .counterDataImageSize = decoded_.size());
  const absl::Status status = ATTND_CUPTI_CALL(cupti_, cuptiPmSamplingDecodeData, decode);
  if (decode.overflow != 0) {
    return absl::DataLossError("the GPU's samples were not read in time, and some are lost");
  }
  ATTND_TRY(status);

  auto count = ATTND_CUPTI_PARAMETERS(CUpti_PmSampling_GetCounterDataInfo_Params,
                                      .pCounterDataImage = decoded_.data(),
                                      .counterDataImageSize = decoded_.size());
  ATTND_TRY(ATTND_CUPTI_CALL(cupti_, cuptiPmSamplingGetCounterDataInfo, count));
  return count.numCompletedSamples;
}

absl::StatusOr<std::vector<Sample>> PmSampler::Drain() {
  std::vector<Sample> samples;
  // CUPTI's reason for stopping does not always tell whether more is waiting.
  for (size_t count = kDecodedSamples; count == kDecodedSamples;) {
    ATTND_ASSIGN(count, Decode());
    for (size_t index = 0; index < count; ++index) {
      ATTND_ASSIGN(samples.emplace_back(), format_->Evaluate(decoded_, index));
    }
  }
  return samples;
}

}  // namespace attnd::cuda
