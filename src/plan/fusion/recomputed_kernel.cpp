#include "plan/fusion/recomputed_kernel.h"

#include <algorithm>

#include "plan/analysis/access.h"
#include "plan/analysis/contraction.h"
#include "plan/analysis/dependences.h"
#include "plan/cost/alternatives.h"
#include "plan/ir/arithmetic.h"

namespace sessile::plan {
namespace {

constexpr ElementType kType = ElementType::float32;
/// Each holds a tile of sums in registers.
constexpr size_t kMostProducts = 2;
/// These bound the time to expand the weights, and to compile a copy for each element of a tile.
constexpr int kMostExpansions = 32;
constexpr int kMostNodes = 128;
/// Sums in registers are not compensated, so longer ones are taken in parts.
constexpr int64_t kMostKeys = 16 << 10;

/// Whether it compares a product with other data, as a search for a row's maximum does. That needs
/// the same bits each time, and another kernel may round the product otherwise.
bool compares_products(const Scalar& weights) {
  bool found = false;
  plan::visit({weights}, [&](const Scalar& node) {
    if (node->kind != ScalarKind::operation) return;
    const std::vector<Scalar>& operands = node->operands;
    const bool has_steps = is_float(operands[0]->type) &&
                           (!is_float(node->type) || is(node, Operation::floor) ||
                            is(node, Operation::ceiling) || is(node, Operation::remainder));
    if (!has_steps || (operands.size() == 2 && are_equal(operands[0], operands[1]))) return;
    const std::vector<Scalar> loads = loads_of(operands);
    const auto products =
        std::ranges::count_if(loads, [](const Scalar& load) { return load->buffer < 0; });
    found = found || (products > 0 && products < std::ssize(loads));
  });
  return found;
}

/// Replaces loads by what was stored, down to the products.
class Expander {
 public:
  Expander(const PairWriters& writers, const Plan& plan) : writers_(writers), plan_(plan) {}

  /// Null if that cannot be done.
  Scalar expand(const Scalar& value) {
    Scalar result = rewrite({value}, {}, [&](const Scalar& node) {
      if (node->kind != ScalarKind::load || !writers_.contains(node->buffer)) return node;
      const Scalar definition = has_failed_ ? nullptr : definition_of(node);
      has_failed_ = has_failed_ || !definition;
      return definition ? definition : node;
    })[0];
    return has_failed_ ? nullptr : result;
  }

  std::vector<Stage> products;

 private:
  Scalar definition_of(const Scalar& load) {
    for (const auto& [earlier, definition] : known_) {
      if (are_equal(earlier, load)) return definition;
    }
    const Stage& writer = *writers_.at(load->buffer);
    const Store& store = *std::ranges::find(writer.stores, load->buffer, &Store::buffer);
    const auto place = invert(store.coordinates, plan_.buffers[load->buffer].shape, load->indices);
    if (++expansions_ > kMostExpansions || !place) return nullptr;
    // A guard around the load would not protect the product.
    for (const Expr& variable : writer.variables) {
      const Expr value = substitute(variable, *place);
      if (!is_nonnegative(value) || !is_nonnegative(extent_of(variable) - 1 - value))
        return nullptr;
    }
    Scalar value = substitute(store.value, *place);
    if (writer.reduction) value = with_reduced(value, product_at(writer, *place));
    return known_.emplace_back(load, expand(value)).second;
  }

  Scalar product_at(const Stage& writer, const Substitution& place) {
    Stage product{.reduction = writer.reduction};
    inherit(product, writer);
    product.reduction->term = substitute(writer.reduction->term, place);
    const auto found = std::ranges::find_if(products, [&](const Stage& earlier) {
      return are_equal(earlier.reduction->term, product.reduction->term);
    });
    const auto number = static_cast<BufferId>(found - products.begin());
    if (found == products.end()) products.push_back(std::move(product));
    return make_load(kType, -1 - number, {0});
  }

