#include <algorithm>

#include "backend/gpu/emit/tile_emitter.h"
#include "backend/gpu/schedule/accesses.h"
#include "backend/gpu/schedule/recomputation.h"
#include "plan/analysis/known_values.h"
#include "plan/ir/arithmetic.h"

namespace sessile::gpu {
namespace {

constexpr ElementType kType = ElementType::float32;

/// Long tiles should start first. Under a causal mask those are the last, or for keys the first.
TileGrid grid_of(const Recomputation& found, const plan::Plan& plan) {
  const Expr tile = plan::fresh_variable(ceiling_divide(extent_of(found.row()), found.tile_rows()));
  std::vector<Expr> variables = found.batches();
  const bool is_uneven = found.end.has_variables();
  variables.insert(is_uneven ? variables.begin() : variables.end(), tile);
  const plan::Scalar counts = is_uneven ? where_weights_count(found.weights) : nullptr;
  const Substitution above_diagonal{{number_of(found.row()), 0}, {number_of(found.key()), 1}};
  const auto sees_ahead =
      counts ? known_value(substitute(counts, above_diagonal), plan) : std::nullopt;
  const bool is_reversed = sees_ahead && sees_ahead->bits == 0;
  return {variables, (is_reversed ? extent_of(tile) - 1 - tile : tile) * found.tile_rows(), 0};
}

class RecomputationEmitter {
 public:
  RecomputationEmitter(const Recomputation& found, const plan::Plan& plan, const Target& target)
      : found_(found),
        grid_(grid_of(found, plan)),
        builder_(plan, target, found.tilings[0].threads(), count_of(grid_.variables)),
        keys_(extent_of(found.key())),
        steps_(ceiling_divide(keys_, found.tile_keys())),
        pipeline_(builder_, steps_, found.tilings[0]),
        operation_(found.last.reduction->operation) {}

  loop::Launch run() && {
    builder_.bind_digits(plan::without_constants(grid_.variables),
                         builder_.index(builder_.block()));
    builder_.await_previous();
    find_steps();
    for (size_t number = 0; number < found_.products.size(); ++number) stage_operands(number);
    found_.mixing ? contract() : reduce_rows();
    return std::move(builder_).finish();
  }

 private:
  void bind_row(const Expr& within) {
    builder_.bind(found_.row(),
                  builder_.index(minimum(grid_.row + within, extent_of(found_.row()) - 1)));
  }

  void find_steps() {
    if (!found_.end.has_variables()) return;
    bind_row(0);
    const auto known = [&](const Expr& count) {
      return builder_.variable_for(builder_.index(count), steps_ + 1);
    };
    first_step_ = known(found_.begin / found_.tile_keys());
    pipeline_.shorten(
        known(maximum(ceiling_divide(found_.end, found_.tile_keys()) - first_step_, 0)));
  }

  Expr first_key(const Expr& step) {
    return builder_.variable_for(builder_.index(first_step_ + step), steps_) * found_.tile_keys();
  }

  void stage_operands(size_t number) {
    const Product& product = found_.products[number];
    const Tiling& tiling = found_.tilings[number];
    lefts_.push_back(stage_once(
        builder_, {builder_, product.left, product.rows, product.depths, tiling.rows, tiling},
        {grid_.row, 0}));
    Stager right(builder_, product.right, product.columns, product.depths, tiling.columns, tiling);
    if (found_.holder == number) right.zero_past_side();
    rights_.push_back(pipeline_.feed(
        std::move(right), [this](const Expr& step) { return Corner{first_key(step), 0}; }));
  }

  Value identity() { return builder_.literal(identity_of(operation_, kType)); }

