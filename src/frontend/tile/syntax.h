#pragma once

// Both languages, as parsed. Tokens point into the text, which must outlive them.

#include <optional>
#include <vector>

#include "base/element_type.h"
#include "frontend/tile/text.h"

namespace sessile::tile {

inline constexpr int kDeepestExpression = 500;

struct Expression {
  enum class Kind : uint8_t {
    number,
    name,
    call,       ///< Of a function, or an access to a tensor. The token is the name.
    operation,  ///< The token is its sign, "?" for a choice, or the number in `2i`.
    dimension,  ///< `T.1`: the token is the tensor, and the operand the axis.
  };

  Kind kind = Kind::number;
  Token token;
  std::vector<Expression> operands;
  int depth = 1;
};

struct Declaration {
  Token name;
  std::optional<ElementType> type;
  /// Names and numbers. Nothing stands for any shape.
  std::optional<std::vector<Expression>> sizes;
};

/// In Tile `subject < first`. In Tensor Comprehensions `subject in first:second`, `subject = first`
/// or `exists subject`.
struct Clause {
  enum class Kind : uint8_t { bound, range, binding, existence };

  Kind kind = Kind::bound;
  Expression subject;
  Expression first;
  Expression second;
};

struct Statement {
  Token target;
  std::vector<Expression> indices;
  /// "+", "*", ">", "<" or "=". An elementwise statement of Tile has none.
  std::string_view aggregation;
  Expression value;
  std::vector<Clause> clauses;
  // Of Tile alone.
  std::vector<Expression> sizes;
  std::optional<Expression> otherwise;
  /// Of Tensor Comprehensions alone: whether it has the "!".
  bool starts_afresh = false;
};

struct Function {
  enum class Language : uint8_t { tile, comprehensions };

  Language language = Language::tile;
  std::vector<Declaration> inputs;
  std::vector<Declaration> outputs;
  std::vector<Statement> statements;
};

Function parse(std::string_view text);

/// The type that Tensor Comprehensions call by this name.
std::optional<ElementType> type_named(std::string_view name);

/// Calls `visitor` on the expression and then on all that it holds, from left to right.
template <typename Visitor>
void walk(const Expression& expression, const Visitor& visitor) {
  visitor(expression);
  for (const Expression& operand : expression.operands) walk(operand, visitor);
}

}  // namespace sessile::tile
