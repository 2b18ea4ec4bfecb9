#include "plan/analysis/access.h"

#include <algorithm>

namespace sessile::plan {

Expr position_of(const Scalar& load, const Plan& plan) {
  return load->indices.size() == 1 ? load->indices[0]
                                   : flatten(load->indices, plan.buffers[load->buffer].shape);
}

int64_t typical_stride(const Expr& position, const Expr& variable) {
  if (const auto stride = stride_of(position, variable)) return std::abs(estimate(*stride));
  // A lookup can lead anywhere.
  bool is_looked_up = false;
  visit_atoms(position, [&](const Atom& atom) {
    is_looked_up =
        is_looked_up || (atom->kind == AtomKind::lookup && depends_on(atom->left, variable));
  });
  if (is_looked_up) return Expr::kLargestSymbol;
  const int64_t last = std::max<int64_t>(estimate(extent_of(variable)) - 1, 1);
  const auto distance = [&](int64_t steps) {
    return std::abs(estimate(substitute(position, {{number_of(variable), steps}})) -
                    estimate(position));
  };
  return std::max<int64_t>(distance(1) != 0 ? distance(1) : distance(last) / last, 1);
}

int64_t typical_count(const std::vector<Expr>& variables) {
  return estimate(element_count(extents_of(variables)));
}

std::vector<Expr> variables_in(const Scalar& scalar, const std::vector<Expr>& variables) {
  std::vector<Expr> used;
  std::ranges::copy_if(variables, std::back_inserter(used),
                       [&](const Expr& variable) { return depends_on(scalar, variable); });
  return used;
}

bool varies_with(const Scalar& scalar, const Expr& shared, const Plan& plan) {
  return depends_on(scalar, shared) ||
         std::ranges::any_of(loads_of({scalar}), [&](const Scalar& load) {
           return plan.buffers[load->buffer].storage == Storage::local;
         });
}

std::vector<Expr> outer_variables(const Kernel& kernel, const Stage& stage) {
  std::vector<Expr> variables = kernel.shared;
  const auto position = static_cast<size_t>(&stage - kernel.stages.data());
  if (position >= kernel.stream.begin && position < kernel.stream.end)
    variables.push_back(kernel.stream.block);
  return without_constants(std::move(variables));
}

std::vector<Expr> all_variables(const Stage& stage) {
  std::vector<Expr> variables = stage.variables;
  if (stage.reduction) std::ranges::copy(stage.reduction->variables, std::back_inserter(variables));
  return variables;
}

int64_t source_size(const Scalar& scalar, const Plan& plan) {
  int64_t size = 0;
  for (const Scalar& load : loads_of({scalar}))
    size += estimate(element_count(plan.buffers[load->buffer].shape));
  return size;
}

const Scalar& without_widening(const Scalar& scalar) {
  const bool widens = scalar->kind == ScalarKind::operation &&
                      scalar->operation == Operation::cast &&
                      size_of(scalar->operands[0]->type) < size_of(scalar->type);
  return widens ? scalar->operands[0] : scalar;
}

bool is_known_before_running(const Scalar& scalar, const Plan& plan) {
  const auto is_fixed = [&](BufferId buffer) {
    const Storage storage = plan.buffers[buffer].storage;
    return storage == Storage::constant || storage == Storage::prepared;
  };
  bool known = true;
  plan::visit({scalar}, [&](const Scalar& node) {
    known = known && node->kind != ScalarKind::reduced &&
            (node->kind != ScalarKind::load || is_fixed(node->buffer));
    for (const Expr& index : node->indices) {
      visit_atoms(index, [&](const Atom& atom) {
        known = known && atom->kind != AtomKind::symbol &&
                (atom->kind != AtomKind::lookup || is_fixed(atom->number)) &&
                (atom->kind != AtomKind::variable || atom->right.constant());
      });
    }
  });
  return known;
}

bool reduces_along_memory(const Stage& stage, const Plan& plan) {
  if (!stage.reduction || stage.is_sequential) return false;
  if (stage.variables.empty()) return true;
  const Expr& inner = stage.reduction->variables.back();
  const Expr& last = stage.variables.back();
  // What a vector of each variable would cost for each element that it really covers.
  const auto cost = [&](const Expr& variable) {
    constexpr double kLanes = 16;
    double total = 1;
    for (const Scalar& load : loads_of({stage.reduction->term})) {
      if (is_known_before_running(load, plan)) continue;
      // Every other element takes two loads and a shuffle.
      const int64_t stride = typical_stride(position_of(load, plan), variable);
      total += stride == 2 && size_of(load->type) == 4 ? 3 : stride > 1 ? kLanes : 1;
    }
    return total /
           std::min(kLanes, static_cast<double>(std::max<int64_t>(typical_count({variable}), 1)));
  };
  return cost(inner) < cost(last);
}

}  // namespace sessile::plan
