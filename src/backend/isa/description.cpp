#include "backend/isa/description.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <numeric>
#include <set>

#include "frontend/hlo/scanner.h"

namespace sessile::isa {
namespace {

/// Names appear in generated C, so they can be nothing but identifiers.
void check_name(const std::string& name, std::string_view what, std::set<std::string>& taken) {
  const auto is_allowed = [](unsigned char sign) { return std::isalnum(sign) != 0 || sign == '_'; };
  if (name.empty() || std::isdigit(static_cast<unsigned char>(name[0])) != 0 ||
      !std::ranges::all_of(name, is_allowed)) {
    fail("the name of {} must be letters, digits and underscores, but is '{}'", what,
         hlo::excerpt(name));
  }
  if (!taken.insert(name).second) fail("'{}' is defined twice as {}", name, what);
}

Buffer make_buffer(const Source::Memory& memory) {
  const auto type = hlo::element_type_named(memory.type);
  if (!type)
    fail("data model '{}': the type '{}' is not supported", memory.name, hlo::excerpt(memory.type));
  if (memory.dimensions.empty()) fail("data model '{}' needs an addressed dimension", memory.name);
  double bytes = size_of(type->stored_element());
  for (const auto* sizes : {&memory.dimensions, &memory.unit}) {
    for (const int64_t size : *sizes) {
      if (size < 1) fail("data model '{}': expected a positive size, found {}", memory.name, size);
      bytes *= static_cast<double>(size);
    }
  }
  if (bytes > kLargestBufferBytes || memory.dimensions.size() + memory.unit.size() > kLargestRank) {
    fail("data model '{}' is above the limit of {} bytes or {} dimensions", memory.name,
         kLargestBufferBytes, kLargestRank);
  }
  return {memory.name, memory.dimensions, memory.unit, type->stored_element(), type->small};
}

std::string filled(const Template& semantics, const Values& holes) {
  std::string text = semantics.pieces[0];
  for (size_t hole = 0; hole < holes.size(); ++hole)
    text += std::to_string(holes[hole]) + semantics.pieces[hole + 1];
  return text;
}

class InstructionReader {
 public:
  InstructionReader(const Description& description, const Source::Operation& source)
      : description_(description), source_(source) {
    for (int number = 0; number < description.register_count(); ++number)
      state_.push_back(Formula::variable(number));
  }

  Instruction run() && {
    Instruction result{source_.name, source_.place, source_.computational};
    try {
      read(result);
    } catch (const Error& error) {
      fail("{}: {}", result.title(), error.what());
    }
    return result;
  }

 private:
  void read(Instruction& result) {
    std::ranges::copy(source_.addressing, std::back_inserter(result.attributes));
    std::set<std::string> names;
    for (const std::string& name : result.attributes) check_name(name, "an attribute", names);
    if (result.attributes.size() + state_.size() > kMostVariables)
      fail("its attributes and the registers are more than the limit of {}", kMostVariables);
    for (const std::string& text : source_.constraints)
      result.constraints.push_back({formula(text), text});
    std::set<int> targets;
    for (const std::string& text : source_.updates) targets.insert(apply_update(text));
    for (const int target : targets) result.updates.push_back({target, state_[target]});
    result.cost = formula(source_.cost);
    for (const auto& access : source_.inputs) result.inputs.push_back(region(access));
    for (const auto& access : source_.outputs) result.outputs.push_back(region(access));
    read_overlaps(result);
    if (source_.semantics.empty() != (result.port_count() == 0))
      fail("expected both regions and semantics, or neither");
    if (!source_.semantics.empty()) result.semantics = read_semantics(source_.semantics);
    if (!source_.ideal.empty()) result.ideal = read_semantics(source_.ideal);
  }

  static int position_in(const std::vector<std::string>& names, std::string_view name) {
    const auto found = std::ranges::find(names, name.substr(3));
    if (found == names.end()) {
      fail("{} is not defined: there {}", hlo::excerpt(name),
           names.empty() ? "is no such name" : fmt::format("are {}", fmt::join(names, ", ")));
    }
    return static_cast<int>(found - names.begin());
  }

  Formula formula(std::string_view text) const {
    return Formula::parse(text, [&](std::string_view name) {
      if (name.starts_with("@s.")) return state_[position_in(description_.registers, name)];
      const int first = description_.register_count();
      if (name.starts_with("@c."))
        return Formula::variable(first + position_in(source_.computational, name));
      if (!name.starts_with("@a.")) fail("expected @c., @a. or @s., found {}", hlo::excerpt(name));
      return Formula::variable(first + static_cast<int>(source_.computational.size()) +
                               position_in(source_.addressing, name));
    });
  }

