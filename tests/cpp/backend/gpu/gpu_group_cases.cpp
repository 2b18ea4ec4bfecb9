#include <fmt/format.h>

#include "backend/gpu/case_builder.h"
#include "ops/elementwise.h"

namespace sessile::testing {
namespace {

using enum ElementType;
using ops::Value;

/// With a bias, an activation and a residual. The sums are rounded before them, or after the bias.
Case layer(int64_t columns, bool rounds_first, bool is_open) {
  CaseBuilder made(fmt::format("layer of {} columns", columns));
  const Expr rows = is_open ? made.builder.new_symbol("rows") : 300;
  const Value x = made.input({rows, 72});
  const Value sums = times_transposed(x, made.input({columns, 72}));
  const Value bias = broadcast_to(made.input({columns}), sums.shape());
  const Value biased =
      rounds_first ? cast(sums, bfloat16) + bias : cast(sums + widen(bias), bfloat16);
  return made.finish(maximum(biased, 0.0) - made.input({rows, columns}));
}

/// Threads copy an operand that has padding, and take one with arithmetic through registers.
Case fetched_by_threads(bool is_padded, bool is_converted) {
  CaseBuilder made(fmt::format("padded {} converted {}", is_padded, is_converted));
  Value left = made.input({500, is_padded ? 192 : 200});
  const Value right = cast(made.input({64, 200}, is_converted ? int8 : bfloat16), bfloat16);
  if (is_padded) left = pad(left, {3, 8}, {2, 0});
  return made.finish(times_transposed(left, right));
}

Case heads_of_slices() {
  CaseBuilder made("batches of slices");
  const Value left = move_axis(slice(made.input({140, 3, 200}), 2, 8, 184), 1, 0);
  return made.finish(sigmoid(cast(matrix_product(left, made.input({3, 184, 64})), bfloat16)));
}

}  // namespace

std::vector<Case> group_product_cases() {
  constexpr int kTilings = 24;
  std::vector<Case> cases{layer(136, true, true),          layer(70, false, false),
                          layer(33, true, false),          fetched_by_threads(true, false),
                          fetched_by_threads(false, true), heads_of_slices()};
  for (int rank = 0; rank < kTilings; ++rank) {
    Case& tested = cases.emplace_back(layer(104, rank % 2 == 0, false));
    tested.schedules[plan::kEveryKey] = {{"tiling", rank}};
    tested.name += fmt::format(", tiling {}", rank);
  }
  for (int transposes = 0; transposes < 4; ++transposes)
    cases.push_back(product_case(float16, {136, 200, 584}, transposes, {90, 1}));
  return cases;
}

}  // namespace sessile::testing
