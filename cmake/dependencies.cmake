find_package(Threads REQUIRED)

# Libraries that are compiled in from their headers, and so are not needed at run time.
add_library(sessile_headers INTERFACE)
target_compile_definitions(sessile_headers INTERFACE XXH_INLINE_ALL)
function(sessile_use_headers name header package)
  find_path(SESSILE_${name}_INCLUDE ${header})
  sessile_require(SESSILE_${name}_INCLUDE "<${header}>" ${package})
  target_include_directories(sessile_headers SYSTEM INTERFACE "${SESSILE_${name}_INCLUDE}")
endfunction()
sessile_use_headers(FMT fmt/core.h libfmt-dev)
sessile_use_headers(XXHASH xxhash.h libxxhash-dev)
if(NOT SESSILE_COMPILER)
  sessile_stop_if_missing()
  return()
endif()
sessile_use_headers(JSON nlohmann/json.hpp nlohmann-json3-dev)
sessile_use_headers(PROTOZERO protozero/pbf_reader.hpp libprotozero-dev)

function(sessile_check_llvm usable program)
  execute_process(COMMAND "${program}" --version OUTPUT_VARIABLE version ERROR_QUIET)
  execute_process(COMMAND "${program}" --includedir OUTPUT_VARIABLE include ERROR_QUIET
    OUTPUT_STRIP_TRAILING_WHITESPACE)
  if(version VERSION_LESS 19 OR NOT EXISTS "${include}/llvm-c/Core.h")
    set(${usable} FALSE PARENT_SCOPE)
  endif()
endfunction()
find_program(SESSILE_LLVM_CONFIG
  NAMES llvm-config-22 llvm-config-21 llvm-config-20 llvm-config-19 llvm-config
  VALIDATOR sessile_check_llvm DOC "The llvm-config of the LLVM to build with")
sessile_require(SESSILE_LLVM_CONFIG "LLVM 19 or newer" llvm-22-dev)

if(SESSILE_STATIC_LLVM)
  find_library(SESSILE_ZSTD libzstd.a)
  sessile_require(SESSILE_ZSTD "zstd" libzstd-dev)
  find_library(SESSILE_ZLIB z)
  sessile_require(SESSILE_ZLIB "zlib" zlib1g-dev)
endif()

if(SESSILE_PYTHON)
  find_package(Python 3.11 QUIET COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
  sessile_require(Python_FOUND "Python 3.11 or newer with its headers" python3-dev)
endif()

if(SESSILE_TESTS)
  find_package(GTest CONFIG QUIET)
  sessile_require(GTest_FOUND "GoogleTest" "libgtest-dev libgmock-dev")
endif()

sessile_stop_if_missing()

function(sessile_ask_llvm result)
  execute_process(COMMAND "${SESSILE_LLVM_CONFIG}" ${ARGN} OUTPUT_VARIABLE answer
    COMMAND_ERROR_IS_FATAL ANY)
  separate_arguments(answer UNIX_COMMAND "${answer}")
  set(${result} ${answer} PARENT_SCOPE)
endfunction()

add_library(sessile_llvm INTERFACE)
sessile_ask_llvm(llvm_include --includedir)
target_include_directories(sessile_llvm SYSTEM INTERFACE ${llvm_include})
if(SESSILE_STATIC_LLVM)
  sessile_ask_llvm(llvm_libraries --link-static --libfiles passes x86 aarch64)
  list(APPEND llvm_libraries "${SESSILE_ZSTD}" "${SESSILE_ZLIB}")
else()
  sessile_ask_llvm(llvm_libraries --link-shared --libfiles)
endif()
target_link_libraries(sessile_llvm INTERFACE ${llvm_libraries})
