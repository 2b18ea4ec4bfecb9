#include "backend/cpu/elementwise.h"

#include <algorithm>

#include "plan/analysis/access.h"

namespace sessile::cpu {
namespace {

using plan::Scalar;
using plan::Stage;

/// Bodies that cost more than this are not repeated for the tail.
constexpr int kCompactCost = 24;
constexpr int kCacheLine = 64;

std::vector<Expr> without(std::vector<Expr> variables, const Expr& variable) {
  std::erase(variables, variable);
  return variables;
}

/// The loads and stores that are contiguous along `across` and not along `along`.
struct Crossing {
  std::vector<Scalar> leaves;
  std::vector<bool> stores;
  int count = 0;
};

Crossing find_crossing(const Stage& stage, const Expr& along, const Expr& across) {
  Crossing crossing;
  for (const Scalar& leaf : unguarded_leaves(stored_values(stage))) {
    if (is_contiguous(leaf, along) || !is_contiguous(leaf, across) || !depends_on(leaf, across))
      continue;
    bool uses_reduced = false;
    plan::visit({leaf}, [&](const Scalar& node) {
      uses_reduced = uses_reduced || node->kind == plan::ScalarKind::reduced;
    });
    if (!uses_reduced && leaf->type != ElementType::boolean) crossing.leaves.push_back(leaf);
  }
  for (const plan::Store& store : stage.stores) {
    crossing.stores.push_back(!is_contiguous(store.coordinates[0], along) &&
                              stride_of(store.coordinates[0], across) == 1);
  }
  crossing.count =
      static_cast<int>(std::ssize(crossing.leaves) + std::ranges::count(crossing.stores, true));
  return crossing;
}

/// Whether to take two vectors at a time: to store whole lines past the caches, or because one
/// long chain of dependent instructions leaves the core idle.
bool wants_pairs(const KernelBuilder& builder, const Stage& stage, const Expr& along, int lanes,
                 const CpuTarget& target) {
  constexpr int kMostInstructions = 64;
  const Expr extent = extent_of(along);
  if (target.vector_bytes == kCacheLine || extent.interval().upper < 2 * lanes ||
      plan::count_instructions(stored_values(stage)) > kMostInstructions)
    return false;
  bool has_chain = false;
  plan::visit(stored_values(stage), [&](const Scalar& node) {
    has_chain = has_chain ||
                (node->kind == plan::ScalarKind::operation && is_transcendental(node->operation));
  });
  // What is left over has masked stores, which only a long row repays.
  if (has_chain) return extent % (2 * lanes) == 0 || estimate(extent) >= 8 * lanes;
  return extent % (2 * lanes) == 0 &&
         std::ranges::any_of(stage.stores, [&](const plan::Store& store) {
           return exceeds_caches(builder.buffer_of(store.buffer), target);
         });
}

/// Works in squares. Accesses that run across the vectors go through a transposed copy in scratch.
class SquareEmitter {
 public:
  SquareEmitter(KernelBuilder& builder, const Stage& stage, Expr along, Expr across, int lanes,
                const CpuTarget& target)
      : builder_(builder),
        target_(target),
        stage_(stage),
        along_(std::move(along)),
        across_(std::move(across)),
        lanes_(lanes),
        crossing_(find_crossing(stage, along_, across_)) {
    for (const Scalar& leaf : crossing_.leaves)
      loaded_.push_back(builder.reserve(leaf->type, int64_t{lanes} * lanes));
    for (size_t store = 0; store < stage.stores.size(); ++store) {
      stored_.push_back(crossing_.stores[store] ? builder.reserve(stage.stores[store].value->type,
                                                                  int64_t{lanes} * lanes)
                                                : kNoValue);
    }
  }

  void emit(const ReducedSource& reduced) {
    // The stores' own direction goes innermost, so that they fill whole cache lines in turn.
    const bool stores_cross = std::ranges::count(crossing_.stores, true) > 0;
    builder_.loops(without(without(stage_.variables, along_), across_), [&] {
      sides(stores_cross ? along_ : across_, [&](const Side& outer) {
        sides(stores_cross ? across_ : along_, [&](const Side& inner) {
          square(stores_cross ? outer : inner, stores_cross ? inner : outer, reduced);
        });
      });
    });
  }

 private:
  struct Side {
    Lanes lanes;
    Value start = kNoValue;
  };

  void sides(const Expr& variable, const std::function<void(const Side&)>& body) {
    vector_loop(builder_, variable, lanes_, true,
                [&](const Lanes& lanes) { body({lanes, builder_.index(variable)}); });
  }

  /// Steps along one side, with the other in the lanes. `body` gets the step's offset in scratch.
  void rows(const Side& stepped, const Side& vector, const std::function<void(Value)>& body) {
    const Value left =
        builder_.subtract(builder_.index(extent_of(stepped.lanes.variable)), stepped.start);
    const Value whole = builder_.integer(lanes_);
    const Value count =
        stepped.lanes.mask == kNoValue ? whole : builder_.apply(Operation::minimum, {left, whole});
    builder_.loop(builder_.integer(0), count, [&](Value row) {
      builder_.bind(stepped.lanes.variable, builder_.add(stepped.start, row));
      builder_.bind(vector.lanes.variable, vector.start);
      body(builder_.multiply(row, whole));
    });
  }

