// StableHLO's text, in MLIR's generic form and in the short forms that each operation has.

#include <algorithm>

#include "frontend/hlo/literals.h"
#include "frontend/hlo/mlir_syntax.h"

namespace sessile::hlo {
namespace {

using namespace mlir;

std::string_view without_dialect(std::string_view name) {
  for (const std::string_view dialect : {"stablehlo.", "mhlo.", "chlo.", "func.", "builtin."}) {
    if (name.starts_with(dialect)) return name.substr(dialect.size());
  }
  return name;
}

/// The generic name of an attribute of a short form.
std::string_view generic_key(std::string_view operation, std::string_view key) {
  static const std::map<std::pair<std::string_view, std::string_view>, std::string_view> kKeys = {
      {{"broadcast", "sizes"}, "broadcast_sizes"},
      {{"broadcast_in_dim", "dims"}, "broadcast_dimensions"},
      {{"concatenate", "dim"}, "dimension"},
      {{"convolution", "lhs_dilate"}, "lhs_dilation"},
      {{"convolution", "pad"}, "padding"},
      {{"convolution", "reverse"}, "window_reversal"},
      {{"convolution", "rhs_dilate"}, "rhs_dilation"},
      {{"convolution", "stride"}, "window_strides"},
      {{"dynamic_broadcast_in_dim", "dims"}, "broadcast_dimensions"},
      {{"dynamic_iota", "dim"}, "iota_dimension"},
      {{"dynamic_slice", "sizes"}, "slice_sizes"},
      {{"fft", "length"}, "fft_length"},
      {{"fft", "type"}, "fft_type"},
      {{"get_dimension_size", "dim"}, "dimension"},
      {{"iota", "dim"}, "iota_dimension"},
      {{"pad", "high"}, "edge_padding_high"},
      {{"pad", "interior"}, "interior_padding"},
      {{"pad", "low"}, "edge_padding_low"},
      {{"reverse", "dims"}, "dimensions"},
      {{"transpose", "dims"}, "permutation"},
  };
  const auto found = kKeys.find({operation, key});
  return found == kKeys.end() ? key : found->second;
}

bool marks_donation(const Attribute& attributes) {
  const Attribute* donor = attributes.find("jax.buffer_donor");
  return attributes.find("tf.aliasing_output") != nullptr ||
         (donor != nullptr && donor->integer != 0);
}

class Parser {
 public:
  explicit Parser(std::string_view text) : scanner_(text, ".$") {}

  Module run() && {
    read_definitions();
    if (!scanner_.is_at_end()) scanner_.refuse("a module or a function");
    if (module_.functions.contains("main")) module_.entry = "main";
    if (module_.functions.size() == 1) module_.entry = module_.functions.begin()->first;
    if (module_.functions.empty()) scanner_.refuse("a function");
    if (module_.entry.empty())
      scanner_.fail("there are {} functions, and none is @main", module_.functions.size());
    return std::move(module_);
  }

 private:
  /// A name is defined when its region opens, which may be after the text gives it.
  struct Argument {
    std::string_view name;
    Type type;
    bool is_donated = false;
  };

  void read_definitions() {
    const Scanner::Level level(scanner_);
    while (!scanner_.is_at_end() && !scanner_.sees("}")) {
      if (scanner_.accept("#")) {
        scanner_.word();
        scanner_.expect("=");
        read_attribute(scanner_);
      } else if (scanner_.sees("{-#")) {
        scanner_.skip_brackets();
      } else if (scanner_.sees("\"")) {
        read_generic_definition();
      } else if (scanner_.accept_word("module")) {
        if (scanner_.accept("@")) module_.name = read_symbol(scanner_);
        if (scanner_.accept_word("attributes")) read_attribute(scanner_);
        read_module_body();
      } else if (scanner_.accept_word("func.func")) {
        read_function();
      } else if (scanner_.accept_word("sdy.mesh")) {
        scanner_.expect("@");
        read_symbol(scanner_);
        scanner_.expect("=");
        scanner_.skip_brackets();
        if (scanner_.sees("{")) scanner_.skip_brackets();
      } else {
        scanner_.refuse("a module or a function");
      }
      skip_location(scanner_);
    }
  }

  void read_module_body() {
    scanner_.expect("{");
    read_definitions();
    scanner_.expect("}");
  }

