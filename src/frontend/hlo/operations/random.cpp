#include "ops/random.h"

#include "frontend/hlo/registry.h"
#include "ops/bits.h"
#include "ops/elementwise.h"
#include "ops/movement.h"

namespace sessile::hlo {
namespace {

using namespace ops;

Value draw(Call& call) {
  const Shape shape = call.result_shape();
  const ElementType type = call.result_element();
  const Value first = conform(call.input(0), {}, "the first parameter");
  const Value second = conform(call.input(1), {}, "the second parameter");
  const std::string_view kind =
      call.word(call.find("distribution") ? "distribution" : "rng_distribution");
  const bool is_normal = kind == "rng_normal" || kind == "NORMAL";
  if (!is_normal && kind != "rng_uniform" && kind != "UNIFORM")
    fail("expected a uniform or a normal distribution");
  const Value number = draw_key(call.builder(), false);
  const auto fractions = [&](uint64_t stream) {
    return random_fractions(shape, derive_key(number, stream), widen(first).element());
  };
  if (is_normal) {
    expect_float(first);
    return cast(normal_from(fractions(1), fractions(2)) * widen(second) + widen(first), type);
  }
  if (!is_float(type)) {
    const Value low = cast(first, ElementType::uint64);
    const Value span = broadcast_to(cast(second, ElementType::uint64) - low, shape);
    return cast(multiply_high(random_bits(shape, derive_key(number, 1)), span) + low, type);
  }
  // The upper bound is left out, but rounding can reach it.
  const Value drawn = cast(fractions(1) * (widen(second) - widen(first)) + widen(first), type);
  return select(less(drawn, second), drawn, first);
}

}  // namespace

void add_random(Registry& registry) { registry.add("rng", draw); }

}  // namespace sessile::hlo
