#pragma once

#include "plan/algorithms/winograd/convolution.h"
#include "plan/algorithms/winograd/transforms.h"

namespace sessile::plan::winograd {

/// A convolution's weights in panels of columns, which all its forms share.
class Weights {
 public:
  /// Adds the kernel that copies them.
  Weights(Plan& plan, const Stage& stage, const Convolution& convolution, int64_t width);

  const Expr& panel() const { return panel_; }
  const Expr& lane() const { return lane_; }

  /// The stage's right operand, from the copy.
  Scalar direct() const;
  /// Adds the kernel that transforms them, unless it runs at load and has been added before. Gives
  /// the weight at an element of a tile, for the convolution's channel and column.
  Scalar transformed(const Form& form, const std::array<Transform, 2>& transforms,
                     const Expr& element);
  /// A stage that transforms one row of a tile, for one panel, into a local buffer. Its coordinates
  /// are the element within that row, the channel and the lane.
  Stage transform_row(const std::array<Transform, 2>& transforms, const Expr& row);

 private:
  Scalar tap(const Expr& down, const Expr& across) const;
  BufferId add_buffer(Shape shape, Storage storage);
  void add_kernel(Stage stage, Condition condition);

  Plan& plan_;
  const Stage& stage_;
  const Convolution& convolution_;
  int64_t width_;
  Expr panel_;
  Expr lane_;
  BufferId taps_ = -1;
  /// By the size of a tile.
  std::map<int, BufferId> prepared_;
};

}  // namespace sessile::plan::winograd
