#include "backend/gpu/schedule/alternatives.h"

#include <algorithm>

#include "backend/gpu/schedule/accesses.h"
#include "backend/gpu/schedule/attention.h"
#include "plan/cost/alternatives.h"

namespace sessile::gpu {
namespace {

/// Counts of rows from `least` up to the next range's are planned as `usual`.
struct Range {
  int64_t least;
  int64_t usual;
};

constexpr Range kRanges[] = {{0, 32}, {65, 256}, {769, 2048}, {6145, 32768}};
/// Each alternative takes time to compile, so a neighbour's serves unless it is this much slower.
constexpr double kWorthwhileGain = 1.3;
/// Rows that are typically more are those of images, and are never one.
constexpr int64_t kMostTokens = 1 << 16;

plan::Kernel under(plan::Kernel kernel, const plan::Condition& condition) {
  kernel.condition = plan::both(kernel.condition, condition);
  return kernel;
}

/// For when each of the open ones among the variables has one value.
plan::Kernel with_one_row(plan::Kernel kernel, std::vector<Expr> rows) {
  std::erase_if(rows, [](const Expr& row) { return extent_of(row).constant().has_value(); });
  const Expr count = count_of(rows);
  Substitution zeros;
  for (const Expr& row : rows) {
    zeros[number_of(row)] = 0;
    std::erase(kernel.shared, row);
    for (plan::Stage& stage : kernel.stages) std::erase(stage.variables, row);
  }
  for (plan::Stage& stage : kernel.stages) substitute(stage, zeros);
  if (kernel.most_rows == 1) return under(std::move(kernel), plan::split_at(count, 1)[0]);
  return under(std::move(kernel),
               {indicator(count - 1) * indicator(1 - count), to_string(count) + " = 1"});
}

Expr open_count(std::vector<Expr> rows) {
  std::erase_if(rows, [](const Expr& row) { return extent_of(row).constant().has_value(); });
  return count_of(rows);
}

std::vector<plan::Kernel> by_rows(const plan::Kernel& kernel, Product product,
                                  const plan::Plan& plan, const Target& target) {
  const Expr rows = count_of(product.rows);
  std::vector<Range> kept;
  for (size_t number = std::size(kRanges); number-- > 0;) {
    const Range range = kRanges[number];
    if (range.least > rows.interval().upper) continue;
    product.usual_rows = range.usual;
    if (!kept.empty() &&
        seconds_as_planned(product, kept.back().usual, plan, target) <
            kWorthwhileGain * seconds_as_planned(product, range.usual, plan, target)) {
      kept.back().least = range.least;
    } else {
      kept.push_back(range);
    }
  }
  std::vector<plan::Kernel> kernels;
  plan::Condition is_fewer;
  for (const auto [least, usual] : kept) {
    const std::array sides = plan::split_at(rows, least);
    kernels.push_back(under(kernel, plan::both(is_fewer, sides[0])));
    kernels.back().usual_rows = usual;
    is_fewer = sides[1];
  }
  return kernels;
}

}  // namespace

std::vector<plan::Kernel> alternatives_of(const plan::Kernel& kernel, const plan::Plan& plan,
                                          const Target& target) {
  const bool is_alone = kernel.stages.size() == 1 && kernel.shared.empty();
  const auto attention = as_fused_attention(kernel, plan, target);
  const auto product = attention  ? attention->scoring
                       : is_alone ? as_product(kernel.stages[0])
                                  : std::nullopt;
  if (!product || count_of(product->rows).constant()) return {kernel};
  if (kernel.most_rows == 1) return {with_one_row(kernel, product->rows)};
  if (attention
          ? count_of(product->rows) == count_of(product->columns)
          : !(count_of(product->batches) * count_of(product->columns) * count_of(product->depths))
                 .constant()) {
    return {kernel};
  }

  const Expr open = open_count(product->rows);
  const bool may_be_one = kernel.condition.holds == 1 && estimate(open) <= kMostTokens &&
                          open.interval().lower <= 1 &&
                          (attention || open == count_of(product->rows));
  const plan::Kernel several = may_be_one ? under(kernel, plan::split_at(open, 2)[0]) : kernel;
  std::vector<plan::Kernel> kernels =
      attention ? std::vector{several} : by_rows(several, *product, plan, target);
  if (may_be_one) kernels.push_back(with_one_row(kernel, product->rows));
  return kernels;
}

}  // namespace sessile::gpu
