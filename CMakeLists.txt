cmake_minimum_required(VERSION 3.25)
project(sessile LANGUAGES NONE)

option(SESSILE_PYTHON "Build the Python extension" ON)
option(SESSILE_TESTS "Build the C++ tests" OFF)
option(SESSILE_STATIC_LLVM "Link LLVM statically, as a wheel needs" ON)
option(SESSILE_WARNINGS_AS_ERRORS "Stop at the compiler's warnings" OFF)
option(SESSILE_SANITIZE "Check addresses and undefined behaviour at run time" OFF)

include(cmake/require.cmake)
include(cmake/toolchain.cmake)
include(cmake/dependencies.cmake)
include(cmake/generator_digest.cmake)

file(GLOB_RECURSE runtime_sources CONFIGURE_DEPENDS
  src/base/*.cpp src/index/*.cpp src/runtime/*.cpp)
file(GLOB_RECURSE compiler_sources CONFIGURE_DEPENDS src/*.cpp)
list(REMOVE_ITEM compiler_sources ${runtime_sources})

add_library(sessile_runtime STATIC ${runtime_sources} cmake/fmt.cpp)
target_include_directories(sessile_runtime PUBLIC src)
target_link_libraries(sessile_runtime PUBLIC sessile_headers Threads::Threads ${CMAKE_DL_LIBS})

add_library(sessile_compiler STATIC ${compiler_sources})
target_link_libraries(sessile_compiler PUBLIC sessile_runtime sessile_llvm)

if(SESSILE_PYTHON)
  include(cmake/python.cmake)
endif()

if(SESSILE_TESTS)
  file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS tests/cpp/*.cpp)
  add_executable(sessile_tests ${test_sources})
  target_include_directories(sessile_tests PRIVATE tests/cpp)
  set_source_files_properties(tests/cpp/cuda_shim.cpp PROPERTIES
    COMPILE_DEFINITIONS SESSILE_SHIM_FOLDER="${PROJECT_SOURCE_DIR}/tests/cpp/cuda_shim")
  # GoogleTest's macros take twice as long to compile at higher levels.
  target_compile_options(sessile_tests PRIVATE -O1)
  target_link_libraries(sessile_tests PRIVATE sessile_compiler GTest::gmock GTest::gtest_main)

  add_executable(sessile_runtime_alone tests/link/runtime_alone.cpp)
  target_link_libraries(sessile_runtime_alone PRIVATE
    "$<LINK_LIBRARY:WHOLE_ARCHIVE,sessile_runtime>")

  add_library(sessile_cuda_shim MODULE tests/link/cuda_libraries.cpp tests/cpp/cuda_shim.cpp)
  target_include_directories(sessile_cuda_shim PRIVATE tests/cpp)
  target_compile_options(sessile_cuda_shim PRIVATE -O1)
  target_link_libraries(sessile_cuda_shim PRIVATE sessile_compiler)
  add_dependencies(sessile_tests sessile_cuda_shim)
endif()
