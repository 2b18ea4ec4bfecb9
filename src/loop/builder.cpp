#include "loop/builder.h"

#include <algorithm>

#include "base/error.h"
#include "base/hash.h"

namespace sessile::loop {
namespace {

Instruction make(Opcode opcode, Type type, std::vector<Value> operands = {}, int number = 0) {
  Instruction instruction;
  instruction.opcode = opcode;
  instruction.type = type;
  instruction.operands = std::move(operands);
  instruction.number = number;
  return instruction;
}

uint64_t hash_of(const Instruction& instruction) {
  uint64_t hash = mix(static_cast<uint64_t>(instruction.opcode), instruction.literal.bits);
  hash = mix(hash, (static_cast<uint64_t>(instruction.operation) << 32) + instruction.number);
  for (const Value operand : instruction.operands) hash = mix(hash, operand);
  for (const int lane : instruction.selection) hash = mix(hash, lane);
  return hash;
}

bool computes_the_same(const Instruction& left, const Instruction& right) {
  const auto fields = [](const Instruction& of) {
    return std::tie(of.opcode, of.type, of.operation, of.literal, of.number, of.operands,
                    of.selection);
  };
  return fields(left) == fields(right);
}

}  // namespace

Builder::Builder() : scopes_(1) {}

Value Builder::create(Instruction instruction, int depth) {
  function_.instructions.push_back(std::move(instruction));
  depths_.push_back(depth);
  return static_cast<Value>(depths_.size()) - 1;
}

Value Builder::add_pure(Instruction instruction) {
  int depth = 0;
  for (const Value operand : instruction.operands) depth = std::max(depth, depths_[operand]);
  ensure(std::cmp_less(depth, scopes_.size()), "a value is used outside its block");
  Scope& scope = scopes_[depth];
  const uint64_t hash = hash_of(instruction);
  for (auto [entry, end] = scope.pure.equal_range(hash); entry != end; ++entry) {
    if (computes_the_same((*this)[entry->second], instruction)) {
      if (makes_indices_) mark_as_index(entry->second);
      return entry->second;
    }
  }
  instruction.is_index = makes_indices_;
  const Value value = create(std::move(instruction), depth);
  scope.block.push_back(value);
  scope.pure.emplace(hash, value);
  return value;
}

Value Builder::append(Instruction instruction) {
  const Value value = create(std::move(instruction), static_cast<int>(scopes_.size()) - 1);
  scopes_.back().block.push_back(value);
  return value;
}

Value Builder::literal(Literal value, int lanes) {
  Instruction instruction = make(Opcode::literal, {value.type, lanes});
  instruction.literal = value;
  return add_pure(std::move(instruction));
}

Value Builder::like(Value model, double value) {
  const Type type = type_of(model);
  return literal(Literal::from_double(type.element, value), type.lanes);
}

std::optional<int64_t> Builder::constant_of(Value value) const {
  if (value == kNoValue) return std::nullopt;
  const Instruction& instruction = (*this)[value];
  if (instruction.opcode != Opcode::literal || is_float(instruction.type.element))
    return std::nullopt;
  return instruction.literal.as_integer();
}

Value Builder::buffer(int number, ElementType element) {
  function_.buffer_count = std::max(function_.buffer_count, number + 1);
  return add_pure(make(Opcode::buffer, {element, 1, true}, {}, number));
}

Value Builder::scalar(int number) {
  function_.scalar_count = std::max(function_.scalar_count, number + 1);
  return add_pure(make(Opcode::scalar, {}, {}, number));
}

Value Builder::task() { return add_pure(make(Opcode::task, {})); }

Value Builder::scratch(Value bytes, ElementType element) {
  return add_pure(make(Opcode::scratch, {element, 1, true}, {bytes}));
}

Value Builder::lane_index(ElementType element, int lanes) {
  if (lanes == 1) return literal(Literal::from_integer(element, 0));
  return add_pure(make(Opcode::lane_index, {element, lanes}));
}

Value Builder::broadcast(Value value, int lanes) {
  const Type type = type_of(value);
  if (type.lanes == lanes) return value;
  ensure(type.lanes == 1 && !type.is_pointer, "only a scalar can be broadcast");
  if ((*this)[value].opcode == Opcode::literal) return literal((*this)[value].literal, lanes);
  return add_pure(make(Opcode::broadcast, {type.element, lanes}, {value}));
}

Value Builder::shuffle(Value first, Value second, std::vector<int> selection) {
  Instruction instruction =
      make(Opcode::shuffle, {type_of(first).element, static_cast<int>(selection.size())},
           {first, second});
  instruction.selection = std::move(selection);
  return add_pure(std::move(instruction));
}

std::pair<Value, int64_t> Builder::without_constant(Value value) const {
  const Instruction& instruction = (*this)[value];
  if (instruction.opcode == Opcode::operation && instruction.operation == Operation::add &&
      instruction.type == Type{}) {
    if (const auto constant = constant_of(instruction.operands[1])) {
      return {instruction.operands[0], *constant};
    }
  }
  return {value, 0};
}

// Constants move outward, so that the addresses of unrolled code share one base.
Value Builder::simplified_arithmetic(Operation operation, Value left, Value right) {
  if (constant_of(left)) return apply(operation, {right, left});
  const auto constant = constant_of(right);
  const auto [left_base, left_constant] = without_constant(left);
  if (operation == Operation::multiply) {
    if (constant == 0) return right;
    if (constant == 1) return left;
    if (!constant || left_constant == 0) return kNoValue;
    const Value scaled = multiply(left_base, right);
    return add(scaled, multiply(integer(left_constant), right));
  }
  if (constant == 0) return left;
  const auto [right_base, right_constant] = without_constant(right);
  if (left_constant == 0 && right_constant == 0) return kNoValue;
  if (constant) return add(left_base, add(integer(left_constant), right));
  const Value sum = add(left_base, right_base);
  const Value first = integer(left_constant);
  return add(sum, add(first, integer(right_constant)));
}

Value Builder::simplified(Operation operation, ElementType result,
                          const std::vector<Value>& operands) {
  const auto is_literal = [&](Value value) { return (*this)[value].opcode == Opcode::literal; };
  if (std::ranges::all_of(operands, is_literal)) {
    std::vector<Literal> literals;
    literals.reserve(operands.size());
    for (const Value operand : operands) literals.push_back((*this)[operand].literal);
    return literal(sessile::apply(operation, result, literals), type_of(operands[0]).lanes);
  }
  if (operation == Operation::select) {
    if (const auto condition = constant_of(operands[0])) return operands[*condition != 0 ? 1 : 2];
    return operands[1] == operands[2] ? operands[1] : kNoValue;
  }
  if (operation == Operation::bitwise_and && result == ElementType::boolean) {
    for (int side = 0; side < 2; ++side) {
      if (const auto known = constant_of(operands[side]))
        return operands[*known != 0 ? 1 - side : side];
    }
  }
  if (is_integer(result) && (operation == Operation::add || operation == Operation::multiply)) {
    return simplified_arithmetic(operation, operands[0], operands[1]);
  }
  return kNoValue;
}

Value Builder::apply(Operation operation, std::vector<Value> operands) {
  int lanes = 1;
  for (const Value operand : operands) lanes = std::max(lanes, type_of(operand).lanes);
  for (Value& operand : operands) operand = broadcast(operand, lanes);
  Type type = type_of(operands.back());
  ensure(type_of(operands[operation == Operation::select ? 1 : 0]) == type,
         "the operands of an instruction differ in type");
  if (is_comparison(operation)) type.element = ElementType::boolean;
  if (const Value value = simplified(operation, type.element, operands); value != kNoValue) {
    return value;
  }
  Instruction instruction = make(Opcode::operation, type, std::move(operands));
  instruction.operation = operation;
  instruction.number = approximates_ && type.element == ElementType::float32 &&
                       (operation == Operation::exponential || operation == Operation::sigmoid ||
                        operation == Operation::error_function);
  return add_pure(std::move(instruction));
}

Value Builder::convert(Operation operation, Value value, ElementType element) {
  const Type type = type_of(value);
  if (type.element == element) return value;
  if (const Value folded = simplified(operation, element, {value}); folded != kNoValue)
    return folded;
  Instruction instruction = make(Opcode::operation, {element, type.lanes}, {value});
  instruction.operation = operation;
  return add_pure(std::move(instruction));
}

Value Builder::offset(Value pointer, Value elements) {
  if (constant_of(elements) == 0) return pointer;
  if (const auto [base, constant] = without_constant(elements); constant != 0) {
    const Value moved = offset(pointer, base);
    return offset(moved, integer(constant));
  }
  if ((*this)[pointer].opcode == Opcode::offset) {
    const std::vector<Value> inner = (*this)[pointer].operands;
    if (constant_of(inner[1])) {
      if (constant_of(elements)) return offset(inner[0], add(inner[1], elements));
      return offset(offset(inner[0], elements), inner[1]);
    }
  }
  return add_pure(make(Opcode::offset, type_of(pointer), {pointer, elements}));
}

Value Builder::both(Value left, Value right) {
  if (left == kNoValue) return right;
  return right == kNoValue ? left : apply(Operation::bitwise_and, {left, right});
}

Value Builder::access(Opcode opcode, Type type, std::vector<Value> operands, Value mask) {
  const auto known = constant_of(mask);
  if (known == 0) return literal(Literal::from_integer(type.element, 0), type.lanes);
  if (mask != kNoValue && !known) operands.push_back(broadcast(mask, type.lanes));
  return append(make(opcode, type, std::move(operands)));
}

Value Builder::load(Value pointer, int lanes, Value mask) {
  return access(Opcode::load, {type_of(pointer).element, lanes}, {pointer}, mask);
}

void Builder::store(Value pointer, Value value, Value mask) {
  ensure(type_of(pointer).element == type_of(value).element, "a store of the wrong type");
  access(Opcode::store, type_of(value), {pointer, value}, mask);
}

void Builder::stream(Value pointer, Value value) {
  append(make(Opcode::store, type_of(value), {pointer, value}, 1));
}

Value Builder::gather(Value pointer, Value offsets, Value mask) {
  return access(Opcode::gather, {type_of(pointer).element, type_of(offsets).lanes},
                {pointer, offsets}, mask);
}

void Builder::scatter(Value pointer, Value offsets, Value value, Value mask) {
  access(Opcode::scatter, type_of(value), {pointer, offsets, value}, mask);
}

void Builder::prefetch(Value pointer, int level) {
  append(make(Opcode::prefetch, {}, {pointer}, level));
}

Value Builder::variable(Value initial) {
  const Value variable = append(make(Opcode::variable, type_of(initial)));
  write(variable, initial);
  return variable;
}

Value Builder::read(Value variable) {
  return append(make(Opcode::read, type_of(variable), {variable}));
}

void Builder::write(Value variable, Value value) {
  append(make(Opcode::write, type_of(variable),
              {variable, broadcast(value, type_of(variable).lanes)}));
}

Block Builder::nested(const std::function<void()>& body) {
  scopes_.emplace_back();
  body();
  Block block = std::move(scopes_.back().block);
  scopes_.pop_back();
  return block;
}

void Builder::loop(Value begin, Value end, const std::function<void(Value)>& body, int unrolled) {
  const auto first = constant_of(begin);
  const auto last = constant_of(end);
  if (first && last && *last - *first <= 1) {
    if (*last > *first) body(begin);
    return;
  }
  const Value loop =
      create(make(Opcode::loop, {}, {begin, end}, unrolled), static_cast<int>(scopes_.size()));
  Block block = nested([&] { body(loop); });
  function_.instructions[loop].body = std::move(block);
  scopes_.back().block.push_back(loop);
}

void Builder::branch(Value condition, const std::function<void()>& body,
                     const std::function<void()>& alternative) {
  if (const auto known = constant_of(condition)) {
    const auto& taken = *known != 0 ? body : alternative;
    if (taken) taken();
    return;
  }
  Instruction instruction = make(Opcode::branch, {}, {condition});
  instruction.body = nested(body);
  if (alternative) instruction.alternative = nested(alternative);
  append(std::move(instruction));
}

void Builder::fault(Value index, Value extent) { append(make(Opcode::fault, {}, {index, extent})); }

Function Builder::finish() && {
  function_.body = std::move(scopes_.front().block);
  return without_dead_code(function_);
}

}  // namespace sessile::loop
