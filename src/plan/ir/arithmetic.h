#pragma once

#include "plan/ir/scalar.h"

// Short ways to write scalars, for passes that compose new ones.
namespace sessile::plan {

inline Scalar make_number(ElementType type, double value) {
  return make_literal(Literal::from_double(type, value));
}

/// Any operation but a conversion, whose type follows from the operands.
inline Scalar apply(Operation operation, std::vector<Scalar> operands) {
  const ElementType type = is_comparison(operation) ? ElementType::boolean : operands.back()->type;
  return make_operation(operation, type, std::move(operands));
}

inline Scalar cast(const Scalar& value, ElementType type) {
  return value->type == type ? value : make_operation(Operation::cast, type, {value});
}

inline bool is(const Scalar& node, Operation operation) {
  return node->kind == ScalarKind::operation && node->operation == operation;
}

/// The scalar, with a value in place of the reduction's result.
inline Scalar with_reduced(const Scalar& scalar, const Scalar& value) {
  return rewrite({scalar}, {}, [&](const Scalar& node) {
    return node->kind == ScalarKind::reduced ? value : node;
  })[0];
}

}  // namespace sessile::plan
