#include "server/rpc/channels/session.h"

#include <future>

#include <spdlog/spdlog.h>

#include "dataplane/flags.h"
#include "server/base/no_throw.h"
#include "server/rpc/convert/pool_requests.h"
#include "server/rpc/handlers/attend_calls.h"
#include "server/rpc/handlers/projection_calls.h"
#include "server/rpc/handlers/step_calls.h"

namespace attnd::rpc {
namespace {

using dataplane::Flags;

std::string Encoded(const absl::Status& status, v1::ChannelResponse response = {}) {
  constexpr size_t kMostText = 4 << 10;
  response.set_code(static_cast<int32_t>(status.code()));
  response.set_message(std::string(status.message().substr(0, kMostText)));
  response.set_busy(status.GetPayload(kBusy).has_value());
  return response.SerializeAsString();
}

absl::Status CheckPostable(const v1::ChannelRequest& request, const v1::RegionUse& regions) {
  if (regions.await_event_of() != 0) return Invalid("a channel takes no regions.await_event_of");
  return InRange("tag", int64_t{request.tag()}, 1, int64_t{Flags::kDone} - 1);
}

absl::Status CheckWhole(const v1::StepBatch& batch) {
  if (batch.phase() == v1::STEP_PHASE_WHOLE) return absl::OkStatus();
  return Invalid("batch.phase must be STEP_PHASE_WHOLE on a channel");
}

// Calls start(done), and blocks until `done` has been called on any thread.
template <typename Result, typename Start>
Result Awaited(const Start& start) {
  const auto ended = std::make_shared<std::promise<Result>>();
  std::future<Result> result = ended->get_future();
  start([ended](const Result& given) { ended->set_value(given); });
  return result.get();
}

}  // namespace

// All that one layer holds until the device has ended it.
struct ChannelSession::Layer {
  Layer(const ChannelTerms& terms, std::shared_ptr<const v1::StepRequest> request, uint32_t tag)
      : request(std::move(request)),
        tag(tag),
        operands(terms.services.engine.store(), terms.caller) {}

