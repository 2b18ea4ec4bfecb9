#include "frontend/tile/random.h"

#include <array>

#include "ops/control_flow.h"
#include "ops/elementwise.h"
#include "ops/movement.h"

namespace sessile::tile {
namespace {

using namespace ops;

/// A shift register's length, its tap, and how far it moves for each number.
struct Register {
  int length;
  int tap;
  int step;
};
constexpr std::array<Register, 3> kRegisters = {{{31, 13, 12}, {29, 2, 4}, {28, 3, 17}}};

Value exclusive_or(const Value& left, const Value& right) {
  return map(Operation::bitwise_xor, {left, right});
}

Value advanced(const Value& bits, const Register& kind) {
  const auto shift = [](Operation direction, const Value& value, int count) {
    return map(direction, {value, scalar_like(value, count)});
  };
  const Value kept = bits & scalar_like(bits, UINT32_MAX << (32 - kind.length));
  const Value feedback = exclusive_or(shift(Operation::shift_left, bits, kind.tap), bits);
  return exclusive_or(shift(Operation::shift_left, kept, kind.step),
                      shift(Operation::shift_right, feedback, kind.length - kind.step));
}

}  // namespace

Operand draw_uniform(const Value& state, const Shape& shape) {
  if (state.element() != ElementType::uint32 || state.rank() != 2 || state.size(0) != 3 ||
      state.size(1) == 0)
    fail("expected a state such as uint32[3, 2048], found {}", describe(state));
  const Expr width = state.size(1);
  const Expr count = element_count(shape);
  const auto round = [&](Builder& builder, const std::vector<Value>& arguments) {
    const Value is_needed =
        less(arguments[0] * index_scalar(builder, width) + positions_along(builder, width),
             index_scalar(builder, count));
    std::vector<Value> results = {boolean_scalar(builder, true)};
    for (const Register& kind : kRegisters) {
      const Value& bits = arguments[results.size()];
      results.push_back(select(is_needed, advanced(bits, kind), bits));
    }
    const Value word = exclusive_or(exclusive_or(results[1], results[2]), results[3]);
    results.push_back(cast(word, ElementType::float32) * 0x1p-32);
    return results;
  };
  const std::vector<Value> results =
      repeat(index_scalar(state.builder(), ceiling_divide(count, width)), {},
             {take(state, 0, 0), take(state, 0, 1), take(state, 0, 2)}, {}, round);
  const Value numbers = reshape(results[3], {element_count(results[3].shape())});
  return {reshape(slice(numbers, 0, 0, count), shape), false,
          reshape(concatenate({results[0], results[1], results[2]}, 0), state.shape())};
}

}  // namespace sessile::tile
