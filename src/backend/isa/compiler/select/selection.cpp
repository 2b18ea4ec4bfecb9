#include "backend/isa/compiler/select/selection.h"

#include <algorithm>
#include <utility>

#include "backend/isa/compiler/select/memory_ports.h"
#include "base/error.h"
#include "base/hash.h"
#include "ops/builder.h"
#include "runtime/interruption.h"

namespace sessile::isa {
namespace {

using Role = Element::Role;

constexpr int kMostMoves = 3;
/// What breaks ties between equal costs.
constexpr double kEffortOfCall = 1e-5;
constexpr double kEffortOfByte = 1e-8;

void add_loops(const Expr& expression, std::set<int>& loops) {
  visit_atoms(expression, [&](const Atom& atom) {
    if (atom->kind == AtomKind::variable) loops.insert(atom->number - kFirstLoopVariable);
  });
}

/// The tile that one of so many pieces is, and the reverse.
Tile cut(Tile tile, const Expr& piece) {
  if (piece == 0) return tile;
  const int64_t rest = tile.digits[0] /= extent_of(piece).offset();
  tile.element = tile.element.with({{0, piece * rest + Expr::variable(0, rest)}});
  return tile;
}

Tile joined(Tile tile, int64_t pieces) {
  Substitution values = {{kPieceVariable, Expr::variable(0, pieces)}};
  for (int digit = 0; digit < std::ssize(tile.digits); ++digit)
    values[digit] = Expr::variable(digit + 1, tile.digits[digit]);
  tile.digits.insert(tile.digits.begin(), pieces);
  return {tile.digits, tile.element.with(values)};
}

/// A store could take its bytes as rows of any length. Where it can take the tile's own rows, the
/// others would only have the same values computed in more shapes.
void keep_rows(const Usage& usage, const Tile& tile, std::vector<Values>& sizes) {
  if (usage.instruction->inputs.empty() || tile.digits.empty()) return;
  const Formula& length = usage.instruction->inputs[0].lengths[0];
  const auto is_other = [&](const Values& values) {
    const int64_t rows = length(values.data());
    return rows != tile.digits[0] && (rows != 1 || tile.digits.size() > 1);
  };
  if (!std::ranges::all_of(sizes, is_other)) std::erase_if(sizes, is_other);
}

/// Operands that are tied to the output share its rows, so making one may overwrite another.
bool has_clashing_operands(const Step& step) {
  std::vector<Footprint> taken;
  bool has_chain = false;
  for (size_t port = 0; port < step.operands.size(); ++port) {
    const Step* operand = step.operands[port];
    if (operand == nullptr || !step.is_tied(port)) continue;
    const Footprint own{operand->place.offset, operand->place.runs, 1, 0, INT64_MAX};
    for (size_t inner = 0; inner < operand->operands.size(); ++inner)
      has_chain = has_chain || (operand->operands[inner] != nullptr && operand->is_tied(inner));
    if (!taken.empty() && (has_chain || std::ranges::any_of(taken, [&](const Footprint& other) {
                             return other.overlaps(own);
                           })))
      return true;
    taken.push_back(own);
  }
  return false;
}

}  // namespace

size_t Selector::GoalHash::operator()(const Goal& goal) const {
  uint64_t hash = mix(mix(goal.tile.element.hash(), goal.place.buffer), goal.moves);
  for (const int64_t digit : goal.tile.digits) hash = mix(hash, digit);
  return mix(mix(hash, goal.restraint.depth), std::hash<const Step*>()(goal.guide));
}

int Selector::loop_for(NodeId node, int axis, int64_t size, int64_t tile) {
  const auto number = static_cast<int>(std::ranges::find(loop_keys_, std::tuple(node, axis, tile)) -
                                       loop_keys_.begin());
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
  for (const Expr& size : terms_.graph()[root_].type.shape) {
    const auto axis = static_cast<int>(loops.size());
    const auto digit = std::ranges::find(tiling, axis, &Tiling::value_type::first);
    loops.push_back(
        loop_for(root_, axis, size.offset(), digit == tiling.end() ? 1 : digit->second));
  }
  return loops;
}

const Step* Selector::store(const Tiling& tiling, const Restraint& restraint, const Step* guide,
                            const Corner& corner) {
  const std::vector<int> loops = loops_of(tiling);
  Tile tile{{}, {root_}};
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
        price.cost += step.variant.cost * trips(loops) * share;
        for (size_t port = 0; port < step.accesses.size(); ++port) {
          if (!step.accesses[port]) continue;
          price.copies += step.accesses[port]->copies;
          const NodeId node = step.accesses[port]->stored.node;
          if (node >= 0 && port < step.operands.size()) stored |= market_.needs_of(node, root_);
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
  if (needs == nullptr) return price += market_.price_of(stored, root_);
  *needs = stored;
  return price;
}

void Selector::offer(const Step* step, Best& best) const {
  const Price price = price_of(*step);
  // Sums of the same costs in another order must not count as a gain.
  if (best.step == nullptr ||
      Price{price.host, price.copies, price.cost * (1 + 1e-12)} < best.price)
    best = {step, price};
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

const Step* Selector::select(Goal goal) {
  goal.tile = merge_digits(std::move(goal.tile));
  const Step* guide = goal.guide;
  std::erase_if(goal.corner, [&](int loop) { return !guide->reach.contains(loop); });
  Goal key = goal;
  const bool is_store = goal.place.buffer == kMainMemory;
  if (!is_store) key.tile = merge_digits({goal.tile.digits, terms_.resolve(goal.tile.element)});
  if (const auto found = solved_.find(key); found != solved_.end()) return found->second;
  if (--budget_ < 0) throw OutOfBudget();
  runtime::poll_for_interruption();

  Best best;
  const auto allows = [&](Step::Kind kind) { return guide == nullptr || guide->kind == kind; };
  const Element& element = key.tile.element;
  if (element.role == Role::carry && allows(Step::Kind::carry) &&
      accumulators_[element.accumulator].place == goal.place &&
      accumulators_[element.accumulator].tile == key.tile) {
    offer({.kind = Step::Kind::carry, .place = goal.place, .accumulator = element.accumulator},
          best);
    return solved_[key] = best.step;
  }
  for (const Usage& usage : market_.repertoire.usages()) {
    if (allows(Step::Kind::call) && (guide == nullptr || guide->usage == &usage))
      try_instruction(goal, usage, best);
  }
  if (!is_store && allows(Step::Kind::accumulate)) try_accumulating(goal, best);
  return solved_[key] = best.step;
}

void Selector::try_instruction(const Goal& goal, const Usage& usage, Best& best) {
  const ElementType type = terms_.type_of(goal.tile.element);
  if (usage.output_buffer() != goal.place.buffer || usage.result_type.value_or(type) != type)
    return;
  std::vector<Values> guesses = guesser_.guesses(usage, terms_.resolve(goal.tile.element));
  std::erase_if(guesses, [&](const Values& guess) {
    return goal.guide != nullptr && std::ranges::any_of(usage.settings, [&](int variable) {
             return guess[variable] != goal.guide->variant.values[variable];
           });
  });
  if (guesses.empty()) return;
  const int64_t bytes = goal.tile.size() * size_of(type);
  for (const int64_t pieces : divisors_of(goal.tile.digits.empty() ? 1 : goal.tile.digits[0])) {
    std::vector<Values> sizes = market_.repertoire.sizes_for(usage, bytes / pieces);
    if (sizes.empty()) continue;
    const Tile tile = cut(goal.tile, Expr::variable(kPieceVariable, pieces));
    if (goal.place.buffer == kMainMemory) keep_rows(usage, tile, sizes);
    Outcome outcome = Outcome::wrong_size;
    for (const Values& values : sizes) {
      const Variant variant{values, pieces, Values(usage.instruction->port_count())};
      outcome = std::max(outcome, try_sizes(goal, usage, tile, variant, guesses, best));
    }
    // Smaller pieces can only help to reach memory.
    if (outcome == Outcome::settled) return;
  }
}

std::optional<Place> Selector::place_of(const Usage& usage, size_t port, const Variant& variant,
                                        bool is_cut) const {
  const Region& region = usage.shapes[port];
  const Buffer& buffer = market_.repertoire.description().buffers[region.buffer];
  Footprint footprint;
  if (!footprint.locate(region, buffer, buffer.bytes(), variant.values.data())) return std::nullopt;
  Place place{region.buffer, footprint.offset};
  place.rows = (footprint.end + buffer.row_bytes() - 1) / buffer.row_bytes();
  if (is_cut) append(place.runs, {variant.pieces, place.rows * buffer.row_bytes()});
  for (const Run& run : footprint.runs) append(place.runs, run);
  place.rows *= is_cut ? variant.pieces : 1;
  const bool repeats = std::ranges::count(place.runs, 0, &Run::stride) != 0;
  const bool is_stuck = is_cut && variant.pieces > 1 && usage.address_of[port] < 0;
  return place.rows > buffer.dimensions[0] || repeats || is_stuck ? std::nullopt
                                                                  : std::optional(place);
}

const std::vector<std::vector<Tile>>& Selector::ways_of(const hlo::Semantics& semantics,
                                                        const Tile& tile) {
  const uint64_t hash = mix(tile.element.hash(), std::hash<const void*>()(&semantics));
  for (auto [entry, end] = matched_.equal_range(hash); entry != end; ++entry) {
    if (entry->second.semantics == &semantics && entry->second.tile == tile)
      return entry->second.ways;
  }
  Matched matched{&semantics, tile, {{tile}}};
  if (!semantics.is_verbatim())
    matched.ways = match(market_.repertoire.pattern(semantics), terms_, tile);
  return matched_.emplace(hash, std::move(matched))->second.ways;
}

Selector::Outcome Selector::try_sizes(const Goal& goal, const Usage& usage, const Tile& tile,
                                      Variant variant, const std::vector<Values>& guesses,
                                      Best& best) {
  const Repertoire& repertoire = market_.repertoire;
  for (int variable = 0; goal.guide != nullptr && variable < std::ssize(variant.values);
       ++variable) {
    if (usage.strides[variable]) variant.values[variable] = goal.guide->variant.values[variable];
  }
  const size_t output = usage.instruction->inputs.size();
  if (!repertoire.pack_densely(usage, variant.values)) return Outcome::wrong_size;
  if (goal.place.buffer != kMainMemory) {
    if (place_of(usage, output, variant, true) != goal.place) return Outcome::wrong_size;
    variant.advances[output] = goal.place.rows / variant.pieces;
  }
  Outcome outcome = Outcome::wrong_size;
  bool is_valid = false;
  for (const Values& guess : guesses) {
    for (const int variable : usage.input_sizes) variant.values[variable] = guess[variable];
    for (const int variable : usage.settings) variant.values[variable] = guess[variable];
    const hlo::Semantics* semantics = repertoire.semantics(usage, variant.values);
    if (semantics == nullptr || !repertoire.pack_densely(usage, variant.values)) continue;
    is_valid = true;
    for (const std::vector<Tile>& operands : ways_of(*semantics, tile))
      outcome = std::max(outcome, try_operands(goal, usage, tile, operands, variant, best));
  }
  const bool matches_nothing =
      is_valid && outcome == Outcome::wrong_size && goal.place.buffer != kMainMemory;
  return matches_nothing ? Outcome::settled : outcome;
}

Selector::Outcome Selector::try_operands(const Goal& goal, const Usage& usage, const Tile& tile,
                                         const std::vector<Tile>& operands, Variant variant,
                                         Best& best) {
  const Instruction& instruction = *usage.instruction;
  const Expr piece = Expr::variable(kPieceVariable, variant.pieces);
  const Element own = terms_.resolve(tile.element);
  const auto is_own = [&](const Tile& operand) {
    const Element element = terms_.resolve(operand.element);
    return element.node == own.node && element.role == own.role;
  };
  const bool is_move =
      std::ranges::any_of(operands, is_own) || (own.role == Role::constant && !operands.empty());
  if (is_move ? goal.moves == 0 : goal.restraint.depth == 0) return Outcome::settled;
  if (!is_move && own.node >= 0 && root_ - own.node >= kHorizon) return Outcome::settled;

  Step step{Step::Kind::call, goal.place, &usage};
  step.operands.resize(operands.size());
  step.accesses.resize(operands.size() + 1);
  MemoryPorts memory(market_, usage, variant, piece);
  Outcome outcome = Outcome::settled;
  for (size_t port = 0; port < step.accesses.size(); ++port) {
    if (instruction.port(port).buffer != kMainMemory) continue;
    const Access* guide = goal.guide != nullptr ? &*goal.guide->accesses[port] : nullptr;
    step.accesses[port] = port < operands.size() ? memory.read(port, operands[port], guide)
                                                 : memory.write(port, tile, guide);
    if (!step.accesses[port]) return Outcome::needs_copy;
    if (step.accesses[port]->copies > 0 && guide == nullptr) outcome = Outcome::needs_copy;
  }
  const auto can_be_set = [&](int target) {
    return usage.addresses[target] ||
           market_.repertoire.cost_to_set(target, variant.values[target]);
  };
  if (!usage.admits(variant.values, usage.addresses) ||
      !std::ranges::all_of(usage.registers, can_be_set))
    return Outcome::needs_copy;

  Goal inner = goal;
  inner.moves = is_move ? goal.moves - 1 : kMostMoves;
  if (!is_move && inner.restraint.depth != Restraint::kAnyDepth) --inner.restraint.depth;
  double bytes = 0;
  for (size_t port = 0; port < operands.size(); ++port) {
    const Tile& operand = operands[port];
    bytes += static_cast<double>(operand.size() * size_of(terms_.type_of(operand.element)));
    if (step.accesses[port]) continue;
    const bool is_cut = piece != 0 && (usage.is_tied[port] || operand.element.depends_on(piece));
    const std::optional<Place> place = place_of(usage, port, variant, is_cut);
    if (!place) return Outcome::needs_copy;
    variant.advances[port] = is_cut ? place->rows / variant.pieces : 0;
    inner.place = *place;
    inner.tile = is_cut ? joined(operand, variant.pieces) : operand;
    if (!is_cut)
      std::erase_if(inner.tile.element.wanted,
                    [&](const Expr& each) { return depends_on(each, piece); });
    inner.guide = goal.guide != nullptr ? goal.guide->operands[port] : nullptr;
    if (is_move && inner.place == goal.place && operand == tile) return Outcome::settled;
    inner.replaces_carry = goal.replaces_carry && usage.is_tied[port];
    step.operands[port] = select(inner);
    if (step.operands[port] == nullptr ||
        (goal.replaces_carry && instruction.overlaps[port].is_apart &&
         step.operands[port]->kind == Step::Kind::carry))
      return Outcome::settled;
    step.depth = std::max(step.depth, step.operands[port]->depth);
  }
  if (has_clashing_operands(step)) return Outcome::settled;
  step.depth += is_move ? 0 : 1;
  variant.cost = static_cast<double>(variant.pieces) *
                 (static_cast<double>(instruction.cost(variant.values.data())) + kEffortOfCall +
                  kEffortOfByte * bytes);
  for (const auto& [target, value] : goal.restraint.claims) {
    if (std::ranges::count(usage.registers, target) != 0 && variant.values[target] != value)
      variant.cost += kEffortOfCall;
  }
  step.variant = std::move(variant);
  offer(std::move(step), best);
  return outcome;
}

}  // namespace sessile::isa
