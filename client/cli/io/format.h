// Sizes, times, shapes and plans as text and as JSON.
#pragma once

#include <string>

#include <nlohmann/json_fwd.hpp>

#include "client/cli/base/shapes.h"

namespace attnd::cli {

std::string FormatBytes(double bytes);
std::string FormatMicroseconds(double microseconds);
std::string Describe(const Shape& shape);
std::string Describe(const v1::Topology& topology);
std::string Describe(const ProjectionShape& shape);
std::string Describe(const v1::ProjectionSchedule& schedule);
nlohmann::ordered_json ToJson(const v1::Topology& topology);
nlohmann::ordered_json ToJson(const std::string& device, const v1::ProjectionSchedule& schedule);
void PrintWritten(const std::string& path, const v1::Execution& execution);

}  // namespace attnd::cli
