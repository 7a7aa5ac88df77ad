# A copy of the server that finds a module with a faulty device where it looks for the AMD one. Both
# lie outside bin/ and lib/, so they are never bundled.
add_library(attnd_faulty MODULE ../faulty/main.cc)
target_link_libraries(attnd_faulty PRIVATE attnd_cpu)
target_link_options(attnd_faulty PRIVATE LINKER:--exclude-libs,ALL)
target_compile_options(attnd_faulty PRIVATE -O1)
set_target_properties(attnd_faulty PROPERTIES OUTPUT_NAME attnd_hip
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/lib/attnd)
set(copy ${CMAKE_CURRENT_BINARY_DIR}/bin/attnd)
add_custom_command(OUTPUT ${copy} DEPENDS attnd
  COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:attnd> ${copy})
add_custom_target(faulty_server DEPENDS ${copy})
add_dependencies(faulty_server attnd_faulty)

target_sources(cache_test PRIVATE faults_test.cc)
add_dependencies(cache_test faulty_server)