  const std::shared_ptr<const v1::StepRequest> request;
  const uint32_t tag;
  std::optional<engine::Admission::Reservation> reservation;
  Operands operands;
  Outputs outputs;
  std::unique_ptr<engine::LayerWork> work;
  std::unique_ptr<engine::StagedJob> staged;
};

ChannelSession::ChannelSession(const ChannelTerms& terms, std::unique_ptr<channel::End> end,
                               std::stop_token stop)
    : terms_(terms),
      services_(terms.services),
      stop_(std::move(stop)),
      end_(std::move(end)),
      waiter_(terms, *end_, stop_),
      request_charge_(terms.caller.Within(services_.engine.store().quotas().batches())) {
  terms_.metrics.open.Increment();
}

ChannelSession::~ChannelSession() { terms_.metrics.open.Decrement(); }

void ChannelSession::Run() {
  const absl::Status why = engine::NoThrow([this]() -> absl::Status {
    while (!stop_.stop_requested()) {
      v1::ChannelRequest request;
      ATTND_TRY(ReadRequest(request));
      ATTND_TRY(Serve(request));
    }
    return waiter_.CheckOpen();
  });
  Undo();
  spdlog::debug("a channel has closed: {}", why.ToString());
  end_->Close(Encoded(why));
}

absl::Status ChannelSession::ReadRequest(v1::ChannelRequest& request) {
  request_charge_.Remove(request_charge_.amount());
  const auto admit = [this](int64_t bytes) {
    ATTND_TRY(services_.CheckRequestSize(bytes));
    // It is held as bytes, and again as a message.
    return bytes <= kMostUnqueuedBytes ? absl::OkStatus() : request_charge_.Add(2 * bytes);
  };
  std::string bytes;
  absl::StatusOr<bool> received = false;
  const auto arrived = [&] {
    received = end_->Receive(bytes, admit);
    return !received.ok() || *received;
  };
  while (!Poll(arrived, step_ != nullptr && on_stream_)) {
    Land();
    const absl::Status waited =
        waiter_.Sleep(arrived, false, [this] { return request_charge_.amount(); });
    if (waited.ok()) break;
    if (!absl::IsDeadlineExceeded(waited)) return waited;
    Fail(waited);
  }
  ATTND_TRY(received.status());
  return Parse(bytes, request);
}

absl::Status ChannelSession::Serve(v1::ChannelRequest& request) {
  const bool is_layer = request.has_layer() || request.has_repeat();
  if (is_layer || request.has_attend() || request.has_project()) {
    absl::Status ran = engine::NoThrow([&] {
      ATTND_TRY(failure_);
      return is_layer ? RunLayer(request) : RunCall(request);
    });
    if (ran.ok()) return ran;
    Fail(ran);
    return end_->Refuse(Encoded(failure_));
  }
  v1::ChannelResponse response;
  const absl::Status status = engine::NoThrow([&] {
    if (request.has_begin()) return Begin(request);
    if (request.has_end()) return End(request.end().undo(), response);
    if (request.has_buffer()) return ReplaceBuffer(request.buffer(), response);
    return Invalid("the channel's request is of no kind");
  });
  return end_->Answer(Encoded(status, std::move(response)));
}

absl::Status ChannelSession::Begin(v1::ChannelRequest& request) {
  Undo();
  failure_ = absl::OkStatus();
  total_ = {};
  ATTND_TRY(terms_.authenticate(request.begin().token()));
  ATTND_TRY(waiter_.CheckOpen());
  terms_.lease->Renew();
  v1::BeginStep& begin = *request.mutable_begin();
  ATTND_TRY(CheckWhole(begin.batch()));
  Operands operands(services_.engine.store(), terms_.caller);
  ATTND_ASSIGN(auto placed, TakeBatch(services_, *begin.mutable_batch(), operands));
  ATTND_ASSIGN(const auto order, ReadOrder(begin.order(), *placed->batch.selection.pool));
  ATTND_TRY(waiter_.BeginWork(request.wait_seconds()));
  auto step = std::make_unique<engine::OpenStep>(services_.engine, std::move(placed), order);
  const auto has_turn = std::make_shared<std::atomic<bool>>();
  const absl::Status reserved = [&] {
    ATTND_ASSIGN(const bool now, step->Enter([this, has_turn] {
      *has_turn = true;
      end_->Wake();
    }));
    if (!now) ATTND_TRY(waiter_.Sleep([&] { return has_turn->load(); }, /*on_stream=*/true));
    return step->Reserve();
  }();
  if (reserved.ok()) step_ = std::move(step);
  if (!reserved.ok()) waiter_.EndWork();
  return reserved;
}

absl::Status ChannelSession::End(bool undo, v1::ChannelResponse& response) {
  // The flag tells sooner than the device's own wait does.
  Poll([&] { return running_ == nullptr || end_->Posted(running_->tag) != running_->tag; }, true);
  Land();
  if (step_ != nullptr && !undo && failure_.ok()) {
    std::exchange(step_, nullptr)->Commit();
    terms_.metrics.committed_steps.Increment();
    *response.mutable_execution() = ToMessage(total_);
  }
  Undo();
  return std::exchange(failure_, absl::OkStatus());
}

absl::Status ChannelSession::ReplaceBuffer(const v1::ChannelBuffer& wanted,
                                           v1::ChannelResponse& response) {
  ATTND_TRY(terms_.authenticate({}));
  ATTND_ASSIGN(auto buffer, ChannelBuffer::Make(terms_, wanted));
  ATTND_TRY(end_->UseBuffer(buffer->memory()));
  buffer_ = std::move(buffer);
  *response.mutable_region() = ToMessage(buffer_->region());
  return absl::OkStatus();
}

absl::Status ChannelSession::TakeLayer(v1::ChannelRequest& request) {
  if (step_ == nullptr) return Unmet("a layer was posted, but no step has begun");
  if (request.has_repeat()) {
    if (last_layer_ == nullptr) return Unmet("repeat is set, but the step has had no layer");
    last_layer_->set_layer(request.repeat());
    return absl::OkStatus();
  }
  last_layer_.reset(request.release_layer());
  v1::StepRequest& wire = *last_layer_;
  if (wire.has_order()) return Invalid("order is set, but a channel's layers have their step's");
  wire.mutable_order()->set_number(step_->order().number);
  wire.mutable_order()->set_writer(step_->order().writer);
  if (!wire.has_batch()) return absl::OkStatus();
  const std::unique_ptr<v1::StepBatch> batch(wire.release_batch());
  Land();
  ATTND_TRY(failure_);
  ATTND_TRY(CheckWhole(*batch));
  Operands operands(services_.engine.store(), terms_.caller);
  ATTND_ASSIGN(auto placed, TakeBatch(services_, *batch, operands));
  return step_->Replace(std::move(placed));
}

absl::StatusOr<std::unique_ptr<ChannelSession::Layer>> ChannelSession::Prepare(
    v1::ChannelRequest& request) {
  on_stream_ = request.on_stream();
  ATTND_TRY(TakeLayer(request));
  const v1::StepRequest& wire = *last_layer_;
  ATTND_TRY(CheckPostable(request, wire.regions()));
  auto layer = std::make_unique<Layer>(terms_, last_layer_, request.tag());
  ATTND_TRY(WhileBusy([&] {
    layer->operands.Release();
    auto& reservation = layer->reservation.emplace(services_.engine.admission(), terms_.caller);
    ATTND_TRY(reservation.Open(0));
    ATTND_ASSIGN(layer->work, ReadLayer(services_, wire, step_->bound(), &selection_,
                                        layer->operands, layer->outputs, reservation));
    return layer->work->Admit({&terms_.caller, &reservation});
  }));
  if (layer->outputs.in_response()) {
    return Invalid("a channel's outputs must be in regions.out and regions.lse");
  }
  ATTND_TRY(step_->Add(*layer->work));
  return layer;
}

absl::Status ChannelSession::RunLayer(v1::ChannelRequest& request) {
  ATTND_ASSIGN(std::unique_ptr<Layer> layer, Prepare(request));
  ATTND_ASSIGN(const auto outputs, OutputsOf(layer->request->regions()));
  engine::Worker& worker = layer->work->worker();
  engine::DeviceCall call{layer->work->TakeWork(), stop_, nullptr, &terms_.caller};
  uint32_t* const flag = end_->done_flag();
  if (flag != nullptr && request.on_stream() && layer->operands.memory() == Memory::kDevice) {
    layer->staged = worker.Stage(call, flag, Flags::kDone);
  }
  ATTND_TRY(AwaitPost(request, layer->reservation ? layer->reservation->bytes() : 0,
                      [&] { layer->staged.reset(); }));
  if (layer->staged != nullptr && layer->staged->TryLaunch()) {
    Land();
    running_ = std::move(layer);
    return failure_;
  }
  layer->staged.reset();
  Land();
  ATTND_TRY(failure_);
  ATTND_ASSIGN(const engine::Report report,
               Awaited<absl::StatusOr<engine::Report>>([&](engine::Done done) {
                 call.done = std::move(done);
                 worker.Submit(std::move(call), engine::Thread::kWaiting);
               }));
  ATTND_TRY(end_->Deliver(outputs));
  Count(report);
  return absl::OkStatus();
}

absl::Status ChannelSession::RunCall(const v1::ChannelRequest& request) {
  if (step_ != nullptr) return Unmet("attend and project cannot be posted within a step");
  const bool attends = request.has_attend();
  const v1::RegionUse& regions = attends ? request.attend().regions() : request.project().regions();
  ATTND_TRY(CheckPostable(request, regions));
  if (!regions.has_out()) return Invalid("a channel's output must be in regions.out");
  ATTND_TRY(terms_.authenticate({}));
  const std::string message =
      attends ? request.attend().SerializeAsString() : request.project().SerializeAsString();
  ATTND_TRY(waiter_.BeginWork(request.wait_seconds()));
  ATTND_TRY(AwaitPost(request, 0, [] {}));
  ATTND_TRY(WhileBusy([&] {
    engine::Admission::Reservation reservation(services_.engine.admission(), terms_.caller);
    ATTND_TRY(reservation.Open(std::ssize(message)));
    RequestBytes bytes{services_.engine.buffers().Take(std::ssize(message)), std::ssize(message)};
    if (bytes.data == nullptr) return Exhausted("the server is out of memory");
    message.copy(bytes.data.get(), message.size());
    StreamState stream;
    std::unique_ptr<Call> call;
    return Awaited<absl::StatusOr<absl::Cord>>([&](const auto& reply) {
             call = (attends ? AttendMethod() : ProjectMethod())
                        .make(services_, {terms_.caller, bytes, reservation, stream, stop_, reply});
             call->Start();
           })
        .status();
  }));
  waiter_.EndWork();
  terms_.metrics.calls.Increment();
  ATTND_ASSIGN(const auto outputs, OutputsOf(regions));
  return end_->Deliver(outputs);
}

absl::StatusOr<std::span<const char>> ChannelSession::OutputsOf(
    const v1::RegionUse& regions) const {
  if (buffer_ == nullptr) return std::span<const char>();
  return buffer_->OutputsOf(regions);
}

bool ChannelSession::Poll(absl::FunctionRef<bool()> ready, bool on_stream) {
  // The next post may follow the flag closely, and landing takes longer than it should wait.
  constexpr std::chrono::microseconds kToLand(20);
  auto land_at = engine::Clock::time_point::max();
  return waiter_.Poll(
      [&] {
        if (ready()) return true;
        const uint32_t tag = running_ == nullptr ? 0 : running_->tag;
        if (tag == 0 || end_->Posted(tag) == tag) return false;
        const auto now = engine::Clock::now();
        land_at = std::min(land_at, now + kToLand);
        if (now >= land_at) Land();
        return false;
      },
      on_stream);
}

absl::Status ChannelSession::AwaitPost(const v1::ChannelRequest& request, int64_t reserved,
                                       absl::FunctionRef<void()> before_sleep) {
  uint32_t posted = 0;
  const auto news = [&] {
    posted = end_->Posted(request.tag());
    // The flag has the tag of a layer that is running until its device is done.
    if (running_ != nullptr && posted == running_->tag) posted = 0;
    return posted != 0 || end_->Abandoned() || !failure_.ok();
  };
  if (!Poll(news, request.on_stream())) {
    before_sleep();
    Land();
    ATTND_TRY(waiter_.Sleep(news, request.on_stream(),
                            [&] { return reserved + request_charge_.amount(); }));
  }
  ATTND_TRY(failure_);
  if (end_->Abandoned()) return absl::CancelledError("the client has given up the step");
  if (posted == request.tag()) return absl::OkStatus();
  return Unmet("another layer was posted than was described: a graph needs its own recording");
}

absl::Status ChannelSession::WhileBusy(absl::FunctionRef<absl::Status()> attempt) {
  absl::Status status;
  const auto admitted = [&] { return !(status = attempt()).GetPayload(kBusy).has_value(); };
  if (admitted()) return status;
  Land();  // It holds room too.
  ATTND_TRY(failure_);
  ATTND_TRY(waiter_.Sleep([&] { return end_->Abandoned() || admitted(); }, /*on_stream=*/true));
  return status;
}

// A failure is only noted, since the next layer may be holding the step.
void ChannelSession::Land() {
  if (running_ == nullptr) return;
  const absl::StatusOr<engine::Report> report = running_->staged->Finish();
  running_.reset();
  if (report.ok()) return Count(*report);
  failure_.Update(report.status());
  end_->Release();
}

void ChannelSession::Count(const engine::Report& report) {
  engine::Report sum = report;
  sum.queue += total_.queue;
  sum.plan += total_.plan;
  sum.copy += total_.copy;
  sum.compute += total_.compute;
  total_ = std::move(sum);
  terms_.metrics.layers.Increment();
}

void ChannelSession::Fail(const absl::Status& error) {
  failure_.Update(error);
  end_->Release();
  Undo();
}

void ChannelSession::Undo() {
  Land();
  waiter_.EndWork();
  last_layer_ = nullptr;
  selection_.Forget();
  if (std::exchange(step_, nullptr) != nullptr) terms_.metrics.undone_steps.Increment();
}

}  // namespace attnd::rpc
