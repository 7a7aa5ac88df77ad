// attnctl plan, and attnctl plan project
#include <algorithm>
#include <array>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/cli/base/failure.h"
#include "client/cli/base/names.h"
#include "client/cli/base/session.h"
#include "client/cli/base/shapes.h"
#include "client/cli/commands/commands.h"
#include "client/cli/commands/flags.h"
#include "client/cli/io/format.h"

namespace attnd::cli {
namespace {

constexpr int kShownRanges = 6;

std::string FormatHeads(const v1::DomainPlan& domain) {
  std::vector<std::string> parts;
  int64_t shown = 0;
  for (int i = 0; i < std::min(domain.heads_size(), kShownRanges); ++i) {
    const v1::HeadRange& range = domain.heads(i);
    parts.push_back(absl::StrCat(range.first()));
    if (range.last() != range.first()) absl::StrAppend(&parts.back(), "-", range.last());
    if (range.step() > 1) absl::StrAppend(&parts.back(), " by ", range.step());
    shown += (range.last() - range.first()) / std::max<int64_t>(range.step(), 1) + 1;
  }
  if (shown < domain.head_count()) {
    parts.push_back(absl::StrCat("and ", domain.head_count() - shown, " more"));
  }
  return parts.empty() ? "none" : absl::StrJoin(parts, ", ");
}

// The busiest domain's cost for each worker, over the mean.
double Imbalance(const v1::MappingPlan& plan, const v1::Topology& topology) {
  double workers = 0;
  double most = 0;
  for (int i = 0; i < std::min(plan.domains_size(), topology.domains_size()); ++i) {
    const auto here = static_cast<double>(topology.domains(i).workers());
    workers += here;
    most = std::max(most, plan.domains(i).cost_share() / here);
  }
  return most * workers;
}

Json Totals(const v1::MappingPlan& plan, const v1::Topology& topology) {
  return {{"mapping", NameOf(kMappings, plan.mapping())},
          {"modelled_l2_hit_rate", plan.modelled_l2_hit_rate()},
          {"modelled_miss_bytes", plan.modelled_miss_bytes()},
          {"imbalance", Imbalance(plan, topology)}};
}

Json ToJson(const v1::ExplainPlanResponse& response, const std::vector<v1::MappingPlan>& all) {
  Json json = {{"device", response.device()},
               {"kernel", response.kernel()},
               {"topology", MessageToJson(response.topology())},
               {"tile_rows", response.tile_rows()},
               {"tile_keys", response.tile_keys()}};
  json.update(Totals(response.plan(), response.topology()));
  for (const v1::DomainPlan& domain : response.plan().domains()) {
    json["domains"].push_back(MessageToJson(domain));
  }
  for (const v1::MappingPlan& plan : all) {
    json["mappings"].push_back(Totals(plan, response.topology()));
  }
  return json;
}

void Print(const Shape& shape, const v1::ExplainPlanResponse& response,
           const std::vector<v1::MappingPlan>& all) {
  absl::PrintF("%s: %s\n", response.device(), Describe(response.topology()));
  absl::PrintF("%s; tiles of %d x %d%s\n\n", Describe(shape), response.tile_rows(),
               response.tile_keys(), response.kernel().empty() ? "" : " on " + response.kernel());

  absl::PrintF("Mapping %s\n  %-8s %8s %7s %7s  heads%s\n",
               NameOf(kMappings, response.plan().mapping()), "domain", "items", "cost", "hits",
               shape.batch > 1 ? absl::StrFormat(" (sequence x %d + head)", shape.heads) : "");
  int index = 0;
  for (const v1::DomainPlan& domain : response.plan().domains()) {
    absl::PrintF("  %-8s %8d %6.1f%% %6.1f%%  %s\n",
                 absl::StrCat(response.topology().domain_kind(), " ", index++), domain.items(),
                 100 * domain.cost_share(), 100 * domain.modelled_l2_hit_rate(),
                 FormatHeads(domain));
  }

  absl::PrintF("\nAll mappings (modelled, not measured)\n  %-22s %7s %13s %10s\n", "mapping",
               "hits", "from memory", "imbalance");
  for (const v1::MappingPlan& plan : all) {
    absl::PrintF("%c %-22s %6.1f%% %13s %10.2f\n",
                 plan.mapping() == response.plan().mapping() ? '*' : ' ',
                 NameOf(kMappings, plan.mapping()), 100 * plan.modelled_l2_hit_rate(),
                 FormatBytes(plan.modelled_miss_bytes()), Imbalance(plan, response.topology()));
  }
}

struct PlanFlags {
  std::string topology;
  Shape shape;
  v1::Placement placement;
};

void Plan(const Session& session, const PlanFlags& flags) {
  v1::ExplainPlanRequest request = ExplainRequestFor(flags.shape, flags.placement);
  request.set_topology(flags.topology);
  const auto response = ValueOf(session.client.ExplainPlan(request, session.call));

  std::vector<v1::MappingPlan> all(response.alternatives().begin(), response.alternatives().end());
  all.push_back(response.plan());
  std::ranges::sort(all, {}, &v1::MappingPlan::mapping);
  session.json ? PrintJson(ToJson(response, all)) : Print(flags.shape, response, all);
}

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
  json["topology"] = MessageToJson(plan.topology());
  for (const v1::ProjectionDomain& domain : plan.domains()) {
    json["domains"].push_back(MessageToJson(domain));
  }
  const auto schemes = SchemesOf(plan);
  for (const Scheme& scheme : schemes) {
    Json& traffic = json["modelled_traffic"][scheme.key] = MessageToJson(scheme.traffic);
    traffic["bytes"] = scheme.bytes();
    traffic["saved_by_adaptive"] = 1 - schemes.back().bytes() / scheme.bytes();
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

struct PlanProjectFlags {
  const std::string* topology = nullptr;  // Of `plan`, as it may come before or after `project`.
  ProjectionShape shape;
  v1::ExplainProjectionRequest request;  // The other fields.
};

void PlanProjection(const Session& session, const PlanProjectFlags& flags) {
  v1::ExplainProjectionRequest request = ExplainRequestFor(flags.shape);
  request.MergeFrom(flags.request);
  request.set_topology(*flags.topology);
  const auto plan = ValueOf(session.client.ExplainProjection(request, session.call));
  session.json ? PrintJson(ToJson(plan)) : Print(flags.shape, plan);
}

void AddTopology(CLI::App& command, std::string& topology) {
  command.add_option("--topology", topology,
                     "mi300x, h100, b200 or a64fx; the server's device by default");
}

void AddPlanProject(CLI::App& plan, std::string& topology, Commands& commands) {
  using Request = v1::ExplainProjectionRequest;
  CLI::App& command =
      AddProjectSubcommand(plan, "Show a projection's plan and its modelled traffic");
  PlanProjectFlags& flags = commands.Bind(command, PlanProjection);
  flags.topology = &topology;
  AddProjectionShape(command, flags.shape);
  AddTopology(command, topology);
  AddField(command, "--tile", flags.request, &Request::set_tile,
           "With --topology: the side of a tile; 128 by default");
  AddField(command, "--cache-bytes", flags.request, &Request::set_cache_bytes,
           "With --topology: the size of each domain's cache");
  AddOrderAndKernel(command, *flags.request.mutable_options());
  AddJson(command, commands.json);
  AddDeviceAndPrecision(command, *flags.request.mutable_options());
}

}  // namespace

void AddPlan(CLI::App& app, Commands& commands) {
  CLI::App& command = *app.add_subcommand("plan", "Show which heads land on which cache domain");
  PlanFlags& flags = commands.Bind(command, Plan);
  AddTopology(command, flags.topology);
  AddShape(command, flags.shape);
  AddPlacement(command, flags.placement);
  AddJson(command, commands.json);
  AddPlanProject(command, flags.topology, commands);
}

}  // namespace attnd::cli
