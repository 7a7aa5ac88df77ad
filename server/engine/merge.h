// Makes one launch of several short calls.
#pragma once

#include <span>
#include <vector>

#include "server/engine/job.h"

namespace attnd::engine {

// Picks the calls that may share a launch with a first one.
class Company {
 public:
  // Together they are to be estimated at no more than `longest`.
  Company(const Job& first, Seconds longest);

  // Whether no other call can join.
  bool closed() const { return closed_; }
  // Counts `job` in if it can join.
  bool Admit(const Job& job);

 private:
  struct Size {
    int64_t bytes = 0;  // To copy in and out.
    int64_t sequences = 0;
    int64_t keys = 0;
    Seconds estimate{};
  };
  bool Add(const Job& job);

  const Problem& problem_;
  const Seconds longest_;
  Route route_;
  Size size_;
  std::vector<const void*> caches_;
  bool closed_ = false;
};

// The inputs of a company's calls, gathered into one problem.
class MergedCall {
 public:
  explicit MergedCall(std::span<const Job> jobs);
  MergedCall(const MergedCall&) = delete;
  MergedCall& operator=(const MergedCall&) = delete;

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
  std::vector<Slot> slots_;
};

}  // namespace attnd::engine
