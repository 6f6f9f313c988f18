# The short run under the sanitizers, which CI makes. To build quickly, it has only the kernels for
# AVX2, is not optimized, and compiles each target's files together. run.sh builds and runs it.
cmake_minimum_required(VERSION 3.18...3.31)
project(short_run LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
find_package(Threads REQUIRED)

set(native ${CMAKE_CURRENT_SOURCE_DIR}/../../../native)
include_directories(${native} ${native}/include ..)
add_compile_options(-g1 -ffp-contract=off -fno-math-errno)

file(GLOB sources CONFIGURE_DEPENDS
  ${native}/library/*.cpp ${native}/ops/*.cpp ${native}/runtime/*.cpp)
# fuzz_package.cpp has a Memory whose bounds AddressSanitizer can see.
list(FILTER sources EXCLUDE REGEX "/(memory|platform_windows).cpp$")
# This file has a constant of the same name as one in linear.cpp.
set_source_files_properties(${native}/ops/grouped_linear.cpp
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_library(harness OBJECT
  main.cpp ../fuzz/fuzz_package.cpp ../fuzz/mutator.cpp ../fuzz/other_kernels.cpp)
target_compile_options(harness PRIVATE -O1 -Wall -Wextra)

function(add_run name sanitizers)
  set(flags -fsanitize=${sanitizers} -fno-sanitize-recover=all)
  add_library(${name}_kernels OBJECT ${native}/kernels/integer_table.cpp
    ${native}/kernels/attention_table.cpp ${native}/kernels/float_table.cpp)
  target_compile_options(${name}_kernels PRIVATE ${flags} -mavx2 -mfma -mf16c)
  target_compile_definitions(${name}_kernels PRIVATE TOKENMILL_ISA=avx2 TOKENMILL_VECTOR_BYTES=32)

  add_executable(${name} ${sources})
  target_compile_options(${name} PRIVATE ${flags})
  target_compile_definitions(${name} PRIVATE TOKENMILL_WITHOUT_PORTABLE)
  target_link_options(${name} PRIVATE ${flags})
  target_link_libraries(${name} PRIVATE ${name}_kernels harness Threads::Threads)
endfunction()

add_run(address address,undefined)
add_run(thread thread)
