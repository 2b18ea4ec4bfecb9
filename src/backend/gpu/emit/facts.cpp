#include "backend/gpu/emit/facts.h"

#include <algorithm>
#include <bit>

#include "backend/gpu/target.h"

namespace sessile::gpu {
namespace {

using loop::Instruction;
using loop::Opcode;
using loop::Value;
using Wide = __int128;

constexpr int64_t kLargestMultiple = 1024;

int64_t multiple_of(int64_t value) {
  return int64_t{1} << std::countr_zero(static_cast<uint64_t>(value | kLargestMultiple));
}

/// The range of these values, unless some would wrap in the type.
std::optional<Interval> spanning(std::initializer_list<Wide> values, ElementType type) {
  const auto [lower, upper] = std::minmax(values);
  const int bits = 8 * size_of(type) - (is_signed_integer(type) ? 1 : 0);
  const Wide limit = std::min<Wide>(Wide{1} << bits, Interval::kUnbounded);
  if (upper >= limit || lower <= (is_signed_integer(type) ? -limit : -1)) return std::nullopt;
  return Interval{static_cast<int64_t>(lower), static_cast<int64_t>(upper)};
}

class Finder {
 public:
  explicit Finder(const loop::Function& function)
      : function_(function), instructions_(function.instructions), facts_(instructions_.size()) {}

  std::vector<Fact> run() && {
    // A finished function lists each value before its uses.
    for (size_t value = 0; value < instructions_.size(); ++value)
      facts_[value] = bounded(fact_of(instructions_[value]), instructions_[value]);
    return std::move(facts_);
  }

 private:
  Fact bounded(Fact fact, const Instruction& instruction) const {
    const ElementType type = instruction.type.element;
    if (function_.bound_scalar < 0 || !instruction.is_index || instruction.type.is_pointer ||
        (type != ElementType::int64 && type != ElementType::uint64) ||
        instruction.opcode == Opcode::literal) {
      return fact;
    }
    const Interval most{type == ElementType::int64 ? -kLargestNarrowIndex : 0, kLargestNarrowIndex};
    const Interval known = fact.range.value_or(most);
    fact.range = {std::clamp(known.lower, most.lower, most.upper),
                  std::clamp(known.upper, most.lower, most.upper)};
    return fact;
  }

  Fact fact_of(const Instruction& instruction) {
    const ElementType type = instruction.type.element;
    const auto operand = [&](int position) { return facts_[instruction.operands[position]]; };
    switch (instruction.opcode) {
      case Opcode::literal: {
        if (!is_integer(type)) return {};
        const int64_t value = instruction.literal.as_integer();
        return {spanning({value}, type), multiple_of(value)};
      }

      case Opcode::task:
        return {Interval{0, (int64_t{1} << instruction.number) - 1}};
      case Opcode::thread:
        return {Interval{0, function_.threads - 1}};
      case Opcode::lane_index:
        return {Interval{0, instruction.type.lanes - 1}};
      case Opcode::broadcast:
      case Opcode::uniform:
        return operand(0);
      case Opcode::buffer:
        return {std::nullopt, kVectorBytes};
      case Opcode::shared:
        return {std::nullopt, multiple_of(instruction.number)};
      case Opcode::offset:
        return {std::nullopt, std::min(operand(0).multiple, operand(1).multiple * size_of(type))};
      case Opcode::loop: {
        const auto begin = operand(0).range;
        const auto end = operand(1).range;
        if (!begin || !end) return {};
        return {Interval{begin->lower, std::max(begin->upper, end->upper - 1)}};
      }
      case Opcode::store:
      case Opcode::scatter:
        mark_written(instruction.operands[0]);
        return {};
      case Opcode::operation:
        if (!is_integer(type) && !instruction.type.is_pointer) return {};
        return {instruction.type.is_pointer ? std::nullopt : range_of(instruction),
                divisor_of(instruction)};
      default:
        return {};
    }
  }

  void mark_written(Value pointer) {
    const Instruction& instruction = instructions_[pointer];
    facts_[pointer].is_written = true;
    for (const Value operand : instruction.operands) {
      if (instructions_[operand].type.is_pointer) mark_written(operand);
    }
  }

