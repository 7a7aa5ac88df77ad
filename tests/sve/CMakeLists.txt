# scripts/test-arm runs the tests that have the label `arm`.

# It needs no gRPC, so that it is quick to cross-build.
add_executable(sve_test sve_test.cc ../unit/cpu/micro_kernels_test.cc)
target_link_libraries(sve_test PRIVATE attnd_cpu attnd_reference attnd_scheduler GTest::gtest_main)
target_compile_options(sve_test PRIVATE -O1)
# qemu's `max` has every vector length.
string(REPLACE "-cpu;a64fx" "-cpu;max" emulator "${CMAKE_CROSSCOMPILING_EMULATOR}")
add_test(NAME sve_test COMMAND ${emulator} $<TARGET_FILE:sve_test> --gtest_brief=1)

add_test(NAME sve_machine_code_test COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/machine_code.sh
  ${CMAKE_OBJDUMP} $<TARGET_OBJECTS:attnd_cpu> COMMAND_EXPAND_LISTS)
add_test(NAME sdot_loops_test COMMAND python3 ${CMAKE_CURRENT_SOURCE_DIR}/sdot_loops.py
  --objdump ${CMAKE_OBJDUMP} $<TARGET_FILE:attnd_cpu>)
set_tests_properties(sve_test sve_machine_code_test sdot_loops_test PROPERTIES LABELS arm)
