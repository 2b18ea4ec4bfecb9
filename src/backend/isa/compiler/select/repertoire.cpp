#include "backend/isa/compiler/select/repertoire.h"

#include <algorithm>

#include "backend/isa/compiler/select/orientation.h"
#include "backend/isa/compiler/select/tiles.h"
#include "base/error.h"
#include "ops/value.h"

namespace sessile::isa {
namespace {

constexpr int64_t kLargestSize = 4096;
constexpr int kMostTriedSemantics = 200;
constexpr int64_t kMostTriedSizes = 200'000;

/// The instruction is well formed, but beyond the compiler.
struct Unusable {
  std::string reason;
};

Variables variables_of(const std::vector<Formula>& formulas) {
  Variables all;
  for (const Formula& formula : formulas) all |= formula.variables();
  return all;
}

std::vector<int> listed(const Variables& variables) {
  std::vector<int> list;
  for (int number = 0; number < kMostVariables; ++number) {
    if (variables[number]) list.push_back(number);
  }
  return list;
}

Variables set_of(const std::vector<int>& list) {
  Variables variables;
  for (const int number : list) variables.set(number);
  return variables;
}

/// A formula may divide by zero for values that were only being tried.
std::optional<int64_t> attempt(const Formula& formula, const Values& values) {
  try {
    return formula(values.data());
  } catch (const Error&) {
    return std::nullopt;
  }
}

/// Whether the lengths that are known by now are positive and fit their buffers.
bool has_room(const Description& description, const Usage& usage, const Values& values,
              const Variables& unknown) {
  for (const Region& region : usage.shapes) {
    const Buffer& buffer = description.buffers[region.buffer];
    for (size_t axis = 0; axis < region.lengths.size(); ++axis) {
      if ((region.lengths[axis].variables() & unknown).any()) continue;
      const int64_t length = attempt(region.lengths[axis], values).value_or(0);
      if (length < 1 ||
          length > (region.strides.empty() ? buffer.dimensions[axis] : buffer.bytes()))
        return false;
    }
  }
  return usage.admits(values, unknown);
}

/// Calls `visit` for each choice of candidates that has room, until it gives false.
void enumerate(const Description& description, const Usage& usage, const std::vector<int>& chosen,
               const std::vector<int64_t>& candidates,
               const std::function<bool(const Values&)>& visit) {
  Values values = description.initial_values(*usage.instruction);
  Variables unknown = usage.strides | usage.addresses | set_of(usage.settings) |
                      set_of(usage.output_sizes) | set_of(usage.input_sizes);
  int64_t tried = 0;
  const std::function<bool(size_t)> choose = [&](size_t position) {
    if (position == chosen.size()) return visit(values);
    unknown.reset(chosen[position]);
    for (const int64_t candidate : candidates) {
      values[chosen[position]] = candidate;
      if (++tried > kMostTriedSizes) return false;
      if (has_room(description, usage, values, unknown) && !choose(position + 1)) return false;
    }
    unknown.set(chosen[position]);
    return true;
  };
  choose(0);
}

/// Powers of two, and the numbers that the description mentions, largest first.
std::vector<int64_t> size_candidates(const Description& description,
                                     const Instruction& instruction) {
  std::set<int64_t, std::greater<>> sizes = {0};
  for (int64_t size = 1; size <= kLargestSize; size *= 2) sizes.insert(size);
  for (const Buffer& buffer : description.buffers) {
    sizes.insert(buffer.dimensions.begin(), buffer.dimensions.end());
    sizes.insert(buffer.unit.begin(), buffer.unit.end());
  }
  for (const Constraint& constraint : instruction.constraints) {
    for (const char* next = constraint.text.c_str(); *next != 0; ++next) {
      char* end = nullptr;
      if (std::isdigit(static_cast<unsigned char>(*next)) == 0) continue;
      const int64_t number = std::strtoll(next, &end, 10);
      sizes.insert({number, std::max<int64_t>(number - 1, 0)});
      next = end - 1;
    }
  }
  return {sizes.lower_bound(kLargestSize), sizes.end()};
}

}  // namespace

std::vector<int64_t> divisors_of(int64_t number) {
  std::set<int64_t> divisors;
  for (int64_t divisor = 1; divisor * divisor <= number; ++divisor) {
    if (number % divisor == 0) divisors.insert({divisor, number / divisor});
  }
  return {divisors.begin(), divisors.end()};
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

Repertoire::Repertoire(const Description& description) : description_(description) {
  put_addresses_first(description_);
  for (int number = 0; number < std::ssize(description.instructions); ++number) {
    const Instruction& instruction = description.instructions[number];
    for (const Update& update : instruction.updates) changing_.set(update.target);
    if (instruction.port_count() == 0 && !instruction.updates.empty()) setters_.push_back(number);
  }
  for (int number = 0; number < std::ssize(description.instructions); ++number) {
    if (description.instructions[number].port_count() == 0) continue;
    try {
      Usage usage = classify(number);
      explore(usage);
      usages_.push_back(std::move(usage));
    } catch (const Unusable& unusable) {
      unused_[description.instructions[number].name] = unusable.reason;
    }
  }
}

Usage Repertoire::classify(int number) const {
  const Instruction& instruction = description_.instructions[number];
  if (instruction.outputs.size() != 1) throw Unusable{"it does not have exactly one output"};
  Variables free = changing_;
  for (size_t position = 0; position < instruction.attributes.size(); ++position)
    free.set(description_.register_count() + position);
  Usage usage{&instruction, number};
  Variables sizes;
  for (size_t port = 0; port < instruction.port_count(); ++port) {
    const Region& region = instruction.port(port);
    sizes |= variables_of(region.lengths) & free;
    usage.strides |= variables_of(region.strides) & free;
    usage.addresses |= variables_of(region.starts) & free;
    usage.shapes.push_back(region);
    usage.shapes.back().starts[0] = 0;
  }
  Variables settings = variables_of(instruction.holes) & free & ~sizes;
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
  usage.addresses = moving;
  for (const Constraint& constraint : instruction.constraints)
    settings |= constraint.holds.variables() & free & ~relied_on;
  const Variables output_sizes = variables_of(instruction.outputs[0].lengths) & free;
  usage.output_sizes = listed(output_sizes);
  usage.input_sizes = listed(sizes & ~output_sizes);
  usage.settings = listed(settings);
  usage.registers = listed((relied_on | settings) & changing_);
  for (const int target : usage.registers) {
    const auto sets = [&](int setter) {
      return std::ranges::count(description_.instructions[setter].updates, target, &Update::target);
    };
    if (std::ranges::none_of(setters_, sets)) {
      throw Unusable{fmt::format("no instruction without regions sets the register '{}'",
                                 description_.registers[target])};
    }
  }
  const Values zeros = description_.initial_values(instruction);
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
  return usage;
}

// Looks for the largest sizes with which the instruction is valid.
void Repertoire::explore(Usage& usage) {
  std::vector<int> sizes = usage.output_sizes;
  std::ranges::copy(usage.input_sizes, std::back_inserter(sizes));
  std::vector<Values> largest;
  std::string fault;
  int tried = 0;
  const auto visit = [&](Values values) {
    const auto covers = [&](const Values& other) {
      return std::ranges::all_of(sizes, [&](int size) { return values[size] <= other[size]; });
    };
    if (std::ranges::any_of(largest, covers) || !pack_densely(usage, values)) return true;
    for (const int64_t setting : {1, 0, 2}) {
      for (const int variable : usage.settings) values[variable] = setting;
      try {
        learn(usage, description_.semantics(usage.number, values.data()), values);
        largest.push_back(values);
      } catch (const Error& error) {
        if (fault.empty())
          fault = fmt::format("as {}: {}", description_.call_text(usage.number, values.data()),
                              error.what());
      }
      if (usage.settings.empty()) break;
    }
    return ++tried < kMostTriedSemantics;
  };
  enumerate(description_, usage, sizes, size_candidates(description_, *usage.instruction), visit);
  if (!largest.empty()) {
    usage.sample = largest[0];
    return find_rigid_sizes(usage, sizes);
  }
  if (fault.empty() || tried == kMostTriedSemantics)
    throw Unusable{"no sizes were found that meet its constraints and fit its buffers"};
  fail("{}, {}", usage.instruction->title(), fault);
}

void Repertoire::find_rigid_sizes(const Usage& usage, const std::vector<int>& sizes) {
  const auto extents_at = [&](const Values& values) {
    std::multiset<int64_t> extents;
    try {
      if (!has_room(description_, usage, values,
                    usage.strides | usage.addresses | set_of(usage.settings)))
        return extents;
      const graph::Graph& graph = description_.semantics(usage.number, values.data()).graph;
      for (NodeId id = 0; id < graph.size(); ++id) {
        const Shape& shape = graph[id].type.shape;
        for (const Expr& size : shape) extents.insert(size.offset());
        if (graph[id].as<graph::Reduce>() != nullptr)
          extents.insert(
              element_count(ops::part(graph[graph[id].inputs[0]].type.shape, std::ssize(shape)))
                  .offset());
      }
    } catch (const Error&) {
    }
    return extents;
  };
  // A size that is still there when all that can change are odd and small is fixed.
  constexpr int64_t kOdd = 3;
  Values small = usage.sample;
  for (const int size : sizes) small[size] = std::min(small[size], kOdd);
  std::multiset<int64_t> fixed = extents_at(small);
  if (fixed.empty()) fixed = extents_at(usage.sample);
  for (const int64_t extent : extents_at(usage.sample)) {
    if (!fixed.contains(extent)) continue;
    // Bytes may be those of wider elements.
    for (const int64_t width : {1, 2, 4, 8}) rigid_sizes_.insert(extent / width);
  }
}

void Repertoire::learn(Usage& usage, const hlo::Semantics& semantics, const Values& values) {
  if (semantics.is_verbatim()) {
    const Region& region = usage.shapes[usage.output_buffer() == kMainMemory ? 0 : 1];
    const graph::TensorType& type = semantics.outputs[0];
    const int64_t rows = region.buffer == kMainMemory ? 1 : region.lengths[0](values.data());
    copied_rows_and_bytes_.emplace(
        rows, element_count(type.shape).offset() * size_of(type.element) / rows);
    return;
  }
  const graph::Graph& graph = semantics.graph;
  const graph::TensorType& result = graph[graph.outputs()[0].node].type;
  std::vector<int64_t> shape = ops::fixed_sizes(result.shape).value_or(Values());
  std::erase(shape, 1);
  shapes_.insert(shape);
  if (only_moves(graph)) return;
  usage.result_type = result.element;
  result_types_.insert(result.element);
  const Terms& terms = pattern(semantics);
  for (NodeId id = 0; id < graph.size(); ++id) {
    const graph::Node& node = graph[id];
    if (const auto* map = node.as<graph::Map>()) operations_.insert(map->operation);
    const auto* reduce = node.as<graph::Reduce>();
    if (reduce == nullptr) continue;
    operations_.insert(reduce->operation);
    const Shape& terms_shape = graph[node.inputs[0]].type.shape;
    chunk_sizes_.insert(
        element_count(ops::part(terms_shape, std::ssize(node.type.shape))).offset());
    if (!is_product(graph, node)) continue;
    const auto narrowest = [&](size_t side) {
      Element factor =
          terms.resolve({graph[node.inputs[0]].inputs[side], axis_variables(terms_shape)});
      const std::vector<Form> forms = terms.open(factor, kFirstReducedVariable);
      const bool is_cast = !forms.empty() && forms.back().kind == Form::Kind::clamp;
      return terms.type_of(is_cast ? forms.back().operands[0] : factor);
    };
    factors_.emplace(narrowest(0), narrowest(1));
  }
}

const hlo::Semantics* Repertoire::semantics(const Usage& usage, const Values& values) const {
  if (!has_room(description_, usage, values, usage.strides | usage.addresses)) return nullptr;
  try {
    return &description_.semantics(usage.number, values.data());
  } catch (const Error&) {
    return nullptr;
  }
}

const Terms& Repertoire::pattern(const hlo::Semantics& semantics) const {
  return patterns_.try_emplace(&semantics, semantics.graph).first->second;
}

const std::vector<Values>& Repertoire::sizes_for(const Usage& usage, int64_t bytes) const {
  const auto [entry, is_new] = sizes_.try_emplace({usage.number, bytes});
  std::vector<Values>& found = entry->second;
  if (!is_new) return found;
  // A length may count from zero, or in fractions of a unit.
  std::set<int64_t> candidates;
  for (const int64_t divisor : divisors_of(bytes))
    candidates.insert({divisor - 1, divisor, 2 * divisor, 4 * divisor, 8 * divisor});
  const Region& output = usage.instruction->outputs[0];
  const auto visit = [&](const Values& values) {
    auto written = static_cast<double>(description_.buffers[output.buffer].unit_bytes());
    for (const Formula& length : output.lengths)
      written *= static_cast<double>(attempt(length, values).value_or(0));
    if (written == static_cast<double>(bytes)) found.push_back(values);
    return true;
  };
  enumerate(description_, usage, usage.output_sizes, {candidates.begin(), candidates.end()}, visit);
  return found;
}

bool Repertoire::pack_densely(const Usage& usage, Values& values) const {
  for (const Region& region : usage.shapes) {
    if (region.buffer == kMainMemory) continue;
    const Buffer& buffer = description_.buffers[region.buffer];
    int64_t dense = 1;
    for (size_t axis = region.strides.size(); axis-- > 0;) {
      if (axis == 0) dense = std::max(dense, buffer.row_bytes() / buffer.unit_bytes());
      const std::vector<int> own = listed(region.strides[axis].variables() & usage.strides);
      if (!own.empty()) {
        const std::optional<int64_t> value = solve(region.strides[axis], own.back(), dense, values);
        if (!value) return false;
        values[own.back()] = *value;
      }
      dense *= attempt(region.lengths[axis], values).value_or(1);
    }
  }
  return true;
}

std::optional<int64_t> Repertoire::cost_to_set(int target, int64_t value) const {
  const auto [entry, is_new] = setting_costs_.try_emplace({target, value});
  std::optional<int64_t>& least = entry->second;
  for (size_t position = 0; is_new && position < setters_.size(); ++position) {
    const Instruction& setter = description_.instructions[setters_[position]];
    const auto update = std::ranges::find(setter.updates, target, &Update::target);
    if (update == setter.updates.end()) continue;
    Values values = description_.initial_values(setter);
    Variables unknown = ~Variables();
    const std::vector<int> own = listed(update->value.variables());
    // Its other registers would make the result depend on what ran before.
    if (own.size() > 1 || (!own.empty() && own[0] < description_.register_count())) continue;
    if (!own.empty()) {
      values[own[0]] = solve(update->value, own[0], value, values).value_or(0);
      unknown.reset(own[0]);
    }
    if (attempt(update->value, values) != value || !Usage{&setter}.admits(values, unknown))
      continue;
    least = std::min(least.value_or(INT64_MAX), attempt(setter.cost, values).value_or(0));
  }
  return least;
}

std::vector<std::vector<int64_t>> Repertoire::tile_shapes(ElementType type) const {
  std::set<std::vector<int64_t>, std::greater<>> shapes(shapes_.begin(), shapes_.end());
  for (const auto& [rows, bytes] : copied_rows_and_bytes_) {
    std::vector<int64_t> shape = {rows, std::max<int64_t>(bytes / size_of(type), 1)};
    std::erase(shape, 1);
    shapes.insert(shape);
  }
  return {shapes.begin(), shapes.end()};
}

}  // namespace sessile::isa
