#include "kernels/reference/layer.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "absl/strings/str_format.h"
#include "kernels/api/elements.h"
#include "kernels/base/status_macros.h"
#include "kernels/reference/attention.h"
#include "kernels/reference/run.h"
#include "kernels/reference/sample.h"
#include "kernels/reference/values.h"

namespace attnd::reference {
namespace {

constexpr int32_t kRotaryRows = 97;

std::vector<double> Rounded(DType dtype, std::span<const double> values) {
  return ToDoubles(dtype, ToBytes(dtype, values));
}

void DrawTables(LayerSample& sample, std::mt19937& random) {
  std::uniform_real_distribution<float> weight(0.5, 1.5);
  for (int32_t d = 0; d < sample.problem.key_dim; ++d) {
    if (sample.options.q_norm) sample.q_norm.push_back(weight(random));
    if (sample.options.k_norm) sample.k_norm.push_back(weight(random));
  }
  std::uniform_real_distribution<float> angle(-3, 3);
  std::vector<float> angles(sample.options.rotary_dim / 2);
  for (int32_t row = 0; row < kRotaryRows; ++row) {
    std::ranges::generate(angles, [&] { return angle(random); });
    for (const float turn : angles) sample.rotary.push_back(std::cos(turn));
    for (const float turn : angles) sample.rotary.push_back(std::sin(turn));
  }
  sample.positions.resize(sample.problem.query_rows());
  std::ranges::generate(sample.positions, [&] { return random() % kRotaryRows; });
}

// Each token's q, k and v, end to end.
std::vector<uint8_t> MakeHeads(const LayerSample& sample) {
  const Problem& problem = sample.problem;
  const int32_t rotary_dim = sample.options.rotary_dim;
  std::vector<double> qkv =
      Rounded(problem.dtype, sample.qkv.Apply(ToDoubles(problem.dtype, sample.x)));
  for (int64_t token = 0; token < problem.query_rows(); ++token) {
    const auto angles =
        std::span(sample.rotary).subspan(int64_t{sample.positions[token]} * rotary_dim, rotary_dim);
    for (int64_t index = 0; index < problem.q_heads + problem.kv_heads; ++index) {
      const std::span head(&qkv[token * sample.qkv.outputs + index * problem.key_dim],
                           problem.key_dim);
      const std::vector<float>& weights = index < problem.q_heads ? sample.q_norm : sample.k_norm;
      if (!weights.empty()) Normalize(head, weights, sample.norm_epsilon);
      Rotate(head, angles, sample.options.interleaved);
    }
  }
  return ToBytes(problem.dtype, qkv);
}

// Adds the new tokens of one cache's K or V to `error`. Any other slot must be as it was.
absl::Status CompareStored(const LayerSample& sample, int64_t cache, bool keys,
                           ErrorBounds& error) {
  const Problem& problem = sample.problem;
  const auto side = keys ? &CacheBytes::k : &CacheBytes::v;
  const auto scales = keys ? &CacheBytes::k_scales : &CacheBytes::v_scales;
  const DType type = problem.kv_dtype();
  const int64_t bytes = int64_t{keys ? problem.key_dim : problem.value_dim} * SizeOf(type);
  const bool by_token = problem.scaling == Scaling::kByToken;
  const auto vector_of = [&](const CacheBytes& pages, int64_t vector) {
    std::vector values = ToDoubles(type, std::span(pages.*side).subspan(vector * bytes, bytes));
    const double scale = by_token ? LoadElement(DType::kF32, (pages.*scales).data(), vector) : 1;
    for (double& value : values) value *= scale;
    return values;
  };
  const CacheBytes& expected = sample.pages.after[cache];
  CacheBytes held = sample.held[cache];
  const auto pass = [&](std::vector<uint8_t> CacheBytes::* part, int64_t vector, int64_t size) {
    std::copy_n(&(expected.*part)[vector * size], size, &(held.*part)[vector * size]);
  };
  for (const Slot& slot : sample.pages.slots) {
    for (int32_t head = 0; head < problem.kv_heads && slot.cache == cache; ++head) {
      const int64_t vector =
          (slot.index / problem.page_size * problem.kv_heads + head) * problem.page_size +
          slot.index % problem.page_size;
      const std::vector<double> values = vector_of(expected, vector);
      error.Add(&slot - sample.pages.slots.data(), vector_of(held, vector), values,
                RootMeanSquare(values));
      pass(side, vector, bytes);
      if (by_token) pass(scales, vector, sizeof(float));
    }
  }
  if (held.*side == expected.*side && held.*scales == expected.*scales) return absl::OkStatus();
  return absl::InternalError(
      absl::StrFormat("%s's pages changed outside the new tokens' slots", keys ? "K" : "V"));
}

}  // namespace

void Normalize(std::span<double> head, std::span<const float> weights, double epsilon) {
  const double squares = std::inner_product(head.begin(), head.end(), head.begin(), 0.0);
  const double root = std::sqrt(squares / static_cast<double>(head.size()) + epsilon);
  for (size_t d = 0; d < head.size(); ++d) head[d] = head[d] / root * weights[d];
}

void Rotate(std::span<double> head, std::span<const float> angles, bool interleaved) {
  const size_t pairs = angles.size() / 2;
  for (size_t pair = 0; pair < pairs; ++pair) {
    double& a = head[interleaved ? 2 * pair : pair];
    double& b = head[interleaved ? 2 * pair + 1 : pairs + pair];
    const double cosine = angles[pair];
    const double sine = angles[pairs + pair];
    std::tie(a, b) = std::pair(a * cosine - b * sine, a * sine + b * cosine);
  }
}

LayerSample::LayerSample(Problem problem_in, const LayerOptions& options, uint32_t seed)
    : problem(std::move(problem_in)),
      options(options),
      qkv_projection{.dtype = problem.dtype,
                     .tokens = static_cast<int32_t>(problem.query_rows()),
                     .inputs = options.hidden,
                     .outputs = (problem.q_heads + problem.kv_heads) * problem.key_dim +
                                problem.kv_heads * problem.value_dim,
                     .batch_invariant = problem.batch_invariant},
      out_projection{.dtype = problem.dtype,
                     .tokens = qkv_projection.tokens,
                     .inputs = problem.q_heads * problem.value_dim,
                     .outputs = options.hidden,
                     .batch_invariant = problem.batch_invariant},
      qkv(qkv_projection, seed, options.bias),
      out(out_projection, seed + 1, options.bias) {
  Sample history(problem, seed);
  masks = history.masks;
  std::mt19937 random(seed + 2);
  x = DrawNormal(problem.dtype, problem.query_rows() * options.hidden * SizeOf(problem.dtype),
                 random);
  DrawTables(*this, random);

  // Until a run stores them, the new tokens' slots hold other values.
  std::vector<CacheBytes> before = LayOutPages(problem, history.k, history.v, 0).after;
  const std::vector<uint8_t> heads = MakeHeads(*this);
  const TensorBytes token = BytesOf(problem, 1);
  const int64_t q_bytes = token.q / problem.query_rows();
  auto next = heads.begin();
  for (const Sequence& sequence : problem.sequences) {
    for (int32_t key = sequence.keys - sequence.queries; key < sequence.keys; ++key) {
      q.insert(q.end(), next, next + q_bytes);
      std::copy_n(next += q_bytes, token.k, &history.k[(sequence.key_row + key) * token.k]);
      std::copy_n(next += token.k, token.v, &history.v[(sequence.key_row + key) * token.v]);
      next += token.v;
    }
  }
  pages = LayOutPages(problem, history.k, history.v, 0);
  pages.before = std::move(before);
  for (const Sequence& sequence : problem.sequences) {
    for (int32_t key = sequence.keys - sequence.queries; key < sequence.keys; ++key) {
      const int64_t page = pages.table->at(sequence.first_page + key / problem.page_size);
      pages.slots.push_back({page * problem.page_size + key % problem.page_size, sequence.cache});
    }
  }
}

absl::Status RunOn(Device& device, LayerSample& sample, std::span<const Pass> passes,
                   FusedLayer layer, const RunControl& control) {
  ATTND_ASSIGN(const std::unique_ptr<Weight> qkv, sample.qkv.PackOn(device));
  ATTND_ASSIGN(const std::unique_ptr<Weight> out, sample.out.PackOn(device));
  layer.qkv = {sample.qkv_projection, layer.qkv.kernel, layer.qkv.plan, qkv.get()};
  layer.out = {sample.out_projection, layer.out.kernel, layer.out.plan, out.get()};
  layer.positions = sample.positions;
  layer.heads = {.norm_epsilon = sample.norm_epsilon,
                 .rotary_dim = sample.options.rotary_dim,
                 .interleaved = sample.options.interleaved};
  DeviceCopies copies(device);
  const auto upload = [&](const std::vector<float>& table, const float*& data) -> absl::Status {
    if (table.empty()) return absl::OkStatus();
    ATTND_ASSIGN(const void* copy, copies.Upload({reinterpret_cast<const uint8_t*>(table.data()),
                                                  table.size() * sizeof(float)}));
    data = static_cast<const float*>(copy);
    return absl::OkStatus();
  };
  ATTND_TRY(upload(sample.q_norm, layer.heads.q_norm));
  ATTND_TRY(upload(sample.k_norm, layer.heads.k_norm));
  ATTND_TRY(upload(sample.rotary, layer.heads.rotary));
  ATTND_ASSIGN(const std::vector<CacheLayer> caches, copies.Upload(sample.pages.before));

  sample.y.assign(sample.x.size(), 0xff);  // All ones is NaN in every float type.
  const TokenRows rows{sample.x.data(), sample.y.data(), sample.qkv_projection.tokens};
  if (layer.rows.empty()) layer.rows = {&rows, 1};
  const Tensors tensors{.masks = sample.masks.data(),
                        .caches = caches,
                        .pages = sample.pages.table,
                        .slots = sample.pages.slots};
  absl::Status ran =
      RunAndWait(device, FusedLayerOp{{&sample.problem, tensors, passes}, layer}, control).status();
  if (!absl::IsCancelled(ran)) ATTND_TRY(ran);
  sample.held = sample.pages.before;
  for (size_t i = 0; i < caches.size(); ++i) ATTND_TRY(copies.Download(caches[i], sample.held[i]));
  return ran;
}

absl::Status Compare(const LayerSample& sample) {
  const Problem& problem = sample.problem;
  const double product = ProjectionToleranceOf(problem.dtype);
  ErrorBounds stored("token");
  std::vector<CacheLayer> caches;
  for (const CacheBytes& held : sample.held) {
    ATTND_TRY(CompareStored(sample, std::ssize(caches), true, stored));
    ATTND_TRY(CompareStored(sample, std::ssize(caches), false, stored));
    caches.push_back(held.OnHost());
  }
  // An error e takes a share e / s of the values over a boundary between codes that are s apart,
  // which adds the root of e s. A code's step is at most an eighth of a typical value.
  const double codes = problem.quantized ? std::sqrt(product / 8) : 0;
  ATTND_TRY(stored.Check("the new K/V", problem.dtype, product + codes));

  const Tensors tensors{.q = sample.q.data(),
                        .masks = sample.masks.data(),
                        .caches = caches,
                        .pages = sample.pages.table};
  std::vector<double> attended;
  std::vector<double> input_sizes;
  for (const Sequence& sequence : problem.sequences) {
    for (int query = 0; query < sequence.queries; ++query) {
      std::vector<double> head_sizes;
      for (int head = 0; head < problem.q_heads; ++head) {
        const Row row = AttendRow(problem, tensors, sequence, query, head);
        attended.insert(attended.end(), row.out.begin(), row.out.end());
        head_sizes.push_back(std::max(row.spread, RootMeanSquare(row.out)));
      }
      input_sizes.push_back(RootMeanSquare(head_sizes));
    }
  }
  return sample.out.Check(sample.y, sample.out.Apply(attended), input_sizes,
                          ToleranceOf(problem.dtype, problem.precision) + product);
}

}  // namespace attnd::reference
