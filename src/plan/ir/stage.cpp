#include "plan/ir/stage.h"

#include <algorithm>
#include <atomic>

#include "base/tensor.h"

namespace sessile::plan {
namespace {

/// The stage's lists of variables: the free ones, then the reduction's.
std::vector<std::vector<Expr>*> variable_lists(Stage& stage) {
  std::vector<std::vector<Expr>*> lists = {&stage.variables};
  if (stage.reduction) lists.push_back(&stage.reduction->variables);
  return lists;
}

int64_t count_divisions(const Expr& expression) {
  int64_t count = 0;
  visit_atoms(expression, [&](const Atom& atom) {
    count += atom->kind == AtomKind::quotient || atom->kind == AtomKind::modulo ? 1 : 0;
  });
  return count;
}

/// The extent of the low digit that would let the division see whole digits of `variable`.
std::optional<Expr> low_extent(const AtomNode& division, const Expr& variable) {
  const auto stride = stride_of(division.left, variable);
  if (!stride || *stride == 0 || stride->has_variables()) return std::nullopt;
  const auto low = exact_quotient(division.right, *stride);
  if (!low || *low == 1 || !is_nonnegative(*low)) return std::nullopt;
  const auto high = exact_quotient(extent_of(variable), *low);
  return high && *high != 1 && is_nonnegative(*high) ? low : std::nullopt;
}

bool split_one(Stage& stage) {
  std::vector<Atom> divisions;
  visit_indices(stage, [&](const Expr& index) {
    visit_atoms(index, [&](const Atom& atom) {
      if (atom->kind == AtomKind::quotient || atom->kind == AtomKind::modulo)
        divisions.push_back(atom);
    });
  });
  for (const Atom& division : divisions) {
    for (std::vector<Expr>* list : variable_lists(stage)) {
      for (auto variable = list->begin(); variable != list->end(); ++variable) {
        const auto extent = low_extent(*division, *variable);
        if (!extent) continue;
        const Expr high = fresh_variable(exact_quotient(extent_of(*variable), *extent).value_or(0));
        const Expr low = fresh_variable(*extent);
        const Substitution digits = {{number_of(*variable), high * *extent + low}};
        // An offset or a window carries into the other digit, and then the division stays.
        const Expr before = Expr::from_atom(division);
        if (count_divisions(substitute(before, digits)) >= count_divisions(before)) continue;
        *variable = low;
        list->insert(variable, high);
        substitute(stage, digits);
        return true;
      }
    }
  }
  return false;
}

bool are_digits(const Stage& stage, const Expr& high, const Expr& low, const Substitution& digits) {
  bool result = true;
  visit_indices(stage, [&](const Expr& index) {
    if (!result || (!depends_on(index, high) && !depends_on(index, low))) return;
    const auto high_stride = stride_of(index, high);
    const auto low_stride = stride_of(index, low);
    result = high_stride && low_stride
                 ? *high_stride == *low_stride * extent_of(low)
                 : count_divisions(substitute(index, digits)) <= count_divisions(index);
  });
  return result;
}

}  // namespace

std::vector<Scalar> roots_of(const Stage& stage) {
  std::vector<Scalar> roots;
  if (stage.reduction && stage.reduction->term) roots.push_back(stage.reduction->term);
  for (const Store& store : stage.stores) roots.push_back(store.value);
  return roots;
}

void visit_indices(const Stage& stage, const std::function<void(const Expr&)>& visitor) {
  plan::visit(roots_of(stage),
              [&](const Scalar& node) { std::ranges::for_each(node->indices, visitor); });
  for (const Store& store : stage.stores) std::ranges::for_each(store.coordinates, visitor);
}

bool is_copy(const Stage& stage) {
  bool computes = stage.reduction && stage.reduction->term;
  bool loads = false;
  plan::visit(roots_of(stage), [&](const Scalar& node) {
    computes = computes || node->kind == ScalarKind::operation;
    loads = loads || node->kind == ScalarKind::load;
  });
  return loads && !computes;
}

bool is_kept_copy(const Stage& stage) {
  return stage.serves_reduction && copies_for(stage.schedule) == Copies::always;
}

std::set<BufferId> tables_of(const Stage& stage) {
  std::set<BufferId> tables;
  visit_indices(stage, [&](const Expr& index) {
    visit_atoms(index, [&](const Atom& atom) {
      if (atom->kind == AtomKind::lookup) tables.insert(atom->number);
    });
  });
  return tables;
}

std::set<BufferId> reads_of(const Stage& stage) {
  std::set<BufferId> reads = tables_of(stage);
  for (const Scalar& load : loads_of(roots_of(stage))) reads.insert(load->buffer);
  return reads;
}

int count_nodes(const std::vector<Scalar>& roots) {
  int count = 0;
  plan::visit(roots, [&](const Scalar&) { ++count; });
  return count;
}

void add_origins(Stage& stage, const std::vector<std::string>& origins) {
  for (const std::string& origin : origins) {
    if (!origin.empty() && std::ranges::find(stage.origins, origin) == stage.origins.end()) {
      stage.origins.push_back(origin);
    }
  }
}

void inherit(Stage& stage, const Stage& whole) {
  stage.origins = whole.origins;
  stage.schedule = whole.schedule;
}

std::vector<Scalar> loads_of(const std::vector<Scalar>& roots) {
  std::vector<Scalar> loads;
  plan::visit(roots, [&](const Scalar& node) {
    if (node->kind == ScalarKind::load) loads.push_back(node);
  });
  return loads;
}

void rewrite(Stage& stage, const IndexRewrite& on_index, const NodeRewrite& on_node) {
  const std::vector<Scalar> roots = rewrite(roots_of(stage), on_index, on_node);
  auto root = roots.begin();
  if (stage.reduction && stage.reduction->term) stage.reduction->term = *root++;
  for (Store& store : stage.stores) {
    store.value = *root++;
    if (on_index) std::ranges::transform(store.coordinates, store.coordinates.begin(), on_index);
  }
}

void substitute(Stage& stage, const Substitution& values) {
  if (values.empty()) return;
  rewrite(stage, [&](const Expr& index) { return substitute(index, values); });
}

Expr fresh_variable(const Expr& extent) {
  // Only the order of numbers matters, so generated code does not depend on where they start.
  constexpr unsigned kFirst = 4 * kLargestRank;
  static std::atomic<unsigned> count = 0;
  return Expr::variable(static_cast<int>(kFirst + (count++ % (INT32_MAX - kFirst))), extent);
}

std::vector<Expr> without_constants(std::vector<Expr> variables) {
  std::erase_if(variables, [](const Expr& variable) { return variable.constant().has_value(); });
  return variables;
}

void split_divided_variables(Stage& stage) {
  for (int count = 0; count < 2 * kLargestRank && split_one(stage); ++count) {
  }
}

void merge_variables(Stage& stage) {
  for (std::vector<Expr>* list : variable_lists(stage)) {
    for (auto position = std::ssize(*list) - 1; position > 0; --position) {
      const Expr high = (*list)[position - 1];
      const Expr low = (*list)[position];
      const Expr whole = fresh_variable(extent_of(high) * extent_of(low));
      const Substitution digits = {{number_of(high), whole / extent_of(low)},
                                   {number_of(low), whole % extent_of(low)}};
      if (!are_digits(stage, high, low, digits)) continue;
      substitute(stage, digits);
      (*list)[position - 1] = whole;
      list->erase(list->begin() + position);
    }
  }
}

}  // namespace sessile::plan
