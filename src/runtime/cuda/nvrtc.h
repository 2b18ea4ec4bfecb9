#pragma once

#include <string>
#include <vector>

namespace sessile::runtime::cuda {

struct Header {
  std::string name;
  std::string text;
};

struct Compiled {
  std::string cubin;
  /// Includes each kernel's registers and spills.
  std::string log;
};

/// Loads NVRTC, and raises `Error` unless one is installed whose code the driver can load. A copy
/// that the process has already loaded, such as one from a Python package, is the first choice.
std::string nvrtc_version();

/// Any number of threads may compile at once. It needs no GPU.
Compiled compile(const std::string& source, const std::vector<Header>& headers, int architecture);

}  // namespace sessile::runtime::cuda
