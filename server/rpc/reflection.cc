#include "server/rpc/reflection.h"

#include <google/protobuf/descriptor.pb.h>

#include "grpc/reflection/v1alpha/reflection.pb.h"
#include "server/rpc/convert/wire.h"
#include "server/rpc/service.h"
#include "server/rpc/small_handler.h"

namespace attnd::rpc {
namespace {

using grpc::reflection::v1alpha::ServerReflectionRequest;
using grpc::reflection::v1alpha::ServerReflectionResponse;

// None of the server's files imports another or has an extension.
ServerReflectionResponse Reflect(const ServerReflectionRequest& request) {
  const auto& pool = *google::protobuf::DescriptorPool::generated_pool();
  ServerReflectionResponse response;
  response.set_valid_host(request.host());
  *response.mutable_original_request() = request;
  const google::protobuf::FileDescriptor* file = nullptr;
  switch (request.message_request_case()) {
    case ServerReflectionRequest::kListServices:
      for (const char* name :
           {kServiceName, "grpc.health.v1.Health", "grpc.reflection.v1alpha.ServerReflection"}) {
        response.mutable_list_services_response()->add_service()->set_name(name);
      }
      return response;
    case ServerReflectionRequest::kAllExtensionNumbersOfType:
      if (pool.FindMessageTypeByName(request.all_extension_numbers_of_type()) == nullptr) break;
      response.mutable_all_extension_numbers_response()->set_base_type_name(
          request.all_extension_numbers_of_type());
      return response;
    case ServerReflectionRequest::kFileByFilename:
      file = pool.FindFileByName(request.file_by_filename());
      break;
    case ServerReflectionRequest::kFileContainingSymbol:
      file = pool.FindFileContainingSymbol(request.file_containing_symbol());
      break;
    default:
      break;
  }
  if (file == nullptr) {
    response.mutable_error_response()->set_error_code(
        static_cast<int>(absl::StatusCode::kNotFound));
    response.mutable_error_response()->set_error_message("the server has no such file or symbol");
    return response;
  }
  google::protobuf::FileDescriptorProto described;
  file->CopyTo(&described);
  response.mutable_file_descriptor_response()->add_file_descriptor_proto(
      described.SerializeAsString());
  return response;
}

class Reflector final : public SmallHandler<ServerReflectionRequest> {
 public:
  Reflector(ServerCall& call, StreamSlots::Slot slot)
      : SmallHandler(call), slot_(std::move(slot)) {}

 private:
  void Answer(const ServerReflectionRequest& request) override {
    call().Respond(Serialize(Reflect(request)));
  }

  const StreamSlots::Slot slot_;
};

}  // namespace

bool Reflection::Serves(const std::string& path) {
  return path == "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo" ||
         path == "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo";
}

absl::StatusOr<Route> Reflection::Open(ServerCall& call) {
  StreamSlots::Slot slot = streams_.Take();
  if (slot == nullptr) {
    return Exhausted("the server keeps at most ", kMostStreams, " reflection streams open");
  }
  return Route{std::make_unique<Reflector>(call, std::move(slot)), CallKind::kStream};
}

}  // namespace attnd::rpc