  /// Past the last key, they leave the reduction as it is.
  std::vector<Run> weights_of(const Expr& step) {
    std::vector<std::vector<Run>> sums;
    for (size_t number = 0; number < lefts_.size(); ++number) {
      const auto multiplier = make_multiplier(builder_, found_.tilings[number],
                                              lefts_[number].layout, rights_[number].layout);
      multiplier->multiply(lefts_[number].start, rights_[number].tile(builder_, step));
      sums.push_back(multiplier->sums());
    }
    std::vector<Run> runs = sums[0];
    const int width = builder_.type_of(runs[0].values).lanes;
    const int count = exact_quotient(keys_, width) ? width : 1;
    const loop::Lanes lanes{plan::fresh_variable(count), count};
    const Expr group = plan::fresh_variable(keys_ / count);
    plan::Scalar weights =
        substitute(found_.weights, {{number_of(found_.key()), group * count + lanes.variable}});
    // The product rounds its operand itself.
    if (is(weights, Operation::cast) && found_.mixing &&
        found_.mixing->left->type == weights->type && weights->operands[0]->type == kType)
      weights = plan::Scalar(weights->operands[0]);
    const std::vector<plan::Scalar> loads = plan::loads_of({weights});
    const Expr first = first_key(step);
    builder_.bind(lanes.variable, builder_.integer(0));
    for (size_t number = 0; number < runs.size(); ++number) {
      bind_row(runs[number].row);
      std::vector<Value> parts;
      for (int within = 0; within < width; within += count) {
        const Expr key = first + runs[number].column + within;
        builder_.bind(group, builder_.index(minimum(key / count, keys_ / count - 1)));
        BlockBuilder::Known known;
        for (const plan::Scalar& load : loads) {
          if (load->buffer >= 0) continue;
          const Value values = sums[-1 - load->buffer][number].values;
          known[load.get()] = count == width ? values : builder_.lane(values, within);
        }
        const Value value = builder_.evaluate(std::vector{weights}, lanes, kNoValue, known)[0];
        const auto exists = simplify({keys_ - 1 - key});
        parts.push_back(
            builder_.broadcast(builder_.select(exists ? builder_.holds(*exists)
                                                      : builder_.literal({ElementType::boolean, 0}),
                                               builder_.cast(value, kType), identity()),
                               count));
      }
      runs[number].values =
          parts.size() == 1 ? parts[0] : builder_.shuffle(parts[0], parts[1], {0, 1});
    }
    return runs;
  }

  Ring stage_values() {
    const Product& mixing = *found_.mixing;
    if (found_.holder) {
      Ring ring = rights_[*found_.holder];
      std::swap(ring.layout.side, ring.layout.depth);
      ring.layout.follows_depth = !ring.layout.follows_depth;
      return ring;
    }
    return pipeline_.feed({builder_, mixing.right, mixing.columns, mixing.depths,
                           found_.mixing_tiles.columns, found_.mixing_tiles},
                          [this](const Expr& step) { return Corner{0, first_key(step)}; });
  }

  void contract() {
    const Product& mixing = *found_.mixing;
    const Ring values = stage_values();
    const auto totals =
        make_multiplier(builder_, found_.mixing_tiles,
                        {mixing.left->type, found_.tile_rows(), found_.tile_keys()}, values.layout);
    pipeline_.run(
        [&](const Expr& step) {
          std::vector<Run> weights;
          const auto weigh = [&] { weights = weights_of(step); };
          is_narrow_float(mixing.left->type) ? builder_.approximately(weigh) : weigh();
          totals->multiply_held(weights, values.tile(builder_, step));
        },
        true);
    builder_.barrier();
    builder_.release(0);
    TileEmitter(builder_, mixing, found_.mixing_tiles, grid_.row, 0)
        .run_stores(found_.last, totals->sums());
  }

  void reduce_rows() {
    const auto shape =
        make_multiplier(builder_, found_.tilings[0], lefts_[0].layout, rights_[0].layout);
    std::vector<Expr> rows;
    std::vector<Value> results;
    for (const Run& run : shape->sums()) {
      if (std::ranges::count(rows, run.row) != 0) continue;
      rows.push_back(run.row);
      results.push_back(builder_.variable(identity()));
    }
    pipeline_.run(
        [&](const Expr& step) {
          for (const Run& run : weights_of(step)) {
            const Value result = results[std::ranges::find(rows, run.row) - rows.begin()];
            for (int within = 0; within < builder_.type_of(run.values).lanes; ++within) {
              builder_.write(result,
                             builder_.apply(operation_, {builder_.read(result),
                                                         builder_.lane(run.values, within)}));
            }
          }
        },
        true);
    builder_.barrier();
    builder_.release(0);
    for (Value& result : results) result = builder_.read(result);
    results = builder_.combine_for_all(operation_, results, shape->row_threads());
    for (size_t row = 0; row < rows.size(); ++row) {
      const Guard is_first{extent_of(found_.row()) - 1 - grid_.row - rows[row],
                           -(builder_.thread() % shape->row_threads())};
      builder_.where(is_first, [&] {
        bind_row(rows[row]);
        builder_.run_stores(found_.last.stores, {}, results[row]);
      });
    }
  }

  const Recomputation& found_;
  TileGrid grid_;
  BlockBuilder builder_;
  Expr keys_;
  Expr steps_;
  Expr first_step_;
  Pipeline pipeline_;
  Operation operation_;
  std::vector<Ring> lefts_;
  std::vector<Ring> rights_;
};

}  // namespace

loop::Launch lower_recomputation(const Recomputation& recomputation, const plan::Plan& plan,
                                 const Target& target) {
  return RecomputationEmitter(recomputation, plan, target).run();
}

}  // namespace sessile::gpu
