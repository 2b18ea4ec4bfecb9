#pragma once

#include "backend/gpu/schedule/staging.h"

namespace sessile::gpu {

/// Tiles of one operand in shared memory, which the steps take in turn.
struct Ring {
  TileLayout layout;
  Value start = kNoValue;
  int count = 1;

  Value tile(BlockBuilder& builder, const Expr& step) const;
};

Ring take_ring(BlockBuilder& builder, const TileLayout& layout, int count);

/// One tile, which is whole from the first step of the next pipeline on.
Ring stage_once(BlockBuilder& builder, Stager stager, const Corner& corner);

/// A loop whose operands are staged some steps before they are needed.
class Pipeline {
 public:
  /// Only the tiling's stages matter.
  Pipeline(BlockBuilder& builder, const Expr& steps, const Tiling& tiling)
      : builder_(builder), most_steps_(steps), steps_(steps), tiling_(tiling) {}

  /// To a count that only the block knows.
  void shorten(Expr steps) { steps_ = std::move(steps); }

  using CornerOfStep = std::function<Corner(const Expr& step)>;
  Ring feed(Stager stager, CornerOfStep corner);
  /// Operands that go through registers stay there during `compute`, unless it needs the registers
  /// itself. A barrier must follow before the rings are written again.
  void run(const std::function<void(const Expr& step)>& compute, bool needs_registers = false);

 private:
  struct Feed {
    Stager stager;
    CornerOfStep corner;
    Ring ring;
  };

  void stage(const Expr& step, const std::function<void()>& meanwhile);

  BlockBuilder& builder_;
  Expr most_steps_;
  Expr steps_;
  Tiling tiling_;
  std::vector<Feed> feeds_;
};

}  // namespace sessile::gpu
