// attnctl tune, and attnctl tune project
#include <algorithm>
#include <filesystem>
#include <iostream>

#include <google/protobuf/util/json_util.h>

#include "absl/strings/str_format.h"
#include "client/cli/base/failure.h"
#include "client/cli/base/names.h"
#include "client/cli/base/session.h"
#include "client/cli/base/shapes.h"
#include "client/cli/bench/measure.h"
#include "client/cli/commands/commands.h"
#include "client/cli/commands/flags.h"
#include "client/cli/io/format.h"
#include "client/cli/io/output_file.h"
#include "kernels/base/text_file.h"

namespace attnd::cli {
namespace {

namespace json = google::protobuf::util;

constexpr int64_t kK = 1024;

// One batch to time, which stands for a class of similar batches.
struct Trial {
  Shape shape;
  bool decode = false;
  bool paged = false;
};

// A CPU would take hours over a GPU's lengths.
std::vector<Trial> TrialsFor(Shape shape, bool gpu) {
  if (shape.seq > 0) return {{shape}, {shape, false, true}, {shape, true, true}};
  std::vector<Trial> trials;
  shape.causal = true;
  shape.batch = 1;
  for (const int64_t seq :
       gpu ? std::vector{kK / 4, kK, 4 * kK, 16 * kK} : std::vector{kK / 16, kK / 4}) {
    shape.seq = seq;
    trials.insert(trials.end(), {{shape}, {shape, false, true}});
  }
  for (shape.batch = 1; shape.batch <= (gpu ? 256 : 16); shape.batch *= 4) {
    for (shape.seq = kK; shape.seq * shape.batch <= (gpu ? 256 : 16) * kK; shape.seq *= 4) {
      trials.push_back({shape, true, true});
    }
  }
  return trials;
}

v1::TuneRequest RequestOf(const Trial& trial, const Paging& paging, const std::string& device) {
  const Shape& shape = trial.shape;
  v1::TuneRequest request;
  v1::ExplainPlanRequest& batch = *request.mutable_batch();
  batch = ExplainRequestFor(shape, {});
  batch.mutable_placement()->set_device(device);
  for (v1::Sequence& sequence : *batch.mutable_sequences()) {
    if (trial.decode) sequence.set_queries(1);
  }
  if (trial.paged) {
    request.set_page_size(paging.page_size);
    request.set_kv_dtype(paging.StoredType(shape.dtype));
  }
  return request;
}

v1::Tuning ReadEarlier(const std::string& path) {
  v1::Tuning tuning;
  if (std::error_code error; !std::filesystem::is_regular_file(path, error)) return tuning;
  const absl::StatusOr<std::string> text = ReadTextFile(path);
  if (!text.ok() || (!text->empty() && !json::JsonStringToMessage(*text, &tuning).ok())) {
    throw Failure(path, " is not a tuning file: remove it, or name another with -o");
  }
  return tuning;
}

void Update(v1::Tuning& tuning, const v1::Tuning& found, const std::string& path) {
  if (!tuning.classes().empty() && tuning.version() != found.version()) {
    throw Failure(path, " has version ", tuning.version(), ", but the server writes ",
                  found.version());
  }
  tuning.set_version(found.version());
  for (const v1::TunedClass& tuned : found.classes()) {
    const auto earlier =
        std::ranges::find_if(*tuning.mutable_classes(), [&](const v1::TunedClass& other) {
          return other.device_model() == tuned.device_model() &&
                 other.workers() == tuned.workers() && other.shape_class() == tuned.shape_class();
        });
    *(earlier == tuning.mutable_classes()->end() ? tuning.add_classes() : &*earlier) = tuned;
  }
  json::JsonPrintOptions options;
  options.add_whitespace = true;
#if GOOGLE_PROTOBUF_VERSION >= 5026000
  options.always_print_fields_with_no_presence = true;
#else
  options.always_print_primitive_fields = true;
#endif
  options.preserve_proto_field_names = true;
  std::string text;
  if (!json::MessageToJsonString(tuning, &text, options).ok())
    throw Failure("cannot encode ", path);
  WriteWhole(path, std::array<std::string_view, 1>{text});
}

std::string DescribeSetting(const v1::Setting& setting, bool projection) {
  if (projection) {
    return absl::StrCat(setting.kernel(), ", ",
                        setting.stationary() == v1::STATIONARY_AUTO
                            ? "adaptive"
                            : NameOf(kOrders, setting.stationary()) + "-stationary");
  }
  return absl::StrFormat(
      "%s, %d rows, %s, %s", setting.kernel(), setting.tile_rows(),
      setting.split_keys() == 0 ? "uncut" : absl::StrCat("parts from ", setting.split_keys()),
      NameOf(kMappings, setting.mapping()));
}

std::string Outcome(const v1::TuneResponse& response, bool projection) {
  const v1::Setting& best = response.tuning().classes(0).setting();
  const auto chosen = std::ranges::find_if(response.candidates(), [&](const v1::Candidate& each) {
    return each.setting().SerializeAsString() == best.SerializeAsString();
  });
  if (chosen == response.candidates().end()) throw Failure("the server did not time its choice");
  return absl::StrFormat("%s: %s, %s of %d", DescribeSetting(best, projection),
                         FormatMicroseconds(chosen->kernel_us()),
                         chosen == response.candidates().begin() ? "the default" : "the best",
                         response.candidates_size());
}

void TuneAll(const Session& session, const std::vector<v1::TuneRequest>& requests,
             const std::string& output) {
  v1::Tuning tuning = ReadEarlier(output);
  size_t skipped = 0;
  for (size_t i = 0; i < requests.size(); ++i) {
    const std::string place = absl::StrFormat("[%2d/%d]", i + 1, requests.size());
    absl::StatusOr<v1::TuneResponse> answer = session.client.Tune(requests[i], session.call);
    const bool too_large =
        absl::IsResourceExhausted(answer.status()) && !client::IsBusy(answer.status());
    // A class that is too large is skipped, unless every class is.
    if (too_large && ++skipped < requests.size()) {
      std::cout << place << " skipped: " << answer.status().message() << '\n' << std::flush;
      continue;
    }
    const v1::TuneResponse response = ValueOf(std::move(answer));
    if (response.tuning().classes().empty()) throw Failure("the server tuned no class");
    // The file is written after each class, so that an interrupted run keeps its results.
    Update(tuning, response.tuning(), output);
    std::cout << absl::StrFormat("%s %s\n        %s\n", place,
                                 response.tuning().classes(0).shape_class(),
                                 Outcome(response, requests[i].has_projection()))
              << std::flush;
  }
  std::cout << "Start attnd with --tuning " << output << " to use these.\n";
}

struct TuneFlags {
  std::string output = "attnd-tuning.json";
  std::string device;
  Paging paging;
  Shape shape{.head_dim = 128};
};

// With no shape.seq, it tunes a range of batches and lengths.
void Tune(const Session& session, const TuneFlags& flags) {
  Shape shape = flags.shape;
  if (shape.heads == 0) std::tie(shape.heads, shape.kv_heads) = std::pair(32, 8);
  const std::string device = ChooseDevice(session, flags.device).name();
  std::vector<v1::TuneRequest> requests;
  for (const Trial& trial : TrialsFor(shape, device != "cpu")) {
    requests.push_back(RequestOf(trial, flags.paging, device));
  }
  TuneAll(session, requests, flags.output);
}

struct TuneProjectFlags {
  const std::string* output = nullptr;  // Of `tune`, as it may come before or after `project`.
  ProjectionShape shape;
  v1::ProjectionOptions options;
};

// With no shape.tokens, it tunes a range of token counts.
void TuneProjection(const Session& session, const TuneProjectFlags& flags) {
  ProjectionShape shape = flags.shape;
  const std::string device = ChooseDevice(session, flags.options.device()).name();
  const int64_t most = shape.tokens > 0 ? shape.tokens : device == "cpu" ? kK / 4 : 8 * kK;
  std::vector<v1::TuneRequest> requests;
  // A class reaches from one power of two to the next.
  for (shape.tokens = std::max<int64_t>(shape.tokens, 1); shape.tokens <= most; shape.tokens *= 2) {
    v1::ExplainProjectionRequest& projection = *requests.emplace_back().mutable_projection();
    projection = ExplainRequestFor(shape);
    *projection.mutable_options() = flags.options;
    projection.mutable_options()->set_device(device);
  }
  TuneAll(session, requests, *flags.output);
}

void AddTuningFile(CLI::App& command, std::string& path) {
  command.add_option("-o,--output", path, "The file to write or add to")->capture_default_str();
}

void AddTuneProject(CLI::App& tune, std::string& output, Commands& commands) {
  CLI::App& command = AddProjectSubcommand(tune, "Find the fastest settings for a weight's shape");
  TuneProjectFlags& flags = commands.Bind(command, TuneProjection);
  flags.output = &output;
  AddProjectionShape(command, flags.shape);
  command.get_option("--tokens")->required(false);
  AddTuningFile(command, output);
  AddDeviceAndPrecision(command, flags.options);
}

}  // namespace

void AddTune(CLI::App& app, Commands& commands) {
  CLI::App& command = *app.add_subcommand(
      "tune", "Find the fastest settings for a model's heads, by default 32/8 of 128");
  TuneFlags& flags = commands.Bind(command, Tune);
  AddTuningFile(command, flags.output);
  AddDevice(command, flags.device);
  AddPaging(command, flags.paging);
  AddShape(command, flags.shape);
  for (const char* flag : {"--heads", "--seq", "--head-dim"}) {
    command.get_option(flag)->required(false);
  }
  for (const char* flag : {"--batch", "--causal"}) command.get_option(flag)->needs("--seq");
  command.get_option("--kv-heads")->needs("--heads");
  AddTuneProject(command, flags.output, commands);
}

}  // namespace attnd::cli
