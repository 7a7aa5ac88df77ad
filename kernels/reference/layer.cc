#include "kernels/reference/layer.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "absl/strings/str_format.h"
#include "kernels/api/elements.h"
#include "kernels/base/status_macros.h"
#include "kernels/reference/attention.h"
#include "kernels/reference/keys.h"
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
  const auto& latent = sample.options.latent;
  const int32_t q_dim = latent ? latent->query_latent : sample.problem.key_dim;
  const int32_t k_dim = latent ? sample.problem.value_dim : sample.problem.key_dim;
  for (int32_t d = 0; d < std::max(q_dim, k_dim); ++d) {
    if (sample.options.q_norm && d < q_dim) sample.q_norm.push_back(weight(random));
    if (sample.options.k_norm && d < k_dim) sample.k_norm.push_back(weight(random));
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

LatentSample DrawLatent(const LayerSample& sample, const LatentSizes& sizes, uint32_t seed) {
  const Problem& problem = sample.problem;
  LatentSample latent;
  if (sizes.query_latent > 0) {
    Projection& projection = latent.q_projection.emplace(sample.qkv_projection);
    projection.inputs = sizes.query_latent;
    projection.outputs = static_cast<int32_t>(sizes.QueryWidth(problem));
    latent.q_up.emplace(projection, seed++, sample.options.bias);
  }
  for (int32_t head = 0; head < problem.q_heads; ++head, seed += 2) {
    latent.k_up.emplace_back(Projection{problem.dtype, 1, sizes.plain_dim, problem.value_dim}, seed,
                             false);
    latent.v_up.emplace_back(Projection{problem.dtype, 1, problem.value_dim, sizes.output_dim},
                             seed + 1, false);
  }
  return latent;
}

std::span<const float> AnglesOf(const LayerSample& sample, int64_t token) {
  const int64_t width = sample.options.rotary_dim;
  return std::span(sample.rotary).subspan(sample.positions[token] * width, width);
}

// As MakeHeads, for a LatentLayer. It has no v.
std::vector<uint8_t> MakeLatentHeads(const LayerSample& sample, const LatentSizes& sizes) {
  const Problem& problem = sample.problem;
  const DType dtype = problem.dtype;
  const int64_t head_dim = sizes.QueryWidth(problem) / problem.q_heads;
  std::vector<double> down = Rounded(dtype, sample.qkv.Apply(ToDoubles(dtype, sample.x)));
  std::vector<double> made;
  for (int64_t token = 0; token < problem.query_rows(); ++token) {
    const auto add = [&](std::span<const double> latent, std::span<double> rotary) {
      Rotate(rotary, AnglesOf(sample, token), sample.options.interleaved);
      made.insert(made.end(), latent.begin(), latent.end());
      made.insert(made.end(), rotary.begin(), rotary.end());
    };
    const std::span row(&down[token * sample.qkv.outputs], sample.qkv.outputs);
    std::vector<double> q(row.begin(), row.end() - problem.key_dim);
    if (!sample.q_norm.empty()) Normalize(q, sample.q_norm, sample.norm_epsilon);
    if (const auto& q_up = sample.latent.q_up) q = Rounded(dtype, q_up->Apply(Rounded(dtype, q)));
    for (int64_t index = 0; index < problem.q_heads; ++index) {
      const std::span head(&q[index * head_dim], head_dim);
      add(sample.latent.k_up[index].Apply(head.first(sizes.plain_dim)),
          head.subspan(sizes.plain_dim));
    }
    const std::span key = row.last(problem.key_dim);
    const std::span latent = key.first(problem.value_dim);
    if (!sample.k_norm.empty()) Normalize(latent, sample.k_norm, sample.norm_epsilon);
    add(latent, key.subspan(problem.value_dim));
  }
  return ToBytes(dtype, made);
}

// Each token's q, k and v, end to end.
std::vector<uint8_t> MakeHeads(const LayerSample& sample) {
  const Problem& problem = sample.problem;
  std::vector<double> qkv =
      Rounded(problem.dtype, sample.qkv.Apply(ToDoubles(problem.dtype, sample.x)));
  for (int64_t token = 0; token < problem.query_rows(); ++token) {
    for (int64_t index = 0; index < problem.q_heads + problem.kv_heads; ++index) {
      const std::span head(&qkv[token * sample.qkv.outputs + index * problem.key_dim],
                           problem.key_dim);
      const std::vector<float>& weights = index < problem.q_heads ? sample.q_norm : sample.k_norm;
      if (!weights.empty()) Normalize(head, weights, sample.norm_epsilon);
      Rotate(head, AnglesOf(sample, token), sample.options.interleaved);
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
  const int64_t bytes = keys ? problem.key_bytes() : problem.value_bytes();
  const bool by_token = problem.scaling == Scaling::kByToken;
  const auto vector_of = [&](const CacheBytes& pages, int64_t vector) {
    const Vector stored{problem.kv_dtype(), &(pages.*side)[vector * bytes],
                        by_token ? LoadElement(DType::kF32, (pages.*scales).data(), vector) : 1,
                        problem.scaling == Scaling::kMlaRecord};
    std::vector<double> values(keys ? problem.key_dim : problem.value_dim);
    for (int d = 0; d < std::ssize(values); ++d) values[d] = stored[d];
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

int32_t FirstOutputs(const Problem& problem, const LayerOptions& options) {
  if (options.latent) return static_cast<int32_t>(options.latent->DownWidth(problem));
  return (problem.q_heads + problem.kv_heads) * problem.key_dim +
         problem.kv_heads * problem.value_dim;
}

}  // namespace

std::vector<uint8_t> LatentSample::TableOf(std::span<const Linear> heads) {
  std::vector<uint8_t> table;
  for (const Linear& head : heads)
    table.insert(table.end(), head.weight.begin(), head.weight.end());
  return table;
}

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
                     .outputs = FirstOutputs(problem, options),
                     .batch_invariant = problem.batch_invariant},
      out_projection{.dtype = problem.dtype,
                     .tokens = qkv_projection.tokens,
                     .inputs = problem.q_heads *
                               (options.latent ? options.latent->output_dim : problem.value_dim),
                     .outputs = options.hidden,
                     .batch_invariant = problem.batch_invariant},
      qkv(qkv_projection, seed, options.bias),
      out(out_projection, seed + 1, options.bias) {
  Sample history(problem, seed);
  masks = history.masks;
  indices = history.indices;
  bias = history.bias;
  if (options.latent) latent = DrawLatent(*this, *options.latent, seed + 3);
  std::mt19937 random(seed + 2);
  x = DrawNormal(problem.dtype, problem.query_rows() * options.hidden * SizeOf(problem.dtype),
                 random);
  DrawTables(*this, random);

  // Until a run stores them, the new tokens' slots hold other values.
  std::vector<CacheBytes> before = LayOutPages(problem, history.k, history.v, 0).after;
  const std::vector<uint8_t> heads =
      options.latent ? MakeLatentHeads(*this, *options.latent) : MakeHeads(*this);
  const TensorBytes token = BytesOf(problem, 1);
  const int64_t q_bytes = token.q / problem.query_rows();
  auto next = heads.begin();
  for (const Sequence& sequence : problem.sequences) {
    for (int32_t key = sequence.keys - sequence.queries; key < sequence.keys; ++key) {
      q.insert(q.end(), next, next + q_bytes);
      std::copy_n(next += q_bytes, token.k, &history.k[(sequence.key_row + key) * token.k]);
      std::copy_n(next += token.k, token.v, history.v.data() + (sequence.key_row + key) * token.v);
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

absl::Status RunOn(Device& device, LayerSample& sample, std::span<const Pass> passes, LayerRun run,
                   const RunControl& control) {
  std::vector<std::unique_ptr<Weight>> weights;
  const auto bind = [&](const Projection& projection, const Linear& linear,
                        BoundProjection& bound) -> absl::Status {
    ATTND_ASSIGN(weights.emplace_back(), linear.PackOn(device));
    bound = {projection, bound.kernel, bound.plan, weights.back().get()};
    return absl::OkStatus();
  };
  ATTND_TRY(bind(sample.qkv_projection, sample.qkv, run.qkv));
  ATTND_TRY(bind(sample.out_projection, sample.out, run.out));
  HeadRules heads{.norm_epsilon = sample.norm_epsilon,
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
  ATTND_TRY(upload(sample.q_norm, heads.q_norm));
  ATTND_TRY(upload(sample.k_norm, heads.k_norm));
  ATTND_TRY(upload(sample.rotary, heads.rotary));
  ATTND_ASSIGN(const std::vector<CacheLayer> caches, copies.Upload(sample.pages.before));

  sample.y.assign(sample.x.size(), 0xff);  // All ones is NaN in every float type.
  const TokenRows rows{sample.x.data(), sample.y.data(), sample.qkv_projection.tokens};
  if (run.rows.empty()) run.rows = {&rows, 1};
  const Tensors tensors{.masks = sample.masks.data(),
                        .bias = sample.bias.data(),
                        .indices = sample.indices.data(),
                        .caches = caches,
                        .pages = sample.pages.table,
                        .slots = sample.pages.slots};
  const AttentionOp attention{&sample.problem, tensors, passes};
  Operation operation =
      FusedLayerOp{attention, {run.qkv, heads, sample.positions, run.out, run.rows}};
  if (const auto& sizes = sample.options.latent) {
    const LatentSample& own = sample.latent;
    LatentLayer layer{.down = run.qkv,
                      .heads = heads,
                      .positions = sample.positions,
                      .plain_dim = sizes->plain_dim,
                      .output_dim = sizes->output_dim,
                      .out = run.out,
                      .rows = run.rows};
    if (own.q_projection && own.q_up) {
      ATTND_TRY(bind(*own.q_projection, *own.q_up, layer.q_up.emplace(run.q_up)));
    }
    ATTND_ASSIGN(layer.k_up, copies.Upload(LatentSample::TableOf(own.k_up)));
    ATTND_ASSIGN(layer.v_up, copies.Upload(LatentSample::TableOf(own.v_up)));
    operation = LatentLayerOp{attention, layer};
  }
  absl::Status ran = RunAndWait(device, operation, control).status();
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
    if (!problem.v_in_k) ATTND_TRY(CompareStored(sample, std::ssize(caches), false, stored));
    caches.push_back(held.OnHost());
  }
  // An error e takes a share e / s of the values over a boundary between codes that are s apart,
  // which adds the root of e s. A code's step is at most an eighth of a typical value.
  const double codes = problem.quantized ? std::sqrt(product / 8) : 0;
  ATTND_TRY(stored.Check("the new K/V", problem.dtype, product + codes));

  const Tensors tensors{.q = sample.q.data(),
                        .masks = sample.masks.data(),
                        .bias = sample.bias.data(),
                        .indices = sample.indices.data(),
                        .caches = caches,
                        .pages = sample.pages.table};
  std::vector<double> attended;
  std::vector<double> input_sizes;
  for (const Sequence& sequence : problem.sequences) {
    for (int query = 0; query < sequence.queries; ++query) {
      std::vector<double> head_sizes;
      for (int head = 0; head < problem.q_heads; ++head) {
        Row row = AttendRow(problem, tensors, sequence, query, head);
        // v_up keeps the size of its inputs, and so their spread.
        if (sample.options.latent) row.out = sample.latent.v_up[head].Apply(row.out);
        attended.insert(attended.end(), row.out.begin(), row.out.end());
        head_sizes.push_back(std::max(row.spread, RootMeanSquare(row.out)));
      }
      input_sizes.push_back(RootMeanSquare(head_sizes));
    }
  }
  const int products = sample.options.latent ? 2 : 1;  // After attention.
  return sample.out.Check(sample.y, sample.out.Apply(attended), input_sizes,
                          ToleranceOf(problem.dtype, problem.precision) + products * product);
}

}  // namespace attnd::reference
