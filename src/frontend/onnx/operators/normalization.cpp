#include "frontend/onnx/registry.h"
#include "ops/elementwise.h"
#include "ops/movement.h"
#include "ops/reduction.h"
#include "ops/window.h"

namespace sessile::onnx {
namespace {

using namespace ops;

/// Input 0, which must have a batch and channels.
Value channelled_input(Call& call) {
  Value input = call.input(0);
  expect_float(input);
  if (input.rank() < 2) fail("expected a rank of at least 2, found {}", describe(input));
  return input;
}

/// A parameter with one element for each position of axis 1 of `like`, in the type of `like`.
Value per_channel(const Value& parameter, const Value& like) {
  const Value spread = along_axis(cast(parameter, like.element()), 1, like.rank());
  like.builder().unify(like.size(1), parameter.size(0),
                       "the numbers of channels and of their parameters");
  return spread;
}

/// The axes of Softmax and its kin: before opset 13, all from `axis` on.
std::vector<int> softmax_axes(Call& call) {
  const int rank = call.input(0).rank();
  if (call.opset() >= 13) return {call.axis(rank, -1)};
  return axis_range(call.axis(rank, std::min(1, rank - 1)), rank);
}

Value hardmax(Call& call) {
  const Value input = call.input(0);
  const std::vector<int> axes = softmax_axes(call);
  const int axis = axes.front();
  const Expr count = element_count(part(input.shape(), axis, axes.back() + 1));
  const Value merged = reshape(input, join(join(part(input.shape(), 0, axis), {count}),
                                           part(input.shape(), axes.back() + 1)));
  const Value is_first = equal(position_of_extreme(Operation::maximum, merged, axis, false, true),
                               positions_along(call.builder(), count, axis, merged.rank()));
  return reshape(cast(is_first, input.element()), input.shape());
}

/// The input in the precision that "stash_type" asks for. More precision than that does no harm.
Value stashed(Call& call, const Value& input) {
  expect_float(input);
  const bool is_double = call.type("stash_type", ElementType::float32) == ElementType::float64;
  return is_double ? cast(input, ElementType::float64) : widen(input);
}

Value parameter_for(const Value& parameter, const Value& like) {
  return broadcast_to(cast(parameter, like.element()), like.shape());
}

Operands layer_normalization(Call& call) {
  const Value input = call.input(0);
  const Standardized standard =
      standardize(stashed(call, input), axis_range(call.axis(input.rank(), -1), input.rank()),
                  call.real("epsilon", 1e-5F));
  Value result = standard.value * parameter_for(call.input(1), standard.value);
  if (const Value bias = call.optional_input(2)) result = result + parameter_for(bias, result);
  const ElementType stash = call.type("stash_type", ElementType::float32);
  return {cast(result, input.element()), cast(standard.mean, stash),
          cast(standard.inverse_deviation, stash)};
}

Operands rms_normalization(Call& call) {
  const Value input = call.input(0);
  const Value scale = call.input(1);
  const Standardized unit = normalize_root_mean_square(
      stashed(call, input), axis_range(call.axis(input.rank(), -1), input.rank()),
      call.real("epsilon", 1e-5F));
  return {cast(unit.value * parameter_for(scale, unit.value), scale.element()),
          unit.inverse_deviation};
}

Operands batch_normalization(Call& call) {
  const Value input = call.input(0);
  expect_float(input);
  const Value wide = input.rank() == 1 ? unsqueeze(widen(input), {1}) : widen(input);
  if (call.opset() < 7 && !call.flag("is_test")) fail("training is not supported before opset 14");
  if (!call.flag("spatial", true)) fail("spatial = 0 is not supported");
  const auto parameter = [&](int position) {
    per_channel(call.input(position), wide);
    return cast(call.input(position), wide.element());
  };
  Value centre = parameter(3);
  Value variance = parameter(4);
  const double momentum = call.real("momentum", 0.9F);
  Operands results(1);
  if (call.flag("training_mode")) {
    std::vector<int> axes = axis_range(0, wide.rank());
    axes.erase(axes.begin() + 1);
    const Value centred = wide - mean(wide, axes, true);
    const auto update = [&](Value& running, const Value& current, int position) {
      results.emplace_back(
          cast(running * momentum + current * (1 - momentum), call.input(position).element()));
      running = current;
    };
    update(centre, mean(wide, axes, false), 3);
    update(variance, mean(centred * centred, axes, false), 4);
  }
  const Value scale = parameter(1) / square_root(variance + call.real("epsilon", 1e-5F));
  const Value shift = parameter(2) - centre * scale;
  const Value result = wide * per_channel(scale, wide) + per_channel(shift, wide);
  results[0] = reshape(cast(result, input.element()), input.shape());
  return results;
}

Value scale_and_shift(Call& call, const Value& unit) {
  return unit * per_channel(call.input(1), unit) + per_channel(call.input(2), unit);
}

Value instance_normalization(Call& call) {
  const Value input = channelled_input(call);
  const Value unit =
      standardize(input, axis_range(2, input.rank()), call.real("epsilon", 1e-5F)).value;
  return cast(scale_and_shift(call, unit), input.element());
}

Value group_normalization(Call& call) {
  const Value input = channelled_input(call);
  const int64_t groups = call.integer("num_groups");
  if (groups < 1) fail("expected at least one group, found {}", groups);
  const Value grouped =
      reshape(stashed(call, input),
              join({input.size(0), groups, input.size(1) / groups}, part(input.shape(), 2)));
  const Value unit =
      standardize(grouped, axis_range(2, grouped.rank()), call.real("epsilon", 1e-5F)).value;
  // Before opset 21, the parameters are for each group.
  const Value result =
      scale_and_shift(call, call.opset() < 21 ? unit : reshape(unit, input.shape()));
  return reshape(cast(result, input.element()), input.shape());
}

Value lp_normalization(Call& call) {
  const Value input = call.input(0);
  expect_float(input);
  const Value wide = widen(input);
  const int axis = call.axis(input.rank(), -1);
  const int64_t order = call.integer("p", 2);
  if (order != 1 && order != 2) fail("p = {} is not supported", order);
  const Value norm =
      order == 1 ? sum(absolute(wide), {axis}, true) : square_root(sum(wide * wide, {axis}, true));
  return cast(select(~equal(norm, 0.0), wide / norm, 0.0), input.element());
}

Value mean_variance_normalization(Call& call) {
  const Value input = call.input(0);
  const std::vector<int> axes = normalize_axes(call.integers("axes", {{0, 2, 3}}), input.rank());
  const Value centred = widen(input) - mean(widen(input), axes, true);
  const Value deviation = square_root(mean(centred * centred, axes, true));
  return cast(centred / (deviation + call.real("epsilon", 1e-9F)), input.element());
}

Value local_response_normalization(Call& call) {
  const Value input = channelled_input(call);
  const int64_t size = call.integer("size");
  if (size < 1) fail("expected a positive size, found {}", size);
  const Value wide = widen(input);
  Window window(input.rank() - 1);
  window[0] = {.size = size, .before = (size - 1) / 2, .after = size / 2};
  const Value squares = squeeze(sum_pool(unsqueeze(wide * wide, {1}), window), {1});
  const Value base =
      squares * (call.real("alpha", 1e-4F) / static_cast<double>(size)) + call.real("bias", 1);
  return cast(wide * power(base, scalar_like(base, -call.real("beta", 0.75F))), input.element());
}

}  // namespace

void add_normalization(Registry& registry) {
  registry.add_general("BatchNormalization", batch_normalization);
  registry.add("GroupNormalization", group_normalization);
  registry.add("Hardmax", hardmax);
  registry.add("InstanceNormalization", instance_normalization);
  registry.add_general("LayerNormalization", layer_normalization);
  registry.add("LogSoftmax",
               [](Call& call) { return log_softmax(call.input(0), softmax_axes(call)); });
  registry.add("LpNormalization", lp_normalization);
  registry.add("LRN", local_response_normalization);
  registry.add("MeanVarianceNormalization", mean_variance_normalization);
  registry.add_general("RMSNormalization", rms_normalization);
  // ONNX Runtime put its own name for this in the standard domain.
  registry.add_general("SimplifiedLayerNormalization", rms_normalization);
  registry.add("Softmax", [](Call& call) { return softmax(call.input(0), softmax_axes(call)); });
}

}  // namespace sessile::onnx
