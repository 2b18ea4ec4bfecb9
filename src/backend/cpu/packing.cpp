// Puts operands in the order in which the schedules read them. Packing is an ordinary stage that
// copies through a map: once, at load, for constants, and in every run for the rest.

#include <algorithm>
#include <numeric>
#include <utility>

#include "backend/cpu/elementwise.h"
#include "backend/cpu/left_operand.h"
#include "backend/cpu/tiling.h"
#include "plan/analysis/access.h"
#include "plan/analysis/encoded.h"
#include "plan/cost/alternatives.h"

namespace sessile::cpu {
namespace {

using plan::Kernel;
using plan::Scalar;
using plan::Stage;

void replace_node(Stage& stage, const Scalar& old, const Scalar& replacement) {
  rewrite(stage, {}, [&](const Scalar& node) { return node == old ? replacement : node; });
}

class Packer {
 public:
  Packer(plan::Plan& plan, const Machine& machine) : plan_(plan), machine_(machine) {}

  void run() {
    for (Kernel& kernel : std::exchange(plan_.preparation, {})) {
      pack(kernel, true);
      plan_.preparation.push_back(std::move(kernel));
    }
    for (plan::Step& step : std::exchange(plan_.steps, {})) {
      if (auto* kernel = std::get_if<Kernel>(&step)) {
        add_form_for_few_rows(*kernel);
        pack(*kernel, false);
      }
      for (plan::Plan* nested : plan::nested_plans(step)) pack_operands(*nested, machine_);
      plan_.steps.push_back(std::move(step));
    }
  }

 private:
  /// One token's queries do not repay a copy of all the keys before it.
  void add_form_for_few_rows(Kernel& kernel) {
    if (kernel.stages.size() == 1 || kernel.is_sealed || !kernel.stream.block.constant()) return;
    for (const Stage& stage : kernel.stages) {
      const auto product = as_product(kernel, stage, plan_, machine_.target);
      if (!product || !product->packs_in_task || product->rows.constant() ||
          exact_quotient(product->rows, product->columns))
        continue;
      const std::array conditions = plan::split_at(product->rows, kRowsThatRepayPacking);
      Kernel few = kernel;
      few.most_rows = kRowsThatRepayPacking - 1;
      few.condition = both(kernel.condition, conditions[1]);
      kernel.condition = both(kernel.condition, conditions[0]);
      pack(few, false);
      plan_.steps.emplace_back(std::move(few));
      return;
    }
  }

  void pack(Kernel& kernel, bool is_preparation) {
    condition_ = kernel.condition;
    for (Stage& stage : kernel.stages) {
      if (const auto contraction = plan::as_contraction(stage);
          contraction && kernel.most_rows != 1 && !plan::as_rounded(contraction->left, plan_) &&
          as_product(kernel, stage, plan_, machine_.target)) {
        choose_inner_variable(stage, plan::without_widening(contraction->left));
      }
      const auto product = as_product(kernel, stage, plan_, machine_.target);
      if (product && product->needs_packing && !product->packs_in_task)
        pack_panels(kernel, stage, *product);
      if (product && !is_preparation) pack_rows(kernel, stage, *product);
      if (!is_preparation) rearrange_constants(kernel, stage, product.has_value());
    }
  }

  /// The longest reduction variable along which rows are plain pointers goes innermost.
  static void choose_inner_variable(Stage& stage, const Scalar& left) {
    std::vector<Expr>& variables = stage.reduction->variables;
    const auto merit = [&](const Expr& variable) -> int64_t {
      const std::vector<Segment> segments = segments_of(left, variable);
      int64_t total = 0;
      for (const auto& [begin, inner, value, stride] : segments) {
        total += stride ? plan::typical_count({inner}) * (*stride == 1 ? 8 : 1) : 0;
      }
      return total / std::ssize(segments);
    };
    const auto best =
        std::max_element(variables.rbegin(), variables.rend(),
                         [&](const Expr& a, const Expr& b) { return merit(a) < merit(b); });
    std::rotate(best.base() - 1, best.base(), variables.end());
  }

  /// Alternatives, and layers with tied weights, ask for the same copy.
  std::optional<plan::BufferId> find_copy(const Scalar& contents, const Shape& shape) const {
    for (auto [entry, end] = copies_.equal_range(contents->hash); entry != end; ++entry) {
      const auto& [known, buffer] = entry->second;
      if (plan::are_equal(known, contents) && plan_.buffers[buffer].shape == shape) return buffer;
    }
    return std::nullopt;
  }

