#include "backend/isa/compiler/select/selection.h"

#include <algorithm>
#include <utility>

#include "base/hash.h"
#include "runtime/interruption.h"

namespace sessile::isa {
namespace {

using Role = Element::Role;

void add_loops(const Expr& expression, std::set<int>& loops) {
  visit_atoms(expression, [&](const Atom& atom) {
    if (atom->kind == AtomKind::variable) loops.insert(atom->number - kFirstLoopVariable);
  });
}

}  // namespace

size_t Selector::GoalHash::operator()(const Goal& goal) const {
  uint64_t hash = mix(mix(goal.tile.element.hash(), goal.place.buffer), goal.moves);
  for (const int64_t digit : goal.tile.digits) hash = mix(hash, digit);
  return mix(mix(hash, goal.restraint.first), std::hash<const Step*>()(goal.guide));
}

int Selector::loop_for(NodeId node, int axis, int64_t size, int64_t tile) {
  int number = 0;
  while (number < std::ssize(loops_) &&
         (loop_keys_[number] != std::tuple(node, axis, tile) || loops_[number].size != size))
    ++number;
  if (number == std::ssize(loops_)) {
    loop_keys_.emplace_back(node, axis, tile);
    TileLoop& loop = loops_.emplace_back(TileLoop{0, size, tile, tile > size});
    loop.variable = Expr::variable(kFirstLoopVariable + number, loop.count());
  }
  return number;
}

int64_t Selector::extent_of(int loop, const Corner& corner) const {
  return corner.contains(loop) ? loops_[loop].size % loops_[loop].tile : loops_[loop].tile;
}

void Selector::pad(int loop, bool is_padded) {
  loops_[loop].is_padded = is_padded || loops_[loop].tile > loops_[loop].size;
  // The root's padding is part of every goal below it, but that of a reduction is not.
  const auto [node, axis, tile] = loop_keys_[loop];
  if (axis >= std::ssize(terms_.graph()[node].type.shape)) solved_.clear();
}

std::vector<int> Selector::loops_of(const Tiling& tiling) {
  std::vector<int> loops;
  for (const Expr& size : terms_.graph()[job_.source].type.shape) {
    const auto axis = static_cast<int>(loops.size());
    const auto digit = std::ranges::find(tiling, axis, &Tiling::value_type::first);
    loops.push_back(
        loop_for(job_.source, axis, size.offset(), digit == tiling.end() ? 1 : digit->second));
  }
  return loops;
}

const Step* Selector::store(const Tiling& tiling, const Restraint& restraint, const Step* guide,
                            const Corner& corner) {
  const std::vector<int> loops = loops_of(tiling);
  Tile tile{{}, {job_.source}};
  Coordinates& at = tile.element.at;
  for (const int number : loops) at.push_back(loops_[number].variable * loops_[number].tile);
  for (const auto& [axis, extent] : tiling) {
    tile.digits.push_back(axis < 0 ? extent : extent_of(loops[axis], corner));
    if (axis < 0) continue;
    at[axis] = at[axis] + tile.variables().back();
    const TileLoop& loop = loops_[loops[axis]];
    if (loop.is_padded) tile.element.wanted.push_back(loop.size - 1 - at[axis]);
  }
  return select({{}, tile, restraint, kMostMoves + 1, guide, corner});
}

Price Selector::price_of(const Step& root, Needs* needs) const {
  Price price;
  Load load;
  Needs stored;
  std::set<const Step*> seen;
  const auto trips = [&](const auto& loops) {
    double product = 1;
    for (const int number : loops) {
      const TileLoop& loop = loops_[number];
      product *= loop.is_padded ? static_cast<double>(loop.count())
                                : static_cast<double>(loop.size) / static_cast<double>(loop.tile);
    }
    return product;
  };
  // A tied operand is overwritten, so it is computed as often as its consumer.
  const std::function<void(const Step&, std::set<int>, double)> visit =
      [&](const Step& step, std::set<int> loops, double share) {
        loops.insert(step.depends.begin(), step.depends.end());
        if (step.usage != nullptr)
          load.engines[step.usage->instruction->engine] += step.variant.cost * trips(loops) * share;
        for (size_t port = 0; port < step.accesses.size(); ++port) {
          if (!step.accesses[port]) continue;
          price.copies += step.accesses[port]->copies;
          const NodeId node = step.accesses[port]->stored.node;
          if (node >= 0 && port < step.operands.size()) stored |= market_.needs_of(node, job_.root);
        }
        const bool is_peeled =
            step.kind == Step::Kind::accumulate && step.operands[Step::kFirst] != nullptr;
        const double first = is_peeled ? 1 / trips(step.loops) : 0;
        for (size_t position = 0; position < step.operands.size(); ++position) {
          const Step* operand = step.operands[position];
          if (operand == nullptr) continue;
          if (!step.is_tied(position)) {
            if (seen.insert(operand).second) visit(*operand, {}, 1);
          } else if (step.kind == Step::Kind::call || position == Step::kInitial) {
            visit(*operand, loops, share);
          } else {
            std::set<int> inner = loops;
            inner.insert(step.loops.begin(), step.loops.end());
            visit(*operand, inner, share * (position == Step::kFirst ? first : 1 - first));
          }
        }
      };
  visit(root, {}, 1);
  price.cost = job_.balances ? load.price() : load.total();
  if (needs == nullptr) return price += market_.price_of(stored, job_.root);
  *needs = stored;
  return price;
}

void Selector::offer(const Step* step, Best& best) const {
  const Price price = price_of(*step);
  // Sums of the same costs in another order must not count as a gain.
  if (best.step == nullptr ||
      Price{price.host, price.copies, price.cost * (1 + 1e-12)} < best.price)
    std::tie(best.step, best.price) = std::pair(step, price);
}

void Selector::offer(Step step, Best& best) {
  uint64_t hash = mix(step.place.buffer, step.accumulator);
  for (const Step* operand : step.operands) {
    hash = mix(hash, std::hash<const Step*>()(operand));
    if (operand == nullptr) continue;
    step.depends.insert(operand->depends.begin(), operand->depends.end());
    step.reach.insert(operand->reach.begin(), operand->reach.end());
  }
  for (const std::optional<Access>& access : step.accesses) {
    if (!access) continue;
    add_loops(access->offset, step.depends);
    hash = mix(mix(hash, access->stored.node), access->offset.hash());
  }
  for (const Shift& shift : step.shifts) {
    if (shift.loop >= 0) step.depends.insert(shift.loop);
  }
  step.reach.insert(step.depends.begin(), step.depends.end());
  for (const int loop : step.loops) {
    step.reach.insert(loop);
    step.depends.erase(loop);
  }
  // Equal steps are one object, so that a value with two uses is computed once.
  for (auto [entry, end] = interned_.equal_range(hash); entry != end; ++entry) {
    if (*entry->second == step) return offer(entry->second, best);
  }
  offer(interned_.emplace(hash, &steps_.emplace_back(std::move(step)))->second, best);
}

bool Selector::may_compute(NodeId node, const Restraint& restraint) const {
  return node < 0 || terms_.is_constant(node) ||
         (node >= restraint.first && job_.root - node < kHorizon && job_.window[job_.root - node]);
}

const Step* Selector::select(Goal goal) {
  if (goal.tile.is_idle) {
    Best room;
    offer({.kind = Step::Kind::scratch,
           .place = goal.place,
           .accumulator = goal.tile.element.accumulator},
          room);
    return room.step;
  }
  goal.tile = merge_digits(std::move(goal.tile));
  const Step* guide = goal.guide;
  std::erase_if(goal.corner, [&](int loop) { return !guide->reach.contains(loop); });
  Goal key = goal;
  const bool is_store = goal.place.buffer == kMainMemory;
  if (!is_store) key.tile = merge_digits({goal.tile.digits, terms_.resolve(goal.tile.element)});
  return solve(std::move(goal), std::move(key)).step;
}

Selector::Best Selector::solve(Goal goal, Goal key) {
  if (const auto found = solved_.find(key); found != solved_.end()) return found->second;
  if (--budget_ < 0) throw OutOfBudget();
  runtime::poll_for_interruption();

  Best best;
  const Step* guide = goal.guide;
  const auto allows = [&](Step::Kind kind) { return guide == nullptr || guide->kind == kind; };
  const Element& element = key.tile.element;
  if (element.role == Role::carry && allows(Step::Kind::carry) &&
      accumulators_[element.accumulator].place == goal.place &&
      accumulators_[element.accumulator].tile == key.tile) {
    offer({.kind = Step::Kind::carry, .place = goal.place, .accumulator = element.accumulator},
          best);
    return solved_[key] = best;
  }
  std::vector<const Usage*> usages;
  if (const int moves = goal.moves; moves > 0) {
    // What computes the tile does so however many moves are left.
    goal.moves = key.moves = 0;
    best = solve(goal, key);
    goal.moves = key.moves = moves;
    usages = std::exchange(best.movers, {});
  } else if (allows(Step::Kind::call)) {
    for (const Usage& usage : market_.repertoire.usages()) {
      if (guide == nullptr || guide->usage == &usage) usages.push_back(&usage);
    }
  }
  const Element resolved = terms_.resolve(goal.tile.element);
  for (const Usage* usage : usages) try_instruction(goal, resolved, *usage, best);
  if (goal.place.buffer != kMainMemory && allows(Step::Kind::accumulate))
    try_accumulating(goal, best);
  return solved_[key] = best;
}

}  // namespace sessile::isa
