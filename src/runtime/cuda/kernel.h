#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "base/element_type.h"

namespace sessile::runtime::cuda {

/// A matrix in one of a kernel's buffers. Distances count elements.
struct StridedMatrix {
  int buffer = -1;
  ElementType type = ElementType::float32;
  int64_t offset = 0;
  /// Whether the columns are contiguous, rather than the rows.
  bool is_transposed = false;
  int64_t line_stride = 0;
  int64_t batch_stride = 0;
};

/// `result = left * right + bias` for each batch, summed in float32. The result is not transposed,
/// and the bias is one row.
struct LibraryProduct {
  int64_t batches = 1;
  int64_t rows = 1;
  int64_t columns = 1;
  int64_t depth = 1;
  StridedMatrix left;
  StridedMatrix right;
  StridedMatrix result;
  std::optional<StridedMatrix> bias;
};

/// Its parameters are the buffers, the scalars and, if it may fault, where to report that and the
/// launch's number. Each has eight bytes.
struct Kernel {
  std::string name;
  /// CUDA C++ until it is compiled, then a cubin.
  std::string code;
  int threads = 1;
  int64_t shared_bytes = 0;
  bool may_fault = false;
  /// Whether it waits for the previous kernel by itself, and so may start before that one ends.
  bool may_overlap = false;
  /// If set, cuBLASLt computes this instead of the code.
  std::optional<LibraryProduct> product;
};

}  // namespace sessile::runtime::cuda
