#pragma once

// The graphs on which both GPU back ends are tested. OpenCL takes only `processors` from a target.

#include <array>

#include "backend/gpu/target.h"
#include "plan/ir/schedule.h"
#include "support/random_graph.h"

namespace sessile::testing {

struct Case : RandomGraph {
  std::string name;
  gpu::Target target;
  plan::Schedules schedules;
};

Tensor random_tensor(ElementType type, std::vector<int64_t> shape, double scale);

std::vector<Case> random_cases(uint64_t count, int64_t budget);
std::vector<Case> movement_cases(uint64_t count);
/// Bits 0 and 1 of `transposes` are for the left and the right operand.
Case product_case(ElementType type, std::array<int64_t, 3> sizes, int transposes,
                  const gpu::Target& target);
std::vector<Case> product_cases();
/// Products with a bias and an activation between them.
Case chain_case(ElementType type, const Expr& rows, const std::vector<int64_t>& widths);
std::vector<Case> chain_cases();

/// The heads of a group share their keys and values.
struct AttentionSizes {
  int64_t groups = 1;
  int64_t heads = 1;
  int64_t queries = 1;
  int64_t keys = 1;
  int64_t head = 1;
  bool is_open = false;  ///< The number of keys.
};
/// `zeroed` and `guarded` hide a whole row, which they turn to zeros as PyTorch and as ONNX do.
/// `added` is causal, by adding a low number.
enum class Masking : uint8_t { none, causal, zeroed, guarded, added };
Case attention_case(ElementType type, const AttentionSizes& sizes, Masking masking,
                    const gpu::Target& target);
std::vector<Case> attention_cases();

/// These two are for sm_90's groups of warps: every tile, and every way to fetch and to store.
std::vector<Case> group_product_cases();
std::vector<Case> group_attention_cases();
/// Masks that hide whole blocks, with operands that do and do not let them be skipped.
std::vector<Case> skipping_cases();

/// The forward pass and the gradients that follow from its results. Open queries are as many as
/// keys.
Case attention_gradient_case(ElementType type, const AttentionSizes& sizes, bool is_causal,
                             const gpu::Target& target);
/// These two compute scores again wherever they are read.
std::vector<Case> gradient_cases();
std::vector<Case> random_pair_cases(uint64_t count);

/// These have open rows.
Case encoded_case(ElementType type, int bits, int64_t block, const gpu::Target& target);
std::vector<Case> encoded_cases();
std::vector<Case> alternative_cases();
/// Products of 8-bit integers.
std::vector<Case> byte_cases();

struct CaseGroup {
  const char* name;
  std::vector<Case> (*make)();
};
/// What a real GPU is tested on, by `CudaGpu` and by the GPU kit.
const std::vector<CaseGroup>& hardware_groups();

}  // namespace sessile::testing
