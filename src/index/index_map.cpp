#include "index/index_map.h"

#include <algorithm>

#include "base/error.h"
#include "index/atom.h"

namespace sessile {
namespace {

bool is_variable(const AtomNode& atom, int number) {
  return atom.kind == AtomKind::variable && atom.number == number;
}

bool mentions(const Expr& expression, int number);

bool mentions(const AtomNode& atom, int number) {
  if (atom.kind == AtomKind::variable) return atom.number == number;
  return mentions(atom.left, number) ||
         (atom.kind > AtomKind::lookup && mentions(atom.right, number));
}

bool mentions(const Expr& expression, int number) {
  return expression.has_variables() &&
         std::ranges::any_of(expression.terms(), [&](const Term& term) {
           return std::ranges::any_of(
               term.factors, [&](const Atom& factor) { return mentions(*factor, number); });
         });
}

const AtomNode& variable_atom(const Expr& variable) {
  const AtomNode* atom = variable.atom();
  ensure(atom != nullptr && atom->kind == AtomKind::variable, "expected a single variable");
  return *atom;
}

}  // namespace

Coordinates axis_variables(const Shape& shape) {
  Coordinates variables;
  for (const Expr& extent : shape) {
    variables.push_back(Expr::variable(static_cast<int>(variables.size()), extent));
  }
  return variables;
}

Expr element_count(const Shape& shape) {
  Expr count = 1;
  for (const Expr& extent : shape) count = count * extent;
  return count;
}

Expr flatten(const Coordinates& coordinates, const Shape& shape) {
  ensure(coordinates.size() == shape.size(), "coordinates and shape differ in rank");
  Expr position;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    position = position * shape[axis] + coordinates[axis];
  }
  return position;
}

Coordinates unflatten(const Expr& position, const Shape& shape) {
  Coordinates coordinates(shape.size());
  const auto outermost =
      std::ranges::find_if(shape, [](const Expr& extent) { return extent != 1; });
  Expr stride = 1;
  for (auto axis = std::ssize(shape) - 1; axis >= outermost - shape.begin(); --axis) {
    // The position is in range, so the outermost digit needs no remainder.
    const Expr above = position / stride;
    coordinates[axis] = axis == outermost - shape.begin() ? above : above % shape[axis];
    stride = stride * shape[axis];
  }
  return coordinates;
}

Expr substitute(const Expr& expression, const Substitution& values) {
  if (!expression.has_variables()) return expression;
  return replace(expression, [&](const AtomNode& atom) -> std::optional<Expr> {
    if (atom.kind != AtomKind::variable) return std::nullopt;
    const auto found = values.find(atom.number);
    return found == values.end() ? std::nullopt : std::optional(found->second);
  });
}

std::vector<Expr> substitute(const std::vector<Expr>& expressions, const Substitution& values) {
  std::vector<Expr> results;
  results.reserve(expressions.size());
  for (const Expr& expression : expressions) results.push_back(substitute(expression, values));
  return results;
}

std::optional<Guard> simplify(const Guard& guard) {
  Guard open;
  for (const Expr& condition : guard) {
    if (is_nonnegative(condition)) continue;
    if (is_nonnegative(-condition - 1)) return std::nullopt;
    if (std::ranges::find(open, condition) == open.end()) open.push_back(condition);
  }
  return open;
}

int number_of(const Expr& variable) { return variable_atom(variable).number; }

Expr extent_of(const Expr& variable) {
  return variable.constant() ? Expr(1) : variable_atom(variable).right;
}

Shape extents_of(const std::vector<Expr>& variables) {
  Shape extents;
  for (const Expr& variable : variables) extents.push_back(extent_of(variable));
  return extents;
}

bool depends_on(const Expr& expression, const Expr& variable) {
  return !variable.constant() && mentions(expression, number_of(variable));
}

std::optional<Expr> stride_of(const Expr& expression, const Expr& variable) {
  if (variable.constant()) return 0;
  const int number = number_of(variable);
  Expr stride;
  for (const Term& term : expression.terms()) {
    bool found = false;
    for (size_t position = 0; position < term.factors.size(); ++position) {
      const AtomNode& factor = *term.factors[position];
      if (!mentions(factor, number)) continue;
      if (found || !is_variable(factor, number)) return std::nullopt;
      found = true;
      stride = stride + detail::cofactor(term, position);
    }
  }
  return stride;
}

std::optional<Substitution> invert(const Expr& coordinate, const Expr& extent, const Expr& value) {
  std::vector<Expr> remaining;
  visit_atoms(coordinate, [&](const Atom& atom) {
    if (atom->kind != AtomKind::variable) return;
    const Expr variable = Expr::from_atom(atom);
    if (std::ranges::find(remaining, variable) == remaining.end()) remaining.push_back(variable);
  });
  std::vector<Expr> digits;
  Expr stride = 1;
  while (!remaining.empty()) {
    const auto next = std::ranges::find_if(
        remaining, [&](const Expr& variable) { return stride_of(coordinate, variable) == stride; });
    if (next == remaining.end()) return std::nullopt;
    stride = stride * extent_of(*next);
    digits.insert(digits.begin(), *next);
    remaining.erase(next);
  }
  if (stride != extent || flatten(digits, extents_of(digits)) != coordinate) return std::nullopt;
  const Coordinates values = unflatten(value, extents_of(digits));
  Substitution solution;
  for (size_t digit = 0; digit < digits.size(); ++digit) {
    solution[number_of(digits[digit])] = values[digit];
  }
  return solution;
}

std::string to_string(const std::vector<Expr>& expressions) {
  std::string text;
  for (const Expr& expression : expressions)
    text += (text.empty() ? "" : ", ") + to_string(expression);
  return "[" + text + "]";
}

}  // namespace sessile