  int apply_update(std::string_view text) {
    const size_t sign = text.find('=');
    const size_t begin = text.find_first_not_of(" \t");
    if (sign == std::string::npos || !text.substr(begin).starts_with("@s."))
      fail("expected an update such as \"@s.name = 1\", found \"{}\"", hlo::excerpt(text));
    const size_t end = text.find_first_of(" \t=+-*", begin);
    const std::string_view name = text.substr(begin, end - begin);
    const int target = position_in(description_.registers, name);
    const bool is_compound = text.find_first_not_of(" \t", end) != sign;
    state_[target] =
        formula(is_compound ? fmt::format("{}({})", text.substr(0, sign), text.substr(sign + 1))
                            : std::string(text.substr(sign + 1)));
    return target;
  }

  Region region(const Source::Access& access) const {
    const auto buffer = std::ranges::find(description_.buffers, access.buffer, &Buffer::name);
    if (buffer == description_.buffers.end())
      fail("there is no data model '{}'", hlo::excerpt(access.buffer));
    const size_t rank = buffer->dimensions.size();
    const size_t axes = access.strides.empty() ? rank : access.strides.size();
    if (access.starts.size() != rank || access.lengths.size() != axes || axes > kLargestRank) {
      fail("a region of '{}' needs {} starts and {} lengths, but has {} and {}", buffer->name, rank,
           axes, access.starts.size(), access.lengths.size());
    }
    Region result{static_cast<int>(buffer - description_.buffers.begin())};
    for (const std::string& text : access.starts) result.starts.push_back(formula(text));
    for (const std::string& text : access.lengths) result.lengths.push_back(formula(text));
    for (const std::string& text : access.strides) result.strides.push_back(formula(text));
    return result;
  }

  void read_overlaps(Instruction& result) const {
    result.overlaps.resize(result.inputs.size());
    const auto read_flags = [&](const std::vector<bool>& flags, bool Overlap::* field) {
      if (!flags.empty() && (flags.size() != result.inputs.size() || result.outputs.empty()))
        fail("expected an output, and a flag for each of {} inputs", result.inputs.size());
      for (size_t input = 0; input < flags.size(); ++input)
        result.overlaps[input].*field = flags[input];
    };
    read_flags(source_.in_place, &Overlap::is_in_place);
    read_flags(source_.apart, &Overlap::is_apart);
    read_flags(source_.never_partial, &Overlap::is_never_partial);
    for (size_t input = 0; input < result.inputs.size(); ++input) {
      const Overlap& overlap = result.overlaps[input];
      if (overlap.is_in_place &&
          (overlap.is_apart || result.inputs[input].buffer != result.outputs[0].buffer))
        fail("input {} cannot be in place: it is apart from the output", input);
    }
  }

  Template read_semantics(const std::string& text) const {
    Template result;
    std::string_view rest = text;
    int line = 1;
    for (size_t open = 0; (open = rest.find('`')) != std::string::npos;) {
      line += static_cast<int>(std::ranges::count(rest.substr(0, open), '\n'));
      const size_t close = rest.find_first_of("`\n", open + 1);
      try {
        if (close == std::string::npos || rest[close] != '`') fail("a backtick is not closed");
        result.holes.push_back(formula(rest.substr(open + 1, close - open - 1)));
      } catch (const Error& error) {
        fail("semantics, line {}: {}", line, error.what());
      }
      result.pieces.emplace_back(rest.substr(0, open));
      rest.remove_prefix(close + 1);
    }
    result.pieces.emplace_back(rest);
    try {
      hlo::check_semantics(filled(result, Values(result.holes.size(), 1)));
    } catch (const Error& error) {
      if (text.find("<-") != std::string::npos || text.find("@c.") < text.find('`')) {
        fail(
            "semantics, {}; the older dialect with <- and -> is superseded: give the regions to "
            "set_inputs and set_outputs, and put expressions in backticks",
            error.what());
      }
      // A list of elements fits only some sizes, and is judged when the size is known.
      if (std::string_view(error.what()).find("elements along axis") == std::string::npos)
        fail("semantics, {}", error.what());
    }
    return result;
  }

