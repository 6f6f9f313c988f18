cmake_minimum_required(VERSION 3.18...3.31)
project(tokenmill LANGUAGES CXX)

if(MSVC)
  message(FATAL_ERROR "tokenmill's kernels need GCC or Clang. On Windows, use WSL.")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

option(TOKENMILL_COMPARE_KERNELS "Build tests/native/compare_kernels" OFF)
set(TOKENMILL_SANITIZE "" CACHE STRING "As for -fsanitize, such as address,undefined")
find_package(Threads REQUIRED)

if(TOKENMILL_SANITIZE)
  add_compile_options(-fsanitize=${TOKENMILL_SANITIZE} -fno-sanitize-recover=all -O1 -g1)
  add_link_options(-fsanitize=${TOKENMILL_SANITIZE})
endif()

# Exactness needs every fused multiply-add to be one that the source asks for.
set(COMMON_FLAGS -ffp-contract=off -fno-math-errno -Wall -Wextra)

add_library(runtime STATIC
  native/ops/attention.cpp
  native/ops/collectives.cpp
  native/ops/experts.cpp
  native/ops/grouped_linear.cpp
  native/ops/linear.cpp
  native/ops/recurrent.cpp
  native/ops/router.cpp
  native/ops/rows.cpp
  native/ops/sparse.cpp
  native/ops/streams.cpp
  native/runtime/batch.cpp
  native/runtime/bit_shuffle.cpp
  native/runtime/communicator.cpp
  native/runtime/device.cpp
  native/runtime/executable.cpp
  native/runtime/expert_pager.cpp
  native/runtime/instruction.cpp
  native/runtime/mapped_file.cpp
  native/runtime/matrix.cpp
  native/runtime/memory.cpp
  native/runtime/program.cpp
  native/runtime/records.cpp
  native/runtime/sampler.cpp
  native/runtime/state.cpp
  native/runtime/thread_pool.cpp
  native/runtime/weights.cpp)
target_compile_options(runtime PUBLIC ${COMMON_FLAGS})
target_include_directories(runtime PUBLIC native)
target_link_libraries(runtime PUBLIC Threads::Threads)

function(add_kernels isa vector_bytes)
  add_library(kernels_${isa} OBJECT native/kernels/kernels.cpp)
  target_include_directories(kernels_${isa} PRIVATE native)
  target_compile_definitions(kernels_${isa} PRIVATE
    TOKENMILL_ISA=${isa} TOKENMILL_VECTOR_BYTES=${vector_bytes})
  # GCC 12 warns about the undefined vectors inside its own intrinsics.
  target_compile_options(kernels_${isa} PRIVATE ${COMMON_FLAGS} ${ARGN}
    "$<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized;-Wno-maybe-uninitialized>")
  target_sources(runtime PRIVATE $<TARGET_OBJECTS:kernels_${isa}>)
endfunction()

add_kernels(portable 16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(AVX2_FLAGS -mavx2 -mfma -mf16c)
  set(AVX512_FLAGS ${AVX2_FLAGS} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernels(avx2 32 ${AVX2_FLAGS})
  add_kernels(avx_vnni 32 ${AVX2_FLAGS} -mavxvnni)
  add_kernels(avx512 64 ${AVX512_FLAGS})
  add_kernels(avx512_vnni 64 ${AVX512_FLAGS} -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon_dot 16 -march=armv8.2-a+dotprod -DTOKENMILL_NEON)
endif()

if(SKBUILD)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS native/bindings/module.cpp)
  target_link_libraries(_native PRIVATE runtime)
  install(TARGETS _native LIBRARY DESTINATION tokenmill/native)
endif()

if(TOKENMILL_COMPARE_KERNELS)
  add_executable(compare_kernels tests/native/compare_kernels.cpp)
  target_link_libraries(compare_kernels PRIVATE runtime)
endif()
