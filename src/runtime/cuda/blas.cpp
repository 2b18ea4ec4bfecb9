#include "runtime/cuda/blas.h"

#include <bit>
#include <optional>
#include <utility>

#include "runtime/cuda/library.h"
#include "runtime/program.h"

namespace sessile::runtime::cuda {
namespace {

// The library's numbers.
constexpr int kComputeFloat32 = 68;
constexpr int kLayoutBatches = 5;
constexpr int kLayoutBatchStride = 6;
constexpr int kTransposeA = 3;
constexpr int kTransposeB = 4;
constexpr int kEpilogue = 7;
constexpr int kBiasAddress = 8;
constexpr uint32_t kBiasEpilogue = 4;
constexpr int kLargestWorkspace = 1;
constexpr int kReductionSchemes = 3;
constexpr uint32_t kReduceInComputeType = 2;
constexpr std::array kAlignments{5, 6, 7, 8};

/// What NVIDIA recommends for Hopper. Only what an algorithm asks for is allocated.
constexpr uint64_t kWorkspaceLimit = 32 << 20;

int code_of(ElementType type) {
  return type == ElementType::float32 ? 0 : type == ElementType::float16 ? 2 : 14;
}

std::optional<BlasApi> load_blas() {
  void* library = open_toolkit_library("libcublasLt", newest_usable_toolkit());
  if (library == nullptr) return std::nullopt;
  return BlasApi{
      .describe = Symbol{library, "cublasLtGetStatusString"},
      .create = Symbol{library, "cublasLtCreate"},
      .destroy = Symbol{library, "cublasLtDestroy"},
      .create_layout = Symbol{library, "cublasLtMatrixLayoutCreate"},
      .destroy_layout = Symbol{library, "cublasLtMatrixLayoutDestroy"},
      .set_layout = Symbol{library, "cublasLtMatrixLayoutSetAttribute"},
      .create_operation = Symbol{library, "cublasLtMatmulDescCreate"},
      .destroy_operation = Symbol{library, "cublasLtMatmulDescDestroy"},
      .set_operation = Symbol{library, "cublasLtMatmulDescSetAttribute"},
      .create_preference = Symbol{library, "cublasLtMatmulPreferenceCreate"},
      .destroy_preference = Symbol{library, "cublasLtMatmulPreferenceDestroy"},
      .set_preference = Symbol{library, "cublasLtMatmulPreferenceSetAttribute"},
      .choose = Symbol{library, "cublasLtMatmulAlgoGetHeuristic"},
      .multiply = Symbol{library, "cublasLtMatmul"},
  };
}

}  // namespace

const BlasApi* installed_blas() {
  static const std::optional<BlasApi> kLibrary = load_blas();
  return kLibrary ? &*kLibrary : nullptr;
}

Blas::Blas(const BlasApi& api, std::function<Memory(int64_t)> allocate)
    : api_(api), allocate_(std::move(allocate)) {
  Handle library = nullptr;
  check(api.create(&library));
  library_ = {library, api.destroy};
}

void Blas::check(int status) const {
  if (status != 0) fail("cuda: cuBLASLt failed: {} (status {})", api_.describe(status), status);
}

template <typename Value>
void Blas::set(BlasApi::SetAttribute setter, const Owned& object, int attribute,
               Value value) const {
  check(setter(object.get(), attribute, static_cast<const void*>(&value), sizeof(value)));
}

Blas::Owned Blas::layout_of(const StridedMatrix& matrix, int64_t rows, int64_t columns,
                            int64_t batches) const {
  if (matrix.is_transposed) std::swap(rows, columns);
  Handle layout = nullptr;
  check(api_.create_layout(&layout, code_of(matrix.type), columns, rows, matrix.line_stride));
  Owned owner(layout, api_.destroy_layout);
  if (batches > 1) {
    set(api_.set_layout, owner, kLayoutBatches, static_cast<int32_t>(batches));
    set(api_.set_layout, owner, kLayoutBatchStride, matrix.batch_stride);
  }
  return owner;
}

// The library sees every row-major matrix as its transpose, so its first operand is the right one.
Blas::Plan Blas::make_plan(const LibraryProduct& product, const void* bias) {
  Handle handle = nullptr;
  check(api_.create_operation(&handle, kComputeFloat32, code_of(ElementType::float32)));
  Plan plan{{handle, api_.destroy_operation},
            layout_of(product.left, product.rows, product.depth, product.batches),
            layout_of(product.right, product.depth, product.columns, product.batches),
            layout_of(product.result, product.rows, product.columns, product.batches)};
  set<int32_t>(api_.set_operation, plan.operation, kTransposeA,
               product.right.is_transposed ? 1 : 0);
  set<int32_t>(api_.set_operation, plan.operation, kTransposeB, product.left.is_transposed ? 1 : 0);
  if (product.bias) {
    set(api_.set_operation, plan.operation, kEpilogue, kBiasEpilogue);
    set(api_.set_operation, plan.operation, kBiasAddress, bias);
  }

  check(api_.create_preference(&handle));
  const Owned preference(handle, api_.destroy_preference);
  set(api_.set_preference, preference, kLargestWorkspace, kWorkspaceLimit);
  // The other schemes round partial sums to the result's type.
  set(api_.set_preference, preference, kReductionSchemes, kReduceInComputeType);
  for (const int attribute : kAlignments)
    set<uint32_t>(api_.set_preference, preference, attribute, kDeviceInputAlignment);
  int found = 0;
  check(api_.choose(library_.get(), plan.operation.get(), plan.right.get(), plan.left.get(),
                    plan.result.get(), plan.result.get(), preference.get(), 1, &plan.algorithm,
                    &found));
  if (found == 0) {
    fail("cuda: cuBLASLt has no algorithm for a product of {} by {} by {}", product.rows,
         product.columns, product.depth);
  }
  if (plan.algorithm.workspace_bytes > workspace_bytes_) {
    workspace_ = allocate_(static_cast<int64_t>(plan.algorithm.workspace_bytes));
    workspace_bytes_ = plan.algorithm.workspace_bytes;
  }
  plan.workspace = workspace_;
  return plan;
}

void Blas::multiply(const LibraryProduct& product, std::span<const uint64_t> buffers,
                    Handle stream) {
  const auto address = [&](const StridedMatrix& matrix) {
    return std::bit_cast<std::byte*>(buffers[matrix.buffer]) + matrix.offset * size_of(matrix.type);
  };
  const void* bias = product.bias ? address(*product.bias) : nullptr;
  if (!plans_.contains(&product)) plans_.emplace(&product, make_plan(product, bias));
  const Plan& plan = plans_.at(&product);
  if (product.bias) set(api_.set_operation, plan.operation, kBiasAddress, bias);
  const float one = 1;
  const float zero = 0;
  check(api_.multiply(library_.get(), plan.operation.get(), &one, address(product.right),
                      plan.right.get(), address(product.left), plan.left.get(), &zero,
                      address(product.result), plan.result.get(), address(product.result),
                      plan.result.get(), plan.algorithm.choice.data(), plan.workspace.get(),
                      plan.algorithm.workspace_bytes, stream));
}

}  // namespace sessile::runtime::cuda
