#pragma once

#include <cstdint>
#include <string>

namespace sessile::runtime::opencl {

/// Its parameters are each buffer's memory object, each buffer's offset in bytes, the scalars and,
/// if it may fault, where to report that and the launch's number. Each has eight bytes.
struct Kernel {
  std::string name;
  /// OpenCL C, without the prelude that all kernels share.
  std::string source;
  int threads = 1;
  int64_t local_bytes = 0;
  bool may_fault = false;
};

}  // namespace sessile::runtime::opencl
