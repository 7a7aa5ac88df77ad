#include "client/cli/bench/serve_client.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "attnd/pool.h"
#include "attnd/step_stream.h"
#include "attnd/tensor.h"
#include "client/cli/base/failure.h"
#include "client/cli/base/session.h"
#include "client/cli/base/shapes.h"
#include "client/cli/bench/measure.h"
#include "client/cpp/transport/connection.h"

namespace attnd::cli {
namespace {

constexpr size_t kMostSamples = 1 << 18;
constexpr int64_t kLeastTokens = 4096;
constexpr int64_t kLayerStride = 37;
// A call that has waited longer than this for a free client is not sent.
constexpr absl::Duration kMostDelay = absl::Milliseconds(100);
constexpr absl::Duration kStall = absl::Seconds(2);
constexpr int kRequestsInAStall = 64;

// Adds `count` tokens of `from` to `to`, starting at token `first` and wrapping at the end.
void AddTokens(const v1::Tensor& from, int64_t first, int64_t count, v1::Tensor& to) {
  const int64_t bytes = std::ssize(from.data()) / from.shape(0);
  if (to.shape().empty())
    to = client::MakeTensor(from.dtype(), {0, from.shape(1), from.shape(2)}, "");
  to.set_shape(0, to.shape(0) + count);
  for (int64_t token = first; token < first + count; ++token) {
    to.mutable_data()->append(from.data(), token % from.shape(0) * bytes, bytes);
  }
}

// Sends the request again and again on a stream of its own, reads no answer, and then cancels.
void Stall(const client::Client& client, const v1::StepRequest& request,
           const std::stop_token& stop) {
  const std::string bytes = request.SerializeAsString();
  const client::Budget budget({.timeout = kStall, .stop = stop});
  const auto link = client.connection()->Open("StepStream", false, budget);
  for (int sent = 0; link.ok() && sent < kRequestsInAStall; ++sent) {
    if (!(*link)->Send(std::array<std::string_view, 1>{bytes}, budget).ok()) break;
  }
  client::Pause(budget.deadline - absl::Now(), stop);
}

class SimulatedClient {
 public:
  SimulatedClient(Load& load, const client::Client& client)
      : load_(load), options_(load.options), client_(client), stream_(client, {.poll_for = {}}) {}

  void Run() {
    Appear();
    while (!load_.end.stop_requested()) {
      for (int64_t layer = 0; layer < options_.layers; ++layer) {
        const v1::StepRequest request = MakeStep(layer);
        while (!Offer(request)) {
          if (load_.end.stop_requested()) return;
        }
      }
      Advance();
    }
  }

 private:
  struct Sequence {
    int64_t new_tokens() const { return length == 0 ? prompt : 1; }
    int64_t first_token(int64_t layer) const { return origin + layer * kLayerStride; }

    uint64_t handle = 0;
    int64_t origin = 0;
    int64_t prompt = 0;
    int64_t final_length = 0;
    int64_t length = 0;
  };

  bool Chance(double share) { return std::bernoulli_distribution(share)(random_); }
  int64_t Between(int64_t least, int64_t most) {
    return std::uniform_int_distribution(least, most)(random_);
  }

  // Takes a new lease and new sequences. Any that it had are left to expire.
  void Appear() {
    if (lease_.ok()) lease_->StopRenewing();
    lease_ = ValueOf(client::Lease::Open(client_, kClientTtl, load_.call));
    pool_ = ValueOf(client::Pool::Borrow(*lease_, load_.pool, load_.call));
    sequences_.resize(options_.shape.batch);
    for (Sequence& sequence : sequences_) sequence = Begin();
  }

  Sequence Begin() {
    const int64_t prompt = Between((options_.shape.seq + 1) / 2, options_.shape.seq);
    return {.handle = ValueOf(pool_->CreateSequences(1, load_.call))[0],
            .origin = Between(0, load_.k.shape(0) - 1),
            .prompt = prompt,
            .final_length = prompt + Between(options_.tokens / 2, options_.tokens)};
  }

