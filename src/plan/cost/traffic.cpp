#include "plan/cost/traffic.h"

#include <algorithm>

#include "plan/analysis/access.h"
#include "plan/analysis/contraction.h"
#include "plan/views/regions.h"

namespace sessile::plan {
namespace {

constexpr double kCacheLine = 64;
/// Short runs cost more, but blocking recovers part of what they waste.
constexpr double kWorstLinePenalty = 6;
// Instructions count as the bytes that could move meanwhile. For each element of a vector loop:
constexpr double kOperationBytes = 0.5;
constexpr double kGuardBytes = 2;
constexpr double kGatherBytes = 24;
// For each row of a register tile, which spans this many columns.
constexpr double kTileColumns = 64;
constexpr double kRowPointerBytes = 48;

double count(const std::vector<Expr>& variables) {
  return static_cast<double>(typical_count(variables));
}

int last_long_axis(const Shape& shape) {
  const auto found =
      std::find_if(shape.rbegin(), shape.rend(), [](const Expr& extent) { return extent != 1; });
  return static_cast<int>(shape.rend() - found) - 1;
}

std::optional<Contraction> as_product(const Stage& stage) {
  const auto factors = factors_of(stage);
  if (!factors) return std::nullopt;
  Contraction contraction = classify((*factors)[0], (*factors)[1], stage.variables);
  return contraction.columns.empty() ? std::nullopt : std::optional(std::move(contraction));
}

std::vector<Scalar> choices_of(const std::vector<Scalar>& roots) {
  std::vector<Scalar> choices;
  plan::visit(roots, [&](const Scalar& node) {
    if (node->kind == ScalarKind::choice) choices.push_back(node);
  });
  return choices;
}

bool tests(const Scalar& choice, const Expr& variable) {
  return std::ranges::any_of(
      choice->indices, [&](const Expr& condition) { return depends_on(condition, variable); });
}

}  // namespace

Traffic::Traffic(const Plan& plan, const Hardware& hardware)
    : buffers_(plan.buffers), hardware_(hardware) {
  for (const Buffer& buffer : buffers_) innermost_.push_back(last_long_axis(buffer.shape));
  for (const Stage* stage : stages_of(plan)) {
    const Store& store = stage->stores[0];
    if (buffers_[store.buffer].storage != Storage::workspace || store.is_update) continue;
    const auto axis = std::ranges::find(store.coordinates, lane_variable(*stage));
    if (axis != store.coordinates.end() && !axis->constant()) {
      innermost_[store.buffer] = static_cast<int>(axis - store.coordinates.begin());
    }
  }
}

Expr Traffic::lane_variable(const Stage& stage) const {
  if (const auto product = as_product(stage)) return product->columns.back();
  const std::vector<Expr> variables = all_variables(stage);
  Expr best = stage.variables.empty() ? Expr(0) : stage.variables.back();
  double largest = 0;
  for (const Scalar& load : loads_of(roots_of(stage))) {
    const Storage storage = buffers_[load->buffer].storage;
    const double size = count(variables_in(load, variables));
    if (storage == Storage::constant || storage == Storage::prepared || size <= largest) continue;
    const int axis = innermost_[load->buffer];
    if (axis < 0) continue;
    for (const Expr& variable : stage.variables) {
      if (!depends_on(load->indices[axis], variable)) continue;
      best = variable;
      largest = size;
    }
  }
  return best;
}

int64_t Traffic::contiguous_run(BufferId buffer, const Coordinates& coordinates,
                                const Expr& variable) const {
  const int axis = innermost_[buffer];
  if (axis < 0) return 1;
  const Expr& coordinate = coordinates[axis];
  if (!depends_on(coordinate, variable) || typical_stride(coordinate, variable) != 1) return 1;
  return std::max<int64_t>(
      std::min(typical_count({variable}), estimate(buffers_[buffer].shape[axis])), 1);
}

double Traffic::access_cost(BufferId id, const Coordinates& coordinates, const Stage& stage,
                            const Expr& lanes, double share) const {
  const Buffer& buffer = buffers_[id];
  const auto uses = [&](const Expr& variable) {
    return std::ranges::any_of(coordinates,
                               [&](const Expr& index) { return depends_on(index, variable); });
  };
  std::vector<Expr> used = all_variables(stage);
  std::erase_if(used, [&](const Expr& variable) { return !uses(variable); });
  const double element = size_of(buffer.type);
  const double bytes =
      element *
      std::min(share * count(used), static_cast<double>(estimate(element_count(buffer.shape))));
  if (buffer.storage == Storage::constant || buffer.storage == Storage::prepared) return bytes;
  // Operands that lanes do not run along are read by the reduction, or one element at a time.
  const bool is_vector = uses(lanes);
  int64_t run = is_vector ? contiguous_run(id, coordinates, lanes) : 1;
  for (const Expr& variable : is_vector ? std::vector<Expr>() : used)
    run = std::max(run, contiguous_run(id, coordinates, variable));
  const double penalty =
      std::clamp(kCacheLine / (element * static_cast<double>(run)), 1.0, kWorstLinePenalty);
  // A window gathers each element again for every tap.
  const bool gathers = is_vector && run == 1 && stage.reduction && !as_product(stage);
  return (bytes * penalty) + (gathers ? share * kGatherBytes * count(used) / 4 : 0);
}

/// A register tile finds each of its rows once for each segment of the reduction. A guard that it
/// cannot resolve so is tested for every element.
double Traffic::operand_cost(const Scalar& left, const Stage& stage) const {
  const auto choices = static_cast<double>(choices_of({left}).size());
  const std::vector<Expr>& reduced = stage.reduction->variables;
  const double steps = count(all_variables(stage)) / kTileColumns;
  double cost = steps * kRowPointerBytes * choices;
  for (const Expr& variable : reduced) {
    const bool is_tested = std::ranges::any_of(
        choices_of({left}), [&](const Scalar& choice) { return tests(choice, variable); });
    const auto segments =
        static_cast<double>(is_tested ? progressions_of(left, variable).size() : 1);
    const double each = std::max(choices - segments + 1, 0.0) + segments;
    if (segments > 0)
      cost = std::min(cost, steps / std::max(count({variable}), 1.0) * kRowPointerBytes * each);
  }
  bool looks_up = false;
  for (const Scalar& load : loads_of({left})) {
    looks_up = looks_up || std::ranges::any_of(load->indices, [&](const Expr& index) {
                 return std::ranges::all_of(
                     reduced, [&](const Expr& variable) { return !stride_of(index, variable); });
               });
  }
  return looks_up ? std::max(cost, steps * kRowPointerBytes) : cost;
}

double Traffic::region_cost(const Stage& stage) const {
  const Expr lanes = lane_variable(stage);
  const auto product = as_product(stage);
  double cost = 0;
  for (const Store& store : stage.stores)
    cost += access_cost(store.buffer, store.coordinates, stage, lanes, 1);
  // The pieces of a view share its elements among them.
  const std::vector<Scalar> choices = choices_of(roots_of(stage));
  const std::vector<Scalar> guarded = loads_of(choices);
  for (const Scalar& load : loads_of(roots_of(stage))) {
    const double share =
        std::ranges::count(guarded, load) > 0 ? 1.0 / static_cast<double>(guarded.size()) : 1;
    cost += access_cost(load->buffer, load->indices, stage, lanes, share);
  }
  if (product) {
    const double right = count(variables_in(product->right, all_variables(stage)));
    const bool must_pack = !choices_of({product->right}).empty();
    return cost + operand_cost(product->left, stage) +
           (must_pack ? 4 * right * size_of(product->right->type) : 0);
  }
  double each = kOperationBytes * (count_nodes(roots_of(stage)) - 1);
  for (const Scalar& choice : choices) {
    const bool is_periodic = std::ranges::any_of(
        choice->indices, [&](const Expr& condition) { return !stride_of(condition, lanes); });
    each += is_periodic ? kGatherBytes : kGuardBytes * (tests(choice, lanes) ? 1 : 0.25);
  }
  return cost + (each * count(all_variables(stage)));
}

double Traffic::cost_of(const Stage& stage) const {
  double cost = 0;
  for (Stage& region : split_into_regions(stage)) {
    if (!as_product(region)) split_divided_variables(region);
    cost += hardware_.call_seconds + (region_cost(region) / hardware_.cache_bytes_per_second);
  }
  return cost;
}

}  // namespace sessile::plan
