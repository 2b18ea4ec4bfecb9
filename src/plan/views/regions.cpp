#include "plan/views/regions.h"

#include <algorithm>
#include <utility>

#include "plan/analysis/contraction.h"
#include "plan/passes.h"

namespace sessile::plan {
namespace {

constexpr size_t kMostProgressions = 24;
constexpr int64_t kLongestEnumeration = 1 << 13;

bool tests_only(const Expr& condition, const Expr& variable) {
  bool result = depends_on(condition, variable);
  visit_atoms(condition, [&](const Atom& atom) {
    result = result && atom->kind != AtomKind::symbol && atom->kind != AtomKind::lookup &&
             (atom->kind != AtomKind::variable || atom->number == number_of(variable));
  });
  return result;
}

/// The conditions of a scalar that test one variable alone, with that variable numbered zero.
class Conditions {
 public:
  Conditions(const Scalar& scalar, const Expr& variable) {
    const Substitution renaming = {{number_of(variable), Expr::variable(0, extent_of(variable))}};
    plan::visit({scalar}, [&](const Scalar& node) {
      if (node->kind != ScalarKind::choice) return;
      for (const Expr& condition : node->indices) {
        if (tests_only(condition, variable))
          tests_[node.get()].push_back(substitute(condition, renaming));
      }
    });
  }

  bool empty() const { return tests_.empty(); }

  /// How the conditions that matter come out for one value.
  void trace(const Scalar& node, int64_t value, std::set<const ScalarNode*>& seen,
             std::vector<bool>& path) const {
    if (node->operands.empty() || !seen.insert(node.get()).second) return;
    std::span<const Scalar> reached = node->operands;
    if (const auto tests = tests_.find(node.get()); tests != tests_.end()) {
      path.push_back(std::ranges::all_of(
          tests->second, [&](const Expr& test) { return evaluate(test, {}, {&value, 1}) >= 0; }));
      if (!path.back()) {
        reached = reached.last(1);
      } else if (tests->second.size() == node->indices.size()) {
        reached = reached.first(1);
      }
    }
    for (const Scalar& operand : reached) trace(operand, value, seen, path);
  }

 private:
  std::map<const ScalarNode*, Guard> tests_;
};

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

Stage with_values(const Stage& stage, const Expr& variable, const Expr& first, int64_t step,
                  const Expr& count) {
  Stage part = stage;
  const Expr inner = fresh_variable(count);
  std::ranges::replace(part.variables, variable, inner);
  part.variables = without_constants(std::move(part.variables));
  substitute(part, {{number_of(variable), first + inner * step}});
  return part;
}

void split(Stage stage, std::vector<Stage>& regions);

bool split_progressions(const Stage& stage, std::vector<Stage>& regions) {
  for (const Expr& variable : stage.variables) {
    const std::vector<Progression> parts = progressions_of(stage.stores[0].value, variable);
    if (parts.size() < 2 || regions.size() + parts.size() > 2 * kMostProgressions) continue;
    for (const auto& [first, step, count] : parts)
      split(with_values(stage, variable, first, step, count), regions);
    return true;
  }
  return false;
}

void split(Stage stage, std::vector<Stage>& regions) {
  const Scalar value = stage.stores[0].value;
  const bool is_switch = value->kind == ScalarKind::choice && value->indices.size() == 1;
  const auto boundary = is_switch ? as_boundary(value->indices[0], stage.variables) : std::nullopt;
  if (!boundary) {
    if (!is_switch || !split_progressions(stage, regions)) regions.push_back(std::move(stage));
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
  return with_values(stage, variable, begin, 1, end - begin);
}

std::vector<Progression> progressions_of(const Scalar& scalar, const Expr& variable) {
  const int64_t extent = extent_of(variable).constant().value_or(0);
  if (extent < 2 || extent > kLongestEnumeration) return {};
  const Conditions conditions(scalar, variable);
  if (conditions.empty()) return {};
  std::vector<Progression> parts;
  std::map<std::vector<bool>, size_t> latest;
  for (int64_t value = 0; value < extent; ++value) {
    std::set<const ScalarNode*> seen;
    std::vector<bool> path;
    conditions.trace(scalar, value, seen, path);
    if (const auto found = latest.find(path); found != latest.end()) {
      Progression& part = parts[found->second];
      if (part.count == 1) part.step = value - part.first;
      if (value == part.first + (part.step * part.count)) {
        ++part.count;
        continue;
      }
    }
    if (parts.size() == kMostProgressions) return {};
    latest[path] = parts.size();
    parts.push_back({value, 1, 1});
  }
  return parts;
}

void sort_reduction(Stage& stage) {
  if (!factors_of(stage)) return;
  for (const Expr& variable : stage.reduction->variables) {
    const std::vector<Progression> parts = progressions_of(stage.reduction->term, variable);
    if (std::ranges::all_of(parts, [](const Progression& part) { return part.step == 1; }))
      continue;
    std::vector<Scalar> factors = stage.reduction->term->operands;
    for (Scalar& factor : factors) {
      std::vector<std::pair<Guard, Scalar>> cases;
      int64_t start = 0;
      for (const auto& [first, step, count] : parts) {
        // Two steps, because only a variable of the part's own extent decides the guards.
        const Expr inner = fresh_variable(count);
        Scalar value = substitute(factor, {{number_of(variable), first + inner * step}});
        if (count > 1) value = substitute(value, {{number_of(inner), variable - start}});
        start += count;
        cases.emplace_back(Guard{start - 1 - variable}, value);
      }
      factor = first_match(cases);
    }
    stage.reduction->term = make_operation(Operation::multiply, factors[0]->type, factors);
  }
}

std::vector<Stage> split_into_regions(Stage stage) {
  if (stage.reduction || !is_copy(stage)) return {std::move(stage)};
  std::vector<Stage> regions;
  split(std::move(stage), regions);
  std::erase_if(regions, [](const Stage& region) {
    return element_count(extents_of(region.variables)) == 0;
  });
  return regions;
}

void split_stages(Plan& plan) {
  for (Step& step : std::exchange(plan.steps, {})) {
    auto* kernel = std::get_if<Kernel>(&step);
    if (kernel == nullptr) {
      plan.steps.push_back(std::move(step));
      continue;
    }
    for (Stage& region : split_into_regions(std::move(kernel->stages[0]))) {
      sort_reduction(region);
      split_divided_variables(region);
      plan.steps.emplace_back(Kernel{{}, {std::move(region)}});
    }
  }
}

}  // namespace sessile::plan
