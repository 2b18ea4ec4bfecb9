#include <algorithm>

#include "frontend/aten/registry.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/movement.h"
#include "ops/reduction.h"
#include "ops/sorting.h"

namespace sessile::aten {
namespace {

using namespace ops;

/// None, or an empty list, names all.
std::vector<int> reduced_axes(Call& call) {
  call.ignore({"keepdim"});
  const int rank = call.ranked().rank();
  std::vector<int> axes = normalize_axes(call.integers("dim"), rank);
  std::ranges::sort(axes);
  return axes.empty() ? axis_range(0, rank) : axes;
}

/// "self" as the result's type, but never as a narrow float.
Value converted(Call& call) { return widen(cast(call.ranked(), call.element())); }

Value reduction(Call& call, Operation operation) {
  if (call.element() == ElementType::boolean) operation = on_booleans(operation);
  return reduce(operation, converted(call), reduced_axes(call), call.flag("keepdim"));
}

Value truth(Call& call, Operation operation) {
  const Value flags = cast(call.ranked(), ElementType::boolean);
  const bool has_no_axes = call.has("dim") && call.integers("dim").empty();
  call.ignore({"keepdim"});
  return has_no_axes ? flags : reduce(operation, flags, reduced_axes(call), call.flag("keepdim"));
}

Values extreme_with_position(Call& call, Operation extreme) {
  const Value input = call.has("dim")
                          ? call.ranked()
                          : reshape(call.tensor(), {element_count(call.tensor().shape())});
  const int axis = call.has("dim") ? call.axis(input.rank()) : 0;
  const bool keeps = call.flag("keepdim");
  return {reduce(extreme, input, {axis}, keeps),
          position_of_extreme(extreme, input, axis, false, keeps)};
}

/// In float64, as in PyTorch, so that the squares neither overflow nor underflow.
Values variance_and_mean(Call& call) {
  const Value input = cast(converted(call), ElementType::float64);
  const std::vector<int> axes = reduced_axes(call);
  const bool keeps = call.flag("keepdim");
  Expr count = 1;
  for (const int axis : axes) count = count * input.size(axis);
  const Value correction =
      call.has("correction") ? call.operand("correction", input.element()) : scalar_like(input, 1);
  const Value freedom =
      maximum(cast(index_scalar(call.builder(), count), input.element()) - correction, 0.0);
  const Value centred = input - mean(input, axes, true);
  return {sum(centred * centred, axes, keeps) / freedom, mean(input, axes, keeps)};
}

Value running(Call& call, Operation operation) {
  const Value input = converted(call);
  return scan(operation,
              input.element() == ElementType::boolean ? cast(input, ElementType::int64) : input,
              call.axis(input.rank()));
}

Values running_extreme(Call& call, Operation extreme) {
  const Value given = call.ranked();
  const Value input =
      given.element() == ElementType::boolean ? cast(given, ElementType::uint8) : given;
  const int axis = call.axis(input.rank());
  const Value best = scan(extreme, input, axis);
  const Value positions = positions_along(call.builder(), input.size(axis), axis, input.rank());
  return {best, scan(Operation::maximum,
                     select(equal(input, best) | ~equal(input, input), positions, 0.0), axis)};
}

Values ranking(Call& call, bool wants_largest) {
  call.ignore({"k", "sorted", "stable"});
  const Value input = call.ranked();
  const int axis = call.axis(input.rank());
  if (element_count(call.shape()) == 0)
    return {view(input, call.shape(), {}), view(input, call.shape(), {})};
  const Value positions =
      top_positions(input, axis, call.shape().empty() ? 1 : call.shape()[axis], wants_largest);
  return {gather_elements(input, positions, axis), positions};
}

/// With "weight" and "bias", which `spread` makes to broadcast.
Value scaled_and_shifted(Call& call, Value unit, const std::function<Value(const Value&)>& spread) {
  if (call.has("weight")) unit = unit * spread(call.operand("weight", unit.element()));
  if (call.has("bias")) unit = unit + spread(call.operand("bias", unit.element()));
  return unit;
}

Values layer_norm(Call& call) {
  const Value input = call.tensor("input");
  const auto count = static_cast<int>(call.sizes("normalized_shape").size());
  const Standardized standard =
      standardize(input, axis_range(input.rank() - count, input.rank()), call.real("eps"));
  return {scaled_and_shifted(call, standard.value, std::identity()), standard.mean,
          standard.inverse_deviation};
}

Values group_norm(Call& call) {
  call.ignore({"N", "C", "HxW"});
  const Value input = call.tensor("input");
  const Expr groups = call.size("group");
  const Value grouped =
      reshape(input, join({input.size(0), groups, input.size(1) / groups}, part(input.shape(), 2)));
  const Standardized standard =
      standardize(grouped, axis_range(2, grouped.rank()), call.real("eps"));
  const auto spread = [&](const Value& list) { return along_axis(list, 1, input.rank()); };
  return {scaled_and_shifted(call, reshape(standard.value, input.shape()), spread), standard.mean,
          standard.inverse_deviation};
}

Values batch_norm_with_statistics(Call& call) {
  call.ignore({"momentum"});
  const Value input = widen(call.tensor("input"));
  const auto list = [&](std::string_view name) { return call.operand(name, input.element()); };
  Value scale = 1.0 / square_root(list("running_var") + call.real("eps"));
  if (call.has("weight")) scale = scale * list("weight");
  Value shift = -(list("running_mean") * scale);
  if (call.has("bias")) shift = shift + list("bias");
  // A CPU saves no statistics, and other devices save these.
  const auto saved = [&](const Value& list) {
    return element_count(call.shape(1)) == 0 ? view(list, {0}, {}) : list;
  };
  return {input * along_axis(scale, 1, input.rank()) + along_axis(shift, 1, input.rank()),
          saved(list("running_mean")),
          saved(1.0 / square_root(list("running_var") + call.real("eps")))};
}

}  // namespace

void add_reductions(Registry& registry) {
  const auto with = [](auto translation, auto choice) {
    return [=](Call& call) { return translation(call, choice); };
  };
  registry.add("sum sum.dim_IntList", with(reduction, Operation::add));
  registry.add("prod prod.dim_int", with(reduction, Operation::multiply));
  registry.add("amax max", with(reduction, Operation::maximum));
  registry.add("amin min", with(reduction, Operation::minimum));
  registry.add("any any.dim any.dims", with(truth, Operation::bitwise_or));
  registry.add("all all.dim all.dims", with(truth, Operation::bitwise_and));
  registry.add("mean mean.dim", [](Call& call) {
    return mean(converted(call), reduced_axes(call), call.flag("keepdim"));
  });
  registry.add("logsumexp", [](Call& call) {
    return log_sum_exp(converted(call), reduced_axes(call), call.flag("keepdim"));
  });
  registry.add_general("max.dim", with(extreme_with_position, Operation::maximum));
  registry.add_general("min.dim", with(extreme_with_position, Operation::minimum));
  registry.add("argmax",
               [](Call& call) { return extreme_with_position(call, Operation::maximum)[1]; });
  registry.add("argmin",
               [](Call& call) { return extreme_with_position(call, Operation::minimum)[1]; });
  registry.add_general("var.correction var_mean.correction", variance_and_mean);
  registry.add_general("std.correction std_mean.correction", [](Call& call) {
    const Values moments = variance_and_mean(call);
    return Values{square_root(moments[0]), moments[1]};
  });
  registry.add("cumsum", with(running, Operation::add));
  registry.add("cumprod", with(running, Operation::multiply));
  registry.add_general("cummax", with(running_extreme, Operation::maximum));
  registry.add_general("cummin", with(running_extreme, Operation::minimum));
  registry.add_general("sort sort.stable",
                       [](Call& call) { return ranking(call, call.flag("descending")); });
  registry.add_general("topk", [](Call& call) { return ranking(call, call.flag("largest")); });
  for (const auto& [name, formula] :
       std::map<std::string_view, Value (*)(const Value&, const std::vector<int>&)>{
           {"_softmax", softmax},
           {"_safe_softmax", guarded_softmax},
           {"_log_softmax", log_softmax}}) {
    registry.add(name, [known = formula](Call& call) {
      call.ignore({"half_to_float"});
      return known(converted(call), {call.axis(call.ranked().rank())});
    });
  }
  registry.add_general("native_layer_norm", layer_norm);
  registry.add_general("native_group_norm", group_norm);
  registry.add_general("_native_batch_norm_legit_no_training", batch_norm_with_statistics);
}

}  // namespace sessile::aten
