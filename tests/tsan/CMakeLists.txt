# Only the TSan build compiles this. The others list it, so that it is linted.
add_library(attnd_tsan OBJECT annotations.cc)
target_link_libraries(attnd_tsan PRIVATE absl::synchronization gRPC::grpc ${CMAKE_DL_LIBS})

if(ATTND_SANITIZE STREQUAL "tsan")
  foreach(program attnctl attnd attnd_faulty cache_test channel_test client_test conformance_test
      faults_test service_test unit_test)
    target_link_libraries(${program} PRIVATE attnd_tsan)
  endforeach()
endif()
