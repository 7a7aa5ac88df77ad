find_package(GTest CONFIG REQUIRED)

# One copy of the server and the client for all suites, which keeps the bundle small. It is linked
# first, so nothing more is taken from the archives that it is made of. cpu is last, or an inline
# function that it compiled for AVX-512 could stand in for the others'.
add_library(attnd_tested SHARED)
foreach(part api client_core engine messages proto reference rpc scheduler store telemetry cpu)
  target_sources(attnd_tested PRIVATE $<TARGET_OBJECTS:attnd_${part}>)
  target_link_libraries(attnd_tested PRIVATE attnd_${part})
endforeach()
set_target_properties(attnd_tested PROPERTIES LINKER_LANGUAGE CXX)

attnd_sources(sources support)
add_library(attnd_test_support STATIC ${sources})
target_link_libraries(attnd_test_support
  PUBLIC attnd_client attnd_reference attnd_rpc GTest::gmock GTest::gtest_main PRIVATE OpenSSL::Crypto)

# A server in the test's own process, and a caller that sends it any bytes.
attnd_sources(sources rig)
add_library(attnd_test_rig STATIC ${sources})
target_link_libraries(attnd_test_rig PUBLIC attnd_test_support)
target_compile_options(attnd_test_rig PRIVATE ${ATTND_TEST_OPTIMISATION})

# Builds NAME/main.cc, the server with other devices, as attnd_NAME. It lies outside bin/, so it is
# never bundled.
function(attnd_test_server name)
  add_executable(attnd_${name} ${name}/main.cc)
  target_link_libraries(attnd_${name} PRIVATE attnd_server attnd_cpu ${ARGN})
  target_compile_options(attnd_${name} PRIVATE ${ATTND_TEST_OPTIMISATION})
  set_target_properties(attnd_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
endfunction()

attnd_test_server(faulty)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_library(attnd_x86_model STATIC modelled/x86_model.cc)
  target_link_libraries(attnd_x86_model PRIVATE attnd_api)
  target_compile_options(attnd_x86_model PRIVATE -mavx2 -mfma -mf16c -O2 -ffp-contract=fast -Wno-psabi)
  target_link_libraries(attnd_test_support INTERFACE attnd_x86_model)
  attnd_test_server(modelled attnd_x86_model)
endif()

# Builds the folder NAME, with any further libraries, as NAME_test. Each suite is one binary and one
# CTest test, so that it starts its devices and server once.
function(attnd_test name)
  set(test ${name}_test)
  attnd_sources(sources ${name})
  add_executable(${test} ${sources})
  target_link_libraries(${test} PRIVATE attnd_tested ${ARGN} attnd_test_support)
  # Test bodies are long and run once. Optimising them would double the build's time.
  target_compile_options(${test} PRIVATE ${ATTND_TEST_OPTIMISATION})
  add_dependencies(${test} attnd attnctl attnd_modules)
  add_test(NAME ${test} COMMAND ${test} --gtest_brief=1)
  set_tests_properties(${test} PROPERTIES TIMEOUT 900)
endfunction()

attnd_test(unit attnd_cpu)
attnd_test(conformance)
attnd_test(service attnd_test_rig attnd_health_proto)
attnd_test(client attnd_cli)
attnd_test(cache attnd_test_rig)
attnd_test(channel attnd_test_rig attnd_cli)
attnd_test(faults attnd_test_rig)
add_dependencies(faults_test attnd_faulty)

add_subdirectory(fuzz EXCLUDE_FROM_ALL)
add_subdirectory(harness)
add_subdirectory(tsan EXCLUDE_FROM_ALL)

if(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  add_subdirectory(sve)
endif()

if(ATTND_HAS_HIP)
  execute_process(COMMAND ${ATTND_HIP_CLANG} -print-prog-name=llvm-objdump
    OUTPUT_VARIABLE objdump OUTPUT_STRIP_TRAILING_WHITESPACE)
  cmake_path(GET objdump PARENT_PATH llvm_tools)
  add_test(NAME gfx942_test COMMAND python3
    ${CMAKE_CURRENT_SOURCE_DIR}/gfx942/code_objects.py $<TARGET_FILE:attnd_hip> "${llvm_tools}")
endif()

if(TARGET attnd_cuda)
  add_subdirectory(cuda)
endif()

if(NOT CMAKE_CROSSCOMPILING)
  add_test(NAME manual_test COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/manual/run.sh $<TARGET_FILE:attnd>)
endif()

add_test(NAME package_test COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/package/run.sh ${PROJECT_BINARY_DIR})
