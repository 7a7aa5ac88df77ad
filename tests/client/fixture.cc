#include "tests/client/fixture.h"

#include <algorithm>
#include <cmath>
#include <csignal>
#include <numeric>

#include "client/cli/bench/measure.h"

namespace attnd::test {
namespace {

std::vector<std::string> WithDefaults(std::vector<std::string> arguments, const TempDir& files) {
  if (std::ranges::count(arguments, "--device") == 0) {
    arguments.insert(arguments.end(), {"--device", "cpu"});
  }
  arguments.insert(arguments.end(), {"--region-socket", files.path() / "regions"});
  return arguments;
}

// In a caller's pool each sequence gets this many pages.
int64_t TableWidth(const Problem& problem, int64_t page_size) {
  int64_t width = 1;
  for (const Sequence& sequence : problem.sequences) {
    width = std::max(width, (sequence.keys + page_size - 1) / page_size);
  }
  return width;
}

// The pages run backwards, so that a table that is cut in the wrong place shows.
v1::GroupTables TablesFor(const Problem& problem, int64_t page_size) {
  const int64_t count = std::ssize(problem.sequences);
  const int64_t width = TableWidth(problem, page_size);
  std::vector<int32_t> table(count * width);
  for (size_t i = 0; i < table.size(); ++i) table[i] = static_cast<int32_t>(table.size() - 1 - i);
  std::vector<int64_t> slots;
  for (int64_t i = 0; i < count; ++i) {
    for (int64_t key = 0; key < problem.sequences[i].keys; ++key) {
      slots.push_back(table[i * width + key / page_size] * page_size + key % page_size);
    }
  }
  v1::GroupTables tables;
  *tables.mutable_block_table() = client::FromInts({count, width}, table);
  *tables.mutable_slots() = client::FromInts({std::ssize(slots)}, slots);
  return tables;
}

v1::StepRequest MeanOf(const Pool& pool, const std::vector<float>& values) {
  v1::StepRequest step;
  step.mutable_batch()->set_pool(pool.handle());
  step.mutable_batch()->add_sequences()->set_queries(1);
  *step.mutable_q() = Column({0});
  *step.mutable_k() = *step.mutable_v() = Column(values);
  return step;
}

double RelativeError(const v1::Tensor& actual, const std::vector<double>& expected) {
  const std::vector<float> values = client::ToFloats(actual);
  if (values.size() != expected.size()) return INFINITY;
  double error = 0;
  double norm = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    error += std::pow(values[i] - expected[i], 2);
    norm += std::pow(expected[i], 2);
  }
  return error == 0 ? 0 : std::sqrt(error / norm);
}

}  // namespace

Service::Service(std::vector<std::string> arguments)
    : server(WithDefaults(std::move(arguments), files)),
      client(server.address()),
      lease(ValueOf(Lease::Open(client))) {}

int64_t Service::PoolBytes() const { return ValueOf(client.GetStatus()).devices(0).pool_bytes(); }

int64_t Service::WeightBytes() const {
  return ValueOf(client.GetStatus()).devices(0).weight_bytes();
}

Cluster::Cluster(const std::vector<std::string>& arguments, int count) {
  for (int i = 0; i < count; ++i) {
    servers_.emplace_back(WithDefaults(arguments, files_.emplace_back()),
                          std::vector<std::string>{"ATTND_CPU_THREADS=1"});
  }
}

std::string Cluster::target() const {
  std::string target;
  for (const ServerProcess& server : servers_) {
    target += (target.empty() ? "ipv4:" : ",") + server.address();
  }
  return target;
}

ServerProcess& Cluster::At(const std::string& address) {
  return servers_.at(std::ranges::find(servers_, address, &ServerProcess::address) -
                     servers_.begin());
}

void Cluster::Kill(const std::string& address) {
  At(address).Signal(SIGKILL);
  At(address).Wait();
}

v1::PoolSpec SpecFor(const Problem& problem, v1::PageOwner owner, int64_t page_size, int64_t pages,
                     int layers) {
  v1::PoolSpec spec;
  spec.set_owner(owner);
  spec.set_dtype(problem.dtype == DType::kF32   ? v1::DATA_TYPE_F32
                 : problem.dtype == DType::kF16 ? v1::DATA_TYPE_F16
                                                : v1::DATA_TYPE_BF16);
  v1::LayerGroup& group = *spec.add_groups();
  for (int layer = 0; layer < layers; ++layer) group.add_layers(layer);
  group.set_kv_heads(problem.kv_heads);
  group.set_key_dim(problem.key_dim);
  group.set_value_dim(problem.value_dim);
  group.set_v_in_k(problem.v_in_k);
  group.set_page_size(page_size);
  group.set_pages(pages);
  return spec;
}

v1::PoolSpec TinySpec(v1::PageOwner owner, int64_t page_size, int64_t pages, int layers) {
  return SpecFor(MakeProblem(DType::kF32, 1, {}), owner, page_size, pages, layers);
}

v1::Tensor Column(const std::vector<float>& values) {
  return client::FromFloats(v1::DATA_TYPE_F32, {std::ssize(values), 1, 1}, values);
}

