# Most of a file's time to compile goes on headers and templates that its neighbours use too. So each
# target's C++ files are compiled as one, and their private names must differ. CMake keeps apart any
# file that has options of its own, such as an instruction set.
set(CMAKE_UNITY_BUILD ${ATTND_UNITY})
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
if(ATTND_UNITY AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # GCC takes an included source file for a header.
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Wno-subobject-linkage>)
endif()
