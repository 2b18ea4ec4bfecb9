// A model of cuBLASLt, written from its manual: column-major D = op(A) * op(B) + bias.

#include <cstring>
#include <map>

#include "backend/gpu/cuda_shim.h"
#include "base/error.h"
#include "base/tensor.h"

namespace sessile::testing {
namespace {

using runtime::cuda::BlasAlgorithm;
using runtime::cuda::Handle;

enum : uint8_t { kBatches = 5, kBatchStride = 6 };
enum : uint8_t { kTransposeA = 3, kTransposeB = 4, kEpilogue = 7, kBias = 8 };
constexpr int kInvalidValue = 7;
constexpr size_t kWorkspaceBytes = 512;

/// A layout, an operation or a preference.
struct Description {
  /// The size of each attribute that it has.
  std::map<int, size_t> sizes;
  std::map<int, uint64_t> attributes;
  ElementType type = ElementType::float32;
  uint64_t rows = 0;
  uint64_t columns = 0;
  uint64_t stride = 0;

  uint64_t operator[](int attribute) const {
    return attributes.contains(attribute) ? attributes.at(attribute) : 0;
  }
};

Description& described(Handle handle) { return *static_cast<Description*>(handle); }

int set_attribute(Handle object, int attribute, const void* value, size_t bytes) {
  if (described(object).sizes[attribute] != bytes) return kInvalidValue;
  std::memcpy(&described(object).attributes[attribute], value, bytes);
  return 0;
}

int create_layout(Handle* layout, int type, uint64_t rows, uint64_t columns, int64_t stride) {
  using enum ElementType;
  static const std::map<int, ElementType> kTypes{{0, float32}, {2, float16}, {14, bfloat16}};
  if (stride < rows) return kInvalidValue;
  *layout = new Description{
      {{kBatches, 4}, {kBatchStride, 8}}, {{kBatches, 1}}, kTypes.at(type), rows, columns,
      static_cast<uint64_t>(stride)};
  return 0;
}

struct Matrix {
  Description layout;
  const void* data;
  bool is_transposed = false;

  uint64_t rows() const { return is_transposed ? layout.columns : layout.rows; }
  uint64_t columns() const { return is_transposed ? layout.rows : layout.columns; }

  Tensor at(uint64_t batch, uint64_t row, uint64_t column) const {
    if (is_transposed) std::swap(row, column);
    const uint64_t position = batch * layout[kBatchStride] + column * layout.stride + row;
    auto* bytes = static_cast<std::byte*>(const_cast<void*>(data));
    return {layout.type, {}, {std::shared_ptr<void>(), bytes + position * size_of(layout.type)}};
  }
};

int multiply(Handle /*library*/, Handle operation, const void* alpha, const void* a_data,
             Handle a_layout, const void* b_data, Handle b_layout, const void* beta,
             const void* /*c*/, Handle /*c_layout*/, void* d_data, Handle d_layout,
             const void* /*choice*/, void* workspace, size_t workspace_bytes, Handle stream) {
  const Description& how = described(operation);
  const Matrix a{described(a_layout), a_data, how[kTransposeA] == 1};
  const Matrix b{described(b_layout), b_data, how[kTransposeB] == 1};
  const Matrix d{described(d_layout), d_data};
  const Matrix bias{{.type = d.layout.type},
                    how[kEpilogue] == 4 ? std::bit_cast<void*>(how[kBias]) : nullptr};
  if (a.rows() != d.rows() || b.columns() != d.columns() || a.columns() != b.rows() ||
      a.layout[kBatches] != d.layout[kBatches] || b.layout[kBatches] != d.layout[kBatches] ||
      *static_cast<const float*>(alpha) != 1 || *static_cast<const float*>(beta) != 0 ||
      workspace_bytes < kWorkspaceBytes) {
    return kInvalidValue;
  }
  enqueue_on_shim(stream, [=] {
    std::memset(workspace, 0xff, kWorkspaceBytes);
    for (uint64_t batch = 0; batch < d.layout[kBatches]; ++batch) {
      for (uint64_t position = 0; position < d.rows() * d.columns(); ++position) {
        const uint64_t row = position % d.rows();
        const uint64_t column = position / d.rows();
        double sum = bias.data != nullptr ? bias.at(0, row, 0).get(0).as_double() : 0;
        for (uint64_t term = 0; term < a.columns(); ++term) {
          sum += a.at(batch, row, term).get(0).as_double() *
                 b.at(batch, term, column).get(0).as_double();
        }
        d.at(batch, row, column).set(0, Literal::from_double(d.layout.type, sum));
      }
    }
  });
  return 0;
}

}  // namespace

const runtime::cuda::BlasApi& shim_blas() {
  constexpr auto kDestroy = [](Handle object) { return delete &described(object), 0; };
  static const runtime::cuda::BlasApi kLibrary{
      .describe = [](int) { return "the shim refuses"; },
      .create = [](Handle* library) { return *library = new Description, 0; },
      .destroy = kDestroy,
      .create_layout = create_layout,
      .destroy_layout = kDestroy,
      .set_layout = set_attribute,
      .create_operation =
          [](Handle* operation, int, int) {
            return *operation =
                       new Description{
                           {{kTransposeA, 4}, {kTransposeB, 4}, {kEpilogue, 4}, {kBias, 8}}},
                   0;
          },
      .destroy_operation = kDestroy,
      .set_operation = set_attribute,
      .create_preference =
          [](Handle* preference) {
            return *preference = new Description{{{1, 8}, {3, 4}, {5, 4}, {6, 4}, {7, 4}, {8, 4}}},
                   0;
          },
      .destroy_preference = kDestroy,
      .set_preference = set_attribute,
      .choose =
          [](Handle, Handle, Handle, Handle, Handle, Handle, Handle, int, BlasAlgorithm* algorithm,
             int* found) { return algorithm->workspace_bytes = kWorkspaceBytes, *found = 1, 0; },
      .multiply = multiply,
  };
  return kLibrary;
}

}  // namespace sessile::testing
