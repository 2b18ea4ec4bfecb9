#include "plan/algorithms/winograd/convolution.h"

#include <algorithm>

#include "plan/algorithms/winograd/transforms.h"
#include "plan/analysis/access.h"

namespace sessile::plan::winograd {
namespace {

bool sees_only_sum(const Scalar& operand, const Expr& first, const Expr& second, const Plan& plan) {
  bool result = depends_on(operand, first);
  plan::visit({operand}, [&](const Scalar& node) {
    for (const Expr& index :
         node->kind == ScalarKind::load ? std::vector{position_of(node, plan)} : node->indices) {
      const auto stride = stride_of(index, first);
      result = result && stride && stride == stride_of(index, second);
    }
  });
  return result;
}

}  // namespace

std::optional<Convolution> find_convolution(const Stage& stage, const Plan& plan) {
  constexpr int64_t kFewestChannels = 16;
  const auto contraction = as_contraction(stage);
  if (!contraction || contraction->left->type != kType ||
      contraction->right->kind != ScalarKind::load || stage.reduction->variables.size() != 3 ||
      contraction->columns.size() != 1 || !contraction->batches.empty() ||
      is_known_before_running(contraction->left, plan) ||
      std::ranges::any_of(stage.stores, &Store::is_update)) {
    return std::nullopt;
  }
  Convolution convolution{*contraction,
                          {},
                          {},
                          {},
                          contraction->columns[0],
                          is_known_before_running(contraction->right, plan)};
  std::vector<Expr> reduced = stage.reduction->variables;
  size_t found = 0;
  for (const Expr& row : contraction->rows) {
    const auto tap = std::ranges::find_if(reduced, [&](const Expr& variable) {
      const int64_t taps = extent_of(variable).constant().value_or(0);
      return (taps == 3 || taps == 4) && sees_only_sum(contraction->left, row, variable, plan);
    });
    if (tap == reduced.end() || found == 2) {
      convolution.images.push_back(row);
      continue;
    }
    convolution.axes.at(found++) = {row, *tap, static_cast<int>(extent_of(*tap).offset())};
    reduced.erase(tap);
  }
  if (found != 2) return std::nullopt;
  convolution.channel = reduced[0];
  for (const Expr& variable : {convolution.channel, convolution.column}) {
    if (extent_of(variable).constant().value_or(0) < kFewestChannels) return std::nullopt;
  }
  return convolution;
}

}  // namespace sessile::plan::winograd
