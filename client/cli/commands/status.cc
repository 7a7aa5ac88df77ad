// attnctl status
#include <vector>

#include "absl/strings/str_format.h"
#include "client/cli/base/failure.h"
#include "client/cli/base/session.h"
#include "client/cli/commands/commands.h"
#include "client/cli/commands/flags.h"
#include "client/cli/io/format.h"

namespace attnd::cli {
namespace {

using Kernels = google::protobuf::RepeatedPtrField<v1::Kernel>;

std::string Bytes(int64_t bytes) { return FormatBytes(static_cast<double>(bytes)); }

void Print(const char* kind, const Kernels& kernels) {
  for (const v1::Kernel& kernel : kernels) {
    absl::PrintF("  %s %s%s\n", kind, kernel.name(),
                 kernel.enabled() ? "" : " is disabled: " + kernel.disabled_reason());
  }
}

// Prints the limits that follow max_features.
void PrintOtherLimits(const v1::Limits& limits) {
  constexpr size_t kInALine = 4;
  std::vector<const google::protobuf::FieldDescriptor*> fields;
  v1::Limits::GetReflection()->ListFields(limits, &fields);
  std::erase_if(fields, [](const auto* field) {
    return field->number() <= v1::Limits::kMaxFeaturesFieldNumber;
  });
  for (size_t i = 0; i < fields.size(); ++i) {
    const bool last = (i + 1) % kInALine == 0 || i + 1 == fields.size();
    absl::PrintF("%s%s %d%s", i % kInALine == 0 ? "  " : ", ", fields[i]->name(),
                 v1::Limits::GetReflection()->GetInt64(limits, fields[i]), last ? "\n" : "");
  }
}

void Print(const v1::GetStatusResponse& status) {
  absl::PrintF("attnd %s, epoch %d\n", status.version(), status.epoch());
  if (status.draining()) absl::PrintF("draining: it takes no new leases, pools or sequences\n");
  if (const v1::Identity& identity = status.identity(); !identity.name().empty()) {
    absl::PrintF("identity %s: holds %s%s\n", identity.name(), Bytes(identity.bytes()),
                 identity.max_bytes() > 0 ? " of its quota of " + Bytes(identity.max_bytes())
                                          : ", with no quota");
  }
  for (const v1::Device& device : status.devices()) {
    absl::PrintF("device %s: %s, %s, %s\n", device.name(), device.model(),
                 Bytes(device.memory_bytes()), Describe(device.topology()));
    if (!device.caveat().empty()) absl::PrintF("  note: %s\n", device.caveat());
    if (device.time_sliced()) absl::PrintF("  MPS is off, which slows a model on the same GPU\n");
    absl::PrintF("  L2 traffic is %s\n", device.l2_model_reason().empty()
                                             ? "counted by the hardware"
                                             : "modelled: " + device.l2_model_reason());
    Print("kernel", device.kernels());
    Print("projection kernel", device.projection_kernels());
    if (device.tuned_classes() > 0) absl::PrintF("  tuned classes: %d\n", device.tuned_classes());
    absl::PrintF("  pools hold %s of %s\n", Bytes(device.pool_bytes()),
                 Bytes(device.max_pool_bytes()));
    absl::PrintF("  weights hold %s of %s\n", Bytes(device.weight_bytes()),
                 Bytes(device.max_weight_bytes()));
  }
  const v1::Limits& limits = status.limits();
  absl::PrintF("queue: %s of %s\n", Bytes(status.queue_bytes()), Bytes(limits.max_queue_bytes()));
  absl::PrintF("limits: %s a message, %d sequences, %d heads, head size %d, %d features\n",
               Bytes(limits.max_message_bytes()), limits.max_sequences(), limits.max_heads(),
               limits.max_head_dim(), limits.max_features());
  PrintOtherLimits(limits);
  const v1::Regions& regions = status.regions();
  absl::PrintF("regions: %s for the server's user; for others, host %s, GPU %s\n",
               regions.same_user_socket().empty() ? "off" : "on",
               regions.socket().empty() ? "off" : "at " + regions.socket(),
               regions.gpu() ? "on" : "off");
  if (status.ucx_port() != 0) absl::PrintF("channels over UCX: port %d\n", status.ucx_port());
}

void Status(const Session& session, const bool& all_servers) {
  if (!all_servers) {
    const v1::GetStatusResponse status = ValueOf(session.client.GetStatus(session.call));
    return session.json ? PrintJson(MessageToJson(status)) : Print(status);
  }
  Json all = Json::array();
  for (const client::Client& server :
       ValueOf(session.client.Servers(session.call, /*with_draining=*/true))) {
    const v1::GetStatusResponse status = ValueOf(server.GetStatus(session.call));
    if (!session.json) {
      absl::PrintF("%sserver %s\n", all.empty() ? "" : "\n", server.address());
      Print(status);
    }
    all.push_back({{"address", server.address()}});
    all.back().update(MessageToJson(status));
  }
  if (session.json) PrintJson(all);
}

}  // namespace

void AddStatus(CLI::App& app, Commands& commands) {
  CLI::App& command =
      *app.add_subcommand("status", "Show devices, kernels, pools, weights and limits");
  command.add_flag("--all", commands.Bind(command, Status),
                   "Show each server of --server that answers");
  AddJson(command, commands.json);
}

}  // namespace attnd::cli
