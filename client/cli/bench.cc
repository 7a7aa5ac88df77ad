// attnctl bench prefill
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>
#include <iostream>
#include <numeric>
#include <random>
#include <vector>

#include <nlohmann/json.hpp>
#include <unistd.h>

#include "absl/strings/str_format.h"
#include "attnd/tensor.h"
#include "client/cli/command.h"

namespace attnd::cli {
namespace {

constexpr int kCheckedRows = 16;

// Draws from a table of normal values, since a benchmark may need a billion of them.
v1::Tensor RandomNormal(const Shape& shape, int64_t heads, std::mt19937_64& random) {
  std::vector<float> values(1 << 16);
  std::normal_distribution<float> normal;
  for (float& value : values) value = normal(random);
  const std::string table = client::FromFloats(shape.dtype, {}, values).data();

  const int64_t tokens = shape.batch * shape.seq;
  const size_t size = client::ElementSize(shape.dtype);
  std::string data(tokens * heads * shape.head_dim * size, 0);
  uint64_t bits = 0;
  for (size_t i = 0; i * size < data.size(); ++i, bits >>= 16) {
    if (i % 4 == 0) bits = random();
    std::memcpy(&data[i * size], &table[(bits & 0xffff) * size], 2);
    if (size == 4) std::memcpy(&data[i * size + 2], &table[(bits & 0xffff) * size + 2], 2);
  }
  return client::MakeTensor(shape.dtype, {tokens, heads, shape.head_dim}, std::move(data));
}

std::vector<float> HeadOf(const v1::Tensor& tensor, int64_t token, int64_t head) {
  return client::ToFloats(tensor, (token * tensor.shape(1) + head) * tensor.shape(2),
                          tensor.shape(2));
}

// Some rows of the output in float64, to hold each timed result against.
class SpotCheck {
 public:
  SpotCheck(const Shape& shape, const v1::AttendRequest& request, std::mt19937_64& random)
      : tolerance_(shape.dtype == v1::DATA_TYPE_F32   ? 1e-5
                   : shape.dtype == v1::DATA_TYPE_F16 ? 1e-3
                                                      : 6e-3) {
    // With a tiny head size, more rows are needed for the error's norm to be steady.
    for (int64_t i = 0; i < std::max<int64_t>(kCheckedRows, 512 / shape.head_dim); ++i) {
      const auto token = static_cast<int64_t>(random() % (shape.batch * shape.seq));
      const auto head = static_cast<int64_t>(random() % shape.heads);
      rows_.push_back({token, head, Expected(shape, request, token, head)});
    }
  }

  // Returns the relative error.
  double Verify(const v1::Tensor& out) const {
    double error = 0;
    double norm = 0;
    for (const Row& row : rows_) {
      const std::vector<float> actual = HeadOf(out, row.token, row.head);
      for (size_t d = 0; d < row.expected.size(); ++d) {
        error += std::pow(actual.at(d) - row.expected[d], 2);
        norm += std::pow(row.expected[d], 2);
      }
    }
    const double relative = std::sqrt(error / norm);
    if (relative <= tolerance_) return relative;
    throw Failure("the result is wrong: its relative error is ", relative, ", above ", tolerance_);
  }

 private:
  struct Row {
    int64_t token;
    int64_t head;
    std::vector<double> expected;
  };

  // Scores of normal data are small, so they need no maximum taken off.
  static std::vector<double> Expected(const Shape& shape, const v1::AttendRequest& request,
                                      int64_t token, int64_t head) {
    const std::vector<float> q = HeadOf(request.q(), token, head);
    const int64_t kv_head = head / (shape.heads / shape.kv_heads);
    const int64_t first = token - token % shape.seq;
    std::vector<double> out(q.size());
    double total = 0;
    for (int64_t key = first; key < (shape.causal ? token + 1 : first + shape.seq); ++key) {
      const std::vector<float> k = HeadOf(request.k(), key, kv_head);
      const std::vector<float> v = HeadOf(request.v(), key, kv_head);
      const double dot = std::inner_product(q.begin(), q.end(), k.begin(), 0.0);
      const double weight = std::exp(dot / std::sqrt(q.size()));
      total += weight;
      for (size_t d = 0; d < out.size(); ++d) out[d] += weight * v[d];
    }
    for (double& value : out) value /= total;
    return out;
  }

  double tolerance_;
  std::vector<Row> rows_;
};

double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

void CheckFitsInMemory(const Shape& shape) {
  const double bytes = 2.0 * static_cast<double>(shape.batch * shape.seq) *
                       static_cast<double>((shape.heads + shape.kv_heads) * shape.head_dim) *
                       client::ElementSize(shape.dtype);
  const auto memory = static_cast<double>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  if (bytes > memory) {
    throw Failure("the tensors take ", FormatBytes(bytes), ", but this machine has ",
                  FormatBytes(memory));
  }
}

}  // namespace

void BenchPrefill(const Session& session, const Shape& shape, const v1::Placement& placement,
                  int repeats) {
  CheckFitsInMemory(shape);
  std::mt19937_64 random(std::random_device{}());
  auto request = RequestFor<v1::AttendRequest>(shape, placement);
  *request.mutable_q() = RandomNormal(shape, shape.heads, random);
  *request.mutable_k() = RandomNormal(shape, shape.kv_heads, random);
  *request.mutable_v() = RandomNormal(shape, shape.kv_heads, random);
  const SpotCheck check(shape, request, random);

  v1::Execution execution;
  std::vector<double> kernel_times;
  std::vector<double> copy_times;
  std::vector<double> round_trips;
  double error = 0;
  for (int run = -1; run < repeats; ++run) {
    const auto start = std::chrono::steady_clock::now();
    const v1::AttendResponse response = ValueOf(session.client.Attend(request, session.call));
    const std::chrono::duration<double, std::micro> took = std::chrono::steady_clock::now() - start;
    error = std::max(error, check.Verify(response.out()));
    if (run < 0) continue;  // The warm-up.
    execution = response.execution();
    kernel_times.push_back(execution.kernel_us());
    copy_times.push_back(execution.copy_us());
    round_trips.push_back(took.count());
  }

  const auto seq = static_cast<double>(shape.seq);
  const double pairs = shape.causal ? seq * (seq + 1) / 2 : seq * seq;
  const double flops = 4 * pairs * static_cast<double>(shape.batch * shape.heads * shape.head_dim);
  const double kernel_us = Median(kernel_times);
  const double tflops = flops / kernel_us / 1e6;
  if (session.json) {
    const nlohmann::ordered_json json = {{"device", execution.device()},
                                         {"kernel", execution.kernel()},
                                         {"kernel_us", kernel_us},
                                         {"copy_us", Median(copy_times)},
                                         {"round_trip_us", Median(round_trips)},
                                         {"tflops", tflops},
                                         {"relative_error", error},
                                         {"repeats", repeats}};
    std::cout << json.dump(2) << "\n";
    return;
  }
  absl::PrintF("%s: %s on %s, medians of %d\n", Describe(shape), execution.kernel(),
               execution.device(), repeats);
  absl::PrintF("  kernel      %s (%.3g TFLOP/s)\n", FormatMicroseconds(kernel_us), tflops);
  absl::PrintF("  copy        %s\n", FormatMicroseconds(Median(copy_times)));
  absl::PrintF("  round trip  %s\n", FormatMicroseconds(Median(round_trips)));
  absl::PrintF("  error       %.1e against float64, on sampled rows\n", error);
}

}  // namespace attnd::cli
