// attnctl: the command line of the client.
#include <cstdio>
#include <cstdlib>
#include <iostream>

#include <CLI/CLI.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/synchronization/mutex.h"
#include "client/cli/bench_serve.h"
#include "client/cli/command.h"
#include "client/cpp/connection.h"

namespace attnd::cli {
namespace {

// CLI11 would read "" and 1e-60 as 0 and 010 as octal, and NaN passes its range checks.
std::string PlainNumber(std::string text) {
  const size_t first = text.find_first_not_of("+-");
  if (first == std::string::npos || !(absl::ascii_isdigit(text[first]) || text[first] == '.')) {
    throw CLI::ValidationError("\"" + text + "\" is not a number");
  }
  while (text[first] == '0' && absl::ascii_isdigit(text[first + 1])) text.erase(first, 1);
  if (double value = 0;
      absl::SimpleAtod(text, &value) && value != 0 && static_cast<float>(value) == 0) {
    throw CLI::ValidationError(text + " is too small for f32");
  }
  return text;
}

// It may be a token, as in --token=TOKEN.
std::string WithoutValue(const std::string& argument) {
  return argument.starts_with("--") ? argument.substr(0, argument.find('=')) : argument;
}

void RequirePlainNumbers(CLI::App& command) {
  for (CLI::Option* option : command.get_options()) {
    const std::string type = option->get_type_name();
    if (type.starts_with("INT") || type.starts_with("FLOAT")) option->transform(PlainNumber);
  }
}

// Adds an option that passes its value to a message's setter, so that an absent one stays unset.
template <typename Message, typename T>
void AddField(CLI::App& command, const char* flag, Message& message, void (Message::*set)(T),
              const char* help) {
  command.add_option_function<T>(
      flag, [&message, set](const T& value) { (message.*set)(value); }, help);
}

template <typename T, typename Set>
void AddChoice(CLI::App& command, const char* flag, const std::map<std::string, T>& names, Set set,
               const char* help) {
  command
      .add_option_function<std::string>(
          flag, [&names, set](const std::string& name) { set(names.at(name)); }, help)
      ->check(CLI::IsMember(&names));
}

CLI::Option* AddSize(CLI::App& command, const char* flag, int64_t& size, const char* help) {
  return command.add_option(flag, size, help)
      ->transform(
          CLI::AsNumberWithUnit(std::map<std::string, int64_t>{{"K", 1 << 10}, {"M", 1 << 20}})
              .description(""));
}

void AddDataType(CLI::App& command, v1::DataType& dtype) {
  AddChoice(
      command, "--dtype", DataTypes(), [&](v1::DataType value) { dtype = value; },
      "bf16 by default");
}

void AddDevice(CLI::App& command, std::string& device) {
  command.add_option("--device", device, "A device from `attnctl status`");
}

void AddTopology(CLI::App& command, std::string& topology) {
  command.add_option("--topology", topology,
                     "mi300x, h100, b200 or a64fx; the server's device by default");
}

void AddPlacement(CLI::App& command, v1::Placement& placement) {
  AddChoice(
      command, "--mapping", Mappings(), [&](v1::Mapping value) { placement.set_mapping(value); },
      "The order in which work reaches cache domains; auto by default");
  AddDevice(command, *placement.mutable_device());
  command.add_option("--kernel", *placement.mutable_kernel(), "A kernel from `attnctl status`");
}

void AddShape(CLI::App& command, Shape& shape) {
  const CLI::Range count(1, 1 << 16);
  command.add_option("--batch", shape.batch, "Sequences; 1 by default")->check(count);
  command.add_option("--heads", shape.heads, "Query heads")->required()->check(count);
  command.add_option("--kv-heads", shape.kv_heads, "KV heads; --heads by default")->check(count);
  AddSize(command, "--seq", shape.seq, "Tokens in each sequence, as in 8192 or 8K")
      ->required()
      ->check(CLI::Range(1, 1 << 30));
  command.add_option("--head-dim", shape.head_dim, "The head size D")->required()->check(count);
  AddDataType(command, shape.dtype);
  command.add_flag("--causal", shape.causal, "Hide later keys");
}

void AddPrecision(CLI::App& command, auto& options) {
  AddChoice(
      command, "--precision", Precisions(),
      [&](v1::Precision value) { options.set_precision(value); },
      "The coarsest arithmetic to permit; exact by default");
}

void AddAttentionOptions(CLI::App& command, v1::AttentionOptions& options) {
  using Options = v1::AttentionOptions;
  command.add_flag_callback(
      "--causal", [&] { options.set_causal(true); },
      "Hide later keys. The last query stands at the last key");
  AddField(command, "--scale", options, &Options::set_scale, "1 / sqrt(D) by default");
  AddField(command, "--window-left", options, &Options::set_window_left,
           "See at most N keys before the query's own");
  AddField(command, "--window-right", options, &Options::set_window_right,
           "See at most N keys after the query's own");
  AddField(command, "--chunk", options, &Options::set_chunk,
           "See only the query's own run of N keys");
  AddField(command, "--softcap", options, &Options::set_softcap,
           "Turn a score s into X tanh(s / X)");
  AddPrecision(command, options);
  command.add_flag_callback(
      "--batch-invariant", [&] { options.set_batch_invariant(true); },
      "Make a sequence's bits independent of its batch");
}

// Either flag gives `paging` a value.
void AddPaging(CLI::App& command, std::optional<Paging>& paging) {
  const auto given = [&paging]() -> Paging& { return paging ? *paging : paging.emplace(); };
  command
      .add_option_function<int64_t>(
          "--page-size", [given](int64_t size) { given().page_size = size; },
          "Keep K and V in a pool, with this many tokens in a page; 16 by default")
      ->check(CLI::Range(1, 1 << 30));
  AddChoice(
      command, "--kv-dtype", StoredTypes(), [given](v1::DataType type) { given().kv_dtype = type; },
      "Keep K and V in a pool of this type; q's by default");
}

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

// Every option has a default, and `shape` gets the load's when the command is named.
CLI::App* AddServe(CLI::App& bench, ServeOptions& load, Shape& shape) {
  CLI::App* serve = bench.add_subcommand("serve", "Run many clients that prefill and decode");
  serve->preparse_callback([&](size_t) { shape = load.shape; });
  AddShape(*serve, shape);
  serve->remove_option(serve->get_option("--causal"));
  serve->get_option("--batch")->description("Sequences of each client; 4 by default");
  serve->get_option("--heads")->required(false)->description("Query heads; 8 by default");
  serve->get_option("--seq")->required(false)->description("The longest prompt; 512 by default");
  serve->get_option("--head-dim")->required(false)->description("The head size; 64 by default");
  const auto add = [&](const char* flag, auto& value, const CLI::Range& range, const char* help) {
    serve->add_option(flag, value, help)->capture_default_str()->check(range);
  };
  const CLI::Range share(0.0, 1.0);
  AddSize(*serve, "--tokens", load.tokens, "The most tokens that a sequence decodes")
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
  AddPlacement(*serve, load.placement);
  RequirePlainNumbers(*serve);
  return serve;
}

void AddTuningFile(CLI::App& command, std::string& path) {
  command.add_option("-o,--output", path, "The file to write or add to")->capture_default_str();
}

// A token on a command line would show in the list of processes, so it has no flag.
void AddCredentials(CLI::App& app, client::Credentials& given) {
  app.add_option("--ca", given.ca, "Use TLS, and trust the authorities in this PEM file")
      ->envname("ATTND_CLIENT_CA");
  app.add_option("--cert", given.cert, "This client's certificate, for mutual TLS")
      ->envname("ATTND_CLIENT_CERT");
  app.add_option("--key", given.key, "That certificate's key")->envname("ATTND_CLIENT_KEY");
  app.add_option("--server-name", given.server_name,
                 "The name in the server's certificate; --server's host by default")
      ->envname("ATTND_CLIENT_SERVER_NAME");
  app.add_option_function<std::string>(
      "--token-file",
      [&given](const std::string& path) {
        given.token_file = path;
        given.token.clear();
      },
      "A file that holds a bearer token; or set ATTND_CLIENT_TOKEN_FILE or ATTND_CLIENT_TOKEN");
}

// A client of the same one server, with the same credentials and a connection of its own.
client::Client Reconnected(const client::Client& server) {
  return client::Client(
      std::make_shared<client::Connection>(server.connection()->transport().endpoint()));
}

// `project`, and its namesakes under the other commands.
class ProjectCommands {
 public:
  // The variables are those of the parents' options of the same names.
  ProjectCommands(CLI::App& app, bool& json, std::string& topology, std::string& tuning)
      : project_(
            app.add_subcommand("project", "Compute a linear projection for a safetensors file")),
        plan_(Under(app, "plan", "Show a projection's plan and its modelled traffic")),
        bench_(Under(app, "bench", "Time a projection with a resident weight, on random data")),
        tune_(Under(app, "tune", "Find the fastest settings for a weight's shape")),
        topology_(topology),
        tuning_(tuning) {
    project_->add_option("input", input_, "Has x and weight, and may have bias")->required();
    project_->add_option("-o,--output", output_, "Gets y")->required();
    project_->add_flag_callback(
        "--batch-invariant", [this] { options().set_batch_invariant(true); },
        "Make a token's bits independent of the other tokens");
    for (CLI::App* command : {plan_, bench_, tune_}) AddShape(*command);
    tune_->get_option("--tokens")->required(false);
    AddTuningFile(*tune_, tuning);
    AddTopology(*plan_, topology);
    AddField(*plan_, "--tile", explain_, &v1::ExplainProjectionRequest::set_tile,
             "With --topology: the side of a tile; 128 by default");
    AddField(*plan_, "--cache-bytes", explain_, &v1::ExplainProjectionRequest::set_cache_bytes,
             "With --topology: the size of each domain's cache");
    AddRepeats(*bench_, timing_.repeats);
    AddTransport(*bench_, timing_.transport, "Where x and y travel; inline by default");
    for (CLI::App* command : {project_, plan_, bench_}) AddOrderAndKernel(*command);
    for (CLI::App* command : {plan_, bench_}) command->add_flag("--json", json, "Print JSON");
    for (CLI::App* command : {project_, plan_, bench_, tune_}) {
      AddDevice(*command, *options().mutable_device());
      AddPrecision(*command, options());
      RequirePlainNumbers(*command);
    }
  }

