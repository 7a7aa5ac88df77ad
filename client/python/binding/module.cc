// The extension module attnd._core. src/attnd/_core.pyi lists its functions.
#include "attnd/merge.h"
#include "attnd/sharded_pool.h"
#include "client/cpp/base/workers.h"
#include "client/cpp/split/parts.h"
#include "client/cpp/transport/servers.h"
#include "client/python/binding/calls.h"
#include "client/python/binding/channels.h"

namespace attnd::python {

using client::Cache;
using client::CallOptions;
using client::PageTensors;
using client::Pool;
using client::TensorView;

namespace {

using Handles = std::vector<uint64_t>;
using Numbers = std::vector<int64_t>;
using Text = std::optional<std::string>;
// Its object, its handle, its spec and its server's address.
using PoolFacts = std::tuple<CacheHandle, uint64_t, v1::PoolSpec, std::string>;

absl::StatusOr<PoolFacts> Describe(const absl::StatusOr<std::shared_ptr<const Pool>>& made) {
  ATTND_TRY(made.status());
  return PoolFacts(*made, (*made)->handle(), (*made)->spec(), (*made)->address());
}

// A credential that is None comes from its variable.
absl::StatusOr<ServiceHandle> NewClient(const std::string& address, bool regions,
                                        double lease_seconds, double poll_seconds,
                                        const std::string& system_ca, const Text& ca,
                                        const Text& cert, const Text& key, const Text& server_name,
                                        const Text& token, const Text& token_file) {
  client::Credentials given = client::Credentials::FromEnvironment();
  if (token || token_file) given.token = given.token_file = "";
  given = {ca.value_or(given.ca),       cert.value_or(given.cert),
           key.value_or(given.key),     server_name.value_or(given.server_name),
           token.value_or(given.token), token_file.value_or(given.token_file),
           given.unknown_variable};
  // The wheel's own OpenSSL does not know where this system keeps its authorities.
  if (given.ca.empty() && !(given.cert + given.server_name).empty()) given.ca = system_ca;
  const client::Client made(
      address, given, {regions, false, absl::Seconds(lease_seconds), absl::Seconds(poll_seconds)});
  client::Settings& settings = *SettingsOf(made);
  ATTND_TRY(settings.target.Check(true));
  ATTND_TRY(settings.secrets.Token().status());
  ATTND_TRY(settings.secrets.Tls().status());
  return std::make_shared<Service>(made);
}

client::Batch NewBatch(v1::StepBatch&& batch) {
  return std::make_shared<v1::StepBatch>(std::move(batch));
}

// Calls in progress keep the object alive, so it gives them up to 2 s to end.
absl::Status Close(const CallOptions& /*options*/, Taken& taken) {
  for (int i = 0; i < 2000 && taken.closed.use_count() > 1; ++i) usleep(1000);
  taken.object = nullptr;
  return absl::OkStatus();
}

absl::Status Shutdown() {
  CloseAll();
  client::AwaitStartedCalls(absl::Seconds(2));
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::tuple<ServiceHandle, std::string>>> Servers(
    const CallOptions& options, const ServiceHandle& service, bool draining) {
  ATTND_ASSIGN(const auto found, service->client.Servers(options, draining));
  std::vector<std::tuple<ServiceHandle, std::string>> servers;
  servers.reserve(found.size());
  for (const client::Client& each : found)
    servers.emplace_back(std::make_shared<Service>(each), each.address());
  return servers;
}

absl::StatusOr<Bytes> Call(const CallOptions& options, const ServiceHandle& service,
                           const std::string& method, const std::string& request) {
  Bytes answer;
  const std::array<std::string_view, 1> pieces = {request};
  ATTND_TRY(OnHolder(service->client, 0, client::Budget::Stateless(options),
                     [&](const client::Server& server, const client::Budget& budget) {
                       return Retry(budget, [&] {
                         return server->Exchange(method.c_str(), pieces, client::Into(answer.value),
                                                 budget);
                       });
                     }));
  return answer;
}

CallOptions InStream(CallOptions options, bool in_stream) {
  options.in_stream = in_stream;
  return options;
}

auto Attend(const CallOptions& options, const ServiceHandle& service,
            const v1::AttendRequest& settings, const client::Tensors& tensors, bool in_stream) {
  return service->client.AttendViews(settings, tensors, InStream(options, in_stream));
}

auto Project(const CallOptions& options, const ServiceHandle& service,
             const v1::ProjectRequest& settings, const client::Tensors& tensors, bool in_stream) {
  return service->client.ProjectViews(settings, {tensors.q, tensors.k, tensors.v, tensors.out},
                                      InStream(options, in_stream));
}

absl::StatusOr<
    std::tuple<std::shared_ptr<const client::Weight>, uint64_t, v1::WeightSpec, std::string>>
Upload(const CallOptions& options, const ServiceHandle& service, const v1::WeightSpec& spec,
       const std::vector<TensorView>& tensors) {
  ATTND_ASSIGN(const auto weight, service->placer.Upload(spec, tensors, options));
  return std::tuple(weight, weight->handle(), weight->spec(), weight->address());
}

auto CreatePool(const CallOptions& options, const ServiceHandle& service,
                const v1::PoolSpec& spec) {
  return Describe(service->placer.CreatePool(spec, options));
}

auto OpenPool(const CallOptions& options, const ServiceHandle& service, uint64_t handle) {
  return Describe(service->placer.OpenPool(handle, options));
}

// With no `range_tokens`, by heads.
absl::StatusOr<std::tuple<CacheHandle, std::vector<absl::StatusOr<PoolFacts>>>> Shard(
    const CallOptions& options, const std::vector<ServiceHandle>& services,
    const v1::PoolSpec& spec, std::optional<int64_t> range_tokens) {
  std::vector<client::Client> servers;
  servers.reserve(services.size());
  for (const ServiceHandle& service : services) servers.push_back(service->client);
  ATTND_ASSIGN(auto made, range_tokens
                              ? client::ShardedPool::ByKeys(servers, spec, *range_tokens, options)
                              : client::ShardedPool::ByHeads(servers, spec, options));
  const auto pool = std::make_shared<client::ShardedPool>(std::move(made));
  std::vector<absl::StatusOr<PoolFacts>> shards;
  for (const Pool& shard : pool->shards())
    shards.push_back(Describe(std::shared_ptr<const Pool>(pool, &shard)));
  return std::tuple(CacheHandle(pool), shards);
}

auto Step(const CallOptions& options, const CacheHandle& cache, const client::Batch& batch,
          int64_t layer, std::optional<v1::AttentionOptions>& rules,
          std::optional<v1::StepRequest>& rest, const client::Tensors& tensors) {
  return cache->Step(batch, SettingsFor(layer, rules, rest), tensors, options);
}

// Runs `kCall` on a pool, with arguments of those types and then the options.
template <typename Pool, auto kCall, typename... Parameters>
auto On(const CallOptions& options, const CacheHandle& cache, const Parameters&... values) {
  return kCall(dynamic_cast<const Pool&>(*cache), values..., options);
}
#define ATTND_ON(Pool, method, ...)                      \
  On<Pool, [](const Pool& pool, const auto&... values) { \
    return pool.method(values...);                       \
  } __VA_OPT__(, ) __VA_ARGS__>

absl::Status Discard(const CallOptions& /*options*/, const CacheHandle& cache,
                     const Handles& sequences) {
  cache->Discard(sequences);
  return absl::OkStatus();
}

// Its region, its memory, and the address, which is 0 if nothing can be shared.
absl::StatusOr<std::tuple<std::shared_ptr<void>, std::shared_ptr<char>, uint64_t>> Share(
    const CallOptions& options, const CacheHandle& cache, int64_t bytes, int64_t gpu) {
  ATTND_ASSIGN(const auto shared, dynamic_cast<const Pool&>(*cache).Share(bytes, gpu, options));
  return std::tuple(shared.region, shared.memory, reinterpret_cast<uint64_t>(shared.memory.get()));
}

// The last of `results` gets the merged ones.
absl::StatusOr<v1::Execution> Merge(const std::vector<client::Tensors>& results,
                                    const std::vector<v1::Execution>& executions) {
  client::Merger merger;
  v1::Execution total;
  for (size_t i = 0; i < executions.size(); ++i) {
    ATTND_TRY(merger.Add(results.at(i).out, results.at(i).lse));
    client::AddTimes(executions[i], total);
  }
  ATTND_TRY(merger.Write(results.at(executions.size()).out, results.back().lse));
  return total;
}

}  // namespace
}  // namespace attnd::python

// NOLINTNEXTLINE(bugprone-reserved-identifier): Python chooses the name.
PyMODINIT_FUNC PyInit__core() {
  using namespace attnd::python;  // NOLINT(google-build-using-namespace)
  static std::array methods = {
      Method<NewClient>("client"),
      Method<NewBatch>("batch"),
      Method<Merge>("merge"),
      Method<Finish>("finish"),
      Method<Cancel>("cancel"),
      Method<Shutdown>("shutdown"),
      Method<Close>("close"),
      Method<Servers>("servers"),
      Method<Call>("call"),
      Method<Attend>("attend"),
      Method<Project>("project"),
      Method<Upload>("upload"),
      Method<CreatePool>("create_pool"),
      Method<OpenPool>("open_pool"),
      Method<Shard>("shard"),
      Method<Step>("step"),
      Method<channels::Open>("open_channel"),
      Method<channels::Begin>("begin"),
      Method<channels::HandOver<&attnd::client::Channel::Post>>("post_layer"),
      Method<channels::HandOver<&attnd::client::Channel::Run>>("run_layer"),
      Method<channels::FormOf>("layer_form"),
      Method<channels::Repeat>("repeat_layer"),
      Method<channels::Wait>("wait_for_layer"),
      Method<channels::End>("end"),
      Method<channels::Abandon>("abandon"),
      Method<channels::BeginRecording>("begin_recording"),
      Method<channels::EndRecording>("end_recording"),
      Method<ATTND_ON(Cache, CreateSequences, int64_t)>("create_sequences"),
      Method<ATTND_ON(Cache, Fork, Handles)>("fork"),
      Method<ATTND_ON(Cache, Truncate, Handles, Numbers)>("truncate"),
      Method<ATTND_ON(Cache, Inspect, Handles)>("inspect_sequences"),
      Method<ATTND_ON(Cache, Release, Handles)>("release"),
      Method<Discard>("discard"),
      Method<ATTND_ON(Pool, Inspect)>("inspect_pool"),
      Method<ATTND_ON(Pool, Delete)>("delete_pool"),
      Method<Share>("share"),
      Method<ATTND_ON(Pool, ReadPages, int64_t, Numbers, PageTensors)>("read_pages"),
      Method<ATTND_ON(Pool, WritePages, int64_t, Numbers, PageTensors)>("write_pages"),
      Method<ATTND_ON(Pool, CopyPages, int64_t, Numbers, Numbers)>("copy_pages"),
      PyMethodDef{}};
  static PyModuleDef module = {PyModuleDef_HEAD_INIT, "attnd._core", nullptr, -1, methods.data()};
  return PyModule_Create(&module);
}
