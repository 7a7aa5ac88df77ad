#include "kernels/api/rules/latent_stages.h"

#include <algorithm>

#include "kernels/api/elements.h"

namespace attnd {
namespace {

// Where each array starts, in bytes. The first is attention's q, and then the result of v_up.
struct StageOffsets {
  StageOffsets(const Problem& problem, const LatentSizes& sizes) {
    constexpr int64_t kAlignment = 256;
    const auto bytes = [&](int64_t width) {
      return RoundUp(problem.query_rows() * width * SizeOf(problem.dtype), kAlignment);
    };
    const int64_t heads = problem.q_heads;
    key = bytes(heads * std::max(problem.key_dim, sizes.output_dim));
    query_latent = key + bytes(problem.key_dim);
    down = query_latent + bytes(sizes.query_latent);
    out = down + bytes(sizes.DownWidth(problem));
    end = out + bytes(std::max(heads * problem.value_dim,
                               sizes.query_latent > 0 ? sizes.QueryWidth(problem) : 0));
  }

  int64_t key;
  int64_t query_latent;
  int64_t down;
  int64_t out;  // The result of q_up, and then that of attention.
  int64_t end;
};

}  // namespace

LatentSizes LatentSizes::Of(const LatentLayer& layer) {
  return {layer.q_up ? layer.q_up->projection.inputs : 0, layer.plain_dim, layer.output_dim};
}

int64_t LatentSizes::QueryWidth(const Problem& problem) const {
  return int64_t{problem.q_heads} * (plain_dim + problem.key_dim - problem.value_dim);
}

int64_t LatentSizes::DownWidth(const Problem& problem) const {
  return (query_latent > 0 ? query_latent : QueryWidth(problem)) + problem.key_dim;
}

std::array<Projection, 2> LatentSizes::HeadProjections(const Problem& problem) const {
  const auto tokens = static_cast<int32_t>(problem.query_rows());
  return {Projection{problem.dtype, tokens, plain_dim, problem.q_heads * problem.value_dim},
          Projection{problem.dtype, tokens, problem.value_dim, problem.q_heads * output_dim}};
}

int64_t LatentSizes::StageBytes(const Problem& problem) const {
  return StageOffsets(problem, *this).end;
}

LatentStages::LatentStages(const Problem& problem, const LatentLayer& layer, void* memory) {
  const LatentSizes sizes = LatentSizes::Of(layer);
  const StageOffsets offsets(problem, sizes);
  char* const base = static_cast<char*>(memory);
  const DType dtype = problem.dtype;
  const auto tokens = static_cast<int32_t>(problem.query_rows());
  const int32_t heads = problem.q_heads;
  const int32_t latent = problem.value_dim;
  const int32_t rotary = problem.key_dim - latent;
  const auto all_heads = [&](void* data, int32_t dim) {
    return HeadRows{data, int64_t{heads} * dim, dim};
  };
  const auto after = [&](HeadRows rows, int64_t elements) {
    rows.data = ElementAt(dtype, rows.data, elements);
    return rows;
  };

  down = base + offsets.down;
  written_bytes = offsets.end - offsets.down;
  const HeadRows projected{down, sizes.DownWidth(problem), sizes.plain_dim + rotary};
  HeadRows plain_q = projected;
  query_latent = key_and_rotary = {.rules = layer.heads, .dtype = dtype, .tokens = tokens};
  if (layer.q_up) {
    const HeadRows normed{base + offsets.query_latent, sizes.query_latent};
    query_latent.parts[0] = {projected, normed, 1, sizes.query_latent, layer.heads.q_norm};
    query = base + offsets.out;
    plain_q = all_heads(query, projected.head_pitch);
  }

  const HeadRows plain_k = after(projected, projected.token_pitch - problem.key_dim);
  const HeadRows k{base + offsets.key, problem.key_dim};
  const HeadRows q = all_heads(base, problem.key_dim);
  auto& [key_latent, key_rotary, query_rotary] = key_and_rotary.parts;
  key_latent = {plain_k, k, 1, latent, layer.heads.k_norm};
  if (rotary > 0) {
    const bool rotates = layer.heads.rotary != nullptr;
    key_rotary = {after(plain_k, latent), after(k, latent), 1, rotary, nullptr, rotates};
    query_rotary = {
        after(plain_q, sizes.plain_dim), after(q, latent), heads, rotary, nullptr, rotates};
  }
  absorb = {plain_q, q, layer.k_up, dtype, tokens, heads, sizes.plain_dim, latent};
  const HeadRows attended = all_heads(base + offsets.out, latent);
  const HeadRows expanded = all_heads(base, sizes.output_dim);
  expand = {attended, expanded, layer.v_up, dtype, tokens, heads, latent, sizes.output_dim};
}

void LatentStages::LendTo(Tensors& tensors) const {
  tensors.q = absorb.y.data;
  tensors.k = tensors.v = key_and_rotary.parts[0].to.data;
  tensors.out = expand.x.data;
}

}  // namespace attnd
