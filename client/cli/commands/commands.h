// attnctl's commands. Each Add function declares a command's flags, and what running it does.
#pragma once

#include <functional>
#include <map>
#include <string>

#include <CLI/CLI.hpp>

#include "client/cli/base/session.h"

namespace attnd::cli {

struct Commands {
  // What to run when the command line ends with a subcommand. Each function owns its flags' values.
  std::map<const CLI::App*, std::function<void(const Session&)>> actions;
  bool json = false;  // Set by the --json flag of any command.
};

void AddStatus(CLI::App& app, Commands& commands);
void AddAttend(CLI::App& app, Commands& commands);
void AddPlan(CLI::App& app, Commands& commands);
// `topology` is the value of `plan`'s flag, which may come before or after `project`.
void AddPlanProject(CLI::App& plan, std::string& topology, Commands& commands);
void AddBench(CLI::App& app, Commands& commands);
void AddTune(CLI::App& app, Commands& commands);
void AddProject(CLI::App& app, Commands& commands);

}  // namespace attnd::cli
