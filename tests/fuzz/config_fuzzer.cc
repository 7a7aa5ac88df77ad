// Reads the input as a config file and as a token file. No server is started.
#include <array>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "kernels/base/text_file.h"
#include "server/options.h"
#include "server/rpc/auth/token_table.h"
#include "tests/fuzz/target.h"

namespace attnd::fuzz {
namespace {

// These two give what the file says, in words.
absl::StatusOr<std::string> ReadConfig(const std::string& path) {
  const std::array arguments = {"attnd", "--config", path.c_str()};
  ATTND_ASSIGN(const std::optional<Options> read, ParseOptions(arguments.size(), arguments.data()));
  if (!read) return absl::InternalError("the file asked for help");
  const rpc::AuthOptions& auth = read->rpc.auth;
  const engine::EngineOptions& engine = read->engine;
  const engine::MemoryPlan plan = engine::PlanMemory({.limit = 1 << 30}, engine.memory);
  Require(plan.message_bytes > 0 && plan.message_bytes <= INT32_MAX &&
              plan.queue_bytes >= plan.message_bytes && engine.memory.pool_bytes >= 0 &&
              engine.memory.weight_bytes >= 0 && auth.max_identity_bytes >= 0 &&
              read->backend.cpu_threads >= 0 && read->rpc.poll_us >= 0 &&
              engine.hang_limit.count() >= 0 && read->shutdown_grace.count() >= 0 &&
              !read->devices.empty(),
          "accepted options are in range");
  return absl::StrJoin(
      std::tuple(read->rpc.address, read->metrics_listen.host, read->metrics_listen.port,
                 absl::StrJoin(read->devices, ","), read->tuning, read->log_level,
                 read->shutdown_grace.count(), read->backend.cpu_threads, plan.queue_bytes,
                 engine.memory.pool_bytes, plan.message_bytes, read->rpc.region_socket,
                 read->rpc.gpu_regions, read->rpc.same_user_regions, auth.tls_cert, auth.token_file,
                 auth.max_identity_bytes),
      "|");
}

absl::StatusOr<std::string> ReadTokens(const std::string& path) {
  ATTND_ASSIGN(const std::string text, ReadTextFile(path));
  ATTND_ASSIGN(const rpc::TokenTable table, rpc::TokenTable::Parse(text));
  Require(table.IdentityOf("") == nullptr, "an empty token names nobody");
  const int64_t quota = table.Has("ada") ? table.QuotaOf("ada").value_or(0) : 0;
  Require(quota >= 0, "a quota is not negative");
  return absl::StrCat(table.tokens(), "|", table.identities(), "|", quota);
}

}  // namespace

std::vector<std::string> Seeds() {
  return {"# Where\nlisten = \"127.0.0.1:0\"\nmetrics_listen = '[::1]:9464'\nlog-level = debug\n",
          "device = [\"cpu\", \"cuda:0\"]\ncpu-threads = 04\ngpu-regions = true\npoll-us = 10\n",
          "max-message-bytes = 512 MiB\nmax-queue-bytes = \"2GB\"\nmax-pool-bytes = 0\n",
          "max-identity-bytes = 15k\n",
          "[default]\nshutdown-grace-seconds = 2.5 # Short\nhang-seconds = 1e2\npoison-buffers\n",
          "listen = 0.0.0.0:443\ntls-cert = a.pem\ntls-key = a.key\ntoken-file = tokens\n",
          "# Who may call\nada 0123456789abcdef 8 GiB\nada\tsecond\n\nbo fedcba9876543210 # Old\n"};
}

bool Run(std::string_view input) {
  const std::string plain(input);
  const std::string as_saved = (plain.starts_with("\xEF\xBB\xBF") ? "" : "\xEF\xBB\xBF") +
                               absl::StrReplaceAll(plain, {{"\n", " \r\n\r\n"}});
  bool accepted = false;
  for (const auto read : {ReadConfig, ReadTokens}) {
    const absl::StatusOr<std::string> result = read(FileOf(plain));
    Require(result.ok() || (absl::IsInvalidArgument(result.status()) &&
                            !absl::StrContains(result.status().message(), '\n')),
            "a refusal is one line that blames the file", result.status().ToString());
    if (!result.ok()) continue;
    accepted = true;
    Require(read(FileOf(as_saved)) == result,
            "a byte-order mark, CRLF, blank lines and trailing spaces change nothing", *result);
  }
  return accepted;
}

}  // namespace attnd::fuzz
