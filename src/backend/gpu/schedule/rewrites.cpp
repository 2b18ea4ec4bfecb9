#include "backend/gpu/schedule/rewrites.h"

#include <algorithm>

#include "backend/gpu/schedule/accesses.h"
#include "backend/gpu/schedule/product.h"
#include "backend/gpu/schedule/teams.h"
#include "loop/long_sums.h"
#include "plan/analysis/access.h"
#include "plan/analysis/encoded.h"
#include "plan/ir/arithmetic.h"

namespace sessile::gpu {
namespace {

using plan::Scalar;

std::vector<Expr> joined(std::initializer_list<std::vector<Expr>> lists) {
  std::vector<Expr> all;
  for (const std::vector<Expr>& list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

Scalar widened(const Scalar& value, ElementType type) {
  return value->type == type ? value : plan::make_operation(Operation::cast, type, {value});
}

/// A stage that stores the value at every value of the variables that it depends on.
plan::Stage copy_of(const Scalar& value, std::vector<Expr> variables) {
  std::erase_if(variables, [&](const Expr& variable) { return !depends_on(value, variable); });
  const Expr position = flatten(variables, extents_of(variables));
  return {.variables = variables, .stores = {{-1, {position}, value}}};
}

/// Whether the copy can be made before the first run, and is no larger than its sources.
bool is_weight(const plan::Stage& copy, const plan::Plan& plan) {
  bool is_fixed = count_of(copy.variables).constant().has_value();
  visit_indices(copy, [&](const Expr& index) {
    visit_atoms(index,
                [&](const Atom& atom) { is_fixed = is_fixed && atom->kind != AtomKind::symbol; });
  });
  plan::visit(roots_of(copy), [&](const Scalar& node) {
    is_fixed = is_fixed && node->operation != Operation::checked_index;
  });
  int64_t sources = 0;
  for (const plan::BufferId id : reads_of(copy)) {
    const plan::Buffer& buffer = plan.buffers[id];
    is_fixed = is_fixed && (buffer.storage == plan::Storage::constant ||
                            buffer.storage == plan::Storage::prepared);
    sources += estimate(element_count(buffer.shape));
  }
  return is_fixed && estimate(count_of(copy.variables)) <= sources;
}

/// A load of the weight, which has its variables in this order.
Scalar packed(const Scalar& weight, const std::vector<Expr>& variables, const plan::Stage& user,
              plan::Plan& plan) {
  plan::Stage copy = copy_of(weight, variables);
  const plan::BufferId buffer = plan.add(
      {weight->type, extents_of(copy.variables), plan::Storage::prepared, "packed weights"});
  copy.stores[0].buffer = buffer;
  inherit(copy, user);
  Scalar load = plan::make_load(weight->type, buffer, copy.stores[0].coordinates);
  plan.preparation.push_back({{}, {std::move(copy)}});
  return load;
}

/// Whether the value is a load that finds the variables' values in one aligned run.
bool is_contiguous(const Scalar& value, const std::vector<Expr>& variables) {
  if (value->kind != plan::ScalarKind::load) return false;
  const Expr rest = value->indices[0] - flatten(variables, extents_of(variables));
  return std::ranges::none_of(variables,
                              [&](const Expr& variable) { return depends_on(rest, variable); }) &&
         exact_quotient(rest, kVectorBytes / size_of(value->type));
}

void pack_product(Product product, plan::Stage& stage, plan::Plan& plan) {
  const std::vector<Expr> all = joined({stage.variables, product.depths});
  const bool is_left = !is_weight(copy_of(product.right, all), plan);
  Scalar& weight = is_left ? product.left : product.right;
  if (is_left && !is_weight(copy_of(weight, all), plan)) return;
  if (is_left) put_adjacent_last(product.depths, accesses_of({product.right}));
  const std::vector<Expr>& sides = is_left ? product.rows : product.columns;
  // Tensor Cores take any tile of weights that lie along the depth, and a single row needs them so.
  const bool prefers_depth = size_of(weight->type) < 4 || !count_of(product.rows).constant();
  const int lanes = kVectorBytes / size_of(weight->type);
  const bool follows_side = exact_quotient(count_of(sides), lanes) &&
                            weight->type != ElementType::int8 &&
                            !(prefers_depth && exact_quotient(count_of(product.depths), lanes));
  if (is_contiguous(weight, product.depths) || (follows_side && is_contiguous(weight, sides)))
    return;
  weight = packed(weight,
                  follows_side ? joined({product.batches, product.depths, sides})
                               : joined({product.batches, sides, product.depths}),
                  stage, plan);
  stage.reduction->variables = product.depths;
  stage.reduction->term = plan::make_operation(
      Operation::multiply, product.sum_type,
      {widened(product.left, product.sum_type), widened(product.right, product.sum_type)});
}

/// Weights follow the data that they multiply: a depthwise convolution's lie along its channels,
/// and those of a product with one row along its terms, where a team needs no second kernel to
/// share them.
void pack_factors(std::array<Scalar, 2> factors, plan::Stage& stage, plan::Plan& plan) {
  constexpr int64_t kShortestRow = 256;
  std::vector<Expr> terms = stage.reduction->variables;
  const auto contraction = plan::as_contraction(stage);
  const bool follows_terms = contraction && estimate(count_of(terms)) >= kShortestRow;
  if (follows_terms) put_adjacent_last(terms, accesses_of({contraction->left}));
  const std::vector<Expr> order =
      follows_terms ? joined({stage.variables, terms}) : joined({terms, stage.variables});
  const Expr& last = order.back();
  for (int side = 0; side < 2; ++side) {
    // Narrow weights stay narrow.
    const Scalar weight = plan::without_widening(factors[side]);
    if (!depends_on(weight, last) || adjacent_bytes(accesses_of({weight}), last) > 0 ||
        adjacent_bytes(accesses_of({factors[1 - side]}), last) == 0 ||
        !is_weight(copy_of(weight, order), plan)) {
      continue;
    }
    const ElementType type = factors[side]->type;
    factors[side] = widened(packed(weight, order, stage, plan), type);
    stage.reduction->term =
        plan::make_operation(Operation::multiply, type, {factors[0], factors[1]});
  }
}

/// Cuts long lines into parts, reduces each, scans these totals, and scans each part from its
/// start.
std::vector<plan::Stage> split_scan(const plan::Stage& stage, plan::Plan& plan,
                                    const Target& target) {
  constexpr int64_t kPart = 32;
  // Each further kernel costs about as much as a hundred steps of one thread.
  constexpr int64_t kShortestLine = 16 * kPart;
  const plan::Reduction& line = *stage.reduction;
  const int64_t length = count_of(line.variables).constant().value_or(0);
  if (!line.term || length < kShortestLine ||
      estimate(count_of(stage.variables)) >= int64_t{target.processors} * kFewestThreads) {
    return {stage};
  }
  // A rest joins the last part, which then has a stage of its own.
  const int64_t parts = length / kPart - (length % kPart == 0 ? 0 : 1);
  const Expr part = plan::fresh_variable(parts);
  std::vector<Expr> variables = joined({stage.variables, {part}});
  put_adjacent_last(variables, accesses_of(stage));
  const ElementType type = line.term->type;
  const Coordinates place{flatten(variables, extents_of(variables))};
  const auto add_buffer = [&](const char* name) {
    return plan.add({type, extents_of(variables), plan::Storage::workspace, name});
  };
  const plan::BufferId totals = add_buffer("totals of parts");
  const plan::BufferId running = add_buffer("running totals");

  const auto scan_from = [&](const Expr& first_part, int64_t count) {
    const Expr step = plan::fresh_variable(count);
    plan::Stage piece = stage;
    substitute(piece, digits_of(line.variables, first_part * kPart + step));
    piece.reduction->variables = {step};
    const Scalar before = plan::make_choice(
        {first_part - 1},
        substitute(plan::make_load(type, running, place), {{number_of(part), first_part - 1}}),
        plan::make_literal(identity_of(line.operation, type)));
    rewrite(piece, {}, [&](const Scalar& node) {
      if (node->kind != plan::ScalarKind::reduced) return node;
      return plan::make_operation(line.operation, type, {before, node});
    });
    return piece;
  };
  plan::Stage whole_parts = scan_from(part, kPart);
  whole_parts.variables = variables;

  std::vector<plan::Stage> stages = split_scan(
      {.variables = stage.variables,
       .reduction = plan::Reduction{line.operation, {part}, plan::make_load(type, totals, place)},
       .is_sequential = true,
       .stores = {{running, place, plan::make_reduced(type)}},
       .origins = stage.origins,
       .schedule = stage.schedule},
      plan, target);
  stages.insert(stages.begin(), {.variables = variables,
                                 .reduction = whole_parts.reduction,
                                 .stores = {{totals, place, plan::make_reduced(type)}},
                                 .origins = stage.origins,
                                 .schedule = stage.schedule});
  stages.push_back(std::move(whole_parts));
  if (parts * kPart < length) stages.push_back(scan_from(parts, length - parts * kPart));
  return stages;
}

}  // namespace

void adapt_encoded(plan::Stage& stage, bool has_one_row, const plan::Plan& plan) {
  const auto factors = factors_of(stage);
  const auto encoded = factors ? plan::as_encoded((*factors)[1], plan) : std::nullopt;
  if (!encoded) return;
  const auto [left, right] = *factors;
  plan::Reduction& reduction = *stage.reduction;
  if (!has_one_row) {
    const ElementType type = plan.buffers[encoded->word->buffer].decoded_type;
    reduction.term = plan::apply(Operation::multiply, {left, cast(cast(right, type), right->type)});
    return;
  }
  const Expr field = reduction.variables.back();
  const bool shares_scale = !depends_on(encoded->scale, field);
  const Scalar weight = shares_scale ? right->operands[0] : right;
  // One rewrite for each would load the word again.
  std::map<plan::BufferId, Scalar> shared;
  for (const Scalar& load : plan::loads_of({right})) {
    if (!depends_on(load, field)) shared[load->buffer] = load;
  }
  Scalar sum = plan::make_number(right->type, 0);
  for (int64_t position = 0; position < estimate(extent_of(field)); ++position) {
    const std::vector<Scalar> at = plan::rewrite(
        {left, weight},
        [&](const Expr& index) { return substitute(index, {{number_of(field), position}}); },
        [&](const Scalar& node) {
          return node->kind == plan::ScalarKind::load && shared.contains(node->buffer)
                     ? shared[node->buffer]
                     : node;
        });
    sum = plan::apply(Operation::multiply_add, {at[0], at[1], sum});
  }
  reduction.variables.pop_back();
  reduction.term = shares_scale ? plan::apply(Operation::multiply, {sum, encoded->scale}) : sum;
}

void pack_weights(plan::Stage& stage, plan::Plan& plan) {
  if (const auto product = as_product(stage)) {
    pack_product(*product, stage, plan);
  } else if (const auto factors = factors_of(stage); factors && !stage.variables.empty()) {
    pack_factors(*factors, stage, plan);
  }
}

std::vector<plan::Stage> split_reduction(plan::Stage stage, plan::Plan& plan, const Target& target,
                                         int64_t usual_rows) {
  if (!stage.reduction) return {stage};
  if (stage.is_sequential) return split_scan(stage, plan, target);
  const auto product = as_product(stage, usual_rows);
  int64_t parts =
      product ? parts_for_product(*product, plan, target) : parts_for_teams(stage, target);
  const int64_t depth = count_of(stage.reduction->variables).constant().value_or(0);
  parts = stage.schedule.choose("parts", parts, 1,
                                std::min(depth / kShortestPart, std::max(4 * parts, int64_t{8})));
  plan::Reduction& reduction = *stage.reduction;
  const bool is_deep =
      product && loop::is_long_sum(reduction, std::max(kDeepestProduct, parts * kDepthOfPart));
  if (parts < 2 && !is_deep) return {stage};
  put_adjacent_last(reduction.variables, accesses_of({product ? product->left : reduction.term}));
  const Expr terms = count_of(reduction.variables);
  for (int64_t fewer = parts; fewer > 1 && 2 * fewer > parts; --fewer) {
    if (exact_quotient(terms, fewer * kPartMultiple)) {
      parts = fewer;
      break;
    }
  }

  Expr length = ceiling_divide(terms, parts * kPartMultiple) * kPartMultiple;
  Expr step = length;
  Expr count = parts;
  if (is_deep) {
    step = kDepthOfPart;
    length = minimum(ceiling_divide(terms, kPartMultiple) * kPartMultiple, step);
    count = maximum(ceiling_divide(terms, step), 1);
  }
  const Expr part = plan::fresh_variable(count);
  const Expr within = plan::fresh_variable(length);
  const Expr position = part * step + within;
  const ElementType type = reduction.term->type;
  const auto in_part = [&](const Scalar& value) {
    return plan::make_choice({terms - 1 - position},
                             substitute(value, digits_of(reduction.variables, position)),
                             plan::make_literal(identity_of(reduction.operation, type)));
  };
  // Guarding each factor keeps a product a product.
  const std::vector<Scalar>& factors = reduction.term->operands;
  const Scalar term = product ? plan::make_operation(Operation::multiply, type,
                                                     {in_part(factors[0]), in_part(factors[1])})
                              : in_part(reduction.term);
  const std::vector<Expr> variables = joined({{part}, stage.variables});
  const plan::BufferId partial =
      plan.add({type, extents_of(variables), plan::Storage::workspace, "partial results"});
  const Coordinates place{flatten(variables, extents_of(variables))};
  plan::Stage first{.variables = variables,
                    .reduction = plan::Reduction{reduction.operation, {within}, term},
                    .stores = {{partial, place, plan::make_reduced(type)}},
                    .origins = stage.origins,
                    .schedule = stage.schedule};
  reduction.variables = {part};
  reduction.term = plan::make_load(type, partial, place);
  return {std::move(first), std::move(stage)};
}

}  // namespace sessile::gpu
