# The NVIDIA module's tests that need no GPU.
find_package(CUDAToolkit REQUIRED)
list(JOIN ATTND_TILE_BUILT "," built)
add_executable(cuda_choice_test choice/choice_test.cc)
target_link_libraries(cuda_choice_test
  PRIVATE attnd_api CUDA::toolkit GTest::gmock GTest::gtest_main ${CMAKE_DL_LIBS})
target_compile_definitions(cuda_choice_test
  PRIVATE ATTND_CUDA_MODULE="$<TARGET_FILE:attnd_cuda>" ATTND_TILE_BUILT="${built}")
target_compile_options(cuda_choice_test PRIVATE -O0)
# It names the module by its path in this build, so it stays out of bin/ and of bundles.
set_target_properties(cuda_choice_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
add_dependencies(cuda_choice_test attnd_cuda)
add_test(NAME cuda_choice_test COMMAND cuda_choice_test --gtest_brief=1)

if(TARGET attnd_cupti)
  add_library(fake_cupti SHARED counters/fake_cupti.cc)
  target_include_directories(fake_cupti SYSTEM PRIVATE ${ATTND_CUPTI_INCLUDE})
  target_link_libraries(fake_cupti PRIVATE CUDA::toolkit)
  add_executable(cuda_counters_test counters/counters_test.cc)
  target_link_libraries(cuda_counters_test
    PRIVATE attnd_cupti fake_cupti GTest::gmock GTest::gtest_main)
  target_compile_definitions(cuda_counters_test PRIVATE ATTND_FAKE_CUPTI="$<TARGET_FILE:fake_cupti>")
  # Earlier releases do not know all of Blackwell.
  if(TARGET CUDA::cupti AND CUDAToolkit_VERSION VERSION_GREATER_EQUAL 13.0)
    target_compile_definitions(cuda_counters_test PRIVATE ATTND_REAL_CUPTI="$<TARGET_FILE:CUDA::cupti>")
  endif()
  target_compile_options(cuda_counters_test PRIVATE -O0)
  set_target_properties(cuda_counters_test fake_cupti PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR} LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  add_test(NAME cuda_counters_test COMMAND cuda_counters_test --gtest_brief=1)
endif()

if(ATTND_TILE_BUILT)
  cmake_path(GET ATTND_TILE_NVCC PARENT_PATH tools)
  add_test(NAME cuda_machine_code_test COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/machine_code.sh
    ${tools} $<TARGET_FILE:attnd_cuda> ${PROJECT_BINARY_DIR}/kernels/tile ${ATTND_TILE_BUILT})
endif()
