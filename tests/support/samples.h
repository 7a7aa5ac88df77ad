// Problems for tests, and their form on the wire.
#pragma once

#include <random>
#include <utility>
#include <vector>

#include "attnd/client.h"
#include "kernels/reference/sample.h"

#define EXPECT_OK(status) EXPECT_EQ((status), absl::OkStatus())
#define ASSERT_OK(status) ASSERT_EQ((status), absl::OkStatus())

namespace attnd::test {

using reference::Sample;
using Lengths = std::vector<std::pair<int32_t, int32_t>>;  // Queries and keys of each sequence.

// Has the default scale, and no option set.
Problem MakeProblem(DType dtype, int32_t dim, const Lengths& lengths, int32_t q_heads = 1,
                    int32_t kv_heads = 1);

struct RandomShape {
  int32_t most_queries = 300;
  int32_t most_keys = 300;
  int32_t group = 0;  // Query heads for each KV head. 0 draws a small number.
};

// A ragged batch with a random mix of options. It has neither softcap nor ALiBi if `plain_scores`.
Problem RandomProblem(DType dtype, int32_t key_dim, int32_t value_dim, bool plain_scores,
                      std::mt19937& random, const RandomShape& shape = {});

v1::AttendRequest ToRequest(const Sample& sample);

// Copies a response's tensors into the sample's outputs.
void TakeOutputs(const v1::Tensor& out, const v1::Tensor& lse, Sample& sample);
void TakeOutputs(const v1::AttendResponse& response, Sample& sample);

// Attends through `client`, and compares the result with the reference.
absl::Status AttendAndCompare(const client::Client& client, Sample& sample, int query_step = 1);

}  // namespace attnd::test
