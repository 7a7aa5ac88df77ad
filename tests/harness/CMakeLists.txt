# The AMD module's own sources, compiled for this CPU against the stand-ins in hip/.
include(CheckCXXSourceRuns)
set(CMAKE_REQUIRED_FLAGS -march=x86-64-v3)
check_cxx_source_runs([[
  int main() { return _Float16(0) + !(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")); }
]] ATTND_CAN_RUN_HARNESS)
if(NOT ATTND_CAN_RUN_HARNESS)
  message(STATUS "No harness for the AMD kernels: it needs x86-64 with AVX2, and _Float16")
  return()
endif()

set(kernels ${ATTND_HIP_KERNELS} ${ATTND_GPU_KERNELS} faulty_kernels.hip)
# Vectors are read through pointers of other types, and unrolling is for the GPU's sake.
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX
  COMPILE_OPTIONS "-fno-strict-aliasing;-Wno-unknown-pragmas")
add_library(attnd_harness_module OBJECT ${kernels} ${ATTND_HIP_HOST} ${ATTND_GPU_HOST})
# The host code is linted with the modules.
set_target_properties(attnd_harness_module PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
add_library(attnd_harness OBJECT lds.cc memory.cc mfma.cc runtime.cc workgroup.cc)
foreach(target attnd_harness attnd_harness_module)
  target_include_directories(${target} BEFORE PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_compile_definitions(${target} PRIVATE ${ATTND_AMD_HEADERS})
  # Fibers change stacks behind the back of a shadow stack.
  target_compile_options(${target} PRIVATE -march=x86-64-v3 -fcf-protection=none -fvisibility=hidden)
  target_link_libraries(${target} PUBLIC attnd_api absl::synchronization)
endforeach()
target_compile_options(attnd_harness_module PRIVATE -O2)

# It lies outside bin/, so it is never bundled.
add_executable(harness_test harness_test.cc $<TARGET_OBJECTS:conformance_test>)
target_link_libraries(harness_test PRIVATE attnd_harness attnd_harness_module attnd_test_support)
target_include_directories(harness_test BEFORE PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_options(harness_test PRIVATE -O1)
set_target_properties(harness_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

# These are left to a run by hand. They take most of the time, and the first takes 8 GiB of memory.
set(large OffsetsPast32Bits MillionKeys RandomData.LongSequence LongUncutSum VeryLongInputs
  LargeInEveryPlan ManyItemsAWorker ManyTiles HeadSizes.SeededBatches Paged.BatchInvariantBits
  RandomData.BatchInvariantBits CallsAtOnce ShortRuns)
list(JOIN large "*:*" large)
add_test(NAME harness_test COMMAND harness_test --gtest_brief=1 "--gtest_filter=-*${large}*")
set_tests_properties(harness_test PROPERTIES TIMEOUT 900)
