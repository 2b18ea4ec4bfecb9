#include "backend/gpu/schedule/group_tiles.h"

#include <algorithm>
#include <cmath>

#include "backend/gpu/emit/channel.h"
#include "backend/gpu/emit/warp_stores.h"
#include "backend/gpu/schedule/accesses.h"
#include "backend/gpu/schedule/hardware.h"
#include "backend/gpu/schedule/tiles.h"

namespace sessile::gpu {
namespace {

constexpr int kDepth = TileLayout::kSwizzledLine;
constexpr int kElementBytes = 2;

struct Candidate {
  int rows;
  int columns;
  int part_rows;
  int turns;
};

// clang-format off
constexpr Candidate kCandidates[] = {
    {128, 256, 64, 1}, {256, 128, 128, 1}, {128, 192, 64, 1}, {128, 128, 64, 1}, {128, 96, 64, 1},
    {128, 64, 64, 1},
    {128, 128, 128, 2}, {64, 256, 64, 2}, {128, 96, 128, 2}, {64, 128, 64, 2}, {128, 64, 128, 2},
    {128, 32, 128, 2}, {128, 16, 128, 2},
    {64, 128, 64, 1}, {64, 64, 64, 1}, {64, 32, 64, 1}, {64, 16, 64, 1},
};
// clang-format on

/// As many as fit, unless the block has fewer steps. Small tiles leave room for a block of the next
/// kernel, which can then start early.
int count_stages(const Tiling& tiling, double steps, const Target& target) {
  constexpr int kMostStages = 12;
  constexpr int kSignalBytes = 1024;
  const int64_t room = target.shared_bytes / (tiling.groups() == 1 ? 2 : 1) - kSignalBytes -
                       int64_t{tiling.groups()} * 4 * WarpStores::kScratchBytes;
  const int64_t fitting = room / (int64_t{tiling.rows + tiling.columns} * kDepth * kElementBytes);
  return static_cast<int>(
      std::min<double>({kMostStages, static_cast<double>(fitting), std::max(steps, 2.0)}));
}

/// What a processor spends on fetching one line of a step, in cycles.
double line_cycles(const Fetch& fetch, const plan::Plan& plan) {
  return as_matrix(fetch, plan) ? 2.6 : fetch.is_plain ? 3.2 : 8;
}

class GroupProduct {
 public:
  GroupProduct(const plan::Stage& stage, const Product& product, const Tiling& tiling,
               const plan::Plan& plan, const Target& target)
      : tiling_(tiling),
        grid_(grid_of(product, tiling)),
        tiles_(count_of(grid_.variables)),
        steps_(ceiling_divide(count_of(product.depths), kDepth)),
        builder_(plan, target, tiling.threads(), minimum(tiles_, target.processors)),
        channel_(
            builder_,
            {{fetch_of(product.left, product.rows, product.depths), tiling.rows, kDepth},
             {fetch_of(product.right, product.columns, product.depths), tiling.columns, kDepth}},
            tiling.stages, tiling.groups() / tiling.turns),
        stores_(builder_, stage, product, tiling, tiling.groups()),
        turns_(builder_, tiling.turns) {}

  loop::Launch lower() && {
    builder_.barrier();
    builder_.in_one_thread([&] {
      enter(0);
      builder_.repeat(minimum(steps_, tiling_.stages), steps_,
                      [&](const Expr& step) { channel_.prefetch_weights(corners(step)); });
    });
    builder_.await_previous();
    run_roles(
        builder_, channel_.needs_threads(), tiling_.part_rows * tiling_.columns / kGroupThreads,
        [&] { fetch(); }, [&](const Expr& group) { multiply(group); });
    return std::move(builder_).finish();
  }

 private:
  int processors() const { return builder_.target().processors; }
  Expr most_rounds() const { return ceiling_divide(tiles_, processors()); }
  Expr rounds() const {
    return most_rounds() == 1 ? 1 : ceiling_divide(tiles_ - builder_.block(), processors());
  }

  void enter(const Expr& round) {
    builder_.bind_digits(plan::without_constants(grid_.variables),
                         builder_.index(round * processors() + builder_.block()));
  }

  std::vector<Corner> corners(const Expr& step) const {
    return {{grid_.row, step * kDepth}, {grid_.column, step * kDepth}};
  }

  void fetch() {
    Cursor cursor(builder_, tiling_.stages);
    builder_.repeat(rounds(), most_rounds(), [&](const Expr& round) {
      enter(round);
      builder_.repeat(steps_, steps_, [&](const Expr& step) {
        channel_.fill(cursor, corners(step), channel_.needs_threads());
      });
    });
  }