  // Returns whether the command line named one of them.
  bool Run(const Session& session) {
    explain_.set_topology(topology_);
    if (project_->parsed()) Project(session, input_, output_, options());
    if (plan_->parsed()) PlanProjection(session, shape_, explain_);
    if (bench_->parsed()) BenchProject(session, shape_, options(), timing_);
    if (tune_->parsed()) TuneProjection(session, shape_, options(), tuning_);
    return project_->parsed() || plan_->parsed() || bench_->parsed() || tune_->parsed();
  }

 private:
  // The parent's other options describe attention, so they are neither required nor taken.
  static CLI::App* Under(CLI::App& app, const char* name, const char* help) {
    CLI::App* parent = app.get_subcommand(name);
    CLI::App* command = parent->add_subcommand("project", help);
    command->preparse_callback([parent](size_t) {
      for (CLI::Option* option : parent->get_options()) option->required(false);
    });
    for (CLI::Option* option : parent->get_options()) {
      const std::string flag = option->get_name();
      if (flag != "--json" && flag != "--topology" && flag != "--output") command->excludes(option);
    }
    return command;
  }

  void AddShape(CLI::App& command) {
    const CLI::Range features(1, 1 << 24);
    AddSize(command, "--tokens", shape_.tokens, "The rows of x, as in 2048 or 2K")
        ->required()
        ->check(CLI::Range(1, 1 << 30));
    AddSize(command, "--in", shape_.inputs, "The weight's inputs")->required()->check(features);
    AddSize(command, "--out", shape_.outputs, "The weight's outputs")->required()->check(features);
    AddDataType(command, shape_.dtype);
  }

