#include "attnd/pool.h"

#include <algorithm>
#include <vector>

#include "attnd/tensor.h"
#include "client/cpp/split/parts.h"
#include "client/cpp/state/lease_state.h"

namespace attnd::client {
namespace {

using Pages = std::span<const int64_t>;

// What one page number costs, on the wire and in the server's memory together.
constexpr int64_t kNumberBytes = 32;

// Calls `send` for runs of `count` pages that each fit a message, and at least once.
absl::Status InRuns(Connection& connection, int64_t count, int64_t page_bytes, const Budget& budget,
                    absl::FunctionRef<absl::Status(Range)> send) {
  const auto most = [&](PartLimits limits) {
    return (limits.bytes - kMessageBytes) / (page_bytes + kNumberBytes);
  };
  const absl::StatusOr<PartLimits> limits =
      connection.LimitsFor([&](PartLimits tried) { return count <= most(tried); }, budget);
  if (!limits.ok()) return limits.status();
  Range run;
  do {
    run = {run.end, std::min(count, run.end + std::max<int64_t>(1, most(*limits)))};
    if (absl::Status status = send(run); !status.ok()) return status;
  } while (run.end < count);
  return absl::OkStatus();
}

void Assign(google::protobuf::RepeatedField<int64_t>& field, Pages pages, Range run) {
  field.Assign(pages.begin() + run.begin, pages.begin() + run.end);
}

int64_t PageBytes(const v1::PoolSpec& spec, int64_t layer) {
  const v1::LayerGroup& group = GroupOf(spec, layer);
  return group.page_size() * group.kv_heads() * ElementSize(spec.dtype()) *
         (group.key_dim() + (group.v_in_k() ? 0 : group.value_dim()));
}

// The server sees one run of pages at a time, so it would find a bad page only after earlier runs
// were written.
absl::Status CheckRange(const char* name, Pages pages, const v1::LayerGroup& group) {
  for (size_t i = 0; i < pages.size() && group.pages() > 0; ++i) {
    if (pages[i] >= 0 && pages[i] < group.pages()) continue;
    return Refuse(name, "[", i, "] is ", pages[i], ", but must be 0 to ", group.pages() - 1);
  }
  return absl::OkStatus();
}

absl::Status CheckTargets(const char* name, Pages targets, Pages sources = {}) {
  std::vector<int64_t> sorted(targets.begin(), targets.end());
  std::ranges::sort(sorted);
  if (const auto twice = std::ranges::adjacent_find(sorted); twice != sorted.end()) {
    return Refuse(name, " names page ", *twice, " twice");
  }
  for (const int64_t page : sources) {
    if (std::ranges::binary_search(sorted, page)) {
      return Refuse(name, " names page ", page, ", which is also a source");
    }
  }
  return absl::OkStatus();
}

}  // namespace

Pool::Pool(const Lease& lease, Kind kind, const v1::Pool& pool)
    : Leased(StateOf(lease), kind, pool.pool()), spec_(pool.spec()) {}

absl::StatusOr<Pool> Pool::Create(const Lease& lease, const v1::PoolSpec& spec,
                                  const CallOptions& options) {
  v1::CreatePoolRequest request;
  request.set_lease(lease.handle());
  *request.mutable_spec() = spec;
  request.set_request_id(RandomId());
  const auto pool =
      StateOf(lease)->connection().Call<v1::Pool>("CreatePool", request, Budget(options));
  if (!pool.ok()) return pool.status();
  return Pool(lease, Kind::kPool, *pool);
}

absl::StatusOr<Pool> Pool::Borrow(const Lease& lease, uint64_t handle, const CallOptions& options) {
  v1::Pool named;
  named.set_pool(handle);
  const absl::StatusOr<v1::Pool> pool = Pool(lease, Kind::kBorrowed, named).Inspect(options);
  if (!pool.ok()) return pool.status();
  return Pool(lease, Kind::kBorrowed, *pool);
}

absl::StatusOr<v1::Pool> Pool::Inspect(const CallOptions& options) const {
  v1::InspectPoolRequest request;
  request.set_pool(handle());
  return lease()->connection().Call<v1::Pool>("InspectPool", request, Budget(options));
}

absl::StatusOr<v1::ReadPagesResponse> Pool::ReadPages(int64_t layer, Pages pages,
                                                      const CallOptions& options) const {
  const Budget budget(options);
  Connection& connection = lease()->connection();
  v1::ReadPagesRequest request;
  request.set_pool(handle());
  request.set_layer(layer);
  v1::ReadPagesResponse whole;
  const auto read = [&](Range run) {
    Assign(*request.mutable_pages(), pages, run);
    if (run.begin == 0) return connection.Call("ReadPages", request, whole, budget);
    v1::ReadPagesResponse part;
    absl::Status status = connection.Call("ReadPages", request, part, budget);
    if (part.has_k()) AppendRows(part.k(), *whole.mutable_k());
    if (part.has_v()) AppendRows(part.v(), *whole.mutable_v());
    return status;
  };
  absl::Status status =
      InRuns(connection, std::ssize(pages), PageBytes(spec_, layer), budget, read);
  if (!status.ok()) return status;
  return whole;
}

absl::Status Pool::WritePages(int64_t layer, Pages pages, const v1::Tensor& k, const v1::Tensor& v,
                              const CallOptions& options) const {
  const Budget budget(options);
  Connection& connection = lease()->connection();
  const auto write = [&](Range run, const v1::Tensor& keys, const v1::Tensor& values) {
    return WriteInOrder(connection, handle(), budget, [&](const auto& order) {
      v1::WritePagesRequest request;
      request.set_pool(handle());
      request.set_layer(layer);
      Assign(*request.mutable_pages(), pages, run);
      *request.mutable_order() = order;
      const auto encode = [&](RegionGuard& guard, Encoder& encoder) {
        encoder.AddFields(request);
        guard.Encode(request.kKFieldNumber, keys, encoder);
        if (values.ByteSizeLong() > 0) guard.Encode(request.kVFieldNumber, values, encoder);
      };
      return RegionGuard::Run(connection, budget, encode, [&](const Encoder& encoder) {
        v1::WritePagesResponse response;
        return connection.Send("WritePages", encoder, response, budget);
      });
    });
  };
  const int64_t count = std::ssize(pages);
  if (k.has_slice() || v.has_slice()) return write({0, count}, k, v);
  absl::Status status = CheckTargets("pages", pages);
  status.Update(CheckRange("pages", pages, GroupOf(spec_, layer)));
  if (!status.ok()) return status;

  const int64_t page_size = GroupOf(spec_, layer).page_size();
  const bool has_v = v.ByteSizeLong() > 0;
  return InRuns(connection, count, PageBytes(spec_, layer), budget, [&](Range run) {
    if (run.size() == count) return write(run, k, v);
    for (const auto& [name, tensor] : {std::pair{"k", &k}, {"v", has_v ? &v : &k}}) {
      if (IsWellFormed(*tensor, 3) && tensor->shape(0) == count * page_size) continue;
      return Refuse(name, " must be [", count * page_size, ", heads, head size] for ", count,
                    " pages of layer ", layer, ", with data of that size");
    }
    const Range rows = run.Times(page_size);
    return write(run, RowsOf(k, rows), has_v ? RowsOf(v, rows) : v1::Tensor());
  });
}

absl::Status Pool::CopyPages(int64_t group, Pages sources, Pages targets,
                             const CallOptions& options) const {
  if (sources.size() != targets.size()) {
    return Refuse("targets has ", targets.size(), " pages, but sources has ", sources.size());
  }
  absl::Status status = CheckTargets("targets", targets, sources);
  if (group >= 0 && group < spec_.groups_size()) {
    status.Update(CheckRange("sources", sources, spec_.groups(static_cast<int>(group))));
    status.Update(CheckRange("targets", targets, spec_.groups(static_cast<int>(group))));
  }
  if (!status.ok()) return status;
  const Budget budget(options);
  Connection& connection = lease()->connection();
  v1::CopyPagesRequest request;
  request.set_pool(handle());
  request.set_group(group);
  return InRuns(connection, std::ssize(sources), kNumberBytes, budget, [&](Range run) {
    Assign(*request.mutable_sources(), sources, run);
    Assign(*request.mutable_targets(), targets, run);
    return WriteInOrder(connection, handle(), budget, [&](const auto& order) {
      *request.mutable_order() = order;
      return connection.Call<v1::CopyPagesResponse>("CopyPages", request, budget).status();
    });
  });
}

}  // namespace attnd::client
