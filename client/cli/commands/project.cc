// attnctl project
#include <numeric>

#include "client/cli/base/command.h"
#include "client/cli/io/safetensors.h"

namespace attnd::cli {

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

}  // namespace attnd::cli
