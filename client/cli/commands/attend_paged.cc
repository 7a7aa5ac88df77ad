#include "client/cli/commands/attend_paged.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "attnd/pool.h"
#include "attnd/tensor.h"
#include "client/cli/base/failure.h"

namespace attnd::cli {
namespace {

constexpr int64_t kMostHeads = 1 << 16;

// Chooses scales that map each head's largest finite value to the stored type's largest.
void ChooseScales(const v1::Tensor& tensor, v1::DataType stored,
                  google::protobuf::RepeatedField<float>& scales) {
  if (client::ElementSize(stored) != 1) return;
  const int64_t heads = tensor.shape(1);
  const int64_t dim = tensor.shape(2);
  if (tensor.data().empty() && heads > kMostHeads) return;  // The server refuses it.
  std::vector<float> largest(heads);
  for (int64_t row = 0; dim > 0 && row < tensor.shape(0) * heads; ++row) {
    for (const float value : client::ToFloats(tensor, row * dim, dim)) {
      if (std::isfinite(value))
        largest[row % heads] = std::max(largest[row % heads], std::abs(value));
    }
  }
  const float limit = stored == v1::DATA_TYPE_FP8 ? 448 : 127;
  for (const float value : largest) {
    scales.Add(value == 0 ? 1 : std::max(value / limit, std::numeric_limits<float>::min()));
  }
}

// The server owns the pages, since one block table for a ragged batch can dwarf its K and V.
v1::PoolSpec SpecFor(const v1::AttendRequest& request, const Paging& paging) {
  v1::PoolSpec spec;
  spec.set_owner(v1::PAGE_OWNER_SERVER);
  spec.set_dtype(paging.StoredType(request.q().dtype()));
  spec.set_device(request.placement().device());
  v1::LayerGroup& group = *spec.add_groups();
  group.add_layers(0);
  group.set_kv_heads(request.k().shape(1));
  group.set_key_dim(request.k().shape(2));
  group.set_value_dim(request.v().shape(2));
  group.set_page_size(paging.page_size);
  int64_t pages = 0;
  for (const v1::Sequence& sequence : request.sequences())
    pages += paging.PagesFor(sequence.keys());
  group.set_pages(std::max<int64_t>(pages, 1));
  ChooseScales(request.k(), spec.dtype(), *group.mutable_key_scales());
  ChooseScales(request.v(), spec.dtype(), *group.mutable_value_scales());
  return spec;
}

}  // namespace

v1::AttendResponse AttendPaged(const Session& session, v1::AttendRequest request,
                               const Paging& paging) {
  if (request.sequences().empty()) {
    v1::Sequence& only = *request.add_sequences();
    only.set_queries(request.q().shape(0));
    only.set_keys(request.k().shape(0));
  }
  const client::Lease lease = OpenLease(session);
  const client::Pool pool =
      ValueOf(client::Pool::Create(lease, SpecFor(request, paging), session.call));
  std::vector<uint64_t> sequences;
  constexpr int64_t kSequencesInACall = 1024;
  while (const int64_t missing = request.sequences_size() - std::ssize(sequences)) {
    const int64_t count = std::min(missing, kSequencesInACall);
    std::ranges::copy(ValueOf(pool.CreateSequences(count, session.call)),
                      std::back_inserter(sequences));
  }

  v1::StepRequest step;
  step.mutable_batch()->set_pool(pool.handle());
  *step.mutable_batch()->mutable_placement() = request.placement();
  for (int i = 0; i < request.sequences_size(); ++i) {
    const v1::Sequence& given = request.sequences(i);
    v1::StepSequence& sequence = *step.mutable_batch()->add_sequences();
    sequence.set_sequence(sequences[i]);
    sequence.set_queries(given.queries());
    sequence.set_appended(given.keys());
    if (given.has_mask()) *sequence.mutable_mask() = given.mask();
  }
  step.mutable_q()->Swap(request.mutable_q());
  step.mutable_k()->Swap(request.mutable_k());
  step.mutable_v()->Swap(request.mutable_v());
  *step.mutable_options() = request.options();
  step.set_want_lse(true);
  v1::StepResponse result = ValueOf(session.client.Step(step, session.call));

  v1::AttendResponse response;
  response.mutable_out()->Swap(result.mutable_out());
  response.mutable_lse()->Swap(result.mutable_lse());
  *response.mutable_execution() = result.execution();
  return response;
}

}  // namespace attnd::cli
