#include "client/cli/commands/flags.h"

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "client/cli/base/failure.h"

namespace attnd::cli {
namespace {

// CLI11 would read "" and 1e-60 as 0 and 010 as octal, and NaN passes its range checks.
std::string PlainNumber(std::string text) {
  const size_t first = text.find_first_not_of("+-");
  if (first == std::string::npos || !(absl::ascii_isdigit(text[first]) || text[first] == '.')) {
    throw CLI::ValidationError("\"" + text + "\" is not a number");
  }
  while (text[first] == '0' && absl::ascii_isdigit(text[first + 1])) text.erase(first, 1);
  if (double value = 0;
      absl::SimpleAtod(text, &value) && value != 0 && static_cast<float>(value) == 0) {
    throw CLI::ValidationError(text + " is too small for f32");
  }
  return text;
}

void AddDataType(CLI::App& command, v1::DataType& dtype) {
  AddChoice(
      command, "--dtype", kDataTypes, [&](v1::DataType value) { dtype = value; },
      "bf16 by default");
}

}  // namespace

CLI::Option* AddSize(CLI::App& command, const char* flag, int64_t& size, const char* help) {
  return command.add_option(flag, size, help)
      ->transform(
          CLI::AsNumberWithUnit(std::map<std::string, int64_t>{{"K", 1 << 10}, {"M", 1 << 20}})
              .description(""));
}

void AddDevice(CLI::App& command, std::string& device) {
  command.add_option("--device", device, "A device from `attnctl status`");
}

void AddPlacement(CLI::App& command, v1::Placement& placement) {
  AddChoice(
      command, "--mapping", kMappings, [&](v1::Mapping value) { placement.set_mapping(value); },
      "The order in which work reaches cache domains; auto by default");
  AddDevice(command, *placement.mutable_device());
  command.add_option("--kernel", *placement.mutable_kernel(), "A kernel from `attnctl status`");
}

void AddJson(CLI::App& command, bool& json) { command.add_flag("--json", json, "Print JSON"); }

void AddPaging(CLI::App& command, Paging& paging) {
  command
      .add_option("--page-size", paging.page_size,
                  "Keep K and V in a pool, with this many tokens in a page; 16 by default")
      ->check(CLI::Range(1, 1 << 30));
  AddChoice(
      command, "--kv-dtype", kStoredTypes, [&](v1::DataType type) { paging.kv_dtype = type; },
      "Keep K and V in a pool of this type; q's by default");
}

void AddShape(CLI::App& command, Shape& shape) {
  const CLI::Range count(1, 1 << 16);
  command.add_option("--batch", shape.batch, "Sequences; 1 by default")->check(count);
  command.add_option("--heads", shape.heads, "Query heads")->required()->check(count);
  command.add_option("--kv-heads", shape.kv_heads, "KV heads; --heads by default")->check(count);
  AddSize(command, "--seq", shape.seq, "Tokens in each sequence, as in 8192 or 8K")
      ->required()
      ->check(CLI::Range(1, 1 << 30));
  command.add_option("--head-dim", shape.head_dim, "The head size D")->required()->check(count);
  AddDataType(command, shape.dtype);
  command.add_flag("--causal", shape.causal, "Hide later keys");
  command.callback([&shape] {
    if (shape.kv_heads == 0) shape.kv_heads = shape.heads;
    if (shape.heads == 0 || shape.heads % shape.kv_heads == 0) return;
    throw Failure("--kv-heads is ", shape.kv_heads, ", which does not divide --heads, ",
                  shape.heads);
  });
}

CLI::App& AddProjectSubcommand(CLI::App& parent, const char* help) {
  CLI::App& command = *parent.add_subcommand("project", help);
  command.preparse_callback([&parent](size_t) {
    for (CLI::Option* option : parent.get_options()) option->required(false);
  });
  for (CLI::Option* option : parent.get_options()) {
    const std::string flag = option->get_name();
    if (flag != "--json" && flag != "--topology" && flag != "--output") command.excludes(option);
  }
  return command;
}

void AddProjectionShape(CLI::App& command, ProjectionShape& shape) {
  const CLI::Range features(1, 1 << 24);
  AddSize(command, "--tokens", shape.tokens, "The rows of x, as in 2048 or 2K")
      ->required()
      ->check(CLI::Range(1, 1 << 30));
  AddSize(command, "--in", shape.inputs, "The weight's inputs")->required()->check(features);
  AddSize(command, "--out", shape.outputs, "The weight's outputs")->required()->check(features);
  AddDataType(command, shape.dtype);
}

void AddOrderAndKernel(CLI::App& command, v1::ProjectionOptions& options) {
  AddChoice(
      command, "--stationary", kOrders,
      [&](v1::Stationary order) { options.set_stationary(order); },
      "The operand that stays in the cache; auto by default");
  command.add_option("--kernel", *options.mutable_kernel(),
                     "A projection kernel from `attnctl status`");
}

void AddDeviceAndPrecision(CLI::App& command, v1::ProjectionOptions& options) {
  AddDevice(command, *options.mutable_device());
  AddPrecision(command, options);
}

void RequirePlainNumbers(CLI::App& command) {
  for (CLI::Option* option : command.get_options()) {
    const std::string type = option->get_type_name();
    if (type.starts_with("INT") || type.starts_with("FLOAT")) option->transform(PlainNumber);
  }
  for (CLI::App* subcommand : command.get_subcommands(nullptr)) RequirePlainNumbers(*subcommand);
}

}  // namespace attnd::cli
