#pragma once

#include "backend/gpu/emit/block_builder.h"
#include "backend/gpu/schedule/product.h"

namespace sessile::gpu {

/// How one step's tile of an operand lies in shared memory. Its two axes are the depth and the
/// side, which is the product's rows or its columns.
struct TileLayout {
  /// Narrow floats lie in lines of this many, whose 16-byte pieces are permuted by the line's
  /// number. That is free of bank conflicts, and is a layout that `wgmma` reads.
  static constexpr int kSwizzledLine = 64;
  static constexpr int kSwizzleAlignment = 1024;

  ElementType type = ElementType::float32;
  int side = 0;
  int depth = 0;
  /// Whether the depth is contiguous, or else the side.
  bool follows_depth = true;
  /// Whether Tensor Cores take it, so that threads read pairs of terms.
  bool is_read_in_pairs = false;

  int alignment() const { return is_narrow_float(type) ? kSwizzleAlignment : kVectorBytes; }
  int64_t elements() const;
  /// Of narrow floats.
  Expr unswizzled(const Expr& at_side, const Expr& at_depth) const;
  Value position(BlockBuilder& builder, const Expr& at_side, const Expr& at_depth) const;
};

/// An upper bound, whichever way the operand lies.
int64_t most_tile_bytes(ElementType type, int side, int depth, Unit unit);

/// Where a tile starts in its operand.
struct Corner {
  Expr side;
  Expr depth;
};

/// How threads can read an operand.
struct Fetch {
  /// The operand, in terms of the next three. The contiguous axis counts groups of lanes.
  plan::Scalar value;
  Expr side;
  Expr depth;
  loop::Lanes lanes;
  Expr side_count;
  Expr depth_count;
  bool follows_depth = true;
  /// Whether the lanes are always one aligned run of global memory, or all zero.
  bool is_plain = false;

  bool has_whole_vectors() const { return lanes.count * size_of(value->type) == kVectorBytes; }
};

Fetch fetch_of(const plan::Scalar& operand, const std::vector<Expr>& sides,
               const std::vector<Expr>& depths, int most_lanes = kVectorBytes);

/// An operand that the copy engine can read.
struct StridedMatrix {
  plan::BufferId buffer = -1;
  /// In the order of `TileMap::Size`.
  std::vector<Expr> sizes;
  /// Its first element, in multiples of `TileMap::kAlignment`.
  Expr start;
};

std::optional<StridedMatrix> as_matrix(const Fetch& fetch, const plan::Plan& plan);

/// Copies the tiles of an operand to shared memory, through whatever index map and arithmetic
/// define it. Plain loads go by asynchronous copies, and the rest through registers.
class Stager {
 public:
  Stager(BlockBuilder& builder, const plan::Scalar& operand, const std::vector<Expr>& sides,
         const std::vector<Expr>& depths, int side, const Tiling& tiling);
  Stager(BlockBuilder& builder, Fetch fetch, int side, const Tiling& tiling);

  const TileLayout& layout() const { return layout_; }
  bool is_asynchronous() const { return is_asynchronous_; }
  /// For a tile whose side is the depth of another product.
  void zero_past_side() { zeroes_past_side_ = true; }

  /// Declares what is held between the other two. Multiplying in between hides the latency.
  void reserve_registers();
  void begin(const Corner& corner, Value tile);
  void end(Value tile);

 private:
  struct Source {
    Value pointer = kNoValue;
    Value is_present = kNoValue;
  };

  Source source_of(const plan::Scalar& value, Value mask);
  int pieces_per_thread() const;
  /// Where in the tile one of this thread's pieces starts: along the side, then the depth.
  std::pair<Expr, Expr> place_of(int piece) const;

  BlockBuilder& builder_;
  TileLayout layout_;
  Fetch fetch_;
  bool is_asynchronous_ = false;
  bool zeroes_past_side_ = false;
  std::vector<Value> registers_;
};

}  // namespace sessile::gpu
