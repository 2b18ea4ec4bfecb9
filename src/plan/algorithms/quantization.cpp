// A product of quantised tensors is a sum of products of small integers, whether the model spells
// it with integer operators or dequantises first. With their zero points subtracted both operands
// fit 16 bits. To stay in 8, the activations keep theirs: the sum of (a - zero) * w is that of a *
// w, less zero times the sum of w, which is known before running. Integer sums wrap, so the two are
// equal.

#include <algorithm>
#include <cmath>
#include <utility>

#include "plan/algorithms/activations.h"
#include "plan/analysis/access.h"
#include "plan/analysis/contraction.h"
#include "plan/analysis/dependences.h"
#include "plan/analysis/padded_load.h"
#include "plan/ir/arithmetic.h"
#include "plan/passes.h"

namespace sessile::plan {
namespace {

constexpr ElementType kWide = ElementType::int32;

/// Rewrites one stage.
class Narrower {
 public:
  Narrower(Plan& plan, Stage& stage, const Quantized& weight, ElementType weight_type)
      : plan_(plan),
        stage_(stage),
        weight_(weight),
        weights_(cast(cast(steps_of(weight), weight_type), kWide)) {
    for (const Expr& variable : stage.variables) {
      if (depends_on(weights_, variable) || (weight.scale && depends_on(weight.scale, variable)))
        preparation_.variables.push_back(variable);
    }
    preparation_.reduction = {Operation::add, stage.reduction->variables, weights_};
    inherit(preparation_, stage);
  }

  /// `left` less `zero`, which may be null, is the activations' steps. Gives what must be prepared.
  Stage run(const Scalar& left, const Scalar& zero, const Scalar& scale) && {
    stage_.reduction->term = apply(Operation::multiply, {cast(left, kWide), weights_});
    Scalar sum = make_reduced(kWide);
    if (zero && !(zero->kind == ScalarKind::literal && zero->literal.bits == 0)) {
      sum = apply(Operation::subtract,
                  {sum, zero->kind == ScalarKind::literal
                            ? prepared(apply(Operation::multiply, {zero, sum}))
                            : apply(Operation::multiply, {zero, prepared(sum)})});
    }
    if (scale) {
      const ElementType type = stage_type_;
      rescale(cast(sum, type),
              apply(Operation::multiply, {cast(scale, type), cast(weight_.scale, type)}));
    } else {
      rewrite(stage_, {},
              [&](const Scalar& node) { return node->kind == ScalarKind::reduced ? sum : node; });
    }
    return std::move(preparation_);
  }

 private:
  /// The sum times `factor`, plus `offset`.
  struct Line {
    Scalar factor;
    Scalar offset;
  };

  Scalar prepared(const Scalar& value) {
    const Coordinates& place = preparation_.variables;
    const BufferId buffer =
        plan_.add({value->type, extents_of(place), Storage::prepared, "for each column"});
    preparation_.stores.push_back({buffer, place, value});
    return make_load(value->type, buffer, place);
  }

  bool can_prepare(const Scalar& value) const {
    return is_known_before_running(value, plan_) &&
           variables_in(value, stage_.variables).size() ==
               variables_in(value, preparation_.variables).size();
  }

  /// A bias, and the division by the next scale, join the scales in one multiply-add.
  void rescale(const Scalar& sum, const Scalar& factor) {
    std::map<Scalar, Line> lines;
    const auto along = [&](const Line& line) {
      const Scalar value = line.offset ? apply(Operation::multiply_add,
                                               {sum, prepared(line.factor), prepared(line.offset)})
                                       : apply(Operation::multiply, {sum, prepared(line.factor)});
      return lines.emplace(value, line).first->first;
    };
    const Scalar start =
        can_prepare(factor) ? along({factor}) : apply(Operation::multiply, {sum, factor});
    rewrite(stage_, {}, [&](const Scalar& node) {
      if (node->kind == ScalarKind::reduced) return start;
      const auto known = node->operands.size() == 2 ? lines.find(node->operands[0]) : lines.end();
      if (known == lines.end() || !can_prepare(node->operands[1])) return node;
      const auto [slope, offset] = known->second;
      const Scalar& other = node->operands[1];
      if (is(node, Operation::add) && !offset) return along({slope, other});
      if (!is(node, Operation::divide) || other->kind != ScalarKind::literal ||
          !std::isnormal(other->literal.as_double()))
        return node;
      return along({apply(Operation::divide, {slope, other}),
                    offset ? apply(Operation::divide, {offset, other}) : nullptr});
    });
  }

