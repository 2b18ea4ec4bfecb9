# Cached machine code is valid only for the sources that generated it.
file(GLOB generator_sources CONFIGURE_DEPENDS
  src/backend/cpu/codegen/* src/base/literal.* src/base/operation.* src/loop/builder.*
  src/loop/function.* src/runtime/host/device.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${generator_sources})
set(generator_digest "")
foreach(source IN LISTS generator_sources)
  file(SHA256 "${source}" source_digest)
  string(SHA256 generator_digest "${generator_digest}${source_digest}")
endforeach()
set_source_files_properties(src/backend/cpu/codegen/compiler.cpp PROPERTIES
  COMPILE_DEFINITIONS "SESSILE_GENERATOR_DIGEST=\"${generator_digest}\"")