  // After the last layer. A sequence that has ended makes way for a new one.
  void Advance() {
    for (Sequence& sequence : sequences_) {
      const auto kind = sequence.length == 0 ? &Tally::prefill_tokens : &Tally::decode_tokens;
      load_.Count([&](Tally& tally) { tally.*kind += sequence.new_tokens(); });
      sequence.length += sequence.new_tokens();
    }
    for (Sequence& sequence : sequences_) {
      if (sequence.length < sequence.final_length) continue;
      if (Chance(options_.vanish)) {
        load_.Count([](Tally& tally) { ++tally.vanished; });
        return Appear();
      }
      Check(pool_->Release({&sequence.handle, 1}, load_.call));
      sequence = Begin();
    }
  }

  // The step has a write number, so that it takes effect once however often it is sent.
  v1::StepRequest MakeStep(int64_t layer) {
    v1::StepRequest step;
    step.set_layer(layer);
    step.mutable_options()->set_causal(true);
    step.mutable_order()->set_number(client::NextWriteNumber());
    v1::StepBatch& batch = *step.mutable_batch();
    batch.set_pool(load_.pool);
    *batch.mutable_placement() = options_.placement;
    for (const Sequence& sequence : sequences_) {
      v1::StepSequence& entry = *batch.add_sequences();
      entry.set_sequence(sequence.handle);
      entry.set_position(sequence.length);
      entry.set_queries(sequence.new_tokens());
      const int64_t first = sequence.first_token(layer) + sequence.length;
      AddTokens(load_.q, first, entry.queries(), *step.mutable_q());
      AddTokens(load_.k, first, entry.queries(), *step.mutable_k());
      AddTokens(load_.v, first, entry.queries(), *step.mutable_v());
    }
    return step;
  }

  // Sends the step once, and returns whether it was answered.
  bool Offer(const v1::StepRequest& request) {
    const bool prefills = std::ranges::count(sequences_, 0, &Sequence::length) > 0;
    if (prefills && Chance(options_.stall)) {
      load_.Count([](Tally& tally) { ++tally.stalled; });
      Stall(client_, request, load_.call.stop);
    }
    const absl::Time due = load_.NextDue();
    client::Pause(due - absl::Now(), load_.call.stop);
    client::CallOptions call = load_.call;
    call.retry_for = call.reconnect_for = absl::ZeroDuration();
    absl::Duration& usual = last_latency_[prefills ? 1 : 0];
    const bool impatient = Chance(options_.cancel);
    // A unary call's deadline reaches the server, and a stream's becomes a cancellation.
    if (impatient) call.timeout = usual * std::uniform_real_distribution(0.0, 1.0)(random_);
    const absl::StatusOr<v1::StepResponse> response =
        impatient && Chance(0.5) ? client_.Step(request, call) : stream_.Step(request, call);
    if (load_.end.stop_requested()) return false;
    if (!response.ok()) {
      Note(response.status(), impatient);
      return false;
    }
    usual = absl::Now() - due;
    load_.Count([&](Tally& tally) {
      (prefills ? tally.prefill : tally.decode).Add(absl::ToDoubleMicroseconds(usual));
    });
    if (!std::exchange(has_checked_, true) || Chance(options_.check))
      Verify(request, response->out());
    return true;
  }

  void Note(const absl::Status& error, bool impatient) {
    const bool late = absl::IsDeadlineExceeded(error);
    if (late && impatient) return load_.Count([](Tally& tally) { ++tally.cancelled; });
    load_.Count([&](Tally& tally) {
      ++tally.errors[absl::StatusCodeToString(error.code())];
      tally.last_error = error;
    });
    if (!late && !absl::IsResourceExhausted(error) && !client::IsBusy(error)) Check(error);
    if (options_.rate == 0) client::Pause(absl::Milliseconds(Between(1, 20)), load_.call.stop);
  }

