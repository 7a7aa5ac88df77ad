// attnctl plan project
#include <array>
#include <iostream>
#include <memory>

#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "client/cli/base/failure.h"
#include "client/cli/base/session.h"
#include "client/cli/base/shapes.h"
#include "client/cli/commands/commands.h"
#include "client/cli/commands/flags.h"
#include "client/cli/io/format.h"

namespace attnd::cli {
namespace {

using Json = nlohmann::ordered_json;

// One row of the traffic model's table.
struct Scheme {
  double bytes() const {
    return traffic.input_bytes() + traffic.weight_bytes() + traffic.output_bytes();
  }

  const char* key;
  const char* label;
  const v1::ProjectionTraffic& traffic;
};

// The last scheme is the adaptive one, TAS.
std::array<Scheme, 4> SchemesOf(const v1::ExplainProjectionResponse& plan) {
  return {{{"no_reuse", "no reuse", plan.no_reuse()},
           {"input_stationary", "input-stationary", plan.input_stationary()},
           {"weight_stationary", "weight-stationary", plan.weight_stationary()},
           {"adaptive", "adaptive (TAS)", plan.adaptive()}}};
}

Json ToJson(const v1::ExplainProjectionResponse& plan) {
  Json json = cli::ToJson(plan.device(), plan.schedule());
  json["topology"] = cli::ToJson(plan.topology());
  for (const v1::ProjectionDomain& domain : plan.domains()) {
    json["domains"].push_back({{"tiles", domain.tiles()}, {"blocks", domain.blocks()}});
  }
  const auto schemes = SchemesOf(plan);
  for (const Scheme& scheme : schemes) {
    json["modelled_traffic"][scheme.key] = {
        {"input_bytes", scheme.traffic.input_bytes()},
        {"weight_bytes", scheme.traffic.weight_bytes()},
        {"output_bytes", scheme.traffic.output_bytes()},
        {"bytes", scheme.bytes()},
        {"saved_by_adaptive", 1 - schemes.back().bytes() / scheme.bytes()}};
  }
  return json;
}

void Print(const ProjectionShape& shape, const v1::ExplainProjectionResponse& plan) {
  const std::string& kernel = plan.schedule().kernel();
  absl::PrintF("%s: %s\n", plan.device(), Describe(plan.topology()));
  absl::PrintF("%s%s\n\n", Describe(shape), kernel.empty() ? "" : " on " + kernel);
  absl::PrintF("Plan: %s\n  %-8s %8s %7s\n", Describe(plan.schedule()), "domain", "tiles",
               "blocks");
  int index = 0;
  for (const v1::ProjectionDomain& domain : plan.domains()) {
    absl::PrintF("  %-8s %8d %7d\n", absl::StrCat(plan.topology().domain_kind(), " ", index++),
                 domain.tiles(), domain.blocks());
  }
  absl::PrintF("\nMemory traffic (modelled, not measured)\n  %-17s %10s %10s %10s %10s %10s\n",
               "scheme", "input", "weight", "output", "in all", "TAS saves");
  const auto schemes = SchemesOf(plan);
  for (const Scheme& scheme : schemes) {
    absl::PrintF("  %-17s %10s %10s %10s %10s", scheme.label,
                 FormatBytes(scheme.traffic.input_bytes()),
                 FormatBytes(scheme.traffic.weight_bytes()),
                 FormatBytes(scheme.traffic.output_bytes()), FormatBytes(scheme.bytes()));
    if (&scheme != &schemes.back()) {
      absl::PrintF(" %9.2f%%", 100 * (1 - schemes.back().bytes() / scheme.bytes()));
    }
    absl::PrintF("\n");
  }
}

// `request` has everything but the shape.
void PlanProjection(const Session& session, const ProjectionShape& shape,
                    v1::ExplainProjectionRequest request) {
  request.MergeFrom(ExplainRequestFor(shape));
  const auto plan = ValueOf(session.client.ExplainProjection(request, session.call));
  if (session.json) {
    std::cout << ToJson(plan).dump(2) << "\n";
  } else {
    Print(shape, plan);
  }
}

}  // namespace

void AddPlanProject(CLI::App& plan, std::string& topology, Commands& commands) {
  using Request = v1::ExplainProjectionRequest;
  struct Flags {
    ProjectionShape shape;
    Request request;
  };
  const auto flags = std::make_shared<Flags>();
  CLI::App& command =
      AddProjectSubcommand(plan, "Show a projection's plan and its modelled traffic");
  AddProjectionShape(command, flags->shape);
  AddTopology(command, topology);
  AddField(command, "--tile", flags->request, &Request::set_tile,
           "With --topology: the side of a tile; 128 by default");
  AddField(command, "--cache-bytes", flags->request, &Request::set_cache_bytes,
           "With --topology: the size of each domain's cache");
  AddOrderAndKernel(command, *flags->request.mutable_options());
  AddJson(command, commands.json);
  AddDeviceAndPrecision(command, *flags->request.mutable_options());
  commands.actions[&command] = [flags, &topology](const Session& session) {
    flags->request.set_topology(topology);
    PlanProjection(session, flags->shape, flags->request);
  };
}

}  // namespace attnd::cli
