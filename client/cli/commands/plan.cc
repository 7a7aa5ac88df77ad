// attnctl plan
#include <algorithm>
#include <iostream>
#include <memory>
#include <vector>

#include <nlohmann/json.hpp>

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

using Json = nlohmann::ordered_json;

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
  return {{"mapping", NameOf(Mappings(), plan.mapping())},
          {"modelled_l2_hit_rate", plan.modelled_l2_hit_rate()},
          {"modelled_miss_bytes", plan.modelled_miss_bytes()},
          {"imbalance", Imbalance(plan, topology)}};
}

Json ToJson(const v1::ExplainPlanResponse& response, const std::vector<v1::MappingPlan>& all) {
  Json json = {{"device", response.device()},
               {"kernel", response.kernel()},
               {"topology", cli::ToJson(response.topology())},
               {"tile_rows", response.tile_rows()},
               {"tile_keys", response.tile_keys()}};
  json.update(Totals(response.plan(), response.topology()));
  for (const v1::DomainPlan& domain : response.plan().domains()) {
    Json heads = Json::array();
    for (const v1::HeadRange& range : domain.heads()) {
      heads.push_back({{"first", range.first()}, {"last", range.last()}, {"step", range.step()}});
    }
    json["domains"].push_back({{"items", domain.items()},
                               {"cost_share", domain.cost_share()},
                               {"head_count", domain.head_count()},
                               {"heads", heads},
                               {"modelled_l2_hit_rate", domain.modelled_l2_hit_rate()}});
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
               NameOf(Mappings(), response.plan().mapping()), "domain", "items", "cost", "hits",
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
                 NameOf(Mappings(), plan.mapping()), 100 * plan.modelled_l2_hit_rate(),
                 FormatBytes(plan.modelled_miss_bytes()), Imbalance(plan, response.topology()));
  }
}

void Plan(const Session& session, const Shape& shape, const std::string& topology,
          const v1::Placement& placement) {
  v1::ExplainPlanRequest request = ExplainRequestFor(shape, placement);
  request.set_topology(topology);
  const auto response = ValueOf(session.client.ExplainPlan(request, session.call));

  std::vector<v1::MappingPlan> all(response.alternatives().begin(), response.alternatives().end());
  all.push_back(response.plan());
  std::ranges::sort(all, {}, &v1::MappingPlan::mapping);
  if (session.json) {
    std::cout << ToJson(response, all).dump(2) << "\n";
  } else {
    Print(shape, response, all);
  }
}

}  // namespace

void AddPlan(CLI::App& app, Commands& commands) {
  struct Flags {
    std::string topology;
    Shape shape;
    v1::Placement placement;
  };
  const auto flags = std::make_shared<Flags>();
  CLI::App& command = *app.add_subcommand("plan", "Show which heads land on which cache domain");
  AddTopology(command, flags->topology);
  AddShape(command, flags->shape);
  AddPlacement(command, flags->placement);
  AddJson(command, commands.json);
  commands.actions[&command] = [flags](const Session& session) {
    CompleteShape(flags->shape);
    Plan(session, flags->shape, flags->topology, flags->placement);
  };
  AddPlanProject(command, flags->topology, commands);
}

}  // namespace attnd::cli
