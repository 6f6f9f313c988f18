cmake_minimum_required(VERSION 3.18...3.31)
project(tokenmill LANGUAGES CXX)

if(MSVC)
  message(FATAL_ERROR "tokenmill's kernels need GCC 11 or Clang 15, or later. On Windows, use WSL.")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

option(TOKENMILL_COMPARE_KERNELS "Build tests/native/compare_kernels in place of the extension" OFF)
find_package(Threads REQUIRED)

set(CORE_SOURCES
  native/runtime/attention.cpp
  native/runtime/device.cpp
  native/runtime/linear.cpp
  native/runtime/matrix.cpp
  native/runtime/program.cpp
  native/runtime/program_matrices.cpp
  native/runtime/program_rows.cpp
  native/runtime/program_state.cpp
  native/runtime/sampler.cpp
  native/runtime/thread_pool.cpp)
if(TOKENMILL_COMPARE_KERNELS)
  set(PRODUCT compare_kernels)
  add_executable(compare_kernels tests/native/compare_kernels.cpp ${CORE_SOURCES})
else()
  set(PRODUCT _native)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS
    ${CORE_SOURCES}
    native/bindings/module.cpp)
  install(TARGETS _native LIBRARY DESTINATION tokenmill/native)
endif()

# Exactness needs every fused multiply-add to be one that the source asks for.
set(COMMON_FLAGS -ffp-contract=off -fno-math-errno -Wall -Wextra)
target_compile_options(${PRODUCT} PRIVATE ${COMMON_FLAGS})
target_include_directories(${PRODUCT} PRIVATE native)
target_link_libraries(${PRODUCT} PRIVATE Threads::Threads)

function(add_kernels isa vector_bytes)
  add_library(kernels_${isa} OBJECT native/kernels/kernels.cpp)
  target_include_directories(kernels_${isa} PRIVATE native)
  target_compile_definitions(kernels_${isa} PRIVATE
    TOKENMILL_ISA=${isa} TOKENMILL_VECTOR_BYTES=${vector_bytes})
  # GCC 12 warns about the undefined vectors inside its own intrinsics.
  target_compile_options(kernels_${isa} PRIVATE ${COMMON_FLAGS} ${ARGN}
    "$<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized;-Wno-maybe-uninitialized>")
  target_link_libraries(${PRODUCT} PRIVATE kernels_${isa})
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
