#include "frontend/onnx/registry.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/movement.h"
#include "ops/reduction.h"
#include "ops/sorting.h"

namespace sessile::onnx {
namespace {

using namespace ops;
using Axes = std::vector<int>;

Value as_real(const Value& input) {
  return is_float(input.element()) ? input : cast(input, ElementType::float64);
}

void add_reduce(Registry& registry, std::string_view name,
                Value (*reduction)(const Value&, const Axes&, bool)) {
  registry.add(name, [reduction](Call& call) {
    const Value input = call.input(0);
    Axes axes = call.axes("axes", 1, input.rank());
    if (!call.flag("noop_with_empty_axes") && axes.empty()) axes = axis_range(0, input.rank());
    return cast(reduction(widen(input), axes, call.flag("keepdims", true)), input.element());
  });
}

template <Operation kOperation>
Value plain(const Value& input, const Axes& axes, bool keep) {
  return reduce(kOperation, input, axes, keep);
}

Value arg_extreme(Call& call, Operation extreme) {
  const Value input = call.input(0);
  return position_of_extreme(extreme, input, call.axis(input.rank(), 0),
                             call.flag("select_last_index"), call.flag("keepdims", true));
}

Value cumulate(Call& call, Operation operation) {
  Value input = call.input(0);
  const Axes axes = call.axes("axis", 1, input.rank());
  if (axes.size() != 1) fail("expected one number for axis, found {}", axes.size());
  const int axis = axes[0];
  const bool is_reversed = call.flag("reverse");
  if (is_reversed) input = reverse(input, axis);
  if (call.flag("exclusive")) {
    Shape before(input.rank());
    Shape after(input.rank());
    before[axis] = 1;
    after[axis] = -1;
    input = pad(input, before, after, PadMode::constant,
                scalar_like(input, operation == Operation::add ? 0 : 1));
  }
  const Value result = scan(operation, input, axis);
  return is_reversed ? reverse(result, axis) : result;
}

Operands top_k(Call& call) {
  call.ignore({"sorted"});  // A sorted result is right either way.
  const Value input = call.input(0);
  const int axis = call.axis(input.rank(), -1);
  const Value count =
      call.has("k") ? index_scalar(call.builder(), call.integer("k")) : call.input(1);
  const Value positions =
      top_positions(input, axis, sizes_of(as_scalar(count))[0], call.flag("largest", true));
  return {gather_elements(input, positions, axis), positions};
}

Value likelihood_loss(Call& call, const Value& log_probabilities) {
  const Value targets = cast(call.input(1), ElementType::int64);
  const Value wide = widen(log_probabilities);
  const Value counts =
      call.has("ignore_index")
          ? ~equal(targets, index_scalar(call.builder(), call.integer("ignore_index")))
          : equal(targets, targets);
  const Value classes = select(counts, targets, 0.0);
  const Value given = call.optional_input(2);
  const Value weights =
      select(counts, given ? gather(widen(given), classes, 0) : scalar_like(wide, 1), 0.0);
  const Value chosen = squeeze(
      gather_elements(wide, unsqueeze(classes, {normalize_axis(1, classes.rank() + 1)}), 1), {1});
  Value loss = select(counts, -chosen * weights, 0.0);
  enum class Mode : uint8_t { none, sum, mean };
  const auto mode = call.choose<Mode>(
      "reduction", {{"mean", Mode::mean}, {"sum", Mode::sum}, {"none", Mode::none}});
  const Axes all = axis_range(0, loss.rank());
  if (mode != Mode::none) loss = sum(loss, all, false);
  if (mode == Mode::mean) loss = loss / sum(weights, all, false);
  return cast(loss, log_probabilities.element());
}

}  // namespace

void add_reductions(Registry& registry) {
  registry.add("ArgMax", [](Call& call) { return arg_extreme(call, Operation::maximum); });
  registry.add("ArgMin", [](Call& call) { return arg_extreme(call, Operation::minimum); });
  registry.add("CumProd", [](Call& call) { return cumulate(call, Operation::multiply); });
  registry.add("CumSum", [](Call& call) { return cumulate(call, Operation::add); });
  registry.add("NegativeLogLikelihoodLoss",
               [](Call& call) { return likelihood_loss(call, call.input(0)); });
  add_reduce(registry, "ReduceL1", [](const Value& x, const Axes& axes, bool keep) {
    return sum(absolute(x), axes, keep);
  });
  add_reduce(registry, "ReduceL2", [](const Value& x, const Axes& axes, bool keep) {
    return square_root(sum(as_real(x) * as_real(x), axes, keep));
  });
  add_reduce(registry, "ReduceLogSum", [](const Value& x, const Axes& axes, bool keep) {
    return logarithm(sum(as_real(x), axes, keep));
  });
  add_reduce(registry, "ReduceLogSumExp", log_sum_exp);
  add_reduce(registry, "ReduceMax", plain<Operation::maximum>);
  add_reduce(registry, "ReduceMean", mean);
  add_reduce(registry, "ReduceMin", plain<Operation::minimum>);
  add_reduce(registry, "ReduceProd", plain<Operation::multiply>);
  add_reduce(registry, "ReduceSum", sum);
  add_reduce(registry, "ReduceSumSquare",
             [](const Value& x, const Axes& axes, bool keep) { return sum(x * x, axes, keep); });
  registry.add_general("SoftmaxCrossEntropyLoss", [](Call& call) {
    const Value scores = call.input(0);
    const Value log_probabilities = log_softmax(scores, {normalize_axis(1, scores.rank())});
    return Operands{likelihood_loss(call, log_probabilities), log_probabilities};
  });
  registry.add_general("TopK", top_k);
}

}  // namespace sessile::onnx
