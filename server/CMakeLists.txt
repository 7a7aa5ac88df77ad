attnd_sources(sources scheduler)
add_library(attnd_scheduler STATIC ${sources})
target_link_libraries(attnd_scheduler PUBLIC attnd_api absl::flat_hash_map)

attnd_sources(sources telemetry)
add_library(attnd_telemetry STATIC ${sources})
target_link_libraries(attnd_telemetry
  PUBLIC prometheus-cpp::core spdlog::spdlog absl::statusor PRIVATE civetweb::civetweb)

attnd_sources(sources base store)
add_library(attnd_store STATIC ${sources})
target_link_libraries(attnd_store
  PUBLIC attnd_api absl::btree absl::cord absl::flat_hash_map absl::hash absl::node_hash_map
  PRIVATE absl::random_random spdlog::spdlog ZLIB::ZLIB)

attnd_sources(sources engine)
add_library(attnd_engine STATIC ${sources})
target_link_libraries(attnd_engine PUBLIC attnd_scheduler attnd_store attnd_telemetry
  PRIVATE attnd_cpu attnd_reference ${CMAKE_DL_LIBS})

attnd_sources(sources channel rpc)
add_library(attnd_rpc STATIC ${sources} $<TARGET_OBJECTS:attnd_dataplane>)
target_link_libraries(attnd_rpc PUBLIC attnd_engine attnd_messages OpenSSL::SSL
  PRIVATE attnd_health_proto attnd_reflection_proto absl::random_random CLI11::CLI11
          PkgConfig::nghttp2 ${CMAKE_DL_LIBS})

add_library(attnd_server STATIC options.cc run_server.cc)
target_link_libraries(attnd_server PUBLIC attnd_rpc PRIVATE CLI11::CLI11)

add_executable(attnd main.cc)
target_link_libraries(attnd PRIVATE attnd_server)
install(TARGETS attnd COMPONENT server)
