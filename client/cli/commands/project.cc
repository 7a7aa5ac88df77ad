// attnctl project
#include <memory>
#include <numeric>

#include "client/cli/base/failure.h"
#include "client/cli/base/session.h"
#include "client/cli/commands/commands.h"
#include "client/cli/commands/flags.h"
#include "client/cli/io/format.h"
#include "client/cli/io/safetensors.h"

namespace attnd::cli {
namespace {

void Project(const Session& session, const std::string& input, const std::string& output,
             const v1::ProjectionOptions& options) {
  SafetensorsReader file(input);
  StoredTensor x = file.Take("x");
  StoredTensor weight = file.Take("weight");
  if (weight.shape.size() != 2 || weight.data.empty()) {
    throw Failure("weight is ", Describe(weight),
                  ", but must be [outputs, inputs], both from 1 up");
  }
  if (x.shape.empty() || x.shape.back() != weight.shape[1] || x.dtype != weight.dtype) {
    throw Failure("x is ", Describe(x), ", but must be ", weight.dtype, " [..., ", weight.shape[1],
                  "] for a weight of ", Describe(weight), ", which is [outputs, inputs]");
  }
  v1::ProjectRequest request;
  *request.mutable_options() = options;
  if (file.Has("bias")) {
    StoredTensor bias = file.Take("bias");
    if (bias.shape != std::vector{weight.shape[0]} || bias.dtype != weight.dtype) {
      throw Failure("bias is ", Describe(bias), ", but must be ", weight.dtype, " [",
                    weight.shape[0], "] for a weight of ", Describe(weight));
    }
    *request.mutable_bias() = ToMessage("bias", std::move(bias));
  }
  std::vector<int64_t> shape = x.shape;
  shape.back() = weight.shape[0];
  x.shape = {std::accumulate(shape.begin(), shape.end() - 1, int64_t{1}, std::multiplies<>()),
             weight.shape[1]};
  *request.mutable_x() = ToMessage("x", std::move(x));
  *request.mutable_inline_weight() = ToMessage("weight", std::move(weight));

  v1::ProjectResponse response = ValueOf(session.client.Project(request, session.call));
  std::map<std::string, StoredTensor> results;
  results["y"] = FromMessage(*response.mutable_y());
  results["y"].shape = shape;
  WriteSafetensors(output, results);
  PrintWritten(output, response.execution());
  file.PrintUnread();
}

}  // namespace

void AddProject(CLI::App& app, Commands& commands) {
  struct Flags {
    std::string input;
    std::string output;
    v1::ProjectionOptions options;
  };
  const auto flags = std::make_shared<Flags>();
  CLI::App& command =
      *app.add_subcommand("project", "Compute a linear projection for a safetensors file");
  command.add_option("input", flags->input, "Has x and weight, and may have bias")->required();
  command.add_option("-o,--output", flags->output, "Gets y")->required();
  command.add_flag_callback(
      "--batch-invariant", [flags] { flags->options.set_batch_invariant(true); },
      "Make a token's bits independent of the other tokens");
  AddOrderAndKernel(command, flags->options);
  AddDeviceAndPrecision(command, flags->options);
  commands.actions[&command] = [flags](const Session& session) {
    Project(session, flags->input, flags->output, flags->options);
  };
}

}  // namespace attnd::cli
