#pragma once

// Attention in one kernel. A block keeps some queries and their running sums on chip, and streams
// the keys and values past them, so that the scores are never stored.

#include "backend/gpu/schedule/tiles.h"
#include "plan/analysis/attention.h"

namespace sessile::gpu {

struct FusedAttention : plan::Attention {
  /// Both have the same batches and rows. The keys are the columns of one and the other's depths.
  Product scoring;
  Product mixing;
  /// A step is one tile of scores, which has its whole depth.
  Tiling scoring_tiles;
  Tiling mixing_tiles;
  /// Only the keys before `end` count, and those before `plain_end` have the simpler score. Both
  /// are the same for all rows of a tile.
  Expr end;
  Expr plain_end;
  plan::Scalar score;
  plan::Scalar plain_score;
};

/// Answers if the kernel is attention, and is faster fused.
std::optional<FusedAttention> as_fused_attention(const plan::Kernel& kernel, const plan::Plan& plan,
                                                 const Target& target);

/// The kernel or, if its blocks are too few, one that attends to parts of the keys and one that
/// joins the parts.
std::vector<plan::Kernel> split_keys(plan::Kernel kernel, const FusedAttention& attention,
                                     plan::Plan& plan, const Target& target);

TileGrid grid_of(const FusedAttention& attention);

/// For `Unit::group`, on sm_90, and for the others.
loop::Launch lower_group_attention(const FusedAttention& attention, const plan::Plan& plan,
                                   const Target& target);
loop::Launch lower_attention(const FusedAttention& attention, const plan::Plan& plan,
                             const Target& target);

}  // namespace sessile::gpu
