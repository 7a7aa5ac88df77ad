add_library(attnd_client STATIC
  cpp/client.cc cpp/connection.cc cpp/guards.cc cpp/lease.cc cpp/merge.cc cpp/parts.cc cpp/pool.cc
  cpp/project.cc cpp/region.cc cpp/region_socket.cc cpp/secrets.cc cpp/sequence.cc cpp/servers.cc
  cpp/sharded_pool.cc cpp/sharding.cc cpp/split.cc cpp/split_step.cc cpp/step.cc cpp/target.cc
  cpp/fork.cc cpp/raw_stream.cc cpp/tensor.cc cpp/transport.cc cpp/weight.cc cpp/wire.cc)
set_target_properties(attnd_client PROPERTIES EXPORT_NAME client)
target_include_directories(attnd_client PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/cpp>)
target_compile_features(attnd_client PUBLIC cxx_std_20)
target_link_libraries(attnd_client PUBLIC attnd_proto absl::statusor absl::time
  PRIVATE absl::cord absl::random_random ZLIB::ZLIB ${CMAKE_DL_LIBS})

add_library(attnd_cli STATIC
  cli/attend.cc cli/attend_paged.cc cli/bench_decode.cc cli/bench_prefill.cc cli/command.cc
  cli/bench_serve.cc cli/bench_serve_client.cc
  cli/attend_file.cc cli/bench_project.cc cli/plan_project.cc
  cli/decode_cache.cc cli/gpu_buffer.cc cli/measure.cc cli/plan.cc cli/safetensors.cc
  cli/output_file.cc cli/project.cc cli/shared_buffer.cc cli/status.cc cli/tune.cc)
target_link_libraries(attnd_cli PUBLIC attnd_client absl::str_format nlohmann_json::nlohmann_json
  PRIVATE ${CMAKE_DL_LIBS})

add_executable(attnctl cli/main.cc)
target_link_libraries(attnctl PRIVATE attnd_cli absl::synchronization CLI11::CLI11)

include(CMakePackageConfigHelpers)
write_basic_package_version_file(attnd-config-version.cmake COMPATIBILITY AnyNewerVersion)
set(package ${CMAKE_INSTALL_LIBDIR}/cmake/attnd)
install(TARGETS attnctl COMPONENT client)
install(TARGETS attnd_client attnd_proto EXPORT attnd-targets COMPONENT client
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY cpp/attnd TYPE INCLUDE COMPONENT client)
install(EXPORT attnd-targets NAMESPACE attnd:: DESTINATION ${package} COMPONENT client)
install(FILES ${PROJECT_SOURCE_DIR}/cmake/attnd-config.cmake
              ${CMAKE_CURRENT_BINARY_DIR}/attnd-config-version.cmake
        DESTINATION ${package} COMPONENT client)