  void multiply(const Expr& group) {
    const int turns = tiling_.turns;
    const Expr turn = group % turns;
    turns_.join(turn);
    builder_.repeat(ceiling_divide(rounds() - turn, turns), ceiling_divide(most_rounds(), turns),
                    [&](const Expr& own) {
                      const Expr round = own * turns + turn;
                      const Expr row = group / turns * tiling_.part_rows;
                      enter(round);
                      stores_.begin(group, grid_.row + row, grid_.column);
                      const auto multiplier = make_multiplier(builder_, tiling_, channel_.layout(0),
                                                              channel_.layout(1));
                      // A parity tells only two phases apart, so this also keeps a group from
                      // taking early slots.
                      turns_.await();
                      const Value last = add_steps(*multiplier, round, row);
                      turns_.pass();
                      multiplier->await(0);
                      builder_.where({steps_ - 1}, [&] { channel_.release(last); });
                      stores_.run(multiplier->sums());
                    });
  }

  /// Gives the last step's slot, which is still being read.
  Value add_steps(Multiplier& multiplier, const Expr& round, const Expr& row) {
    Cursor cursor(builder_, tiling_.stages, round * steps_);
    if (steps_ == 1) multiplier.restart();
    const Value previous = builder_.variable(cursor.slot());
    const Value first = builder_.index(channel_.layout(0).unswizzled(row, 0));
    builder_.repeat(steps_, steps_, [&](const Expr& step) {
      const Value slot = channel_.take(cursor);
      multiplier.multiply(builder_.offset(channel_.tile(0, slot), first), channel_.tile(1, slot));
      multiplier.await(1);
      builder_.where({step - 1}, [&] { channel_.release(builder_.read(previous)); });
      builder_.write(previous, slot);
    });
    return builder_.read(previous);
  }

  Tiling tiling_;
  TileGrid grid_;
  Expr tiles_;
  Expr steps_;
  BlockBuilder builder_;
  Channel channel_;
  WarpStores stores_;
  Turns turns_;
};

}  // namespace

std::vector<std::pair<Tiling, double>> group_tilings(const Product& product,
                                                     const ProductSizes& sizes,
                                                     const plan::Plan& plan, const Target& target) {
  if (!suits_tensor_cores(product, target, Unit::group)) return {};
  const std::array fetches{fetch_of(product.left, product.rows, product.depths),
                           fetch_of(product.right, product.columns, product.depths)};
  if (!std::ranges::all_of(fetches, &Fetch::has_whole_vectors)) return {};
  const std::array by_threads{!as_matrix(fetches[0], plan), !as_matrix(fetches[1], plan)};
  const std::array lines{line_cycles(fetches[0], plan), line_cycles(fetches[1], plan)};
  const plan::Hardware hardware = hardware_of(target);
  const auto depth = count_of(product.depths).constant();
  const bool is_fixed = (count_of(product.batches) * count_of(product.rows) *
                         count_of(product.columns) * count_of(product.depths))
                            .constant()
                            .has_value();
  std::vector<std::pair<Tiling, double>> tilings;
  for (const auto [rows, columns, part_rows, turns] : kCandidates) {
    // The fetching threads have registers for the addresses of only so many lines.
    if ((by_threads[0] ? rows : 0) + (by_threads[1] ? columns : 0) > 128) continue;
    if (!fetches[1].follows_depth && columns % kDepth != 0) continue;
    Tiling tiling{Unit::group, rows, columns, part_rows, columns, kDepth, 0, turns};
    if (depth && *depth < kDepth) tiling.empty_terms = static_cast<int>(kDepth - *depth);
    const double tiles =
        sizes.batches * std::ceil(sizes.rows / rows) * std::ceil(sizes.columns / columns);
    const double rounds = std::ceil(tiles / target.processors);
    const double steps = std::ceil(sizes.depth / kDepth);
    tiling.stages = count_stages(tiling, is_fixed ? rounds * steps : HUGE_VAL, target);
    if (tiling.stages < 2 || (turns > 1 && rounds < 2 && is_fixed)) continue;

    const double area = rows * columns;
    const double step =
        std::max({area * (kDepth - tiling.empty_terms) / 2048 + rows * 0.3,
                  rows * lines[0] + columns * lines[1], 900.0 / tiling.stages, 130.0});
    const double multiplying = steps * step + 150;
    const double storing =
        400 + area * (product.result_instructions + 4) / (tiling.groups() == turns ? 80 : 110);
    const double tile =
        turns > 1 ? std::max(multiplying, (multiplying + storing) / 2) : multiplying + storing;
    const double cycles = 1200 + multiplying + storing + (rounds - 1) * tile;
    tilings.emplace_back(tiling, hardware.launch_seconds + cycles * hardware.cycle_seconds);
  }
  return tilings;
}

loop::Launch lower_group_product(const plan::Stage& stage, const Product& product,
                                 const Tiling& tiling, const plan::Plan& plan,
                                 const Target& target) {
  return GroupProduct(stage, product, tiling, plan, target).lower();
}

}  // namespace sessile::gpu
