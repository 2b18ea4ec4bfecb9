#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>

#include "runtime/cuda/driver_api.h"
#include "runtime/cuda/kernel.h"
#include "runtime/device.h"

namespace sessile::runtime::cuda {

/// `cublasLtMatmulHeuristicResult_t`
struct BlasAlgorithm {
  std::array<uint64_t, 8> choice{};
  size_t workspace_bytes = 0;
  int status = 0;
  float waves = 0;
  std::array<int, 4> reserved{};
};

/// The part of cuBLASLt that Sessile uses. Its matrices are column-major.
struct BlasApi {
  using SetAttribute = int (*)(Handle object, int attribute, const void* value, size_t bytes);

  const char* (*describe)(int status);
  int (*create)(Handle* library);
  int (*destroy)(Handle library);
  int (*create_layout)(Handle* layout, int type, uint64_t rows, uint64_t columns, int64_t stride);
  int (*destroy_layout)(Handle layout);
  SetAttribute set_layout;
  int (*create_operation)(Handle* operation, int compute_type, int scale_type);
  int (*destroy_operation)(Handle operation);
  SetAttribute set_operation;
  int (*create_preference)(Handle* preference);
  int (*destroy_preference)(Handle preference);
  SetAttribute set_preference;
  int (*choose)(Handle library, Handle operation, Handle a, Handle b, Handle c, Handle d,
                Handle preference, int wanted, BlasAlgorithm* algorithms, int* found);
  int (*multiply)(Handle library, Handle operation, const void* alpha, const void* a,
                  Handle a_layout, const void* b, Handle b_layout, const void* beta, const void* c,
                  Handle c_layout, void* d, Handle d_layout, const void* choice, void* workspace,
                  size_t workspace_bytes, Handle stream);
};

/// Loads cuBLASLt, or gives null if it is not installed.
const BlasApi* installed_blas();

/// The library's state for one queue. The GPU's context must be current for all that it does.
class Blas {
 public:
  Blas(const BlasApi& api, std::function<Memory(int64_t)> allocate);

  /// The product must outlive this object. `buffers` are the addresses of its kernel's.
  void multiply(const LibraryProduct& product, std::span<const uint64_t> buffers, Handle stream);

 private:
  using Owned = std::shared_ptr<void>;

  struct Plan {
    Owned operation;
    Owned left;
    Owned right;
    Owned result;
    BlasAlgorithm algorithm;
    Memory workspace;
  };

  void check(int status) const;
  template <typename Value>
  void set(BlasApi::SetAttribute setter, const Owned& object, int attribute, Value value) const;
  Owned layout_of(const StridedMatrix& matrix, int64_t rows, int64_t columns,
                  int64_t batches) const;
  Plan make_plan(const LibraryProduct& product, const void* bias);

  const BlasApi& api_;
  std::function<Memory(int64_t)> allocate_;
  Owned library_;
  /// The largest so far. Plans keep the smaller ones that recorded graphs still use.
  Memory workspace_;
  size_t workspace_bytes_ = 0;
  std::map<const LibraryProduct*, Plan> plans_;
};

}  // namespace sessile::runtime::cuda