  /// Adds a kernel that stores `value` densely, in the order of `variables`.
  plan::BufferId add_copy(const Stage& reader, Scalar value, const std::vector<Expr>& variables) {
    const bool is_fixed =
        is_known_before_running(value, plan_) && element_count(extents_of(variables)).constant();
    const std::vector<Scalar> loads = plan::loads_of({value});
    // A weight that is an argument stays the same throughout a run.
    const bool lasts =
        is_fixed || (condition_.holds == 1 && std::ranges::all_of(loads, [&](const Scalar& load) {
                       return plan_.buffers[load->buffer].storage == plan::Storage::input;
                     }));
    const Scalar contents = lasts ? by_position(value, variables) : nullptr;
    if (const auto known = lasts ? find_copy(contents, extents_of(variables)) : std::nullopt)
      return *known;
    const plan::BufferId buffer =
        plan_.add({value->type,
                   extents_of(variables),
                   is_fixed ? plan::Storage::prepared : plan::Storage::workspace,
                   loads.empty() ? "" : plan_.buffers[loads[0]->buffer].name,
                   {}});
    plan_.buffers[buffer].copy_reason =
        "many rows of a product reuse this operand, which pays for packing it";
    Stage copy;
    copy.variables = plan::without_constants(variables);
    copy.stores = {{buffer, {flatten(variables, extents_of(variables))}, std::move(value)}};
    copy.origins = {reader.origins.empty() ? "packing" : "packing for " + reader.origins.front()};
    if (!is_fixed) copy.schedule = reader.schedule;
    split_divided_variables(copy);
    merge_variables(copy);
    Kernel kernel{{}, {std::move(copy)}};
    if (lasts) copies_.emplace(contents->hash, std::pair(contents, buffer));
    if (is_fixed) {
      plan_.preparation.push_back(std::move(kernel));
    } else {
      kernel.condition = condition_;
      plan_.steps.emplace_back(std::move(kernel));
    }
    return buffer;
  }

  void pack_panels(const Kernel& kernel, Stage& stage, const Product& product) {
    const Expr column = flatten_variables(stage, product.contraction.columns);
    const plan::Contraction contraction = plan::as_contraction(stage).value_or(product.contraction);
    const int64_t width = product.tile.columns();
    const Expr panel = plan::fresh_variable(ceiling_divide(extent_of(column), width));
    const Expr lane = plan::fresh_variable(width);
    std::vector<Expr> order = plan::variables_in(contraction.right, outer_variables(kernel, stage));
    std::ranges::copy(product.contraction.batches, std::back_inserter(order));
    Coordinates place = order;
    const auto add_axis = [&](const Expr& variable, const Expr& coordinate) {
      order.push_back(variable);
      place.push_back(coordinate);
    };
    add_axis(panel, column / width);
    for (const Expr& variable : stage.reduction->variables) add_axis(variable, variable);
    Substitution source = {{number_of(column), panel * width + lane}};
    const Expr inner = order.back();
    const int step = product.elements_per_step;
    if (step > 1) {
      order.back() = plan::fresh_variable(extent_of(inner) / step);
      place.back() = inner / step;
      source[number_of(inner)] = order.back() * step;
    }
    add_axis(lane, column % width);
    if (step > 1) {
      add_axis(plan::fresh_variable(step), inner % step);
      source[number_of(inner)] = source[number_of(inner)] + order.back();
    }
    // Narrow weights stay narrow, and are widened as they are loaded.
    const Scalar& stored = plan::without_widening(contraction.right);
    const Scalar padded =
        plan::make_choice({extent_of(column) - 1 - (panel * width + lane)},
                          substitute(stored, source), plan::make_literal({stored->type, 0}));
    const plan::BufferId buffer = add_copy(stage, padded, order);
    plan_.buffers[buffer].panel_width = width;
    const ElementType type = contraction.right->type;
    Scalar packed = plan::make_load(stored->type, buffer, {flatten(place, extents_of(order))});
    if (stored->type != type) packed = plan::make_operation(Operation::cast, type, {packed});
    stage.reduction->term =
        plan::make_operation(Operation::multiply, type, {contraction.left, packed});
  }

