#include "attnd/sequence.h"

#include <array>
#include <map>

#include "client/cpp/state/lease_state.h"
#include "client/cpp/transport/servers.h"

namespace attnd::client {
namespace {

v1::ForkSequencesRequest ForkRequest(Sequence::Handles parents) {
  v1::ForkSequencesRequest request;
  request.mutable_parents()->Assign(parents.begin(), parents.end());
  return request;
}

absl::Status CheckCount(int64_t answered, int64_t asked) {
  if (answered == asked) return absl::OkStatus();
  return absl::InternalError(
      absl::StrCat("the server answered for ", answered, " sequences, not ", asked));
}

absl::Status CallOn(const Client& client, Sequence::Handles sequences, const char* method,
                    const Message& request, Message& response, const CallOptions& options) {
  const Budget budget(options);
  return OnHolder(client, sequences.empty() ? 0 : sequences[0], budget, [&](const Client& server) {
    return server.connection()->Call(method, request, response, budget);
  });
}

}  // namespace

template <typename Request>
absl::StatusOr<std::vector<Sequence>> Sequence::Make(const std::shared_ptr<LeaseState>& lease,
                                                     const char* method, Request request,
                                                     int64_t count, const CallOptions& options) {
  request.set_lease(lease->handle());
  request.set_request_id(RandomId());
  v1::SequenceHandles made;
  absl::Status status = lease->connection().Call(method, request, made, Budget(options));
  if (status.ok()) status = CheckCount(made.sequences_size(), count);
  if (!status.ok()) return status;
  std::vector<Sequence> sequences;
  for (const uint64_t handle : made.sequences()) {
    sequences.push_back(Sequence(lease, Kind::kSequence, handle));
  }
  return sequences;
}

absl::StatusOr<std::vector<Sequence>> Sequence::Create(const Lease& lease, const Pool& pool,
                                                       int64_t count, const CallOptions& options) {
  v1::CreateSequencesRequest request;
  request.set_pool(pool.handle());
  request.set_count(count);
  return Make(StateOf(lease), "CreateSequences", request, count, options);
}

absl::StatusOr<Sequence> Sequence::Fork(const CallOptions& options) const {
  auto children = Make(lease(), "ForkSequences", ForkRequest(std::array{handle()}), 1, options);
  if (!children.ok()) return children.status();
  return std::move(children->front());
}

absl::Status Sequence::Truncate(int64_t length, const CallOptions& options) const {
  return TruncateAll(lease()->client(), std::array{handle()}, std::array{length}, options);
}

absl::StatusOr<v1::SequenceState> Sequence::Inspect(const CallOptions& options) const {
  const auto response = InspectAll(lease()->client(), std::array{handle()}, options);
  if (!response.ok()) return response.status();
  return response->sequences(0);
}

absl::StatusOr<std::vector<Sequence>> Sequence::ForkAll(const Lease& lease, Handles parents,
                                                        const CallOptions& options) {
  return Make(StateOf(lease), "ForkSequences", ForkRequest(parents), std::ssize(parents), options);
}

absl::Status Sequence::TruncateAll(const Client& client, Handles sequences,
                                   std::span<const int64_t> lengths, const CallOptions& options) {
  v1::TruncateSequencesRequest request;
  request.mutable_sequences()->Assign(sequences.begin(), sequences.end());
  request.mutable_lengths()->Assign(lengths.begin(), lengths.end());
  request.mutable_order()->set_number(NextWriteNumber());
  v1::TruncateSequencesResponse response;
  return CallOn(client, sequences, "TruncateSequences", request, response, options);
}

absl::StatusOr<v1::InspectSequencesResponse> Sequence::InspectAll(const Client& client,
                                                                  Handles sequences,
                                                                  const CallOptions& options) {
  v1::InspectSequencesRequest request;
  request.mutable_sequences()->Assign(sequences.begin(), sequences.end());
  v1::InspectSequencesResponse response;
  absl::Status status = CallOn(client, sequences, "InspectSequences", request, response, options);
  if (status.ok()) status = CheckCount(response.sequences_size(), std::ssize(sequences));
  if (!status.ok()) return status;
  for (const v1::SequenceState& state : response.sequences()) OutnumberWrites(state.write_number());
  return response;
}

absl::Status Sequence::ReleaseAll(std::span<Sequence> sequences, const CallOptions& options) {
  std::map<Connection*, v1::ReleaseSequencesRequest> requests;
  for (const Sequence& sequence : sequences) {
    if (sequence.lease() == nullptr) continue;  // It was moved from.
    requests[&sequence.lease()->connection()].add_sequences(sequence.handle());
  }
  const Budget budget(options);
  absl::Status status;
  for (const auto& [server, request] : requests) {
    v1::ReleaseSequencesResponse response;
    status.Update(server->Call("ReleaseSequences", request, response, budget));
  }
  if (!status.ok()) return status;
  for (Sequence& sequence : sequences) sequence.Disown();
  return absl::OkStatus();
}

}  // namespace attnd::client
