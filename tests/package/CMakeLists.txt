# A project that uses the installed client library. run.sh builds it.
cmake_minimum_required(VERSION 3.25)
project(example LANGUAGES CXX)

find_package(attnd REQUIRED)
foreach(program decode example)
  add_executable(${program} ${program}.cc)
  target_link_libraries(${program} PRIVATE attnd::client)
endforeach()
