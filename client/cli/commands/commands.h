// attnctl's commands. Each Add function declares a command's flags, and what running it does.
#pragma once

#include <functional>
#include <map>
#include <memory>

#include <CLI/CLI.hpp>

#include "client/cli/base/session.h"

namespace attnd::cli {

struct Commands {
  // Makes `command` call `run`. Returns the values that it will get, for its flags to set.
  template <typename Flags>
  Flags& Bind(const CLI::App& command, void (*run)(const Session&, const Flags&)) {
    const auto flags = std::make_shared<Flags>();
    actions[&command] = [run, flags](const Session& session) { run(session, *flags); };
    return *flags;
  }

  // What to run when the command line ends with a subcommand. Each function owns its flags' values.
  std::map<const CLI::App*, std::function<void(const Session&)>> actions;
  client::ClientOptions client;
  bool json = false;  // Set by the --json flag of any command.
};

void AddStatus(CLI::App& app, Commands& commands);
void AddAttend(CLI::App& app, Commands& commands);
void AddPlan(CLI::App& app, Commands& commands);
void AddBench(CLI::App& app, Commands& commands);
void AddTune(CLI::App& app, Commands& commands);
void AddProject(CLI::App& app, Commands& commands);

}  // namespace attnd::cli
