#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iostream>

#include <google/protobuf/util/json_util.h>

#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "client/cli/command.h"
#include "client/cli/output_file.h"

namespace attnd::cli {
namespace {

namespace json = google::protobuf::util;

constexpr int64_t kK = 1024;

// One batch of a class.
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
  std::ifstream file(path);
  const std::string text(std::istreambuf_iterator<char>(file), {});
  const std::string body(absl::StripPrefix(text, "\xEF\xBB\xBF"));
  if (!file || (!text.empty() && !json::JsonStringToMessage(body, &tuning).ok())) {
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
  options.always_print_primitive_fields = true;
  options.preserve_proto_field_names = true;
  std::string text;
  if (!json::MessageToJsonString(tuning, &text, options).ok())
    throw Failure("cannot encode ", path);
  WriteWhole(path, [&](std::ostream& file) { file << text; });
}

std::string Outcome(const v1::TuneResponse& response) {
  const v1::Setting& best = response.tuning().classes(0).setting();
  const auto chosen = std::ranges::find_if(response.candidates(), [&](const v1::Candidate& each) {
    return each.setting().SerializeAsString() == best.SerializeAsString();
  });
  if (chosen == response.candidates().end()) throw Failure("the server did not time its choice");
  return absl::StrFormat(
      "%s, %d rows, %s, %s: %s, %s of %d", best.kernel(), best.tile_rows(),
      best.split_keys() == 0 ? "uncut" : absl::StrCat("parts from ", best.split_keys()),
      NameOf(Mappings(), best.mapping()), FormatMicroseconds(chosen->kernel_us()),
      chosen == response.candidates().begin() ? "the default" : "the best",
      response.candidates_size());
}

}  // namespace

void Tune(const Session& session, const Shape& shape, const Paging& paging, std::string device,
          const std::string& output) {
  v1::Tuning tuning = ReadEarlier(output);
  const v1::GetStatusResponse status = ValueOf(session.client.GetStatus(session.call));
  if (device.empty() && !status.devices().empty()) device = status.devices(0).name();
  const std::vector<Trial> trials = TrialsFor(shape, device != "cpu");
  for (size_t i = 0; i < trials.size(); ++i) {
    const v1::TuneResponse response =
        ValueOf(session.client.Tune(RequestOf(trials[i], paging, device), session.call));
    if (response.tuning().classes().empty()) throw Failure("the server tuned no class");
    // After each class, so that an interrupted run keeps what it has found.
    Update(tuning, response.tuning(), output);
    std::cout << absl::StrFormat("[%2d/%d] %s\n        %s\n", i + 1, trials.size(),
                                 response.tuning().classes(0).shape_class(), Outcome(response))
              << std::flush;
  }
  std::cout << "Start attnd with --tuning " << output << " to use these.\n";
}

}  // namespace attnd::cli
