#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace sessile::runtime::opencl {

/// OpenCL promises 1 KiB for a kernel's parameters.
inline constexpr size_t kMostParameters = 128;
/// A table, and the two for faults, take the other places.
inline constexpr size_t kMostObjectsBesideTable = kMostParameters - 3;

/// Its parameters are each buffer's memory object, each buffer's offset in bytes, the scalars and,
/// if it may fault, where to report that and the launch's number. Each has eight bytes.
///
/// If those are too many, one memory object holds the offsets and scalars as a table. After the
/// table lie copies of the buffers whose own objects still do not fit.
struct Kernel {
  std::string name;
  /// OpenCL C, without the prelude that all kernels share.
  std::string source;
  int threads = 1;
  int64_t local_bytes = 0;
  bool may_fault = false;
  bool has_table = false;
  std::vector<bool> is_written;  ///< By buffer.
};

}  // namespace sessile::runtime::opencl
