#include "tests/cuda/counters/fake_cupti.h"

#include <cstring>

#include <cupti_pmsampling.h>
#include <cupti_profiler_host.h>
#include <cupti_profiler_target.h>
#include <cupti_target.h>

std::array<attnd::test::FakeGpu, 2>& attnd::test::FakeGpus() {
  static std::array<FakeGpu, 2> gpus;
  return gpus;
}

namespace {

using attnd::test::FakeGpu;

// Decoded data is a count, and then that many samples.
constexpr size_t kSampleBytes = 2 * sizeof(double);
size_t OffsetOf(size_t sample) { return sizeof(size_t) + sample * kSampleBytes; }

FakeGpu& GpuOf(const auto* p) { return *reinterpret_cast<FakeGpu*>(p->pPmSamplingObject); }

}  // namespace

// Defines a function, whose struct is `p`, with the given statements before it succeeds.
#define FAKE(function, type, ...)                  \
  CUptiResult function([[maybe_unused]] type* p) { \
    __VA_ARGS__;                                   \
    return CUPTI_SUCCESS;                          \
  }

FAKE(cuptiProfilerInitialize, CUpti_Profiler_Initialize_Params)
FAKE(cuptiDeviceGetChipName, CUpti_Device_GetChipName_Params, p->pChipName = "GH100")
FAKE(cuptiProfilerHostInitialize, CUpti_Profiler_Host_Initialize_Params)
FAKE(cuptiProfilerHostConfigAddMetrics, CUpti_Profiler_Host_ConfigAddMetrics_Params)
FAKE(cuptiProfilerHostGetConfigImageSize, CUpti_Profiler_Host_GetConfigImageSize_Params)
FAKE(cuptiProfilerHostGetConfigImage, CUpti_Profiler_Host_GetConfigImage_Params)
FAKE(cuptiProfilerHostGetNumOfPasses, CUpti_Profiler_Host_GetNumOfPasses_Params, p->numOfPasses = 1)
FAKE(cuptiProfilerHostEvaluateToGpuValues, CUpti_Profiler_Host_EvaluateToGpuValues_Params,
     std::memcpy(p->pMetricValues, p->pCounterDataImage + OffsetOf(p->rangeIndex), kSampleBytes))
FAKE(cuptiPmSamplingGetCounterDataSize, CUpti_PmSampling_GetCounterDataSize_Params,
     p->counterDataSize = OffsetOf(p->maxSamples))
FAKE(cuptiPmSamplingCounterDataImageInitialize, CUpti_PmSampling_CounterDataImage_Initialize_Params,
     std::memset(p->pCounterData, 0, p->counterDataSize))
FAKE(cuptiPmSamplingGetCounterDataInfo, CUpti_PmSampling_GetCounterDataInfo_Params,
     std::memcpy(&p->numCompletedSamples, p->pCounterDataImage, sizeof(size_t)))
FAKE(cuptiPmSamplingStart, CUpti_PmSampling_Start_Params, GpuOf(p).sampling = true)
FAKE(cuptiPmSamplingStop, CUpti_PmSampling_Stop_Params, GpuOf(p).sampling = false)
FAKE(cuptiPmSamplingDisable, CUpti_PmSampling_Disable_Params,
     GpuOf(p).enabled = GpuOf(p).overflowed = false)

CUptiResult cuptiGetResultString(CUptiResult /*result*/, const char** str) {
  *str = "refused";
  return CUPTI_SUCCESS;
}

CUptiResult cuptiPmSamplingEnable(CUpti_PmSampling_Enable_Params* p) {
  FakeGpu& gpu = attnd::test::FakeGpus().at(p->deviceIndex);
  if (gpu.enabled) return CUPTI_ERROR_INVALID_OPERATION;
  gpu.enabled = true;
  p->pPmSamplingObject = reinterpret_cast<CUpti_PmSampling_Object*>(&gpu);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiPmSamplingSetConfig(CUpti_PmSampling_SetConfig_Params* p) {
  ++GpuOf(p).claims;
  return GpuOf(p).claim;
}

CUptiResult cuptiPmSamplingDecodeData(CUpti_PmSampling_DecodeData_Params* p) {
  FakeGpu& gpu = GpuOf(p);
  p->overflow = gpu.overflowed ? 1 : 0;
  if (gpu.overflowed) return CUPTI_ERROR_OUT_OF_MEMORY;
  size_t count = 0;
  std::memcpy(&count, p->pCounterDataImage, sizeof(count));
  for (; !gpu.buffer.empty() && OffsetOf(count) < p->counterDataImageSize; gpu.buffer.pop_front()) {
    std::memcpy(p->pCounterDataImage + OffsetOf(count++), gpu.buffer.front().data(), kSampleBytes);
  }
  std::memcpy(p->pCounterDataImage, &count, sizeof(count));
  return CUPTI_SUCCESS;
}
