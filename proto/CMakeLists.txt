set(generated ${CMAKE_CURRENT_BINARY_DIR})

# Builds the messages of `proto`, a path under `root`, into the library `target`.
function(attnd_proto_library target root proto)
  string(REGEX REPLACE "\\.proto$" "" stem ${generated}/${proto})
  add_custom_command(
    OUTPUT ${stem}.pb.h ${stem}.pb.cc
    COMMAND protobuf::protoc -I ${root} --cpp_out=${generated} ${root}/${proto}
    DEPENDS ${root}/${proto})
  add_library(${target} STATIC ${stem}.pb.h ${stem}.pb.cc)
  target_include_directories(${target} SYSTEM PUBLIC ${generated})
  target_link_libraries(${target} PUBLIC protobuf::libprotobuf)
endfunction()

set(CMAKE_UNITY_BUILD OFF)  # The fuzzers tell generated code by the name of its file.

# The server has a transport of its own, so it links only the messages.
attnd_proto_library(attnd_messages ${CMAKE_CURRENT_SOURCE_DIR} attnd/v1/attnd.proto)

if(ATTND_WITH_SERVER)
  find_path(GRPC_PROTO_DIR grpc/health/v1/health.proto PATH_SUFFIXES share/grpc-proto
            PATHS ${CMAKE_SYSTEM_PREFIX_PATH} REQUIRED)
  attnd_proto_library(attnd_health_proto ${GRPC_PROTO_DIR} grpc/health/v1/health.proto)
  attnd_proto_library(attnd_reflection_proto ${GRPC_PROTO_DIR}
    grpc/reflection/v1alpha/reflection.proto)
endif()
if(ATTND_WHEEL)
  return()
endif()

# Clients get the messages and gRPC's stub in one library.
if(CMAKE_CROSSCOMPILING)
  find_program(grpc_plugin grpc_cpp_plugin REQUIRED)
else()
  set(grpc_plugin $<TARGET_FILE:gRPC::grpc_cpp_plugin>)
endif()
set(api ${CMAKE_CURRENT_SOURCE_DIR}/attnd/v1/attnd.proto)
set(stub ${generated}/attnd/v1/attnd.grpc.pb.h ${generated}/attnd/v1/attnd.grpc.pb.cc)
add_custom_command(
  OUTPUT ${stub}
  COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --grpc_out=${generated}
    --plugin=protoc-gen-grpc=${grpc_plugin} ${api}
  DEPENDS ${api})
add_library(attnd_proto STATIC ${stub} $<TARGET_OBJECTS:attnd_messages>)
add_dependencies(attnd_proto attnd_messages)
target_include_directories(attnd_proto SYSTEM PUBLIC $<BUILD_INTERFACE:${generated}>)
target_link_libraries(attnd_proto PUBLIC protobuf::libprotobuf gRPC::grpc++)
set_target_properties(attnd_proto PROPERTIES EXPORT_NAME proto)
install(FILES attnd/v1/attnd.proto ${generated}/attnd/v1/attnd.pb.h
              ${generated}/attnd/v1/attnd.grpc.pb.h
        DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/attnd/v1 COMPONENT client)
