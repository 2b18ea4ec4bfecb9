// Translates the instructions of a computation in turn, and holds them to their stated types.

#include <fmt/format.h>

#include <algorithm>
#include <unordered_map>

#include "frontend/hlo/codes.h"
#include "frontend/hlo/scanner.h"
#include "ops/elementwise.h"
#include "ops/movement.h"

namespace sessile::hlo {
namespace {

std::string describe(const Operand& operand) {
  if (operand.tensor) return (operand.imaginary ? "complex " : "") + ops::describe(operand.tensor);
  return operand.tuple ? fmt::format("a tuple of {}", operand.tuple->size()) : "a token";
}

/// The operand, with any size that only the type fixes.
Operand typed(const Operand& operand, const Type& type, bool is_on_elements,
              std::string_view role) {
  const auto mismatch = [&] {
    fail("the text gives {} the type {}, but it is {}", role, to_string(type), describe(operand));
  };
  if (type.kind == Type::Kind::tuple) {
    if (!operand.tuple || operand.tuple->size() != type.parts.size()) mismatch();
    Operands parts;
    for (const Operand& part : *operand.tuple)
      parts.push_back(typed(part, type.parts[parts.size()], is_on_elements, role));
    return Operand::of_tuple(std::move(parts));
  }
  const Value& tensor = operand.tensor;
  if (operand.tuple || static_cast<bool>(tensor) != (type.kind == Type::Kind::tensor)) mismatch();
  if (!tensor) return operand;
  if (tensor.element() != type.element || static_cast<bool>(operand.imaginary) != type.is_complex)
    mismatch();
  if (is_on_elements) {
    if (!type.shape.empty())
      fail("expected only scalars in this computation, found {}", to_string(type));
    return type.small != nullptr ? rounded(operand, type) : operand;
  }
  if (tensor.rank() != std::ssize(type.shape)) mismatch();
  Shape shape = tensor.shape();
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (type.shape[axis] == Type::kOpen) continue;
    if (shape[axis].constant() && shape[axis] != type.shape[axis]) mismatch();
    shape[axis] = type.shape[axis];
  }
  if (type.small != nullptr)
    return from_codes(conform(stored_form(rounded(operand, type)), shape, role), type);
  return {conform(tensor, shape, role),
          type.is_complex ? conform(operand.imaginary, shape, role) : Value()};
}

class Frame {
 public:
  Frame(const Region& region, ops::Builder& builder, bool is_on_elements)
      : module_(*region.module),
        computation_(*region.computation),
        builder_(builder),
        is_on_elements_(is_on_elements) {
    for (size_t position = 0; position < region.captured.size(); ++position)
      values_[computation_.captures[position]] = region.captured[position];
  }

  Operands run(const Operands& arguments) && {
    if (arguments.size() != computation_.parameters.size()) {
      fail("the computation on line {} takes {} arguments, but gets {}", computation_.line,
           computation_.parameters.size(), arguments.size());
    }
    for (size_t position = 0; position < arguments.size(); ++position) {
      const Parameter& parameter = computation_.parameters[position];
      values_[parameter.value] = typed(arguments[position], parameter.type, is_on_elements_,
                                       fmt::format("the parameter '{}'", excerpt(parameter.name)));
    }
    const std::string outer_origin = builder_.origin();
    for (const Instruction& instruction : computation_.instructions) {
      const std::string name = registered_name(instruction);
      try {
        builder_.set_origin(fmt::format("{} on line {}", name, instruction.line));
        translate(instruction, *Registry::standard().find(name));
      } catch (const LocatedError&) {
        throw;
      } catch (const Error& error) {
        throw LocatedError(instruction.line, fmt::format("{}: {}", name, error.what()));
      }
    }
    builder_.set_origin(outer_origin);
    Operands results = read(computation_.results);
    if (const auto& types = computation_.result_types) {
      try {
        const Type all{.kind = Type::Kind::tuple, .parts = *types};
        return *typed(Operand::of_tuple(results), all, is_on_elements_, "the function's result")
                    .tuple;
      } catch (const Error& error) {
        throw LocatedError(computation_.line, error.what());
      }
    }
    return results;
  }

