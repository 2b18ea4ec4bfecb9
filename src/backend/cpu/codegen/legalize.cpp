#include "backend/cpu/codegen/legalize.h"

#include "backend/cpu/codegen/narrow_floats.h"
#include "backend/cpu/codegen/vector_math.h"

namespace sessile::cpu {
namespace {

bool is_logical(Operation operation) {
  return is_comparison(operation) || operation == Operation::cast ||
         (operation >= Operation::bitwise_and && operation <= Operation::bitwise_not);
}

class Legalizer {
 public:
  Legalizer(const loop::Function& function, const InstructionSet& instructions)
      : function_(function), instructions_(instructions), values_(function.instructions.size()) {}

  loop::Function run() && {
    copy_block(function_.body);
    loop::Function result = std::move(builder_).finish();
    result.buffer_count = function_.buffer_count;
    result.scalar_count = function_.scalar_count;
    return result;
  }

 private:
  void copy_block(const loop::Block& block) {
    for (loop::Value value : block) copy(value);
  }

  void copy(loop::Value value) {
    loop::Instruction instruction = function_.instructions[value];
    for (loop::Value& operand : instruction.operands) operand = values_[operand];
    const std::vector<loop::Value>& operands = instruction.operands;
    if (instruction.opcode == loop::Opcode::loop) {
      builder_.loop(operands[0], operands[1], [&](loop::Value counter) {
        values_[value] = counter;
        copy_block(instruction.body);
      });
    } else if (instruction.opcode == loop::Opcode::branch) {
      builder_.branch(
          operands[0], [&] { copy_block(instruction.body); },
          [&] { copy_block(instruction.alternative); });
    } else if (instruction.opcode == loop::Opcode::operation && !is_legal(instruction)) {
      values_[value] = expand(instruction).value();
    } else {
      // Appending leaves it exactly where the schedule put it.
      values_[value] = builder_.append(std::move(instruction));
    }
  }

  bool is_legal(const loop::Instruction& instruction) const {
    const Operation operation = instruction.operation;
    if (operation == Operation::select || operation == Operation::bit_cast) return true;
    const ElementType operand = builder_.type_of(instruction.operands[0]).element;
    if (is_narrow_float(operand) || is_narrow_float(instruction.type.element)) return false;
    if (operand == ElementType::boolean) return is_logical(operation);
    return !is_float(operand) || !needs_expansion(operation);
  }

  Number expand(const loop::Instruction& instruction) {
    const Operation operation = instruction.operation;
    const ElementType element = instruction.type.element;
    std::vector<Number> operands;
    std::vector<loop::Value> values;
    for (loop::Value operand : instruction.operands) {
      Number wide = widen({builder_, operand}, instructions_);
      if (wide.type().element == ElementType::boolean && !is_logical(operation)) {
        wide = wide.cast(ElementType::uint8);
      }
      operands.push_back(wide);
      values.push_back(wide.value());
    }
    Number result = operands[0];
    if (is_float(result.type().element) && needs_expansion(operation)) {
      result = expand_float_operation(operation, operands, instructions_);
    } else if (operation != Operation::cast) {
      result = {builder_, builder_.apply(operation, values)};
    }
    if (!is_narrow_float(element)) return result.cast(element);
    return narrow(result.cast(ElementType::float32), element, instructions_);
  }

  const loop::Function& function_;
  const InstructionSet& instructions_;
  loop::Builder builder_;
  std::vector<loop::Value> values_;
};

}  // namespace

loop::Function legalize(const loop::Function& function, const InstructionSet& instructions) {
  return Legalizer(function, instructions).run();
}

}  // namespace sessile::cpu
