#include "plan/analysis/attention.h"

#include <algorithm>
#include <limits>

#include "plan/analysis/access.h"
#include "plan/analysis/contraction.h"
#include "plan/ir/arithmetic.h"

namespace sessile::plan {
namespace {

using enum Attention::Role;

constexpr ElementType kType = ElementType::float32;

/// The value beneath conversions between float32 and narrower floats.
Scalar uncast(Scalar value) {
  const auto fits = [](ElementType type) { return type == kType || is_narrow_float(type); };
  while (is(value, Operation::cast) && fits(value->type) && fits(value->operands[0]->type))
    value = Scalar(value->operands[0]);
  return value;
}

class Matcher {
 public:
  Matcher(std::span<const Stage> stages, const Plan& plan) : stages_(stages), plan_(plan) {}

  std::optional<Attention> run() {
    if (stages_.size() < kRoles) return std::nullopt;
    for (int role = kScores; role < kContraction; ++role) {
      if (!hands_on(role)) return std::nullopt;
    }
    const auto factors = factors_of(stages_[kContraction]);
    if (!factors) return std::nullopt;
    const std::vector<Expr>& keys = stages_[kContraction].reduction->variables;
    const int side = reads((*factors)[0], kWeights, keys) ? 0 : 1;
    found_.weights = (*factors)[side];
    found_.values = (*factors)[1 - side];
    const Scalar& exponential = handed(kExponentials);
    const bool matches =
        found_.weights->type == kType && reads(found_.weights, kWeights, keys) &&
        !reads_ours(found_.values) && reduces(kMaximum, Operation::maximum, kScores) &&
        is(exponential, Operation::exponential) &&
        is(exponential->operands[0], Operation::subtract) &&
        reads(exponential->operands[0]->operands[0], kScores, stages_[kExponentials].variables) &&
        reads(exponential->operands[0]->operands[1], kMaximum, {}) &&
        reduces(kSum, Operation::add, kExponentials) && matches_weights() &&
        !stores_ours(stages_[kContraction]) &&
        std::ranges::none_of(stages_.subspan(kRoles), [&](const Stage& later) {
          return std::ranges::any_of(reads_of(later), [&](BufferId id) { return is_ours(id); });
        });
    if (!matches) return std::nullopt;
    found_.stages.assign(stages_.begin(), stages_.begin() + kRoles);
    return found_;
  }

 private:
  const Scalar& handed(int role) const { return stages_[role].stores[0].value; }

  bool hands_on(int role) const {
    const Stage& stage = stages_[role];
    const Store& store = stage.stores[0];
    const Buffer& buffer = plan_.buffers[store.buffer];
    const bool is_row = role == kMaximum || role == kSum;
    const bool may_be_narrow = role == kScores || role == kWeights;
    const Expr position = store.coordinates.size() == 1 ? store.coordinates[0]
                                                        : flatten(store.coordinates, buffer.shape);
    return buffer.storage == Storage::local && (is_row || stage.stores.size() == 1) &&
           (buffer.type == kType || (may_be_narrow && is_narrow_float(buffer.type))) &&
           stage.variables.empty() == is_row && !stage.is_sequential &&
           (role == kScores || stage.reduction.has_value() == is_row) &&
           position == flatten(stage.variables, extents_of(stage.variables));
  }

  bool is_ours(BufferId id) const {
    return std::ranges::any_of(stages_.first(kContraction), [&](const Stage& stage) {
      return std::ranges::count(stage.stores, id, &Store::buffer) != 0;
    });
  }

  bool reads_ours(const Scalar& value) const {
    return std::ranges::any_of(loads_of({value}),
                               [&](const Scalar& load) { return is_ours(load->buffer); });
  }

  bool stores_ours(const Stage& stage) const {
    return std::ranges::any_of(stage.stores,
                               [&](const Store& store) { return reads_ours(store.value); });
  }

  /// Whether the value is each element of what a stage hands on, in order, as the variables run.
  bool reads(const Scalar& value, int role, const std::vector<Expr>& variables) const {
    const Scalar node = without_widening(value);
    const Shape extents = extents_of(variables);
    return node->kind == ScalarKind::load && node->buffer == stages_[role].stores[0].buffer &&
           position_of(node, plan_) == flatten(variables, extents) &&
           element_count(extents) == element_count(plan_.buffers[node->buffer].shape);
  }

  bool reduces(int role, Operation operation, int source) const {
    const Reduction& reduction = *stages_[role].reduction;
    return reduction.operation == operation && reduction.term->type == kType &&
           reads(reduction.term, source, reduction.variables) && !stores_ours(stages_[role]);
  }

