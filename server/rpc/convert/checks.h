// The parts that validation is made of. They build no string unless they refuse.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/str_join.h"
#include "absl/types/span.h"
#include "attnd/v1/attnd.pb.h"
#include "server/base/errors.h"
#include "server/rpc/convert/enums.h"
#include "server/rpc/convert/limits.h"

namespace attnd::rpc {

// The path of a field in a request. A derived path borrows the one that it extends.
class Field {
 public:
  Field(const char* name) : name_(name) {}  // NOLINT(google-explicit-constructor)
  explicit Field(std::string_view name) : name_(name) {}

  Field Dot(std::string_view name) const { return {this, name, 0}; }
  Field operator[](int64_t index) const { return {this, {}, index}; }
  std::string str() const;

 private:
  Field(const Field* parent, std::string_view name, int64_t index)
      : parent_(parent), name_(name), index_(index) {}

  const Field* parent_ = nullptr;
  std::string_view name_;  // Empty for an element of a list.
  int64_t index_ = 0;
};

absl::Status OutOfRange(const std::string& field, int64_t value, int64_t low, int64_t high);

inline absl::Status InRange(const Field& field, int64_t value, int64_t low, int64_t high) {
  if (value >= low && value <= high) return absl::OkStatus();
  return OutOfRange(field.str(), value, low, high);
}

// That a list has `low` to `high` entries.
absl::Status CheckCount(const Field& field, int64_t count, int64_t low, int64_t high);

// That an offset in a region suits the widest loads of a device.
absl::Status CheckAligned(const Field& field, int64_t offset);

// A value that occurs more than once.
template <typename T>
std::optional<T> FindRepeat(std::vector<T> values) {
  std::ranges::sort(values);
  const auto repeat = std::ranges::adjacent_find(values);
  return repeat == values.end() ? std::nullopt : std::optional(*repeat);
}

template <typename Wire>
std::string EnumName(Wire value) {
  const auto* known = google::protobuf::GetEnumDescriptor<Wire>()->FindValueByNumber(value);
  return known == nullptr ? absl::StrCat(static_cast<int>(value)) : std::string(known->name());
}

template <typename Plain, typename Wire, size_t N>
absl::StatusOr<Plain> ReadEnum(const Field& field, Wire value,
                               const std::array<std::pair<Plain, Wire>, N>& table) {
  if (const std::optional<Plain> plain = FromWire(table, value)) return *plain;
  const auto name = [](std::string* out, const auto& entry) { *out += EnumName(entry.second); };
  return Invalid(field.str(), " is ", EnumName(value),
                 ", but must be one of: ", absl::StrJoin(table, ", ", name));
}

struct Dimension {
  const char* name;
  int64_t low;
  int64_t high;
};

inline Dimension Exactly(const char* name, int64_t size) { return {name, size, size}; }

// That a tensor with these sizes, none of them negative, is not too large.
absl::Status CheckElements(const Field& field, absl::Span<const int64_t> shape);

// Checks a tensor's shape, and the size of its data or its slice.
absl::Status CheckShape(const Field& field, const v1::Tensor& tensor, int element_bytes,
                        absl::Span<const Dimension> dimensions);

// That a tensor has the type of `whose`, as in "q's".
absl::Status CheckType(const Field& field, const v1::Tensor& tensor, v1::DataType dtype,
                       const char* whose);

}  // namespace attnd::rpc
