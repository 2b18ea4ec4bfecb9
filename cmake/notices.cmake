# Puts the licence notices of the libraries that the extension holds into the wheel.

function(sessile_add_notice name)
  foreach(file IN LISTS ARGN)
    if(EXISTS "${file}")
      file(REAL_PATH "${file}" file)
      install(FILES "${file}" DESTINATION "${SKBUILD_METADATA_DIR}/licenses" RENAME "${name}.txt")
      return()
    endif()
  endforeach()
  message(WARNING "The wheel lacks the notice of ${name}. Add it before you distribute the wheel.")
endfunction()

sessile_ask_llvm(llvm_version --version)
string(REGEX MATCH "^[0-9]+" llvm_major "${llvm_version}")
sessile_add_notice(llvm /usr/share/doc/llvm-${llvm_major}-dev/copyright)
sessile_add_notice(fmt /usr/share/doc/libfmt-dev/copyright)
sessile_add_notice(nlohmann-json /usr/share/doc/nlohmann-json3-dev/copyright)
sessile_add_notice(protozero /usr/share/doc/libprotozero-dev/copyright)
sessile_add_notice(xxhash /usr/share/doc/libxxhash-dev/copyright)
sessile_add_notice(zstd /usr/share/doc/libzstd-dev/copyright)
# Debian's notices refer to this text.
sessile_add_notice(Apache-2.0 /usr/share/common-licenses/Apache-2.0)

file(GLOB nanobind_licences "${nanobind_ROOT}/../../nanobind-*.dist-info/licenses/LICENSE")
sessile_add_notice(nanobind ${nanobind_licences})
# nanobind bundles this library, whose notice is the first comment of its header.
file(READ "${nanobind_ROOT}/../ext/robin_map/include/tsl/robin_map.h" header LIMIT 4096)
string(FIND "${header}" "*/" end)
string(SUBSTRING "${header}" 0 ${end} notice)
file(WRITE "${CMAKE_CURRENT_BINARY_DIR}/robin-map.txt" "${notice}*/\n")
sessile_add_notice(robin-map "${CMAKE_CURRENT_BINARY_DIR}/robin-map.txt")
