# The fuzzer of packages. It needs Clang with libFuzzer on x86-64, and run.sh builds and runs it.
cmake_minimum_required(VERSION 3.18...3.31)
project(fuzz_package LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_SYSTEM_PROCESSOR generic)  # It has only the portable kernels.
set(TOKENMILL_SHARED OFF CACHE BOOL "")
set(TOKENMILL_SANITIZE address,undefined CACHE STRING "")
add_subdirectory(../../.. tokenmill EXCLUDE_FROM_ALL)

# The kernels have the sanitizers too, but counting their branches would only slow the search.
foreach(target device runtime library tokenmill_static)
  target_compile_options(${target} PRIVATE
    -fsanitize=fuzzer-no-link -fprofile-instr-generate -fcoverage-mapping)
endforeach()

add_executable(fuzz_package fuzz_package.cpp mutator.cpp other_kernels.cpp
  ../../../native/runtime/x86.cpp)
target_include_directories(fuzz_package PRIVATE ../../../native)
target_compile_options(fuzz_package PRIVATE -O2 -g1 -Wall -Wextra)
target_link_options(fuzz_package PRIVATE
  -fsanitize=fuzzer,${TOKENMILL_SANITIZE} -fprofile-instr-generate)
target_link_libraries(fuzz_package PRIVATE tokenmill::static)