  void AddOrderAndKernel(CLI::App& command) {
    AddChoice(
        command, "--stationary", Orders(),
        [this](v1::Stationary order) { options().set_stationary(order); },
        "The operand that stays in the cache; auto by default");
    command.add_option("--kernel", *options().mutable_kernel(),
                       "A projection kernel from `attnctl status`");
  }

  v1::ProjectionOptions& options() { return *explain_.mutable_options(); }

  CLI::App* const project_;
  CLI::App* const plan_;
  CLI::App* const bench_;
  CLI::App* const tune_;
  const std::string& topology_;
  const std::string& tuning_;
  std::string input_;
  std::string output_;
  ProjectionShape shape_;
  v1::ExplainProjectionRequest explain_;
  ProjectBench timing_;
};

void Run(int argc, const char* const* argv) {
  std::string server = "127.0.0.1:50051";
  client::Credentials credentials = client::Credentials::FromEnvironment();
  double timeout = 0;
  bool json = false;
  Shape shape;
  v1::AttendRequest request;
  v1::Placement& placement = *request.mutable_placement();

  CLI::App app("Talks to an attnd server.", "attnctl");
  app.set_version_flag("--version", "attnctl " ATTND_VERSION);
  app.require_subcommand(1)->fallthrough();
  app.add_option("--server", server, "HOST:PORT, or a gRPC target of several servers")
      ->envname("ATTND_SERVER")
      ->capture_default_str();
  AddCredentials(app, credentials);
  app.add_option("--timeout", timeout, "Seconds that one call may take; no limit by default")
      ->check(CLI::Range(1e-3, 1e9));

  CLI::App* status =
      app.add_subcommand("status", "Show devices, kernels, pools, weights and limits");
  bool all_servers = false;
  status->add_flag("--all", all_servers, "Show each server of --server that answers");

  std::string input;
  std::string output;
  CLI::App* attend = app.add_subcommand("attend", "Compute attention for a safetensors file");
  attend
      ->add_option(
          "input", input,
          "Has q, k and v, and may have cu_seqlens_q, cu_seqlens_k, sinks, alibi_slopes and mask")
      ->required();
  attend->add_option("-o,--output", output, "Gets out and lse")->required();
  AddAttentionOptions(*attend, *request.mutable_options());

  std::string topology;
  CLI::App* plan = app.add_subcommand("plan", "Show which heads land on which cache domain");
  AddTopology(*plan, topology);

  int repeats = 5;
  CLI::App* bench = app.add_subcommand("bench", "Time the server")->require_subcommand(1);
  CLI::App* prefill = bench->add_subcommand("prefill", "Time attention on random data");
  AddRepeats(*prefill, repeats);
  AddPrecision(*prefill, *request.mutable_options());
  DecodeOptions steps;
  CLI::App* decode = bench->add_subcommand("decode", "Time streamed steps on a random cache");
  AddDecodeOptions(*decode, steps);
  ServeOptions load;
  CLI::App* serve = AddServe(*bench, load, shape);

  std::string tuning = "attnd-tuning.json";
  CLI::App* tune = app.add_subcommand(
      "tune", "Find the fastest settings for a model's heads, by default 32/8 of 128");
  AddTuningFile(*tune, tuning);
  AddDevice(*tune, *placement.mutable_device());

  std::optional<Paging> paging;
  for (CLI::App* command : {attend, decode, tune}) AddPaging(*command, paging);
  for (CLI::App* command : {plan, prefill, decode, tune}) AddShape(*command, shape);
  for (const char* flag : {"--heads", "--seq", "--head-dim"})
    tune->get_option(flag)->required(false);
  for (const char* flag : {"--batch", "--causal"}) tune->get_option(flag)->needs("--seq");
  tune->get_option("--kv-heads")->needs("--heads");
  for (CLI::App* command : {attend, plan, prefill, decode}) AddPlacement(*command, placement);
  for (CLI::App* command : {status, plan, prefill, decode, serve}) {
    command->add_flag("--json", json, "Print JSON");
  }
  for (CLI::App* command : {&app, attend, plan, prefill, decode, tune})
    RequirePlainNumbers(*command);
  ProjectCommands projections(app, json, topology, tuning);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request_for_help) {
    app.exit(request_for_help);
    return;
  } catch (const CLI::ParseError& error) {
    const std::vector<std::string> unknown = app.remaining(true);
    throw Failure(
        unknown.empty() ? error.what() : "did not expect " + WithoutValue(unknown.front()),
        " (see attnctl --help)");
  }
  if (server.starts_with("http://") || server.starts_with("https://")) {
    throw Failure("--server is ", server, ", but must be HOST:PORT");
  }
  if (server.find(',') != std::string::npos && !server.starts_with("ipv") &&
      !server.starts_with("unix")) {
    throw Failure("--server is ", server, ", but a list must be ipv4:IP:PORT,IP:PORT");
  }
  if (tune->parsed() && shape.heads == 0) std::tie(shape.heads, shape.kv_heads) = std::pair(32, 8);
  if (tune->parsed() && shape.head_dim == 0) shape.head_dim = 128;
  if (shape.kv_heads == 0) shape.kv_heads = shape.heads;
  if (shape.heads > 0 && shape.heads % shape.kv_heads != 0) {
    throw Failure("--kv-heads is ", shape.kv_heads, ", which does not divide --heads, ",
                  shape.heads);
  }

