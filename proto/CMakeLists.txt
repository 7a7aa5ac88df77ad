set(generated ${CMAKE_CURRENT_BINARY_DIR})
if(CMAKE_CROSSCOMPILING)
  find_program(grpc_plugin grpc_cpp_plugin REQUIRED)
else()
  set(grpc_plugin $<TARGET_FILE:gRPC::grpc_cpp_plugin>)
endif()

# Builds `proto`, a path under `root`, into the library `target`. GRPC adds its service.
function(attnd_proto_library target root proto)
  string(REGEX REPLACE "\\.proto$" "" stem ${generated}/${proto})
  set(outputs ${stem}.pb.h ${stem}.pb.cc)
  set(flags --cpp_out=${generated})
  if(GRPC IN_LIST ARGN)
    list(APPEND outputs ${stem}.grpc.pb.h ${stem}.grpc.pb.cc)
    list(APPEND flags --grpc_out=${generated} --plugin=protoc-gen-grpc=${grpc_plugin})
  endif()
  add_custom_command(
    OUTPUT ${outputs}
    COMMAND protobuf::protoc -I ${root} ${flags} ${root}/${proto}
    DEPENDS ${root}/${proto})
  add_library(${target} STATIC ${outputs})
  # The fuzzers tell generated code by the name of its file.
  set_target_properties(${target} PROPERTIES UNITY_BUILD OFF)
  target_include_directories(${target} SYSTEM PUBLIC $<BUILD_INTERFACE:${generated}>)
  target_link_libraries(${target} PUBLIC protobuf::libprotobuf gRPC::grpc++)
endfunction()

attnd_proto_library(attnd_proto ${CMAKE_CURRENT_SOURCE_DIR} attnd/v1/attnd.proto GRPC)
set_target_properties(attnd_proto PROPERTIES EXPORT_NAME proto)
install(FILES attnd/v1/attnd.proto ${generated}/attnd/v1/attnd.pb.h
              ${generated}/attnd/v1/attnd.grpc.pb.h
        DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/attnd/v1 COMPONENT client)

find_path(GRPC_PROTO_DIR grpc/health/v1/health.proto PATH_SUFFIXES share/grpc-proto
          PATHS ${CMAKE_SYSTEM_PREFIX_PATH} REQUIRED)
attnd_proto_library(attnd_health_proto ${GRPC_PROTO_DIR} grpc/health/v1/health.proto)
attnd_proto_library(attnd_reflection_proto ${GRPC_PROTO_DIR} grpc/reflection/v1alpha/reflection.proto)
