// Sizes, times, shapes and plans as text and as JSON.
#pragma once

#include <string>

#include <nlohmann/json.hpp>

#include "client/cli/base/shapes.h"

namespace attnd::cli {

using Json = nlohmann::ordered_json;

std::string FormatBytes(double bytes);
std::string FormatMicroseconds(double microseconds);
std::string Describe(const Shape& shape);
std::string Describe(const v1::Topology& topology);
std::string Describe(const ProjectionShape& shape);
std::string Describe(const v1::ProjectionSchedule& schedule);
// Every field under its name in the proto, set or not. Enumerations, 32-bit numbers and lists
// of anything but messages are null.
Json MessageToJson(const google::protobuf::Message& message);
Json ToJson(const std::string& device, const v1::ProjectionSchedule& schedule);
void PrintJson(const Json& json);
void PrintWritten(const std::string& path, const v1::Execution& execution);

}  // namespace attnd::cli
