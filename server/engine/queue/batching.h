// Makes one launch of several calls.
#pragma once

#include <list>
#include <optional>
#include <span>
#include <vector>

#include "server/engine/planning/projector.h"
#include "server/engine/queue/job.h"

namespace attnd::engine {

// Takes `first` out of `waiting`, with the calls that may share its launch. Together they are
// estimated at no more than `longest`, and they take no identity far ahead of the first's in
// `share`, if that is given.
std::vector<Job> TakeBatch(std::list<Job>& waiting, std::list<Job>::iterator first, Seconds longest,
                           std::optional<scheduler::FairShare> share = {});

// The products of a batch of calls, over all their tokens. The result borrows `positions`.
absl::StatusOr<Products> BatchProjections(std::span<const Job> jobs, Projector& projector,
                                          std::vector<int32_t>& positions);

// The attention of a batch of calls, gathered into one problem.
class BatchedCall {
 public:
  explicit BatchedCall(std::span<const Job> jobs);
  BatchedCall(const BatchedCall&) = delete;
  BatchedCall& operator=(const BatchedCall&) = delete;

  const Problem& problem() const { return problem_; }
  const Tensors& tensors() const { return tensors_; }
  const Route& route() const { return route_; }

  // Copies each call's results to its own outputs.
  void Scatter() const;

 private:
  void Gather(const Job& job, std::vector<int32_t>& pages);

  std::span<const Job> jobs_;
  Problem problem_;
  Route route_;
  Tensors tensors_;
  std::vector<uint8_t> q_;
  std::vector<uint8_t> k_;
  std::vector<uint8_t> v_;
  std::vector<uint8_t> masks_;
  std::vector<uint8_t> out_;
  std::vector<float> lse_;
  std::vector<CacheLayer> caches_;
  std::vector<int64_t> head_strides_;
  std::vector<Slot> slots_;
};

}  // namespace attnd::engine
