#include "backend/cpu/left_operand.h"

#include <algorithm>

#include "backend/cpu/tiling.h"
#include "plan/analysis/guards.h"
#include "plan/views/regions.h"

namespace sessile::cpu {
namespace {

using plan::Scalar;
using plan::ScalarKind;

bool has_lookups(const Expr& expression) {
  bool found = false;
  visit_atoms(expression,
              [&](const Atom& atom) { found = found || atom->kind == AtomKind::lookup; });
  return found;
}

std::optional<Expr> pointer_stride(const Scalar& operand, const Expr& variable) {
  std::optional<Expr> common;
  bool fits = true;
  plan::visit({operand}, [&](const Scalar& node) {
    if (node->kind == ScalarKind::load) {
      // Pointers are computed on both sides of a guard, where a lookup would not be safe.
      const auto stride = stride_of(node->indices[0], variable);
      fits = fits && stride && !stride->has_variables() && is_nonnegative(*stride) &&
             common.value_or(*stride) == *stride &&
             (node == operand || !has_lookups(node->indices[0]));
      common = stride;
    } else if (node->kind == ScalarKind::choice) {
      fits = fits && std::ranges::none_of(node->indices, [&](const Expr& condition) {
               return depends_on(condition, variable) || has_lookups(condition);
             });
    } else {
      fits = fits && node->kind == ScalarKind::literal;
    }
  });
  return fits ? common : std::nullopt;
}

/// Rewrites an expression to be linear in `member`, and adds the conditions under which that is
/// right: that no division carries while `member` runs.
std::optional<Expr> without_carries(const Expr& expression, const Expr& member, Guard& conditions) {
  Expr sum = expression.offset();
  for (const Term& term : expression.terms()) {
    Expr product = term.coefficient;
    for (const Atom& atom : term.factors) {
      Expr factor = Expr::from_atom(atom);
      if (atom->kind >= AtomKind::minimum) {
        const auto left = without_carries(atom->left, member, conditions);
        const auto right = without_carries(atom->right, member, conditions);
        if (!left || !right || depends_on(*left, member) || depends_on(*right, member))
          return std::nullopt;
        factor = atom->kind == AtomKind::minimum ? minimum(*left, *right) : maximum(*left, *right);
      } else if (atom->kind != AtomKind::variable && depends_on(factor, member)) {
        if (atom->kind != AtomKind::quotient && atom->kind != AtomKind::modulo) return std::nullopt;
        const auto dividend = without_carries(atom->left, member, conditions);
        const auto step = dividend ? stride_of(*dividend, member) : std::nullopt;
        if (!step || !is_nonnegative(*step) || atom->right.has_variables()) return std::nullopt;
        const Expr start = *dividend - *step * member;
        conditions.push_back(atom->right - 1 - start % atom->right -
                             *step * (extent_of(member) - 1));
        factor = atom->kind == AtomKind::quotient ? start / atom->right
                                                  : start % atom->right + *step * member;
      }
      product = product * factor;
    }
    sum = sum + product;
  }
  return sum;
}

}  // namespace

std::vector<Segment> segments_of(const Scalar& operand, const Expr& variable) {
  const std::vector<plan::Progression> parts = plan::progressions_of(operand, variable);
  if (parts.size() < 2 ||
      std::ranges::any_of(parts, [](const auto& part) { return part.step != 1; })) {
    return {{0, variable, operand, pointer_stride(operand, variable)}};
  }
  std::vector<Segment> segments;
  for (const plan::Progression& part : parts) {
    const Expr inner = plan::fresh_variable(part.count);
    const Scalar value = substitute(operand, {{number_of(variable), part.first + inner}});
    segments.push_back({part.first, inner, value, pointer_stride(value, inner)});
  }
  return segments;
}

bool is_made_of_words(const Scalar& operand, const Expr& variable, int count) {
  const std::vector<Segment> segments = segments_of(operand, variable);
  return extent_of(variable).constant().value_or(1) % count == 0 && segments.size() == 1 &&
         segments[0].stride == 1;
}

RowPointers::RowPointers(KernelBuilder& builder, const std::vector<Segment>& segments, int lanes,
                         int word)
    : builder_(builder) {
  Expr longest = 1;
  for (const Segment& segment : segments)
    longest = maximum(longest, upper_bound(extent_of(segment.variable)));
  for (const Segment& segment : segments) {
    if (!segment.stride) continue;
    const Expr& stride = *segment.stride;
    plan::visit({segment.value}, [&](const Scalar& node) {
      if (node->kind != ScalarKind::literal ||
          padding_.contains({node->literal.bits, stride.hash()}))
        return;
      // Only the elements that are read are filled, but for short steps and whole words. A row of
      // one word has a stride of zero.
      const bool is_dense = word > 1 || stride == 1 || stride == 2;
      const Expr step = is_dense ? 1 : stride;
      const Expr length = longest * (word > 1 ? word : stride);
      const Value row = builder.reserve(node->type, length + 1);
      padding_[{node->literal.bits, stride.hash()}] = row;
      const Expr position = plan::fresh_variable(is_dense ? length : longest);
      const auto fill = [&](const Lanes& where) {
        builder.store(builder.offset(row, builder.index(position * step)),
                      builder.literal(node->literal, where.count), where.mask);
      };
      if (is_dense && !position.constant()) {
        vector_loop(builder, position, lanes, false, fill);
      } else {
        builder.loops(std::array{position}, [&] { fill({}); });
      }
    });
  }
}

Value RowPointers::find(const Segment& segment) {
  builder_.bind(segment.variable, builder_.integer(0));
  return find(segment.value, segment.stride.value_or(0));
}

Value RowPointers::find(const Scalar& node, const Expr& stride) {
  if (node->kind == ScalarKind::literal) return padding_.at({node->literal.bits, stride.hash()});
  if (node->kind == ScalarKind::load) return builder_.address(node->buffer, node->indices[0]);
  const Value condition = builder_.holds(node->indices);
  const Value inside = find(node->operands[0], stride);
  return builder_.select(condition, inside, find(node->operands[1], stride));
}

std::optional<Interior> interior_of(const Scalar& operand, const Expr& row, int rows,
                                    const std::vector<Expr>& reduced) {
  if (operand->kind != ScalarKind::choice) return std::nullopt;
  const Scalar& load = operand->operands[0];
  if (load->kind != ScalarKind::load || row.constant() || rows == 1 ||
      has_lookups(load->indices[0]))
    return std::nullopt;

  Interior interior{{extent_of(row) - rows - row}, {}, plan::fresh_variable(rows)};
  const auto linear = [&](const Expr& index) {
    return without_carries(substitute(index, {{number_of(row), row + interior.member}}),
                           interior.member, interior.guard);
  };
  std::vector<Expr> running = reduced;
  running.push_back(interior.member);
  for (const Expr& condition : operand->indices) {
    const auto along = linear(condition);
    const auto lowest =
        along && !has_lookups(condition) ? plan::least_over(*along, running) : std::nullopt;
    if (!lowest) return std::nullopt;
    interior.guard.push_back(*lowest);
  }
  const auto position = linear(load->indices[0]);
  const auto guard = simplify(interior.guard);
  const auto varies = [&](const Expr& condition) {
    return std::ranges::any_of(
        reduced, [&](const Expr& variable) { return depends_on(condition, variable); });
  };
  if (!position || !guard || std::ranges::any_of(*guard, varies)) return std::nullopt;
  interior.guard = *guard;
  interior.value = plan::make_load(load->type, load->buffer, {*position});
  return interior;
}

}  // namespace sessile::cpu
