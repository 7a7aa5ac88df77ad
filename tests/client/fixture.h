// Servers, pools, steps and projections for the client's tests.
#pragma once

#include <deque>
#include <string>
#include <vector>

#include "attnd/pool.h"
#include "attnd/sequence.h"
#include "attnd/step_stream.h"
#include "attnd/tensor.h"
#include "attnd/weight.h"
#include "client/cli/base/failure.h"
#include "client/cli/base/shapes.h"
#include "tests/support/process.h"
#include "tests/support/samples.h"

namespace attnd::test {

using cli::ValueOf;
using client::Lease;
using client::Pool;
using client::Weight;

inline const client::CallOptions kOnce = {.reconnect_for = absl::ZeroDuration()};

// A server with a client and a lease. Unless `arguments` name a device, it runs on the CPU.
struct Service {
  explicit Service(std::vector<std::string> arguments = {});

  int64_t PoolBytes() const;
  int64_t WeightBytes() const;

  TempDir files;
  ServerProcess server;  // Takes host regions.
  client::Client client;
  Lease lease;
};

// Servers on the CPU, with the same `arguments`. Each takes host regions.
class Cluster {
 public:
  explicit Cluster(const std::vector<std::string>& arguments = {}, int count = 3);

  std::string target() const;
  ServerProcess& At(const std::string& address);
  void Kill(const std::string& address);

 private:
  std::deque<TempDir> files_;
  std::deque<ServerProcess> servers_;
};

// One group of layers 0, 1, ... that suits `problem`.
v1::PoolSpec SpecFor(const Problem& problem, v1::PageOwner owner, int64_t page_size, int64_t pages,
                     int layers = 1);

// The same for one f32 head of size 1.
v1::PoolSpec TinySpec(v1::PageOwner owner, int64_t page_size = 4, int64_t pages = 8,
                      int layers = 1);

// [tokens, 1, 1] in f32.
v1::Tensor Column(const std::vector<float>& values);

// For a TinySpec pool: appends `values` with one query of 0, whose out is the mean of all values.
v1::StepRequest MeanStep(const Pool& pool, const client::Sequence& sequence, int64_t position,
                         const std::vector<float>& values);
// The same in a caller's pool, for a sequence that is the one token in slot 0.
v1::StepRequest SlotStep(const Pool& pool, float value);

float OnlyValue(absl::StatusOr<v1::StepResponse> response);
client::Sequence OneSequence(const Lease& lease, const Pool& pool);
std::vector<int64_t> LengthsOf(const client::Sequence& sequence);

// A new pool, and the step that appends all of a sample's keys to it and attends.
struct Prefill {
  Prefill(const Lease& lease, const Sample& sample, v1::PageOwner owner, int64_t page_size,
          int layers = 1, const std::string& device = "");

  Pool pool;
  std::vector<client::Sequence> sequences;  // In the server's pool.
  v1::StepRequest step;
};

absl::Status CompareOutputs(const v1::Tensor& out, const v1::Tensor& lse, Sample& sample,
                            int query_step = 1);
absl::Status CompareStep(const absl::StatusOr<v1::StepResponse>& response, Sample& sample,
                         int query_step = 1);

// Normal values, which the shape seeds.
v1::Tensor Normal(const std::vector<int64_t>& shape, float deviation = 1,
                  v1::DataType dtype = v1::DATA_TYPE_F32);
// With an inline weight and bias.
v1::ProjectRequest RandomProjection(int64_t tokens, int64_t inputs, int64_t outputs,
                                    v1::DataType dtype = v1::DATA_TYPE_F32);
// Relative errors: against `expected`, and against such a projection in float64.
double ErrorOf(const v1::Tensor& actual, const v1::Tensor& expected);
double ErrorOf(const v1::Tensor& y, const v1::ProjectRequest& request);

}  // namespace attnd::test
