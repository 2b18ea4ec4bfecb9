#pragma once

// The operators and scalar functions of both languages, and how they mix types.

#include <vector>

#include "frontend/tile/syntax.h"
#include "ops/value.h"

namespace sessile::tile {

using ops::Value;

struct Operand {
  Value value;
  /// Literals and sizes, and what is computed from them alone. They are scalars of the widest type
  /// of their kind, and take the precision of the tensors that they meet.
  bool is_weak = false;
  /// Of a `prng_step`, whose `value` holds the numbers that it drew.
  Value next_state;
};

Operand weak_integer(ops::Builder& builder, int64_t value);
Operand literal(ops::Builder& builder, const Token& number);
/// A weak operand as int32, if it fits, or as float32.
Value settled(const Operand& operand);
/// The value of a weak integer.
std::optional<int64_t> as_integer(const Operand& operand);

/// The operands in their common type. Floats win over integers, and wide types over narrow ones.
std::vector<Value> promote(const std::vector<Operand>& operands);

/// Integers divide toward zero in Tile, and downward in Tensor Comprehensions.
Operand apply_operator(std::string_view sign, const std::vector<Operand>& operands,
                       Function::Language language);
Operand apply_function(std::string_view name, const std::vector<Operand>& operands);
void expect_count(std::string_view function, size_t expected, size_t found);

/// For "+", "*", ">" or "<". Booleans are counted by a sum, and otherwise stay booleans.
Operation reduction_for(std::string_view aggregation, ElementType type);

}  // namespace sessile::tile
