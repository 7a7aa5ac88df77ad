// Changes a list of calls field by field, as most changes to their bytes would end in the parser.
#include <algorithm>
#include <array>
#include <cstring>
#include <random>

#include <google/protobuf/text_format.h>

#include "tests/fuzz/calls.h"
#include "tests/fuzz/target.h"

namespace attnd::fuzz {
namespace {

constexpr std::array kNames = {"",
                               "cpu",
                               "cuda:0",
                               "mi300x",
                               "h100",
                               "b200",
                               "a64fx",
                               "cpu-portable",
                               "cpu-portable-decode",
                               "cpu-portable-project",
                               "cpu-portable-project-few"};
constexpr std::array kReals = {"0",     "1",     "-1",   "0.1",   "30",  "86400", "1e-45",
                               "2e-38", "1e-20", "3e38", "-3e38", "inf", "-inf",  "nan"};
// The limits are powers of two, but for the size of a head.
constexpr std::array kPowers = {4, 5, 6, 7, 8, 12, 16, 20, 24, 26, 30, 31, 32, 48, 50, 62, 63};

bool IsSize(const FieldType& field) { return field.type() == FieldType::TYPE_INT64; }

class Mutator {
 public:
  explicit Mutator(unsigned seed) : random_(seed) {}

  void Change(std::vector<Call>& calls) {
    if (calls.empty() || OneIn(12)) return Insert(calls);
    // The first calls mostly make the state that the last ones use.
    const size_t index = std::max(Below(calls.size()), Below(calls.size()));
    Call& call = calls[index];
    const std::unique_ptr<Message> request = call.Request();
    if (OneIn(20)) {
      calls.erase(calls.begin() + index);
    } else if (OneIn(40)) {
      call.cancelled = !call.cancelled;
    } else if (request == nullptr || OneIn(10)) {
      ChangeBytes(call.bytes, 16);
    } else if (OneIn(4)) {
      ChangeEverywhere(*request, OneIn(2) ? std::span(calls) : std::span(&call, 1));
    } else {
      do ChangeField(*Pick(PartsOf(*request)));
      while (OneIn(4));
      if (!OneIn(8)) FitTensors(*request);
      call.bytes = request->SerializeAsString();
    }
  }

 private:
  size_t Below(size_t count) { return random_() % count; }
  bool OneIn(size_t count) { return Below(count) == 0; }
  template <typename List>
  typename List::value_type Pick(const List& list) {
    return list[Below(list.size())];
  }

  uint64_t Number() {
    if (!OneIn(3)) return Below(10);
    const uint64_t near = (OneIn(16) ? kMaxHeadDim : uint64_t{1} << Pick(kPowers)) + Below(3) - 1;
    return OneIn(6) ? 0 - (OneIn(2) ? near : 1) : near;
  }

  static void ChangeBytes(std::string& bytes, size_t growth) {
    const size_t size = bytes.size();
    bytes.resize(size + growth);
    bytes.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(bytes.data()), size, bytes.size()));
  }

  // Random bytes seldom make an index that is in range, or just out of it.
  void ChangeIndex(std::string& bytes) {
    const auto index = static_cast<int32_t>(Number());
    std::memcpy(&bytes[Below(bytes.size() / sizeof(index)) * sizeof(index)], &index, sizeof(index));
  }

  void Insert(std::vector<Call>& calls) {
    static const std::vector<std::string> seeds = Seeds();
    const Call call = Pick(calls.empty() || OneIn(2) ? Decode(Pick(seeds)) : calls);
    calls.insert(calls.begin() + Below(calls.size() + 1), call);
  }

  // Sizes must agree across tensors and calls, so one of `request`'s changes wherever it stands.
  void ChangeEverywhere(Message& request, std::span<Call> calls) {
    std::vector<uint64_t> sizes;
    ChangeNumbers(request, IsSize, [&](uint64_t size) { return sizes.emplace_back(size); });
    if (sizes.empty()) return;
    const uint64_t from = Pick(sizes);
    const uint64_t to = Number();
    for (Call& call : calls) {
      const std::unique_ptr<Message> each = call.Request();
      if (each == nullptr) continue;
      ChangeNumbers(*each, IsSize, [=](uint64_t size) { return size == from ? to : size; });
      FitTensors(*each);
      call.bytes = each->SerializeAsString();
    }
  }

  // In protobuf's text format.
  std::string ValueFor(const FieldType& field) {
    switch (field.cpp_type()) {
      case FieldType::CPPTYPE_INT64:
        return absl::StrCat(static_cast<int64_t>(Number()));
      case FieldType::CPPTYPE_UINT64:
        return absl::StrCat(Number());
      case FieldType::CPPTYPE_FLOAT:
      case FieldType::CPPTYPE_DOUBLE:
        return Pick(kReals);
      case FieldType::CPPTYPE_BOOL:
        return absl::StrCat(Below(2));
      case FieldType::CPPTYPE_ENUM:
        return absl::StrCat(Below(field.enum_type()->value_count() + 1));
      case FieldType::CPPTYPE_STRING:
        return absl::StrCat("'", Pick(kNames), "'");
      case FieldType::CPPTYPE_MESSAGE:
        return "{}";
      default:
        return absl::StrCat(Below(10));
    }
  }

  void ChangeField(Message& part) {
    const google::protobuf::Descriptor& type = *part.GetDescriptor();
    if (type.field_count() == 0) return;
    const FieldType* const field = type.field(static_cast<int>(Below(type.field_count())));
    const google::protobuf::Reflection& mirror = *part.GetReflection();
    const int count = field->is_repeated() ? mirror.FieldSize(part, field) : 0;
    const int entry = count == 0 ? 0 : static_cast<int>(Below(count));
    if (OneIn(6))
      return count > 0 ? mirror.RemoveLast(&part, field) : mirror.ClearField(&part, field);
    if (field->type() == FieldType::TYPE_BYTES) {
      std::string bytes = mirror.GetString(part, field);
      OneIn(2) && bytes.size() >= sizeof(int32_t) ? ChangeIndex(bytes) : ChangeBytes(bytes, 1);
      return mirror.SetString(&part, field, bytes);
    }
    if (count > 0 && field->message_type() != nullptr) {
      return mirror.AddMessage(&part, field)
          ->CopyFrom(mirror.GetRepeatedMessage(part, field, entry));
    }
    // This adds to a list.
    google::protobuf::TextFormat::ParseFieldValueFromString(ValueFor(*field), field, &part);
    if (count == 0 || OneIn(4)) return;
    mirror.SwapElements(&part, field, entry, count);
    mirror.RemoveLast(&part, field);
  }

  std::mt19937 random_;
};

}  // namespace

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  std::vector<Call> calls = Decode({reinterpret_cast<const char*>(data), size});
  Mutator(seed).Change(calls);
  return Encode(calls).copy(reinterpret_cast<char*>(data), most);
}

}  // namespace attnd::fuzz
