cmake_minimum_required(VERSION 3.25)
project(nccl-profiler VERSION 0.1.0 LANGUAGES C CXX)

option(NCCL_PROFILER_TESTS "Build the tests, the benchmarks and the GPU stand-in" OFF)
option(NCCL_PROFILER_WERROR "Treat compiler warnings as errors" OFF)
set(NCCL_PROFILER_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined or thread")

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

if(NCCL_PROFILER_SANITIZE)
  add_compile_options(-fsanitize=${NCCL_PROFILER_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -g1)
  add_link_options(-fsanitize=${NCCL_PROFILER_SANITIZE})
endif()

include(scripts/cmake/dependencies.cmake)

# Designated initialisers leave members at their defaults on purpose.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers $<$<BOOL:${NCCL_PROFILER_WERROR}>:-Werror>)
include_directories(${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)

add_subdirectory(core)
add_subdirectory(plugin)
if(NCCL_PROFILER_TESTS)
  add_subdirectory(test)
endif()
include(scripts/cmake/install.cmake OPTIONAL)