  void read_generic_definition() {
    const std::string_view name = without_dialect(scanner_.string());
    if (name != "module" && name != "func" && name != "sdy.mesh")
      scanner_.fail("expected a module or a function, found '{}'", excerpt(name));
    scanner_.expect("(");
    scanner_.expect(")");
    Instruction definition;
    read_properties(definition);
    if (scanner_.accept("(")) {
      if (name == "module") {
        read_module_body();
      } else {
        definition.regions.push_back(read_region());
      }
      scanner_.expect(")");
    }
    read_signature(definition);
    const std::string& symbol = definition.attributes["sym_name"].word;
    if (name == "module") module_.name = symbol;
    if (definition.regions.empty()) return;
    Computation& function = definition.regions[0];
    const std::vector<Attribute>& marks = definition.attributes["arg_attrs"].items;
    for (size_t position = 0; position < std::min(marks.size(), function.parameters.size());
         ++position)
      function.parameters[position].is_donated = marks_donation(marks[position]);
    add_function(symbol, std::move(function));
  }

  void read_function() {
    if (!scanner_.sees("@")) scanner_.word("the function's name");
    scanner_.expect("@");
    const std::string name = read_symbol(scanner_);
    const std::vector<Argument> arguments = read_arguments();
    const auto types = scanner_.accept("->") ? std::optional(read_types(scanner_)) : std::nullopt;
    if (scanner_.accept_word("attributes")) read_attribute(scanner_);
    Computation function = read_region(arguments);
    function.result_types = types;
    add_function(name, std::move(function));
  }

  void add_function(const std::string& name, Computation function) {
    const int line = function.line;
    if (!module_.functions.try_emplace(name, std::move(function)).second)
      throw LocatedError(line, fmt::format("the function @{} is defined twice", excerpt(name)));
  }

  std::string_view read_name() {
    scanner_.expect("%");
    return scanner_.word();
  }

  ValueId read_operand() {
    const std::string_view name = read_name();
    return names_.use(scanner_, name, scanner_.accept_adjacent('#') ? scanner_.integer() : 0);
  }

  std::vector<Argument> read_arguments() {
    std::vector<Argument> arguments;
    scanner_.expect("(");
    scanner_.list(")", [&] {
      Argument& argument = arguments.emplace_back(Argument{read_name()});
      scanner_.expect(":");
      argument.type = read_type(scanner_);
      if (scanner_.sees("{")) argument.is_donated = marks_donation(read_attribute(scanner_));
      skip_location(scanner_);
    });
    return arguments;
  }

  Computation read_region(std::vector<Argument> arguments = {}) {
    const Scanner::Level level(scanner_);
    Computation region{scanner_.line()};
    scanner_.expect("{");
    if (scanner_.accept("^")) {
      scanner_.word();
      if (scanner_.sees("(")) arguments = read_arguments();
      scanner_.expect(":");
    }
    names_.open();
    for (const auto& [name, type, is_donated] : arguments)
      region.parameters.push_back(
          {names_.define(scanner_, name), std::string(name), type, is_donated});
    while (true) {
      if (scanner_.sees("}")) scanner_.refuse("a return");
      Instruction instruction = read_instruction();
      if (instruction.name == "return" || instruction.name == "sdy.return") {
        region.results = std::move(instruction.operands);
        break;
      }
      region.instructions.push_back(std::move(instruction));
    }
    region.captures = names_.close();
    scanner_.expect("}");
    return region;
  }

  Instruction read_instruction() {
    Instruction instruction{.line = scanner_.line()};
    if (++instruction_count_ > kMostInstructions)
      scanner_.fail("the program has more than the limit of {} instructions", kMostInstructions);
    std::vector<std::pair<std::string_view, int64_t>> results;
    if (scanner_.sees("%")) {
      scanner_.list("=", [&] {
        const std::string_view name = read_name();
        results.emplace_back(name, scanner_.accept(":") ? scanner_.integer() : 1);
      });
    }
    const bool is_generic = scanner_.sees("\"");
    instruction.name =
        without_dialect(is_generic ? scanner_.string() : scanner_.word("an operation"));
    if (is_generic) {
      read_generic_form(instruction);
    } else {
      read_short_form(instruction);
    }
    skip_location(scanner_);
    for (const auto& [name, count] : results) {
      if (count < 1 || count > kMostInstructions)
        scanner_.fail("an operation cannot have {} results", count);
      const ValueId first = names_.define(scanner_, name, static_cast<int>(count));
      for (int position = 0; position < count; ++position)
        instruction.results.push_back(first + position);
    }
    for (const char* key : {"callee", "decomposition"}) {
      if (const auto callee = instruction.attributes.extract(key))
        instruction.callees.push_back(callee.mapped().word);
    }
    return instruction;
  }

