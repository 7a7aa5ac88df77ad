// attnctl bench: the flags of each benchmark in client/cli/bench.
#include "client/cli/bench/bench.h"

#include "client/cli/commands/commands.h"
#include "client/cli/commands/flags.h"

namespace attnd::cli {
namespace {

void AddRepeats(CLI::App& command, int64_t& repeats) {
  command.add_option("--repeats", repeats, "Timed calls, after a warm-up")
      ->capture_default_str()
      ->check(CLI::Range(1, 1 << 20));
}

void AddTransport(CLI::App& command, const auto& names, Transport& transport, Commands& commands,
                  const char* help) {
  AddChoice(
      command, "--transport", names,
      [&](Transport value) { commands.client.regions = (transport = value) != Transport::kInline; },
      help);
}

void AddBenchPrefill(CLI::App& bench, Commands& commands) {
  CLI::App& command = *bench.add_subcommand("prefill", "Time attention on random data");
  PrefillOptions& options = commands.Bind(command, BenchPrefill);
  AddRepeats(command, options.repeats);
  AddPrecision(command, options.attention);
  AddShape(command, options.shape);
  AddPlacement(command, options.placement);
  AddJson(command, commands.json);
}

void AddBenchDecode(CLI::App& bench, Commands& commands) {
  CLI::App& command = *bench.add_subcommand("decode", "Time streamed steps on a random cache");
  DecodeOptions& options = commands.Bind(command, BenchDecode);
  AddRepeats(command, options.repeats);
  AddSize(command, "--queries", options.queries,
          "New tokens of each sequence in a step, up to --seq")
      ->capture_default_str()
      ->check(CLI::Range(1, 1 << 30));
  AddTransport(command, kStepTransports, options.transport, commands,
               "Where q, k, v and out travel; inline by default");
  command
      .add_option_function<int>(
          "--poll-us", [&](int time) { commands.client.poll_for = absl::Microseconds(time); },
          "How long to poll for an answer before sleeping; 1000 by default")
      ->check(CLI::Range(0, 1'000'000));
  AddPaging(command, options.paging);
  command.add_flag(
      "--fixed-scales", options.fixed_scales,
      "Give an fp8 or int8 cache a scale for each head, in place of one for each token");
  AddShape(command, options.shape);
  AddPlacement(command, options.placement);
  AddJson(command, commands.json);
}

// Every flag has a default, even those of the shape.
void AddBenchServe(CLI::App& bench, Commands& commands) {
  CLI::App& command = *bench.add_subcommand("serve", "Run many clients that prefill and decode");
  ServeOptions& load = commands.Bind(command, BenchServe);
  AddShape(command, load.shape);
  command.remove_option(command.get_option("--causal"));
  command.get_option("--batch")->description("Sequences of each client; 4 by default");
  command.get_option("--heads")->required(false)->description("Query heads; 8 by default");
  command.get_option("--seq")->required(false)->description("The longest prompt; 512 by default");
  command.get_option("--head-dim")->required(false)->description("The head size; 64 by default");
  const auto add = [&](const char* flag, auto& value, const CLI::Range& range, const char* help) {
    command.add_option(flag, value, help)->capture_default_str()->check(range);
  };
  const CLI::Range share(0.0, 1.0);
  AddSize(command, "--tokens", load.tokens, "The most tokens that a sequence decodes")
      ->capture_default_str()
      ->check(CLI::Range(0, 1 << 24));
  add("--layers", load.layers, CLI::Range(1, 4096), "Calls in each step");
  add("--clients", load.clients, CLI::Range(1, 4096), "Each has a thread and a connection");
  add("--seconds", load.seconds, CLI::Range(1e-3, 1e9), "How long to run");
  add("--rate", load.rate, CLI::Range(0.0, 1e6),
      "Calls a second, sent whatever the answers; 0 waits for them");
  add("--check", load.check, share, "The share of results that is checked against float64");
  add("--cancel", load.cancel, share, "The share of calls that get too short a deadline");
  add("--stall", load.stall, share, "The share of prefills whose answers go unread for 2 s");
  add("--vanish", load.vanish, share,
      "The share of sequences after which a client abandons its lease");
  AddPlacement(command, load.placement);
  AddJson(command, commands.json);
}

void AddBenchProject(CLI::App& bench, Commands& commands) {
  CLI::App& command =
      AddProjectSubcommand(bench, "Time a projection with a resident weight, on random data");
  ProjectOptions& options = commands.Bind(command, BenchProject);
  AddProjectionShape(command, options.shape);
  AddRepeats(command, options.repeats);
  AddTransport(command, kTransports, options.transport, commands,
               "Where x and y travel; inline by default");
  AddOrderAndKernel(command, options.projection);
  AddJson(command, commands.json);
  AddDeviceAndPrecision(command, options.projection);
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
