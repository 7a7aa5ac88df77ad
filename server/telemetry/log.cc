#include "server/telemetry/log.h"

#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

namespace attnd::telemetry {

void StartLogging(const std::string& level) {
  spdlog::set_default_logger(spdlog::stderr_color_mt("attnd"));
  spdlog::set_pattern("%Y-%m-%dT%H:%M:%S.%eZ %^%l%$ %v", spdlog::pattern_time_type::utc);
  spdlog::set_level(spdlog::level::from_str(level));
}

void Announce(const std::string& line) {
  const auto logger = spdlog::default_logger()->clone("announcements");
  logger->set_level(spdlog::level::info);
  logger->info(line);
}

}  // namespace attnd::telemetry
