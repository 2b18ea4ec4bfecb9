#include "backend/isa/compiler/select/tiles.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

namespace sessile::isa {
namespace {

/// The digits of one variable, found by evaluating the position with all others at zero.
bool probe(const Expr& position, const Expr& variable, std::vector<Linear::Digit>& digits) {
  const int number = number_of(variable);
  const int64_t extent = extent_of(variable).offset();
  const Expr alone = replace(position, [&](const AtomNode& atom) {
    return atom.kind == AtomKind::variable && atom.number != number ? std::optional(Expr(0))
                                                                    : std::nullopt;
  });
  std::vector<int64_t> values(number + 1);
  const auto at = [&](int64_t value) {
    values[number] = value;
    return evaluate(alone, {}, values);
  };
  const auto first = static_cast<std::ptrdiff_t>(digits.size());
  for (int64_t weight = 1, length = 0; weight < extent; weight *= length) {
    const int64_t stride = at(weight) - at(0);
    for (length = 2; length * weight < extent && at(length * weight) == at(0) + length * stride;)
      ++length;
    if (extent % (length * weight) != 0) return false;
    digits.insert(digits.begin() + first, {number, weight, length, stride});
  }
  return true;
}

}  // namespace

int64_t Tile::size() const {
  return std::accumulate(digits.begin(), digits.end(), int64_t{1}, std::multiplies());
}

Tile merge_digits(Tile tile) {
  const Coordinates variables = tile.variables();
  const Element& element = tile.element;
  const auto continues = [&](size_t outer, size_t inner) {
    const auto holds = [&](const Expr& expression) {
      const auto large = stride_of(expression, variables[outer]);
      const auto small = stride_of(expression, variables[inner]);
      return large && small && *large == *small * tile.digits[inner];
    };
    return std::ranges::all_of(element.at, holds) && std::ranges::all_of(element.real, holds) &&
           std::ranges::all_of(element.wanted, holds);
  };
  std::vector<int64_t> digits;
  // The innermost of the digits that each new one stands for.
  std::vector<size_t> innermost;
  Substitution values;
  for (size_t digit = 0; digit < tile.digits.size(); ++digit) {
    if (tile.digits[digit] == 1) continue;
    values[static_cast<int>(digit)] = 0;
    if (!digits.empty() && continues(innermost.back(), digit)) {
      digits.back() *= tile.digits[digit];
      innermost.back() = digit;
    } else {
      digits.push_back(tile.digits[digit]);
      innermost.push_back(digit);
    }
  }
  if (digits == tile.digits) return tile;
  for (size_t number = 0; number < digits.size(); ++number) {
    values[static_cast<int>(innermost[number])] =
        Expr::variable(static_cast<int>(number), digits[number]);
  }
  return {digits, element.with(values)};
}

std::optional<Linear> linearize(const Expr& position, const Coordinates& variables) {
  Linear linear;
  Substitution zeros;
  bool is_split = false;
  for (const Expr& variable : variables) {
    if (variable.constant()) continue;
    zeros[number_of(variable)] = 0;
    const std::optional<Expr> stride = stride_of(position, variable);
    if (stride && stride->constant()) {
      linear.digits.push_back(
          {number_of(variable), 1, extent_of(variable).offset(), stride->offset()});
    } else if (is_split = true; !probe(position, variable, linear.digits)) {
      return std::nullopt;
    }
  }
  linear.offset = substitute(position, zeros);
  if (!is_split) return linear;
  // Probing saw only one line through the space, so the whole is proved.
  if (linear.digits.size() > kMostDigits) return std::nullopt;
  Substitution values;
  Expr expected = linear.offset;
  int number = 0;
  for (const auto& [variable, weight, extent, stride] : linear.digits) {
    const Expr digit = Expr::variable(number++, extent);
    values[variable] = values[variable] + weight * digit;
    expected = expected + stride * digit;
  }
  return substitute(position, values) == expected ? std::optional(linear) : std::nullopt;
}

}  // namespace sessile::isa
