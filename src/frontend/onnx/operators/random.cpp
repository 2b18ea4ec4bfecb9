// A random number is a hash of the element's position, the node, its seed and the run's draw.

#include "frontend/onnx/operators/random.h"

#include <bit>

#include "base/hash.h"
#include "frontend/onnx/registry.h"
#include "frontend/onnx/scope.h"
#include "ops/elementwise.h"
#include "ops/movement.h"
#include "ops/random.h"
#include "ops/reduction.h"

namespace sessile::onnx {
namespace {

using namespace ops;

Value next_draw(Call& call) { return random_key(call.scope(), call.has("seed")); }

Value uniform(Call& call, const Shape& shape, const Value& draw) {
  const uint64_t key =
      mix(mix(1, std::bit_cast<uint64_t>(call.real("seed", 0))), call.scope().next_draw());
  return random_fractions(shape, derive_key(draw, key));
}

Value draw(Call& call, bool is_normal, const Shape& shape, ElementType usual) {
  const ElementType type = call.type("dtype", usual);
  if (!is_float(type)) fail("expected a type of floats, found {}", name_of(type));
  const Value number = next_draw(call);
  const Value first = uniform(call, shape, number);
  if (!is_normal) {
    const double low = call.real("low", 0);
    return cast(first * (call.real("high", 1) - low) + low, type);
  }
  const Value standard = normal_from(first, uniform(call, shape, number));
  return cast(standard * call.real("scale", 1) + call.real("mean", 0), type);
}

template <bool kIsNormal>
Value draw_shaped(Call& call) {
  const std::vector<int64_t> sizes = call.integers("shape");
  return draw(call, kIsNormal, {sizes.begin(), sizes.end()}, ElementType::float32);
}

template <bool kIsNormal>
Value draw_like(Call& call) {
  return draw(call, kIsNormal, call.input(0).shape(), call.input(0).element());
}

Value draw_classes(Call& call) {
  const Value scores = call.input(0);
  if (scores.rank() != 2) fail("expected a matrix, found {}", describe(scores));
  expect_float(scores);
  const ElementType type = call.type("dtype", ElementType::int32);
  const int64_t count = call.integer("sample_size", 1);
  if (!is_integer(type) || count < 0)
    fail("expected a type of integers, and a sample_size of 0 or more");
  call.builder().require(scores.size(1) - 1, "there are no classes to draw from");
  const Value wide = widen(scores);
  const Value reached =
      scan(Operation::add, exponential(wide - reduce(Operation::maximum, wide, {1}, true)), 1);
  const Value fractions = uniform(call, {scores.size(0), count}, next_draw(call));
  const Value marks =
      cast(fractions, wide.element()) * reduce(Operation::maximum, reached, {1}, true);
  const Value is_passed = less(unsqueeze(reached, {1}), unsqueeze(marks, {2}));
  return cast(sum(cast(is_passed, ElementType::int32), {2}, false), type);
}

}  // namespace

bool is_random(std::string_view type) {
  return type.starts_with("Random") || type == "Bernoulli" || type == "Multinomial";
}

Value random_key(Scope& scope, bool is_seeded) {
  if (!scope.random_keys().empty()) return scope.random_keys()[is_seeded ? 1 : 0];
  return draw_key(scope.builder(), is_seeded);
}

Value key_for_trip(const Value& key, const Value& trip) {
  return derive_key(trip, derive_key(key, 1));
}

void add_random(Registry& registry) {
  registry.add("Bernoulli", [](Call& call) {
    const Value chances = call.input(0);
    return cast(
        less(uniform(call, chances.shape(), next_draw(call)), cast(chances, ElementType::float32)),
        call.type("dtype", chances.element()));
  });
  registry.add("Multinomial", draw_classes);
  registry.add("RandomNormal", draw_shaped<true>);
  registry.add("RandomNormalLike", draw_like<true>);
  registry.add("RandomUniform", draw_shaped<false>);
  registry.add("RandomUniformLike", draw_like<false>);
}

}  // namespace sessile::onnx
