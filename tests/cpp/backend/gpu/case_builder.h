#pragma once

#include <fmt/format.h>

#include <cmath>

#include "backend/gpu/gpu_cases.h"
#include "ops/contraction.h"
#include "ops/movement.h"

namespace sessile::testing {

/// Its tensors hold small whole numbers, so that no rounding depends on the order of a sum.
class CaseBuilder {
 public:
  /// There is a run for each of the values of the open sizes.
  explicit CaseBuilder(std::string name, gpu::Target target = {90, 2},
                       std::vector<int64_t> open_sizes = {150})
      : result_{{}, std::move(name), target}, open_sizes_(std::move(open_sizes)) {
    result_.runs.resize(open_sizes_.size());
  }

  ops::Value input(const Shape& shape, ElementType type = ElementType::bfloat16,
                   double bound = 1.9) {
    for (size_t run = 0; run < open_sizes_.size(); ++run) {
      std::vector<int64_t> sizes;
      for (const Expr& size : shape) sizes.push_back(size.constant().value_or(open_sizes_[run]));
      result_.runs[run].push_back(whole_numbers(type, sizes, bound));
    }
    return {builder,
            builder.graph().parameter(fmt::format("x{}", result_.runs[0].size()), {type, shape})};
  }

  ops::Value constant(const std::vector<int64_t>& sizes, ElementType type, double bound) {
    return {builder, builder.graph().constant(whole_numbers(type, sizes, bound))};
  }

  Case finish(const ops::Value& output) {
    builder.graph().output("y", output.node());
    result_.graph = std::move(builder.graph());
    return std::move(result_);
  }

  ops::Builder builder;

 private:
  static Tensor whole_numbers(ElementType type, const std::vector<int64_t>& sizes, double bound) {
    Tensor tensor = random_tensor(type, sizes, bound);
    for (int64_t position = 0; position < tensor.size(); ++position)
      tensor.set(position,
                 Literal::from_double(type, std::trunc(tensor.get(position).as_double())));
    return tensor;
  }

  Case result_;
  std::vector<int64_t> open_sizes_;
};

inline ops::Value times_transposed(const ops::Value& left, const ops::Value& right) {
  return matrix_product(left, move_axis(right, -1, -2));
}

}  // namespace sessile::testing
