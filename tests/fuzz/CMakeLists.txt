# Only the build of scripts/fuzz links these. The others list them, so that they are linted.
add_library(attnd_fuzz STATIC device.cc target.cc)
target_link_libraries(attnd_fuzz PUBLIC attnd_cpu attnd_rpc)

function(attnd_fuzzer name)
  add_executable(${name}_fuzzer ${name}_fuzzer.cc ${ARGN})
  target_link_libraries(${name}_fuzzer PRIVATE attnd_fuzz)
  target_link_options(${name}_fuzzer PRIVATE -fsanitize=fuzzer)
endfunction()

attnd_fuzzer(config)
attnd_fuzzer(request calls.cc local_server.cc mutator.cc request_seeds.cc)
attnd_fuzzer(safetensors)
attnd_fuzzer(store)
attnd_fuzzer(tuning)

target_link_libraries(config_fuzzer PRIVATE CLI11::CLI11)
target_link_libraries(request_fuzzer PRIVATE ZLIB::ZLIB)
target_link_libraries(safetensors_fuzzer PRIVATE absl::str_format nlohmann_json::nlohmann_json)
target_include_directories(safetensors_fuzzer PRIVATE ${PROJECT_SOURCE_DIR}/client/cpp/include)
target_link_libraries(tuning_fuzzer PRIVATE attnd_reference)

if(ATTND_SANITIZE STREQUAL "fuzz")
  target_sources(config_fuzzer PRIVATE ${PROJECT_SOURCE_DIR}/server/options.cc)
  # The rest of the client is not built.
  foreach(source cli/io/attend_file.cc cli/io/output_file.cc cli/io/safetensors.cc cpp/tensor.cc)
    target_sources(safetensors_fuzzer PRIVATE ${PROJECT_SOURCE_DIR}/client/${source})
  endforeach()
endif()
