#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "base/operation.h"
#include "index/index_map.h"

namespace sessile::plan {

/// A position in `Plan::buffers`. It is also the table number of lookups in a plan.
using BufferId = int;

struct ScalarNode;
/// What a stage computes for one element: an immutable expression with shared subexpressions.
using Scalar = std::shared_ptr<const ScalarNode>;

enum class ScalarKind : uint8_t {
  literal,
  index,      ///< `indices[0]`, as an int64.
  load,       ///< From `buffer` at `indices`.
  operation,  ///< On `operands`.
  /// `operands[0]` where the guard in `indices` holds, else `operands[1]`. Loads and lookups on the
  /// side that is not chosen may be out of range, and must not happen.
  choice,
  reduced,  ///< The result of the stage's reduction.
};

struct ScalarNode {
  ScalarKind kind = ScalarKind::literal;
  ElementType type = ElementType::float32;
  Operation operation = Operation::add;
  Literal literal;
  BufferId buffer = -1;
  /// The buffer that a load first named, if that has since moved into this one, or -1.
  BufferId tensor = -1;
  std::vector<Expr> indices;
  std::vector<Scalar> operands;
  uint64_t hash = 0;
};

Scalar make_literal(Literal value);
Scalar make_index(Expr value);
Scalar make_load(ElementType type, BufferId buffer, Coordinates coordinates, BufferId tensor = -1);
Scalar make_operation(Operation operation, ElementType type, std::vector<Scalar> operands);
/// Gives one side alone when the guard can be decided.
Scalar make_choice(const Guard& guard, Scalar inside, Scalar outside);
Scalar make_reduced(ElementType type);

/// Calls `visitor` once on each distinct node, operands first.
void visit(const std::vector<Scalar>& roots, const std::function<void(const Scalar&)>& visitor);

/// Rebuilds the expressions, operands first: `on_index` maps every index expression, and then
/// `on_node` may replace the rebuilt node. Either may be empty.
using IndexRewrite = std::function<Expr(const Expr&)>;
using NodeRewrite = std::function<Scalar(const Scalar&)>;
std::vector<Scalar> rewrite(const std::vector<Scalar>& roots, const IndexRewrite& on_index,
                            const NodeRewrite& on_node = {});

Scalar substitute(const Scalar& scalar, const Substitution& values);
bool are_equal(const Scalar& left, const Scalar& right);
/// The scalar in terms of the axis variables that take the place of these, for comparing it.
Scalar by_position(const Scalar& value, const std::vector<Expr>& variables);

bool depends_on(const Scalar& scalar, const Expr& variable);

}  // namespace sessile::plan