  /// A transposed left operand, as in the gradient by a layer's weights, has each term in another
  /// page, and is read again for every panel. Its copy has the terms of a few rows in sequence.
  void pack_rows(const Kernel& kernel, Stage& stage, const Product& product) {
    constexpr int64_t kGroup = 8;
    constexpr int64_t kFewestPanels = 4;
    constexpr int64_t kFewestTerms = 128;
    constexpr int64_t kWidestStride = 32;
    const auto contraction = plan::as_contraction(stage);
    if (kernel.stages.size() > 1 || !contraction ||
        contraction->left->kind != plan::ScalarKind::load || product.elements_per_step > 1)
      return;
    const Scalar& left = contraction->left;
    const std::vector<Expr>& terms = stage.reduction->variables;
    const auto row = std::ranges::find_if(contraction->rows, [&](const Expr& variable) {
      return stride_of(left->indices[0], variable) == 1;
    });
    if (row == contraction->rows.end() || plan::typical_count({*row}) < kGroup ||
        plan::typical_stride(left->indices[0], terms.back()) <= kWidestStride)
      return;
    std::vector<Expr> order = plan::variables_in(left, stage.variables);
    std::erase(order, *row);
    order.insert(order.end(), terms.begin(), terms.end());
    Coordinates place = order;
    Expr channel = *row;
    Expr own = *row;
    Scalar copied = left;
    if (plan::typical_count(order) * plan::typical_count({*row}) > source_size(left, plan_)) {
      // A window stays a window, over a copy of all the pixels.
      const Expr rest = left->indices[0] - *row;
      int64_t channels = rest.offset();
      for (const Term& term : rest.terms()) channels = std::gcd(channels, term.coefficient);
      const auto pixels =
          channels % kGroup == 0 && channels != 0
              ? exact_quotient(element_count(plan_.buffers[left->buffer].shape), channels)
              : std::nullopt;
      if (!pixels) return;
      own = plan::fresh_variable(channels);
      channel = *row % channels;
      order = {plan::fresh_variable(*pixels)};
      place = {rest / channels + *row / channels};
      copied = plan::make_load(left->type, left->buffer, {order[0] * channels + own});
    }
    if (!stage.schedule.decide(
            "packed_rows", estimate(product.depth) >= kFewestTerms &&
                               estimate(product.columns) >= kFewestPanels * product.tile.columns()))
      return;
    const Expr group = plan::fresh_variable(ceiling_divide(extent_of(own), kGroup));
    const Expr member = plan::fresh_variable(kGroup);
    order.insert(order.begin(), group);
    place.insert(place.begin(), channel / kGroup);
    order.push_back(member);
    place.push_back(channel % kGroup);
    const Expr source = group * kGroup + member;
    const plan::BufferId buffer =
        add_copy(stage,
                 plan::make_choice({extent_of(own) - 1 - source},
                                   substitute(copied, {{number_of(own), source}}),
                                   plan::make_literal({left->type, 0})),
                 order);
    const Scalar packed = plan::make_load(left->type, buffer, {flatten(place, extents_of(order))});
    stage.reduction->term =
        plan::make_operation(Operation::multiply, left->type, {packed, contraction->right});
  }

  /// Gives constants the stage's own order, where they would be gathered: depthwise weights, say.
  void rearrange_constants(const Kernel& kernel, Stage& stage, bool is_product) {
    if (stage.variables.empty() && !stage.reduction) return;
    const bool is_row = !is_product && reduces_along_memory(stage, plan_);
    if (stage.variables.empty() && !is_row) return;
    const Expr along = is_row ? stage.reduction->variables.back() : stage.variables.back();
    std::vector<Expr> order = outer_variables(kernel, stage);
    std::ranges::copy(all_variables(stage), std::back_inserter(order));
    std::ranges::stable_partition(order, [&](const Expr& variable) { return variable != along; });
    for (const Scalar& leaf :
         unguarded_leaves(is_product ? stored_values(stage) : roots_of(stage))) {
      if (is_contiguous(leaf, along) || !is_known_before_running(leaf, plan_)) continue;
      const std::vector<Expr> variables = plan::variables_in(leaf, order);
      if (plan::typical_count(variables) > 4 * source_size(leaf, plan_)) continue;
      const plan::BufferId buffer = add_copy(stage, leaf, variables);
      replace_node(
          stage, leaf,
          plan::make_load(leaf->type, buffer, {flatten(variables, extents_of(variables))}));
    }
  }

  plan::Plan& plan_;
  const Machine& machine_;
  /// Of the kernel that is being packed.
  plan::Condition condition_;
  std::multimap<uint64_t, std::pair<Scalar, plan::BufferId>> copies_;
};

}  // namespace

void pack_operands(plan::Plan& plan, const Machine& machine) { Packer(plan, machine).run(); }

}  // namespace sessile::cpu
