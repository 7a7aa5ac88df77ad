# A program links one library of messages beside it: attnd_messages, or attnd_proto with gRPC's stub.
attnd_sources(sources cpp)
add_library(attnd_client_core STATIC ${sources} $<TARGET_OBJECTS:attnd_dataplane>)
add_dependencies(attnd_client_core attnd_messages)
set_target_properties(attnd_client_core PROPERTIES EXPORT_NAME core OUTPUT_NAME attnd_client)
target_include_directories(attnd_client_core
  PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/cpp/include>)
target_include_directories(attnd_client_core SYSTEM
  PUBLIC $<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/proto> PRIVATE ${nghttp2_INCLUDE_DIRS})
target_compile_features(attnd_client_core PUBLIC cxx_std_20)
target_link_libraries(attnd_client_core
  PUBLIC absl::cord absl::inlined_vector absl::statusor absl::time
  PRIVATE protobuf::libprotobuf OpenSSL::SSL ZLIB::ZLIB ${nghttp2_LINK_LIBRARIES} resolv ${CMAKE_DL_LIBS})

if(ATTND_PYTHON)
  add_subdirectory(python/binding)
endif()

attnd_sources(sources cli/base cli/bench cli/io)
add_library(attnd_cli STATIC ${sources})
target_link_libraries(attnd_cli
  PUBLIC attnd_client_core attnd_messages absl::str_format nlohmann_json::nlohmann_json)

attnd_sources(sources cli/commands)
add_executable(attnctl cli/main.cc ${sources})
target_link_libraries(attnctl PRIVATE attnd_cli absl::synchronization CLI11::CLI11)

install(TARGETS attnctl COMPONENT client)
# The wheel gets the component `python`, and `server` unless that is left out.
install(TARGETS attnctl COMPONENT python EXCLUDE_FROM_ALL)
if(ATTND_WHEEL)
  return()
endif()

add_library(attnd_client INTERFACE)
set_target_properties(attnd_client PROPERTIES EXPORT_NAME client)
target_link_libraries(attnd_client INTERFACE attnd_client_core attnd_proto)

include(CMakePackageConfigHelpers)
write_basic_package_version_file(attnd-config-version.cmake COMPATIBILITY AnyNewerVersion)
set(package ${CMAKE_INSTALL_LIBDIR}/cmake/attnd)
install(TARGETS attnd_client attnd_client_core attnd_proto EXPORT attnd-targets COMPONENT client
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY cpp/include/attnd TYPE INCLUDE COMPONENT client)
install(EXPORT attnd-targets NAMESPACE attnd:: DESTINATION ${package} COMPONENT client)
install(FILES ${PROJECT_SOURCE_DIR}/cmake/attnd-config.cmake
              ${CMAKE_CURRENT_BINARY_DIR}/attnd-config-version.cmake
        DESTINATION ${package} COMPONENT client)
