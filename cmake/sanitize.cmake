# The builds of scripts/sanitize and scripts/fuzz, which need Clang. They are made to compile quickly:
# only the kernels are optimised, and for fuzzing not even those.
set(ATTND_SANITIZE "" CACHE STRING "asan (with UBSan), tsan, fuzz, or empty for none")
set(ATTND_TEST_OPTIMISATION -O1)

if(ATTND_SANITIZE)
  set(ATTND_QUICK ON)
  set(ATTND_TEST_OPTIMISATION -O0)
  set(CMAKE_CXX_FLAGS_RELEASE "-O1 -DNDEBUG")
  if(ATTND_SANITIZE STREQUAL "tsan")
    set(sanitizers -fsanitize=thread)
  else()
    set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
    add_compile_definitions(_GLIBCXX_ASSERTIONS)  # ASan cannot see into a vector's spare room.
  endif()
  # Since version 18, Clang names some of Abseil's templates otherwise than Debian's GCC did.
  add_compile_options(${sanitizers} -gline-tables-only -fno-omit-frame-pointer -fclang-abi-compat=17)
  # It also warns of libstdc++'s own stable_sort, and of captures that one branch of a template uses.
  add_compile_options(-Wno-deprecated-declarations -Wno-unused-lambda-capture)
  add_link_options(${sanitizers} -fuse-ld=lld)
endif()

if(ATTND_SANITIZE STREQUAL "fuzz")
  set(CMAKE_CXX_FLAGS_RELEASE "-O0 -DNDEBUG")
  add_compile_options(-fsanitize=fuzzer-no-link
    -fsanitize-coverage-ignorelist=${PROJECT_SOURCE_DIR}/tests/fuzz/uncounted.txt)
endif()
