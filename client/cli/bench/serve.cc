// attnctl bench serve
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "attnd/pool.h"
#include "client/cli/base/failure.h"
#include "client/cli/bench/measure.h"
#include "client/cli/bench/serve_client.h"
#include "client/cpp/transport/connection.h"

namespace attnd::cli {
namespace {

struct Outcome : Tally {
  int64_t calls() const { return prefill.count + decode.count; }
  double Rate(int64_t count) const { return static_cast<double>(count) / seconds; }

  std::string device;
  double seconds = 0;
  std::optional<int64_t> leaked_pages;  // Unknown after a failure.
};

// The pool holds every sequence at its longest, and as much again for clients that have vanished.
v1::PoolSpec SpecFor(const ServeOptions& options) {
  const Shape& shape = options.shape;
  const Paging paging;
  const int64_t pages = options.clients * shape.batch * paging.PagesFor(shape.seq + options.tokens);
  return PoolSpecFor(v1::PAGE_OWNER_SERVER, shape, paging, options.placement.device(),
                     options.layers, options.vanish > 0 ? 2 * pages : pages);
}

// Returns how many seconds the clients ran for.
double RunClients(Load& load, const client::Client& server) {
  std::vector<std::jthread> threads;
  threads.reserve(load.options.clients);
  const absl::Cleanup end = [&] { load.end.request_stop(); };
  const absl::Time start = absl::Now();
  for (int64_t i = 0; i < load.options.clients; ++i) {
    // Each has the same credentials, and a connection of its own.
    const client::Client client(
        std::make_shared<client::Connection>(server.address(), server.connection()->settings()));
    threads.emplace_back([&load, client] { RunClient(load, client); });
  }
  client::Pause(start + absl::Seconds(load.options.seconds) - absl::Now(), load.call.stop);
  return absl::ToDoubleSeconds(absl::Now() - start);
}

// The pages that are still in use once every client's lease has been closed or has expired.
int64_t LeakedPages(const Session& session, const client::Pool& pool) {
  const absl::Time limit = absl::Now() + 2 * kClientTtl;
  for (;; absl::SleepFor(absl::Milliseconds(50))) {
    int64_t used = pool.spec().groups(0).pages();
    const v1::Pool state = ValueOf(pool.Inspect(session.call));
    for (const int64_t free : state.free_pages()) used -= free;
    if (used == 0 || absl::Now() > limit) return used;
  }
}

constexpr std::array kPercentiles = {std::pair{"p50", 0.5}, std::pair{"p90", 0.9},
                                     std::pair{"p99", 0.99}, std::pair{"p999", 0.999}};

Json ToJson(const Latencies& latencies) {
  Json json = {{"calls", latencies.count}};
  for (const auto& [name, share] : kPercentiles) {
    json[absl::StrCat(name, "_us")] =
        latencies.count == 0 ? Json() : Json(Quantile(latencies.sample, share));
  }
  return json;
}

Json ToJson(const ServeOptions& options, const Outcome& outcome) {
  return {{"device", outcome.device},
          {"clients", options.clients},
          {"seconds", outcome.seconds},
          {"calls", outcome.calls()},
          {"calls_per_s", outcome.Rate(outcome.calls())},
          {"prefill_tokens_per_s", outcome.Rate(outcome.prefill_tokens)},
          {"decode_tokens_per_s", outcome.Rate(outcome.decode_tokens)},
          {"prefill", ToJson(outcome.prefill)},
          {"decode", ToJson(outcome.decode)},
          {"errors", outcome.errors},
          {"unsent", outcome.unsent},
          {"cancelled", outcome.cancelled},
          {"stalled", outcome.stalled},
          {"vanished", outcome.vanished},
          {"checked", outcome.checked},
          {"wrong", outcome.wrong},
          {"relative_error", outcome.error},
          {"leaked_pages", outcome.leaked_pages ? Json(*outcome.leaked_pages) : Json()}};
}

void PrintLatencies(const char* kind, const Latencies& latencies) {
  absl::PrintF("  %-11s %d calls", kind, latencies.count);
  for (const auto& [name, share] : kPercentiles) {
    if (latencies.count == 0) break;
    absl::PrintF(", %s %s", name, FormatMicroseconds(Quantile(latencies.sample, share)));
  }
  absl::PrintF("\n");
}

void Print(const ServeOptions& options, const Outcome& outcome) {
  absl::PrintF("%d clients for %.1f s on %s: %s\n", options.clients, outcome.seconds,
               outcome.device, Describe(options.shape));
  absl::PrintF(
      "  throughput  %.1f calls/s; %.0f prefill and %.0f decode tokens/s through %d layers\n",
      outcome.Rate(outcome.calls()), outcome.Rate(outcome.prefill_tokens),
      outcome.Rate(outcome.decode_tokens), options.layers);
  PrintLatencies("prefill", outcome.prefill);
  PrintLatencies("decode", outcome.decode);
  absl::PrintF("  errors      %s\n",
               outcome.errors.empty()
                   ? "none"
                   : absl::StrJoin(outcome.errors, ", ", absl::PairFormatter(" ")));
  if (outcome.unsent > 0) absl::PrintF("  unsent      %d, as no client was free\n", outcome.unsent);
  if (outcome.cancelled + outcome.stalled + outcome.vanished > 0) {
    absl::PrintF("  on purpose  %d cancelled, %d stalled, %d vanished\n", outcome.cancelled,
                 outcome.stalled, outcome.vanished);
  }
  absl::PrintF("  checked     %d results, %d wrong; error %.1e against float64\n", outcome.checked,
               outcome.wrong, outcome.error);
}

}  // namespace

void BenchServe(const Session& session, const ServeOptions& options) {
  Shape all = options.shape;
  all.batch *= options.clients;
  all.seq += options.tokens;
  CheckFitsInMemory(all);
  const client::Lease lease = OpenLease(session);
  const client::Pool pool = ValueOf(client::Pool::Create(lease, SpecFor(options), session.call));
  Load load(options, session.call, pool.handle());
  const double seconds = RunClients(load, session.client);

  Outcome outcome{load.tally(), pool.spec().device(), seconds};
  if (outcome.failure.empty()) outcome.leaked_pages = LeakedPages(session, pool);
  session.json ? PrintJson(ToJson(options, outcome)) : Print(options, outcome);
  if (!outcome.failure.empty()) throw Failure(outcome.failure);
  if (outcome.leaked_pages > 0) {
    throw Failure("the server has not freed ", outcome.leaked_pages.value_or(0), " pages");
  }
  if (outcome.calls() > 0) return;
  Check(outcome.last_error);
  throw Failure("no call was answered within --seconds");
}

}  // namespace attnd::cli
