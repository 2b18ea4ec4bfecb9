// A nested graph's forward values are computed again where its gradient needs them.

#include "ops/control_flow.h"

#include <algorithm>
#include <set>

#include "autodiff/rules.h"
#include "base/error.h"
#include "graph/copy.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/movement.h"

namespace sessile::autodiff {
namespace {

using namespace ops;

/// Appends the values that exist, and gives the position of each, or -1.
std::vector<int> append_present(Values& list, const Values& values) {
  std::vector<int> positions;
  for (const Value& value : values) {
    positions.push_back(value ? static_cast<int>(list.size()) : -1);
    if (value) list.push_back(value);
  }
  return positions;
}

Values pick(const Values& list, const std::vector<int>& positions) {
  Values values;
  for (const int position : positions) values.push_back(position < 0 ? Value() : list[position]);
  return values;
}

/// What the gradient of a trip needs of a carried value: itself, or only the small parts that are
/// read of it, if the trip otherwise just replaces or adds to some of its elements.
std::vector<graph::NodeId> to_record(const graph::Graph& body, graph::NodeId parameter) {
  const int64_t size = estimate(element_count(body[parameter].type.shape));
  std::set<graph::NodeId> versions = {parameter};
  std::vector<graph::NodeId> parts;
  for (graph::NodeId id = parameter + 1; id < body.size(); ++id) {
    const graph::Node& node = body[id];
    const auto uses =
        std::ranges::count_if(node.inputs, [&](auto input) { return versions.contains(input); });
    if (uses == 0) continue;
    const auto* scatter = node.as<graph::Scatter>();
    const bool is_view = node.as<graph::View>() != nullptr;
    if (is_view && fixed_sizes(node.type.shape) &&
        4 * estimate(element_count(node.type.shape)) <= size) {
      parts.push_back(id);
    } else if (is_view || (scatter != nullptr && uses == 1 && versions.contains(node.inputs[0]) &&
                           scatter->combiner.value_or(Operation::add) == Operation::add)) {
      versions.insert(id);
    } else {
      return {parameter};
    }
  }
  // The gradient of a view reads its tables of indices.
  return is_float(body[parameter].type.element) ? parts : std::vector{parameter};
}

/// These nodes of the body for each trip, stacked.
Values record_trips(const graph::While& loop, const Values& inputs,
                    const std::vector<graph::NodeId>& nodes) {
  const graph::Graph& body = *loop.body;
  const auto invariants = inputs.begin() + 2 + loop.carried;
  const auto record = [&](Builder& builder, const Values& arguments) {
    const auto copies = copy_into(builder.graph(), body, nodes_of(arguments));
    Values outputs;
    for (int position = 0; position <= loop.carried; ++position)
      outputs.emplace_back(builder, copies[body.outputs()[position].node]);
    for (const graph::NodeId id : nodes) outputs.emplace_back(builder, copies[id]);
    return outputs;
  };
  const Values results = repeat(inputs[0], inputs[1], {inputs.begin() + 2, invariants},
                                {invariants, inputs.end()}, record);
  return {results.begin() + loop.carried, results.end()};
}

}  // namespace

Values through_branch(const graph::If& branch, const Application& node, const Values& cotangents) {
  Values passed(node.inputs.begin() + 1, node.inputs.end());
  const std::vector<bool> is_wanted(node.is_wanted.begin() + 1, node.is_wanted.end());
  const std::vector<int> given = append_present(passed, cotangents);
  std::vector<int> returned;
  const auto backward = [&](const graph::Graph& side) {
    return [&](Builder&, const Values& received) {
      const Values arguments(received.begin(), received.begin() + std::ssize(is_wanted));
      Values results;
      returned =
          append_present(results, backpropagate(side, arguments, is_wanted, pick(received, given)));
      return results;
    };
  };
  const Values results = ops::branch(node.inputs[0], passed, backward(*branch.then_graph),
                                     backward(*branch.else_graph));
  returned.insert(returned.begin(), -1);
  return pick(results, returned);
}

Values through_loop(const graph::While& loop, const Application& node, const Values& cotangents) {
  const graph::Graph& body = *loop.body;
  const auto carried = static_cast<size_t>(loop.carried);
  const size_t count = body.parameters().size();
  Values results = cotangents;
  results.resize(loop.results.size());
  // For each argument of the body: the cotangent of a carried value, or the sum for an invariant.
  Values initial(count);
  for (size_t position = 1; position < count; ++position) {
    const Value& input = node.inputs[position + 1];
    if (body[body.parameters()[position]].type != input.type())
      fail("a loop whose carried values change size cannot be differentiated");
    const bool is_carried = position <= carried;
    if (is_carried ? !is_float(input.element()) : !node.is_wanted[position + 1]) continue;
    initial[position] =
        is_carried && results[position - 1] ? results[position - 1] : zeros_like(input);
  }
  Values passed;
  const std::vector<int> sums = append_present(passed, initial);
  const auto sum_count = std::ssize(passed);
  std::vector<graph::NodeId> recorded = {body.parameters()[0]};
  for (size_t position = 1; position <= carried; ++position) {
    for (const graph::NodeId id : to_record(body, body.parameters()[position]))
      recorded.push_back(id);
  }
  const Values stacks = record_trips(loop, node.inputs, recorded);
  const Expr trips = stacks[0].size(0);
  const std::vector<int> records = append_present(passed, stacks);
  const std::vector<int> invariants =
      append_present(passed, {node.inputs.begin() + 2 + loop.carried, node.inputs.end()});
  const std::vector<int> stacked =
      append_present(passed, {results.begin() + loop.carried, results.end()});

  const auto backward = [&](Builder& builder, const Values& all) {
    const Values received(all.begin() + 1, all.end());
    const Value trip = index_scalar(builder, trips - 1) - all[0];
    std::map<graph::NodeId, graph::NodeId> known;
    for (size_t position = 0; position < recorded.size(); ++position) {
      const graph::NodeId id = recorded[position];
      known[id] =
          with_shape(gather(received[records[position]], trip, 0), body[id].type.shape).node();
    }
    Values own;
    for (const graph::NodeId id : std::span(body.parameters()).first(1 + carried)) {
      // Nothing reads one that is not recorded.
      own.push_back(known.contains(id) ? Value(builder, known[id])
                                       : plain_view(scalar(builder, {body[id].type.element, 0}),
                                                    body[id].type.shape, {}));
    }
    for (const Value& invariant : pick(received, invariants)) own.push_back(invariant);
    const Values so_far = pick(received, sums);
    Values later(so_far.begin(), so_far.begin() + 1 + loop.carried);
    for (const Value& stack : pick(received, stacked))
      later.push_back(stack ? gather(stack, trip, 0) : Value());
    std::vector<bool> is_wanted;
    for (const Value& sum : so_far) is_wanted.push_back(static_cast<bool>(sum));
    const Values gradients = backpropagate(body, own, is_wanted, later, known);
    Values next = {boolean_scalar(builder, true)};
    for (size_t position = 1; position < count; ++position) {
      if (!is_wanted[position]) continue;
      const Value& gradient = gradients[position];
      next.push_back(position <= carried ? with_shape(gradient, so_far[position].shape())
                                         : accumulated(so_far[position], gradient));
    }
    return next;
  };
  Values gradients = pick(repeat(index_scalar(node.inputs[0].builder(), trips), {},
                                 {passed.begin(), passed.begin() + sum_count},
                                 {passed.begin() + sum_count, passed.end()}, backward),
                          sums);
  gradients.insert(gradients.begin(), Value());
  return gradients;
}

}  // namespace sessile::autodiff
