#pragma once

// A tensor of 8-bit floats or 4-bit integers is computed with in a wider type, and rounded after
// each instruction. Ports and bit casts take its codes, one to a byte.

#include "frontend/hlo/registry.h"

namespace sessile::hlo {

/// For a small type. `codes` are bytes.
Operand from_codes(const Value& codes, const Type& type);
/// The codes of an operand of a small type, and otherwise its tensor.
Value stored_form(const Operand& operand);
/// Holds an operand of the wider type to the values of the small one.
Operand rounded(const Operand& operand, const Type& type);

/// An instruction with an operand or a result of a small type.
Operands translate_small(const std::string& name, const Registry::Entry& entry, Call& call);

}  // namespace sessile::hlo