  // Checks some rows of one sequence against all the tokens that it should hold by now.
  void Verify(const v1::StepRequest& request, const v1::Tensor& out) {
    const auto chosen = sequences_.begin() + Between(0, options_.shape.batch - 1);
    int64_t first_row = 0;
    for (auto before = sequences_.begin(); before != chosen; ++before)
      first_row += before->new_tokens();
    Shape shape = options_.shape;
    shape.batch = 1;
    shape.seq = chosen->length + chosen->new_tokens();
    const auto find = [&](int64_t, int64_t position) {
      const int64_t token = chosen->first_token(request.layer()) + position;
      return SpotCheck::Token{load_.k, load_.v, token % load_.k.shape(0)};
    };
    load_.Count([](Tally& tally) { ++tally.checked; });
    try {
      if (!client::IsWellFormed(out, 3) || out.dtype() != shape.dtype ||
          !std::ranges::equal(out.shape(), request.q().shape())) {
        throw Failure("the result is wrong: it does not have q's type and shape");
      }
      v1::Tensor q;
      v1::Tensor rows;
      AddTokens(request.q(), first_row, chosen->new_tokens(), q);
      AddTokens(out, first_row, chosen->new_tokens(), rows);
      const double error = SpotCheck(shape, q, find, random_).Verify(rows);
      load_.Count([&](Tally& tally) { tally.error = std::max(tally.error, error); });
    } catch (const Failure& wrong) {
      load_.Count([](Tally& tally) { ++tally.wrong; });
      load_.Fail(wrong.what());
    }
  }

  Load& load_;
  const ServeOptions& options_;
  const client::Client& client_;
  client::StepStream stream_;
  std::mt19937_64 random_{std::random_device()()};
  absl::StatusOr<client::Lease> lease_;
  absl::StatusOr<client::Pool> pool_;
  std::vector<Sequence> sequences_;
  std::array<absl::Duration, 2> last_latency_;  // Of decode and prefill.
  bool has_checked_ = false;
};

}  // namespace

void Latencies::Add(double microseconds) {
  ++count;
  if (sample.size() < kMostSamples) return sample.push_back(microseconds);
  if (const uint64_t place = random() % count; place < kMostSamples) sample[place] = microseconds;
}

Load::Load(const ServeOptions& options, const client::CallOptions& call, uint64_t pool)
    : options(options), pool(pool), call(call) {
  this->call.stop = end.get_token();
  const Shape& shape = options.shape;
  const int64_t tokens = std::max(kLeastTokens, shape.seq + options.tokens);
  q = RandomNormal(shape.dtype, {kLeastTokens, shape.heads, shape.head_dim}, random_);
  k = RandomNormal(shape.dtype, {tokens, shape.kv_heads, shape.head_dim}, random_);
  v = RandomNormal(shape.dtype, {tokens, shape.kv_heads, shape.head_dim}, random_);
}

absl::Time Load::NextDue() {
  const absl::Time now = absl::Now();
  if (options.rate == 0) return now;
  const std::lock_guard lock(mutex_);
  if (next_due_ == absl::InfinitePast()) next_due_ = now;
  for (std::exponential_distribution gap(options.rate);; ++tally_.unsent) {
    next_due_ += absl::Seconds(gap(random_));
    if (next_due_ >= now - kMostDelay) return next_due_;
  }
}

void Load::Fail(const std::string& why) {
  Count([&](Tally& tally) {
    if (tally.failure.empty()) tally.failure = why;
  });
  end.request_stop();
}

void RunClient(Load& load, const client::Client& client) {
  try {
    SimulatedClient(load, client).Run();
  } catch (const std::exception& error) {
    if (!load.end.stop_requested()) load.Fail(error.what());
  }
}

}  // namespace attnd::cli
