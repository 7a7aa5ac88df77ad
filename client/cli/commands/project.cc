// attnctl project
#include <numeric>

#include "client/cli/base/failure.h"
#include "client/cli/base/session.h"
#include "client/cli/commands/commands.h"
#include "client/cli/commands/flags.h"
#include "client/cli/io/format.h"
#include "client/cli/io/safetensors.h"
#include "client/cpp/base/views.h"

namespace attnd::cli {
namespace {

struct ProjectFlags {
  std::string input;
  std::string output;
  v1::ProjectRequest settings;
};

void Project(const Session& session, const ProjectFlags& flags) {
  SafetensorsReader file(flags.input);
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
  v1::Tensor biases;
  if (file.Has("bias")) {
    StoredTensor bias = file.Take("bias");
    if (bias.shape != std::vector{weight.shape[0]} || bias.dtype != weight.dtype) {
      throw Failure("bias is ", Describe(bias), ", but must be ", weight.dtype, " [",
                    weight.shape[0], "] for a weight of ", Describe(weight));
    }
    biases = ToMessage("bias", std::move(bias));
  }
  std::vector<int64_t> shape = x.shape;
  shape.back() = weight.shape[0];
  x.shape = {std::accumulate(shape.begin(), shape.end() - 1, int64_t{1}, std::multiplies<>()),
             weight.shape[1]};
  const v1::Tensor rows = ToMessage("x", std::move(x));
  const v1::Tensor matrix = ToMessage("weight", std::move(weight));

  using View = client::TensorView;
  v1::Tensor y;
  const client::ProjectionTensors views = {
      View::Of(rows), View::Of(matrix), View::Of(biases),
      client::Allocate(rows.dtype(), {rows.shape(0), matrix.shape(0)}, y)};
  const v1::Execution execution =
      ValueOf(session.client.ProjectViews(flags.settings, views, session.call));
  std::map<std::string, StoredTensor> results;
  results["y"] = FromMessage(y);
  results["y"].shape = shape;
  WriteSafetensors(flags.output, results);
  PrintWritten(flags.output, execution);
  file.PrintUnread();
}

}  // namespace

void AddProject(CLI::App& app, Commands& commands) {
  CLI::App& command =
      *app.add_subcommand("project", "Compute a linear projection for a safetensors file");
  ProjectFlags& flags = commands.Bind(command, Project);
  v1::ProjectionOptions& options = *flags.settings.mutable_options();
  command.add_option("input", flags.input, "Has x and weight, and may have bias")->required();
  command.add_option("-o,--output", flags.output, "Gets y")->required();
  command.add_flag_callback(
      "--batch-invariant", [&] { options.set_batch_invariant(true); },
      "Make a token's bits independent of the other tokens");
  AddOrderAndKernel(command, options);
  AddDeviceAndPrecision(command, options);
}

}  // namespace attnd::cli
