// The KV cache that `bench decode` steps on.
#pragma once

#include <cstdint>
#include <random>
#include <vector>

#include "attnd/pool.h"
#include "client/cli/base/session.h"
#include "client/cli/base/shapes.h"
#include "client/cli/bench/measure.h"

namespace attnd::cli {

// A caller's pool that holds shape.seq random tokens of each sequence, in shuffled pages. It has
// enough layers to overflow the device's caches, if the server's limit allows, and all are alike.
class DecodeCache {
 public:
  DecodeCache(const Session& session, const client::Lease& lease, const v1::Device& device,
              const Shape& shape, const Paging& paging, bool fixed_scales, std::mt19937_64& random);

  const client::Pool& pool() const { return pool_; }
  int64_t layers() const { return pool_.spec().groups(0).layers_size(); }
  v1::DataType dtype() const { return pool_.spec().dtype(); }
  // Whether its pages keep a scale for each token and head.
  bool by_token() const { return by_token_; }
  // Of the keys, values and scales that one step reads.
  double step_bytes() const;
  // Whether a layer has left the device's caches by its next turn.
  bool cold() const;

  // A step that writes each sequence's last `queries` tokens anew, and attends with as many.
  v1::StepRequest MakeStep(int64_t queries, std::mt19937_64& random);

  // What the pool holds after that step.
  SpotCheck::Token Find(int64_t sequence, int64_t position) const;

 private:
  void Fill(const client::CallOptions& options, std::mt19937_64& random);
  v1::Tensor RandomStored(int64_t tokens, std::mt19937_64& random) const;
  v1::Tensor RandomNew(int64_t tokens, std::mt19937_64& random) const;
  v1::Tensor ValuesOf(const v1::Tensor& stored, v1::DataType dtype) const;

  const Shape shape_;
  const int64_t page_size_;
  const int64_t pages_each_;
  const double cold_bytes_;
  const bool by_token_;
  const client::Pool pool_;
  // Both are indexed by a page's place in the batch. They give its number in the pool, and the
  // random page that it is a copy of.
  std::vector<int64_t> table_;
  std::vector<int64_t> origins_;
  // The values of the random pages, and of the step's new tokens.
  v1::Tensor drawn_k_;
  v1::Tensor drawn_v_;
  v1::Tensor new_k_;
  v1::Tensor new_v_;
};

}  // namespace attnd::cli
