#include <algorithm>
#include <cctype>

#include "frontend/onnx/registry.h"
#include "ops/contraction.h"
#include "ops/control_flow.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/movement.h"

namespace sessile::onnx {
namespace {

using namespace ops;

enum class Cell : uint8_t { plain, gated, long_short };

using Activation = std::function<Value(const Value&)>;

/// Gives the next number of an attribute, and the default once all are used.
class Parameters {
 public:
  Parameters(Call& call, std::string_view name) {
    if (call.has(name)) values_ = call.float_list(name);
  }

  double next(double otherwise) {
    return values_ && used_ < values_->size() ? values_->get(used_++).as_double() : otherwise;
  }

 private:
  std::optional<Tensor> values_;
  int64_t used_ = 0;
};

Activation activation_named(std::string_view given, Parameters& alphas, Parameters& betas) {
  std::string name(given);
  std::ranges::transform(name, name.begin(), [](unsigned char each) { return std::tolower(each); });
  if (name == "sigmoid") return sigmoid;
  if (name == "tanh") return hyperbolic_tangent;
  if (name == "softplus") return softplus;
  if (name == "relu") return [](const Value& x) { return maximum(x, 0.0); };
  if (name == "softsign") return [](const Value& x) { return x / (absolute(x) + 1.0); };
  const bool is_hard = name == "hardsigmoid";
  const double alpha = alphas.next(is_hard ? 0.2F : name == "leakyrelu" ? 0.01F : 1);
  if (name == "leakyrelu")
    return [=](const Value& x) { return select(less(x, 0.0), x * alpha, x); };
  if (name == "thresholdedrelu")
    return [=](const Value& x) { return select(less(alpha, x), x, 0.0); };
  if (name == "elu")
    return
        [=](const Value& x) { return select(less(x, 0.0), exponential_minus_one(x) * alpha, x); };
  const double beta = betas.next(is_hard ? 0.5 : name == "affine" ? 0 : 1);
  if (is_hard) return [=](const Value& x) { return clamp(x * alpha + beta, 0, 1); };
  if (name == "affine") return [=](const Value& x) { return x * alpha + beta; };
  if (name == "scaledtanh")
    return [=](const Value& x) { return hyperbolic_tangent(x * beta) * alpha; };
  fail("the activation {} is not supported", given);
}

/// One direction of a layer.
struct Layer {
  Cell cell = Cell::plain;
  Expr hidden;
  std::vector<Activation> activations;
  std::optional<double> clip;
  bool resets_after_product = false;
  bool couples_gates = false;

  Value activate(int position, Value input, bool is_clipped = true) const {
    if (clip && is_clipped) input = clamp(input, -*clip, *clip);
    return activations[position](input);
  }

