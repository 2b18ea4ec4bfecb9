#include "backend/gpu/emit/warp_stores.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "backend/gpu/schedule/accesses.h"
#include "plan/ir/arithmetic.h"

namespace sessile::gpu {
namespace {

using plan::Scalar;
using plan::ScalarKind;

constexpr int kLineBytes = 128;
/// With fewer lanes the rounds are a loop, to keep the code short.
constexpr int kFewestUnrolledLanes = 4;
/// For each lane. More would not fit in registers beside the sums.
constexpr int kMostEarlyRowBytes = 4;
constexpr int kMostEarlyColumnBytes = 12;

/// Makes the reduction's result a narrow float if every use starts by rounding it to that.
ElementType round_first(plan::Stage& stage, ElementType sum_type) {
  for (const ElementType type : {ElementType::bfloat16, ElementType::float16}) {
    plan::Stage narrow = stage;
    rewrite(narrow, {}, [&](const Scalar& node) {
      const bool rounds = is(node, Operation::cast) && node->type == type &&
                          node->operands[0]->kind == ScalarKind::reduced;
      return rounds ? plan::make_reduced(type) : node;
    });
    bool needs_whole = false;
    plan::visit(roots_of(narrow), [&](const Scalar& node) {
      needs_whole = needs_whole || (node->kind == ScalarKind::reduced && node->type != type);
    });
    if (needs_whole) continue;
    stage = std::move(narrow);
    return type;
  }
  return sum_type;
}

}  // namespace

WarpStores::WarpStores(BlockBuilder& builder, plan::Stage stage, const Product& product,
                       const Tiling& tiling, int groups)
    : builder_(builder), stage_(std::move(stage)), tiling_(tiling), parts_(tiling.part_rows / 64) {
  std::tie(row_, column_) = flatten_stores(stage_, product);
  columns_ = extent_of(column_);
  type_ = round_first(stage_, product.sum_type);
  width_ = std::gcd(tiling.columns, kLineBytes / size_of(type_));
  lanes_ = split_lanes(stage_, column_, widest_lanes(accesses_of(stage_), column_));
  scratch_ = builder.take_shared(type_, int64_t{groups} * 4 * kScratchBytes / size_of(type_),
                                 kVectorBytes);
  if (lanes_.count < kFewestUnrolledLanes) return;

  int row_bytes = 0;
  int column_bytes = 0;
  for (const Scalar& each : unguarded_loads(roots_of(stage_))) {
    if (depends_on(each, row_)) {
      if ((row_bytes += size_of(each->type)) <= kMostEarlyRowBytes) row_loads_.push_back(each);
    } else if ((column_bytes += size_of(each->type)) <= kMostEarlyColumnBytes) {
      column_loads_.push_back(each);
    }
  }
}

std::pair<Expr, Expr> WarpStores::place_of(const Expr& round) const {
  const int across = width_ / lanes_.count;
  const Expr lane = builder_.thread() % kWarpSize;
  if (across > kWarpSize) {
    const Expr position = round * kWarpSize + lane;
    return {position / across, position % across * lanes_.count};
  }
  return {round * (kWarpSize / across) + lane / across, lane % across * lanes_.count};
}

Guard WarpStores::enter(int piece, const Expr& round) {
  const auto [at_row, at_column] = place_of(round);
  const Expr row = first_row_ + piece % parts_ * 64 + at_row;
  const Expr column = first_column_ + piece / parts_ * width_ + at_column;
  builder_.bind(lanes_.variable, builder_.integer(0));
  builder_.bind(row_, builder_.index(minimum(row, extent_of(row_) - 1)));
  builder_.bind(column_, builder_.index(minimum(column / lanes_.count, extent_of(column_) - 1)));
  return {extent_of(row_) - 1 - row, columns_ - 1 - column};
}

void WarpStores::load(const std::vector<Scalar>& loads, Known& known) {
  for (const Scalar& each : loads) known[each.get()] = builder_.evaluate({each}, lanes_)[0];
}

std::vector<WarpStores::Known> WarpStores::load_rows(int piece) {
  std::vector<Known> known(rounds());
  for (int round = 0; round < rounds() && piece < pieces() && !row_loads_.empty(); ++round) {
    enter(piece, round);
    load(row_loads_, known[round]);
  }
  return known;
}

void WarpStores::begin(const Expr& group, const Expr& row, Expr column) {
  const Expr warp = builder_.thread() / kWarpSize;
  own_scratch_ = builder_.offset(
      scratch_, builder_.index((group * 4 + warp) * (kScratchBytes / size_of(type_))));
  first_row_ = row + warp * 16;
  first_column_ = std::move(column);
  next_ = load_rows(0);
}

void WarpStores::run(const std::vector<Run>& sums) {
  const int pitch = width_ + kSumPadding;
  const Expr lane = builder_.thread() % kWarpSize;
  const auto scratch_at = [&](const Expr& row, const Expr& column) {
    return builder_.offset(own_scratch_, builder_.index(row * pitch + column));
  };
  const auto meet = [&] { builder_.emit(loop::Opcode::barrier, {}, 1); };
  Known shared;
  for (int piece = 0; piece < pieces(); ++piece) {
    if (piece % parts_ == 0) {
      enter(piece, 0);
      load(column_loads_, shared);
    }
    std::vector<Known> known = std::exchange(next_, load_rows(piece + 1));
    const Run* runs = &sums[(piece % parts_ * tiling_.columns + piece / parts_ * width_) / 4];
    meet();
    for (int pair = 0; pair < width_ / 4; ++pair) {
      builder_.store(scratch_at(lane / 4 + pair % 2 * 8, pair / 2 * 8 + lane % 4 * 2),
                     builder_.cast(runs[pair].values, type_));
    }
    meet();
    const auto run_round = [&](const Expr& round, Known own) {
      const Guard exists = enter(piece, round);
      const auto [row, column] = place_of(round);
      const Value reduced = builder_.load(scratch_at(row, column), lanes_.count);
      own.insert(shared.begin(), shared.end());
      builder_.where(exists, [&] { builder_.store_results(stage_.stores, lanes_, reduced, own); });
    };
    if (lanes_.count >= kFewestUnrolledLanes) {
      for (int round = 0; round < rounds(); ++round) run_round(round, known[round]);
      continue;
    }
    builder_.repeat(rounds(), rounds(), [&](const Expr& round) { run_round(round, {}); });
  }
}

}  // namespace sessile::gpu
