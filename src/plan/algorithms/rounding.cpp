#include "plan/algorithms/rounding.h"

#include <algorithm>

#include "plan/analysis/access.h"
#include "plan/ir/arithmetic.h"

namespace sessile::plan {
namespace {

constexpr ElementType kType = ElementType::float32;
constexpr double kLargestCode = 127;
/// Below it, the inverse of a scale would overflow.
constexpr double kNegligible = 1e-35;
/// Adding it rounds a small number to a whole one, which lands in the sum's low bits.
constexpr double kRounder = 0x1.8p23;

Scalar number(double value) { return make_number(kType, value); }

/// Where a block has its scale (part 0) or its sum (part 1). `place` is that of one of its codes.
Coordinates in_scales(Coordinates place, int part) {
  place.pop_back();
  place.insert(place.end() - 1, part);
  return place;
}

}  // namespace

Rounder::Copy Rounder::add_copy(const Scalar& value, const Coordinates& place, const Stage& reader,
                                std::vector<Step>& steps) {
  const std::vector<Scalar> loads = loads_of({value});
  const std::string name = loads.empty() ? "" : plan_.buffers[loads[0]->buffer].name;
  const Coordinates block(place.begin(), place.end() - 1);
  Shape shape = extents_of(in_scales(place, 0));
  shape.end()[-2] = 2;
  const BufferId largest = plan_.add({kType, extents_of(block), Storage::workspace, name});
  Copy copy{
      .codes = plan_.add(
          {.type = ElementType::int8, .shape = extents_of(place), .name = name, .code_bits = 8}),
      .scales = plan_.add({kType, shape, Storage::workspace, name})};

  // Each stage needs variables of its own.
  const auto add = [&](Stage stage) {
    Substitution renaming;
    for (const Expr& variable : without_constants(place))
      renaming[number_of(variable)] = fresh_variable(extent_of(variable));
    substitute(stage, renaming);
    stage.variables = substitute(without_constants(stage.variables), renaming);
    if (stage.reduction)
      stage.reduction->variables = substitute(stage.reduction->variables, renaming);
    stage.origins = {reader.origins.empty() ? "rounding"
                                            : "rounding for " + reader.origins.front()};
    steps.emplace_back(Kernel{{}, {std::move(stage)}});
  };
  const Scalar top = make_load(kType, largest, block);
  add({.variables = block,
       .reduction =
           Reduction{Operation::maximum, {place.back()}, apply(Operation::absolute, {value})},
       .stores = {{largest, block, make_reduced(kType)}}});
  const Scalar inverse =
      apply(Operation::divide,
            {number(kLargestCode), apply(Operation::maximum, {top, number(kNegligible)})});
  const Scalar bits =
      make_operation(Operation::bit_cast, ElementType::int32,
                     {apply(Operation::multiply_add, {value, inverse, number(kRounder)})});
  add({.variables = place,
       .stores = {
           {copy.codes, place, make_operation(Operation::cast, ElementType::int8, {bits})}}});
  const Scalar code = make_operation(Operation::cast, ElementType::int32,
                                     {make_load(ElementType::int8, copy.codes, place)});
  add({.variables = block,
       .reduction = Reduction{Operation::add, {place.back()}, code},
       .stores = {
           {copy.scales, in_scales(place, 0),
            apply(Operation::multiply, {apply(Operation::maximum, {top, number(kNegligible)}),
                                        number(1 / kLargestCode)})},
           {copy.scales, in_scales(place, 1),
            make_operation(Operation::cast, kType, {make_reduced(ElementType::int32)})}}});
  return copy;
}

void Rounder::forget(const std::set<BufferId>& buffers) {
  std::erase_if(copies_, [&](const auto& entry) {
    const std::set<BufferId> reads = reads_of(Stage{.stores = {{-1, {}, entry.second.contents}}});
    return std::ranges::any_of(reads, [&](BufferId id) { return buffers.contains(id); });
  });
}

Rounded Rounder::round(const Scalar& operand, const std::vector<Expr>& rows, const Expr& term,
                       const Expr& block, const Expr& within, const Stage& reader,
                       std::vector<Step>& steps) {
  const Expr position = block * extent_of(within) + within;
  const Scalar value = make_choice({extent_of(term) - 1 - position},
                                   substitute(operand, {{number_of(term), position}}), number(0));
  Coordinates place = variables_in(operand, rows);
  place.insert(place.end(), {block, within});
  const Scalar contents = by_position(value, place);
  std::optional<Copy> copy;
  for (auto [entry, end] = copies_.equal_range(contents->hash); entry != end; ++entry) {
    if (are_equal(entry->second.contents, contents) &&
        plan_.buffers[entry->second.codes].shape == extents_of(place))
      copy = entry->second;
  }
  if (!copy) {
    copy = add_copy(value, place, reader, steps);
    copy->contents = contents;
    copies_.emplace(contents->hash, *copy);
  }
  return {make_load(ElementType::int8, copy->codes, place),
          make_load(kType, copy->scales, in_scales(place, 0))};
}

}  // namespace sessile::plan
