#include "backend/isa/compiler/select/repertoire.h"

#include <algorithm>

#include "backend/isa/compiler/select/matching.h"
#include "backend/isa/compiler/select/orientation.h"
#include "base/error.h"
#include "graph/copy.h"
#include "ops/value.h"

namespace sessile::isa {
namespace {

constexpr int64_t kLargestSize = 4096;
constexpr int kMostTriedSemantics = 200;
constexpr int64_t kMostTriedSizes = 200'000;

Variables set_of(const std::vector<int>& list) {
  Variables variables;
  for (const int number : list) variables.set(number);
  return variables;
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

/// A few plain values, and each behaviour that a flag chooses.
std::vector<Values> settings_to_try(const Usage& usage, Values values) {
  if (usage.settings.empty()) return {values};
  std::vector<Values> all;
  for (const int64_t setting : {1, 0, 2}) {
    for (const int variable : usage.settings) values[variable] = setting;
    all.push_back(values);
  }
  for (const int variable : usage.settings) {
    for (const int64_t flag : flag_values(usage, variable, all[0]))
      all.emplace_back(Values(all[0]))[variable] = flag;
  }
  return all;
}

}  // namespace

std::vector<int64_t> divisors_of(int64_t number) {
  std::set<int64_t> divisors;
  for (int64_t divisor = 1; divisor * divisor <= number; ++divisor) {
    if (number % divisor == 0) divisors.insert({divisor, number / divisor});
  }
  return {divisors.begin(), divisors.end()};
}

std::vector<int64_t> flag_values(const Usage& usage, int variable, Values values) {
  constexpr int64_t kMostFlags = 32;
  Variables unknown = ~Variables();
  unknown.reset(variable);
  std::map<Values, int64_t> by_text;
  for (int64_t value = 0; value <= kMostFlags; ++value) {
    values[variable] = value;
    if (!usage.admits(values, unknown)) continue;
    Values holes;
    for (const Formula& hole : usage.instruction->semantics.holes)
      holes.push_back(attempt(hole, values).value_or(0));
    if (by_text.try_emplace(holes, value).second && value == kMostFlags) return {};
  }
  std::vector<int64_t> flags;
  for (const auto& [holes, value] : by_text) flags.push_back(value);
  return flags;
}

Repertoire::Repertoire(const Description& description) : description_(description) {
  put_addresses_first(description_);
  Variables changing;
  Variables settable;
  for (int number = 0; number < std::ssize(description.instructions); ++number) {
    Instruction& instruction = description_.instructions[number];
    if (!instruction.ideal.pieces.empty()) instruction.semantics = instruction.ideal;
    for (const Update& update : instruction.updates) {
      changing.set(update.target);
      if (instruction.port_count() == 0) settable.set(update.target);
    }
    if (instruction.port_count() == 0 && !instruction.updates.empty()) setters_.push_back(number);
  }
  for (int number = 0; number < std::ssize(description.instructions); ++number)
    add_usages(number, changing, settable);
}

void Repertoire::add_usages(int number, const Variables& changing, const Variables& settable) {
  const Instruction& whole = description_.instructions[number];
  for (size_t output = 0; output < whole.outputs.size(); ++output) {
    try {
      const Instruction& instruction =
          whole.outputs.size() == 1 ? whole
                                    : projections_.emplace_back(with_one_output(whole, output));
      Usage usage = classify(description_, instruction, changing, settable);
      usage.number = number;
      usage.result = output;
      usage.later_outputs = static_cast<int>(whole.outputs.size() - 1 - output);
      explore(usage);
      for (size_t port = 0; port < instruction.port_count(); ++port) {
        const Region& region = instruction.port(port);
        has_strides_ = has_strides_ || (region.buffer == kMainMemory && !region.strides.empty());
        if (usage.lane_of[port] >= 0)
          most_lanes_ = std::max(most_lanes_, description_.buffers[region.buffer].dimensions[1]);
      }
      usages_.push_back(std::move(usage));
    } catch (const Unusable& unusable) {
      unused_[whole.name] = unusable.reason;
    }
  }
}

bool Repertoire::holds_codes() const {
  return std::ranges::any_of(description_.buffers,
                             [](const Buffer& each) { return each.small != nullptr; });
}

const hlo::Semantics& Repertoire::checked_semantics(const Usage& usage,
                                                    const Values& values) const {
  const hlo::Semantics& whole = description_.semantics(usage.number, values.data());
  if (whole.outputs.size() == 1) return whole;
  const auto [entry, is_new] = projected_.try_emplace({&whole, usage.result});
  hlo::Semantics& own = entry->second;
  if (!is_new) return own;
  const graph::Graph& graph = whole.graph;
  std::vector<NodeId> arguments;
  for (const NodeId id : graph.parameters())
    arguments.push_back(
        own.graph.parameter(graph[id].as<graph::Parameter>()->name, graph[id].type));
  own.inputs = whole.inputs;
  own.outputs = {whole.outputs[usage.result]};
  own.has_halves = whole.has_halves;
  const auto chosen =
      own.has_halves.begin() + static_cast<int64_t>(whole.inputs.size() + usage.result);
  std::rotate(chosen, chosen + 1, own.has_halves.end());
  for (size_t other = 0; other < whole.outputs.size(); ++other) {
    if (other == usage.result) continue;
    own.graph.parameter(graph.outputs()[other].name, graph[graph.outputs()[other].node].type);
    own.inputs.push_back(whole.outputs[other]);
  }
  own.graph.output("result",
                   copy_into(own.graph, graph, arguments)[graph.outputs()[usage.result].node]);
  return own;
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
    for (const Values& setting : settings_to_try(usage, values)) {
      values = setting;
      try {
        learn(usage, checked_semantics(usage, values), values);
        largest.push_back(values);
      } catch (const Error& error) {
        if (fault.empty())
          fault = fmt::format("as {}: {}", description_.call_text(usage.number, values.data()),
                              error.what());
      }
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
      const graph::Graph& graph = checked_semantics(usage, values).graph;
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
  usage.is_packed.clear();
  for (const bool has_halves : semantics.has_halves) {
    const int buffer = usage.instruction->port(usage.is_packed.size()).buffer;
    usage.is_packed.push_back(has_halves && !description_.buffers[buffer].holds_halves());
    if (usage.is_packed.back() && buffer != kMainMemory)
      throw Unusable{"it takes 4-bit codes from a buffer of bytes"};
  }
  if (semantics.is_verbatim()) {
    const Region& region = usage.shapes[usage.output_buffer() == kMainMemory ? 0 : 1];
    const graph::TensorType& type = semantics.graph[semantics.graph.outputs()[0].node].type;
    const int64_t rows = region.buffer == kMainMemory ? 1 : region.lengths[0](values.data());
    copied_rows_and_bytes_.emplace(
        rows, element_count(type.shape).offset() * size_of(type.element) / rows);
    return;
  }
  const graph::Graph& graph = semantics.graph;
  const graph::TensorType& result = graph[graph.outputs()[0].node].type;
  std::vector<int64_t> shape = ops::fixed_sizes(result.shape).value_or(Values());
  std::erase(shape, 1);
  // The axes of a permutation of lines are not those of any tile.
  if (!only_moves(graph) || shape.size() <= 2) shapes_.insert(shape);
  if (only_moves(graph)) {
    reorders_ = reorders_ || (!usage.instruction->inputs.empty() &&
                              std::ranges::count(usage.shapes, kMainMemory, &Region::buffer) == 0);
    return;
  }
  usage.result_type = result.element;
  result_types_.insert(result.element);
  std::vector<int> depths(graph.size());
  std::set<NodeId> contracted;
  for (NodeId id = graph.size(); id-- > 0;) {
    const graph::Node& node = graph[id];
    for (const NodeId input : node.inputs)
      depths[input] =
          std::max(depths[input], depths[id] + (node.as<graph::View>() != nullptr ? 0 : 1));
    deepest_pattern_ = std::max(deepest_pattern_, depths[id]);
    if (is_product(graph, node)) contracted.insert(node.inputs[0]);
    if (node.as<graph::Reduce>() != nullptr) learn_reduction(usage, semantics, node);
    if (const auto* map = node.as<graph::Map>()) {
      operations_.insert(map->operation);
      if (!contracted.contains(id)) maps_.emplace(map->operation, node.type.element);
    }
  }
}

void Repertoire::learn_reduction(const Usage& usage, const hlo::Semantics& semantics,
                                 const graph::Node& node) {
  const graph::Graph& graph = semantics.graph;
  operations_.insert(node.as<graph::Reduce>()->operation);
  const Shape& terms_shape = graph[node.inputs[0]].type.shape;
  const Shape reduced = ops::part(terms_shape, std::ssize(node.type.shape));
  chunk_sizes_.insert(element_count(reduced).offset());
  if (usage.input_sizes.size() > 1 || (reduced.size() > 1 && node.type.shape.size() > 2)) {
    window_chunks_.insert(reduced[0].offset());
    // A window's input is larger than its result, and has limits of its own.
    std::vector<int64_t> shape =
        ops::fixed_sizes(graph[graph.outputs()[0].node].type.shape).value_or(Values());
    std::erase(shape, 1);
    for (int64_t side = 32; side >= 4 && shape.size() > 1; side /= 2) {
      for (int64_t& size : std::span(shape).first(shape.size() - 1)) size = std::min(size, side);
      shapes_.insert(shape);
    }
  }
  if (!is_product(graph, node)) return;
  const Terms& terms = pattern(semantics);
  const auto narrowest = [&](size_t side) {
    Element factor =
        terms.resolve({graph[node.inputs[0]].inputs[side], axis_variables(terms_shape)});
    const std::vector<Form> forms = terms.open(factor, kFirstReducedVariable);
    const bool is_cast = !forms.empty() && forms.back().kind == Form::Kind::clamp;
    return terms.type_of(is_cast ? forms.back().operands[0] : factor);
  };
  factors_.emplace(narrowest(0), narrowest(1));
}

const hlo::Semantics* Repertoire::semantics(const Usage& usage, const Values& values) const {
  const auto [entry, is_new] = semantics_[&usage].try_emplace(values, nullptr);
  if (!is_new || !has_room(description_, usage, values, usage.strides | usage.addresses))
    return entry->second;
  try {
    return entry->second = &checked_semantics(usage, values);
  } catch (const Error&) {
    return nullptr;
  }
}

const Terms& Repertoire::pattern(const hlo::Semantics& semantics) const {
  return patterns_.try_emplace(&semantics, semantics.graph).first->second;
}

const std::vector<Values>& Repertoire::sizes_for(const Usage& usage, int64_t bytes) const {
  const auto [entry, is_new] = sizes_.try_emplace({&usage, bytes});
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
    // Long rows make few transfers, and can be cut into tiles on chip.
    for (int64_t lines = 2; reorders_on_chip() && shape.size() == 2 && lines <= shape[0] / 8;
         lines *= 2)
      shapes.insert({shape[0] / lines, shape[1] * lines});
  }
  return {shapes.begin(), shapes.end()};
}

}  // namespace sessile::isa
