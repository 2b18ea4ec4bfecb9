#include "backend/isa/compiler/select/usage.h"

#include <algorithm>

#include "base/error.h"

namespace sessile::isa {
namespace {

Variables variables_of(const std::vector<Formula>& formulas) {
  Variables all;
  for (const Formula& formula : formulas) all |= formula.variables();
  return all;
}

/// A second start can move if it has a variable that only the same tile's other ports share.
void find_lanes(Usage& usage, const Variables& candidates) {
  const Instruction& instruction = *usage.instruction;
  const size_t output = instruction.inputs.size();
  for (size_t port = 0; port <= output; ++port) {
    const Region& region = instruction.port(port);
    const std::vector<int> own = region.starts.size() == 2 && region.strides.empty()
                                     ? listed(region.starts[1].variables() & candidates)
                                     : std::vector<int>();
    usage.lane_of.push_back(own.size() == 1 ? own[0] : -1);
  }
  const std::vector<int> all = usage.lane_of;
  const auto is_result = [&](size_t port) { return port == output || usage.is_tied[port]; };
  for (size_t port = 0; port <= output; ++port) {
    for (size_t other = 0; other <= output; ++other) {
      const bool is_same_tile = port == other || (is_result(port) && is_result(other));
      if (is_same_tile ? all[port] != all[other] : all[port] == all[other])
        usage.lane_of[port] = -1;
    }
  }
}

}  // namespace

std::vector<int> listed(const Variables& variables) {
  std::vector<int> list;
  for (int number = 0; number < kMostVariables; ++number) {
    if (variables[number]) list.push_back(number);
  }
  return list;
}

std::optional<int64_t> attempt(const Formula& formula, const Values& values) {
  try {
    return formula(values.data());
  } catch (const Error&) {
    return std::nullopt;
  }
}

std::optional<int64_t> solve(const Formula& formula, int variable, int64_t target, Values values) {
  const auto at = [&](int64_t value) {
    values[variable] = value;
    return attempt(formula, values);
  };
  const std::optional<int64_t> base = at(0);
  const std::optional<int64_t> next = at(1);
  if (!base || !next) return std::nullopt;
  const int64_t value = *next == *base ? 0 : (target - *base) / (*next - *base);
  return at(value) == target ? std::optional(value) : std::nullopt;
}

bool Usage::admits(const Values& values, const Variables& unknown) const {
  return std::ranges::all_of(instruction->constraints, [&](const Constraint& constraint) {
    return (constraint.holds.variables() & unknown).any() ||
           attempt(constraint.holds, values).value_or(0) != 0;
  });
}

bool Usage::point(size_t port, int64_t start, Values& values) const {
  const Formula& formula = instruction->port(port).starts[0];
  if (address_of[port] < 0) return attempt(formula, values) == start;
  const std::optional<int64_t> value = solve(formula, address_of[port], start, values);
  values[address_of[port]] = value.value_or(0);
  return value && *value >= 0;
}

bool Usage::is_restricted(size_t port, Values values) const {
  const int variable = address_of[port];
  return variable < 0 || std::ranges::count(address_of, variable) > 1 || !point(port, 0, values) ||
         !point(port, 1, values) ||
         std::ranges::any_of(instruction->constraints, [&](const Constraint& constraint) {
           return constraint.holds.variables().test(variable);
         });
}

bool Usage::allows_lane(size_t port, int64_t lane, Values values) const {
  if (lane == 0) return true;
  if (lane_of[port] < 0) return false;
  const Formula& start = instruction->port(port).starts[1];
  const std::optional<int64_t> first = attempt(start, values);
  const auto value = first ? solve(start, lane_of[port], *first + lane, values) : std::nullopt;
  values[lane_of[port]] = value.value_or(0);
  // The rows are not known yet, so no constraint may tie the two.
  return value && admits(values, addresses) &&
         std::ranges::none_of(instruction->constraints, [&](const Constraint& constraint) {
           const Variables variables = constraint.holds.variables();
           return variables[lane_of[port]] && (variables & addresses).any();
         });
}

Instruction with_one_output(const Instruction& instruction, size_t output) {
  Instruction result = instruction;
  result.outputs = {instruction.outputs[output]};
  for (size_t other = 0; other < instruction.outputs.size(); ++other) {
    const Region& region = instruction.outputs[other];
    if (other == output) continue;
    const auto is_same_place = [&](const Region& input) {
      return (input.starts[0].variables() & region.starts[0].variables()).any();
    };
    if (region.buffer == kMainMemory) throw Unusable{"it writes main memory beside another output"};
    if (std::ranges::any_of(instruction.inputs, is_same_place) ||
        (other == 0 && std::ranges::any_of(instruction.overlaps, &Overlap::is_in_place)))
      throw Unusable{"it updates several outputs in place"};
    result.inputs.push_back(region);
  }
  result.overlaps.resize(result.inputs.size());
  for (Overlap& overlap : result.overlaps) overlap.is_apart = !overlap.is_in_place;
  return result;
}

Usage classify(const Description& description, const Instruction& instruction,
               const Variables& changing, const Variables& settable) {
  Variables free = changing;
  for (size_t position = 0; position < instruction.attributes.size(); ++position)
    free.set(description.register_count() + position);
  Usage usage{&instruction};
  Variables sizes;
  for (size_t port = 0; port < instruction.port_count(); ++port) {
    const Region& region = instruction.port(port);
    sizes |= variables_of(region.lengths) & free;
    usage.strides |= variables_of(region.strides) & free;
    usage.addresses |= variables_of(region.starts) & free;
    usage.shapes.push_back(region);
    usage.shapes.back().starts[0] = 0;
  }
  Variables settings = variables_of(instruction.semantics.holes) & free & ~sizes;
  if ((settings & (usage.strides | usage.addresses)).any())
    throw Unusable{"its semantics depend on an address or a stride"};
  usage.strides &= ~sizes;
  usage.addresses &= ~sizes & ~usage.strides;
  Variables moving;
  for (size_t port = 0; port < instruction.port_count(); ++port) {
    const Region& region = instruction.port(port);
    const std::vector<int> own = listed(region.starts[0].variables() & usage.addresses);
    usage.address_of.push_back(own.empty() ? -1 : own.back());
    if (region.buffer == kMainMemory && (own.empty() || moving[own.back()]))
      throw Unusable{"its address in main memory cannot be chosen freely"};
    if (!own.empty()) moving.set(own.back());
  }
  // Any other address stays as it starts.
  const Variables relied_on = sizes | usage.strides | usage.addresses;
  const Variables other_addresses = usage.addresses & ~moving & ~changing;
  usage.addresses = moving;
  for (const Constraint& constraint : instruction.constraints)
    settings |= constraint.holds.variables() & free & ~relied_on;
  const Variables output_sizes = variables_of(instruction.outputs[0].lengths) & free;
  usage.output_sizes = listed(output_sizes);
  usage.input_sizes = listed(sizes & ~output_sizes);
  usage.settings = listed(settings);
  usage.registers = listed((relied_on | settings) & changing);
  for (const int target : usage.registers) {
    if (!settable[target]) {
      throw Unusable{fmt::format("no instruction without regions sets the register '{}'",
                                 description.registers[target])};
    }
  }
  const Values zeros = description.initial_values(instruction);
  for (size_t input = 0; input < instruction.inputs.size(); ++input) {
    const Region& output = instruction.outputs[0];
    usage.is_tied.push_back(
        instruction.overlaps[input].is_in_place ||
        (instruction.inputs[input].buffer == output.buffer &&
         usage.address_of[input] == usage.address_of.back() &&
         attempt(instruction.inputs[input].starts[0], zeros) == attempt(output.starts[0], zeros)));
    if (usage.is_tied.back() && output.buffer == kMainMemory)
      throw Unusable{"it updates main memory in place"};
  }
  find_lanes(usage, other_addresses);
  return usage;
}

}  // namespace sessile::isa
