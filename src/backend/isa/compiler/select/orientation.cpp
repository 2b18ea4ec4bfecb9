#include "backend/isa/compiler/select/orientation.h"

#include <algorithm>
#include <optional>

namespace sessile::isa {
namespace {

using Kind = Formula::Kind;

/// In units.
int64_t pitch_of(const Buffer& buffer, size_t dimension) {
  int64_t pitch = 1;
  while (++dimension < buffer.dimensions.size()) pitch *= buffer.dimensions[dimension];
  return pitch;
}

/// One step along an axis of a region, as so many along a dimension of its buffer.
struct Move {
  size_t dimension = 0;
  int64_t steps = 1;
};

std::optional<std::vector<Move>> moves_of(const Region& region, const Buffer& buffer) {
  std::vector<Move> moves;
  for (size_t axis = 0; axis < region.lengths.size(); ++axis) {
    Move& move = moves.emplace_back(Move{axis});
    if (region.strides.empty()) continue;
    if (region.strides[axis].variables().any()) return std::nullopt;
    const int64_t stride = region.strides[axis](nullptr);
    move.dimension = 0;
    while (stride < pitch_of(buffer, move.dimension) &&
           move.dimension + 1 < buffer.dimensions.size())
      ++move.dimension;
    move.steps = stride / pitch_of(buffer, move.dimension);
    if (stride < 0 || stride % pitch_of(buffer, move.dimension) != 0) return std::nullopt;
  }
  return moves;
}

template <typename Visitor>
void visit_regions(Description& description, int buffer, const Visitor& visitor) {
  for (Instruction& instruction : description.instructions) {
    for (std::vector<Region>* regions : {&instruction.inputs, &instruction.outputs}) {
      for (Region& region : *regions) {
        if (region.buffer == buffer) visitor(instruction, region);
      }
    }
  }
}

/// The one in which most regions can be moved, or the first if the buffer cannot be turned.
size_t addressed_dimension(Description& description, int number) {
  const Buffer& buffer = description.buffers[number];
  std::vector<int> counts(buffer.dimensions.size());
  bool can_turn = true;
  visit_regions(description, number, [&](const Instruction&, const Region& region) {
    can_turn = can_turn && moves_of(region, buffer);
    Variables sizes;
    for (const Formula& length : region.lengths) sizes |= length.variables();
    for (size_t dimension = 0; dimension < counts.size(); ++dimension)
      counts[dimension] += (region.starts[dimension].variables() & ~sizes).any() ? 1 : 0;
  });
  return can_turn ? std::ranges::max_element(counts) - counts.begin() : 0;
}

void turn(Description& description, int number, size_t first) {
  const auto to_front = [&](auto& list) {
    const auto moved = list.begin() + static_cast<int64_t>(first);
    std::rotate(list.begin(), moved, moved + 1);
  };
  const Buffer before = description.buffers[number];
  Buffer& after = description.buffers[number];
  to_front(after.dimensions);
  visit_regions(description, number, [&](Instruction& instruction, Region& region) {
    const std::vector<Move> moves = moves_of(region, before).value_or(std::vector<Move>());
    std::vector<Formula> lasts = region.starts;
    region.strides.clear();
    for (const auto& [dimension, steps] : moves) {
      const Formula gaps(Kind::subtract, region.lengths[region.strides.size()], 1);
      lasts[dimension] = {Kind::add, lasts[dimension], {Kind::multiply, gaps, steps}};
      const size_t place = dimension == first ? 0 : dimension + (dimension < first ? 1 : 0);
      region.strides.emplace_back(steps * pitch_of(after, place));
    }
    // Strides could run on into the next row, which is no longer the same place.
    for (size_t dimension = 0; dimension < lasts.size(); ++dimension) {
      if (dimension != first)
        instruction.constraints.push_back(
            {{Kind::less, lasts[dimension], before.dimensions[dimension]}, ""});
    }
    to_front(region.starts);
  });
}

}  // namespace

void put_addresses_first(Description& description) {
  for (int number = kMainMemory + 1; number < std::ssize(description.buffers); ++number) {
    if (const size_t first = addressed_dimension(description, number); first != 0)
      turn(description, number, first);
  }
}

}  // namespace sessile::isa