  bool is(Value value, Operation operation) const {
    return instructions_[value].opcode == Opcode::operation &&
           instructions_[value].operation == operation;
  }

  /// The value beneath casts that change nothing.
  Value uncast(Value value) const {
    while (is(value, Operation::cast) && facts_[value].range &&
           facts_[instructions_[value].operands[0]].range) {
      value = instructions_[value].operands[0];
    }
    return value;
  }

  /// The divisor, if the difference is `x - x / divisor * divisor` for an x that is not negative.
  std::optional<int64_t> modulus_of(const Instruction& difference) const {
    if (!is(difference.operands[1], Operation::multiply)) return std::nullopt;
    const std::vector<Value>& factors = instructions_[difference.operands[1]].operands;
    const Value quotient = uncast(factors[0]);
    if (!is(quotient, Operation::divide)) return std::nullopt;
    const std::vector<Value>& division = instructions_[quotient].operands;
    const auto dividend = facts_[division[0]].range;
    const auto divisor = facts_[division[1]].range;
    const auto factor = facts_[factors[1]].range;
    if (!dividend || !divisor || !factor || dividend->lower < 0 || divisor->lower < 1 ||
        uncast(division[0]) != uncast(difference.operands[0]) || divisor->lower != factor->upper ||
        divisor->upper != factor->lower) {
      return std::nullopt;
    }
    return divisor->upper;
  }

  std::optional<Interval> range_of(const Instruction& instruction) const {
    const ElementType type = instruction.type.element;
    const std::vector<Value>& operands = instruction.operands;
    if (instruction.operation == Operation::cast &&
        instructions_[operands[0]].type.element == ElementType::boolean) {
      return Interval{0, 1};
    }
    const auto left = facts_[operands[operands.size() == 3 ? 1 : 0]].range;
    const auto right = facts_[operands.back()].range;
    if (!left || !right) return std::nullopt;
    const Wide a = left->lower;
    const Wide b = left->upper;
    const Wide c = right->lower;
    const Wide d = right->upper;
    switch (instruction.operation) {
      case Operation::cast:
        return spanning({a, b}, type);
      case Operation::select:
        return spanning({a, b, c, d}, type);
      case Operation::add:
        return spanning({a + c, b + d}, type);
      case Operation::subtract:
        if (const auto modulus = modulus_of(instruction)) return Interval{0, *modulus - 1};
        return spanning({a - d, b - c}, type);
      case Operation::multiply:
        return spanning({a * c, a * d, b * c, b * d}, type);
      case Operation::minimum:
        return spanning({std::min(a, c), std::min(b, d)}, type);
      case Operation::maximum:
        return spanning({std::max(a, c), std::max(b, d)}, type);
      case Operation::divide:
        if (c < 0) return std::nullopt;
        return c == 0 ? spanning({a, b, 0}, type) : spanning({a / c, a / d, b / c, b / d}, type);
      case Operation::bitwise_xor:
        if (a < 0 || c < 0) return std::nullopt;
        return spanning({0, std::bit_ceil(static_cast<uint64_t>(std::max(b, d)) + 1) - 1}, type);
      default:
        return std::nullopt;
    }
  }

  int64_t divisor_of(const Instruction& instruction) const {
    const std::vector<Value>& operands = instruction.operands;
    const int64_t left = facts_[operands[operands.size() == 3 ? 1 : 0]].multiple;
    const int64_t right = facts_[operands.back()].multiple;
    switch (instruction.operation) {
      case Operation::multiply:
        return std::min(left * right, kLargestMultiple);
      case Operation::select:
      case Operation::add:
      case Operation::subtract:
      case Operation::minimum:
      case Operation::maximum:
      case Operation::bitwise_xor:
        return std::min(left, right);
      default:
        return 1;
    }
  }

  const loop::Function& function_;
  const std::vector<Instruction>& instructions_;
  std::vector<Fact> facts_;
};

}  // namespace

std::vector<Fact> find_facts(const loop::Function& function) { return Finder(function).run(); }

}  // namespace sessile::gpu
