execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(nanobind CONFIG QUIET)
if(NOT nanobind_FOUND)
  message(FATAL_ERROR "Sessile needs nanobind to build:\n"
    "  ${Python_EXECUTABLE} -m pip install nanobind\n")
endif()

file(GLOB binding_sources CONFIGURE_DEPENDS python/bindings/*.cpp)
nanobind_add_module(_native NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE NOSTRIP STABLE_ABI
  ${binding_sources})
target_link_libraries(_native PRIVATE sessile_compiler)

# A process that also loads another LLVM, as PoCL and Mesa do, crashes if ours is visible.
set(exports "${PROJECT_SOURCE_DIR}/cmake/exports.map")
target_link_options(_native PRIVATE "LINKER:--exclude-libs,ALL" "LINKER:--version-script=${exports}"
  "LINKER:--gc-sections" "LINKER:--as-needed")
set_target_properties(_native PROPERTIES LINK_DEPENDS "${exports}")

if(SKBUILD)
  install(TARGETS _native LIBRARY DESTINATION sessile)
  include(cmake/notices.cmake)
else()
  set_target_properties(_native PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_SOURCE_DIR}/python/sessile")
endif()
