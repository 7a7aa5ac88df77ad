// Flags that several commands have. Each variable must outlive the parsing.
#pragma once

#include <map>
#include <string>

#include <CLI/CLI.hpp>

#include "client/cli/base/names.h"
#include "client/cli/base/shapes.h"

namespace attnd::cli {

// Adds an option that passes its value to a message's setter, so that an absent one stays unset.
template <typename Message, typename T>
void AddField(CLI::App& command, const char* flag, Message& message, void (Message::*set)(T),
              const char* help) {
  command.add_option_function<T>(
      flag, [&message, set](const T& value) { (message.*set)(value); }, help);
}

template <typename T, size_t kCount, typename Set>
void AddChoice(CLI::App& command, const char* flag, const std::array<Named<T>, kCount>& names,
               Set set, const char* help) {
  const std::map<std::string, T> values(names.begin(), names.end());
  command
      .add_option_function<std::string>(
          flag, [values, set](const std::string& name) { set(values.at(name)); }, help)
      ->check(CLI::IsMember(values));
}

void AddPrecision(CLI::App& command, auto& options) {
  AddChoice(
      command, "--precision", kPrecisions,
      [&](v1::Precision value) { options.set_precision(value); },
      "The coarsest arithmetic to permit; exact by default");
}

// Takes the suffixes K and M.
CLI::Option* AddSize(CLI::App& command, const char* flag, int64_t& size, const char* help);
void AddDevice(CLI::App& command, std::string& device);
void AddPlacement(CLI::App& command, v1::Placement& placement);
void AddJson(CLI::App& command, bool& json);
void AddPaging(CLI::App& command, Paging& paging);
// After parsing, it gives --kv-heads its default, and throws Failure unless that divides --heads.
void AddShape(CLI::App& command, Shape& shape);

// Adds `project` below a command for attention, whose own flags it neither requires nor takes.
CLI::App& AddProjectSubcommand(CLI::App& parent, const char* help);
void AddProjectionShape(CLI::App& command, ProjectionShape& shape);
void AddOrderAndKernel(CLI::App& command, v1::ProjectionOptions& options);
void AddDeviceAndPrecision(CLI::App& command, v1::ProjectionOptions& options);

// Makes every numeric flag of `command` and of its subcommands take only decimal numbers.
void RequirePlainNumbers(CLI::App& command);

}  // namespace attnd::cli