  /// The part of the last axis that belongs to one gate, or to several.
  Value gate(const Value& all, int position, int count = 1) const {
    return slice(all, all.rank() - 1, hidden * position, hidden * count);
  }
};

/// What one step reads: the projected input, and the weights [hidden, gates * hidden] and bias of
/// the recurrence.
struct Step {
  Value input;
  Value weights;
  Value bias;
  Value peepholes;
};

Value gated_step(const Layer& layer, const Step& step, const Value& state) {
  const int direct = layer.resets_after_product ? 3 : 2;
  const Value recurrence =
      matrix_product(state, layer.gate(step.weights, 0, direct)) + layer.gate(step.bias, 0, direct);
  const Value update = layer.activate(0, layer.gate(step.input, 0) + layer.gate(recurrence, 0));
  const Value reset = layer.activate(0, layer.gate(step.input, 1) + layer.gate(recurrence, 1));
  const Value recalled =
      layer.resets_after_product
          ? reset * layer.gate(recurrence, 2)
          : matrix_product(reset * state, layer.gate(step.weights, 2)) + layer.gate(step.bias, 2);
  return (1.0 - update) * layer.activate(1, layer.gate(step.input, 2) + recalled) + update * state;
}

std::vector<Value> next_states(const Layer& layer, const Step& step,
                               const std::vector<Value>& states) {
  if (layer.cell == Cell::gated) return {gated_step(layer, step, states[0])};
  const Value sums = matrix_product(states[0], step.weights) + step.bias + step.input;
  if (layer.cell == Cell::plain) return {layer.activate(0, sums)};
  const auto open = [&](int position, const Value& memory) {
    const Value sum = layer.gate(sums, position);
    return layer.activate(
        0, step.peepholes ? sum + layer.gate(step.peepholes, position) * memory : sum);
  };
  const Value admits = open(0, states[1]);
  const Value keeps = layer.couples_gates ? 1.0 - admits : open(2, states[1]);
  const Value memory = keeps * states[1] + admits * layer.activate(1, layer.gate(sums, 3));
  return {open(1, memory) * layer.activate(2, memory, false), memory};
}

/// Gives the last states, then all hidden states. `step.input` holds the inputs of all times.
std::vector<Value> run_layer(const Layer& layer, const Step& step,
                             const std::vector<Value>& initial, const Value& lengths,
                             bool is_reversed) {
  const Expr times = step.input.size(0);
  std::vector<Value> invariants = {is_reversed ? reverse(step.input, 0) : step.input, step.weights,
                                   step.bias};
  if (step.peepholes) invariants.push_back(step.peepholes);
  if (lengths) invariants.push_back(lengths);
  const auto body = [&](Builder& builder, const std::vector<Value>& arguments) {
    const Value& trip = arguments[0];
    const auto rest = arguments.begin() + 1 + std::ssize(initial);
    const std::vector<Value> states(arguments.begin() + 1, rest);
    std::vector<Value> outputs = next_states(
        layer, {gather(rest[0], trip, 0), rest[1], rest[2], step.peepholes ? rest[3] : Value()},
        states);
    outputs.push_back(outputs[0]);
    if (lengths) {
      const Value is_live =
          less(is_reversed ? index_scalar(builder, times - 1) - trip : trip, arguments.back());
      for (size_t position = 0; position < states.size(); ++position) {
        outputs[position] = select(is_live, outputs[position], states[position]);
      }
      outputs.back() = select(is_live, outputs.back(), 0.0);
    }
    outputs.insert(outputs.begin(), boolean_scalar(builder, true));
    return outputs;
  };
  std::vector<Value> results =
      repeat(index_scalar(step.input.builder(), times), {}, initial, invariants, body);
  if (is_reversed) results.back() = reverse(results.back(), 0);
  return results;
}

/// The input with exactly this shape, in the accumulation type. It is zero if absent.
Value shaped_input(Call& call, int position, const Shape& shape) {
  const Value given = call.optional_input(position);
  if (!given) return broadcast_to(scalar_like(widen(call.input(0)), 0), shape);
  if (given.rank() != std::ssize(shape)) {
    fail("expected the shape {} for input {}, found {}", to_string(shape), position,
         describe(given));
  }
  for (int axis = 0; axis < given.rank(); ++axis) {
    call.builder().unify(shape[axis], given.size(axis),
                         fmt::format("the expected and actual sizes of input {}", position));
  }
  return view(widen(given), shape, axis_variables(shape));
}

Layer layer_of(Call& call, Cell cell, int direction, int directions) {
  Layer layer{cell,
              call.has("hidden_size") ? call.integer("hidden_size") : call.input(2).size(-1),
              {sigmoid, hyperbolic_tangent, hyperbolic_tangent},
              {}};
  const size_t count = static_cast<size_t>(cell) + 1;
  if (cell == Cell::plain) layer.activations = {hyperbolic_tangent};
  Parameters alphas(call, "activation_alpha");
  Parameters betas(call, "activation_beta");
  if (call.has("activations")) {
    const std::vector<std::string_view> names = call.texts("activations");
    if (names.size() < count * directions)
      fail("expected {} activations, found {}", count * directions, names.size());
    // Those of the first direction use up their parameters.
    for (size_t position = 0; position < count * (direction + 1); ++position)
      layer.activations[position % count] = activation_named(names[position], alphas, betas);
  }
  if (call.has("clip")) layer.clip = call.real("clip");
  layer.resets_after_product = cell == Cell::gated && call.flag("linear_before_reset");
  layer.couples_gates = cell == Cell::long_short && call.flag("input_forget");
  return layer;
}

Operands recurrent(Call& call, Cell cell, int gates) {
  const ElementType type = call.input(0).element();
  if (call.input(0).rank() != 3)
    fail("expected a tensor of rank 3, found {}", describe(call.input(0)));
  const bool is_batch_first = call.flag("layout");
  const auto swap_layout = [&](const Value& value) {
    return is_batch_first ? move_axis(value, 0, 1) : value;
  };
  const Value input = swap_layout(widen(call.input(0)));
  const auto reversals = call.choose<std::vector<bool>>(
      "direction", {{"forward", {false}}, {"reverse", {true}}, {"bidirectional", {false, true}}});
  const auto directions = static_cast<int>(reversals.size());
  Value lengths = call.optional_input(4);
  if (lengths)
    lengths = along_axis(broadcast_to(cast(lengths, ElementType::int64), {input.size(1)}), 0, 2);
  if (!call.optional_input(1) || !call.optional_input(2)) fail("the weights are missing");

  const int state_count = cell == Cell::long_short ? 2 : 1;
  std::vector<std::vector<Value>> parts(1 + state_count);
  for (int direction = 0; direction < directions; ++direction) {
    const Layer layer = layer_of(call, cell, direction, directions);
    const Expr width = layer.hidden * gates;
    const auto own = [&](int position, const Shape& shape) {
      return take(shaped_input(call, position, join({directions}, shape)), 0, direction);
    };
    const Value biases = own(3, {2 * width});
    const Step step{
        matrix_product(input, transpose(own(1, {width, input.size(2)}), {1, 0})) +
            slice(biases, 0, 0, width),
        transpose(own(2, {width, layer.hidden}), {1, 0}), slice(biases, 0, width, width),
        state_count == 2 && call.optional_input(7) ? own(7, {3 * layer.hidden}) : Value()};
    Shape state_shape = {directions, input.size(1), layer.hidden};
    if (is_batch_first) std::swap(state_shape[0], state_shape[1]);
    std::vector<Value> initial;
    for (int state = 0; state < state_count; ++state) {
      initial.push_back(
          take(swap_layout(shaped_input(call, 5 + state, state_shape)), 0, direction));
    }
    const std::vector<Value> results =
        run_layer(layer, step, initial, lengths, reversals[direction]);
    parts[0].push_back(unsqueeze(results.back(), {1}));
    for (int state = 0; state < state_count; ++state)
      parts[1 + state].push_back(unsqueeze(results[state], {0}));
  }
  const Value all = cast(concatenate(parts[0], 1), type);
  Operands outputs = {is_batch_first ? move_axis(all, 2, 0) : all};
  for (int state = 0; state < state_count; ++state) {
    outputs.emplace_back(swap_layout(cast(concatenate(parts[1 + state], 0), type)));
  }
  return outputs;
}

}  // namespace

void add_recurrent(Registry& registry) {
  registry.add_general("GRU", [](Call& call) { return recurrent(call, Cell::gated, 3); });
  registry.add_general("LSTM", [](Call& call) { return recurrent(call, Cell::long_short, 4); });
  registry.add_general("RNN", [](Call& call) { return recurrent(call, Cell::plain, 1); });
}

}  // namespace sessile::onnx
