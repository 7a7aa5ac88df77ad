// attnctl status
#include <iostream>
#include <memory>
#include <vector>

#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "client/cli/base/failure.h"
#include "client/cli/base/session.h"
#include "client/cli/commands/commands.h"
#include "client/cli/commands/flags.h"
#include "client/cli/io/format.h"

namespace attnd::cli {
namespace {

using Json = nlohmann::ordered_json;

using Kernels = google::protobuf::RepeatedPtrField<v1::Kernel>;

Json ToJson(const Kernels& kernels) {
  Json json = Json::array();
  for (const v1::Kernel& kernel : kernels) {
    json.push_back({{"name", kernel.name()},
                    {"enabled", kernel.enabled()},
                    {"disabled_reason", kernel.disabled_reason()}});
  }
  return json;
}

// Every limit is an int64.
Json ToJson(const v1::Limits& limits) {
  Json json;
  for (int i = 0; i < v1::Limits::descriptor()->field_count(); ++i) {
    const google::protobuf::FieldDescriptor* field = v1::Limits::descriptor()->field(i);
    json[std::string(field->name())] = v1::Limits::GetReflection()->GetInt64(limits, field);
  }
  return json;
}

Json ToJson(const v1::GetStatusResponse& status) {
  Json devices = Json::array();
  for (const v1::Device& device : status.devices()) {
    devices.push_back({{"name", device.name()},
                       {"model", device.model()},
                       {"memory_bytes", device.memory_bytes()},
                       {"uuid", device.uuid()},
                       {"pool_bytes", device.pool_bytes()},
                       {"max_pool_bytes", device.max_pool_bytes()},
                       {"weight_bytes", device.weight_bytes()},
                       {"max_weight_bytes", device.max_weight_bytes()},
                       {"tuned_classes", device.tuned_classes()},
                       {"caveat", device.caveat()},
                       {"l2_model_reason", device.l2_model_reason()},
                       {"topology", cli::ToJson(device.topology())},
                       {"kernels", ToJson(device.kernels())},
                       {"projection_kernels", ToJson(device.projection_kernels())}});
  }
  return {{"version", status.version()},
          {"epoch", status.epoch()},
          {"draining", status.draining()},
          {"identity",
           {{"name", status.identity().name()},
            {"bytes", status.identity().bytes()},
            {"max_bytes", status.identity().max_bytes()}}},
          {"devices", devices},
          {"limits", ToJson(status.limits())},
          {"queue_bytes", status.queue_bytes()},
          {"regions", {{"socket", status.regions().socket()}, {"gpu", status.regions().gpu()}}}};
}

std::string Bytes(int64_t bytes) { return FormatBytes(static_cast<double>(bytes)); }

void Print(const char* kind, const Kernels& kernels) {
  for (const v1::Kernel& kernel : kernels) {
    absl::PrintF("  %s %s%s\n", kind, kernel.name(),
                 kernel.enabled() ? "" : " is disabled: " + kernel.disabled_reason());
  }
}

// Prints the limits that follow max_features. An older server leaves them at 0.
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
  absl::PrintF("regions: host %s, GPU %s\n",
               regions.socket().empty() ? "off" : "at " + regions.socket(),
               regions.gpu() ? "on" : "off");
}

void Status(const Session& session, bool all_servers) {
  if (!all_servers) {
    const v1::GetStatusResponse status = ValueOf(session.client.GetStatus(session.call));
    if (session.json) std::cout << ToJson(status).dump(2) << "\n";
    if (!session.json) Print(status);
    return;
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
    all.back().update(ToJson(status));
  }
  if (session.json) std::cout << all.dump(2) << "\n";
}

}  // namespace

void AddStatus(CLI::App& app, Commands& commands) {
  CLI::App& command =
      *app.add_subcommand("status", "Show devices, kernels, pools, weights and limits");
  const auto all = std::make_shared<bool>(false);
  command.add_flag("--all", *all, "Show each server of --server that answers");
  AddJson(command, commands.json);
  commands.actions[&command] = [all](const Session& session) { Status(session, *all); };
}

}  // namespace attnd::cli
