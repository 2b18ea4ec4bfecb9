#include "plan/analysis/quantized.h"

#include <algorithm>
#include <set>

#include "plan/ir/arithmetic.h"

namespace sessile::plan {
namespace {

/// Looks through stored tensors, and through conversions between floats, which only round.
Scalar unwrapped(Scalar value, const Sources& sources) {
  for (Scalar previous; value != previous;) {
    previous = value;
    const bool converts =
        is(value, Operation::cast) && is_float(value->type) && is_float(value->operands[0]->type);
    value = converts ? Scalar(value->operands[0]) : sources.definition_of(value);
  }
  return value;
}

/// Takes a subtrahend off as the zero point, unless there is one already.
void take_zero(Scalar& steps, Quantized& found, const Sources& sources) {
  if (found.zero || !is(steps, Operation::subtract)) return;
  found.zero = steps->operands[1];
  steps = unwrapped(steps->operands[0], sources);
}

Quantized with_code(Quantized found, Scalar steps, const Sources& sources) {
  // A difference that wraps is a code of its own.
  if (is_signed_integer(steps->type) && size_of(steps->type) > 1 &&
      sources.range_of(steps).fits<int16_t>())
    take_zero(steps, found, sources);
  found.range = sources.range_of(steps);
  found.code = std::move(steps);
  return found;
}

/// The value in terms of the one byte that decides it, which goes to `code`, or null.
Scalar in_terms_of_byte(const Scalar& given, Scalar& code, int& budget, const Sources& sources) {
  const Scalar value = sources.definition_of(given);
  if (--budget < 0) return nullptr;
  if (value->kind == ScalarKind::literal) return value;
  if (value->type == ElementType::uint8) {
    if (!code) code = value;
    return are_equal(code, value) ? make_reduced(value->type) : nullptr;
  }
  if (value->kind != ScalarKind::operation) return nullptr;
  std::vector<Scalar> operands;
  for (const Scalar& operand : value->operands) {
    if (!operands.emplace_back(in_terms_of_byte(operand, code, budget, sources))) return nullptr;
  }
  return make_operation(value->operation, value->type, std::move(operands));
}

std::optional<Quantized> as_steps(const Scalar& given, const Sources& sources) {
  Scalar steps = unwrapped(given, sources);
  Quantized found;
  take_zero(steps, found, sources);
  if (is(steps, Operation::cast) && is_integer(steps->operands[0]->type)) {
    found = with_code(found, unwrapped(steps->operands[0], sources), sources);
  } else {
    int budget = 128;
    found.meaning = in_terms_of_byte(steps, found.code, budget, sources);
    if (!found.meaning || !found.code) return std::nullopt;
    found.range = {0, sources.range_of(found.code).highest};
  }
  if (found.range.highest - found.range.lowest > UINT8_MAX) return std::nullopt;
  return found;
}

/// Up to `factors` of them, as where attention scales what was dequantised.
std::optional<Quantized> as_scaled(const Scalar& product, int factors, const Sources& sources) {
  if (factors == 0 || !is_float(product->type) || !is(product, Operation::multiply))
    return std::nullopt;
  for (const size_t side : {0, 1}) {
    if (std::optional<Quantized> found = as_steps(product->operands[side], sources)) {
      found->scale = product->operands[1 - side];
      return found;
    }
  }
  for (const size_t side : {0, 1}) {
    auto found = as_scaled(unwrapped(product->operands[side], sources), factors - 1, sources);
    if (found && found->scale->type == product->type) {
      found->scale = apply(Operation::multiply, {found->scale, product->operands[1 - side]});
      return found;
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<Quantized> as_quantized(const Scalar& given, const Sources& sources) {
  constexpr int kMostScales = 3;
  const Scalar value = unwrapped(given, sources);
  if (value->type == ElementType::int32) return with_code({}, value, sources);
  if (!is_float(value->type) || !is(value, Operation::cast) ||
      !is_integer(value->operands[0]->type))
    return as_scaled(value, kMostScales, sources);
  std::optional<Quantized> found = as_steps(value, sources);
  if (found) found->scale = make_number(value->type, 1);
  return found;
}

int64_t block_along(const Quantized& value, const Expr& variable) {
  std::vector<Scalar> parameters = {value.scale};
  if (value.zero) parameters.push_back(value.zero);
  const int64_t extent = extent_of(variable).offset();
  std::set<int64_t, std::greater<>> blocks = {extent};
  plan::visit(parameters, [&](const Scalar& node) {
    for (const Expr& index : node->indices) {
      visit_atoms(index, [&](const Atom& atom) {
        if (atom->kind == AtomKind::quotient && atom->right.constant() &&
            atom->right.offset() < extent)
          blocks.insert(atom->right.offset());
      });
    }
  });
  for (const int64_t block : blocks) {
    const Expr within = fresh_variable(block);
    const Substitution digits = {
        {number_of(variable), fresh_variable(ceiling_divide(extent, block)) * block + within}};
    if (std::ranges::none_of(parameters, [&](const Scalar& each) {
          return depends_on(substitute(each, digits), within);
        }))
      return block;
  }
  return 1;
}

}  // namespace sessile::plan
