#include "client/cli/bench/measure.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>
#include <numeric>

#include <unistd.h>

#include "attnd/tensor.h"
#include "client/cpp/base/cuda.h"

namespace attnd::cli {
namespace {

constexpr int kCheckedRows = 16;
constexpr int kCheckedProducts = 256;

template <size_t kSize>
void Draw(const std::string& table, std::mt19937_64& random, std::string& data) {
  uint64_t bits = 0;
  for (size_t i = 0; i * kSize < data.size(); ++i, bits >>= 16) {
    if (i % 4 == 0) bits = random();
    std::memcpy(&data[i * kSize], &table[(bits & 0xffff) * kSize], kSize);
  }
}

std::vector<float> HeadOf(const v1::Tensor& tensor, int64_t token, int64_t head) {
  return client::ToFloats(tensor, (token * tensor.shape(1) + head) * tensor.shape(2),
                          tensor.shape(2));
}

double Dot(const std::vector<float>& a, const std::vector<float>& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0, std::plus<>(),
                            std::multiplies<double>());
}

// Scores of normal data are small, so the softmax need not subtract their maximum.
std::vector<double> AttendRow(const std::vector<float>& q, int64_t sequence, int64_t keys,
                              int64_t kv_head, SpotCheck::FindToken find) {
  std::vector<double> out(q.size());
  double total = 0;
  for (int64_t key = 0; key < keys; ++key) {
    const SpotCheck::Token token = find(sequence, key);
    const std::vector<float> k = HeadOf(token.k, token.row, kv_head);
    const std::vector<float> v = HeadOf(token.v, token.row, kv_head);
    const double weight = std::exp(Dot(q, k) / std::sqrt(q.size()));
    total += weight;
    for (size_t d = 0; d < out.size(); ++d) out[d] += weight * v[d];
  }
  for (double& value : out) value /= total;
  return out;
}

}  // namespace

v1::Device ChooseDevice(const Session& session, const std::string& name) {
  const v1::GetStatusResponse status = ValueOf(session.client.GetStatus(session.call));
  for (const v1::Device& device : status.devices()) {
    if (name.empty() || device.name() == name) return device;
  }
  throw Failure("--device is ", name, ", which the server does not have (see attnctl status)");
}

int FindGpu(const v1::Device& wanted) {
  if (wanted.uuid().empty()) throw Failure("the server's device ", wanted.name(), " is not a GPU");
  for (int gpu = 0;; ++gpu) {
    const absl::StatusOr<bool> same = client::cuda::HasUuid(gpu, wanted.uuid());
    if (same.value_or(false)) return gpu;
    if (same.ok()) continue;
    throw Failure("this process cannot see the server's ", wanted.name(), ", UUID ", wanted.uuid(),
                  gpu == 0 ? ": " + std::string(same.status().message()) : "");
  }
}

double ColdBytes(const v1::Device& device) {
  constexpr double kColdFactor = 4;  // Caches do not evict in strict order.
  double bytes = 0;
  for (const v1::CacheDomain& domain : device.topology().domains()) {
    bytes += static_cast<double>(domain.cache_bytes());
  }
  return kColdFactor * bytes;
}

void CheckFitsInMemory(const Shape& shape) {
  CheckFitsInMemory(2.0 * static_cast<double>(shape.batch * shape.seq) *
                    static_cast<double>((shape.heads + shape.kv_heads) * shape.head_dim) *
                    client::ElementSize(shape.dtype));
}

void CheckFitsInMemory(double bytes) {
  const auto memory = static_cast<double>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  if (bytes > memory) {
    throw Failure("the tensors take ", FormatBytes(bytes), ", but this machine has ",
                  FormatBytes(memory));
  }
}

// Draws from a table of normal values, since a benchmark may need a billion of them.
v1::Tensor RandomNormal(v1::DataType dtype, const std::vector<int64_t>& shape,
                        std::mt19937_64& random, float deviation) {
  std::vector<float> values(1 << 16);
  std::normal_distribution<float> normal(0, deviation);
  for (float& value : values) value = normal(random);
  const std::string table = client::FromFloats(dtype, {}, values).data();

  const int64_t size = client::ElementSize(dtype);
  std::string data(std::reduce(shape.begin(), shape.end(), size, std::multiplies<>()), 0);
  (size == 4 ? Draw<4> : size == 2 ? Draw<2> : Draw<1>)(table, random, data);
  return client::MakeTensor(dtype, shape, std::move(data));
}

SpotCheck::SpotCheck(const Shape& shape, const v1::Tensor& q, FindToken find,
                     std::mt19937_64& random)
    : exact_tolerance_(shape.dtype == v1::DATA_TYPE_F32   ? 1e-5
                       : shape.dtype == v1::DATA_TYPE_F16 ? 1e-3
                                                          : 6e-3) {
  const int64_t queries = q.shape(0) / shape.batch;
  // With a tiny head size, more rows are needed for the error's norm to be steady.
  for (int64_t i = 0; i < std::max<int64_t>(kCheckedRows, 512 / shape.head_dim); ++i) {
    const auto token = static_cast<int64_t>(random() % q.shape(0));
    const auto head = static_cast<int64_t>(random() % shape.heads);
    const int64_t hidden = shape.causal ? queries - 1 - token % queries : 0;
    rows_.push_back({(token * shape.heads + head) * shape.head_dim,
                     AttendRow(HeadOf(q, token, head), token / queries, shape.seq - hidden,
                               head / (shape.heads / shape.kv_heads), find)});
  }
}

