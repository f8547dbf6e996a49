cmake_minimum_required(VERSION 3.25)
project(swath VERSION 0.1.0 DESCRIPTION "Fused, deterministic attention" LANGUAGES CXX)

option(SWATH_PYTHON "Build the Python extension" OFF)
option(SWATH_TESTS "Build the native tests" OFF)
option(SWATH_LIBFUZZER "Have libFuzzer drive fuzz_test; see tools/sanitize" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The kind of build" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(Threads REQUIRED)
if(SWATH_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  list(APPEND CMAKE_PREFIX_PATH ${Python_SITELIB})
endif()

# Only headers: the driver and NVRTC are loaded at run time. They come from NVIDIA's wheels, or else from a toolkit.
find_path(SWATH_CUDA_INCLUDE_DIR nvrtc.h REQUIRED
  PATHS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda
  PATH_SUFFIXES nvidia/cu13/include include)

# Everything behind the C API. The native tests link it too.
add_library(swath_objects OBJECT)
file(GLOB sources CONFIGURE_DEPENDS src/core/*.cpp src/cache/*.cpp src/quantize/*.cpp src/padding/*.cpp
  src/parallel/*.cpp src/api/*.cpp)
target_sources(swath_objects PRIVATE ${sources})
target_include_directories(swath_objects PUBLIC src include)
target_include_directories(swath_objects SYSTEM PUBLIC ${SWATH_CUDA_INCLUDE_DIR})
target_compile_options(swath_objects PUBLIC -Wall -Wextra -Wno-missing-field-initializers)
target_link_libraries(swath_objects PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
set_source_files_properties(src/api/c_api.cpp PROPERTIES COMPILE_DEFINITIONS SWATH_VERSION="${PROJECT_VERSION}")

file(GLOB parts CONFIGURE_DEPENDS src/jit/CMakeLists.txt src/backends/*/CMakeLists.txt)
foreach(part ${parts})
  cmake_path(GET part PARENT_PATH directory)
  add_subdirectory(${directory})
endforeach()

add_library(swath SHARED)
add_library(swath::swath ALIAS swath)
target_link_libraries(swath PRIVATE swath_objects)
target_link_options(swath PRIVATE LINKER:--no-undefined LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)
target_include_directories(swath INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)

include(cmake/install.cmake)
if(SWATH_PYTHON)
  add_subdirectory(src/bindings)
endif()
if(SWATH_TESTS)
  enable_testing()
  add_subdirectory(tests/native)
  add_subdirectory(tests/simulator)
  add_subdirectory(tests/cudnn_offline)
endif()
