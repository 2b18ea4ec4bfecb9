#pragma once

#include <cstdint>
#include <string>

namespace sessile::runtime::cuda {

/// Its parameters are the buffers, the scalars and, if it may fault, where to report that and the
/// launch's number. Each has eight bytes.
struct Kernel {
  std::string name;
  /// CUDA C++ until it is compiled, then a cubin.
  std::string code;
  int threads = 1;
  int64_t shared_bytes = 0;
  bool may_fault = false;
};

}  // namespace sessile::runtime::cuda
