#include "tests/conformance/fixture.h"

#include <algorithm>
#include <cctype>
#include <set>

#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "kernels/api/elements.h"
#include "kernels/base/status_macros.h"
#include "kernels/cpu/backend.h"
#include "kernels/cpu/x86/micro_kernels.h"
#include "kernels/reference/attention.h"
#include "kernels/reference/run.h"
#include "server/engine/devices/devices.h"
#include "server/rpc/convert/enums.h"
#include "tests/conformance/remote.h"
#include "tests/conformance/step_route.h"
#include "tests/modelled/x86_model.h"
#include "tests/support/channels.h"
#include "tests/support/process.h"

namespace attnd::test {
namespace {

std::string DeviceNames() { return TestDevices("auto,cpu"); }

const std::vector<Backend>* backends_in_use = nullptr;  // Never destroyed.

const std::vector<Backend>& Backends() {
  if (backends_in_use == nullptr) {
    UseBackends(RemoteAddress() ? RemoteBackends()
                                : engine::OpenDevices(absl::StrSplit(DeviceNames(), ','),
                                                      {.poison_buffers = true})
                                      .value());
  }
  return *backends_in_use;
}

// A second CPU device, with a model of each kernel that the first lacks the instructions for.
Backend OpenModelledDevice() {
#ifdef __x86_64__
  const auto cpu =
      std::ranges::find(Backends(), "cpu", [](auto& each) { return each.device.name; });
  std::vector<cpu::MicroKernels> forms = x86::SupportedMicroKernels();
  if (RemoteAddress() || cpu == Backends().end() || forms.empty()) return {};
  std::vector<cpu::DotKernels> dots;
  for (const cpu::DotKernels& dot : ModelledDotKernels()) {
    const std::string real = absl::StrReplaceAll(dot.name, {{"modelled", "x86"}});
    if (std::ranges::count(cpu->kernels, real, &Kernel::name) == 0) dots.push_back(dot);
  }
  forms.front().product = ModelledProducts();
  if (!dots.empty()) return cpu::OpenBackend({}, std::span(forms).first(1), dots).value();
#endif
  return {};
}

const Backend& ModelledBackend() {
  static const auto* backend = new Backend(OpenModelledDevice());
  return *backend;
}

// Each transport that reaches the server, from the host and from a GPU that the server has too.
std::vector<client::ChannelOptions> ListChannels() {
  using client::Transport;
  const v1::GetStatusResponse status = SharedClient().GetStatus().value();
  std::vector transports = {Transport::kStream};
  if (!RemoteAddress() || SharedClient().Share(1).value().refusal.ok()) {
    transports.push_back(Transport::kMemory);
  }
  if (status.ucx_port() != 0 && HasUcx()) transports.push_back(Transport::kUcx);
  std::vector<client::ChannelOptions> channels;
  for (const int gpu : std::set{client::TensorView::kHost, GpuOf(status)}) {
    for (const Transport transport : transports) channels.push_back({gpu, transport});
  }
  return channels;
}

absl::StatusOr<v1::Execution> AttendThrough(const client::Client& client, Sample& sample,
                                            const v1::Placement& placement) {
  v1::AttendRequest request = ToRequest(sample);
  *request.mutable_placement() = placement;
  ATTND_ASSIGN(const v1::AttendResponse response, client.Attend(request));
  TakeOutputs(response, sample);
  return response.execution();
}

void RunReference(const Problem& problem, const Tensors& tensors) {
  for (const Sequence& sequence : problem.sequences) {
    for (int query = 0; query < sequence.queries; ++query) {
      for (int head = 0; head < problem.q_heads; ++head) {
        const reference::Row row = reference::AttendRow(problem, tensors, sequence, query, head);
        const int64_t vector = int64_t{sequence.query_row + query} * problem.q_heads + head;
        tensors.lse[vector] = static_cast<float>(row.lse);
        for (int d = 0; d < problem.value_dim; ++d) {
          StoreElement(problem.dtype, tensors.out, vector * problem.value_dim + d,
                       static_cast<float>(row.out[d]));
        }
      }
    }
  }
}

}  // namespace

void UseBackends(std::vector<Backend> backends) {
  backends_in_use = new std::vector(std::move(backends));
}

const std::string& ServerAddress() {
  if (const auto& remote = RemoteAddress()) return *remote;
  static const ServerProcess server(WithUcx({"--device", DeviceNames(), "--poison-buffers"}));
  return server.address();
}

const client::Client& SharedClient() {
  static const client::Client client(ServerAddress());
  return client;
}

Precision Target::precision() const {
  if (kernel != nullptr) return kernel->precision();
  return projection != nullptr ? projection->precision() : Precision::kExact;
}

void PrintTo(const Target& target, std::ostream* out) {
  std::string name = "reference";
  if (target.backend != nullptr) {
    name = target.backend->device.name + "_" +
           (target.kernel != nullptr ? target.kernel->name() : target.projection->name()) +
           (target.route == Target::Route::kGrpc ? "_grpc" : "_direct");
  }
  if (target.page_size > 0) name += "_paged";
  std::ranges::replace_if(name, [](char c) { return std::isalnum(c) == 0; }, '_');
  *out << name;
}

std::vector<Target> KernelTargets(std::initializer_list<Precision> precisions) {
  std::vector<Target> targets;
  for (const Backend& backend : Backends()) {
    for (const auto& kernel : backend.kernels) {
      targets.push_back({Target::Route::kDirect, &backend, kernel.get()});
      targets.push_back({Target::Route::kGrpc, &backend, kernel.get()});
    }
  }
  for (const auto& kernel : ModelledBackend().kernels) {
    if (!kernel->name().starts_with("modelled")) continue;
    targets.push_back({Target::Route::kDirect, &ModelledBackend(), kernel.get()});
  }
  std::erase_if(targets, [&](const Target& target) {
    return std::ranges::count(precisions, target.precision()) == 0;
  });
  return targets;
}

std::vector<Target> DirectTargets() {
  std::vector<Target> targets = KernelTargets();
  std::erase_if(targets,
                [](const Target& target) { return target.route != Target::Route::kDirect; });
  return targets;
}

std::vector<Target> DeviceTargets() {
  std::vector<Target> targets = DirectTargets();
  std::erase_if(targets, [](const Target& target) {
    return target.kernel != target.backend->kernels.front().get();
  });
  return targets;
}

std::vector<Target> KnownAnswerTargets() {
  std::vector<Target> targets = KernelTargets();
  targets.emplace_back();
  for (Target target : std::vector(targets)) {
    target.page_size = 16;
    targets.push_back(target);
  }
  return targets;
}

std::vector<Target> ProjectionTargets(std::initializer_list<Target::Route> routes) {
  std::vector<Target> targets;
  for (const Backend& backend : Backends()) {
    for (const auto& kernel : backend.projection_kernels) {
      for (const Target::Route route : routes) {
        targets.push_back({.route = route, .backend = &backend, .projection = kernel.get()});
      }
    }
  }
  for (const auto& kernel : ModelledBackend().projection_kernels) {
    if (!kernel->name().starts_with("modelled")) continue;
    targets.push_back({Target::Route::kDirect, &ModelledBackend(), nullptr, 0, kernel.get()});
  }
  return targets;
}

bool Conformance::Supports(const Problem& problem) {
  if (!WithinWorkLimit(problem)) return false;
  if (GetParam().route == Target::Route::kGrpc && problem.paged() && !FitsAStep(problem))
    return false;
  return GetParam().kernel == nullptr || GetParam().kernel->Supports(problem);
}

absl::Status Conformance::RunDirectly(const Problem& problem, const Tensors& tensors,
                                      scheduler::Mapping mapping, const std::stop_token& stop) {
  ran_ = true;
  const Target& target = GetParam();
  if (target.kernel == nullptr) {
    RunReference(problem, tensors);
    return absl::OkStatus();
  }
  const Plan plan = scheduler::MakePlan(problem, target.backend->device.topology,
                                        target.kernel->TilingFor(problem), mapping);
  const Pass pass{target.kernel, &plan};
  return RunAndWait(*target.backend->runtime, AttentionOp{&problem, tensors, {&pass, 1}}, {stop})
      .status();
}

Plan Conformance::PlanFor(const Problem& problem, scheduler::Phase phase, const Kernel* kernel) {
  if (kernel == nullptr) kernel = GetParam().kernel;
  return scheduler::MakePlan(problem, GetParam().backend->device.topology,
                             kernel->TilingFor(problem), scheduler::Mapping::kAuto, phase);
}

absl::Status Conformance::RunPasses(Sample& sample, std::span<const Pass> passes,
                                    const RunControl& control) {
  ran_ = true;
  return reference::RunOn(*GetParam().backend->runtime, sample, passes, control);
}

void Conformance::Run(Sample& sample, scheduler::Mapping mapping) {
  ran_ = true;
  const Target& target = GetParam();
  const Problem& problem = sample.problem;
  sample.problem.precision = target.precision();
  ASSERT_TRUE(target.kernel == nullptr || target.kernel->Supports(problem));
  if (target.route == Target::Route::kDirect) {
    const Plan plan = scheduler::MakePlan(problem, target.backend->device.topology,
                                          target.kernel->TilingFor(problem), mapping);
    const Pass pass{target.kernel, &plan};
    ASSERT_OK(RunPasses(sample, {&pass, 1}));
    return;
  }
  sample.PrepareRun();
  if (target.route == Target::Route::kReference) {
    std::vector<CacheLayer> caches;
    Tensors tensors = sample.stored(caches);
    tensors.out = sample.out.data();
    tensors.lse = sample.lse.data();
    RunReference(problem, tensors);
    return;
  }
  v1::Placement placement;
  placement.set_device(target.backend->device.name);
  placement.set_kernel(target.kernel->name());
  placement.set_mapping(rpc::ToWire(rpc::kMappings, mapping));
  const absl::StatusOr<v1::Execution> execution =
      problem.paged() ? StepThrough(SharedClient(), sample, placement, NextChannels())
                      : AttendThrough(SharedClient(), sample, placement);
  ASSERT_OK(execution.status());
  EXPECT_EQ(execution->device(), placement.device());
  // A step with no queries runs no kernel.
  if (!problem.paged() || problem.query_rows() > 0) {
    EXPECT_EQ(execution->kernel(), placement.kernel());
    EXPECT_EQ(execution->precision(), rpc::ToWire(rpc::kPrecisions, target.precision()));
  }
}

Channels Conformance::NextChannels() {
  static const std::vector<client::ChannelOptions> all = ListChannels();
  const size_t step = steps_++;
  return step == 0 ? Channels(all) : Channels(all).subspan(step % all.size(), 1);
}

void Conformance::InEachType(Problem problem, const std::function<void(Sample&)>& check) {
  if (GetParam().page_size > 0) reference::UsePages(problem, GetParam().page_size);
  problem.precision = GetParam().precision();
  for (const DType dtype : kTypes) {
    problem.dtype = dtype;
    if (!Supports(problem) || !IsWorthItsType(problem)) continue;
    SCOPED_TRACE(testing::Message()
                 << NameOf(dtype) << ", D = " << problem.key_dim << "/" << problem.value_dim);
    Sample sample(problem, problem.query_rows() + problem.key_dim);
    check(sample);
  }
}

void Conformance::ExpectMatches(const Problem& problem, int query_step) {
  InEachType(problem, [&](Sample& sample) {
    Run(sample);
    EXPECT_OK(reference::Compare(sample, query_step));
  });
}

void Conformance::ExpectStepMatches(Problem problem, int32_t appended, int query_step) {
  problem.precision = GetParam().precision();
  if (!Supports(problem)) return;
  SCOPED_TRACE(testing::Message() << NameOf(problem.dtype) << " on " << NameOf(problem.kv_dtype())
                                  << " pages of " << problem.page_size
                                  << ", D = " << problem.key_dim << "/" << problem.value_dim << ", "
                                  << problem.q_heads << "/" << problem.kv_heads << " heads");
  Sample sample(problem, problem.key_rows());
  sample.appended = appended;
  Run(sample);
  EXPECT_OK(reference::Compare(sample, query_step));
}

void Conformance::ExpectSameBitsIn(const Problem& batch, const Sample& alone,
                                   scheduler::Mapping mapping) {
  if (!WithinWorkLimit(batch)) return;
  Sample together(batch, 2);
  std::ranges::copy(alone.q, together.q.begin());
  std::ranges::copy(alone.k, together.k.begin());
  std::ranges::copy(alone.v, together.v.begin());
  std::ranges::copy(alone.indices, together.indices.begin());
  Run(together, mapping);
  EXPECT_TRUE(std::equal(alone.out.begin(), alone.out.end(), together.out.begin()));
  EXPECT_TRUE(std::equal(alone.lse.begin(), alone.lse.end(), together.lse.begin()));
}

void Conformance::SetUp() {
  if (RemoteAddress() && GetParam().route == Target::Route::kDirect) {
    GTEST_SKIP() << "the device is in another process";
  }
}

void Conformance::TearDown() {
  if (!ran_ && !IsSkipped()) GTEST_SKIP() << "the kernel declares none of these problems";
}

void Fill(std::vector<uint8_t>& tensor, DType dtype, int32_t dim, const Values& value) {
  for (int64_t i = 0; i < std::ssize(tensor) / SizeOf(dtype); ++i) {
    StoreElement(dtype, tensor.data(), i, value(i / dim));
  }
}

void Set(Sample& sample, const Values& q, const Values& k, const Values& v) {
  const Problem& problem = sample.problem;
  Fill(sample.q, problem.dtype, problem.key_dim, q);
  Fill(sample.k, problem.dtype, problem.key_dim, k);
  Fill(sample.v, problem.dtype, problem.value_dim, v);
}

void ExpectRows(const Sample& sample, const std::vector<double>& expected) {
  const Problem& problem = sample.problem;
  ASSERT_EQ(sample.lse.size(), expected.size());
  // The promised 4e-2 would let a ramp gain or lose a key. Its vectors are exact in int8, and
  // rounding the weights to 127 levels moves its mean by at most 1 / 127.
  const double tolerance = reference::ToleranceOf(problem.dtype) +
                           (problem.precision == Precision::kInt8 ? 1.0 / 127 : 0);
  for (int64_t i = 0; i < std::ssize(expected) * problem.value_dim; ++i) {
    const double value = expected[i / problem.value_dim];
    ASSERT_NEAR(LoadElement(problem.dtype, sample.out.data(), i), value,
                tolerance * std::abs(value))
        << "vector " << i / problem.value_dim << ", element " << i % problem.value_dim;
  }
}

}  // namespace attnd::test
