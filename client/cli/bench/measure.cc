#include "client/cli/bench/measure.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include <unistd.h>

#include "attnd/tensor.h"
#include "client/cli/base/failure.h"
#include "client/cli/io/format.h"

namespace attnd::cli {
namespace {

constexpr int kCheckedRows = 16;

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

// Scores of normal data are small, so the softmax need not subtract their maximum.
std::vector<double> AttendRow(const std::vector<float>& q, int64_t sequence, int64_t keys,
                              int64_t kv_head, SpotCheck::FindToken find) {
  std::vector<double> out(q.size());
  double total = 0;
  for (int64_t key = 0; key < keys; ++key) {
    const SpotCheck::Token token = find(sequence, key);
    const std::vector<float> k = HeadOf(token.k, token.row, kv_head);
    const std::vector<float> v = HeadOf(token.v, token.row, kv_head);
    const double dot = std::inner_product(q.begin(), q.end(), k.begin(), 0.0, std::plus<>(),
                                          std::multiplies<double>());
    const double weight = std::exp(dot / std::sqrt(q.size()));
    total += weight;
    for (size_t d = 0; d < out.size(); ++d) out[d] += weight * v[d];
  }
  for (double& value : out) value /= total;
  return out;
}

}  // namespace

const v1::Device& ChooseDevice(const v1::GetStatusResponse& status, const std::string& name) {
  for (const v1::Device& device : status.devices()) {
    if (name.empty() || device.name() == name) return device;
  }
  throw Failure("--device is ", name, ", which the server does not have (see attnctl status)");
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

double ToleranceOf(double exact, v1::Precision permitted, v1::Precision ran) {
  if (ran != permitted) return exact;
  return ran == v1::PRECISION_FP8 ? 7e-2 : ran == v1::PRECISION_INT8 ? 4e-2 : exact;
}

double RelativeError(double error, double norm, double tolerance) {
  const double relative = error == 0 ? 0 : std::sqrt(error / norm);
  if (relative <= tolerance) return relative;
  throw Failure("the result is wrong: its relative error is ", relative, ", above ", tolerance);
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
    rows_.push_back({token, head,
                     AttendRow(HeadOf(q, token, head), token / queries, shape.seq - hidden,
                               head / (shape.heads / shape.kv_heads), find)});
  }
}

double SpotCheck::Verify(const v1::Tensor& out) const {
  if (!client::IsWellFormed(out, 3)) throw Failure("the result is not [tokens, heads, D]");
  double error = 0;
  double norm = 0;
  for (const Row& row : rows_) {
    const std::vector<float> actual = HeadOf(out, row.token, row.head);
    for (size_t d = 0; d < row.expected.size(); ++d) {
      error += std::pow(actual.at(d) - row.expected[d], 2);
      norm += std::pow(row.expected[d], 2);
    }
  }
  return RelativeError(error, norm, tolerance_);
}

double Quantile(std::vector<double> values, double share) {
  std::ranges::sort(values);
  const double rank = share * static_cast<double>(values.size() - 1);
  const double below = std::floor(rank);
  return std::lerp(values[static_cast<size_t>(below)], values[static_cast<size_t>(std::ceil(rank))],
                   rank - below);
}

}  // namespace attnd::cli
