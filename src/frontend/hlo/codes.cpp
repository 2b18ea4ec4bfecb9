#include "frontend/hlo/codes.h"

#include <set>

#include "ops/bits.h"
#include "ops/elementwise.h"
#include "ops/movement.h"

namespace sessile::hlo {
namespace {

using namespace ops;

Value shifted(Operation direction, const Value& bytes) {
  return map(direction, {bytes, scalar_like(bytes, 4)});
}

/// Of two codes in a byte, the first is in the low bits.
Operand cast_bits(const Operand& source, const Type& type) {
  const bool from_halves = source.small != nullptr && source.small->bits == 4;
  const bool to_halves = type.small != nullptr && type.small->bits == 4;
  Value bits = stored_form(source);
  if (from_halves && !to_halves) {
    if (bits.rank() == 0 || bits.size(-1) % 2 != 0)
      fail("expected an even last dimension, found {}", describe(bits));
    const int last = bits.rank() - 1;
    const auto half = [&](int first) { return slice(bits, last, first, bits.size(last) / 2, 2); };
    bits = (half(0) & scalar_like(bits, 15)) | shifted(Operation::shift_left, half(1));
    if (bits.size(last) == 1) bits = squeeze(bits, {last});
  }
  if (type.small == nullptr) return reinterpret(bits, type.element);
  const Shape whole = bits.shape();
  const int bytes = size_of(bits.element());
  bits = reinterpret(bits, ElementType::uint8);
  if (to_halves && !from_halves) {
    bits = unsqueeze(bits, {bits.rank()});
    bits = reshape(concatenate({bits, shifted(Operation::shift_right, bits)}, bits.rank() - 1),
                   join(whole, {2 * bytes}));
  }
  return from_codes(bits, type);
}

}  // namespace

Operand from_codes(const Value& codes, const Type& type) {
  Operand operand(decode(codes, *type.small));
  operand.codes = codes;
  operand.small = type.small;
  return operand;
}

Value stored_form(const Operand& operand) {
  if (operand.small == nullptr) return operand.tensor;
  return operand.codes ? operand.codes : encode(operand.tensor, *operand.small, false);
}

Operand rounded(const Operand& operand, const Type& type) {
  if (operand.small == type.small) return operand;
  return from_codes(encode(operand.tensor, *type.small, false), type);
}

Operands translate_small(const std::string& name, const Registry::Entry& entry, Call& call) {
  static const std::set<std::string_view> kOnBits = {"bitcast",           "count_leading_zeros",
                                                     "next_after",        "popcnt",
                                                     "rng_bit_generator", "shift_right_logical"};
  if (kOnBits.contains(name))
    fail("it is not supported for types narrower than 16-bit floats and 8-bit integers");
  if (name == "bitcast_convert") {
    call.expect_count(1);
    call.input(0);
    return {cast_bits(call.operands()[0], call.result_type())};
  }
  if (call.count() != 1) {
    Operands results = entry.translate(call);
    // Hexadecimal constants are codes already.
    if (name == "constant" && results[0].tensor.element() != call.result_element())
      return {from_codes(results[0].tensor, call.result_type())};
    return results;
  }
  const Operand& source = call.operands()[0];
  if (entry.kind == Registry::Kind::movement && source.codes &&
      source.small == call.result_type().small) {
    Call on_codes = call.with({source.codes});
    return {from_codes(entry.translate(on_codes)[0].tensor, call.result_type())};
  }
  const SmallType* to = name == "convert" ? call.result_type().small : nullptr;
  if (to != nullptr && to->is_integer() && is_float(call.input(0).element()))
    return {cast(clamp(source.tensor, to->lowest(), to->lowest() + 15), call.result_element())};
  return entry.translate(call);
}

}  // namespace sessile::hlo
