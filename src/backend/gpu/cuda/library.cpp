#include "backend/gpu/cuda/library.h"

#include <algorithm>

#include "backend/gpu/schedule/accesses.h"
#include "backend/gpu/schedule/product.h"

namespace sessile::gpu {
namespace {

using plan::Scalar;
using plan::ScalarKind;
using runtime::cuda::LibraryProduct;
using runtime::cuda::StridedMatrix;
using Variables = std::vector<Expr>;

constexpr int64_t kMostBatches = 65535;
/// An estimate. Below it a product is bound by memory or latency, where generated code does as
/// well.
constexpr int64_t kLeastSideForLibrary = 1024;

bool is(const Scalar& value, Operation operation) {
  return value->kind == ScalarKind::operation && value->operation == operation;
}

Scalar without_cast(const Scalar& value) {
  return is(value, Operation::cast) ? value->operands[0] : value;
}

/// The strides of the three groups, which each act as one variable, and then the offset.
std::optional<std::array<int64_t, 4>> strides_of(Expr position,
                                                 const std::array<Variables, 3>& groups) {
  std::array<int64_t, 4> strides{};
  for (size_t number = 0; number < groups.size(); ++number) {
    const Variables& group = groups[number];
    if (group.empty()) continue;
    const auto stride = stride_of(position, group.back());
    strides[number] = stride ? stride->constant().value_or(-1) : -1;
    if (strides[number] < 0 || strides[number] > INT32_MAX) return std::nullopt;
    position = position - flatten(group, extents_of(group)) * strides[number];
  }
  if (!position.constant()) return std::nullopt;
  strides[3] = position.offset();
  return strides;
}

bool is_aligned(const StridedMatrix& matrix) {
  const int64_t bits = matrix.offset | matrix.line_stride | matrix.batch_stride;
  return bits * size_of(matrix.type) % kVectorBytes == 0;
}

std::optional<StridedMatrix> as_matrix(const Access& access, const Variables& batches,
                                       const Variables& rows, const Variables& columns) {
  const auto strides = strides_of(access.position, {batches, rows, columns});
  if (!strides) return std::nullopt;
  const auto [batch, row, column, offset] = *strides;
  const bool is_transposed = column != 1;
  const StridedMatrix matrix{
      access.buffer, access.type, offset, is_transposed, is_transposed ? column : row, batch};
  // Lines overlap in a convolution's windows.
  const bool is_plain = (!is_transposed || row == 1) &&
                        matrix.line_stride >= estimate(count_of(is_transposed ? rows : columns));
  return is_plain && is_aligned(matrix) ? std::optional(matrix) : std::nullopt;
}

/// The bias, if the sum is the reduction's result plus a row of this type.
std::optional<StridedMatrix> bias_of(const Scalar& sum, const Product& product, ElementType type) {
  if (!is(sum, Operation::add)) return std::nullopt;
  const int side = sum->operands[0]->kind == ScalarKind::reduced ? 0 : 1;
  const Scalar load = without_cast(sum->operands[1 - side]);
  if (sum->operands[side]->kind != ScalarKind::reduced || load->kind != ScalarKind::load ||
      load->type != type || product.left->type != type) {
    return std::nullopt;
  }
  const auto strides = strides_of(load->indices[0], {Variables{}, {}, product.columns});
  if (!strides || (*strides)[2] != 1) return std::nullopt;
  const StridedMatrix bias{load->buffer, type, (*strides)[3]};
  return is_aligned(bias) ? std::optional(bias) : std::nullopt;
}

}  // namespace

std::optional<LibraryProduct> as_library_product(const plan::Stage& stage, const Target& target) {
  if (target.library == LibraryUse::never || stage.stores.size() != 1) return std::nullopt;
  auto product = as_product(stage);
  if (!product || product->sum_type != ElementType::float32 ||
      product->left->kind != ScalarKind::load || product->right->kind != ScalarKind::load) {
    return std::nullopt;
  }
  const plan::Store& store = stage.stores[0];
  if (stride_of(store.coordinates[0], product->rows.back()) == 1) {
    std::swap(product->rows, product->columns);
    std::swap(product->left, product->right);
  }
  const auto size = [](const Variables& group) { return count_of(group).constant().value_or(0); };
  LibraryProduct call{size(product->batches), size(product->rows), size(product->columns),
                      size(product->depths)};
  const auto [least, most] = std::minmax({call.rows, call.columns, call.depth});
  if (least < (target.library == LibraryUse::always ? 1 : kLeastSideForLibrary) ||
      most > INT32_MAX || call.batches < 1 || call.batches > kMostBatches) {
    return std::nullopt;
  }

  const ElementType type = store.value->type;
  const auto left =
      as_matrix(accesses_of({product->left})[0], product->batches, product->rows, product->depths);
  const auto right = as_matrix(accesses_of({product->right})[0], product->batches, product->depths,
                               product->columns);
  const auto result = as_matrix({store.buffer, type, store.coordinates[0]}, product->batches,
                                product->rows, product->columns);
  if (!left || !right || !result || result->is_transposed ||
      (type != left->type && type != ElementType::float32)) {
    return std::nullopt;
  }
  call.left = *left;
  call.right = *right;
  call.result = *result;
  const Scalar sum = without_cast(store.value);
  call.bias = bias_of(sum, *product, type);
  return call.bias || sum->kind == ScalarKind::reduced ? std::optional(call) : std::nullopt;
}

void LibraryCalls::consider(const plan::Kernel& kernel, const Target& target,
                            loop::Launch& launch) {
  if (kernel.stages.size() != 1 || !kernel.shared.empty()) return;
  auto product = as_library_product(kernel.stages[0], target);
  if (!product) return;
  const auto renumber = [&](StridedMatrix& matrix) {
    matrix.buffer =
        static_cast<int>(std::ranges::find(launch.buffers, matrix.buffer) - launch.buffers.begin());
  };
  for (StridedMatrix* matrix : {&product->left, &product->right, &product->result})
    renumber(*matrix);
  if (product->bias) renumber(*product->bias);
  products_.emplace(to_string(launch.function), *product);
  launch.reason = "cuBLASLt computes it, since its maps are plain strides";
}

std::optional<LibraryProduct> LibraryCalls::replacement_of(const loop::Function& function) const {
  const auto found = products_.empty() ? products_.end() : products_.find(to_string(function));
  return found == products_.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace sessile::gpu
