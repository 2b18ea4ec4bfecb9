// Attention on sm_90. A block takes tile after tile of queries. One group of warps fetches, and
// each of the others has 64 of the queries. They take turns, so that exponentials overlap products.

#include "backend/gpu/emit/channel.h"
#include "backend/gpu/emit/online_softmax.h"
#include "backend/gpu/emit/warp_stores.h"
#include "backend/gpu/schedule/accesses.h"

namespace sessile::gpu {
namespace {

constexpr int kQuerySlots = 2;

class GroupAttention {
 public:
  GroupAttention(const FusedAttention& attention, const plan::Plan& plan, const Target& target)
      : attention_(attention),
        first_(attention.scoring_tiles),
        second_(attention.mixing_tiles),
        groups_(second_.groups()),
        grid_(grid_of(attention)),
        builder_(plan, target, second_.threads(),
                 minimum(count_of(grid_.variables), target.processors)),
        queries_(
            builder_,
            {{fetch_of(attention.scoring.left, attention.scoring.rows, attention.scoring.depths),
              first_.rows, first_.depth}},
            kQuerySlots, groups_),
        keys_(channel_of(attention.scoring, first_)),
        values_(channel_of(attention.mixing, second_)),
        stores_(builder_, attention.stages[plan::Attention::kContraction], attention.mixing,
                second_, groups_),
        turns_(builder_, first_.turns) {}

  loop::Launch lower() && {
    builder_.barrier();
    builder_.await_previous();
    run_roles(
        builder_, needs_threads(), first_.columns + second_.columns / 2, [&] { fetch(); },
        [&](const Expr& group) { attend(group); });
    return std::move(builder_).finish();
  }

 private:
  Channel channel_of(const Product& product, const Tiling& tiling) {
    return {
        builder_,
        {{fetch_of(product.right, product.columns, product.depths), tiling.columns, tiling.depth}},
        tiling.stages,
        groups_};
  }

  bool needs_threads() const {
    return queries_.needs_threads() || keys_.needs_threads() || values_.needs_threads();
  }

  /// Gives the body the number of steps. Blocks go back and forth, to even out long and short
  /// tiles.
  void for_tiles(const std::function<void(const Expr& steps)>& body) {
    const int processors = builder_.target().processors;
    const Expr tiles = count_of(grid_.variables);
    const Expr rounds = ceiling_divide(tiles, processors);
    builder_.repeat(rounds, rounds, [&](const Expr& round) {
      const Value is_forward = builder_.holds({-(round % 2)});
      const Value place = builder_.select(is_forward, builder_.index(builder_.block()),
                                          builder_.index(processors - 1 - builder_.block()));
      const Expr tile = round * processors + builder_.variable_for(place, processors);
      builder_.where({tiles - 1 - tile}, [&] {
        builder_.bind_digits(plan::without_constants(grid_.variables), builder_.index(tile));
        body(ceiling_divide(end_at(builder_, attention_, attention_.end, grid_.row),
                            first_.columns));
      });
    });
  }

  void for_steps(const Expr& steps, const std::function<void(const Expr&)>& body) {
    builder_.repeat(steps, ceiling_divide(count_of(attention_.scoring.columns), first_.columns),
                    body);
  }

  void fetch() {
    Cursor query(builder_, kQuerySlots);
    Cursor key(builder_, first_.stages);
    Cursor value(builder_, second_.stages);
    for_tiles([&](const Expr& steps) {
      queries_.fill(query, {{grid_.row, 0}}, needs_threads());
      for_steps(steps, [&](const Expr& step) {
        keys_.fill(key, {{step * first_.columns, 0}}, needs_threads());
        values_.fill(value, {{0, step * first_.columns}}, needs_threads());
      });
    });
  }

  void attend(const Expr& group) {
    Cursor query(builder_, kQuerySlots);
    Cursor key(builder_, first_.stages);
    Cursor value(builder_, second_.stages);
    turns_.join(group);
    const Expr row = group * first_.part_rows;
    const TileLayout weights{attention_.mixing.left->type, first_.rows, first_.columns};
    for_tiles([&](const Expr& steps) {
      const auto totals = make_multiplier(builder_, second_, weights, values_.layout(0));
      OnlineSoftmax softmax(builder_, attention_, *totals, grid_.row + row);
      const Value query_slot = queries_.take(query);
      const Value own_queries = builder_.offset(
          queries_.tile(0, query_slot), builder_.index(queries_.layout(0).unswizzled(row, 0)));
      // One step's second product and the next step's first are waited for together.
      const Value value_slot = builder_.variable(value.slot());
      turns_.await();
      for_steps(steps, [&](const Expr& step) {
        const auto products =
            make_multiplier(builder_, first_, queries_.layout(0), keys_.layout(0));
        const Value key_slot = keys_.take(key);
        products->restart();
        products->multiply(own_queries, keys_.tile(0, key_slot));
        turns_.pass();
        products->await(0);
        totals->await(0);
        keys_.release(key_slot);
        builder_.where({step - 1}, [&] { values_.release(builder_.read(value_slot)); });
        const std::vector<Run> runs = totals->held(softmax.weigh(*products, step * first_.columns));
        builder_.write(value_slot, values_.take(value));
        turns_.await();
        totals->multiply_held(runs, values_.tile(0, builder_.read(value_slot)));
      });
      turns_.pass();
      totals->await(0);
      queries_.release(query_slot);
      builder_.where({steps - 1}, [&] { values_.release(builder_.read(value_slot)); });
      stores_.begin(group, grid_.row + row, 0);
      stores_.run(softmax.finish());
    });
  }

  const FusedAttention& attention_;
  Tiling first_;
  Tiling second_;
  int groups_;
  TileGrid grid_;
  BlockBuilder builder_;
  Channel queries_;
  Channel keys_;
  Channel values_;
  WarpStores stores_;
  Turns turns_;
};

}  // namespace

loop::Launch lower_group_attention(const FusedAttention& attention, const plan::Plan& plan,
                                   const Target& target) {
  return GroupAttention(attention, plan, target).lower();
}

}  // namespace sessile::gpu
