#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "backend/cpu/codegen/instruction_set.h"
#include "backend/cpu/codegen/llvm_handles.h"
#include "loop/function.h"

namespace sessile::cpu {

/// Writes LLVM instructions in terms of the loop IR's types. A boolean is an i1, a narrow float is
/// the i16 of its bits, and one lane is a scalar.
class IrWriter {
 public:
  IrWriter(LLVMModuleRef module, const InstructionSet& instructions);

  LLVMContextRef context() const { return context_; }
  LLVMBuilderRef builder() const { return builder_.get(); }

  LLVMTypeRef type(loop::Type type) const;
  /// Like `type`, but a boolean is a byte.
  LLVMTypeRef stored_type(loop::Type type) const;
  LLVMValueRef constant(Literal value, int lanes = 1) const;
  LLVMValueRef integer(ElementType element, int64_t value, int lanes = 1) const {
    return constant(Literal::from_integer(element, value), lanes);
  }

  /// `overloads` are the types that the intrinsic's name would spell out.
  LLVMValueRef declare(std::string_view intrinsic, std::vector<LLVMTypeRef> overloads) const;
  LLVMValueRef call(LLVMValueRef function, std::vector<LLVMValueRef> arguments) const;

  /// An operation that `legalize` leaves. `operand` is the type of the last operand.
  LLVMValueRef apply(Operation operation, loop::Type result, loop::Type operand,
                     const std::vector<LLVMValueRef>& operands) const;

  /// `loop::Opcode::dot_product`, with a word of `left` for each of `right`. `types` are those of
  /// the three operands.
  LLVMValueRef dot_product(LLVMValueRef sums, LLVMValueRef left, LLVMValueRef right,
                           const std::array<loop::Type, 3>& types) const;

 private:
  using Operands = std::vector<LLVMValueRef>;

  LLVMValueRef call_on_like(std::string_view intrinsic, const Operands& operands) const;
  LLVMValueRef select(LLVMValueRef condition, LLVMValueRef inside, LLVMValueRef outside) const;
  LLVMValueRef compare(Operation comparison, ElementType element, const Operands& operands) const;
  LLVMValueRef apply_to_floats(Operation operation, loop::Type result,
                               const Operands& operands) const;
  LLVMValueRef float_extreme(bool is_maximum, loop::Type result, LLVMValueRef first,
                             LLVMValueRef second) const;
  /// Gives the second operand if either is NaN.
  LLVMValueRef x86_extreme(bool is_maximum, loop::Type result, LLVMValueRef first,
                           LLVMValueRef second) const;
  LLVMValueRef call_library(Operation operation, loop::Type result, const Operands& operands) const;
  LLVMValueRef apply_to_integers(Operation operation, loop::Type result,
                                 const Operands& operands) const;
  LLVMValueRef divide(bool is_remainder, loop::Type result, const Operands& operands) const;
  LLVMValueRef shift(bool is_left, loop::Type result, const Operands& operands) const;
  LLVMValueRef cast(LLVMValueRef value, loop::Type source, loop::Type target) const;
  LLVMValueRef saturate(LLVMValueRef value, loop::Type source, loop::Type target) const;

  LLVMModuleRef module_;
  LLVMContextRef context_;
  Owned<LLVMBuilderRef, LLVMDisposeBuilder> builder_;
  InstructionSet instructions_;
};

}  // namespace sessile::cpu
