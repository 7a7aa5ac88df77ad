// attnctl bench: the flags of each benchmark in client/cli/bench.
#include <memory>

#include "client/cli/base/names.h"
#include "client/cli/base/session.h"
#include "client/cli/base/shapes.h"
#include "client/cli/bench/decode.h"
#include "client/cli/bench/prefill.h"
#include "client/cli/bench/project.h"
#include "client/cli/bench/serve.h"
#include "client/cli/commands/commands.h"
#include "client/cli/commands/flags.h"
#include "client/cpp/transport/connection.h"

namespace attnd::cli {
namespace {

void AddRepeats(CLI::App& command, auto& repeats) {
  command.add_option("--repeats", repeats, "Timed calls, after a warm-up")
      ->capture_default_str()
      ->check(CLI::Range(1, 1 << 20));
}

void AddTransport(CLI::App& command, Transport& transport, const char* help) {
  AddChoice(
      command, "--transport", Transports(), [&](Transport value) { transport = value; }, help);
}

void AddDecodeOptions(CLI::App& command, DecodeOptions& options) {
  AddRepeats(command, options.repeats);
  command.add_option("--queries", options.queries, "New tokens of each sequence in a step")
      ->capture_default_str()
      ->check(CLI::Range(1, 8));
  AddTransport(command, options.transport, "Where q, k, v and out travel; inline by default");
  command
      .add_option_function<int>(
          "--poll-us", [&](int time) { options.stream.poll_for = absl::Microseconds(time); },
          "How long to poll for an answer before sleeping; 1000 by default")
      ->check(CLI::Range(0, 1'000'000));
}

// A client of the same one server, with the same credentials and a connection of its own.
client::Client Reconnected(const client::Client& server) {
  return client::Client(
      std::make_shared<client::Connection>(server.address(), server.connection()->settings()));
}

void AddBenchPrefill(CLI::App& bench, Commands& commands) {
  struct Flags {
    int repeats = 5;
    v1::AttentionOptions options;
    Shape shape;
    v1::Placement placement;
  };
  const auto flags = std::make_shared<Flags>();
  CLI::App& command = *bench.add_subcommand("prefill", "Time attention on random data");
  AddRepeats(command, flags->repeats);
  AddPrecision(command, flags->options);
  AddShape(command, flags->shape);
  AddPlacement(command, flags->placement);
  AddJson(command, commands.json);
  commands.actions[&command] = [flags](const Session& session) {
    CompleteShape(flags->shape);
    BenchPrefill(OnOneServer(session), flags->shape, flags->placement, flags->options.precision(),
                 flags->repeats);
  };
}

void AddBenchDecode(CLI::App& bench, Commands& commands) {
  struct Flags {
    DecodeOptions options;
    std::optional<Paging> paging;
    Shape shape;
    v1::Placement placement;
  };
  const auto flags = std::make_shared<Flags>();
  CLI::App& command = *bench.add_subcommand("decode", "Time streamed steps on a random cache");
  AddDecodeOptions(command, flags->options);
  AddPaging(command, flags->paging);
  AddShape(command, flags->shape);
  AddPlacement(command, flags->placement);
  AddJson(command, commands.json);
  commands.actions[&command] = [flags](const Session& session) {
    CompleteShape(flags->shape);
    flags->options.paging = flags->paging.value_or(Paging());
    BenchDecode(OnOneServer(session), flags->shape, flags->placement, flags->options);
  };
}

// Every flag has a default, even those of the shape.
void AddBenchServe(CLI::App& bench, Commands& commands) {
  const auto load = std::make_shared<ServeOptions>();
  CLI::App& command = *bench.add_subcommand("serve", "Run many clients that prefill and decode");
  AddShape(command, load->shape);
  command.remove_option(command.get_option("--causal"));
  command.get_option("--batch")->description("Sequences of each client; 4 by default");
  command.get_option("--heads")->required(false)->description("Query heads; 8 by default");
  command.get_option("--seq")->required(false)->description("The longest prompt; 512 by default");
  command.get_option("--head-dim")->required(false)->description("The head size; 64 by default");
  const auto add = [&](const char* flag, auto& value, const CLI::Range& range, const char* help) {
    command.add_option(flag, value, help)->capture_default_str()->check(range);
  };
  const CLI::Range share(0.0, 1.0);
  AddSize(command, "--tokens", load->tokens, "The most tokens that a sequence decodes")
      ->capture_default_str()
      ->check(CLI::Range(0, 1 << 24));
  add("--layers", load->layers, CLI::Range(1, 4096), "Calls in each step");
  add("--clients", load->clients, CLI::Range(1, 4096), "Each has a thread and a connection");
  add("--seconds", load->seconds, CLI::Range(1e-3, 1e9), "How long to run");
  add("--rate", load->rate, CLI::Range(0.0, 1e6),
      "Calls a second, sent whatever the answers; 0 waits for them");
  add("--check", load->check, share, "The share of results that is checked against float64");
  add("--cancel", load->cancel, share, "The share of calls that get too short a deadline");
  add("--stall", load->stall, share, "The share of prefills whose answers go unread for 2 s");
  add("--vanish", load->vanish, share,
      "The share of sequences after which a client abandons its lease");
  AddPlacement(command, load->placement);
  AddJson(command, commands.json);
  commands.actions[&command] = [load](const Session& any) {
    CompleteShape(load->shape);
    const Session session = OnOneServer(any);
    BenchServe(session, *load, [&] { return Reconnected(session.client); });
  };
}

void AddBenchProject(CLI::App& bench, Commands& commands) {
  struct Flags {
    ProjectionShape shape;
    ProjectBench timing;
    v1::ProjectionOptions options;
  };
  const auto flags = std::make_shared<Flags>();
  CLI::App& command =
      AddProjectSubcommand(bench, "Time a projection with a resident weight, on random data");
  AddProjectionShape(command, flags->shape);
  AddRepeats(command, flags->timing.repeats);
  AddTransport(command, flags->timing.transport, "Where x and y travel; inline by default");
  AddOrderAndKernel(command, flags->options);
  AddJson(command, commands.json);
  AddDeviceAndPrecision(command, flags->options);
  commands.actions[&command] = [flags](const Session& session) {
    BenchProject(OnOneServer(session), flags->shape, flags->options, flags->timing);
  };
}

}  // namespace

void AddBench(CLI::App& app, Commands& commands) {
  CLI::App& bench = *app.add_subcommand("bench", "Time the server")->require_subcommand(1);
  AddBenchPrefill(bench, commands);
  AddBenchDecode(bench, commands);
  AddBenchServe(bench, commands);
  AddBenchProject(bench, commands);
}

}  // namespace attnd::cli
