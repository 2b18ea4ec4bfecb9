#include "ops/contraction.h"

#include <algorithm>
#include <map>
#include <string>

#include "base/error.h"
#include "ops/elementwise.h"
#include "ops/movement.h"
#include "ops/reduction.h"

namespace sessile::ops {
namespace {

/// A value with a letter for each axis. The axes of an ellipsis get the codes 1, 2, ... from the
/// last one back, which no letter has.
struct Labelled {
  Value value;
  std::string labels;
};

using LabelSizes = std::map<char, Expr>;

bool has(std::string_view labels, char label) { return labels.find(label) != std::string::npos; }

std::string expand_ellipsis(std::string term, int ellipsis_rank) {
  const size_t dots = term.find("...");
  if (dots != std::string::npos) term.erase(dots, 3);
  for (const char label : term) {
    if ((label < 'a' || label > 'z') && (label < 'A' || label > 'Z')) {
      fail("expected letters and at most one \"...\" in each term of the equation");
    }
  }
  for (int code = 1; dots != std::string::npos && code <= ellipsis_rank; ++code) {
    term.insert(dots, 1, static_cast<char>(code));
  }
  return term;
}

Shape shape_of(std::string_view labels, const LabelSizes& sizes) {
  Shape shape;
  for (const char label : labels) shape.push_back(sizes.at(label));
  return shape;
}

/// The operand as a view whose axes are `labels`, which include its own.
Value spread(const Labelled& operand, const std::string& labels, const LabelSizes& sizes) {
  const Shape shape = shape_of(labels, sizes);
  const Coordinates variables = axis_variables(shape);
  Coordinates point;
  for (const char label : operand.labels) point.push_back(variables[labels.find(label)]);
  return plain_view(operand.value, shape,
                    broadcast_coordinates(operand.value.builder(), operand.value.shape(),
                                          shape_of(operand.labels, sizes), point));
}

/// Each label once, in order: those that are in `needed`, or those that are not.
std::string filter(std::string_view labels, std::string_view needed, bool is_needed) {
  std::string result;
  for (const char label : labels) {
    if (has(needed, label) == is_needed && !has(result, label)) result += label;
  }
  return result;
}

Labelled sum_to(const Labelled& operand, const std::string& kept, const LabelSizes& sizes) {
  if (operand.labels == kept) return operand;
  const Value all = spread(operand, kept + filter(operand.labels, kept, false), sizes);
  return {sum(all, axis_range(static_cast<int>(kept.size()), all.rank()), false), kept};
}

std::vector<Labelled> label_operands(std::string_view terms, const std::vector<Value>& operands) {
  if (std::ranges::count(terms, ',') + 1 != std::ssize(operands)) {
    fail("the equation has {} terms for {} inputs", std::ranges::count(terms, ',') + 1,
         operands.size());
  }
  std::vector<Labelled> result;
  for (const Value& operand : operands) {
    const std::string term(terms.substr(0, terms.find(',')));
    terms.remove_prefix(std::min(term.size() + 1, terms.size()));
    std::string labels = expand_ellipsis(term, operand.rank() + 3 - static_cast<int>(term.size()));
    if (std::ssize(labels) != operand.rank()) {
      fail("the term \"{}\" does not fit {}", term, describe(operand));
    }
    result.push_back({to_accumulator(operand), std::move(labels)});
  }
  return result;
}

std::string output_labels(std::string_view equation, const std::string& all) {
  const auto is_code = [](char label) { return label <= kLargestRank; };
  int ellipsis_rank = 0;
  for (const char label : all) {
    if (is_code(label)) ellipsis_rank = std::max<int>(ellipsis_rank, label);
  }
  std::string term;
  if (const size_t arrow = equation.find("->"); arrow != std::string::npos) {
    term = equation.substr(arrow + 2);
  } else {
    for (const char label : all) {
      if (!is_code(label) && std::ranges::count(all, label) == 1) term += label;
    }
    std::ranges::sort(term);
    term.insert(0, "...");
  }
  std::string labels = expand_ellipsis(term, ellipsis_rank);
  if (filter(labels, all, true) != labels) {
    fail("the output \"{}\" repeats a letter, or has one that no input has", term);
  }
  return labels;
}

}  // namespace

Value to_accumulator(const Value& input) {
  const bool is_narrow_integer = is_integer(input.element()) && size_of(input.element()) < 4;
  return is_narrow_integer ? cast(input, ElementType::int32) : widen(input);
}

Value contract(const Value& left, const Value& right, int count) {
  if (left.element() != right.element() || left.element() == ElementType::boolean) {
    fail("cannot multiply {} by {}", name_of(left.element()), name_of(right.element()));
  }
  check_limits(part(left.shape(), 0, left.rank() - count));
  graph::Graph& graph = left.builder().graph();
  const graph::NodeId products = graph.map(Operation::multiply, {left.node(), right.node()});
  return {left.builder(), count == 0 ? products : graph.reduce(Operation::add, products, count)};
}

Value matrix_product(const Value& left, const Value& right) {
  const auto mismatch = [&] {
    fail("cannot multiply the matrices {} and {}", describe(left), describe(right));
  };
  if (left.rank() == 0 || right.rank() == 0 || left.element() != right.element()) mismatch();
  Builder& builder = left.builder();
  const bool has_rows = left.rank() > 1;
  const bool has_columns = right.rank() > 1;
  const Expr& right_depth = right.size(has_columns ? -2 : -1);
  if (left.size(-1).constant() && right_depth.constant() && left.size(-1) != right_depth) {
    fail("the inner dimensions of {} and {} differ: {} and {}", describe(left), describe(right),
         to_string(left.size(-1)), to_string(right_depth));
  }
  const Shape left_batch = part(left.shape(), 0, left.rank() - 2);
  const Shape right_batch = part(right.shape(), 0, right.rank() - 2);
  const Shape batch = broadcast_shapes(builder, left_batch, right_batch);
  Shape shape = batch;
  if (has_rows) shape.push_back(left.size(-2));
  if (has_columns) shape.push_back(right.size(-1));
  shape.push_back(builder.unify(left.size(-1), right_depth, "the inner dimensions"));

  const Coordinates point = axis_variables(shape);
  Coordinates in_left = broadcast_coordinates(builder, left_batch, batch, point);
  Coordinates in_right = broadcast_coordinates(builder, right_batch, batch, point);
  if (has_rows) in_left.push_back(point[batch.size()]);
  in_left.push_back(point.back());
  in_right.push_back(point.back());
  if (has_columns) in_right.push_back(point[point.size() - 2]);
  const Value left_view = plain_view(to_accumulator(left), shape, std::move(in_left));
  return contract(left_view, plain_view(to_accumulator(right), shape, std::move(in_right)), 1);
}

Value allowing_rounding(const Value& product) {
  graph::Graph& graph = product.builder().graph();
  graph::Node node = graph[product.node()];
  if (auto* reduce = std::get_if<graph::Reduce>(&node.primitive)) reduce->may_round = true;
  return {product.builder(), graph.add(std::move(node))};
}

Value einsum(std::string_view equation, const std::vector<Value>& operands) {
  std::string text(equation);
  std::erase(text, ' ');
  const std::vector<Labelled> terms = label_operands(text.substr(0, text.find("->")), operands);
  LabelSizes sizes;
  std::string all;
  for (const Labelled& term : terms) {
    all += term.labels;
    for (int axis = 0; axis < term.value.rank(); ++axis) {
      Expr& size = sizes.try_emplace(term.labels[axis], 1).first->second;
      size = broadcast_shapes(term.value.builder(), {size}, {term.value.size(axis)})[0];
    }
  }
  const std::string output = output_labels(text, all);

  Labelled result = terms[0];
  size_t consumed = result.labels.size();
  for (size_t position = 1; position < terms.size(); ++position) {
    const Labelled& next = terms[position];
    consumed += next.labels.size();
    const std::string later = output + all.substr(consumed);
    const Labelled left = sum_to(result, filter(result.labels, later + next.labels, true), sizes);
    const Labelled right = sum_to(next, filter(next.labels, later + left.labels, true), sizes);
    const std::string both = left.labels + right.labels;
    const std::string kept = filter(later, both, true);
    const std::string summed = filter(both, kept, false);
    const Value left_view = spread(left, kept + summed, sizes);
    const Value right_view = spread(right, kept + summed, sizes);
    result = {contract(left_view, right_view, static_cast<int>(summed.size())), kept};
  }
  return sum_to(result, output, sizes).value;
}

}  // namespace sessile::ops
