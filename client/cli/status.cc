// attnctl status
#include <iostream>

#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "client/cli/command.h"

namespace attnd::cli {
namespace {

using Json = nlohmann::ordered_json;

Json ToJson(const v1::GetStatusResponse& status) {
  Json devices = Json::array();
  for (const v1::Device& device : status.devices()) {
    Json kernels = Json::array();
    for (const v1::Kernel& kernel : device.kernels()) {
      kernels.push_back({{"name", kernel.name()},
                         {"enabled", kernel.enabled()},
                         {"disabled_reason", kernel.disabled_reason()}});
    }
    devices.push_back({{"name", device.name()},
                       {"model", device.model()},
                       {"memory_bytes", device.memory_bytes()},
                       {"uuid", device.uuid()},
                       {"pool_bytes", device.pool_bytes()},
                       {"max_pool_bytes", device.max_pool_bytes()},
                       {"topology", cli::ToJson(device.topology())},
                       {"kernels", kernels}});
  }
  const v1::Limits& limits = status.limits();
  return {{"version", status.version()},
          {"epoch", status.epoch()},
          {"devices", devices},
          {"limits",
           {{"max_message_bytes", limits.max_message_bytes()},
            {"max_queue_bytes", limits.max_queue_bytes()},
            {"max_sequences", limits.max_sequences()},
            {"max_heads", limits.max_heads()},
            {"max_head_dim", limits.max_head_dim()}}},
          {"queue_bytes", status.queue_bytes()},
          {"regions", {{"socket", status.regions().socket()}, {"gpu", status.regions().gpu()}}}};
}

std::string Bytes(int64_t bytes) { return FormatBytes(static_cast<double>(bytes)); }

}  // namespace

void Status(const Session& session) {
  const v1::GetStatusResponse status = ValueOf(session.client.GetStatus(session.call));
  if (session.json) {
    std::cout << ToJson(status).dump(2) << "\n";
    return;
  }
  absl::PrintF("attnd %s, epoch %d\n", status.version(), status.epoch());
  for (const v1::Device& device : status.devices()) {
    absl::PrintF("device %s: %s, %s, %s\n", device.name(), device.model(),
                 Bytes(device.memory_bytes()), Describe(device.topology()));
    for (const v1::Kernel& kernel : device.kernels()) {
      absl::PrintF("  kernel %s%s\n", kernel.name(),
                   kernel.enabled() ? "" : " is disabled: " + kernel.disabled_reason());
    }
    absl::PrintF("  pools hold %s of %s\n", Bytes(device.pool_bytes()),
                 Bytes(device.max_pool_bytes()));
  }
  const v1::Limits& limits = status.limits();
  absl::PrintF("queue: %s of %s\n", Bytes(status.queue_bytes()), Bytes(limits.max_queue_bytes()));
  absl::PrintF("limits: %s a message, %d sequences, %d heads, head size %d\n",
               Bytes(limits.max_message_bytes()), limits.max_sequences(), limits.max_heads(),
               limits.max_head_dim());
  const v1::Regions& regions = status.regions();
  absl::PrintF("regions: host %s, GPU %s\n",
               regions.socket().empty() ? "off" : "at " + regions.socket(),
               regions.gpu() ? "on" : "off");
}

}  // namespace attnd::cli
