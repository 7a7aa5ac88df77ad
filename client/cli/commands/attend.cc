// attnctl attend
#include <memory>
#include <optional>

#include "client/cli/base/failure.h"
#include "client/cli/base/session.h"
#include "client/cli/base/shapes.h"
#include "client/cli/commands/attend_paged.h"
#include "client/cli/commands/commands.h"
#include "client/cli/commands/flags.h"
#include "client/cli/io/attend_file.h"
#include "client/cli/io/format.h"

namespace attnd::cli {
namespace {

void Attend(const Session& session, const std::string& input, const std::string& output,
            v1::AttendRequest request, const std::optional<Paging>& paging) {
  SafetensorsReader file(input);
  const std::optional<DenseBatch> dense = ReadRequest(file, request);

  v1::AttendResponse response = paging ? AttendPaged(session, std::move(request), *paging)
                                       : ValueOf(session.client.Attend(request, session.call));
  std::map<std::string, StoredTensor> results;
  results["out"] = FromMessage(*response.mutable_out());
  results["lse"] = FromMessage(*response.mutable_lse());
  for (auto& [name, tensor] : results) {
    if (dense) dense->FromRagged(tensor);
  }
  WriteSafetensors(output, results);
  PrintWritten(output, response.execution());
  file.PrintUnread();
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

}  // namespace

void AddAttend(CLI::App& app, Commands& commands) {
  struct Flags {
    std::string input;
    std::string output;
    v1::AttendRequest request;
    std::optional<Paging> paging;
  };
  const auto flags = std::make_shared<Flags>();
  CLI::App& command = *app.add_subcommand("attend", "Compute attention for a safetensors file");
  command
      .add_option(
          "input", flags->input,
          "Has q, k and v, and may have cu_seqlens_q, cu_seqlens_k, sinks, alibi_slopes and mask")
      ->required();
  command.add_option("-o,--output", flags->output, "Gets out and lse")->required();
  AddAttentionOptions(command, *flags->request.mutable_options());
  AddPaging(command, flags->paging);
  AddPlacement(command, *flags->request.mutable_placement());
  commands.actions[&command] = [flags](const Session& session) {
    Attend(session, flags->input, flags->output, flags->request, flags->paging);
  };
}

}  // namespace attnd::cli
