// Tries one instruction on a goal: its sizes, its ports in main memory, and goals for the rest.

#include <algorithm>
#include <utility>

#include "backend/isa/compiler/select/matching.h"
#include "backend/isa/compiler/select/memory_ports.h"
#include "backend/isa/compiler/select/selection.h"
#include "base/hash.h"

namespace sessile::isa {
namespace {

using Role = Element::Role;

/// What breaks ties between equal costs.
constexpr double kEffortOfCall = 1e-5;
constexpr double kEffortOfByte = 1e-8;

/// The tile that one of so many pieces along a digit is.
Tile cut(Tile tile, int digit, const Expr& piece) {
  if (piece == 0) return tile;
  const int64_t rest = tile.digits[digit] /= extent_of(piece).offset();
  tile.element = tile.element.with({{digit, piece * rest + Expr::variable(digit, rest)}});
  return tile;
}

/// The tiles for all values of a variable, which becomes the first digit, or the last but one.
Tile joined(Tile tile, const Expr& variable, bool is_across) {
  const int place = is_across ? static_cast<int>(tile.digits.size()) - 1 : 0;
  const int64_t count = extent_of(variable).offset();
  Substitution values = {{number_of(variable), Expr::variable(place, count)}};
  for (int digit = place; digit < std::ssize(tile.digits); ++digit)
    values[digit] = Expr::variable(digit + 1, tile.digits[digit]);
  tile.digits.insert(tile.digits.begin() + place, count);
  return {tile.digits, tile.element.with(values), tile.is_idle};
}

/// With rows that run through all the chunks of a loop.
Tile lengthened(Tile tile, const TileLoop& loop) {
  const int last = static_cast<int>(tile.digits.size()) - 1;
  tile.digits.back() = loop.size;
  tile.element =
      tile.element.with({{number_of(loop.variable), 0}, {last, Expr::variable(last, loop.size)}});
  return tile;
}

/// Whether the tiles for all values of a variable could lie side by side, as one with longer rows.
bool continues_rows(const Terms& terms, const Tile& tile, const Place& place, const Buffer& buffer,
                    const Expr& variable, int64_t pitch) {
  if (tile.digits.empty() ||
      place.width(buffer) != tile.digits.back() * size_of(terms.type_of(tile.element)))
    return false;
  const Element element = terms.resolve(tile.element);
  const Expr last = tile.variables().back();
  return last != 0 && std::ranges::all_of(element.at, [&](const Expr& coordinate) {
           const std::optional<Expr> step = stride_of(coordinate, last);
           return step && stride_of(coordinate, variable) == *step * pitch;
         });
}

/// Whether the values are codes of 4 bits, as those that are rounded to such a type are.
bool has_half_bytes(const Terms& terms, const Element& given) {
  const Element element = terms.resolve(given);
  const std::vector<Form> forms = terms.open(element, kFirstReducedVariable);
  if (forms.empty() || forms[0].kind != Form::Kind::map) return false;
  const Element& last = forms[0].operands.back();
  if (forms[0].operation == Operation::cast) return has_half_bytes(terms, last);
  return forms[0].operation == Operation::bitwise_and && last.role == Role::constant &&
         last.literal.bits < 16;
}

/// An instruction with many sizes could take a tile in as many shapes. Those that end where its
/// digits do are enough.
void keep_digits(const Usage& usage, const Tile& tile, int64_t element_bytes, int64_t unit_bytes,
                 std::vector<Values>& sizes) {
  std::set<int64_t> ends = {1};
  int64_t count = 1;
  for (const int64_t digit : tile.digits) ends.insert(count *= digit);
  const auto splits = [&](const Values& values) {
    int64_t product = 1;
    for (const Formula& length : usage.instruction->outputs[0].lengths) {
      product *= length(values.data());
      if (product * unit_bytes < count * element_bytes && !ends.contains(product)) return true;
    }
    return false;
  };
  const bool has_window = usage.input_sizes.size() > 1;
  if (usage.output_sizes.size() > 2 && (has_window || !std::ranges::all_of(sizes, splits)))
    std::erase_if(sizes, splits);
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

bool reads_carry(const Step* step, std::set<const Step*>& seen) {
  if (step == nullptr || step->kind == Step::Kind::accumulate || !seen.insert(step).second)
    return false;
  return step->kind == Step::Kind::carry ||
         std::ranges::any_of(step->operands,
                             [&](const Step* each) { return reads_carry(each, seen); });
}

/// Whether a tied operand is written over the accumulator that another operand is made from.
bool loses_carry(const Step& step) {
  bool is_overwritten = false;
  bool is_read = false;
  std::set<const Step*> seen;
  for (size_t port = 0; port < step.operands.size(); ++port) {
    const Step* operand = step.operands[port];
    if (operand == nullptr) continue;
    if (step.is_tied(port)) {
      is_overwritten = is_overwritten || operand->kind != Step::Kind::carry;
    } else {
      is_read = is_read || reads_carry(operand, seen);
    }
  }
  return is_overwritten && is_read;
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

void Selector::try_instruction(const Goal& goal, const Element& resolved, const Usage& usage,
                               Best& best) {
  const ElementType type = terms_.type_of(goal.tile.element);
  if (usage.output_buffer() != goal.place.buffer || usage.result_type.value_or(type) != type)
    return;
  std::vector<Values> guesses = guesser_.guesses(usage, resolved);
  std::erase_if(guesses, [&](const Values& guess) {
    return goal.guide != nullptr && std::ranges::any_of(usage.settings, [&](int variable) {
             return guess[variable] != goal.guide->variant.values[variable];
           });
  });
  if (guesses.empty()) return;
  const bool is_settled = try_cut(goal, usage, false, guesses, best) == Outcome::settled;
  if (!is_settled && usage.lane_of.back() >= 0 && !goal.tile.digits.empty())
    try_cut(goal, usage, true, guesses, best);
}

Selector::Outcome Selector::try_cut(const Goal& goal, const Usage& usage, bool is_across,
                                    const std::vector<Values>& guesses, Best& best) {
  const int64_t element_bytes = size_of(terms_.type_of(goal.tile.element));
  const int64_t bytes = goal.tile.size() * element_bytes;
  const int digit = is_across ? static_cast<int>(goal.tile.digits.size()) - 1 : 0;
  const int64_t codes = usage.is_packed.back() ? 2 : 1;
  const Values zeros(usage.instruction->port_count());
  const int64_t most = goal.tile.digits.empty() ? 1 : goal.tile.digits[digit];
  int64_t fewest = is_across ? 2 : 1;
  for (const int64_t pieces : divisors_of(most)) {
    if (pieces < fewest || bytes / pieces % codes != 0) continue;
    std::vector<Values> sizes = market_.repertoire.sizes_for(usage, bytes / pieces / codes);
    if (sizes.empty()) continue;
    const Tile tile = cut(goal.tile, digit, Expr::variable(kPieceVariable, pieces));
    keep_digits(usage, tile, element_bytes, buffer_of(goal.place).unit_bytes(), sizes);
    if (goal.place.buffer == kMainMemory) keep_rows(usage, tile, sizes);
    Outcome outcome = Outcome::wrong_size;
    for (const Values& values : sizes) {
      const Variant variant{values, pieces, zeros, zeros, zeros, is_across};
      outcome = std::max(outcome, try_sizes(goal, usage, tile, variant, guesses, best));
    }
    // Smaller pieces can only help to reach memory, or to take a stack of matrices one by one.
    if (outcome == Outcome::no_match && !is_across && goal.tile.digits.size() > 2 &&
        pieces < most) {
      fewest = most;
    } else if (outcome == Outcome::no_match || outcome == Outcome::settled) {
      return Outcome::settled;
    }
  }
  return Outcome::wrong_size;
}

std::optional<Place> Selector::place_of(const Usage& usage, size_t port,
                                        const Variant& variant) const {
  const Region& region = usage.shapes[port];
  const Buffer& buffer = market_.repertoire.description().buffers[region.buffer];
  Footprint footprint;
  if (!footprint.locate(region, buffer, buffer.bytes(), variant.values.data()) ||
      std::ranges::count(footprint.runs, 0, &Run::stride) != 0)
    return std::nullopt;
  Place place{region.buffer,
              footprint.offset,
              {},
              (footprint.end + buffer.row_bytes() - 1) / buffer.row_bytes()};
  for (const Run& run : footprint.runs) append(place.runs, run);
  return place;
}

bool Selector::lay_out(const Usage& usage, size_t port, const Tile& operand, Variant& variant,
                       Goal& inner) const {
  const Expr piece = Expr::variable(kPieceVariable, variant.pieces);
  const bool is_result = port == usage.is_tied.size() || usage.is_tied[port];
  std::optional<Place> place = place_of(usage, port, variant);
  if (!place) return false;
  const Buffer& buffer = buffer_of(*place);
  if (piece == 0 || (!is_result && !operand.element.depends_on(piece))) {
    inner.place = *place;
    inner.tile = operand;
    if (piece != 0)
      std::erase_if(inner.tile.element.wanted,
                    [&](const Expr& each) { return depends_on(each, piece); });
    return true;
  }
  const int64_t lanes = place->width(buffer).value_or(0) / buffer.unit_bytes();
  const auto allows = [&](int64_t count) {
    return usage.allows_lane(port, count * lanes, variant.values);
  };
  const bool is_across =
      variant.is_across && !operand.digits.empty() &&
      place->repeated(variant.pieces, true, buffer) && allows(1) && allows(variant.pieces - 1) &&
      (operand.is_idle ||
       (is_result &&
        operand.digits.back() * size_of(terms_.type_of(operand.element)) == place->width(buffer)) ||
       continues_rows(terms_, operand, *place, buffer, piece, operand.digits.back()));
  if (!is_across && ((is_result && variant.is_across) || usage.address_of[port] < 0)) return false;
  (is_across ? variant.sideways : variant.advances)[port] = is_across ? lanes : place->rows;
  place = place->repeated(variant.pieces, is_across, buffer);
  if (!place) return false;
  inner.place = *place;
  if (port < usage.is_tied.size()) inner.tile = joined(operand, piece, is_across);
  return true;
}

const Step* Selector::select_part(const Goal& goal, const Usage& usage, size_t port,
                                  const Variant& variant, const Shift* guide, Shift& shift) {
  const Step* best = guide == nullptr || guide->loop < 0 ? select(goal) : nullptr;
  const bool may_stack = market_.repertoire.reorders_on_chip();
  if ((guide != nullptr && guide->loop < 0) || !goal.restraint.may_widen || usage.is_tied[port] ||
      (usage.lane_of[port] < 0 && !may_stack))
    return best;
  const Element element = terms_.resolve(goal.tile.element);
  const Buffer& buffer = buffer_of(goal.place);
  // Selecting adds loops.
  for (int number = 0, end = static_cast<int>(loops_.size());
       element.role == Role::whole && number < end; ++number) {
    const TileLoop loop = loops_[number];
    // A last chunk of one term would be a tile of fewer digits.
    if (!loop.is_chunk || loop.count() == 1 || loop.is_padded || loop.size % loop.tile == 1 ||
        !element.depends_on(loop.variable) || (guide != nullptr && guide->loop != number))
      continue;
    const int64_t bytes = size_of(terms_.type_of(element));
    const int64_t lanes = loop.tile * bytes / buffer.unit_bytes();
    const auto allows = [&](int64_t trips) {
      return usage.allows_lane(port, trips * lanes, variant.values);
    };
    const bool is_across =
        continues_rows(terms_, goal.tile, goal.place, buffer, loop.variable, loop.tile) &&
        loop.tile * bytes % buffer.unit_bytes() == 0 && allows(1) && allows(loop.count() - 1);
    if (guide != nullptr && guide->lanes != (is_across ? lanes : 0)) continue;
    if (!is_across && (!may_stack || loop.is_ragged() || usage.is_restricted(port, variant.values)))
      continue;
    const std::optional<Place> place = is_across ? goal.place.widened(loop.size * bytes, buffer)
                                                 : goal.place.repeated(loop.count(), false, buffer);
    if (!place) continue;
    Goal whole = goal;
    whole.place = *place;
    whole.tile = is_across ? lengthened({goal.tile.digits, element}, loop)
                           : joined(goal.tile, loop.variable, false);
    const Step* step = select(std::move(whole));
    if (step == nullptr || (best != nullptr && !(price_of(*step) < price_of(*best)))) continue;
    best = step;
    shift = {number, is_across ? lanes : 0};
  }
  return best;
}

const std::vector<std::vector<Tile>>& Selector::ways_of(const hlo::Semantics& semantics,
                                                        const Tile& tile) {
  uint64_t hash = mix(tile.element.hash(), std::hash<const void*>()(&semantics));
  for (const int64_t digit : tile.digits) hash = mix(hash, digit);
  for (auto [entry, end] = matched_.equal_range(hash); entry != end; ++entry) {
    if (entry->second.semantics == &semantics && entry->second.tile == tile)
      return entry->second.ways;
  }
  Matched matched{&semantics, tile,
                  semantics.is_verbatim()
                      ? std::vector<std::vector<Tile>>{{tile}}
                      : match(market_.repertoire.pattern(semantics), terms_, tile)};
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
    Goal own;
    if (!lay_out(usage, output, tile, variant, own) || own.place != goal.place)
      return Outcome::wrong_size;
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
  return matches_nothing ? Outcome::no_match : outcome;
}

Selector::Outcome Selector::reach_memory(const Goal& goal, const Tile& tile,
                                         const std::vector<Tile>& operands, Variant& variant,
                                         Step& step) const {
  const Usage& usage = *step.usage;
  MemoryPorts memory(market_, usage, variant, Expr::variable(kPieceVariable, variant.pieces));
  Outcome outcome = Outcome::settled;
  for (size_t port = 0; port < step.accesses.size(); ++port) {
    if (usage.instruction->port(port).buffer != kMainMemory) continue;
    const Access* guide = goal.guide != nullptr ? &*goal.guide->accesses[port] : nullptr;
    if (port < operands.size()) {
      step.accesses[port] = memory.read(port, operands[port], guide);
    } else if (!usage.is_packed[port] || has_half_bytes(terms_, tile.element)) {
      step.accesses[port] = job_.source == job_.root
                                ? memory.write(port, tile, guide)
                                : memory.write_within(port, tile, job_.root, job_.origin, guide);
    }
    if (!step.accesses[port]) return Outcome::wrong_size;
    if (step.accesses[port]->copies > 0 && guide == nullptr) outcome = Outcome::needs_copy;
  }
  const auto can_be_set = [&](int target) {
    return usage.addresses[target] ||
           market_.repertoire.cost_to_set(target, variant.values[target]);
  };
  return usage.admits(variant.values, usage.addresses) &&
                 std::ranges::all_of(usage.registers, can_be_set)
             ? outcome
             : Outcome::wrong_size;
}

Selector::Outcome Selector::try_operands(const Goal& goal, const Usage& usage, const Tile& tile,
                                         const std::vector<Tile>& operands, Variant variant,
                                         Best& best) {
  const Instruction& instruction = *usage.instruction;
  const Element own = terms_.resolve(tile.element);
  const auto is_own = [&](const Tile& operand) {
    const Element element = terms_.resolve(operand.element);
    return element.node == own.node && element.role == own.role;
  };
  const bool is_move =
      std::ranges::any_of(operands, is_own) ||
      (own.role == Role::constant && !std::ranges::all_of(operands, &Tile::is_idle));
  if (is_move && std::ranges::count(best.movers, &usage) == 0) best.movers.push_back(&usage);
  if (is_move ? goal.moves == 0 : !may_compute(own.node, goal.restraint)) return Outcome::settled;

  // Arithmetic can move a tile too, but piece by piece that is a last resort.
  if (is_move && variant.pieces > 1 && usage.result_type && best.step != nullptr &&
      best.price.host + best.price.copies == 0)
    return Outcome::settled;

  Step step{Step::Kind::call, goal.place, &usage};
  step.computes = is_move ? -1 : own.node;
  step.operands.resize(operands.size());
  step.shifts.resize(operands.size());
  step.accesses.resize(operands.size() + 1);
  const Outcome outcome = reach_memory(goal, tile, operands, variant, step);
  if (outcome == Outcome::wrong_size) return Outcome::needs_copy;

  Goal inner = goal;
  inner.moves = is_move ? goal.moves - 1 : kMostMoves;
  double bytes = 0;
  for (size_t port = 0; port < operands.size(); ++port) {
    const Tile& operand = operands[port];
    bytes += static_cast<double>(operand.size() * size_of(terms_.type_of(operand.element)));
    if (step.accesses[port]) continue;
    if (!lay_out(usage, port, operand, variant, inner)) return Outcome::needs_copy;
    if (variant.pieces > 1 && !usage.is_tied[port] && inner.place.buffer == goal.place.buffer &&
        inner.place.rows + goal.place.rows > buffer_of(goal.place).dimensions[0]) {
      lacked_room_ = true;
      return Outcome::settled;
    }
    if (operand.is_idle) inner.tile.element.accumulator = static_cast<int>(port);
    inner.guide = goal.guide != nullptr ? goal.guide->operands[port] : nullptr;
    if (is_move && inner.place == goal.place && operand == tile) return Outcome::settled;
    inner.replaces_carry = goal.replaces_carry && usage.is_tied[port];
    step.operands[port] =
        select_part(inner, usage, port, variant,
                    goal.guide != nullptr ? &goal.guide->shifts[port] : nullptr, step.shifts[port]);
    if (step.operands[port] == nullptr ||
        (goal.replaces_carry && instruction.overlaps[port].is_apart && !usage.is_tied[port] &&
         step.operands[port]->kind == Step::Kind::carry))
      return Outcome::settled;
    const Shift& shift = step.shifts[port];
    variant.descents[port] = shift.loop >= 0 && shift.lanes == 0 ? inner.place.rows : 0;
    step.depth = std::max(step.depth, step.operands[port]->depth);
  }
  if (has_clashing_operands(step) || (goal.replaces_carry && loses_carry(step)))
    return Outcome::settled;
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
