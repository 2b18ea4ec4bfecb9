cmake_minimum_required(VERSION 3.25)
project(sessile LANGUAGES NONE)

option(SESSILE_COMPILER "Build the compiler, and not only the library that runs saved models" ON)
option(SESSILE_PYTHON "Build the Python extension" ON)
option(SESSILE_TESTS "Build the C++ tests" OFF)
option(SESSILE_STATIC_LLVM "Link LLVM statically, as a wheel needs" ON)
option(SESSILE_WARNINGS_AS_ERRORS "Stop at the compiler's warnings" OFF)
set(SESSILE_SANITIZE "" CACHE STRING "The compiler's sanitizers, such as address,undefined")

include(cmake/require.cmake)
include(cmake/toolchain.cmake)
include(cmake/dependencies.cmake)
include(cmake/generator_digest.cmake)

file(GLOB_RECURSE runtime_sources CONFIGURE_DEPENDS
  src/base/*.cpp src/index/*.cpp src/runtime/*.cpp)
file(GLOB_RECURSE compiler_sources CONFIGURE_DEPENDS src/*.cpp)
list(REMOVE_ITEM compiler_sources ${runtime_sources} "${PROJECT_SOURCE_DIR}/src/api/sessile.cpp")

add_library(sessile_runtime STATIC ${runtime_sources} cmake/fmt.cpp)
target_include_directories(sessile_runtime PUBLIC src)
target_link_libraries(sessile_runtime PUBLIC sessile_headers Threads::Threads ${CMAKE_DL_LIBS})

if(NOT SKBUILD AND NOT SESSILE_SANITIZE)
  include(cmake/library.cmake)
  # The tests build it for AArch64, and run it in an emulator.
  add_executable(sessile_run_saved EXCLUDE_FROM_ALL tests/link/run_saved.cpp)
  target_link_libraries(sessile_run_saved PRIVATE sessile)
endif()
if(NOT SESSILE_COMPILER)
  return()
endif()

add_library(sessile_compiler STATIC ${compiler_sources})
target_link_libraries(sessile_compiler PUBLIC sessile_runtime sessile_llvm)

if(SESSILE_PYTHON)
  include(cmake/python.cmake)
endif()

if(SESSILE_SANITIZE MATCHES "fuzzer")
  add_executable(sessile_fuzzer tests/fuzz/main.cpp tests/cpp/support/parsers.cpp)
  target_include_directories(sessile_fuzzer PRIVATE tests/cpp)
  target_link_options(sessile_fuzzer PRIVATE -fsanitize=fuzzer)
  target_link_libraries(sessile_fuzzer PRIVATE sessile_compiler)
endif()

if(SESSILE_TESTS)
  file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS tests/cpp/*.cpp)
  file(GLOB case_sources CONFIGURE_DEPENDS
    tests/cpp/backend/gpu/gpu_*cases.cpp tests/cpp/support/random_*.cpp)
  list(REMOVE_ITEM test_sources ${case_sources})
  add_library(sessile_cases STATIC ${case_sources})
  target_include_directories(sessile_cases PUBLIC tests/cpp)
  target_compile_options(sessile_cases PRIVATE -O1)
  target_link_libraries(sessile_cases PUBLIC sessile_compiler)
  add_executable(sessile_gpu_cases tests/link/write_gpu_cases.cpp)
  target_link_options(sessile_gpu_cases PRIVATE "LINKER:--as-needed")
  target_link_libraries(sessile_gpu_cases PRIVATE sessile_cases)

  add_executable(sessile_tests ${test_sources})
  set_source_files_properties(tests/cpp/backend/gpu/cuda_shim.cpp PROPERTIES
    COMPILE_DEFINITIONS SESSILE_SHIM_FOLDER="${PROJECT_SOURCE_DIR}/tests/cpp/backend/gpu/cuda_shim")
  set_source_files_properties(tests/cpp/frontend/parsers_test.cpp PROPERTIES
    COMPILE_DEFINITIONS SESSILE_CORPUS_FOLDER="${PROJECT_SOURCE_DIR}/tests/fuzz/corpus")
  # GoogleTest's macros take twice as long to compile at higher levels.
  target_compile_options(sessile_tests PRIVATE -O1)
  target_link_libraries(sessile_tests PRIVATE sessile_cases GTest::gmock GTest::gtest_main)

  # So that it is checked in builds without libFuzzer too.
  add_library(sessile_fuzzer_entry OBJECT tests/fuzz/main.cpp)
  target_include_directories(sessile_fuzzer_entry PRIVATE tests/cpp)
  target_link_libraries(sessile_fuzzer_entry PRIVATE sessile_compiler)

  add_library(sessile_cuda_shim MODULE
    tests/link/cuda_libraries.cpp tests/cpp/backend/gpu/cuda_shim.cpp)
  target_include_directories(sessile_cuda_shim PRIVATE tests/cpp)
  target_compile_options(sessile_cuda_shim PRIVATE -O1)
  target_link_libraries(sessile_cuda_shim PRIVATE sessile_compiler)
  add_dependencies(sessile_tests sessile_cuda_shim)
endif()