  const Description& description_;
  const Source::Operation& source_;
  /// Each register after the updates that have been read so far.
  std::vector<Formula> state_;
};

/// Bytes may be read as any type.
void check_fit(const hlo::Type& stated, const Region& region, const Buffer& buffer,
               const int64_t* values, std::string_view role, size_t position) {
  hlo::Type held{.element = buffer.type, .small = buffer.small};
  for (const Formula& length : region.lengths) held.shape.push_back(length(values));
  held.shape.insert(held.shape.end(), buffer.unit.begin(), buffer.unit.end());
  const auto sizes = [](const hlo::Type& type) {
    Shape shape(type.shape.begin(), type.shape.end());
    std::erase(shape, Expr(1));
    return shape;
  };
  if (buffer.type == ElementType::uint8 && buffer.small == nullptr
          ? element_count(sizes(held)) * 8 != element_count(sizes(stated)) * stated.bits()
          : held.element != stated.stored_element() || held.small != stated.small ||
                sizes(held) != sizes(stated)) {
    fail("{} {} of the semantics is {}, but its region of '{}' holds {}", role, position,
         to_string(stated), buffer.name, to_string(held));
  }
}

}  // namespace

Rule make_rule(std::string_view before, std::string_view after) {
  const auto read = [](std::string_view text, std::vector<graph::TensorType>& ports) {
    graph::Graph graph = hlo::import_semantics(text).graph;
    for (graph::NodeId id = 0; id < graph.size(); ++id) {
      const graph::Node& node = graph[id];
      if (node.as<graph::Parameter>() != nullptr) {
        ports.push_back(node.type);
      } else if (node.as<graph::Map>() == nullptr && node.as<graph::Constant>() == nullptr) {
        fail("expected only elementwise operations, found {}", node.origin);
      }
      if (!node.type.shape.empty())
        fail("expected only scalars, found the shape {}", to_string(node.type.shape));
    }
    if (graph.outputs().size() != 1) fail("expected one result, found {}", graph.outputs().size());
    ports.push_back(graph[graph.outputs()[0].node].type);
    return graph;
  };
  std::array<std::vector<graph::TensorType>, 2> ports;
  Rule rule{read(before, ports[0]), read(after, ports[1])};
  if (ports[0] != ports[1]) fail("the two formulas must have the same parameters and result");
  if (rule.before[rule.before.outputs()[0].node].as<graph::Map>() == nullptr)
    fail("the exact formula computes nothing");
  return rule;
}

int64_t Buffer::unit_bytes() const {
  return std::accumulate(unit.begin(), unit.end(), int64_t{size_of(type)}, std::multiplies());
}

int64_t Buffer::row_bytes() const {
  return std::accumulate(dimensions.begin() + 1, dimensions.end(), unit_bytes(), std::multiplies());
}

std::string Instruction::title() const {
  return fmt::format("instruction '{}' ({})", hlo::excerpt(name), place);
}

Description::Description(const Source& source)
    : name(source.name), buffers{{"d0", {kLargestBufferBytes}}} {
  std::set<std::string> names = {"d0"};
  for (const Source::Memory& memory : source.memories) {
    check_name(memory.name, "a data model", names);
    buffers.push_back(make_buffer(memory));
  }
  names.clear();
  for (const auto& [register_name, value] : source.registers) {
    check_name(register_name, "a control register", names);
    registers.push_back(register_name);
    initial_state.push_back(value);
  }
  names.clear();
  for (const Source::Operation& operation : source.operations) {
    check_name(operation.name, "an instruction", names);
    instructions.push_back(InstructionReader(*this, operation).run());
    const auto engine = std::ranges::find(engines, operation.engine) - engines.begin();
    instructions.back().engine = static_cast<int>(engine);
    if (engine == std::ssize(engines)) engines.push_back(operation.engine);
  }
  if (engines.size() > kMostEngines)
    fail("there are {} engines, above the limit of {}", engines.size(), kMostEngines);
  for (const auto& [exact, approximate] : source.approximations) {
    try {
      approximations.push_back(make_rule(exact, approximate));
    } catch (const Error& error) {
      fail("approximation {}: {}", approximations.size() + 1, error.what());
    }
  }
}

Values Description::initial_values(const Instruction& instruction) const {
  Values values = initial_state;
  values.resize(values.size() + instruction.attributes.size());
  return values;
}

const hlo::Semantics& Description::semantics(int number, const int64_t* values) const {
  const Instruction& instruction = instructions[number];
  Values holes;
  for (const Formula& hole : instruction.semantics.holes) holes.push_back(hole(values));
  const std::scoped_lock lock(mutex_);
  const auto [entry, is_new] = imported_.try_emplace({number, holes});
  auto& [semantics, fault] = entry->second;
  try {
    if (is_new) semantics = hlo::import_semantics(filled(instruction.semantics, holes));
  } catch (const Error& error) {
    fault = error.what();
  }
  if (!fault.empty()) fail("semantics, {}", fault);
  if (semantics.inputs.size() != instruction.inputs.size() ||
      semantics.outputs.size() != instruction.outputs.size()) {
    fail("the semantics have {} inputs and {} outputs, but there are regions for {} and {}",
         semantics.inputs.size(), semantics.outputs.size(), instruction.inputs.size(),
         instruction.outputs.size());
  }
  for (size_t position = 0; position < semantics.inputs.size(); ++position) {
    const Region& region = instruction.inputs[position];
    check_fit(semantics.inputs[position], region, buffers[region.buffer], values, "input",
              position);
  }
  for (size_t position = 0; position < semantics.outputs.size(); ++position) {
    const Region& region = instruction.outputs[position];
    check_fit(semantics.outputs[position], region, buffers[region.buffer], values, "output",
              position);
  }
  return semantics;
}

std::string Description::call_text(int number, const int64_t* values) const {
  const Instruction& instruction = instructions[number];
  std::vector<std::string> settings;
  for (const std::string& attribute : instruction.attributes)
    settings.push_back(fmt::format("{}={}", attribute, values[registers.size() + settings.size()]));
  return fmt::format("{}{}{}", instruction.name, settings.empty() ? "" : " ",
                     fmt::join(settings, ", "));
}

}  // namespace sessile::isa
