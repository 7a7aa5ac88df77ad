#include "client/cli/io/format.h"

#include <array>

#include "absl/strings/str_format.h"
#include "client/cli/base/names.h"

namespace attnd::cli {

std::string FormatBytes(double bytes) {
  constexpr std::array kUnits = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  size_t unit = 0;
  for (; bytes >= 1024 && unit + 1 < kUnits.size(); ++unit) bytes /= 1024;
  return absl::StrFormat("%.4g %s", bytes, kUnits[unit]);
}

std::string FormatMicroseconds(double microseconds) {
  if (microseconds < 1e3) return absl::StrFormat("%.1f us", microseconds);
  if (microseconds < 1e6) return absl::StrFormat("%.2f ms", microseconds / 1e3);
  return absl::StrFormat("%.2f s", microseconds / 1e6);
}

std::string Describe(const Shape& shape) {
  return absl::StrFormat("batch %d, %d/%d heads, %d tokens, D = %d, %s%s", shape.batch, shape.heads,
                         shape.kv_heads, shape.seq, shape.head_dim, NameOf(kDataTypes, shape.dtype),
                         shape.causal ? ", causal" : "");
}

std::string Describe(const v1::Topology& topology) {
  int64_t workers = 0;
  double bytes = 0;
  for (const v1::CacheDomain& domain : topology.domains()) {
    workers += domain.workers();
    bytes += static_cast<double>(domain.cache_bytes());
  }
  return absl::StrFormat("%d workers on %d x %s of %s", workers, topology.domains_size(),
                         topology.domain_kind(), FormatBytes(bytes / topology.domains_size()));
}

// protobuf's own JSON would give 64-bit integers as strings.
Json MessageToJson(const google::protobuf::Message& message) {
  using Field = google::protobuf::FieldDescriptor;
  const google::protobuf::Reflection& values = *message.GetReflection();
  const auto value_of = [&](const Field* field) -> Json {
    if (field->is_repeated()) {
      if (field->cpp_type() != Field::CPPTYPE_MESSAGE) return nullptr;
      Json list = Json::array();
      for (int i = 0; i < values.FieldSize(message, field); ++i) {
        list.push_back(MessageToJson(values.GetRepeatedMessage(message, field, i)));
      }
      return list;
    }
    switch (field->cpp_type()) {
      case Field::CPPTYPE_MESSAGE:
        return MessageToJson(values.GetMessage(message, field));
      case Field::CPPTYPE_STRING:
        return values.GetString(message, field);
      case Field::CPPTYPE_BOOL:
        return values.GetBool(message, field);
      case Field::CPPTYPE_INT64:
        return values.GetInt64(message, field);
      case Field::CPPTYPE_UINT64:
        return values.GetUInt64(message, field);
      case Field::CPPTYPE_DOUBLE:
        return values.GetDouble(message, field);
      default:
        return nullptr;
    }
  };
  Json json;
  for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
    const Field* field = message.GetDescriptor()->field(i);
    json[std::string(field->name())] = value_of(field);
  }
  return json;
}

std::string Describe(const ProjectionShape& shape) {
  return absl::StrFormat("%d tokens, %d to %d, %s", shape.tokens, shape.inputs, shape.outputs,
                         NameOf(kDataTypes, shape.dtype));
}

std::string Describe(const v1::ProjectionSchedule& schedule) {
  return absl::StrFormat("%s-stationary in blocks of %d %s, tiles of %d x %d",
                         NameOf(kOrders, schedule.stationary()), schedule.block(),
                         schedule.stationary() == v1::STATIONARY_INPUT ? "tokens" : "outputs",
                         schedule.tile_tokens(), schedule.tile_outputs());
}

Json ToJson(const std::string& device, const v1::ProjectionSchedule& schedule) {
  return {{"device", device},
          {"kernel", schedule.kernel()},
          {"stationary", NameOf(kOrders, schedule.stationary())},
          {"tile_tokens", schedule.tile_tokens()},
          {"tile_outputs", schedule.tile_outputs()},
          {"block", schedule.block()}};
}

void PrintJson(const Json& json) { absl::PrintF("%s\n", json.dump(2)); }

void PrintWritten(const std::string& path, const v1::Execution& execution) {
  absl::PrintF("wrote %s: %s on %s, %s, kernel %s\n", path, execution.kernel(), execution.device(),
               NameOf(kPrecisions, execution.precision()),
               FormatMicroseconds(execution.kernel_us()));
}

}  // namespace attnd::cli
