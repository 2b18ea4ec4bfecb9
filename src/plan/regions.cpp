#include "plan/regions.h"

#include <algorithm>

namespace sessile::plan {
namespace {

/// A guard that holds for `variable < position`, or for the rest.
struct Boundary {
  Expr variable;
  Expr position;
};

std::optional<Boundary> as_boundary(const Expr& condition, const std::vector<Expr>& variables) {
  for (const Expr& variable : variables) {
    const auto stride = stride_of(condition, variable);
    if (stride != 1 && stride != -1) continue;
    const Expr position = stride == 1 ? variable - condition : condition + variable + 1;
    if (!position.has_variables() && is_nonnegative(position) &&
        is_nonnegative(extent_of(variable) - position)) {
      return Boundary{variable, position};
    }
  }
  return std::nullopt;
}

/// Whether the first guard is one bound that implies the second.
bool implies(const Guard& first, const Guard& second) {
  return first.size() == 1 && second.size() == 1 && is_nonnegative(second[0] - first[0]);
}

/// With growing guards, as a concatenation has, the choice is a binary search.
Scalar search(std::span<const std::pair<Guard, Scalar>> cases) {
  if (cases.size() == 1) return cases[0].second;
  const size_t half = cases.size() / 2;
  return make_choice(cases[half - 1].first, search(cases.first(half)), search(cases.subspan(half)));
}

void split(Stage stage, std::vector<Stage>& regions) {
  const Scalar value = stage.stores[0].value;
  const bool is_switch = value->kind == ScalarKind::choice && value->indices.size() == 1;
  const auto boundary = is_switch ? as_boundary(value->indices[0], stage.variables) : std::nullopt;
  if (!boundary) {
    regions.push_back(std::move(stage));
    return;
  }
  const auto& [variable, position] = *boundary;
  const bool holds_first = stride_of(value->indices[0], variable) == -1;
  stage.stores[0].value = value->operands[holds_first ? 0 : 1];
  split(restricted(stage, variable, 0, position), regions);
  stage.stores[0].value = value->operands[holds_first ? 1 : 0];
  split(restricted(stage, variable, position, extent_of(variable)), regions);
}

}  // namespace

Scalar first_match(std::span<const std::pair<Guard, Scalar>> cases) {
  bool is_growing = true;
  for (size_t next = 1; next + 1 < cases.size(); ++next) {
    is_growing = is_growing && implies(cases[next - 1].first, cases[next].first);
  }
  if (is_growing) return search(cases);
  Scalar result = cases.back().second;
  for (size_t position = cases.size() - 1; position-- > 0;) {
    result = make_choice(cases[position].first, cases[position].second, result);
  }
  return result;
}

Stage restricted(const Stage& stage, const Expr& variable, const Expr& begin, const Expr& end) {
  Stage part = stage;
  const Expr inner = fresh_variable(end - begin);
  std::ranges::replace(part.variables, variable, inner);
  part.variables = without_constants(std::move(part.variables));
  substitute(part, {{number_of(variable), begin + inner}});
  return part;
}

std::vector<Stage> split_into_regions(Stage stage) {
  std::vector<Stage> regions;
  split(std::move(stage), regions);
  return regions;
}

}  // namespace sessile::plan
