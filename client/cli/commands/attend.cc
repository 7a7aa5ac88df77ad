// attnctl attend
#include <algorithm>
#include <cmath>
#include <limits>
#include <memory>
#include <optional>

#include "attnd/pool.h"
#include "attnd/tensor.h"
#include "client/cli/base/failure.h"
#include "client/cli/base/session.h"
#include "client/cli/base/shapes.h"
#include "client/cli/commands/commands.h"
#include "client/cli/commands/flags.h"
#include "client/cli/io/attend_file.h"
#include "client/cli/io/format.h"
#include "client/cpp/split/parts.h"

namespace attnd::cli {
namespace {

constexpr int64_t kMostHeads = 1 << 16;

// Chooses scales that map each head's largest finite value to the stored type's largest.
void ChooseScales(const v1::Tensor& tensor, v1::DataType stored,
                  google::protobuf::RepeatedField<float>& scales) {
  if (client::ElementSize(stored) != 1) return;
  const int64_t heads = tensor.shape(1);
  const int64_t dim = tensor.shape(2);
  if (tensor.data().empty() && heads > kMostHeads) return;  // The server refuses it.
  std::vector<float> largest(heads);
  for (int64_t row = 0; dim > 0 && row < tensor.shape(0) * heads; ++row) {
    for (const float value : client::ToFloats(tensor, row * dim, dim)) {
      if (std::isfinite(value))
        largest[row % heads] = std::max(largest[row % heads], std::abs(value));
    }
  }
  const float limit = stored == v1::DATA_TYPE_FP8 ? 448 : 127;
  for (const float value : largest) {
    scales.Add(value == 0 ? 1 : std::max(value / limit, std::numeric_limits<float>::min()));
  }
}

// The server owns the pages, since one block table for a ragged batch can dwarf its K and V.
v1::PoolSpec SpecFor(const v1::AttendRequest& request, const Paging& paging) {
  const Shape shape{.kv_heads = request.k().shape(1),
                    .head_dim = request.k().shape(2),
                    .dtype = request.q().dtype()};
  int64_t pages = 0;
  for (const v1::Sequence& each : request.sequences()) pages += paging.PagesFor(each.keys());
  v1::PoolSpec spec = PoolSpecFor(v1::PAGE_OWNER_SERVER, shape, paging,
                                  request.placement().device(), 1, std::max<int64_t>(pages, 1));
  v1::LayerGroup& group = *spec.mutable_groups(0);
  group.set_value_dim(request.v().shape(2));
  ChooseScales(request.k(), spec.dtype(), *group.mutable_key_scales());
  ChooseScales(request.v(), spec.dtype(), *group.mutable_value_scales());
  return spec;
}

// Sends K and V through a temporary pool.
v1::Execution AttendPaged(const Session& session, v1::AttendRequest& request,
                          const client::Tensors& views, const Paging& paging) {
  if (request.sequences().empty()) {
    v1::Sequence& only = *request.add_sequences();
    only.set_queries(request.q().shape(0));
    only.set_keys(request.k().shape(0));
  }
  const client::Lease lease = OpenLease(session);
  const client::Pool pool =
      ValueOf(client::Pool::Create(lease, SpecFor(request, paging), session.call));
  const auto batch = std::make_shared<v1::StepBatch>();
  batch->set_pool(pool.handle());
  *batch->mutable_placement() = request.placement();
  constexpr int kInACall = 1024;
  std::vector<uint64_t> made;
  for (int i = 0; i < request.sequences_size(); ++i) {
    const int count = std::min(request.sequences_size() - i, kInACall);
    if (i % kInACall == 0) made = ValueOf(pool.CreateSequences(count, session.call));
    const v1::Sequence& given = request.sequences(i);
    v1::StepSequence& sequence = *batch->add_sequences();
    sequence.set_sequence(made[i % kInACall]);
    sequence.set_queries(given.queries());
    sequence.set_appended(given.keys());
    if (given.has_mask()) *sequence.mutable_mask() = given.mask();
  }
  v1::StepRequest settings;
  *settings.mutable_options() = request.options();
  return ValueOf(pool.Step(batch, settings, views, session.call));
}

struct AttendFlags {
  std::string input;
  std::string output;
  v1::AttendRequest request;
  Paging paging;
  bool paged = false;
};

void Attend(const Session& session, const AttendFlags& flags) {
  SafetensorsReader file(flags.input);
  v1::AttendRequest request = flags.request;
  const std::optional<DenseBatch> dense = ReadRequest(file, request);

  using View = client::TensorView;
  client::Tensors views = {View::Of(request.q()), View::Of(request.k()), View::Of(request.v())};
  if (request.has_indices()) views.indices = View::Of(request.indices());
  if (request.has_bias()) views.bias = View::Of(request.bias());
  // These limits come before the outputs, which a small file could otherwise make enormous.
  const int64_t most = ValueOf(session.client.GetStatus(session.call)).limits().max_head_dim();
  for (const auto& [name, dim] : {std::pair{"q", views.q.shape[2]}, {"v", views.v.shape[2]}}) {
    if (dim < 1 || dim > most)
      throw Failure(name, "'s head size is ", dim, ", but must be 1 to ", most);
  }
  v1::AttendResponse outputs;
  client::AllocateOutputs(views.v.shape[2], true, outputs, views);
  v1::AttendRequest settings = flags.request;
  *settings.mutable_sequences() = request.sequences();
  *settings.mutable_options() = request.options();
  const v1::Execution execution =
      flags.paged ? AttendPaged(session, request, views, flags.paging)
                  : ValueOf(session.client.AttendViews(settings, views, session.call));

  std::map<std::string, StoredTensor> results;
  results["out"] = FromMessage(*outputs.mutable_out());
  results["lse"] = FromMessage(*outputs.mutable_lse());
  for (auto& [name, tensor] : results) {
    if (dense) dense->FromRagged(tensor);
  }
  WriteSafetensors(flags.output, results);
  PrintWritten(flags.output, execution);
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
  AddField(command, "--index-block", options, &Options::set_index_block,
           "Each entry of indices names a block of N keys; 1 by default");
  AddField(command, "--softcap", options, &Options::set_softcap,
           "Turn a score s into X tanh(s / X)");
  AddPrecision(command, options);
  command.add_flag_callback(
      "--batch-invariant", [&] { options.set_batch_invariant(true); },
      "Make a sequence's bits independent of its batch");
}

}  // namespace

void AddAttend(CLI::App& app, Commands& commands) {
  CLI::App& command = *app.add_subcommand("attend", "Compute attention for a safetensors file");
  AttendFlags& flags = commands.Bind(command, Attend);
  command
      .add_option(
          "input", flags.input,
          "Has q, k and v, and may have cu_seqlens_q, cu_seqlens_k, sinks, alibi_slopes, mask, "
          "indices and bias")
      ->required();
  command.add_option("-o,--output", flags.output, "Gets out and lse")->required();
  AddAttentionOptions(command, *flags.request.mutable_options());
  AddPaging(command, flags.paging);
  AddPlacement(command, *flags.request.mutable_placement());
  command.callback(
      [&] { flags.paged = command.count("--page-size") > 0 || flags.paging.kv_dtype; });
}

}  // namespace attnd::cli