  /// The fields of dimension numbers become attributes of the instruction itself.
  void add_attributes(Instruction& instruction, Attribute pairs) {
    for (Attribute& item : pairs.items) {
      const std::string key(generic_key(instruction.name, item.key));
      if (item.kind == Attribute::Kind::dictionary &&
          (key.ends_with("dimension_numbers") || key == "window")) {
        add_attributes(instruction, std::move(item));
      } else {
        instruction.attributes[key] = std::move(item);
      }
    }
  }

  void read_properties(Instruction& instruction) {
    if (!scanner_.accept("<")) return;
    add_attributes(instruction, read_attribute(scanner_));
    scanner_.expect(">");
  }

  void read_signature(Instruction& instruction) {
    if (scanner_.sees("{")) add_attributes(instruction, read_attribute(scanner_));
    scanner_.expect(":");
    read_types(scanner_);
    scanner_.expect("->");
    instruction.types = read_types(scanner_);
  }

  void read_generic_form(Instruction& instruction) {
    scanner_.expect("(");
    scanner_.list(")", [&] { instruction.operands.push_back(read_operand()); });
    read_properties(instruction);
    if (scanner_.accept("("))
      scanner_.list(")", [&] { instruction.regions.push_back(read_region()); });
    read_signature(instruction);
  }

  void read_short_form(Instruction& instruction) {
    const std::string& name = instruction.name;
    if (name == "while") return read_while(instruction);
    if (name == "reduce") return read_reduce(instruction);
    if (name == "sdy.manual_computation") return read_manual_computation(instruction);
    if (name == "constant" || name == "sdy.constant") {
      if (scanner_.sees("{")) read_attribute(scanner_);
      instruction.attributes["value"] = read_attribute(scanner_);
      return;
    }
    while (!scanner_.accept(":")) {
      // What has no operands needs no types.
      if (scanner_.sees("}") || scanner_.peek_word() == "loc" || scanner_.accept("()")) {
        if (instruction.operands.empty() && (name == "return" || name == "optimization_barrier"))
          return;
        if (scanner_.sees("}") || scanner_.peek_word() == "loc")
          scanner_.refuse("':' and the types");
      } else {
        read_clause(instruction);
      }
    }
    std::vector<Type> types = read_types(scanner_);
    while (scanner_.accept(",")) types.push_back(read_type(scanner_));
    if (scanner_.accept("->")) {
      instruction.types = read_types(scanner_);
    } else if (name != "optimization_barrier" && !types.empty()) {
      instruction.types = {types.back()};
    }
  }

  /// One piece of a short form: an operand, an attribute or punctuation.
  void read_clause(Instruction& instruction) {
    auto& attributes = instruction.attributes;
    if (scanner_.accept(",") || scanner_.accept("(") || scanner_.accept(")")) return;
    if (scanner_.sees("%")) {
      Scanner ahead = scanner_;
      ahead.expect("%");
      ahead.word();
      if (!ahead.accept("=")) return instruction.operands.push_back(read_operand());
      scanner_.expect("%");
      scanner_.fail("expected ':' and the types of the {} on line {}", excerpt(instruction.name),
                    instruction.line);
    } else if (scanner_.accept("@")) {
      attributes[instruction.name == "call" ? "callee" : "call_target_name"] =
          Attribute::of(read_symbol(scanner_));
    } else if (scanner_.sees("\"")) {
      attributes["name"] = read_attribute(scanner_);
    } else if (scanner_.sees("{")) {
      add_attributes(instruction, read_attribute(scanner_));
    } else if (scanner_.sees("<")) {
      scanner_.skip_brackets();
    } else if (instruction.name == "slice" && scanner_.accept("[")) {
      read_slice_bounds(instruction);
    } else if (scanner_.accept("[")) {
      attributes["index"] = Attribute::of(scanner_.integer());
      scanner_.expect("]");
    } else {
      const std::string key(scanner_.word("an operand, an attribute or ':'"));
      if (scanner_.accept("=")) return read_keyed_clause(instruction, key);
      attributes[attributes.contains("comparison_direction") ? "compare_type"
                                                             : "comparison_direction"] =
          Attribute::of(key);
    }
  }

