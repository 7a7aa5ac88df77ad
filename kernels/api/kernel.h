// What a kernel declares: the problems that it takes, and how it wants them cut.
#pragma once

#include <string>
#include <vector>

#include "kernels/api/plan.h"
#include "kernels/api/problem.h"
#include "kernels/api/projection.h"

namespace attnd {

// Which sequences a kernel leaves to one that is for decode.
struct Crossover {
  int32_t queries = kMaxDecodeQueries;  // Those with at most this many, which may be 0.
  bool mixes = false;  // Whether it keeps those too, when the batch has longer ones.
};

// The options that a kernel takes only if it says so.
struct Extras {
  bool lists = false;
  bool bias = false;
  bool token_scales = false;
  bool mla_records = false;

  bool Cover(const Problem& problem) const {
    return (lists || !problem.lists) && (bias || !problem.bias) &&
           (token_scales || problem.scaling != Scaling::kByToken) &&
           (mla_records || problem.scaling != Scaling::kMlaRecord);
  }
};

// One way to compute attention on one device. All methods are thread-safe.
class Kernel {
 public:
  virtual ~Kernel() = default;

  virtual std::string name() const = 0;
  virtual Precision precision() const { return Precision::kExact; }
  // Such a kernel takes sequences of any length, but is chosen only for those that are decoding.
  virtual bool for_decode() const { return false; }

  // With batch_invariant, `mixes` must be false. `queries` never depends on the sequences.
  virtual Crossover CrossoverFor(const Problem& /*problem*/) const { return {}; }

  // Whether the kernel honours every option of `problem`. With batch_invariant, the answer must
  // not depend on the sequences, as a sequence has to meet the same kernel in any batch.
  virtual bool Supports(const Problem& problem) const = 0;

  // With batch_invariant, this must not depend on the sequences either.
  virtual Tiling TilingFor(const Problem& problem) const = 0;
};

// One way to compute projections on one device. All methods are thread-safe.
class ProjectionKernel {
 public:
  virtual ~ProjectionKernel() = default;

  virtual std::string name() const = 0;
  virtual Precision precision() const { return Precision::kExact; }
  // With batch_invariant, the answer must not depend on the tokens.
  virtual bool Supports(const Projection& projection) const = 0;
  // The tiles that it can run, at least one. Of equally quick ones, the scheduler takes the first.
  virtual std::vector<TileShape> ShapesFor(const Projection& projection) const = 0;
};

}  // namespace attnd
