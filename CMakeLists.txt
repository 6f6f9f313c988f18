cmake_minimum_required(VERSION 3.18...3.31)
project(tokenmill LANGUAGES CXX)

if(MSVC)
  message(FATAL_ERROR "tokenmill's kernels need GCC or Clang. docs/installing.md says how to build.")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

option(TOKENMILL_COMPARE_KERNELS "Build tests/native/compare_kernels" OFF)
option(TOKENMILL_MODEL "Run every x86-64 instruction set on AVX2, in tests/native/model" OFF)
set(TOKENMILL_SANITIZE "" CACHE STRING "As for -fsanitize, such as address,undefined")
find_package(Threads REQUIRED)

if(TOKENMILL_SANITIZE)
  add_compile_options(-fsanitize=${TOKENMILL_SANITIZE} -fno-sanitize-recover=all -O1 -g1)
  add_link_options(-fsanitize=${TOKENMILL_SANITIZE})
  set(SYMBOLS NOSTRIP)  # A sanitizer's report then names the functions.
endif()

# A Mac may build for the other kind of processor.
if(CMAKE_OSX_ARCHITECTURES MATCHES ";")
  message(FATAL_ERROR "Build for one of ${CMAKE_OSX_ARCHITECTURES} at a time, and join with lipo.")
elseif(APPLE AND CMAKE_OSX_ARCHITECTURES)
  set(CMAKE_SYSTEM_PROCESSOR ${CMAKE_OSX_ARCHITECTURES})
endif()

if(MINGW)
  add_link_options(-static)  # Windows has none of the compiler's own libraries.
  # GCC spills AVX vectors with aligned moves, but does not align the stack there (GCC bug 54412).
  add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wa$<COMMA>-muse-unaligned-vector-move>)
endif()

# Exactness needs every fused multiply-add to be one that the source asks for.
set(COMMON_FLAGS -ffp-contract=off -fno-math-errno -Wall -Wextra)

# The kernels, and what it takes to choose and call them.
add_library(device STATIC
  native/runtime/device.cpp
  native/runtime/matrix.cpp
  native/runtime/memory.cpp
  native/runtime/thread_pool.cpp)
target_compile_options(device PUBLIC ${COMMON_FLAGS})
target_include_directories(device PUBLIC native)
target_link_libraries(device PUBLIC Threads::Threads)
if(WIN32)
  target_sources(device PRIVATE native/runtime/platform_windows.cpp)
  target_link_libraries(device PUBLIC ws2_32)
else()
  target_sources(device PRIVATE native/runtime/platform_posix.cpp)
endif()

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
  native/runtime/executable.cpp
  native/runtime/expert_pager.cpp
  native/runtime/instruction.cpp
  native/runtime/mapped_file.cpp
  native/runtime/program.cpp
  native/runtime/records.cpp
  native/runtime/sampler.cpp
  native/runtime/state.cpp
  native/runtime/weights.cpp)
target_link_libraries(runtime PUBLIC device)

# A set compiles the parts of the table that it changes, and shares the rest with the set before.
set(ALL_PARTS integer attention float)
set(DOT_PARTS integer attention)
function(add_kernels isa parts vector_bytes)
  list(TRANSFORM parts REPLACE ".+" "native/kernels/\\0_table.cpp")
  add_library(kernels_${isa} OBJECT ${parts})
  set(flags ${ARGN})
  if(TOKENMILL_MODEL)
    list(FILTER flags EXCLUDE REGEX "^-mavx(512|vnni)")
    list(APPEND flags -O0 -Wno-psabi)
    set_target_properties(kernels_${isa} PROPERTIES UNITY_BUILD ON)  # SIMDe is slow to parse.
    if(NOT isa MATCHES "^(portable|avx2)$")
      target_include_directories(kernels_${isa} PRIVATE tests/native/model)
    endif()
  endif()
  target_include_directories(kernels_${isa} PRIVATE native)
  target_compile_definitions(kernels_${isa} PRIVATE
    TOKENMILL_ISA=${isa} TOKENMILL_VECTOR_BYTES=${vector_bytes})
  # Before 15, Clang evaluates a consteval call in a template before it knows the arguments.
  if(CMAKE_CXX_COMPILER_ID MATCHES "Clang" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 15)
    target_compile_options(kernels_${isa} PRIVATE -Dconsteval=constexpr)
  endif()
  # GCC 12 warns about the undefined vectors inside its own intrinsics.
  target_compile_options(kernels_${isa} PRIVATE ${COMMON_FLAGS} ${flags}
    "$<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized;-Wno-maybe-uninitialized>")
  target_sources(device PRIVATE $<TARGET_OBJECTS:kernels_${isa}>)
endfunction()

# The sources need GCC 11 or Clang 13, which know all of these instructions.
add_kernels(portable "${ALL_PARTS}" 16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(AVX2_FLAGS -mavx2 -mfma -mf16c)
  set(AVX512_FLAGS ${AVX2_FLAGS} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(AVX512_VNNI_FLAGS ${AVX512_FLAGS} -mavx512vnni -DTOKENMILL_VNNI)
  add_kernels(avx2 "${ALL_PARTS}" 32 ${AVX2_FLAGS})
  add_kernels(avx_vnni "${DOT_PARTS}" 32 ${AVX2_FLAGS} -mavxvnni -DTOKENMILL_VNNI)
  add_kernels(avx512 "${ALL_PARTS}" 64 ${AVX512_FLAGS})
  add_kernels(avx512_vnni "${DOT_PARTS}" 64 ${AVX512_VNNI_FLAGS})
  add_kernels(amx amx 64 ${AVX512_VNNI_FLAGS} -mamx-tile -mamx-int8 -mamx-bf16)
  if(TOKENMILL_MODEL)
    target_sources(device PRIVATE tests/native/model/processor.cpp tests/native/model/tiles.cpp)
    set_source_files_properties(tests/native/model/tiles.cpp PROPERTIES COMPILE_OPTIONS "-O2;-mfma")
    add_executable(check_detection tests/native/model/check_detection.cpp)
    target_link_libraries(check_detection PRIVATE device)
  else()
    target_sources(device PRIVATE native/runtime/x86.cpp)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64|ARM64")
  # The build type Emulated optimizes only the kernels that an emulator is to test.
  set(NEON_FLAGS -DTOKENMILL_NEON $<$<CONFIG:Emulated>:-O3>)
  # GCC's first scheduling pass moves loads up until the sums no longer fit the registers.
  list(APPEND NEON_FLAGS $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  add_kernels(neon_dot "${ALL_PARTS}" 16 ${NEON_FLAGS} -march=armv8.2-a+dotprod)
  add_kernels(neon_i8mm i8mm 16 ${NEON_FLAGS} -march=armv8.2-a+dotprod+i8mm)
endif()

if(SKBUILD)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS ${SYMBOLS} native/bindings/module.cpp)
  target_link_libraries(_native PRIVATE runtime)
  install(TARGETS _native LIBRARY DESTINATION tokenmill/native)
endif()

if(NOT SKBUILD_STATE STREQUAL "wheel")
  add_subdirectory(native/library)
endif()

if(TOKENMILL_COMPARE_KERNELS)
  add_executable(compare_kernels tests/native/compare_kernels.cpp tests/native/matrix_cases.cpp)
  target_link_libraries(compare_kernels PRIVATE device)
endif()
