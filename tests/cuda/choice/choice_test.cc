// What the NVIDIA module offers on each generation, from its properties alone. No GPU is needed.
#include <algorithm>
#include <cstdlib>
#include <string>
#include <vector>

#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <gmock/gmock.h>

#include "kernels/api/backend.h"

namespace attnd::test {
namespace {

using testing::Contains;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;
using testing::StartsWith;

struct Gpu {
  std::string name;
  int major;
  int minor;
  int multiprocessors;
  int l2_mib;
  size_t shared_kib;  // The most that a block can have.
};

// The H200's are as its driver reports them. The others are from NVIDIA's specifications.
const Gpu kT4{"Tesla T4", 7, 5, 40, 4, 64};
const Gpu kA100{"NVIDIA A100-SXM4-80GB", 8, 0, 108, 40, 163};
const Gpu kH200{"NVIDIA H200", 9, 0, 132, 60, 227};
const Gpu kB200{"NVIDIA B200", 10, 0, 148, 126, 227};
const Gpu kRtx5090{"NVIDIA GeForce RTX 5090", 12, 0, 170, 96, 99};
const Gpu kLater{"a later GPU", 13, 0, 200, 128, 227};

absl::StatusOr<Backend> OfferOn(const Gpu& gpu) {
  using Offer = absl::StatusOr<Backend> (*)(const cudaDeviceProp&);
  void* module = dlopen(ATTND_CUDA_MODULE, RTLD_NOW | RTLD_LOCAL);
  if (module == nullptr) return absl::NotFoundError(dlerror());
  cudaDeviceProp device{};
  gpu.name.copy(static_cast<char*>(device.name), sizeof(device.name) - 1);
  device.major = gpu.major;
  device.minor = gpu.minor;
  device.multiProcessorCount = gpu.multiprocessors;
  device.l2CacheSize = gpu.l2_mib << 20;
  device.sharedMemPerBlockOptin = gpu.shared_kib << 10;
  return (*static_cast<const Offer*>(dlsym(module, "attnd_cuda_offer")))(device);
}

Problem Prefill(int32_t dim = 128, DType dtype = DType::kBF16) {
  Problem problem{.dtype = dtype, .q_heads = 32, .kv_heads = 8, .key_dim = dim, .value_dim = dim};
  problem.rules.causal = true;
  problem.Append(4096, 4096);
  return problem;
}

// The kernels that take the problem. The server uses the first unless it is tuned.
std::vector<std::string> Candidates(const Gpu& gpu, const Problem& problem, bool decode = false) {
  const Backend backend = OfferOn(gpu).value();
  std::vector<std::string> names;
  for (const auto& kernel : backend.kernels) {
    if (kernel->precision() == Precision::kExact && (decode || !kernel->for_decode()) &&
        kernel->Supports(problem)) {
      names.push_back(kernel->name());
    }
  }
  return names;
}

std::vector<std::string> AllNames(const Gpu& gpu) {
  const Backend backend = OfferOn(gpu).value();
  std::vector<std::string> names;
  names.reserve(backend.kernels.size() + backend.projection_kernels.size());
  for (const auto& kernel : backend.kernels) names.push_back(kernel->name());
  for (const auto& kernel : backend.projection_kernels) names.push_back(kernel->name());
  return names;
}

// Skips the test in a build that leaves out the Tile kernels of any of the three.
class TileChoice : public testing::Test {
  void SetUp() override {
    if (std::string(ATTND_TILE_BUILT) != "90,100,120") GTEST_SKIP() << "Tile kernels are left out";
  }
};

std::vector<std::string> Own(std::vector<std::string> names) {
  std::erase(names, "cudnn");
  return names;
}

TEST(CudaChoice, AmpereHasThePortableKernels) {
  EXPECT_THAT(Candidates(kA100, Prefill()), ElementsAre("cuda-mma"));
}

TEST_F(TileChoice, HopperKeepsItsOwnKernelsFirst) {
  EXPECT_THAT(
      Own(Candidates(kH200, Prefill())),
      ElementsAre("hopper-wgmma", "hopper-wide", "cuda-mma", "tile-128x128", "tile-64x128"));
}

TEST_F(TileChoice, BlackwellPrefersTiles) {
  EXPECT_THAT(Own(Candidates(kB200, Prefill())),
              ElementsAre("tile-256x128", "tile-128x128", "cuda-mma"));
  EXPECT_THAT(Own(Candidates(kRtx5090, Prefill(64, DType::kF16))),
              ElementsAre("tile-128x64", "tile-64x64", "cuda-mma"));
  for (const Gpu& gpu : {kB200, kRtx5090}) EXPECT_THAT(OfferOn(gpu)->device.warnings, IsEmpty());
}

TEST(CudaChoice, BlackwellTakesTheRestWithTheGeneralKernel) {
  Problem capped = Prefill();
  capped.softcap = 30;
  for (const Gpu& gpu : {kB200, kRtx5090}) {
    for (const Problem& problem : {capped, Prefill(256), Prefill(37), Prefill(128, DType::kF32)}) {
      EXPECT_THAT(Candidates(gpu, problem), ElementsAre("cuda-mma")) << gpu.name;
    }
  }
}

TEST(CudaChoice, EveryGenerationDecodesAndProjects) {
  for (const Gpu& gpu : {kA100, kH200, kB200, kRtx5090}) {
    EXPECT_EQ(Candidates(gpu, Prefill(), true).front(), "cuda-decode") << gpu.name;
    EXPECT_THAT(AllNames(gpu), Contains("cuda-project")) << gpu.name;
  }
}

TEST(CudaChoice, HopperHasAFastKernelForLatentsInEachCache) {
  for (const auto cache : {std::optional<DType>(), {DType::kFp8}, {DType::kInt8}}) {
    Problem problem{.dtype = DType::kBF16,
                    .q_heads = 16,
                    .kv_heads = 1,
                    .key_dim = 576,
                    .value_dim = 512,
                    .v_in_k = true,
                    .page_size = 64};
    problem.quantized = cache;
    problem.Append(1, 4096);
    EXPECT_EQ(Candidates(kH200, problem, true).front(), "hopper-wide");
  }
}

Problem ScaledByToken(DType dtype, DType cache) {
  Problem problem = Prefill(128, dtype);
  problem.page_size = 16;
  problem.quantized = cache;
  problem.scaling = Scaling::kByToken;
  return problem;
}

TEST(CudaChoice, ScalesByTokenLoseNoKernel) {
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    for (const DType cache : {DType::kFp8, DType::kInt8}) {
      const Problem by_token = ScaledByToken(dtype, cache);
      Problem fixed = by_token;
      fixed.scaling = Scaling::kFixed;
      fixed.key_scales = fixed.value_scales = std::vector<float>(fixed.kv_heads, 1);
      for (const Gpu& gpu : {kA100, kH200, kB200, kRtx5090}) {
        const Backend backend = OfferOn(gpu).value();
        for (const auto& kernel : backend.kernels) {
          EXPECT_EQ(kernel->Supports(by_token), kernel->Supports(fixed))
              << kernel->name() << " on " << gpu.name;
        }
      }
    }
  }
}

TEST(CudaChoice, ListsOfBlocksGetTheDecodeKernelInBothPhases) {
  for (Problem problem : {Prefill(), ScaledByToken(DType::kBF16, DType::kFp8)}) {
    problem.lists = {.entries = 16, .block = 128, .heads = problem.kv_heads};
    for (const Gpu& gpu : {kA100, kH200, kB200, kRtx5090}) {
      EXPECT_EQ(Candidates(gpu, problem, true).front(), "cuda-decode") << gpu.name;
      EXPECT_EQ(Candidates(gpu, problem).front(), "cuda-sparse") << gpu.name;
    }
  }
}

TEST(CudaChoice, ABiasKeepsDecodeAndHoppersPrefill) {
  for (const int32_t dim : {64, 128}) {
    Problem problem = Prefill(dim);
    problem.bias = {.elements = 4096, .key_stride = 1};
    EXPECT_EQ(Candidates(kH200, problem).front(), "hopper-wgmma");
    for (const Gpu& gpu : {kA100, kB200, kRtx5090}) {
      EXPECT_EQ(Candidates(gpu, problem, true).front(), "cuda-decode") << gpu.name;
      EXPECT_THAT(Candidates(gpu, problem), ElementsAre("cuda-mma")) << gpu.name;
    }
  }
}

TEST(CudaChoice, TheGeneralKernelTakesAllOptionsAtOnce) {
  Problem problem = Prefill(576, DType::kF32);
  problem.value_dim = MlaRecord::kLatent;
  problem.v_in_k = true;
  problem.page_size = 64;
  problem.quantized = DType::kFp8;
  problem.scaling = Scaling::kMlaRecord;
  problem.lists = {.entries = 2048};
  problem.bias = {.elements = 1};
  for (const Gpu& gpu : {kA100, kH200, kB200, kRtx5090}) {
    EXPECT_THAT(Candidates(gpu, problem), ElementsAre("cuda-mma")) << gpu.name;
  }
}

const ProjectionKernel& FirstFor(const Backend& backend, const Projection& projection) {
  return **std::ranges::find_if(backend.projection_kernels,
                                [&](const auto& kernel) { return kernel->Supports(projection); });
}

TEST(CudaChoice, HopperSplitsOnlyFewTokensOrFewTiles) {
  const Backend backend = OfferOn(kH200).value();
  const auto name = [&](int32_t tokens, int32_t inputs, int32_t outputs, bool invariant = false) {
    return FirstFor(backend, {DType::kBF16, tokens, inputs, outputs, invariant}).name();
  };
  EXPECT_EQ(name(64, 4096, 128'256), "hopper-project-split");
  EXPECT_EQ(name(256, 8192, 1024), "hopper-project-split");
  EXPECT_EQ(name(100, 4096, 6146), "hopper-project-split");
  EXPECT_EQ(name(160, 4096, 6144), "hopper-project");
  EXPECT_EQ(name(256, 8192, 1024, /*invariant=*/true), "hopper-project");
  EXPECT_EQ(name(1, 4096, 6144, /*invariant=*/true), "hopper-project");
}

// Where the products are the limit, the time follows the sums of whole waves of tiles.
TEST(CudaChoice, HopperTilesFitAnyNumberOfTokens) {
  const Backend backend = OfferOn(kH200).value();
  for (const int32_t outputs : {4096, 5120, 6144, 14'336}) {
    for (int32_t tokens = 384; tokens <= 8192; tokens += 13) {
      const Projection projection{DType::kBF16, tokens, 4096, outputs};
      const TileShape tile = FirstFor(backend, projection).ShapesFor(projection).front();
      const int tiles = CeilDiv(tokens, tile.tokens) * CeilDiv(outputs, tile.outputs);
      const double paid = 1.0 * RoundUp(tiles, kH200.multiprocessors) * tile.tokens * tile.outputs;
      EXPECT_LT(paid / tokens / outputs, 1.2) << tokens << " tokens to " << outputs;
    }
  }
}

TEST(CudaChoice, HopperFoldsAndSplitsPastDecodeAndMixesOnlyWhatItMay) {
  const Backend backend = OfferOn(kH200).value();
  const Kernel& kernel = **std::ranges::find(backend.kernels, "hopper-wgmma", &Kernel::name);
  Problem problem = Prefill();
  problem.page_size = 16;
  EXPECT_TRUE(kernel.TilingFor(problem).fold_heads);
  EXPECT_GT(kernel.TilingFor(problem).split_keys, 0);
  EXPECT_EQ(kernel.CrossoverFor(problem).queries, 8);
  EXPECT_TRUE(kernel.CrossoverFor(problem).mixes);

  Problem invariant = problem;
  invariant.batch_invariant = true;
  EXPECT_FALSE(kernel.CrossoverFor(invariant).mixes);
  problem.quantized = DType::kFp8;
  EXPECT_EQ(kernel.CrossoverFor(problem).queries, 64);
  EXPECT_FALSE(kernel.CrossoverFor(problem).mixes);
}

TEST(CudaChoice, HopperKernelsAreOfferedNowhereElse) {
  for (const Gpu& gpu : {kA100, kB200, kRtx5090, kLater}) {
    EXPECT_THAT(AllNames(gpu), Each(Not(StartsWith("hopper")))) << gpu.name;
  }
}

TEST(CudaChoice, CudnnComesLastAndLeavesWhatItCannotHonour) {
  if (std::ranges::count(AllNames(kB200), "cudnn") == 0) GTEST_SKIP() << "there is no cuDNN";
  Problem invariant = Prefill();
  invariant.batch_invariant = true;
  Problem masked = Prefill();
  masked.sequences[0].mask_keys = 8;
  Problem shifted = Prefill();
  shifted.sequences[0].key_position = 1;
  for (const Gpu& gpu : {kH200, kB200, kRtx5090}) {
    EXPECT_EQ(Candidates(gpu, Prefill()).back(), "cudnn") << gpu.name;
    for (const Problem& problem : {invariant, masked, shifted}) {
      EXPECT_THAT(Candidates(gpu, problem), Not(Contains("cudnn"))) << gpu.name;
    }
  }
}

TEST(CudaChoice, AGpuWithoutTileCodeIsTold) {
  EXPECT_THAT(Own(Candidates(kLater, Prefill())), ElementsAre("cuda-mma"));
  EXPECT_THAT(OfferOn(kLater)->device.warnings, ElementsAre(HasSubstr("scripts/install-tile")));
}

TEST(CudaChoice, SaysWhereItHasRun) {
  for (const Gpu& gpu : {kH200, kB200, kRtx5090}) {
    EXPECT_THAT(OfferOn(gpu)->device.caveat, HasSubstr("not yet on Blackwell hardware"));
  }
  EXPECT_FALSE(OfferOn(kH200)->device.caveat_applies);
  EXPECT_TRUE(OfferOn(kB200)->device.caveat_applies);
}

TEST(CudaChoice, RefusesAnOlderGpu) {
  EXPECT_THAT(std::string(OfferOn(kT4).status().message()), HasSubstr("compute capability 7.5"));
}

}  // namespace
}  // namespace attnd::test