  void square(const Side& along, const Side& across, const ReducedSource& reduced) {
    for (size_t leaf = 0; leaf < loaded_.size(); ++leaf) {
      rows(along, across, [&](Value row) {
        const Value value = builder_.evaluate({crossing_.leaves[leaf]}, across.lanes)[0];
        builder_.store(builder_.offset(loaded_[leaf], row), builder_.broadcast(value, lanes_));
      });
      transpose(builder_, loaded_[leaf], lanes_);
    }
    rows(across, along, [&](Value row) { compute(row, along, reduced); });
    for (size_t store = 0; store < stored_.size(); ++store) {
      if (stored_[store] == kNoValue) continue;
      transpose(builder_, stored_[store], lanes_);
      rows(along, across, [&](Value row) {
        store_side(store, builder_.load(builder_.offset(stored_[store], row), lanes_), across);
      });
    }
  }

  /// Where masks are slow, a whole side goes without.
  void store_side(size_t position, Value value, const Side& side) {
    const plan::Store& store = stage_.stores[position];
    const auto with = [&](const Lanes& lanes) {
      builder_.store_to(store.buffer, store.coordinates[0], value, lanes);
    };
    if (side.lanes.mask == kNoValue || target_.has_cheap_masks) return with(side.lanes);
    const Value end = builder_.add(side.start, builder_.integer(lanes_));
    builder_.branch(
        builder_.less(builder_.index(extent_of(side.lanes.variable)), end),
        [&] { with(side.lanes); }, [&] { with({side.lanes.variable, lanes_}); });
  }

  void compute(Value row, const Side& along, const ReducedSource& reduced) {
    const Lanes& lanes = along.lanes;
    KernelBuilder::Known known;
    for (size_t leaf = 0; leaf < loaded_.size(); ++leaf) {
      known[crossing_.leaves[leaf].get()] =
          builder_.load(builder_.offset(loaded_[leaf], row), lanes_);
    }
    const std::vector<Value> values =
        builder_.evaluate(stored_values(stage_), lanes, reduced ? reduced(lanes) : kNoValue, known);
    for (size_t store = 0; store < stored_.size(); ++store) {
      if (stored_[store] == kNoValue) {
        store_side(store, values[store], along);
      } else {
        builder_.store(builder_.offset(stored_[store], row),
                       builder_.broadcast(values[store], lanes_));
      }
    }
  }

  KernelBuilder& builder_;
  const CpuTarget& target_;
  const Stage& stage_;
  Expr along_;
  Expr across_;
  int lanes_;
  Crossing crossing_;
  std::vector<Value> loaded_;
  std::vector<Value> stored_;
};

}  // namespace

std::optional<Expr> crossing_variable(const Stage& stage, const Expr& along) {
  constexpr int64_t kShortestSide = 3;
  std::optional<Expr> best;
  int most = 0;
  for (const Expr& across : without(stage.variables, along)) {
    if (std::min(plan::typical_count({along}), plan::typical_count({across})) < kShortestSide)
      continue;
    if (const int count = find_crossing(stage, along, across).count; count > most) {
      most = count;
      best = across;
    }
  }
  return best;
}

Expr lane_variable(const Stage& stage) {
  if (stage.variables.empty()) return 0;
  constexpr int64_t kLanes = 16;
  constexpr int kGatherCost = 24;
  const int arithmetic = plan::count_instructions(stored_values(stage)) + 2;
  const auto cost = [&](const Expr& variable) {
    int scattered = 0;
    for (const Scalar& leaf : unguarded_leaves(stored_values(stage)))
      scattered += is_contiguous(leaf, variable) ? 0 : 1;
    for (const plan::Store& store : stage.stores)
      scattered += is_contiguous(store.coordinates[0], variable) ? 0 : 1;
    const auto filled =
        static_cast<double>(std::clamp<int64_t>(plan::typical_count({variable}), 1, kLanes));
    return (arithmetic / filled) + (scattered * static_cast<double>(kGatherCost) / kLanes);
  };
  const Expr& last = stage.variables.back();
  if (crossing_variable(stage, last)) return last;
  // Any other variable walks memory out of order, so it has to win clearly.
  const Expr& best = *std::ranges::min_element(stage.variables, {}, cost);
  return cost(best) < 0.7 * cost(last) ? best : last;
}

void emit_elementwise(KernelBuilder& builder, const Stage& stage, const Expr& along,
                      const CpuTarget& target, const ReducedSource& reduced) {
  const auto body = [&](const Lanes& lanes) {
    builder.run_stores(stage.stores, lanes, reduced ? reduced(lanes) : kNoValue);
  };
  if (along.constant()) {
    builder.loops(stage.variables, [&] { body({}); });
    return;
  }
  const int lanes = lanes_for(stage, target);
  if (const auto across = crossing_variable(stage, along)) {
    SquareEmitter(builder, stage, along, *across,
                  std::max(narrowed(lanes, along), narrowed(lanes, *across)), target)
        .emit(reduced);
    return;
  }
  const bool is_costly = plan::count_instructions(stored_values(stage)) > kCompactCost;
  const int narrow = narrowed(lanes, along);
  const bool pairs = wants_pairs(builder, stage, along, narrow, target);
  builder.loops(without(stage.variables, along), [&] {
    if (!pairs)
      return vector_loop(builder, along, narrow, target.has_cheap_masks && is_costly, body);
    const Value count = builder.index(extent_of(along) / (2 * narrow));
    builder.loop(builder.integer(0), count, [&](Value pair) {
      builder.bind(along, builder.multiply(pair, builder.integer(int64_t{2} * narrow)));
      body({along, 2 * narrow});
    });
    if (extent_of(along) % (2 * narrow) != 0)
      vector_loop(builder, along, narrow, true, body, builder.multiply(count, builder.integer(2)));
  });
}

}  // namespace sessile::cpu