  /// The exponentials times or over a function of their sum, perhaps with zero in place of NaN.
  bool matches_weights() {
    Scalar scaled = uncast(handed(kWeights));
    if (is(scaled, Operation::select)) {
      const Scalar test = scaled->operands[0];
      const Scalar zero = scaled->operands[1];
      scaled = uncast(scaled->operands[2]);
      const auto is_scaled = [&](const Scalar& value) { return uncast(value) == scaled; };
      found_.zeroes_nan = is(test, Operation::bitwise_not) &&
                          is(test->operands[0], Operation::equal) &&
                          std::ranges::all_of(test->operands[0]->operands, is_scaled) &&
                          zero->kind == ScalarKind::literal && zero->literal.as_double() == 0;
      if (!found_.zeroes_nan) return false;
    }
    if (!is(scaled, Operation::multiply) && !is(scaled, Operation::divide)) return false;
    found_.scaling = scaled->operation;
    const Scalar& factor = handed(kSum);
    const bool is_reciprocal = is(factor, Operation::divide) &&
                               factor->operands[0]->kind == ScalarKind::literal &&
                               factor->operands[1]->kind == ScalarKind::reduced;
    found_.normalises =
        handed(kMaximum)->kind == ScalarKind::reduced &&
        (is(scaled, Operation::divide) ? factor->kind == ScalarKind::reduced : is_reciprocal);
    // Only a true normalisation makes a row NaN as a whole or not at all.
    return (found_.normalises || !found_.zeroes_nan) &&
           reads(scaled->operands[0], kExponentials, stages_[kWeights].variables) &&
           reads(scaled->operands[1], kSum, {});
  }

  std::span<const Stage> stages_;
  const Plan& plan_;
  Attention found_;
};

}  // namespace

Scalar Attention::base(const Scalar& maximum) const {
  return with_reduced(stages[kMaximum].stores[0].value, maximum);
}

Scalar Attention::stated_sum(const Scalar& maximum, const Scalar& sum) const {
  if (normalises) return sum;
  return apply(Operation::multiply, {sum, exponential_of_difference(maximum, base(maximum))});
}

Scalar Attention::stated_totals(const Scalar& maximum, const Scalar& sum,
                                const Scalar& totals) const {
  const Scalar factor = with_reduced(stages[kSum].stores[0].value, stated_sum(maximum, sum));
  Scalar result = apply(scaling, {stated_sum(maximum, totals), factor});
  if (!zeroes_nan) return result;
  const Scalar zero = make_number(kType, 0);
  return apply(Operation::select, {apply(Operation::less, {zero, sum}), result, zero});
}

std::optional<Attention> as_attention(std::span<const Stage> stages, const Plan& plan) {
  return Matcher(stages, plan).run();
}

bool uses_reduced(const Scalar& root) {
  bool found = false;
  plan::visit({root},
              [&](const Scalar& node) { found = found || node->kind == ScalarKind::reduced; });
  return found;
}

bool rises_with_reduced(const Scalar& score, int depth) {
  constexpr int kDeepest = 12;
  if (score->kind == ScalarKind::reduced || !uses_reduced(score)) return true;
  const std::vector<Scalar>& operands = score->operands;
  if (depth == kDeepest || score->kind != ScalarKind::operation) return false;
  const auto rises = [&](const Scalar& operand) { return rises_with_reduced(operand, depth + 1); };
  if (is(score, Operation::multiply) || is(score, Operation::divide)) {
    return operands[1]->kind == ScalarKind::literal && operands[1]->literal.as_double() > 0 &&
           rises(operands[0]);
  }
  if (is(score, Operation::hyperbolic_tangent) || is(score, Operation::cast))
    return is_float(score->type) && rises(operands[0]);
  const bool is_select = is(score, Operation::select) && !uses_reduced(operands[0]);
  return (is_select || is(score, Operation::add)) && std::ranges::all_of(operands, rises);
}

std::vector<Scalar> masks_of(const Scalar& score) {
  std::vector<Scalar> masks;
  plan::visit({score}, [&](const Scalar& node) {
    if ((is(node, Operation::add) || is(node, Operation::select)) && uses_reduced(node))
      std::ranges::copy_if(node->operands, std::back_inserter(masks), std::not_fn(uses_reduced));
  });
  return masks;
}

Scalar safe_base(const Scalar& maximum) {
  const Scalar masked = make_number(kType, -std::numeric_limits<double>::infinity());
  return apply(Operation::select,
               {apply(Operation::equal, {maximum, masked}), make_number(kType, 0), maximum});
}

Scalar exponential_of_difference(const Scalar& left, const Scalar& right) {
  return apply(Operation::exponential, {apply(Operation::subtract, {left, right})});
}

}  // namespace sessile::plan
