#pragma once

#include "plan/cost/hardware.h"
#include "plan/cost/register_tiles.h"
#include "plan/ir/plan.h"

namespace sessile::plan {

/// What a kernel asks of the hardware, in terms of symbols. It holds nothing of the plan, so a
/// report can still price it for the sizes of a run.
struct Load {
  enum class Role : uint8_t { plain, left, right, store };

  struct Access {
    Role role = Role::plain;
    /// The extents of the variables that move it, and the buffer's shape.
    Shape touched;
    Shape whole;
    int element_bytes = 4;
    bool is_weight = false;
    /// Whether it goes from one of the kernel's stages to another.
    bool is_handed = false;
  };

  /// `batches` times, `rows` by `columns` results of `depth` terms each.
  struct Part {
    Shape batches;
    Shape rows;
    Shape columns;
    Shape depth;
    /// Set for a product. Other stages have vectors along the last column, or the last depth.
    std::optional<RegisterTile> tile;
    bool has_lanes_in_depth = false;
    bool is_sequential = false;
    /// For each vector of terms, or for a product each row's pointer; and each vector of results.
    double term_instructions = 0;
    double result_instructions = 0;
    std::vector<Access> accesses;
  };

  /// The extents of the shared variables, if there are several stages.
  std::optional<Shape> shared;
  std::vector<Part> parts;
};

/// Stages may still list the shared variables among their own. Then a buffer that one of them
/// hands to another counts as local already.
Load load_of(const Kernel& kernel, const Plan& plan, const Hardware& hardware);

/// Those of all kernels of a finished plan, nested ones too, in the order of its steps.
struct Loads {
  Hardware hardware;
  int64_t weight_bytes = 0;
  std::vector<Load> kernels;
};
Loads loads_of(const Plan& plan, const Hardware& hardware);

/// Of the constants that a plan starts from.
int64_t weight_bytes_of(const Plan& plan);

/// A rough count of the instructions that evaluating the roots takes.
int count_instructions(const std::vector<Scalar>& roots);

}  // namespace sessile::plan
