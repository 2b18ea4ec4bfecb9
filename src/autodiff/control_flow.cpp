// A nested graph's forward values are computed again where its gradient needs them.

#include "ops/control_flow.h"

#include "autodiff/rules.h"
#include "base/error.h"
#include "graph/copy.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"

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

/// The carried values at the start of each trip, stacked, after the trips' numbers.
Values record_trips(const graph::While& loop, const Values& inputs) {
  const graph::Graph& body = *loop.body;
  const auto invariants = inputs.begin() + 2 + loop.carried;
  const auto record = [&](Builder& builder, const Values& arguments) {
    const auto copies = copy_into(builder.graph(), body, nodes_of(arguments));
    Values outputs;
    for (int position = 0; position <= loop.carried; ++position)
      outputs.emplace_back(builder, copies[body.outputs()[position].node]);
    outputs.insert(outputs.end(), arguments.begin(), arguments.begin() + 1 + loop.carried);
    return outputs;
  };
  const Values results = repeat(inputs[0], inputs[1], {inputs.begin() + 2, invariants},
                                {invariants, inputs.end()}, record);
  return {results.begin() + loop.carried, results.end()};
}

/// `total + term`. A term that is zero but for a few slices, as the gradient of one trip's row of a
/// tensor is, changes only those.
Value accumulated(const Value& total, const Value& term, int depth = 0) {
  constexpr int kDeepest = 8;
  Builder& builder = total.builder();
  graph::Node node = builder.graph()[term.node()];
  const auto input = [&](size_t position) { return Value(builder, node.inputs[position]); };
  if (const auto* map = node.as<graph::Map>();
      map != nullptr && map->operation == Operation::add && depth < kDeepest)
    return accumulated(accumulated(total, input(0), depth + 1), input(1), depth + 1);
  const auto* scatter = node.as<graph::Scatter>();
  const auto base = scatter != nullptr ? uniform_element(input(0)) : std::nullopt;
  if (!base || base->bits != 0 || scatter->combiner != Operation::add || node.type != total.type())
    return total + term;
  node.inputs[0] = total.node();
  return {builder, builder.graph().add(std::move(node))};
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
  Values arguments = record_trips(loop, node.inputs);
  const Expr trips = arguments[0].size(0);
  arguments.insert(arguments.end(), node.inputs.begin() + 2 + loop.carried, node.inputs.end());
  const std::vector<int> forward = append_present(passed, arguments);
  const std::vector<int> stacked =
      append_present(passed, {results.begin() + loop.carried, results.end()});

  const auto backward = [&](Builder& builder, const Values& all) {
    const Values received(all.begin() + 1, all.end());
    const Value trip = index_scalar(builder, trips - 1) - all[0];
    Values own = pick(received, forward);
    for (size_t position = 0; position <= carried; ++position) {
      own[position] =
          with_shape(gather(own[position], trip, 0), body[body.parameters()[position]].type.shape);
    }
    const Values so_far = pick(received, sums);
    Values later(so_far.begin(), so_far.begin() + 1 + loop.carried);
    for (const Value& stack : pick(received, stacked))
      later.push_back(stack ? gather(stack, trip, 0) : Value());
    std::vector<bool> is_wanted;
    for (const Value& sum : so_far) is_wanted.push_back(static_cast<bool>(sum));
    const Values gradients = backpropagate(body, own, is_wanted, later);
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
