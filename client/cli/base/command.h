// What attnctl's commands share. A command reports failure by throwing Failure.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>

#include <nlohmann/json_fwd.hpp>

#include "absl/strings/str_cat.h"
#include "attnd/client.h"
#include "attnd/lease.h"
#include "attnd/raw_stream.h"

namespace attnd::cli {

class Failure : public std::runtime_error {
 public:
  template <typename... Parts>
  explicit Failure(const Parts&... parts) : std::runtime_error(absl::StrCat(parts...)) {}
};

// Throws unless `status` is OK.
void Check(const absl::Status& status);

template <typename T>
T ValueOf(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

struct Session {
  client::Client client;
  client::CallOptions call;
  bool json = false;
};

// A batch of equal sequences.
struct Shape {
  int64_t batch = 1;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t seq = 0;
  int64_t head_dim = 0;
  v1::DataType dtype = v1::DATA_TYPE_BF16;
  bool causal = false;
};

struct ProjectionShape {
  double bytes() const;  // Of x, the weight and y.

  int64_t tokens = 0;
  int64_t inputs = 0;
  int64_t outputs = 0;
  v1::DataType dtype = v1::DATA_TYPE_BF16;
};

// How a pool keeps K and V.
struct Paging {
  int64_t PagesFor(int64_t tokens) const { return tokens / page_size + (tokens % page_size > 0); }
  // For steps whose tensors have `dtype`.
  v1::DataType StoredType(v1::DataType dtype) const;

  int64_t page_size = 16;
  std::optional<v1::DataType> kv_dtype;
};

enum class Transport : uint8_t { kInline, kHostRegion, kGpuRegion };

struct DecodeOptions {
  Paging paging;
  int64_t queries = 1;
  int64_t repeats = 200;
  Transport transport = Transport::kInline;
  client::StreamOptions stream;
};

struct ProjectBench {
  int64_t repeats = 20;
  Transport transport = Transport::kInline;
};

// It is short, so that the server soon frees the pool of a command that was killed.
client::Lease OpenLease(const Session& session);

// Names on the command line.
const std::map<std::string, v1::DataType>& DataTypes();
const std::map<std::string, v1::DataType>& StoredTypes();
const std::map<std::string, Transport>& Transports();
const std::map<std::string, v1::Mapping>& Mappings();
const std::map<std::string, v1::Precision>& Precisions();
const std::map<std::string, v1::Stationary>& Orders();

template <typename T>
std::string NameOf(const std::map<std::string, T>& names, T value) {
  for (const auto& [name, named] : names) {
    if (named == value) return name;
  }
  return absl::StrCat(static_cast<int>(value));
}

std::string FormatBytes(double bytes);
std::string FormatMicroseconds(double microseconds);
std::string Describe(const Shape& shape);
std::string Describe(const v1::Topology& topology);
std::string Describe(const ProjectionShape& shape);
std::string Describe(const v1::ProjectionSchedule& schedule);
nlohmann::ordered_json ToJson(const v1::Topology& topology);
nlohmann::ordered_json ToJson(const std::string& device, const v1::ProjectionSchedule& schedule);
void PrintWritten(const std::string& path, const v1::Execution& execution);

// A request for `shape` that lacks only its tensors or their sizes.
template <typename Request>
Request RequestFor(const Shape& shape, const v1::Placement& placement) {
  Request request;
  for (int64_t i = 0; i < shape.batch; ++i) {
    v1::Sequence& sequence = *request.add_sequences();
    sequence.set_queries(shape.seq);
    sequence.set_keys(shape.seq);
  }
  request.mutable_options()->set_causal(shape.causal);
  *request.mutable_placement() = placement;
  return request;
}

v1::ExplainPlanRequest ExplainRequestFor(const Shape& shape, const v1::Placement& placement);
v1::ExplainProjectionRequest ExplainRequestFor(const ProjectionShape& shape);

void Status(const Session& session, bool all_servers);
// `request` has the options and placement that the command line gave.
void Attend(const Session& session, const std::string& input, const std::string& output,
            v1::AttendRequest request, const std::optional<Paging>& paging);
// Sends K and V through a temporary pool.
v1::AttendResponse AttendPaged(const Session& session, v1::AttendRequest request,
                               const Paging& paging);
void Plan(const Session& session, const Shape& shape, const std::string& topology,
          const v1::Placement& placement);
// With no shape.seq, it tunes a range of batches and lengths.
void Tune(const Session& session, const Shape& shape, const Paging& paging, std::string device,
          const std::string& output);
void BenchPrefill(const Session& session, const Shape& shape, const v1::Placement& placement,
                  v1::Precision precision, int repeats);
void BenchDecode(const Session& session, const Shape& shape, const v1::Placement& placement,
                 const DecodeOptions& options);

void Project(const Session& session, const std::string& input, const std::string& output,
             const v1::ProjectionOptions& options);
// `request` has all but the shape.
void PlanProjection(const Session& session, const ProjectionShape& shape,
                    v1::ExplainProjectionRequest request);
// With no shape.tokens, it tunes a range of them.
void TuneProjection(const Session& session, ProjectionShape shape, v1::ProjectionOptions options,
                    const std::string& output);
void BenchProject(const Session& session, const ProjectionShape& shape,
                  const v1::ProjectionOptions& options, const ProjectBench& bench);

}  // namespace attnd::cli
