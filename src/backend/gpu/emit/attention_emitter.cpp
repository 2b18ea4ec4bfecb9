#include "backend/gpu/emit/online_softmax.h"
#include "backend/gpu/emit/tile_emitter.h"
#include "backend/gpu/schedule/accesses.h"

namespace sessile::gpu {

loop::Launch lower_attention(const FusedAttention& attention, const plan::Plan& plan,
                             const Target& target) {
  const Product& scoring = attention.scoring;
  const Product& mixing = attention.mixing;
  const Tiling& first = attention.scoring_tiles;
  const Tiling& second = attention.mixing_tiles;
  const int length = first.columns;
  const TileGrid grid = grid_of(attention);
  BlockBuilder builder(plan, target, first.threads(), count_of(grid.variables));
  builder.bind_digits(plan::without_constants(grid.variables), builder.index(builder.block()));
  builder.await_previous();

  const Ring queries =
      stage_once(builder, {builder, scoring.left, scoring.rows, scoring.depths, first.rows, first},
                 {grid.row, 0});
  Pipeline pipeline(builder, ceiling_divide(count_of(scoring.columns), length), first);
  pipeline.shorten(ceiling_divide(end_at(builder, attention, attention.end, grid.row), length));
  const Ring keys =
      pipeline.feed({builder, scoring.right, scoring.columns, scoring.depths, length, first},
                    [&](const Expr& step) { return Corner{step * length, 0}; });
  const Ring values =
      pipeline.feed({builder, mixing.right, mixing.columns, mixing.depths, second.columns, second},
                    [&](const Expr& step) { return Corner{0, step * length}; });
  const TileLayout weights{mixing.left->type, first.rows, length, queries.layout.follows_depth};
  const auto totals = make_multiplier(builder, second, weights, values.layout);
  OnlineSoftmax softmax(builder, attention, *totals, grid.row);
  pipeline.run(
      [&](const Expr& step) {
        const auto products = make_multiplier(builder, first, queries.layout, keys.layout);
        products->multiply(queries.start, keys.tile(builder, step));
        const std::vector<Run> runs = softmax.weigh(*products, step * length);
        totals->multiply_held(runs, values.tile(builder, step));
        softmax.end_step(step);
      },
      true);
  builder.barrier();
  builder.release(0);
  TileEmitter(builder, mixing, second, grid.row, 0)
      .run_stores(attention.stages[plan::Attention::kContraction], softmax.finish());
  return std::move(builder).finish();
}

}  // namespace sessile::gpu