  void read_keyed_clause(Instruction& instruction, const std::string& key) {
    auto& attributes = instruction.attributes;
    if (key == "dim_numbers") {
      attributes["dimension_numbers"] = read_convolution_labels(scanner_);
    } else if (key == "batching_dims" || key == "contracting_dims") {
      const std::string role = key.substr(0, key.find('_'));
      attributes["lhs_" + role + "_dimensions"] = read_attribute(scanner_, false);
      scanner_.expect("x");
      attributes["rhs_" + role + "_dimensions"] = read_attribute(scanner_, false);
    } else if (key == "format") {
      scanner_.expect("e");
      attributes["exponent_bits"] = Attribute::of(scanner_.integer());
      scanner_.expect("m");
      attributes["mantissa_bits"] = Attribute::of(scanner_.integer());
    } else {
      Attribute value = read_attribute(scanner_, false);
      value.key = key;
      add_attributes(instruction, {.items = {std::move(value)}});
    }
  }

  void read_slice_bounds(Instruction& instruction) {
    std::vector<int64_t> starts;
    std::vector<int64_t> limits;
    std::vector<int64_t> strides;
    scanner_.list("]", [&] {
      starts.push_back(scanner_.integer());
      scanner_.expect(":");
      limits.push_back(scanner_.integer());
      strides.push_back(scanner_.accept(":") ? scanner_.integer() : 1);
    });
    instruction.attributes["start_indices"] = Attribute::of(starts);
    instruction.attributes["limit_indices"] = Attribute::of(limits);
    instruction.attributes["strides"] = Attribute::of(strides);
  }

  void expect_word(std::string_view word) {
    if (!scanner_.accept_word(word)) scanner_.refuse(fmt::format("'{}'", word));
  }

  void read_while(Instruction& instruction) {
    std::vector<Argument> arguments;
    scanner_.expect("(");
    scanner_.list(")", [&] {
      arguments.push_back({read_name()});
      scanner_.expect("=");
      instruction.operands.push_back(read_operand());
    });
    for (Argument& argument : arguments) {
      scanner_.expect(instruction.types.empty() ? ":" : ",");
      argument.type = instruction.types.emplace_back(read_type(scanner_));
    }
    if (scanner_.accept_word("attributes")) read_attribute(scanner_);
    for (const std::string_view part : {"cond", "do"}) {
      expect_word(part);
      instruction.regions.push_back(read_region(arguments));
    }
  }

  void read_reduce(Instruction& instruction) {
    std::vector<ValueId> initial_values;
    do {
      scanner_.expect("(");
      instruction.operands.push_back(read_operand());
      expect_word("init");
      scanner_.expect(":");
      initial_values.push_back(read_operand());
      scanner_.expect(")");
    } while (scanner_.accept(","));
    instruction.operands.insert(instruction.operands.end(), initial_values.begin(),
                                initial_values.end());
    const bool is_one_operation = scanner_.accept_word("applies");
    if (is_one_operation)
      instruction.attributes["applies"] =
          Attribute::of(without_dialect(scanner_.word("an operation")));
    expect_word("across");
    expect_word("dimensions");
    scanner_.expect("=");
    instruction.attributes["dimensions"] = read_attribute(scanner_, false);
    read_signature(instruction);
    if (is_one_operation) return;
    expect_word("reducer");
    std::vector<Argument> arguments(2 * initial_values.size());
    for (size_t position = 0; position < initial_values.size(); ++position) {
      const std::vector<Argument> pair = read_arguments();
      if (pair.size() != 2) scanner_.fail("expected a pair of arguments, found {}", pair.size());
      arguments[position] = pair[0];
      arguments[initial_values.size() + position] = pair[1];
    }
    instruction.regions.push_back(read_region(arguments));
  }

  void read_manual_computation(Instruction& instruction) {
    scanner_.expect("(");
    scanner_.list(")", [&] { instruction.operands.push_back(read_operand()); });
    while (!scanner_.sees("(")) {
      scanner_.word();
      scanner_.expect("=");
      scanner_.skip_brackets();
    }
    instruction.regions.push_back(read_region(read_arguments()));
    read_signature(instruction);
  }

  Scanner scanner_;
  Names names_;
  Module module_;
  int64_t instruction_count_ = 0;
};

}  // namespace

Module parse_stablehlo(std::string_view text) { return Parser(text).run(); }

}  // namespace sessile::hlo
