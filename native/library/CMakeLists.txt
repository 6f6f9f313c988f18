# libtokenmill, as tokenmill::tokenmill (shared) and tokenmill::static. Both are made of the objects
# that the other targets use, so no kernel is compiled twice.
include(CMakePackageConfigHelpers)
set(CMAKE_INSTALL_LIBDIR lib CACHE PATH "Where libraries go, within the prefix")
option(TOKENMILL_SHARED "Build the shared library beside the static one" ON)
set(LIBRARY_VERSION 1)  # Raise it with any change to the header but a new function.

add_library(library OBJECT model.cpp package.cpp sampling.cpp sequence.cpp)
target_include_directories(library PUBLIC ../include)
target_link_libraries(library PUBLIC runtime)

get_target_property(kernel_objects device SOURCES)
list(FILTER kernel_objects INCLUDE REGEX "TARGET_OBJECTS")

# An editable install of the Python package builds the library for the tests, and leaves it out.
set(component COMPONENT library)
if(SKBUILD)
  list(APPEND component EXCLUDE_FROM_ALL)
endif()

function(add_tokenmill name type export_name)
  add_library(${name} ${type} api.cpp $<TARGET_OBJECTS:library> $<TARGET_OBJECTS:runtime>
    $<TARGET_OBJECTS:device> ${kernel_objects})
  add_library(tokenmill::${export_name} ALIAS ${name})
  set_target_properties(${name} PROPERTIES OUTPUT_NAME tokenmill EXPORT_NAME ${export_name}
    SOVERSION ${LIBRARY_VERSION} DEFINE_SYMBOL TOKENMILL_BUILDING_SHARED)
  target_compile_options(${name} PRIVATE ${COMMON_FLAGS})
  target_include_directories(${name} PRIVATE ..
    PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/../include> $<INSTALL_INTERFACE:include>)
  target_link_libraries(${name} PRIVATE $<BUILD_INTERFACE:runtime> Threads::Threads
    $<$<PLATFORM_ID:Windows>:ws2_32>)
  install(TARGETS ${name} EXPORT tokenmill-targets
    LIBRARY ${component} ARCHIVE ${component} RUNTIME ${component})
endfunction()

add_tokenmill(tokenmill_static STATIC static)
if(TOKENMILL_SHARED AND NOT EMSCRIPTEN)
  add_tokenmill(tokenmill SHARED tokenmill)
  # The standard library's templates are visible whatever the preset, and could replace an app's.
  if(APPLE)
    target_link_options(tokenmill PRIVATE "LINKER:-exported_symbol,_tokenmill_*")
  elseif(NOT WIN32)
    target_link_options(tokenmill PRIVATE
      LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
  endif()
endif()

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/tokenmill)
write_basic_package_version_file(tokenmill-config-version.cmake
  VERSION ${LIBRARY_VERSION} COMPATIBILITY SameMajorVersion)
install(FILES ../include/tokenmill.h DESTINATION include ${component})
install(EXPORT tokenmill-targets NAMESPACE tokenmill:: DESTINATION ${package_folder} ${component})
install(FILES tokenmill-config.cmake ${CMAKE_CURRENT_BINARY_DIR}/tokenmill-config-version.cmake
  DESTINATION ${package_folder} ${component})
