# The library that runs saved models from C, and its CMake package.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

file(STRINGS python/sessile/__init__.py version_line REGEX "^__version__")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" sessile_version "${version_line}")

add_library(sessile SHARED src/api/sessile.cpp)
target_include_directories(sessile PUBLIC
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>"
  "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
# Taking in all of the runtime proves that none of it needs the compiler.
target_link_libraries(sessile PRIVATE "$<LINK_LIBRARY:WHOLE_ARCHIVE,sessile_runtime>")
set(library_exports "${PROJECT_SOURCE_DIR}/cmake/library_exports.map")
target_link_options(sessile PRIVATE "LINKER:--version-script=${library_exports}"
  "LINKER:--gc-sections" "LINKER:--no-undefined"
  # It installs a signal handler, which must outlast dlclose.
  "LINKER:-z,nodelete")
set_target_properties(sessile PROPERTIES SOVERSION 1 LINK_DEPENDS "${library_exports}")

write_basic_package_version_file(SessileConfigVersion.cmake VERSION ${sessile_version}
  COMPATIBILITY AnyNewerVersion)
set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/Sessile")
install(TARGETS sessile EXPORT Sessile)
install(DIRECTORY include/sessile TYPE INCLUDE)
install(EXPORT Sessile NAMESPACE Sessile:: FILE SessileConfig.cmake DESTINATION "${package_folder}")
install(FILES "${PROJECT_BINARY_DIR}/SessileConfigVersion.cmake" DESTINATION "${package_folder}")
