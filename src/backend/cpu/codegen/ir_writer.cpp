#include "backend/cpu/codegen/ir_writer.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "backend/cpu/codegen/dot_products.h"
#include "runtime/library.h"

namespace sessile::cpu {
namespace {

/// For the intrinsics of AVX-512, which may override the rounding mode.
constexpr int kCurrentRounding = 4;

LLVMTypeRef with_lanes(LLVMTypeRef element, int lanes) {
  return lanes == 1 ? element : LLVMVectorType(element, lanes);
}

LLVMValueRef allow_contraction(LLVMValueRef value) {
  if (LLVMIsAInstruction(value)) LLVMSetFastMathFlags(value, LLVMFastMathAllowContract);
  return value;
}

}  // namespace

IrWriter::IrWriter(LLVMModuleRef module, const InstructionSet& instructions)
    : module_(module),
      context_(LLVMGetModuleContext(module)),
      builder_(LLVMCreateBuilderInContext(context_)),
      instructions_(instructions) {}

LLVMTypeRef IrWriter::stored_type(loop::Type type) const {
  if (type.is_pointer) return LLVMPointerTypeInContext(context_, 0);
  switch (type.element) {
    case ElementType::float32:
      return with_lanes(LLVMFloatTypeInContext(context_), type.lanes);
    case ElementType::float64:
      return with_lanes(LLVMDoubleTypeInContext(context_), type.lanes);
    default:
      return with_lanes(LLVMIntTypeInContext(context_, 8 * size_of(type.element)), type.lanes);
  }
}

LLVMTypeRef IrWriter::type(loop::Type type) const {
  if (type.is_pointer || type.element != ElementType::boolean) return stored_type(type);
  return with_lanes(LLVMInt1TypeInContext(context_), type.lanes);
}

LLVMValueRef IrWriter::constant(Literal value, int lanes) const {
  const bool is_boolean = value.type == ElementType::boolean;
  LLVMTypeRef bits = LLVMIntTypeInContext(context_, is_boolean ? 1 : 8 * size_of(value.type));
  LLVMValueRef scalar = LLVMConstBitCast(
      LLVMConstInt(bits, is_boolean ? value.bits != 0 : value.bits, false), type({value.type}));
  if (lanes == 1) return scalar;
  std::vector<LLVMValueRef> elements(lanes, scalar);
  return LLVMConstVector(elements.data(), lanes);
}

LLVMValueRef IrWriter::declare(std::string_view intrinsic,
                               std::vector<LLVMTypeRef> overloads) const {
  const unsigned number = LLVMLookupIntrinsicID(intrinsic.data(), intrinsic.size());
  ensure(number != 0, "LLVM lacks an intrinsic");
  return LLVMGetIntrinsicDeclaration(module_, number, overloads.data(), overloads.size());
}

LLVMValueRef IrWriter::call(LLVMValueRef function, std::vector<LLVMValueRef> arguments) const {
  return LLVMBuildCall2(builder(), LLVMGlobalGetValueType(function), function, arguments.data(),
                        arguments.size(), "");
}

LLVMValueRef IrWriter::dot_product(LLVMValueRef sums, LLVMValueRef left, LLVMValueRef right,
                                   const std::array<loop::Type, 3>& types) const {
  constexpr int kWordBits = 32;
  const loop::Type result = types[0];
  const unsigned bytes = result.lanes * size_of(result.element);
  const DotProduct* found =
      find_dot_product(instructions_.features, result.element, types[1].element, types[2].element);
  if (found != nullptr && bytes >= 16) {
    std::vector<LLVMTypeRef> overloads;
    if (instructions_.is_arm)
      overloads = {type(result), type({found->first, static_cast<int>(bytes)})};
    LLVMValueRef function = declare(found->intrinsics.at(std::countr_zero(bytes / 16)), overloads);
    Operands operands =
        types[1].element == found->first ? Operands{left, right} : Operands{right, left};
    if (found->accumulates) operands.insert(operands.begin(), sums);
    // Versions of LLVM differ in the lanes that they give these operands.
    for (unsigned position = 0; position < operands.size(); ++position) {
      operands[position] = LLVMBuildBitCast(builder(), operands[position],
                                            LLVMTypeOf(LLVMGetParam(function, position)), "");
    }
    LLVMValueRef products = call(function, std::move(operands));
    return found->accumulates ? products : LLVMBuildAdd(builder(), sums, products, "");
  }
  const int bits = 8 * size_of(types[1].element);
  const auto part = [&](LLVMValueRef words, int above, bool is_signed) {
    LLVMValueRef top = LLVMBuildShl(builder(), LLVMBuildBitCast(builder(), words, type(result), ""),
                                    integer(result.element, above, result.lanes), "");
    return LLVMBuildBinOp(builder(), is_signed ? LLVMAShr : LLVMLShr, top,
                          integer(result.element, kWordBits - bits, result.lanes), "");
  };
  for (int above = 0; above < kWordBits; above += bits) {
    LLVMValueRef first = part(left, above, is_signed_integer(types[1].element));
    sums = LLVMBuildAdd(builder(), sums,
                        LLVMBuildMul(builder(), first, part(right, above, true), ""), "");
  }
  return sums;
}

LLVMValueRef IrWriter::call_on_like(std::string_view intrinsic, const Operands& operands) const {
  return call(declare(intrinsic, {LLVMTypeOf(operands[0])}), operands);
}

LLVMValueRef IrWriter::select(LLVMValueRef condition, LLVMValueRef inside,
                              LLVMValueRef outside) const {
  return LLVMBuildSelect(builder(), condition, inside, outside, "");
}

LLVMValueRef IrWriter::apply(Operation operation, loop::Type result, loop::Type operand,
                             const Operands& operands) const {
  if (operation == Operation::select) return select(operands[0], operands[1], operands[2]);
  if (is_comparison(operation)) return compare(operation, operand.element, operands);
  if (operation == Operation::cast || operation == Operation::bit_cast) {
    const bool has_boolean =
        result.element == ElementType::boolean || operand.element == ElementType::boolean;
    if (operation == Operation::cast || has_boolean) return cast(operands[0], operand, result);
    return LLVMBuildBitCast(builder(), operands[0], type(result), "");
  }
  return is_float(result.element) ? apply_to_floats(operation, result, operands)
                                  : apply_to_integers(operation, result, operands);
}

LLVMValueRef IrWriter::compare(Operation comparison, ElementType element,
                               const Operands& operands) const {
  const auto choose = [&](auto less, auto less_or_equal, auto equal) {
    if (comparison == Operation::less) return less;
    return comparison == Operation::equal ? equal : less_or_equal;
  };
  if (is_float(element)) {
    return LLVMBuildFCmp(builder(), choose(LLVMRealOLT, LLVMRealOLE, LLVMRealOEQ), operands[0],
                         operands[1], "");
  }
  const LLVMIntPredicate predicate = is_signed_integer(element)
                                         ? choose(LLVMIntSLT, LLVMIntSLE, LLVMIntEQ)
                                         : choose(LLVMIntULT, LLVMIntULE, LLVMIntEQ);
  return LLVMBuildICmp(builder(), predicate, operands[0], operands[1], "");
}

LLVMValueRef IrWriter::apply_to_floats(Operation operation, loop::Type result,
                                       const Operands& operands) const {
  LLVMValueRef first = operands.front();
  LLVMValueRef second = operands.back();
  switch (operation) {
    case Operation::add:
      return allow_contraction(LLVMBuildFAdd(builder(), first, second, ""));
    case Operation::subtract:
      // Never fused: a softmax subtracts the largest of some rounded products from each of them,
      // and the rounding error of a large one would overflow the exponential.
      return LLVMBuildFSub(builder(), first, second, "");
    case Operation::multiply:
      return allow_contraction(LLVMBuildFMul(builder(), first, second, ""));
    case Operation::divide:
      return LLVMBuildFDiv(builder(), first, second, "");
    case Operation::minimum:
    case Operation::maximum:
      return float_extreme(operation == Operation::maximum, result, first, second);
    case Operation::multiply_add:
      return call_on_like("llvm.fmuladd", operands);
    case Operation::negate:
      return LLVMBuildFNeg(builder(), first, "");
    case Operation::absolute:
      return call_on_like("llvm.fabs", operands);
    case Operation::floor:
      return call_on_like("llvm.floor", operands);
    case Operation::ceiling:
      return call_on_like("llvm.ceil", operands);
    case Operation::round:
      return call_on_like("llvm.roundeven", operands);
    case Operation::square_root:
      return call_on_like("llvm.sqrt", operands);
    case Operation::shift_left:
      return call(declare("llvm.x86.avx512.mask.scalef.ps.512", {}),
                  {first, second, first, integer(ElementType::int16, -1),
                   integer(ElementType::int32, kCurrentRounding)});
    default:
      return call_library(operation, result, operands);
  }
}

LLVMValueRef IrWriter::float_extreme(bool is_maximum, loop::Type result, LLVMValueRef first,
                                     LLVMValueRef second) const {
  if (instructions_.is_arm) {
    return call_on_like(is_maximum ? "llvm.maximum" : "llvm.minimum", {first, second});
  }
  // Only the first operand needs a test for NaN, and that folds away for a constant.
  if (LLVMIsConstant(second)) std::swap(first, second);
  return select(LLVMBuildFCmp(builder(), LLVMRealORD, first, first, ""),
                x86_extreme(is_maximum, result, first, second), first);
}

LLVMValueRef IrWriter::x86_extreme(bool is_maximum, loop::Type result, LLVMValueRef first,
                                   LLVMValueRef second) const {
  // LLVM often fails to find the instruction in a selection with a constant.
  const int bytes = result.lanes * size_of(result.element);
  if (result.element == ElementType::float32 && bytes >= 16 &&
      bytes <= instructions_.vector_bytes) {
    const auto named = [&](std::string_view family, std::string_view width) {
      return declare(fmt::format("llvm.x86.{}.{}.ps{}", family, is_maximum ? "max" : "min", width),
                     {});
    };
    if (bytes == 16) return call(named("sse", ""), {first, second});
    if (bytes == 32) return call(named("avx", ".256"), {first, second});
    return call(named("avx512", ".512"),
                {first, second, integer(ElementType::int32, kCurrentRounding)});
  }
  return select(LLVMBuildFCmp(builder(), is_maximum ? LLVMRealOGT : LLVMRealOLT, first, second, ""),
                first, second);
}

LLVMValueRef IrWriter::call_library(Operation operation, loop::Type result,
                                    const Operands& operands) const {
  const auto functions = runtime::library_functions();
  const auto found = std::ranges::find(functions, operation, &runtime::LibraryFunction::operation);
  ensure(found != functions.end() && result.element == ElementType::float64,
         "an operation on floats has no code");
  LLVMValueRef function = LLVMGetNamedFunction(module_, found->name);
  if (!function) {
    std::vector<LLVMTypeRef> parameters(operands.size(), type({result.element}));
    function = LLVMAddFunction(
        module_, found->name,
        LLVMFunctionType(parameters[0], parameters.data(), parameters.size(), false));
  }
  if (result.lanes == 1) return call(function, operands);
  LLVMValueRef vector = LLVMGetPoison(type(result));
  for (int lane = 0; lane < result.lanes; ++lane) {
    LLVMValueRef position = integer(ElementType::int32, lane);
    Operands arguments;
    for (LLVMValueRef operand : operands) {
      arguments.push_back(LLVMBuildExtractElement(builder(), operand, position, ""));
    }
    vector = LLVMBuildInsertElement(builder(), vector, call(function, arguments), position, "");
  }
  return vector;
}

LLVMValueRef IrWriter::apply_to_integers(Operation operation, loop::Type result,
                                         const Operands& operands) const {
  LLVMValueRef first = operands.front();
  LLVMValueRef last = operands.back();
  const bool is_signed = is_signed_integer(result.element);
  switch (operation) {
    case Operation::add:
      return LLVMBuildAdd(builder(), first, last, "");
    case Operation::subtract:
      return LLVMBuildSub(builder(), first, last, "");
    case Operation::multiply:
      return LLVMBuildMul(builder(), first, last, "");
    case Operation::multiply_add:
      return LLVMBuildAdd(builder(), LLVMBuildMul(builder(), first, operands[1], ""), last, "");
    case Operation::divide:
    case Operation::remainder:
      return divide(operation == Operation::remainder, result, operands);
    case Operation::minimum:
      return call_on_like(is_signed ? "llvm.smin" : "llvm.umin", operands);
    case Operation::maximum:
      return call_on_like(is_signed ? "llvm.smax" : "llvm.umax", operands);
    case Operation::negate:
      return LLVMBuildNeg(builder(), first, "");
    case Operation::absolute:
      if (!is_signed) return first;
      return call_on_like("llvm.abs", {first, integer(ElementType::boolean, 0)});
    case Operation::floor:
    case Operation::ceiling:
    case Operation::round:
      return first;
    case Operation::bitwise_and:
      return LLVMBuildAnd(builder(), first, last, "");
    case Operation::bitwise_or:
      return LLVMBuildOr(builder(), first, last, "");
    case Operation::bitwise_xor:
      return LLVMBuildXor(builder(), first, last, "");
    case Operation::bitwise_not:
      return LLVMBuildNot(builder(), first, "");
    case Operation::shift_left:
    case Operation::shift_right:
      return shift(operation == Operation::shift_left, result, operands);
    default:
      throw InternalError(fmt::format("{} has no code for integers", name_of(operation)));
  }
}

LLVMValueRef IrWriter::divide(bool is_remainder, loop::Type result,
                              const Operands& operands) const {
  const auto number = [&](int64_t value) { return integer(result.element, value, result.lanes); };
  const auto divisor_is = [&](int64_t value) {
    return LLVMBuildICmp(builder(), LLVMIntEQ, operands[1], number(value), "");
  };
  // Zero and minus one may trap, so one takes their place. It leaves the right remainder.
  const bool is_signed = is_signed_integer(result.element);
  LLVMValueRef is_zero = divisor_is(0);
  LLVMValueRef negates = is_signed ? divisor_is(-1) : LLVMConstNull(LLVMTypeOf(is_zero));
  LLVMValueRef divisor =
      select(LLVMBuildOr(builder(), is_zero, negates, ""), number(1), operands[1]);
  if (is_remainder) {
    return LLVMBuildBinOp(builder(), is_signed ? LLVMSRem : LLVMURem, operands[0], divisor, "");
  }
  LLVMValueRef quotient =
      LLVMBuildBinOp(builder(), is_signed ? LLVMSDiv : LLVMUDiv, operands[0], divisor, "");
  return select(is_zero, number(0),
                select(negates, LLVMBuildNeg(builder(), operands[0], ""), quotient));
}

LLVMValueRef IrWriter::shift(bool is_left, loop::Type result, const Operands& operands) const {
  LLVMValueRef largest = integer(result.element, 8 * size_of(result.element) - 1, result.lanes);
  LLVMValueRef fits = LLVMBuildICmp(builder(), LLVMIntULE, operands[1], largest, "");
  if (!is_left && is_signed_integer(result.element)) {
    return LLVMBuildAShr(builder(), operands[0], select(fits, operands[1], largest), "");
  }
  return select(
      fits, LLVMBuildBinOp(builder(), is_left ? LLVMShl : LLVMLShr, operands[0], operands[1], ""),
      LLVMConstNull(type(result)));
}

LLVMValueRef IrWriter::cast(LLVMValueRef value, loop::Type source, loop::Type target) const {
  if (source == target) return value;
  LLVMTypeRef half = with_lanes(LLVMHalfTypeInContext(context_), target.lanes);
  if (source.element == ElementType::float16) {
    return LLVMBuildFPExt(builder(), LLVMBuildBitCast(builder(), value, half, ""), type(target),
                          "");
  }
  if (target.element == ElementType::float16) {
    return LLVMBuildBitCast(builder(), LLVMBuildFPTrunc(builder(), value, half, ""), type(target),
                            "");
  }
  if (target.element == ElementType::boolean) {
    LLVMValueRef zero = LLVMConstNull(type(source));
    return is_float(source.element) ? LLVMBuildFCmp(builder(), LLVMRealUNE, value, zero, "")
                                    : LLVMBuildICmp(builder(), LLVMIntNE, value, zero, "");
  }
  if (is_float(source.element)) {
    return is_float(target.element) ? LLVMBuildFPCast(builder(), value, type(target), "")
                                    : saturate(value, source, target);
  }
  const bool is_signed = is_signed_integer(source.element);
  if (is_float(target.element)) {
    return LLVMBuildCast(builder(), is_signed ? LLVMSIToFP : LLVMUIToFP, value, type(target), "");
  }
  return LLVMBuildIntCast2(builder(), value, type(target), is_signed, "");
}

// LLVM's saturating conversions would go lane by lane on x86.
LLVMValueRef IrWriter::saturate(LLVMValueRef value, loop::Type source, loop::Type target) const {
  const bool is_signed = is_signed_integer(target.element);
  const double above = std::ldexp(1.0, 8 * size_of(target.element) - (is_signed ? 1 : 0));
  const double lowest = is_signed ? -above : 0;
  const auto number = [&](double bound) {
    return constant(Literal::from_double(source.element, bound), source.lanes);
  };
  const auto holds = [&](LLVMRealPredicate predicate, LLVMValueRef of, double bound) {
    return LLVMBuildFCmp(builder(), predicate, of, number(bound), "");
  };
  if (size_of(target.element) < 4) {
    // Both bounds are exact as floats, and each selection is one instruction.
    if (is_signed) value = select(holds(LLVMRealUNO, value, 0), number(0), value);
    value = select(holds(LLVMRealOGT, value, lowest), value, number(lowest));
    value = select(holds(LLVMRealOLT, value, above - 1), value, number(above - 1));
    return LLVMBuildTrunc(
        builder(), LLVMBuildFPToSI(builder(), value, type({ElementType::int32, target.lanes}), ""),
        type(target), "");
  }
  LLVMValueRef result =
      LLVMBuildCast(builder(), is_signed ? LLVMFPToSI : LLVMFPToUI, value, type(target), "");
  for (const auto& [predicate, bound] :
       {std::pair(LLVMRealOGE, above), {LLVMRealOLE, lowest}, {LLVMRealUNO, 0}}) {
    result = select(holds(predicate, value, bound),
                    constant(Literal::from_double(target.element, bound), target.lanes), result);
  }
  return result;
}

}  // namespace sessile::cpu
