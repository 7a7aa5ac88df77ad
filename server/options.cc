#include "server/options.h"

#include <array>
#include <cstring>
#include <numeric>
#include <sstream>

#include <CLI/CLI.hpp>
#include <arpa/inet.h>
#include <unistd.h>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "kernels/base/status_macros.h"
#include "kernels/base/text_file.h"

namespace attnd {
namespace {

constexpr int64_t kLeastMessage = int64_t{1} << 20;
constexpr int64_t kMostMessage = (int64_t{2} << 30) - (1 << 20);  // Protobuf ends at 2 GiB.
constexpr int64_t kMostHandles = 1 << 24;
constexpr int64_t kMostOfAnything = int64_t{1} << 50;  // A few of them can be added.

absl::StatusOr<Address> ParseAddress(const char* option, const std::string& text) {
  const size_t colon = text.rfind(':');
  Address address{.host = text.substr(0, colon)};
  if (colon == std::string::npos || colon == 0 ||
      !absl::SimpleAtoi(text.substr(colon + 1), &address.port) || address.port < 0 ||
      address.port > 65535) {
    return absl::InvalidArgumentError(
        absl::StrCat(option, " is \"", text, "\", but must be HOST:PORT, as in 127.0.0.1:50051"));
  }
  return address;
}

bool IsLoopback(const std::string& host) {
  in_addr address{};
  if (inet_pton(AF_INET, host.c_str(), &address) == 1) return ntohl(address.s_addr) >> 24 == 127;
  return host == "localhost" || host == "[::1]";
}

// CLI11 would read "" as 0 and 010 as octal, and NaN passes its range checks.
std::string PlainNumber(std::string text) {
  text = WithoutNumberMarks(text);
  while (text.size() > 1 && text[0] == '0' && absl::ascii_isdigit(text[1])) text.erase(0, 1);
  if (text.empty() || !(absl::ascii_isdigit(text[0]) || text[0] == '.')) {
    throw CLI::ValidationError("\"" + text + "\" is not a number from 0 up");
  }
  return text;
}

std::string VariableOf(const std::string& key) {
  return "ATTND_" + absl::AsciiStrToUpper(absl::StrReplaceAll(key, {{"-", "_"}}));
}

std::string VariableOf(const CLI::Option& option) { return VariableOf(option.get_lnames()[0]); }

// Whether a variable can set it.
bool IsSetting(const CLI::Option* option) {
  return !option->check_lname("help") && !option->check_lname("version");
}

// How many letters must be added, dropped or changed to turn one into the other.
size_t EditDistance(const std::string& from, const std::string& to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t i = 1; i < row.size(); ++i) {
      const size_t changed = diagonal + (letter == to[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({changed, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

const CLI::Option& Nearest(const CLI::App& app, const std::string& variable) {
  return *std::ranges::min(app.get_options(IsSetting), {}, [&](const CLI::Option* option) {
    return EditDistance(variable, VariableOf(*option));
  });
}

// Sets the options that no flag has set. CLI11 2.4 would pass over a value that it does not take.
absl::Status ReadVariables(CLI::App& app) {
  for (CLI::Option* option : app.get_options(IsSetting)) {
    const char* const value = std::getenv(VariableOf(*option).c_str());
    if (value == nullptr || *value == '\0' || !option->empty()) continue;
    try {
      option->add_result(value)->run_callback();
    } catch (const CLI::Error& error) {
      return Invalid(VariableOf(*option), ": ", error.what());
    }
  }
  return absl::OkStatus();
}

// The GPU modules read these themselves.
constexpr std::array<std::string_view, 4> kModuleVariables = {
    "ATTND_CUDNN_LIBRARY", "ATTND_CUPTI_LIBRARY", "ATTND_HIP_COUNTERS", "ATTND_TILE_LADDER"};

// These cannot be errors, as clients have variables of their own. Kubernetes sets some for each
// Service whose name starts with attnd, and those are passed over.
void WarnOfUnknownVariables(const CLI::App& app, std::vector<std::string>& warnings) {
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string name(*entry, std::strcspn(*entry, "="));
    if (!name.starts_with("ATTND_") || name.ends_with("_SERVICE_HOST") ||
        absl::StrContains(name + "_", "_PORT_") || std::ranges::count(kModuleVariables, name) > 0) {
      continue;
    }
    const std::string nearest = VariableOf(Nearest(app, name));
    if (nearest == name) continue;
    warnings.push_back(absl::StrCat("the server has no variable ", name,
                                    ", and ignores it: the nearest is ", nearest));
  }
}

absl::Status CheckSecurity(Options& options, bool allow_unauthenticated) {
  const rpc::AuthOptions& auth = options.rpc.auth;
  const bool tls = !auth.tls_cert.empty();
  if (tls == auth.tls_key.empty()) return Invalid("--tls-cert and --tls-key need each other");
  if (!tls && !auth.tls_client_ca.empty()) {
    return Invalid("--tls-client-ca needs --tls-cert and --tls-key");
  }
  if (IsLoopback(options.listen.host)) return absl::OkStatus();
  if (!auth.authenticates() && !allow_unauthenticated) {
    return Invalid("--listen ", options.rpc.address,
                   " is beyond loopback and callers are not authenticated: add --token-file or "
                   "--tls-client-ca, or --allow-unauthenticated if the network is trusted");
  }
  if (!tls && auth.authenticates()) {
    options.warnings.emplace_back(
        "tokens and tensors cross the network in the clear: add --tls-cert and --tls-key, unless a "
        "mesh encrypts them");
  }
  return absl::OkStatus();
}

// Without comments, as CLI11 would see one between quotes and miss one in an array. Nor does it
// take a line end after an array's bracket.
std::string ForCli11(const std::string& text) {
  std::string kept;
  char closer = 0;  // Of the quotation or the comment that is open.
  for (const char letter : text) {
    const bool starts_word = kept.empty() || absl::StrContains(" \t\n=[,", kept.back());
    if (letter == '\n' || letter == closer) {
      closer = 0;
    } else if (closer == 0 && letter == '#') {
      closer = '\n';
    } else if (closer == 0 && starts_word && (letter == '"' || letter == '\'')) {
      closer = letter;
    }
    const bool padding = absl::ascii_isspace(letter) && closer == 0 && kept.ends_with('[');
    if (closer != '\n' && !padding) kept += letter;
  }
  return kept;
}

// It quotes one word only, as the file might be the token file.
std::string AboutUnknownKey(const CLI::App& app, const std::string& key) {
  constexpr size_t kLongestQuoted = 64;
  const size_t end = key.find_first_of(" \t:");
  const std::string word = key.substr(0, std::min(end, kLongestQuoted));
  const std::string nearest = Nearest(app, VariableOf(word)).get_lnames()[0];
  if (end == std::string::npos) {
    return absl::StrCat("unknown key \"", word, "\": the nearest is \"", nearest, "\"");
  }
  return absl::StrCat("the line that starts with \"", word, "\" must have the form ", nearest,
                      " = VALUE");
}

// Sets the options that neither a flag nor a variable has set. CLI11's own config option would let
// the file win over the environment.
absl::Status ReadConfig(CLI::App& app, const std::string& path) {
  const auto refuse = [&](const auto&... parts) {
    return absl::InvalidArgumentError(absl::StrCat("--config ", path, ": ", parts...));
  };
  const absl::StatusOr<std::string> text = ReadTextFile(path);
  if (!text.ok()) return refuse(text.status().message());
  std::istringstream lines(ForCli11(*text));
  CLI::ConfigTOML parser;
  parser.comment('\0');

  std::vector<CLI::Option*> from_file;
  for (const CLI::ConfigItem& item : parser.from_config(lines)) {
    if (item.name == "++" || item.name == "--") continue;  // CLI11's marks for a section.
    const std::string flag = "--" + absl::StrReplaceAll(item.fullname(), {{"_", "-"}});
    CLI::Option* option = app.get_option_no_throw(flag);
    if (option == nullptr || !IsSetting(option) || flag == "--config") {
      return refuse(AboutUnknownKey(app, item.fullname()));
    }
    if (option->empty()) from_file.push_back(option);
    if (std::ranges::count(from_file, option) == 0) continue;
    // The parser splits at spaces, as in `512 MiB`.
    option->add_result(absl::StrJoin(item.inputs, option->get_delimiter() == ',' ? "," : " "));
  }
  try {
    for (CLI::Option* option : from_file) option->run_callback();
  } catch (const CLI::Error& error) {
    return refuse(error.what());
  }
  return absl::OkStatus();
}

void AddCredentials(CLI::App& app, rpc::AuthOptions& auth) {
  // A script's unset variable must not turn a check off.
  const auto add = [&app](const char* flag, std::string& path, const char* help) {
    app.add_option(flag, path, help)->check([](const std::string& text) -> std::string {
      return text.empty() ? "the path is empty" : "";
    });
  };
  add("--tls-cert", auth.tls_cert, "The server's PEM certificate chain. Turns TLS on");
  add("--tls-key", auth.tls_key, "The PEM key of --tls-cert");
  add("--tls-client-ca", auth.tls_client_ca,
      "PEM authorities, one of which must have signed a caller's certificate");
  add("--token-file", auth.token_file,
      "Lines of IDENTITY TOKEN [QUOTA]. A caller must send one of the tokens");
}

void AddLimits(CLI::App& app, rpc::ServerOptions& server, engine::EngineOptions& engine) {
  const auto size = [&app](const char* flag, int64_t& bytes, const char* help, int64_t least = 0,
                           int64_t most = kMostOfAnything) {
    app.add_option(flag, bytes, help)
        ->default_str("")
        ->transform(CLI::AsSizeValue(true).description("SIZE"))
        ->check(CLI::Range(least, most));
  };
  size("--max-message-bytes", engine.memory.message_bytes,
       "The largest request or response, as in 512MiB. By default 1GiB, or less on a small host",
       kLeastMessage, kMostMessage);
  size("--max-queue-bytes", engine.memory.queue_bytes,
       "The most that admitted calls may hold. By default 4GiB, or a quarter of the host",
       kLeastMessage);
  size("--max-pool-bytes", engine.memory.pool_bytes,
       "The most that one device's pools may hold. 0 is 90% of a GPU, or half of the host");
  size("--max-weight-bytes", engine.memory.weight_bytes,
       "The most that one device's weights may hold. 0 is 90% of a GPU, or half of the host");
  size("--max-identity-bytes", server.auth.max_identity_bytes,
       "The most that one identity's state may hold, unless --token-file says. 0 is no limit");

  const auto count = [&app](const char* flag, int64_t& limit, const char* help,
                            int64_t most = kMostHandles) {
    app.add_option(flag, limit, help)->check(CLI::Range(int64_t{1}, most));
  };
  count("--max-sequences", server.limits.sequences, "The most sequences in a batch",
        rpc::kMaxSequences);
  count("--max-call-gflop", server.limits.call_gflop,
        "The most arithmetic of one call, in units of 10^9 operations", kMostOfAnything);
  count("--max-streams", server.limits.streams, "The most open step streams");
  count("--max-channels", server.limits.channels, "The most open channels");
  count("--max-leases", engine.handles.leases, "The most open leases");
  count("--max-pools", engine.handles.pools, "The most pools");
  count("--max-live-sequences", engine.handles.sequences, "The most sequences in all pools");
  count("--max-weights", engine.handles.weights, "The most weights, tables and unfinished uploads");
  count("--max-regions", engine.handles.regions, "The most regions");
}

}  // namespace

absl::StatusOr<std::optional<Options>> ParseOptions(int argc, const char* const* argv) {
  Options options;
  std::string listen = "127.0.0.1:50051";
  std::string metrics_listen = "127.0.0.1:9464";
  std::string ucx_listen;
  std::string config;
  std::string hardware_counters = "auto";
  bool allow_unauthenticated = false;
  bool no_same_user_regions = false;
  double hang = options.engine.hang_limit.count();
  double stall = options.rpc.stall_limit.count();
  double grace = options.shutdown_grace.count();

  CLI::App app("Serves attention over gRPC.", "attnd");
  app.option_defaults()->always_capture_default();
  app.add_option("--listen", listen, "The gRPC address. Port 0 takes a free one");
  app.add_option("--metrics-listen", metrics_listen,
                 "The address of /metrics, /healthz and /readyz");
  app.add_option("--ucx-listen", ucx_listen,
                 "Take channels over UCX at this address. It does not encrypt");
  AddCredentials(app, options.rpc.auth);
  app.add_flag("--allow-unauthenticated", allow_unauthenticated,
               "Let --listen go beyond loopback with neither --token-file nor --tls-client-ca");
  app.add_option("--device", options.devices,
                 "auto, cpu, cuda:N or hip:N; may be repeated. auto is every GPU, or else the CPU")
      ->delimiter(',');
  app.add_option("--cpu-threads", options.backend.cpu_threads,
                 "0 is one for each physical core, within the cgroup's CPU limit")
      ->check(CLI::Range(0, 4096));
  AddLimits(app, options.rpc, options.engine);
  app.add_option("--poll-us", options.rpc.poll_us,
                 "How long to poll for the next step of a stream or a channel before sleeping")
      ->check(CLI::Range(0, 1'000'000));
  app.add_option("--tuning", options.tuning, "A file that `attnctl tune` wrote");
  app.add_option("--hardware-counters", hardware_counters,
                 "off leaves the cache counters to a profiler or DCGM, and exports the model")
      ->check(CLI::IsMember({"auto", "off"}));
  app.add_option("--region-socket", options.rpc.region_socket,
                 "Take other users' shared memory on a Unix socket at this path");
  app.add_flag("--gpu-regions", options.rpc.gpu_regions,
               "Let any caller on this machine share GPU memory through CUDA IPC");
  app.add_flag("--no-same-user-regions", no_same_user_regions,
               "Share no host or GPU memory with the server's own user, beyond what any user may");
  app.add_option("--shutdown-grace-seconds", grace,
                 "How long clients may keep their state, and admitted calls run, after SIGTERM")
      ->check(CLI::Range(0.0, 86400.0));
  app.add_option("--hang-seconds", hang,
                 "How long a call may be on a device, beside what its size allows. 0 is for ever")
      ->check(CLI::Range(0.0, 86400.0));
  app.add_option("--stall-seconds", stall,
                 "How long a request or a response that is on its way may stand still")
      ->check(CLI::Range(0.1, 86400.0));
  app.add_option("--log-level", options.log_level)
      ->check(CLI::IsMember({"debug", "info", "warn", "error"}));
  app.add_flag("--poison-buffers", options.backend.poison_buffers,
               "For testing: fill GPU buffers with NaN before each call");
  app.add_option("--config", config, "A file of `key = value` lines, with these options as keys");
  for (CLI::Option* option : app.get_options()) {
    const std::string type = option->get_type_name();
    if (type.starts_with("INT") || type.starts_with("FLOAT")) option->transform(PlainNumber);
  }
  app.footer("Each option is also a variable, such as ATTND_MAX_QUEUE_BYTES.");
  app.set_version_flag("--version", "attnd " ATTND_VERSION);

  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return std::nullopt;
  } catch (const CLI::Error& error) {
    return absl::InvalidArgumentError(error.what());
  }
  ATTND_TRY(ReadVariables(app));
  if (!config.empty()) ATTND_TRY(ReadConfig(app, config));

  ATTND_ASSIGN(options.listen, ParseAddress("--listen", listen));
  ATTND_ASSIGN(options.metrics_listen, ParseAddress("--metrics-listen", metrics_listen));
  options.rpc.address = listen;
  if (!ucx_listen.empty()) {
    ATTND_ASSIGN(const Address ucx, ParseAddress("--ucx-listen", ucx_listen));
    options.rpc.ucx_host = std::string(absl::StripSuffix(absl::StripPrefix(ucx.host, "["), "]"));
    options.rpc.ucx_port = ucx.port;
    if (!IsLoopback(ucx.host)) {
      options.warnings.emplace_back(
          "UCX neither encrypts nor guards its own ports: keep --ucx-listen on a trusted network");
    }
  }
  ATTND_TRY(CheckSecurity(options, allow_unauthenticated));
  WarnOfUnknownVariables(app, options.warnings);
  if (options.devices.empty()) return absl::InvalidArgumentError("--device names no device");
  options.backend.hardware_counters = hardware_counters == "auto";
  options.rpc.same_user_regions = !no_same_user_regions;
  options.rpc.stall_limit = Seconds(stall);
  options.engine.hang_limit = Seconds(hang);
  options.shutdown_grace = Seconds(grace);
  return options;
}

}  // namespace attnd