  const PairWriters& writers_;
  const Plan& plan_;
  std::vector<std::pair<Scalar, Scalar>> known_;
  int expansions_ = 0;
  bool has_failed_ = false;
};

/// A length that is open counts as longer than any other.
std::optional<Expr> longest(const std::vector<Expr>& variables) {
  if (variables.empty()) return std::nullopt;
  return std::ranges::max(variables, {}, [](const Expr& variable) {
    return extent_of(variable).constant().value_or(INT64_MAX);
  });
}

bool is_narrow(const std::vector<Expr>& variables) {
  const Interval count = element_count(extents_of(variables)).interval();
  return count.lower == count.upper && count.lower > 0 && count.upper <= kWidestRecomputation;
}

/// Puts the factor that depends on the key last, and gives the variables that could be the row.
std::vector<Expr> orient(Stage& product, const Expr& key, const std::vector<Expr>& variables) {
  auto [left, right] = *factors_of(product);
  if (depends_on(left, key)) std::swap(left, right);
  if (depends_on(left, key) || !depends_on(right, key) || !is_narrow(product.reduction->variables))
    return {};
  product.reduction->term = apply(Operation::multiply, {left, right});
  std::vector<Expr> rows = variables_in(left, variables);
  std::erase_if(rows, [&](const Expr& row) { return depends_on(right, row); });
  return rows;
}

/// Reduces `length` keys for each value of the parts. The first of them is at `start`.
Kernel reduce_part(const RecomputedKernel& whole, const std::vector<Expr>& parts, const Expr& start,
                   const Expr& length, std::vector<Store> stores, Plan& plan) {
  const Operation operation = whole.reader.reduction->operation;
  const Expr key = fresh_variable(length);
  const auto in_part = [&](const Scalar& value, Operation of = Operation::add) {
    return make_choice({extent_of(whole.key) - 1 - start - key},
                       substitute(value, {{number_of(whole.key), start + key}}),
                       make_literal(identity_of(of, value->type)));
  };
  Kernel kernel{.shared = whole.batches,
                .reason = "fused: the scores are computed again, and stay on chip",
                .is_sealed = true,
                .recomputes = true};
  kernel.shared.insert(kernel.shared.end(), parts.begin(), parts.end());
  kernel.shared.push_back(whole.row);
  const auto hand_on = [&](Stage stage, const Scalar& value) {
    const BufferId local = plan.add({value->type, {length}, Storage::local, "scores"});
    stage.variables = {key};
    stage.stores = {{local, {key}, value}};
    kernel.stages.push_back(std::move(stage));
    return make_load(value->type, local, {key});
  };
  std::vector<Scalar> results;
  for (Stage product : whole.products) {
    const auto [left, right] = *factors_of(product);
    product.reduction->term = apply(Operation::multiply, {left, in_part(right)});
    results.push_back(hand_on(std::move(product), make_reduced(kType)));
  }
  Stage weighing;
  inherit(weighing, whole.reader);
  const Scalar weights = rewrite({in_part(whole.weights, operation)}, {}, [&](const Scalar& node) {
    return node->kind == ScalarKind::load && node->buffer < 0 ? results[-1 - node->buffer] : node;
  })[0];
  Scalar term = cast(hand_on(std::move(weighing), weights), kType);
  if (whole.values) term = apply(Operation::multiply, {term, in_part(whole.values)});
  Stage& last = kernel.stages.emplace_back(whole.reader);
  last.variables = whole.columns;
  last.reduction = {operation, {key}, term};
  last.stores = std::move(stores);
  return kernel;
}

std::vector<Kernel> in_parts(const RecomputedKernel& whole, bool cuts_keys, Plan& plan) {
  const Expr keys = extent_of(whole.key);
  std::vector<Expr> parts = whole.reader.reduction->variables;
  std::erase(parts, whole.key);
  if (cuts_keys) parts.push_back(fresh_variable(ceiling_divide(keys, kMostKeys)));
  if (parts.empty()) return {reduce_part(whole, {}, 0, keys, whole.reader.stores, plan)};

  Stage join = whole.reader;
  Coordinates place = parts;
  place.insert(place.end(), join.variables.begin(), join.variables.end());
  const BufferId partial =
      plan.add({kType, extents_of(place), Storage::workspace, "partial results"});
  join.reduction = {join.reduction->operation, parts, make_load(kType, partial, place)};
  return {reduce_part(whole, parts, cuts_keys ? parts.back() * kMostKeys : 0,
                      cuts_keys ? kMostKeys : keys, {{partial, place, make_reduced(kType)}}, plan),
          {.stages = {std::move(join)}, .reason = "it joins the parts", .is_sealed = true}};
}

}  // namespace

std::optional<RecomputedKernel> as_recomputed(const Stage& reader, const PairWriters& writers,
                                              const Plan& plan) {
  const auto reads_pairs = [&](const Scalar& value) {
    return std::ranges::any_of(loads_of({value}),
                               [&](const Scalar& load) { return writers.contains(load->buffer); });
  };
  if (!reader.reduction || reader.is_sequential ||
      std::ranges::any_of(reader.stores, reads_pairs, &Store::value))
    return std::nullopt;
  const Reduction& reduction = *reader.reduction;
  const auto key = longest(reduction.variables);
  if (!key || reduction.term->type != kType ||
      (reduction.operation != Operation::add && reduction.operation != Operation::maximum))
    return std::nullopt;

  RecomputedKernel found{.weights = reduction.term, .key = *key, .reader = reader};
  found.batches = reader.variables;
  if (auto factors = factors_of(reader)) {
    if (!reads_pairs((*factors)[0])) std::swap((*factors)[0], (*factors)[1]);
    const auto& [weights, values] = *factors;
    std::ranges::copy_if(reader.variables, std::back_inserter(found.columns),
                         [&](const Expr& variable) { return !depends_on(weights, variable); });
    if (!found.columns.empty()) {
      if (reads_pairs(values) || !is_narrow(found.columns)) return std::nullopt;
      found.batches = variables_in(weights, reader.variables);
      found.weights =
          is_float(without_widening(weights)->type) ? without_widening(weights) : weights;
      found.values = values;
    }
  }
  Expander expander(writers, plan);
  found.weights = expander.expand(found.weights);
  found.products = std::move(expander.products);
  if (!found.weights || found.products.size() > kMostProducts ||
      count_nodes({found.weights}) > kMostNodes || compares_products(found.weights))
    return std::nullopt;

  std::vector<Expr> rows = found.batches;
  std::erase_if(rows,
                [&](const Expr& row) { return found.values && depends_on(found.values, row); });
  for (Stage& product : found.products) rows = orient(product, *key, rows);
  const auto row = longest(rows);
  if (!row) return std::nullopt;
  found.row = *row;
  std::erase(found.batches, *row);
  return found;
}

std::vector<Kernel> kernels_of(const RecomputedKernel& recomputed, Plan& plan) {
  const bool is_sum = recomputed.reader.reduction->operation == Operation::add;
  const std::array sides = split_at(is_sum ? extent_of(recomputed.key) : 0, kMostKeys + 1);
  std::vector<Kernel> kernels;
  for (const bool is_long : {false, true}) {
    const Condition& condition = sides[is_long ? 0 : 1];
    if (condition.holds == 0) continue;
    for (Kernel& kernel : in_parts(recomputed, is_long, plan)) {
      if (condition.holds != 1) kernel.condition = condition;
      kernels.push_back(std::move(kernel));
    }
  }
  return kernels;
}

}  // namespace sessile::plan
