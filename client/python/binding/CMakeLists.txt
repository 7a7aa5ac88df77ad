find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h REQUIRED)

# The package's messages. A wheel's build must leave the checkout alone.
set(package ${CMAKE_CURRENT_SOURCE_DIR}/../src)
if(ATTND_WHEEL)
  set(package ${CMAKE_CURRENT_BINARY_DIR})
endif()
set(api ${PROJECT_SOURCE_DIR}/proto/attnd/v1/attnd.proto)
set(messages ${package}/attnd/v1/attnd_pb2.py ${package}/attnd/v1/attnd_pb2.pyi)
add_custom_command(OUTPUT ${messages} DEPENDS ${api}
  COMMAND protobuf::protoc -I ${PROJECT_SOURCE_DIR}/proto --python_out=${package} --pyi_out=${package} ${api})
add_custom_target(attnd_python_messages DEPENDS ${messages})

add_library(attnd_python MODULE calls.cc convert.cc module.cc)
target_compile_definitions(attnd_python PRIVATE Py_LIMITED_API=0x030b0000)
target_include_directories(attnd_python SYSTEM PRIVATE ${DLPACK_INCLUDE_DIR})
target_link_libraries(attnd_python PRIVATE attnd_client_core attnd_messages Python3::Module)
# It exports only its entry point, so that it cannot clash with another module's protobuf.
target_link_options(attnd_python PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(attnd_python PROPERTIES
  CXX_VISIBILITY_PRESET hidden PREFIX "" OUTPUT_NAME _core SUFFIX .abi3.so
  LIBRARY_OUTPUT_DIRECTORY ${package}/attnd)
add_dependencies(attnd_python attnd_python_messages)

install(FILES ${messages} DESTINATION v1 COMPONENT python EXCLUDE_FROM_ALL)
install(TARGETS attnd_python LIBRARY DESTINATION . COMPONENT python EXCLUDE_FROM_ALL)
