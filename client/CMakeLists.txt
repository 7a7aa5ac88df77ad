attnd_sources(sources cpp)
add_library(attnd_client STATIC ${sources})
set_target_properties(attnd_client PROPERTIES EXPORT_NAME client)
target_include_directories(attnd_client
  PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/cpp/include>)
target_compile_features(attnd_client PUBLIC cxx_std_20)
target_link_libraries(attnd_client PUBLIC attnd_proto absl::statusor absl::time
  PRIVATE absl::cord absl::random_random ZLIB::ZLIB ${CMAKE_DL_LIBS})

attnd_sources(sources cli/base cli/bench cli/io)
add_library(attnd_cli STATIC ${sources})
target_link_libraries(attnd_cli PUBLIC attnd_client absl::str_format nlohmann_json::nlohmann_json
  PRIVATE ${CMAKE_DL_LIBS})

attnd_sources(sources cli/commands)
add_executable(attnctl cli/main.cc ${sources})
target_link_libraries(attnctl PRIVATE attnd_cli absl::synchronization CLI11::CLI11)

include(CMakePackageConfigHelpers)
write_basic_package_version_file(attnd-config-version.cmake COMPATIBILITY AnyNewerVersion)
set(package ${CMAKE_INSTALL_LIBDIR}/cmake/attnd)
install(TARGETS attnctl COMPONENT client)
install(TARGETS attnd_client attnd_proto EXPORT attnd-targets COMPONENT client
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY cpp/include/attnd TYPE INCLUDE COMPONENT client)
install(EXPORT attnd-targets NAMESPACE attnd:: DESTINATION ${package} COMPONENT client)
install(FILES ${PROJECT_SOURCE_DIR}/cmake/attnd-config.cmake
              ${CMAKE_CURRENT_BINARY_DIR}/attnd-config-version.cmake
        DESTINATION ${package} COMPONENT client)
