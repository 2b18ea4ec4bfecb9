#include "backend/cpu/reduction.h"

#include <algorithm>

#include "backend/cpu/tiling.h"
#include "loop/long_sums.h"
#include "plan/analysis/access.h"
#include "plan/analysis/guards.h"
#include "plan/views/regions.h"

namespace sessile::cpu {
namespace {

using plan::Reduction;
using plan::Scalar;
using plan::ScalarKind;
using plan::Stage;

/// Enough independent sums to hide the latency of adding.
constexpr int kAccumulators = 4;
/// Reduction variables up to this extent are unrolled, so that neighbouring outputs share loads.
constexpr int64_t kLongestUnrolledWindow = 7;
/// How many terms an accumulator of a long sum takes in a row.
constexpr int64_t kTermsInBlock = 32;

Value identity(KernelBuilder& builder, const Reduction& reduction, int lanes) {
  return builder.literal(identity_of(reduction.operation, reduction.term->type), lanes);
}

std::span<const Expr> all_but_last(const std::vector<Expr>& variables, size_t count = 1) {
  return std::span(variables).first(variables.size() - std::min(count, variables.size()));
}

/// Terms of nothing but bytes take more lanes, where that leaves no tail: bytes have no cheap
/// masks.
int lanes_along(const Expr& variable, const Stage& stage, const CpuTarget& target) {
  constexpr int kMostBytes = 32;
  const int usual = narrowed(lanes_for(stage, target), variable);
  bool are_bytes = true;
  plan::visit({stage.reduction->term}, [&](const Scalar& node) {
    are_bytes = are_bytes && size_of(node->type) == 1 && node->kind != ScalarKind::choice;
  });
  const int wide = std::min(target.vector_bytes, kMostBytes);
  return are_bytes && is_contiguous(stage.reduction->term, variable) &&
                 extent_of(variable) % wide == 0
             ? wide
             : usual;
}

/// Reduces one row to a vector of partial results.
Value partial_results(KernelBuilder& builder, const Reduction& reduction, int lanes) {
  const Expr& inner = reduction.variables.back();
  const int64_t vectors = plan::typical_count({inner}) / lanes;
  const int unroll = vectors >= kAccumulators && plan::count_instructions({reduction.term}) < 8
                         ? kAccumulators
                         : 1;
  std::vector<Value> sums(unroll);
  for (Value& sum : sums) sum = builder.variable(identity(builder, reduction, lanes));
  const auto step = [&](Value sum, const Lanes& where) {
    const Value before = builder.read(sum);
    const Value after = accumulate(builder, reduction, before, where);
    builder.write(sum, where.mask == kNoValue ? after : builder.select(where.mask, after, before));
  };
  const auto combined = [&] {
    std::vector<Value> values(unroll);
    for (int part = 0; part < unroll; ++part) values[part] = builder.read(sums[part]);
    for (int half = unroll / 2; half >= 1; half /= 2) {
      for (int part = 0; part < half; ++part)
        values[part] = builder.apply(reduction.operation, {values[part], values[part + half]});
    }
    return values[0];
  };
  const int64_t width = int64_t{lanes} * unroll;
  const Expr groups = extent_of(inner) / width;
  const auto group_step = [&](Value group) {
    const Value start = builder.multiply(group, builder.integer(width));
    for (int part = 0; part < unroll; ++part) {
      builder.bind(inner, builder.add(start, builder.integer(int64_t{part} * lanes)));
      step(sums[part], {inner, lanes});
    }
  };
  const auto rest = [&] {
    vector_loop(
        builder, inner, lanes, false, [&](const Lanes& where) { step(sums.back(), where); },
        builder.multiply(builder.index(groups), builder.integer(unroll)));
  };
  const auto in_one_go = [&] {
    builder.loops(all_but_last(reduction.variables), [&] {
      builder.loop(builder.integer(0), builder.index(groups), group_step);
      rest();
    });
  };
  const auto in_blocks = [&] {
    const auto start_again = [&] {
      for (const Value sum : sums) builder.write(sum, identity(builder, reduction, lanes));
    };
    loop::Total total(builder, reduction.term->type, lanes);
    loop::Blocks blocks(builder, kTermsInBlock, [&] { total.add(combined()), start_again(); });
    builder.loops(all_but_last(reduction.variables), [&] {
      blocks.loop(groups, 1, group_step);
      if (reduction.variables.size() > 1 && extent_of(inner) % width != 0)
        blocks.count(builder.integer(unroll));
      rest();
    });
    const Value whole = total.plus(combined());
    start_again();
    builder.write(sums[0], whole);
  };
  // An open row is mostly short, and then even counting its terms would show.
  const Expr steps =
      element_count(extents_of({reduction.variables.begin(), reduction.variables.end() - 1})) *
      ceiling_divide(extent_of(inner), width);
  const Expr excess =
      loop::is_long_sum(reduction, kTermsInBlock) ? steps - kTermsInBlock * 5 / 4 - 1 : -1;
  builder.branch(builder.holds({excess.interval().upper < 0 ? -1 : excess}), in_blocks, in_one_go);
  return combined();
}

/// The stage's variables but the last, as those that move its largest operand and those that do
/// not. The second kind goes inside, so that a key is fetched once for its whole group of heads.
std::pair<std::vector<Expr>, std::vector<Expr>> split_by_reuse(const Stage& stage) {
  const std::vector<Scalar> loads = plan::loads_of({stage.reduction->term});
  const auto largest = std::ranges::max_element(loads, {}, [&](const Scalar& load) {
    return plan::typical_count(plan::variables_in(load, all_variables(stage)));
  });
  std::pair<std::vector<Expr>, std::vector<Expr>> kinds;
  for (const Expr& variable : all_but_last(stage.variables)) {
    (largest == loads.end() || depends_on(*largest, variable) ? kinds.first : kinds.second)
        .push_back(variable);
  }
  return kinds;
}

/// A term's single guard, split into what is tested once for a whole tile and the rest.
struct Unswitched {
  Guard guard;
  Reduction inside;
  Reduction outside;
};

std::vector<Scalar> choices_in(const Scalar& term) {
  std::vector<Scalar> choices;
  plan::visit({term}, [&](const Scalar& node) {
    if (node->kind == ScalarKind::choice) choices.push_back(node);
  });
  return choices;
}

Unswitched unswitch(const Reduction& reduction, const std::vector<Expr>& tile_variables) {
  Unswitched result{{}, reduction, reduction};
  const std::vector<Scalar> choices = choices_in(reduction.term);
  if (choices.size() != 1) return result;
  Guard rest;
  for (const Expr& condition : choices[0]->indices) {
    const bool varies = std::ranges::any_of(
        tile_variables, [&](const Expr& variable) { return depends_on(condition, variable); });
    (varies ? rest : result.guard).push_back(condition);
  }
  const auto with = [&](const std::function<Scalar(const Scalar&)>& replacement) {
    return plan::rewrite({reduction.term}, {}, [&](const Scalar& node) {
      return node->kind == ScalarKind::choice ? replacement(node) : node;
    })[0];
  };
  result.inside.term = with([&](const Scalar& node) {
    return plan::make_choice(rest, node->operands[0], node->operands[1]);
  });
  result.outside.term = with([&](const Scalar& node) { return node->operands[1]; });
  return result;
}

/// Reduces several vectors at once, at `places`, which bind their variables and give their lanes.
void reduce_tile(KernelBuilder& builder, const Stage& stage, const Reduction& reduction,
                 std::vector<Expr> tile_variables, int lanes, int count,
                 const std::function<Lanes(int)>& place) {
  const Expr& inner = reduction.variables.back();
  const int64_t window = extent_of(inner).constant().value_or(INT64_MAX);
  const bool is_unrolled = window <= kLongestUnrolledWindow &&
                           window * count * plan::count_instructions({reduction.term}) <= 512;
  if (is_unrolled) tile_variables.push_back(inner);
  const Unswitched cases = unswitch(reduction, tile_variables);
  std::vector<Value> sums(count);
  for (Value& sum : sums) sum = builder.variable(identity(builder, reduction, lanes));
  const auto steps = [&](const Reduction& version) {
    for (int part = 0; part < count; ++part) {
      const Lanes where = place(part);
      Value sum = builder.read(sums[part]);
      for (int64_t tap = 0; tap < (is_unrolled ? window : 1); ++tap) {
        if (is_unrolled) builder.bind(inner, builder.integer(tap));
        sum = accumulate(builder, version, sum, where);
      }
      builder.write(sums[part], sum);
    }
  };
  const auto looped = all_but_last(reduction.variables, is_unrolled ? 1 : 0);
  const auto body = [&] {
    builder.branch(
        builder.holds(cases.guard), [&] { steps(cases.inside); }, [&] { steps(cases.outside); });
  };
  std::vector<loop::Total> totals;
  if (loop::is_long_sum(reduction, 2 * kTermsInBlock)) {
    for (int part = 0; part < count; ++part)
      totals.emplace_back(builder, reduction.term->type, lanes);
    loop::Blocks(builder, kTermsInBlock, [&] {
      for (int part = 0; part < count; ++part) {
        totals[part].add(builder.read(sums[part]));
        builder.write(sums[part], identity(builder, reduction, lanes));
      }
    }).loops(looped, is_unrolled ? window : 1, body);
  } else {
    builder.loops(looped, body);
  }
  for (int part = 0; part < count; ++part) {
    const Lanes where = place(part);
    const Value sum = builder.read(sums[part]);
    builder.run_stores(stage.stores, where, totals.empty() ? sum : totals[part].plus(sum));
  }
}

bool is_guarded_along(const Stage& stage, const Expr& variable) {
  return std::ranges::any_of(choices_in(stage.reduction->term), [&](const Scalar& choice) {
    return std::ranges::any_of(
        choice->indices, [&](const Expr& condition) { return depends_on(condition, variable); });
  });
}

/// How many positions of a window share their loads.
int64_t widest_tile(const Stage& stage, const CpuTarget& target) {
  return std::clamp(192 / (plan::count_instructions(roots_of(stage)) + 1), 2,
                    target.vector_registers >= 32 ? 8 : 6);
}

/// The values of a variable, from `begin` up to `end`, for which no guard along it fails.
struct Span {
  Expr begin;
  Expr end;
  Reduction reduction;
};

std::optional<Span> interior_along(const Stage& stage, const Expr& stepped) {
  const std::vector<Scalar> choices = choices_in(stage.reduction->term);
  if (choices.size() != 1) return std::nullopt;
  Span span{0, extent_of(stepped), *stage.reduction};
  Guard rest;
  for (const Expr& condition : choices[0]->indices) {
    const auto stride = stride_of(condition, stepped).value_or(stepped).constant();
    if (stride == 0) {
      rest.push_back(condition);
      continue;
    }
    const auto room =
        stride ? plan::least_over(condition - stepped * *stride, stage.reduction->variables)
               : std::nullopt;
    if (!stride || !room || depends_on(*room, stage.variables.back())) return std::nullopt;
    if (*stride > 0) {
      span.begin = maximum(span.begin, ceiling_divide(-*room, *stride));
    } else {
      span.end = minimum(span.end, *room / -*stride + 1);
    }
  }
  span.reduction.term = plan::rewrite({span.reduction.term}, {}, [&](const Scalar& node) {
    return node->kind == ScalarKind::choice
               ? plan::make_choice(rest, node->operands[0], node->operands[1])
               : node;
  })[0];
  return span;
}

/// One position at a time, in several vectors along the last variable.
void emit_vectors(KernelBuilder& builder, const Stage& stage, int lanes, const CpuTarget& target) {
  const Expr& along = stage.variables.back();
  const int unroll = plan::count_instructions(roots_of(stage)) > 48 ? 1 : kAccumulators;
  const Value groups = unroll == 1 ? builder.integer(0)
                                   : builder.index(extent_of(along) / (int64_t{lanes} * unroll));
  builder.loop(builder.integer(0), groups, [&](Value group) {
    const Value start = builder.multiply(group, builder.integer(int64_t{lanes} * unroll));
    reduce_tile(builder, stage, *stage.reduction, {along}, lanes, unroll, [&](int part) {
      builder.bind(along, builder.add(start, builder.integer(int64_t{part} * lanes)));
      return Lanes{along, lanes};
    });
  });
  vector_loop(
      builder, along, lanes, target.has_cheap_masks,
      [&](const Lanes& where) {
        reduce_tile(builder, stage, *stage.reduction, {along}, lanes, 1,
                    [&](int) { return where; });
      },
      builder.multiply(groups, builder.integer(unroll)));
}

/// Tiles of an open variable, between its borders. What they leave goes position by position.
void emit_open_windows(KernelBuilder& builder, const Stage& stage, const Span& span, int lanes,
                       const CpuTarget& target) {
  constexpr int64_t kWidest = 4;
  const Expr& along = stage.variables.back();
  const Expr& stepped = stage.variables[stage.variables.size() - 2];
  const int64_t width = std::min(widest_tile(stage, target), kWidest);
  builder.loops(all_but_last(stage.variables, 2), [&] {
    const Value extent = builder.index(extent_of(stepped));
    const Value begin = builder.apply(Operation::minimum, {builder.index(span.begin), extent});
    const Value tiles = builder.index(maximum(span.end - span.begin, 0) / width);
    builder.loop(builder.integer(0), tiles, [&](Value tile) {
      const Value first = builder.add(begin, builder.multiply(tile, builder.integer(width)));
      vector_loop(builder, along, lanes, target.has_cheap_masks, [&](const Lanes& where) {
        reduce_tile(builder, stage, span.reduction, {along, stepped}, lanes,
                    static_cast<int>(width), [&](int position) {
                      builder.bind(stepped, builder.add(first, builder.integer(position)));
                      return where;
                    });
      });
    });
    const Value covered = builder.multiply(tiles, builder.integer(width));
    builder.loop(builder.integer(0), builder.subtract(extent, covered), [&](Value left) {
      builder.bind(stepped,
                   builder.select(builder.less(left, begin), left, builder.add(left, covered)));
      emit_vectors(builder, stage, lanes, target);
    });
  });
}

/// Tiles of the variable before the last. Those at a border are emitted apart, with constant
/// positions, so that no guard along that variable is left to test.
void emit_windows(KernelBuilder& builder, const Stage& stage, int lanes, const CpuTarget& target) {
  const Expr& along = stage.variables.back();
  const Expr& stepped = stage.variables[stage.variables.size() - 2];
  const int64_t extent = extent_of(stepped).constant().value_or(0);
  const int64_t most = widest_tile(stage, target);
  int64_t width = (extent + ((extent + most - 1) / most) - 1) / ((extent + most - 1) / most);
  for (int64_t exact = most; exact > most / 2 + 1 && extent % width != 0; --exact) {
    if (extent % exact == 0) width = exact;
  }
  const auto tiles = [&](int64_t begin, int64_t end) {
    if (begin >= end) return;
    const int64_t count = std::min(width, end - begin);
    const Expr tile = plan::fresh_variable((end - begin) / count);
    const Expr member = plan::fresh_variable(count);
    Stage part = stage;
    substitute(part, {{number_of(stepped), begin + tile * count + member}});
    builder.loops(std::array{tile}, [&] {
      vector_loop(builder, along, lanes, target.has_cheap_masks, [&](const Lanes& where) {
        reduce_tile(builder, part, *part.reduction, {along, member}, lanes, static_cast<int>(count),
                    [&](int position) {
                      builder.bind(member, builder.integer(position));
                      return where;
                    });
      });
    });
  };
  const bool has_borders = is_guarded_along(stage, stepped);
  const int64_t first = has_borders ? std::min(width, extent) : 0;
  const int64_t last = std::max(first, (extent - (has_borders ? 1 : 0)) / width * width);
  builder.loops(all_but_last(stage.variables, 2), [&] {
    tiles(0, first);
    tiles(first, last);
    tiles(last, extent);
  });
}

}  // namespace

void emit_row_reduction(KernelBuilder& builder, const Stage& stage, const CpuTarget& target) {
  const Reduction& reduction = *stage.reduction;
  const int lanes = lanes_along(reduction.variables.back(), stage, target);
  const bool has_many_rows = !stage.variables.empty() && lanes > 1 &&
                             reduction.term->type != ElementType::boolean &&
                             2 * plan::typical_count({stage.variables.back()}) >= lanes;
  if (!has_many_rows) {
    builder.loops(stage.variables, [&] {
      const Value partial = partial_results(builder, reduction, lanes);
      builder.run_stores(stage.stores, {}, reduce_lanes(builder, reduction.operation, partial));
    });
    return;
  }
  // A vector of rows shares the shuffles that finish the reduction, and its stores are vectors.
  const Expr& row = stage.variables.back();
  const Value partials = builder.reserve(reduction.term->type, int64_t{lanes} * lanes);
  const auto partial_at = [&](Value position) {
    return builder.offset(partials, builder.multiply(position, builder.integer(lanes)));
  };
  const auto kinds = split_by_reuse(stage);
  const auto vectors_of_rows = [&](const std::function<void(const Lanes&, Value)>& body) {
    vector_loop(builder, row, lanes, true, [&](const Lanes& rows) {
      const Value start = builder.index(row);
      builder.loops(kinds.second, [&] { body(rows, start); });
    });
  };
  builder.loops(kinds.first, [&] {
    vectors_of_rows([&](const Lanes& rows, Value start) {
      const Value left = builder.subtract(builder.index(extent_of(row)), start);
      builder.loop(builder.integer(0),
                   builder.apply(Operation::minimum, {left, builder.integer(lanes)}),
                   [&](Value position) {
                     builder.bind(row, builder.add(start, position));
                     const Value partial = partial_results(builder, reduction, lanes);
                     builder.store(partial_at(position), partial);
                   });
      std::vector<Value> vectors(lanes);
      for (int position = 0; position < lanes; ++position)
        vectors[position] = builder.load(partial_at(builder.integer(position)), lanes);
      builder.bind(row, start);
      builder.run_stores(stage.stores, rows, reduce_each(builder, reduction.operation, vectors));
    });
  });
}

void emit_column_reduction(KernelBuilder& builder, const Stage& stage, const CpuTarget& target) {
  const Expr& along = stage.variables.back();
  const int lanes = lanes_along(along, stage, target);
  if (stage.variables.size() >= 2) {
    const Expr& stepped = stage.variables[stage.variables.size() - 2];
    if (extent_of(stepped).constant()) return emit_windows(builder, stage, lanes, target);
    if (const auto span = interior_along(stage, stepped))
      return emit_open_windows(builder, stage, *span, lanes, target);
  }
  builder.loops(all_but_last(stage.variables),
                [&] { emit_vectors(builder, stage, lanes, target); });
}

void emit_sequential(KernelBuilder& builder, const Stage& stage, const CpuTarget& target) {
  const Reduction& reduction = *stage.reduction;
  const bool is_vector = !stage.variables.empty() &&
                         stride_of(stage.stores[0].coordinates[0], stage.variables.back()) == 1;
  // A scan keeps the sums of a few columns in registers, enough to use whole cache lines. With more
  // columns it goes row by row, as memory does.
  constexpr int kScannedLanes = 32;
  const bool is_wide = is_vector && reduction.term &&
                       plan::typical_count({stage.variables.back()}) > 4 * kScannedLanes;
  const auto innermost = [&](const std::function<void(const Lanes&)>& body) {
    if (!is_vector) return body({});
    const Expr& along = stage.variables.back();
    const int lanes = reduction.term && !is_wide ? kScannedLanes : lanes_for(stage, target);
    vector_loop(builder, along, narrowed(lanes, along), target.has_cheap_masks, body);
  };
  const Value sums =
      is_wide ? builder.reserve(reduction.term->type,
                                upper_bound(extent_of(stage.variables.back())) + kScannedLanes)
              : kNoValue;
  const auto sum_at = [&] { return builder.offset(sums, builder.index(stage.variables.back())); };
  builder.loops(all_but_last(stage.variables, is_vector ? 1 : 0), [&] {
    if (!reduction.term) {
      builder.loops(reduction.variables, [&] {
        innermost([&](const Lanes& where) { builder.run_stores(stage.stores, where); });
      });
      return;
    }
    if (is_wide) {
      innermost([&](const Lanes& where) {
        builder.store(sum_at(), identity(builder, reduction, where.count));
      });
      builder.loops(reduction.variables, [&] {
        innermost([&](const Lanes& where) {
          const Value sum =
              accumulate(builder, reduction, builder.load(sum_at(), where.count), where);
          builder.store(sum_at(), sum);
          builder.run_stores(stage.stores, where, sum);
        });
      });
      return;
    }
    innermost([&](const Lanes& where) {
      const Value sum = builder.variable(identity(builder, reduction, where.count));
      builder.loops(reduction.variables, [&] {
        builder.write(sum, accumulate(builder, reduction, builder.read(sum), where));
        builder.run_stores(stage.stores, where, builder.read(sum));
      });
    });
  });
}

}  // namespace sessile::cpu
