// The calls on sequences: as objects, and by handle through their pool.
#include "attnd/sequence.h"

#include <array>
#include <map>

#include "client/cpp/state/lease_state.h"
#include "client/cpp/transport/servers.h"

namespace attnd::client {
namespace {

using Handles = Sequence::Handles;

template <typename Request>
absl::StatusOr<std::vector<uint64_t>> MakeSequences(const LeaseState& lease, const char* method,
                                                    Request& request, int64_t count,
                                                    const CallOptions& options) {
  request.set_lease(lease.handle());
  request.set_request_id(RandomId());
  v1::SequenceHandles made;
  ATTND_TRY(lease.connection().Call(method, request, {made}, Budget(options)));
  if (made.sequences_size() != count) return WrongSize();
  return std::vector(made.sequences().begin(), made.sequences().end());
}

absl::StatusOr<std::vector<uint64_t>> CreateIn(const LeaseState& lease, uint64_t pool,
                                               int64_t count, const CallOptions& options) {
  v1::CreateSequencesRequest request;
  request.set_pool(pool);
  request.set_count(count);
  return MakeSequences(lease, "CreateSequences", request, count, options);
}

absl::StatusOr<std::vector<uint64_t>> ForkIn(const LeaseState& lease, Handles parents,
                                             const CallOptions& options) {
  v1::ForkSequencesRequest request;
  request.mutable_parents()->Assign(parents.begin(), parents.end());
  return MakeSequences(lease, "ForkSequences", request, std::ssize(parents), options);
}

template <typename Response, typename Request>
absl::StatusOr<Response> CallOn(const Client& client, const char* method, Request request,
                                Handles sequences, const CallOptions& options) {
  request.mutable_sequences()->Assign(sequences.begin(), sequences.end());
  return Route(client, sequences.empty() ? 0 : sequences[0], Budget(options),
               [&](const Server& server, const Budget& budget) {
                 return server->Call<Response>(method, request, budget);
               });
}

absl::Status TruncateOn(const Client& client, WriteNumbers& numbers, Handles sequences,
                        std::span<const int64_t> lengths, const CallOptions& options) {
  v1::TruncateSequencesRequest request;
  request.mutable_lengths()->Assign(lengths.begin(), lengths.end());
  request.mutable_order()->set_number(numbers.Next());
  return CallOn<v1::TruncateSequencesResponse>(client, "TruncateSequences", request, sequences,
                                               options)
      .status();
}

absl::StatusOr<v1::InspectSequencesResponse> InspectOn(const Client& client, WriteNumbers& numbers,
                                                       Handles sequences,
                                                       const CallOptions& options) {
  ATTND_ASSIGN(auto response,
               CallOn<v1::InspectSequencesResponse>(
                   client, "InspectSequences", v1::InspectSequencesRequest(), sequences, options));
  if (response.sequences_size() != std::ssize(sequences)) return WrongSize();
  for (const v1::SequenceState& state : response.sequences())
    numbers.Outnumber(state.write_number());
  return response;
}

}  // namespace

absl::StatusOr<std::vector<Sequence>> Sequence::Own(
    const std::shared_ptr<LeaseState>& lease, const absl::StatusOr<std::vector<uint64_t>>& made) {
  if (!made.ok()) return made.status();
  std::vector<Sequence> sequences;
  for (const uint64_t handle : *made) sequences.push_back(Sequence(lease, Kind::kSequence, handle));
  return sequences;
}

absl::StatusOr<std::vector<Sequence>> Sequence::Create(const Lease& lease, const Pool& pool,
                                                       int64_t count, const CallOptions& options) {
  return Own(lease.state(), CreateIn(*lease.state(), pool.handle(), count, options));
}

absl::StatusOr<Sequence> Sequence::Fork(const CallOptions& options) const {
  ATTND_ASSIGN(auto children, Own(lease(), ForkIn(*lease(), std::array{handle()}, options)));
  return std::move(children.front());
}

absl::Status Sequence::Truncate(int64_t length, const CallOptions& options) const {
  return TruncateAll(lease()->client(), std::array{handle()}, std::array{length}, options);
}

absl::StatusOr<v1::SequenceState> Sequence::Inspect(const CallOptions& options) const {
  ATTND_ASSIGN(const auto response, InspectAll(lease()->client(), std::array{handle()}, options));
  return response.sequences(0);
}

absl::StatusOr<std::vector<Sequence>> Sequence::ForkAll(const Lease& lease, Handles parents,
                                                        const CallOptions& options) {
  return Own(lease.state(), ForkIn(*lease.state(), parents, options));
}

absl::Status Sequence::TruncateAll(const Client& client, Handles sequences,
                                   std::span<const int64_t> lengths, const CallOptions& options) {
  return TruncateOn(client, WriteNumbers::OfProcess(), sequences, lengths, options);
}

absl::StatusOr<v1::InspectSequencesResponse> Sequence::InspectAll(const Client& client,
                                                                  Handles sequences,
                                                                  const CallOptions& options) {
  return InspectOn(client, WriteNumbers::OfProcess(), sequences, options);
}

absl::Status Sequence::ReleaseAll(std::span<Sequence> sequences, const CallOptions& options) {
  std::map<const LeaseState*, std::vector<uint64_t>> by_lease;
  for (const Sequence& sequence : sequences) {
    if (sequence.lease() == nullptr) continue;  // It was moved from.
    by_lease[sequence.lease().get()].push_back(sequence.handle());
  }
  const Budget budget(options);
  absl::Status status;
  for (const auto& [lease, handles] : by_lease) {
    status.Update(lease->Free(Kind::kSequence, handles, budget.Left()));
  }
  if (!status.ok()) return status;
  for (Sequence& sequence : sequences) sequence.Disown();
  return absl::OkStatus();
}

absl::StatusOr<std::vector<uint64_t>> Pool::CreateSequences(int64_t count,
                                                            const CallOptions& options) const {
  return CreateIn(*lease(), handle(), count, options);
}

absl::StatusOr<std::vector<uint64_t>> Pool::Fork(Handles parents,
                                                 const CallOptions& options) const {
  return ForkIn(*lease(), parents, options);
}

absl::Status Pool::Truncate(Handles sequences, std::span<const int64_t> lengths,
                            const CallOptions& options) const {
  return TruncateOn(lease()->client(), lease()->numbers(), sequences, lengths, options);
}

absl::StatusOr<v1::InspectSequencesResponse> Pool::Inspect(Handles sequences,
                                                           const CallOptions& options) const {
  return InspectOn(lease()->client(), lease()->numbers(), sequences, options);
}

absl::Status Pool::Release(Handles sequences, const CallOptions& options) const {
  return lease()->Free(Kind::kSequence, sequences, options);
}

void Pool::Discard(Handles sequences) const {
  if (!lease()->origin().inherited()) lease()->Drop(Kind::kSequence, sequences);
}

}  // namespace attnd::client
