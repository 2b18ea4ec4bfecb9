#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "index/expr.h"

namespace sessile {

using Shape = std::vector<Expr>;
using Coordinates = std::vector<Expr>;

/// Holds where every expression is at least zero.
using Guard = std::vector<Expr>;

struct Piece {
  Guard guard;
  int source = 0;
  Coordinates coordinates;

  bool operator==(const Piece&) const = default;
};

/// Says where each element of a view comes from, in terms of `axis_variables` of the view's shape.
/// The first piece whose guard holds wins, and the last has no guard. A fill value is a source of
/// rank zero. Coordinates must be in range wherever their piece wins.
using IndexMap = std::vector<Piece>;

/// A condition on symbols, checked as soon as a run knows them: `condition` must be at least zero.
struct Requirement {
  Expr condition;
  std::string message;
};

/// Variable `k` for axis `k`.
Coordinates axis_variables(const Shape& shape);
Expr element_count(const Shape& shape);
/// The row-major position of an element, and its inverse.
Expr flatten(const Coordinates& coordinates, const Shape& shape);
Coordinates unflatten(const Expr& position, const Shape& shape);

/// Values for variables, by number.
using Substitution = std::map<int, Expr>;
Expr substitute(const Expr& expression, const Substitution& values);
std::vector<Expr> substitute(const std::vector<Expr>& expressions, const Substitution& values);

/// The guard without the conditions that always hold, or nothing if it never holds.
std::optional<Guard> simplify(const Guard& guard);

/// These take a single variable. All but `number_of` also take the zero that stands for one.
int number_of(const Expr& variable);
Expr extent_of(const Expr& variable);
Shape extents_of(const std::vector<Expr>& variables);
bool depends_on(const Expr& expression, const Expr& variable);
/// How much the expression grows for each step of the variable, if it is linear in it.
std::optional<Expr> stride_of(const Expr& expression, const Expr& variable);

/// Solves `coordinate == value` for the variables in `coordinate`, if it counts through
/// [0, extent) exactly once as they run, in the manner of a number's digits.
std::optional<Substitution> invert(const Expr& coordinate, const Expr& extent, const Expr& value);

/// "[a, b, c]"
std::string to_string(const std::vector<Expr>& expressions);

}  // namespace sessile
