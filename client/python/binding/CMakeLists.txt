find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h REQUIRED)

add_library(attnd_python MODULE calls.cc convert.cc module.cc)
target_compile_definitions(attnd_python PRIVATE Py_LIMITED_API=0x030b0000)
target_include_directories(attnd_python SYSTEM PRIVATE ${DLPACK_INCLUDE_DIR})
target_link_libraries(attnd_python PRIVATE attnd_client_core attnd_messages Python3::Module)
# It exports only its entry point, so that it cannot clash with another module's protobuf.
target_link_options(attnd_python PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(attnd_python PROPERTIES
  CXX_VISIBILITY_PRESET hidden PREFIX "" OUTPUT_NAME _core SUFFIX .abi3.so
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/../src/attnd)
