// Steps on messages: Client::Step, StepStream and RawStepStream.
#include <map>
#include <utility>

#include "attnd/step_stream.h"
#include "client/cpp/state/stepper.h"

namespace attnd::client {

absl::StatusOr<v1::StepResponse> Client::Step(const v1::StepRequest& request,
                                              const CallOptions& options) const {
  if (!request.has_batch()) return Refuse("batch is missing");
  const Batch borrowed(Batch(), &request.batch());
  return Route(*this, borrowed->pool(), Budget(options),
               [&](const Server& server, const Budget& budget) {
                 return Stepper(server, false).Run(borrowed, request, budget);
               });
}

struct StepStream::State {
  Client client;
  StreamOptions options;
  std::map<Connection*, Stepper> steppers;
  Batch batch;
};

StepStream::StepStream(const Client& client, StreamOptions options)
    : state_(std::make_unique<State>(State{client, std::move(options)})) {}
StepStream::StepStream(StepStream&&) noexcept = default;
StepStream& StepStream::operator=(StepStream&&) noexcept = default;
StepStream::~StepStream() = default;

absl::StatusOr<v1::StepResponse> StepStream::Step(const v1::StepRequest& request,
                                                  const CallOptions& options) {
  if (request.has_batch()) state_->batch = std::make_shared<v1::StepBatch>(request.batch());
  if (state_->batch == nullptr) return Refuse("batch is missing, and the stream has had none yet");
  Budget whole(options);
  whole.poll_for = state_->options.poll_for;
  if (state_->options.interrupted) whole.interrupted = state_->options.interrupted;
  return Route(state_->client, state_->batch->pool(), whole,
               [&](const Server& server, const Budget& budget) {
                 std::erase_if(state_->steppers,
                               [](const auto& entry) { return !entry.second.streaming(); });
                 const auto own = state_->steppers.try_emplace(server.get(), server, true);
                 return own.first->second.Run(state_->batch, request, budget);
               });
}

class RawStepStream::State {
 public:
  Client client;
  StreamOptions options;
  std::unique_ptr<Stream> stream;
  std::string answer;
  std::string_view piece;
};

RawStepStream::RawStepStream(const Client& client, StreamOptions options)
    : state_(std::make_unique<State>(State{client, std::move(options)})) {}
RawStepStream::RawStepStream(RawStepStream&&) noexcept = default;
RawStepStream& RawStepStream::operator=(RawStepStream&&) noexcept = default;
RawStepStream::~RawStepStream() = default;

bool RawStepStream::open() const { return state_->stream && state_->stream->open(); }

absl::StatusOr<Pieces> RawStepStream::Exchange(Pieces request, absl::Time deadline,
                                               const std::stop_token& stop) {
  ATTND_TRY(SettingsOf(state_->client)->origin.Check());
  if (!open()) {
    Server server = state_->client.connection();
    if (ServerSet* const set = state_->client.server_set().get()) {
      std::string bytes;
      for (const std::string_view piece : request) bytes += piece;
      v1::StepRequest step;
      if (step.ParseFromString(bytes)) server = set->HolderOf(step.batch().pool());
      if (server == nullptr) server = set->any();
    }
    state_->stream = std::make_unique<Stream>(server);
  }
  Budget budget({.stop = stop, .interrupted = state_->options.interrupted});
  budget.deadline = deadline;
  budget.poll_for = state_->options.poll_for;
  ATTND_TRY(state_->stream->Exchange(request, Into(state_->answer), budget));
  state_->piece = state_->answer;
  return Pieces(&state_->piece, 1);
}

}  // namespace attnd::client
