cmake_minimum_required(VERSION 3.18...3.31)
project(generate LANGUAGES C)

find_package(tokenmill 1 REQUIRED)
add_executable(generate generate.c)
target_link_libraries(generate PRIVATE tokenmill::tokenmill)
