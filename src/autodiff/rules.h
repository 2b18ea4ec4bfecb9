#pragma once

// The derivative of each primitive.

#include <map>
#include <vector>

#include "ops/value.h"

namespace sessile::autodiff {

using ops::Value;
using Values = std::vector<Value>;

/// A node, as copied into the graph that is being built.
struct Application {
  Values inputs;
  Value result;
  /// Which inputs need a cotangent.
  std::vector<bool> is_wanted;
};

// A rule gives a cotangent, or nothing, for each input. It may leave out the last ones.

/// If `is_masked`, the cotangent may be zero because a selection discarded the result, and must
/// then stay zero even if the derivative is not finite.
Values through_map(Operation operation, const Application& node, const Value& cotangent,
                   bool is_masked);
/// The cotangent is the product of one or two factors. Kept apart, they make a contraction.
Values through_view(const IndexMap& map, const Application& node, const Values& factors);
Values through_reduce(const graph::Reduce& reduce, const Application& node, const Value& cotangent);
Values through_scan(Operation operation, const Application& node, const Value& cotangent);
Values through_scatter(const graph::Scatter& scatter, const Application& node,
                       const Value& cotangent);
/// These two take a cotangent, or nothing, for each result.
Values through_branch(const graph::If& branch, const Application& node, const Values& cotangents);
Values through_loop(const graph::While& loop, const Application& node, const Values& cotangents);

/// Copies the graph into the arguments' builder, and gives the cotangent of each wanted argument.
/// `known` has the nodes of that builder which hold some of the graph's values already.
Values backpropagate(const graph::Graph& source, const Values& arguments,
                     const std::vector<bool>& is_wanted, const Values& cotangents,
                     const std::map<graph::NodeId, graph::NodeId>& known = {});

/// `total + term`. A term that is zero but for a few slices, as the gradient of a gather is,
/// changes only those.
Value accumulated(const Value& total, const Value& term);

Value zeros_like(const Value& value);
/// The value under another name for its shape, which is the same in every run.
Value with_shape(const Value& value, const Shape& shape);

}  // namespace sessile::autodiff