 private:
  Operands read(const std::vector<ValueId>& ids) const {
    Operands operands;
    for (const ValueId id : ids) operands.push_back(values_.at(id));
    return operands;
  }

  void translate(const Instruction& instruction, const Registry::Entry& entry) {
    if (is_on_elements_ && entry.kind != Registry::Kind::elementwise) {
      const std::string& name = instruction.name;
      if (instruction.operands.empty() ||
          (name != "reshape" && name != "broadcast_in_dim" && name != "bitcast"))
        fail("it is not supported in a computation that is applied to each element");
      Operands same = read({instruction.operands[0]});
      if (name == "bitcast" && same[0].tensor && !same[0].imaginary && !instruction.types.empty())
        same[0] = ops::bit_cast(same[0].tensor, instruction.types[0].element);
      return define(instruction, same);
    }
    std::vector<Region> regions;
    for (const Computation& region : instruction.regions)
      regions.push_back({&module_, &region, read(region.captures)});
    for (const std::string& callee : instruction.callees)
      regions.push_back({&module_, &module_.functions.at(callee)});
    Call call(module_, instruction, builder_, read(instruction.operands), std::move(regions),
              is_on_elements_);
    const graph::NodeId first_new_node = builder_.graph().size();
    const auto is_complex = [](const Operand& each) { return static_cast<bool>(each.imaginary); };
    const bool has_complex = std::ranges::any_of(call.operands(), is_complex) ||
                             std::ranges::any_of(instruction.types, &Type::is_complex);
    const auto is_small = [](const auto& each) { return each.small != nullptr; };
    const bool has_small = std::ranges::any_of(call.operands(), is_small) ||
                           std::ranges::any_of(instruction.types, is_small);
    const Operands results = has_complex ? translate_complex(instruction.name, entry, call)
                             : has_small ? translate_small(instruction.name, entry, call)
                                         : entry.translate(call);
    if (entry.kind == Registry::Kind::movement) {
      for (const Value& value : tensors_of(results)) {
        if (!value.is_known() && value.node() >= first_new_node)
          builder_.graph().mark_moved(value.node());
      }
    }
    define(instruction, results);
  }

  void define(const Instruction& instruction, Operands results) {
    const std::vector<Type>& types = instruction.types;
    // HLO gives several results as one tuple.
    if (types.size() == 1 && types[0].kind == Type::Kind::tuple &&
        !(results.size() == 1 && results[0].tuple))
      results = {Operand::of_tuple(std::move(results))};
    if (!types.empty() && types.size() != results.size())
      fail("it has {} results, but {} types", results.size(), types.size());
    if (!instruction.results.empty() && instruction.results.size() != results.size())
      fail("it has {} results, but {} are named", results.size(), instruction.results.size());
    for (size_t position = 0; position < instruction.results.size(); ++position) {
      values_[instruction.results[position]] =
          types.empty() ? results[position]
                        : typed(results[position], types[position], is_on_elements_, "the result");
    }
  }

  const Module& module_;
  const Computation& computation_;
  ops::Builder& builder_;
  bool is_on_elements_;
  std::unordered_map<ValueId, Operand> values_;
};

}  // namespace

Operands Region::run(ops::Builder& builder, const Operands& arguments) const {
  return Frame(*this, builder, false).run(arguments);
}

Values Region::on_elements(const Values& arguments) const {
  if (arguments.empty()) fail("expected at least one operand");
  ops::Builder& builder = arguments[0].builder();
  Shape shape;
  for (const Value& argument : arguments)
    shape = ops::broadcast_shapes(builder, shape, argument.shape());
  Values results = tensors_of(Frame(*this, builder, true).run(as_operands(arguments)));
  for (Value& result : results) result = ops::broadcast_to(result, shape);
  return results;
}

}  // namespace sessile::hlo