v1::StepRequest MeanStep(const Pool& pool, const client::Sequence& sequence, int64_t position,
                         const std::vector<float>& values) {
  v1::StepRequest step = MeanOf(pool, values);
  v1::StepSequence& only = *step.mutable_batch()->mutable_sequences(0);
  only.set_sequence(sequence.handle());
  only.set_position(position);
  only.set_appended(std::ssize(values));
  return step;
}

v1::StepRequest SlotStep(const Pool& pool, float value) {
  v1::StepRequest step = MeanOf(pool, {value});
  step.mutable_batch()->mutable_sequences(0)->set_keys(1);
  *step.mutable_batch()->add_tables() = TablesFor(MakeProblem(DType::kF32, 1, {{1, 1}}), 1);
  return step;
}

float OnlyValue(absl::StatusOr<v1::StepResponse> response) {
  return client::ToFloats(ValueOf(std::move(response)).out()).at(0);
}

client::Sequence OneSequence(const Lease& lease, const Pool& pool) {
  return std::move(ValueOf(client::Sequence::Create(lease, pool, 1)).at(0));
}

std::vector<int64_t> LengthsOf(const client::Sequence& sequence) {
  const v1::SequenceState state = ValueOf(sequence.Inspect());
  return {state.lengths().begin(), state.lengths().end()};
}

Prefill::Prefill(const Lease& lease, const Sample& sample, v1::PageOwner owner, int64_t page_size,
                 int layers, const std::string& device)
    : pool([&] {
        const int64_t pages =
            std::ssize(sample.problem.sequences) * TableWidth(sample.problem, page_size);
        v1::PoolSpec spec = SpecFor(sample.problem, owner, page_size, pages, layers);
        spec.set_device(device);
        return ValueOf(Pool::Create(lease, spec));
      }()) {
  const v1::AttendRequest whole = ToRequest(sample);
  *step.mutable_q() = whole.q();
  *step.mutable_k() = whole.k();
  if (whole.has_v()) *step.mutable_v() = whole.v();
  *step.mutable_options() = whole.options();
  step.set_want_lse(true);
  v1::StepBatch& batch = *step.mutable_batch();
  batch.set_pool(pool.handle());
  if (owner == v1::PAGE_OWNER_CALLER) *batch.add_tables() = TablesFor(sample.problem, page_size);
  for (const v1::Sequence& given : whole.sequences()) {
    v1::StepSequence& sequence = *batch.add_sequences();
    sequence.set_queries(given.queries());
    if (given.has_query_position()) sequence.set_query_position(given.query_position());
    if (given.has_mask()) *sequence.mutable_mask() = given.mask();
    if (owner == v1::PAGE_OWNER_CALLER) {
      sequence.set_keys(given.keys());
    } else {
      sequence.set_sequence(sequences.emplace_back(OneSequence(lease, pool)).handle());
      sequence.set_appended(given.keys());
    }
  }
}

absl::Status CompareOutputs(const v1::Tensor& out, const v1::Tensor& lse, Sample& sample,
                            int query_step) {
  v1::AttendResponse outputs;
  *outputs.mutable_out() = out;
  *outputs.mutable_lse() = lse;
  TakeOutputs(outputs, sample);
  return reference::Compare(sample, query_step);
}

absl::Status CompareStep(const absl::StatusOr<v1::StepResponse>& response, Sample& sample,
                         int query_step) {
  if (!response.ok()) return response.status();
  return CompareOutputs(response->out(), response->lse(), sample, query_step);
}

v1::Tensor Normal(const std::vector<int64_t>& shape, float deviation, v1::DataType dtype) {
  std::seed_seq seed(shape.begin(), shape.end());
  std::mt19937_64 random(seed);
  return cli::RandomNormal(dtype, shape, random, deviation);
}

v1::ProjectRequest RandomProjection(int64_t tokens, int64_t inputs, int64_t outputs,
                                    v1::DataType dtype) {
  v1::ProjectRequest request;
  *request.mutable_x() = Normal({tokens, inputs}, 1, dtype);
  *request.mutable_inline_weight() = Normal({outputs, inputs}, 0.1F, dtype);
  *request.mutable_bias() = Normal({outputs}, 1, dtype);
  return request;
}

double ErrorOf(const v1::Tensor& actual, const v1::Tensor& expected) {
  const std::vector<float> values = client::ToFloats(expected);
  return RelativeError(actual, {values.begin(), values.end()});
}

double ErrorOf(const v1::Tensor& y, const v1::ProjectRequest& request) {
  const std::vector<float> x = client::ToFloats(request.x());
  const std::vector<float> weight = client::ToFloats(request.inline_weight());
  const std::vector<float> bias = client::ToFloats(request.bias());
  const int64_t inputs = request.x().shape(1);
  std::vector<double> expected;
  for (auto row = x.begin(); row != x.end(); row += inputs) {
    for (int64_t i = 0; i < std::ssize(bias); ++i) {
      expected.push_back(std::inner_product(row, row + inputs, weight.begin() + i * inputs,
                                            double{bias[i]}, std::plus<>(),
                                            std::multiplies<double>()));
    }
  }
  return RelativeError(y, expected);
}

}  // namespace attnd::test