SpotCheck::SpotCheck(const v1::Tensor& x, const v1::Tensor& weight, std::mt19937_64& random)
    :  // Where y has only an element or two, they may cancel to nearly nothing by chance.
      least_norm_(kCheckedProducts / 16.0),
      exact_tolerance_(x.dtype() == v1::DATA_TYPE_F32   ? 1e-5
                       : x.dtype() == v1::DATA_TYPE_F16 ? 5e-4
                                                        : 4e-3) {
  const int64_t inputs = x.shape(1);
  const int64_t outputs = weight.shape(0);
  for (int i = 0; i < kCheckedProducts; ++i) {
    const auto index = static_cast<int64_t>(random() % (x.shape(0) * outputs));
    const double product = Dot(client::ToFloats(x, index / outputs * inputs, inputs),
                               client::ToFloats(weight, index % outputs * inputs, inputs));
    rows_.push_back({index, {product}});
  }
}

void SpotCheck::Follow(v1::Precision permitted, v1::Precision ran) {
  tolerance_ = exact_tolerance_;
  if (ran == permitted && ran == v1::PRECISION_FP8) tolerance_ = 7e-2;
  if (ran == permitted && ran == v1::PRECISION_INT8) tolerance_ = 4e-2;
}

double SpotCheck::Verify(const v1::Tensor& out) const {
  double error = 0;
  double norm = 0;
  for (const Row& row : rows_) {
    const std::vector<float> actual = client::ToFloats(out, row.first, row.expected.size());
    for (size_t d = 0; d < row.expected.size(); ++d) {
      error += std::pow(actual.at(d) - row.expected[d], 2);
      norm += std::pow(row.expected[d], 2);
    }
  }
  const double relative = error == 0 ? 0 : std::sqrt(error / std::max(norm, least_norm_));
  if (relative <= tolerance_) return relative;
  throw Failure("the result is wrong: its relative error is ", relative, ", above ", tolerance_);
}

void CallTensors::Place(Transport transport, const v1::Device& device, Share share) {
  constexpr int64_t kAlignment = 256;
  if (transport == Transport::kInline) return;
  const int gpu = transport == Transport::kGpuRegion ? FindGpu(device) : client::TensorView::kHost;
  shared = ValueOf(share(client::BytesOf(*this) + 4 * kAlignment, gpu));
  Check(shared.refusal);
  char* next = shared.memory.get();
  for (client::TensorView* view : {&q, &k, &v, &out}) {
    if (!*view) continue;
    const client::TensorView source = *view;
    view->gpu = gpu;
    view->data = std::exchange(next, next + (view->bytes() / kAlignment + 1) * kAlignment);
    Check(client::Copy(source, *view));
  }
}

void CallTensors::Place(client::Channel& channel, const client::CallOptions& options) {
  const Tensors given = *this;
  shared.memory = std::static_pointer_cast<char>(ValueOf(channel.Place(*this, options)));
  for (const auto view : {&Tensors::q, &Tensors::k, &Tensors::v, &Tensors::out}) {
    Check(client::Copy(given.*view, this->*view));
  }
}

Timings TimeCalls(int64_t warm_up, int64_t repeats,
                  absl::FunctionRef<absl::StatusOr<v1::Execution>(int64_t)> call,
                  const CallTensors& tensors, SpotCheck check, v1::Precision permitted,
                  int64_t layers) {
  Timings timings;
  for (int64_t i = 0; i < warm_up + repeats; ++i) {
    const auto start = std::chrono::steady_clock::now();
    const v1::Execution execution = ValueOf(call(i));
    const std::chrono::duration<double, std::micro> took = std::chrono::steady_clock::now() - start;
    if (i >= warm_up) timings.Add(execution, took.count(), layers);
    check.Follow(permitted, execution.precision());
    if (tensors.shared.memory != nullptr && i != 0 && i != warm_up + repeats - 1) continue;
    v1::Tensor out = client::MessageOf(tensors.out);
    timings.error = std::max(timings.error, check.Verify(out));
    // These bytes are NaN in every float type, so that a stale result shows.
    std::ranges::fill(*out.mutable_data(), '\xff');
    Check(client::Copy(client::TensorView::Of(out), tensors.out));
  }
  return timings;
}

void Timings::Add(const v1::Execution& execution, double round_trip_us, int64_t layers) {
  const double share = 1.0 / static_cast<double>(layers);
  last = execution;
  queue.push_back(share * execution.queue_us());
  plan.push_back(share * execution.plan_us());
  copy.push_back(share * execution.copy_us());
  kernel.push_back(share * execution.kernel_us());
  round_trip.push_back(share * round_trip_us);
  overhead.push_back(round_trip.back() - kernel.back());
}

Json Timings::ToJson() const {
  return {{"device", last.device()},
          {"kernel", last.kernel()},
          {"precision", NameOf(kPrecisions, last.precision())},
          {"kernel_us", Median(kernel)},
          {"round_trip_us", Median(round_trip)},
          {"overhead_us", Median(overhead)},
          {"round_trip_p99_us", Quantile(round_trip, 0.99)},
          {"queue_us", Median(queue)},
          {"plan_us", Median(plan)},
          {"copy_us", Median(copy)},
          {"relative_error", error},
          {"repeats", kernel.size()}};
}

double Quantile(std::vector<double> values, double share) {
  std::ranges::sort(values);
  const double rank = share * static_cast<double>(values.size() - 1);
  const double below = std::floor(rank);
  return std::lerp(values[static_cast<size_t>(below)], values[static_cast<size_t>(std::ceil(rank))],
                   rank - below);
}

}  // namespace attnd::cli
