#include "tests/fuzz/calls.h"

#include <algorithm>
#include <array>

#include "attnd/v1/attnd.pb.h"
#include "server/rpc/handlers/step_calls.h"
#include "server/rpc/service.h"

namespace attnd::fuzz {
namespace {

namespace pb = google::protobuf;

constexpr size_t kMostCalls = 24;
constexpr size_t kHeaderBytes = 3;
constexpr uint8_t kCancelled = 0x80;
constexpr double kMostTensorBytes = 4096;

const pb::MethodDescriptor& Describe(const Call& call) {
  return *v1::Tensor::descriptor()->file()->service(0)->FindMethodByName(std::string(call.name()));
}

std::unique_ptr<Message> Parse(const pb::Descriptor* type, const std::string& bytes) {
  std::unique_ptr<Message> message(
      pb::MessageFactory::generated_factory()->GetPrototype(type)->New());
  const pb::LogSilencer quiet;  // About strings that are not UTF-8.
  return message->ParseFromString(bytes) ? std::move(message) : nullptr;
}

std::vector<const FieldType*> FieldsSetIn(const Message& message) {
  std::vector<const FieldType*> fields;
  message.GetReflection()->ListFields(message, &fields);
  return fields;
}

double BytesOf(const v1::Tensor& tensor) {
  constexpr std::array kSizes = {0, 4, 2, 2, 1, 1, 1, 4, 8};  // By v1::DataType.
  double bytes = kSizes[static_cast<size_t>(tensor.dtype()) % kSizes.size()];
  for (const int64_t size : tensor.shape()) bytes *= static_cast<double>(size);
  return bytes;
}

}  // namespace

const std::vector<rpc::Method>& Methods() {
  static const std::vector<rpc::Method> methods = [] {
    std::vector<rpc::Method> all = rpc::UnaryMethods();
    all.push_back(rpc::StepStreamMethod());
    return all;
  }();
  return methods;
}

std::string_view Call::name() const { return Methods()[method].name; }

std::unique_ptr<Message> Call::Request() const {
  return Parse(Describe(*this).input_type(), bytes);
}

std::unique_ptr<Message> Call::Response(const std::string& reply) const {
  return Parse(Describe(*this).output_type(), reply);
}

std::vector<Call> Decode(std::string_view input) {
  std::vector<Call> calls;
  while (input.size() >= kHeaderBytes && calls.size() < kMostCalls) {
    const auto byte = [input](size_t index) { return static_cast<uint8_t>(input[index]); };
    const std::string_view bytes = input.substr(kHeaderBytes, byte(1) + 256 * byte(2));
    calls.push_back(
        {byte(0) % kCancelled % Methods().size(), byte(0) >= kCancelled, std::string(bytes)});
    input.remove_prefix(kHeaderBytes + bytes.size());
  }
  return calls;
}

std::string Encode(const std::vector<Call>& calls) {
  std::string input;
  for (const Call& call : calls) {
    const size_t size = call.bytes.size();
    for (const size_t byte : {call.method + (call.cancelled ? kCancelled : 0), size, size / 256}) {
      input += static_cast<char>(byte);
    }
    input += call.bytes;
  }
  return input;
}

std::vector<Message*> PartsOf(Message& message) {
  std::vector<Message*> parts = {&message};
  for (size_t next = 0; next < parts.size(); ++next) {
    Message& part = *parts[next];
    const pb::Reflection& mirror = *part.GetReflection();
    for (const FieldType* field : FieldsSetIn(part)) {
      if (field->message_type() == nullptr) continue;
      if (!field->is_repeated()) parts.push_back(mirror.MutableMessage(&part, field));
      for (int i = 0; field->is_repeated() && i < mirror.FieldSize(part, field); ++i) {
        parts.push_back(mirror.MutableRepeatedMessage(&part, field, i));
      }
    }
  }
  return parts;
}

void ChangeNumbers(Message& message, bool (*picks)(const FieldType&),
                   const std::function<uint64_t(uint64_t)>& change) {
  for (Message* part : PartsOf(message)) {
    const pb::Reflection& mirror = *part->GetReflection();
    for (const FieldType* field : FieldsSetIn(*part)) {
      if (!picks(*field)) continue;
      const bool is_signed = field->type() == FieldType::TYPE_INT64;
      if (!field->is_repeated()) {
        is_signed ? mirror.SetInt64(part, field, change(mirror.GetInt64(*part, field)))
                  : mirror.SetUInt64(part, field, change(mirror.GetUInt64(*part, field)));
      }
      for (int i = 0; field->is_repeated() && i < mirror.FieldSize(*part, field); ++i) {
        is_signed ? mirror.SetRepeatedInt64(part, field, i,
                                            change(mirror.GetRepeatedInt64(*part, field, i)))
                  : mirror.SetRepeatedUInt64(part, field, i,
                                             change(mirror.GetRepeatedUInt64(*part, field, i)));
      }
    }
  }
}

bool IsHandle(const FieldType& field) {
  constexpr std::array<std::string_view, 6> kOthers = {"epoch",      "generation",   "number",
                                                       "request_id", "write_number", "writer"};
  return field.type() == FieldType::TYPE_UINT64 && std::ranges::count(kOthers, field.name()) == 0;
}

bool FitTensors(Message& message) {
  bool fitted = true;
  for (Message* part : PartsOf(message)) {
    auto* const tensor = dynamic_cast<v1::Tensor*>(part);
    if (tensor == nullptr) continue;
    const double bytes = BytesOf(*tensor);
    const int64_t given = tensor->has_slice() ? tensor->slice().size() : std::ssize(tensor->data());
    if (static_cast<double>(given) == bytes) continue;
    fitted = false;
    if (!(bytes >= 0 && bytes <= kMostTensorBytes)) continue;
    if (tensor->has_slice()) {
      tensor->mutable_slice()->set_size(static_cast<int64_t>(bytes));
    } else {
      // An index of 0, and otherwise an ordinary number in every type.
      tensor->mutable_data()->resize(static_cast<size_t>(bytes),
                                     tensor->dtype() >= v1::DATA_TYPE_I32 ? 0 : 0x3c);
    }
  }
  return fitted;
}

}  // namespace attnd::fuzz
