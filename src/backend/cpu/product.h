#pragma once

#include "backend/cpu/vectors.h"
#include "plan/analysis/contraction.h"

// Contractions, as register tiles.
namespace sessile::cpu {

using plan::RegisterTile;

/// A task that packs a panel for itself takes up to so many rows, so that it is packed once.
inline constexpr int64_t kMostRowsBesidePanel = 512;

/// With fewer, a right operand that changes in each run is read where it lies.
inline constexpr int64_t kRowsThatRepayPacking = 8;

struct Product {
  plan::Contraction contraction;
  RegisterTile tile;
  /// Over the stage's variables and the kernel's shared ones.
  Expr rows;
  Expr columns;
  Expr depth;
  /// Whether the right operand has to be copied into panels, and whether each task does that for
  /// itself, in scratch.
  bool needs_packing = false;
  bool packs_in_task = false;
  /// How many values of the reduction's last variable one instruction takes: two with a left
  /// operand of int16, and four with one of uint8. The right operand then has those side by side.
  int elements_per_step = 1;
  /// Whether the right operand is encoded, and whether the left one is too.
  bool is_encoded = false;
  bool multiplies_codes = false;
};

/// The stage as a product, if register tiles suit it. Packing does not change the answer.
std::optional<Product> as_product(const plan::Kernel& kernel, const plan::Stage& stage,
                                  const plan::Plan& plan, const CpuTarget& target);

/// The stage has been cut to one task, and its right operand packed where that was needed.
void emit_product(KernelBuilder& builder, plan::Stage stage, const Product& product,
                  const CpuTarget& target);

}  // namespace sessile::cpu
