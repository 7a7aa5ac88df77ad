find_package(GTest CONFIG REQUIRED)

# One copy of the server and the client for all suites, which keeps the bundle small. It is linked
# first, so nothing more is taken from the archives that it is made of. cpu is last, or an inline
# function that it compiled for AVX-512 could stand in for the others'.
add_library(attnd_tested SHARED)
foreach(part api client engine proto reference rpc scheduler store telemetry cpu)
  target_sources(attnd_tested PRIVATE $<TARGET_OBJECTS:attnd_${part}>)
  target_link_libraries(attnd_tested PRIVATE attnd_${part})
endforeach()
set_target_properties(attnd_tested PROPERTIES LINKER_LANGUAGE CXX)

add_library(attnd_test_support STATIC support/certificates.cc support/process.cc support/samples.cc)
target_link_libraries(attnd_test_support
  PUBLIC attnd_client attnd_reference attnd_rpc GTest::gmock GTest::gtest_main PRIVATE OpenSSL::Crypto)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_library(attnd_x86_model STATIC conformance/x86_model.cc)
  target_link_libraries(attnd_x86_model PRIVATE attnd_api)
  target_compile_options(attnd_x86_model PRIVATE -mavx2 -mfma -mf16c -O2 -ffp-contract=fast -Wno-psabi)
  target_link_libraries(attnd_test_support INTERFACE attnd_x86_model)

  # It lies outside bin/, so it is never bundled.
  add_executable(attnd_modelled conformance/modelled_server.cc $<TARGET_OBJECTS:attnd>)
  target_link_libraries(attnd_modelled PRIVATE $<TARGET_PROPERTY:attnd,LINK_LIBRARIES> attnd_x86_model)
  add_dependencies(attnd_modelled attnd)
  set_target_properties(attnd_modelled PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
endif()

# Each suite is one binary and one CTest test, so that it starts its devices and server once.
function(attnd_test name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE attnd_tested attnd_test_support)
  # Test bodies are long and run once. Optimising them would double the build's time.
  target_compile_options(${name} PRIVATE ${ATTND_TEST_OPTIMISATION})
  add_dependencies(${name} attnd attnctl attnd_modules)
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1)
  set_tests_properties(${name} PROPERTIES TIMEOUT 900)
endfunction()

attnd_test(unit_test unit/client_test.cc unit/cpu_test.cc unit/split_k_test.cc
  unit/cpu_counters_test.cc unit/homes_test.cc unit/memory_test.cc
  unit/call_order_test.cc unit/error_bounds_test.cc unit/pieces_test.cc unit/spin_test.cc
  unit/decode_queue_test.cc unit/turn_queue_test.cc unit/workspace_test.cc
  unit/micro_kernels_test.cc unit/projection_plan_test.cc unit/scheduler_test.cc)
target_link_libraries(unit_test PRIVATE attnd_cpu)

attnd_test(conformance_test
  conformance/callers.cc conformance/coarse_test.cc conformance/device_test.cc conformance/fixture.cc
  conformance/known_answers_test.cc conformance/large_heads_test.cc conformance/layer_test.cc
  conformance/pages_test.cc conformance/projection_test.cc conformance/random_test.cc
  conformance/remote.cc conformance/shared_keys_test.cc conformance/step_route.cc)

attnd_test(service_test
  service/engine_test.cc service/malformed_test.cc service/server_test.cc)
target_link_libraries(service_test PRIVATE attnd_health_proto)

attnd_test(client_test
  client/attnctl_test.cc client/failure_test.cc client/fixture.cc client/proxy.cc
  client/region_test.cc client/servers_test.cc client/sharding_test.cc client/state_test.cc
  client/process_test.cc client/tune_test.cc)
target_link_libraries(client_test PRIVATE attnd_cli)

attnd_test(cache_test
  service/batching_test.cc service/caller.cc service/malformed_state_test.cc service/pages_test.cc
  service/property_test.cc service/regions_test.cc service/rig.cc service/sequences_test.cc
  service/auth_test.cc service/draining_test.cc service/identities_test.cc service/limits_test.cc
  service/fused_test.cc service/projection_test.cc service/traffic_test.cc
  service/fairness_test.cc service/http2_peer.cc service/neighbours_test.cc)

add_subdirectory(faults)
add_subdirectory(fuzz EXCLUDE_FROM_ALL)
add_subdirectory(harness)
add_subdirectory(tsan EXCLUDE_FROM_ALL)

if(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  add_subdirectory(arm)
endif()

if(ATTND_HAS_HIP)
  execute_process(COMMAND ${ATTND_HIP_CLANG} -print-prog-name=llvm-objdump
    OUTPUT_VARIABLE objdump OUTPUT_STRIP_TRAILING_WHITESPACE)
  cmake_path(GET objdump PARENT_PATH llvm_tools)
  add_test(NAME gfx942_test COMMAND python3
    ${CMAKE_CURRENT_SOURCE_DIR}/code_objects/gfx942.py $<TARGET_FILE:attnd_hip> "${llvm_tools}")
endif()

if(TARGET attnd_cuda)
  add_subdirectory(cuda)
endif()

if(NOT CMAKE_CROSSCOMPILING)
  add_test(NAME manual_test COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/service/manual.sh $<TARGET_FILE:attnd>)
endif()

add_test(NAME package_test COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/package/run.sh ${PROJECT_BINARY_DIR})