  Plan& plan_;
  Stage& stage_;
  ElementType stage_type_ = stage_.reduction->term->type;
  const Quantized& weight_;
  Scalar weights_;
  Stage preparation_;
};

/// Gives the stage that prepares for it, which has no stores if there is nothing to do.
Stage narrow(Stage& stage, Plan& plan, const Definitions& definitions, Activations& activations,
             const Options& options) {
  auto factors = factors_of(stage);
  if (!factors) return {};
  if (is_known_before_running((*factors)[0], plan)) std::swap((*factors)[0], (*factors)[1]);
  const auto left = as_padded_load((*factors)[0]);
  if (!left || left->fill != 0 || !is_known_before_running((*factors)[1], plan)) return {};
  const std::vector<Expr>& terms = stage.reduction->variables;
  const auto activation = activations.find(left->load);
  const auto weight = activation ? as_quantized((*factors)[1], definitions) : std::nullopt;
  if (!activation || !weight || weight->meaning ||
      (weight->scale && !variables_in(weight->scale, terms).empty()))
    return {};

  // Integer sums wrap by definition, but a float sum must not.
  const Expr depth = element_count(extents_of(terms));
  const Range weights = range_of_steps(*weight, definitions);
  const int64_t largest =
      range_of_steps(*activation, definitions).magnitude() * weights.magnitude();
  if (!weights.fits<int16_t>() || !depth.constant() ||
      (activation->scale && depth.offset() > INT32_MAX / std::max<int64_t>(largest, 1)))
    return {};
  const auto product = as_contraction(stage);
  if (product && product->right != (*factors)[1]) return {};
  Narrower narrower(plan, stage, *weight,
                    weights.fits<int8_t>() ? ElementType::int8 : ElementType::int16);

  // Padding becomes the zero point, which must then be a literal byte.
  const ElementType byte = options.activation_byte;
  const Scalar zero = activations.zero_of_bytes(*activation);
  const int64_t fill =
      zero && zero->kind == ScalarKind::literal ? zero->literal.as_integer() : INT32_MAX;
  const Literal padding = Literal::from_integer(byte, fill);
  const bool has_bytes = zero && (left->guard.empty() || padding.as_integer() == fill);
  const bool is_fixed = element_count(extents_of(variables_in((*factors)[1], stage.variables)))
                            .constant()
                            .has_value();
  if (has_bytes && is_fixed &&
      (product ? options.multiply_bytes && weights.fits<int8_t>() &&
                     left->has_words(terms.back(), 4, plan)
               : !reduces_along_memory(stage, plan))) {
    return std::move(narrower).run(
        left->from(activations.bytes_of(left->load->buffer, *activation), padding), zero,
        activation->scale);
  }
  if (!options.multiply_pairs || !product || !is_fixed || !left->has_words(terms.back(), 2, plan))
    return {};
  return std::move(narrower).run(
      left->from(activations.steps_of(left->load->buffer, *activation), {ElementType::int16, 0}),
      nullptr, activation->scale);
}

}  // namespace

void narrow_quantized_products(Plan& plan, const Options& options) {
  const Definitions definitions(plan);
  Activations activations(plan, definitions, options.activation_byte);
  std::vector<Stage> preparations;
  for (Step& step : plan.steps) {
    auto* kernel = std::get_if<Kernel>(&step);
    preparations.push_back(kernel != nullptr
                               ? narrow(kernel->stages[0], plan, definitions, activations, options)
                               : Stage());
  }
  activations.replace_floats();
  auto preparation = preparations.begin();
  for (Step& step : std::exchange(plan.steps, {})) {
    if (Stage& stage = *preparation++; !stage.stores.empty())
      plan.steps.emplace_back(Kernel{.stages = {std::move(stage)}, .is_sealed = true});
    plan.steps.push_back(std::move(step));
  }
  remove_unread_stores(plan);
}

}  // namespace sessile::plan
