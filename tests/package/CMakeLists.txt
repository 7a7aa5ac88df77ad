# A project that uses the installed client library. run.sh builds it.
cmake_minimum_required(VERSION 3.25)
project(example LANGUAGES CXX)

find_package(attnd REQUIRED)
add_executable(example example.cc)
target_link_libraries(example PRIVATE attnd::client)
