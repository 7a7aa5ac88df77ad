// attnctl: the command line of the client.
#include <cstdio>
#include <cstdlib>
#include <iostream>

#include <CLI/CLI.hpp>

#include "absl/strings/str_replace.h"
#include "client/cli/commands/commands.h"
#include "client/cli/commands/flags.h"

namespace attnd::cli {
namespace {

// An error must not repeat a value, which may be a secret, as in --token=TOKEN.
std::string WithoutValue(const std::string& argument) {
  return argument.starts_with("--") ? argument.substr(0, argument.find('=')) : argument;
}

// A token on a command line would show in the list of processes, so it has no flag.
void AddCredentials(CLI::App& app, client::Credentials& given) {
  app.add_option("--ca", given.ca, "Use TLS, and trust the authorities in this PEM file")
      ->envname("ATTND_CLIENT_CA");
  app.add_option("--cert", given.cert, "This client's certificate, for mutual TLS")
      ->envname("ATTND_CLIENT_CERT");
  app.add_option("--key", given.key, "That certificate's key")->envname("ATTND_CLIENT_KEY");
  app.add_option("--server-name", given.server_name,
                 "The name in the server's certificate; --server's host by default")
      ->envname("ATTND_CLIENT_SERVER_NAME");
  app.add_option_function<std::string>(
      "--token-file",
      [&given](const std::string& path) {
        given.token_file = path;
        given.token.clear();
      },
      "A file that holds a bearer token; or set ATTND_CLIENT_TOKEN_FILE or ATTND_CLIENT_TOKEN");
}

// Returns false if the command line asked for help or the version, which has then been printed.
bool Parse(CLI::App& app, int argc, const char* const* argv) {
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request_for_help) {
    app.exit(request_for_help);
    return false;
  } catch (const CLI::ParseError& error) {
    const std::vector<std::string> unknown = app.remaining(true);
    throw Failure(
        unknown.empty() ? error.what() : "did not expect " + WithoutValue(unknown.front()),
        " (see attnctl --help)");
  }
  return true;
}

void Run(int argc, const char* const* argv) {
  std::string server = "127.0.0.1:50051";
  client::Credentials credentials = client::Credentials::FromEnvironment();
  double timeout = 0;

  CLI::App app("Talks to an attnd server.", "attnctl");
  app.set_version_flag("--version", "attnctl " ATTND_VERSION);
  app.require_subcommand(1)->fallthrough();
  app.add_option("--server", server, "HOST:PORT, or a gRPC target of several servers")
      ->envname("ATTND_SERVER")
      ->capture_default_str();
  AddCredentials(app, credentials);
  app.add_option("--timeout", timeout, "Seconds that one call may take; no limit by default")
      ->check(CLI::Range(1e-3, 1e9));
  Commands commands;
  for (const auto add : {AddStatus, AddAttend, AddPlan, AddBench, AddTune, AddProject}) {
    add(app, commands);
  }
  RequirePlainNumbers(app);
  if (!Parse(app, argc, argv)) return;

  const CLI::App* command = &app;
  while (!command->get_subcommands().empty()) command = command->get_subcommands().front();
  // A benchmark that takes this flag is inline by default.
  const CLI::Option* const transport = command->get_option_no_throw("--transport");
  if (transport != nullptr && transport->empty()) commands.client.regions = false;
  Session session{.client = client::Client(server, credentials, commands.client),
                  .json = commands.json};
  if (timeout > 0) session.call.timeout = absl::Seconds(timeout);
  // What these two learn about a device must hold for their later calls.
  if ((app.got_subcommand("bench") || app.got_subcommand("tune")) &&
      session.client.server_set() != nullptr) {
    session.client = ValueOf(session.client.Servers(session.call)).front();
  }
  commands.actions.at(command)(session);
}

}  // namespace
}  // namespace attnd::cli

int main(int argc, char** argv) {
  try {
    attnd::cli::Run(argc, argv);
    if (!std::cout.flush() || std::fflush(stdout) != 0) {
      throw attnd::cli::Failure("cannot write standard output");
    }
    return EXIT_SUCCESS;
  } catch (const std::bad_alloc&) {
    std::cerr << "attnctl: out of memory\n";
  } catch (const std::exception& error) {
    std::cerr << "attnctl: " << absl::StrReplaceAll(error.what(), {{"\n", " "}}) << "\n";
  }
  return EXIT_FAILURE;
}
