#include "backend/cpu/tiling.h"

#include <algorithm>

namespace sessile::cpu {

using plan::Stage;

Tile cut_variable(const Expr& variable, const Expr& size) {
  const Expr extent = extent_of(variable);
  const Expr outer = plan::fresh_variable(ceiling_divide(extent, size));
  const Expr inner =
      size == 1 ? Expr(0) : plan::fresh_variable(minimum(size, extent - outer * size));
  return {outer, inner, outer * size + inner};
}

int64_t even_size(int64_t extent, int64_t most) {
  return ceiling_divide(extent, maximum(ceiling_divide(extent, most), 1)).offset();
}

Expr upper_bound(const Expr& extent) {
  // Variables only ever shorten a tile.
  return replace(extent, [](const AtomNode& atom) {
    return atom.kind == AtomKind::variable ? std::optional<Expr>(0) : std::nullopt;
  });
}

Expr flatten_variables(Stage& stage, const std::vector<Expr>& variables) {
  if (variables.size() <= 1) return variables.empty() ? Expr(0) : variables[0];
  const Shape extents = extents_of(variables);
  Expr whole = plan::fresh_variable(element_count(extents));
  const Coordinates digits = unflatten(whole, extents);
  Substitution values;
  for (size_t digit = 0; digit < digits.size(); ++digit)
    values[number_of(variables[digit])] = digits[digit];
  substitute(stage, values);
  std::ranges::replace(stage.variables, variables.back(), whole);
  std::erase_if(stage.variables,
                [&](const Expr& variable) { return std::ranges::count(variables, variable) > 0; });
  return whole;
}

std::vector<Expr> flattenable_suffix(std::span<const Stage> stages, std::vector<Expr> variables) {
  constexpr int64_t kShortestRun = 16;
  if (variables.empty()) return variables;
  auto first = variables.begin();
  for (const Stage& stage : stages) {
    for (const plan::Store& store : stage.stores) {
      auto start = variables.end();
      Expr stride = 1;
      while (start != variables.begin() &&
             stride_of(store.coordinates[0], *(start - 1)) == stride) {
        --start;
        stride = stride * extent_of(*start);
      }
      if (estimate(stride) >= kShortestRun) first = std::max(first, start);
    }
  }
  variables.erase(variables.begin(), first);
  return variables;
}

}  // namespace sessile::cpu
