#include "plan/cost/load.h"

#include <algorithm>
#include <bit>

#include "plan/analysis/access.h"
#include "plan/analysis/contraction.h"
#include "plan/analysis/dependences.h"

namespace sessile::plan {
namespace {

/// For a vector whose elements lie apart, and so are gathered or transposed.
constexpr double kScatteredInstructions = 8;

class Surveyor {
 public:
  Surveyor(const Kernel& kernel, const Plan& plan, const Hardware& hardware)
      : kernel_(kernel), plan_(plan), hardware_(hardware) {
    if (kernel.stages.size() == 1) return;
    const std::set<BufferId> reads = reads_of(kernel);
    for (const Stage& stage : kernel.stages) {
      for (const Store& store : stage.stores) {
        if (reads.contains(store.buffer)) handed_.insert(store.buffer);
      }
    }
  }

  Load::Part survey(const Stage& stage) const {
    std::vector<Expr> outer = outer_variables(kernel_, stage);
    std::erase_if(outer,
                  [&](const Expr& each) { return std::ranges::count(stage.variables, each); });
    std::vector<Expr> variables = outer;
    std::ranges::copy(all_variables(stage), std::back_inserter(variables));

    Load::Part part;
    if (stage.reduction) part.depth = extents_of(stage.reduction->variables);
    std::vector<Scalar> values;
    for (const Store& store : stage.stores) {
      values.push_back(store.value);
      add_access(part, Load::Role::store, store.buffer, store.coordinates, variables);
    }
    part.result_instructions = count_instructions(values) + static_cast<double>(values.size());
    add_loads(part, Load::Role::plain, values, variables);

    const auto contraction = as_contraction(stage);
    const bool is_along_rows = reduces_along_memory(stage, plan_);
    if (contraction && !(is_along_rows && contraction->rows.empty() && outer.empty())) {
      describe_product(part, *contraction, outer);
      add_loads(part, Load::Role::left, {contraction->left}, variables);
      add_loads(part, Load::Role::right, {contraction->right}, variables);
      return part;
    }
    part.batches = extents_of(outer);
    part.columns = extents_of(stage.variables);
    part.has_lanes_in_depth = is_along_rows;
    part.is_sequential = stage.is_sequential;
    if (!stage.variables.empty()) part.result_instructions += scattering(stage, values);
    if (stage.reduction && stage.reduction->term) {
      part.term_instructions = count_instructions({stage.reduction->term}) + !factors_of(stage);
      add_loads(part, Load::Role::plain, {stage.reduction->term}, variables);
    }
    return part;
  }

 private:
  void describe_product(Load::Part& part, const Contraction& contraction,
                        const std::vector<Expr>& outer) const {
    part.batches = extents_of(contraction.batches);
    part.rows = extents_of(contraction.rows);
    part.columns = extents_of(contraction.columns);
    for (const Expr& variable : outer) {
      (varies_with(contraction.right, variable, plan_) ? part.batches : part.rows)
          .push_back(extent_of(variable));
    }
    const Expr columns = element_count(part.columns);
    const int widest = hardware_.lanes * 4 / std::max(size_of(contraction.right->type), 4);
    const uint64_t needed = std::clamp<int64_t>(columns.interval().upper, 1, widest);
    part.tile = best_tile(element_count(part.rows), columns, element_count(part.depth),
                          static_cast<int>(std::bit_ceil(needed)), {}, hardware_);
    part.term_instructions = 2 * count_instructions({contraction.left}) - 1;
  }

  double scattering(const Stage& stage, const std::vector<Scalar>& values) const {
    const auto is_apart = [&](const Expr& position) {
      return typical_stride(position, stage.variables.back()) > 1;
    };
    double count = 0;
    for (const Scalar& load : loads_of(values))
      count += !is_weight(load->buffer) && is_apart(position_of(load, plan_));
    for (const Store& store : stage.stores)
      count += is_apart(position_of(make_load({}, store.buffer, store.coordinates), plan_));
    return count * kScatteredInstructions;
  }

  bool is_weight(BufferId id) const {
    const Storage storage = plan_.buffers[id].storage;
    return storage == Storage::constant || storage == Storage::prepared;
  }

  void add_loads(Load::Part& part, Load::Role role, const std::vector<Scalar>& roots,
                 const std::vector<Expr>& variables) const {
    for (const Scalar& load : loads_of(roots))
      add_access(part, role, load->buffer, load->indices, variables);
  }

  void add_access(Load::Part& part, Load::Role role, BufferId id, const Coordinates& coordinates,
                  const std::vector<Expr>& variables) const {
    const Buffer& buffer = plan_.buffers[id];
    const bool is_local = buffer.storage == Storage::local;
    Load::Access access{
        role, {}, buffer.shape, size_of(buffer.type), is_weight(id), handed_.contains(id)};
    if (is_local) std::ranges::copy(extents_of(kernel_.shared), std::back_inserter(access.whole));
    for (const Expr& variable : variables) {
      const auto is_moved = [&](const Expr& index) { return depends_on(index, variable); };
      if (std::ranges::any_of(coordinates, is_moved) ||
          (is_local && std::ranges::count(kernel_.shared, variable) != 0))
        access.touched.push_back(extent_of(variable));
    }
    part.accesses.push_back(std::move(access));
  }

  const Kernel& kernel_;
  const Plan& plan_;
  const Hardware& hardware_;
  std::set<BufferId> handed_;
};

}  // namespace

Load load_of(const Kernel& kernel, const Plan& plan, const Hardware& hardware) {
  const Surveyor surveyor(kernel, plan, hardware);
  Load load;
  if (kernel.stages.size() > 1) load.shared = extents_of(kernel.shared);
  for (const Stage& stage : kernel.stages) {
    if (!stage.is_fallback) load.parts.push_back(surveyor.survey(stage));
  }
  return load;
}

int64_t weight_bytes_of(const Plan& plan) {
  int64_t bytes = 0;
  for (const Buffer& buffer : plan.buffers) {
    if (buffer.storage == Storage::constant) bytes += buffer.constant.bytes();
  }
  return bytes;
}

Loads loads_of(const Plan& plan, const Hardware& hardware) {
  Loads loads{hardware, weight_bytes_of(plan), {}};
  for (const Step& step : plan.steps) {
    if (const auto* kernel = std::get_if<Kernel>(&step))
      loads.kernels.push_back(load_of(*kernel, plan, hardware));
    for (const Plan* nested : nested_plans(step)) {
      Loads inner = loads_of(*nested, hardware);
      loads.weight_bytes += inner.weight_bytes;
      std::ranges::move(inner.kernels, std::back_inserter(loads.kernels));
    }
  }
  return loads;
}

int count_instructions(const std::vector<Scalar>& roots) {
  constexpr int kPolynomial = 16;
  constexpr int kDivision = 3;
  int cost = 0;
  plan::visit(roots, [&](const Scalar& node) {
    if (node->kind == ScalarKind::literal || node->kind == ScalarKind::reduced) return;
    cost +=
        node->kind == ScalarKind::operation && is_transcendental(node->operation) ? kPolynomial : 1;
    cost += node->kind == ScalarKind::choice ? kDivision : 0;
  });
  return cost;
}

}  // namespace sessile::plan