  Session session{.client = client::Client(server, credentials), .json = json};
  if (timeout > 0) session.call.timeout = absl::Seconds(timeout);
  // What these learn of a device must hold for their later calls.
  if ((bench->parsed() || tune->parsed()) && session.client.server_set() != nullptr) {
    session.client = ValueOf(session.client.Servers(session.call)).front();
  }
  if (projections.Run(session)) return;
  if (status->parsed()) Status(session, all_servers);
  if (plan->parsed()) Plan(session, shape, topology, placement);
  if (prefill->parsed()) {
    BenchPrefill(session, shape, placement, request.options().precision(), repeats);
  }
  steps.paging = paging.value_or(Paging());
  if (decode->parsed()) BenchDecode(session, shape, placement, steps);
  load.shape = shape;
  if (serve->parsed()) BenchServe(session, load, [&] { return Reconnected(session.client); });
  if (tune->parsed()) Tune(session, shape, steps.paging, placement.device(), tuning);
  if (attend->parsed()) Attend(session, input, output, std::move(request), paging);
}

}  // namespace
}  // namespace attnd::cli

int main(int argc, char** argv) {
  // A failure is one line. What gRPC would log about it is in the call's status too.
  setenv("GRPC_VERBOSITY", "NONE", /*overwrite=*/0);
  // Distributions build Abseil with this check on, which slows each of gRPC's locks.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  try {
    attnd::cli::Run(argc, argv);
    if (!std::cout.flush() || std::fflush(stdout) != 0) {
      throw attnd::cli::Failure("cannot write standard output");
    }
    return EXIT_SUCCESS;
  } catch (const std::bad_alloc&) {
    std::cerr << "attnctl: out of memory\n";
  } catch (const std::exception& error) {
    std::cerr << "attnctl: " << absl::StrReplaceAll(error.what(), {{"\n", " "}}) << "\n";
  }
  return EXIT_FAILURE;
}
