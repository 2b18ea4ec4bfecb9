#include "plan/analysis/encoded.h"

#include "plan/ir/arithmetic.h"

namespace sessile::plan {
namespace {

/// The load of codes in the first factor.
Scalar codes_in(const Scalar& operand, const Plan& plan) {
  if (!is(operand, Operation::multiply)) return nullptr;
  for (const Scalar& load : loads_of({operand->operands[0]})) {
    if (plan.buffers[load->buffer].code_bits != 0) return load;
  }
  return nullptr;
}

}  // namespace

Scalar make_decoded(const Encoded& parts, const Expr& position, const Scalar& meaning) {
  constexpr ElementType kWord = ElementType::uint32;
  const Scalar shifted =
      apply(Operation::shift_right,
            {parts.word, cast(make_index(shift_of(position, parts.bits)), kWord)});
  const Scalar code =
      apply(Operation::bitwise_and, {shifted, make_number(kWord, (1 << parts.bits) - 1)});
  const Scalar number = cast(meaning ? with_reduced(meaning, cast(code, ElementType::uint8))
                                     : cast(code, ElementType::int32),
                             ElementType::float32);
  return apply(Operation::multiply,
               {apply(Operation::subtract, {number, parts.zero}), parts.scale});
}

std::optional<Encoded> as_encoded(const Scalar& operand, const Plan& plan) {
  const Scalar word = codes_in(operand, plan);
  if (!word || word->type != ElementType::uint32) return std::nullopt;
  const Buffer& buffer = plan.buffers[word->buffer];
  return Encoded{word, operand->operands[0]->operands[1], operand->operands[1], buffer.code_bits,
                 buffer.panel_width};
}

Scalar make_decoded(const Rounded& parts) {
  return apply(Operation::multiply, {cast(parts.code, ElementType::float32), parts.scale});
}

std::optional<Rounded> as_rounded(const Scalar& operand, const Plan& plan) {
  const Scalar code = codes_in(operand, plan);
  if (!code || code->type != ElementType::int8) return std::nullopt;
  return Rounded{code, operand->operands[1]};
}

}  // namespace sessile::plan
