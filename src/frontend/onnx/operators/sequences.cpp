// Sequences exist only while importing. Where only a run knows a length or a position, the elements
// must have one shape, and are stacked.

#include "frontend/onnx/operators/control_flow.h"
#include "frontend/onnx/registry.h"
#include "ops/indexing.h"
#include "ops/movement.h"

namespace sessile::onnx {
namespace {

using namespace ops;

Operands sequence(std::vector<Value> elements) {
  return {Operand::of_sequence(std::move(elements))};
}

/// The position in input `input`, or else `highest`, which is also its upper limit.
int64_t position_in(Call& call, int input, int64_t length, int64_t highest) {
  const int64_t position =
      call.optional_input(input) ? call.constant_integer(input, "the position") : highest;
  if (position < -length || position > highest || highest < 0) {
    fail("position {} is out of range for a sequence of length {}", position, length);
  }
  return position < 0 ? position + length : position;
}

Operands split_to_sequence(Call& call) {
  constexpr int64_t kLongest = 1 << 16;
  const Value input = call.input(0);
  const int axis = call.axis(input.rank(), 0);
  const Value split = call.optional_input(1);
  const bool keeps = call.flag("keepdims", true) || split;
  Shape sizes;
  if (split && split.rank() > 0) {
    sizes = sizes_of(split);
  } else {
    const int64_t chunk = split ? call.constant_integer(1, "the size of the parts") : 1;
    const auto total = input.size(axis).constant();
    if (chunk < 1) fail("expected a positive size of the parts, found {}", chunk);
    if (!total && chunk == 1) {
      const Value stack = move_axis(input, axis, 0);
      return {Operand::of_stack(keeps ? unsqueeze(stack, {axis + 1}) : stack)};
    }
    if (!total || *total / chunk > kLongest) {
      fail("a sequence whose length is open or above {} is not supported", kLongest);
    }
    for (int64_t rest = *total; rest > 0; rest -= chunk) sizes.emplace_back(std::min(rest, chunk));
  }
  Expr end = 0;
  for (const Expr& size : sizes) end = end + size;
  call.builder().unify(input.size(axis), end, "the size of the axis and the sum of its parts");
  std::vector<Value> parts;
  Expr start = 0;
  for (const Expr& size : sizes) {
    parts.push_back(keeps ? slice(input, axis, start, size) : take(input, axis, start));
    start = start + size;
  }
  return sequence(std::move(parts));
}

Value element_at(Call& call) {
  const Operand given = call.operand(0);
  if (given.is_stack) return gather(given.tensor, as_scalar(call.input(1)), 0);
  const std::vector<Value>& elements = call.sequence_input(0);
  if (!evaluate(call.input(1)) && !elements.empty())
    return gather(stacked(elements), as_scalar(call.input(1)), 0);
  return elements[position_in(call, 1, std::ssize(elements), std::ssize(elements) - 1)];
}

Value concat_from_stack(Call& call, const Value& stack) {
  if (call.flag("new_axis")) return move_axis(stack, 0, call.axis(stack.rank()));
  const int axis = call.axis(stack.rank() - 1);
  Shape shape = part(stack.shape(), 1);
  shape[axis] = shape[axis] * stack.size(0);
  return reshape(move_axis(stack, 0, axis), shape);
}

Value concat_from_sequence(Call& call) {
  if (call.operand(0).is_stack) return concat_from_stack(call, call.operand(0).tensor);
  std::vector<Value> elements = call.sequence_input(0);
  if (elements.empty()) fail("the sequence is empty");
  if (call.flag("new_axis")) {
    for (Value& element : elements) element = unsqueeze(element, {call.axis(element.rank() + 1)});
  }
  return concatenate(elements, call.axis(elements[0].rank()));
}

}  // namespace

Value stacked(std::vector<Value> elements) {
  const Shape shape = elements[0].shape();
  for (Value& element : elements) {
    element = unsqueeze(
        conform(element, shape, "an element, in a sequence whose positions only a run knows"), {0});
  }
  return concatenate(elements, 0);
}

void add_sequences(Registry& registry) {
  registry.add("ConcatFromSequence", concat_from_sequence);
  // Whether an optional value has an element is known while importing, too.
  registry.add_general("Optional", [](Call& call) {
    call.ignore({"type"});
    Operand result = call.operand(0);
    result.is_absent = !result.tensor && !result.sequence;
    return Operands{result};
  });
  registry.add_general("OptionalGetElement", [](Call& call) {
    if (call.operand(0).is_absent) fail("the optional value is empty");
    return Operands{call.operand(0)};
  });
  registry.add("OptionalHasElement", [](Call& call) {
    return boolean_scalar(call.builder(), call.operand(0).tensor || call.operand(0).sequence);
  });
  registry.add("SequenceAt", element_at);
  registry.add_general("SequenceConstruct", [](Call& call) { return sequence(call.all_inputs()); });
  registry.add_general("SequenceEmpty", [](Call& call) {
    call.ignore({"dtype"});
    return sequence({});
  });
  registry.add_general("SequenceErase", [](Call& call) {
    std::vector<Value> elements = call.sequence_input(0);
    elements.erase(elements.begin() +
                   position_in(call, 1, std::ssize(elements), std::ssize(elements) - 1));
    return sequence(std::move(elements));
  });
  registry.add_general("SequenceInsert", [](Call& call) {
    std::vector<Value> elements = call.sequence_input(0);
    elements.insert(
        elements.begin() + position_in(call, 2, std::ssize(elements), std::ssize(elements)),
        call.input(1));
    return sequence(std::move(elements));
  });
  registry.add("SequenceLength", [](Call& call) {
    const Operand given = call.operand(0);
    return index_scalar(call.builder(),
                        given.is_stack ? given.tensor.size(0) : std::ssize(call.sequence_input(0)));
  });
  registry.add_general("SplitToSequence", split_to_sequence);
}

}  // namespace sessile::onnx
