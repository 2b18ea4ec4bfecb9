// One step of an optimiser. The inputs are the rate, the number of the step, and then a list of
// tensors for each role: the weights, their gradients and the optimiser's state.

#include "frontend/onnx/registry.h"
#include "ops/elementwise.h"
#include "ops/movement.h"

namespace sessile::onnx {
namespace {

using namespace ops;

struct Step {
  Value rate;
  Value number;
  Value weight;
  /// With its regularisation.
  Value gradient;
  std::vector<Value> state;
};

/// `rule` gives the new weight, and then the new state.
Operands update(Call& call, int states, std::optional<float> default_decay,
                const std::function<std::vector<Value>(const Step&)>& rule) {
  const int count = (call.input_count() - 2) / (2 + states);
  if (count < 1 || call.input_count() != 2 + count * (2 + states)) {
    fail("expected 2 inputs and {} for each weight, found {}", 2 + states, call.input_count());
  }
  const double decay = call.real("norm_coefficient", default_decay);
  Operands results(static_cast<size_t>(count) * (1 + states));
  for (int position = 0; position < count; ++position) {
    const auto tensor = [&](int role) { return call.input(2 + role * count + position); };
    const Value weight = tensor(0);
    expect_float(weight);
    const auto setting = [&](int at) { return cast(as_scalar(call.input(at)), weight.element()); };
    Step step = {setting(0), setting(1), weight, weight * decay + tensor(1)};
    for (int state = 0; state < states; ++state) step.state.push_back(tensor(2 + state));
    const std::vector<Value> updated = rule(step);
    for (int role = 0; role <= states; ++role) results[role * count + position] = updated[role];
  }
  return results;
}

Operands adagrad(Call& call) {
  return update(call, 1, 0, [&](const Step& step) -> std::vector<Value> {
    const Value rate = step.rate / (step.number * call.real("decay_factor", 0) + 1.0);
    const Value squares = step.state[0] + step.gradient * step.gradient;
    const Value scale = square_root(squares) + call.real("epsilon", 1e-6F);
    return {step.weight - rate * step.gradient / scale, squares};
  });
}

Operands adam(Call& call) {
  return update(call, 2, 0, [&](const Step& step) -> std::vector<Value> {
    const double alpha = call.real("alpha", 0.9F);
    const double beta = call.real("beta", 0.999F);
    const Value mean = step.state[0] * alpha + step.gradient * (1 - alpha);
    const Value squares = step.state[1] * beta + step.gradient * step.gradient * (1 - beta);
    const auto filled = [&](double base) {
      return 1.0 - power(scalar_like(step.number, base), step.number);
    };
    const Value rate = select(less(0.0, step.number),
                              step.rate * square_root(filled(beta)) / filled(alpha), step.rate);
    const Value moved =
        step.weight - rate * mean / (square_root(squares) + call.real("epsilon", 1e-6F));
    return {moved * (1 - call.real("norm_coefficient_post", 0)), mean, squares};
  });
}

Operands momentum(Call& call) {
  return update(call, 1, {}, [&](const Step& step) -> std::vector<Value> {
    const double alpha = call.real("alpha");
    const Value velocity =
        step.state[0] * alpha +
        select(less(0.0, step.number), step.gradient * call.real("beta"), step.gradient);
    const bool looks_ahead = call.choose<bool>("mode", {{"standard", false}, {"nesterov", true}});
    return {step.weight - step.rate * (looks_ahead ? step.gradient + velocity * alpha : velocity),
            velocity};
  });
}

}  // namespace

void add_optimizers(Registry& registry) {
  registry.add_general("ai.onnx.preview.training.Adagrad", adagrad);
  registry.add_general("ai.onnx.preview.training.Adam", adam);
  registry.add_general("ai.onnx.preview.training.Momentum", momentum);
}

}  // namespace sessile::onnx
