#include "plan/ir/scalar.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "base/hash.h"

namespace sessile::plan {
namespace {

ScalarNode node_of(ScalarKind kind, ElementType type) {
  ScalarNode node;
  node.kind = kind;
  node.type = type;
  return node;
}

Scalar finish(ScalarNode node) {
  node.hash = mix(mix(static_cast<uint64_t>(node.kind), static_cast<uint64_t>(node.operation)),
                  mix(node.literal.bits, node.buffer));
  for (const Expr& index : node.indices) node.hash = mix(node.hash, index.hash());
  for (const Scalar& operand : node.operands) {
    node.hash = mix(node.hash, operand->hash);
  }
  return std::make_shared<const ScalarNode>(std::move(node));
}

struct HashOfNode {
  size_t operator()(const Scalar& node) const { return node->hash; }
};

/// Operands are compared by address, so they must have been shared already.
struct SameNode {
  bool operator()(const Scalar& left, const Scalar& right) const {
    const auto fields = [](const ScalarNode& of) {
      return std::tie(of.kind, of.type, of.operation, of.literal, of.buffer, of.tensor, of.indices,
                      of.operands);
    };
    return fields(*left) == fields(*right);
  }
};

bool is_same_element(const ScalarNode& left, const ScalarNode& right) {
  return &left == &right || (left.kind == ScalarKind::load && right.kind == ScalarKind::load &&
                             left.buffer == right.buffer && left.indices == right.indices);
}

class Rewriter {
 public:
  Rewriter(const IndexRewrite& on_index, const NodeRewrite& on_node)
      : on_index_(on_index), on_node_(on_node) {}

  Scalar operator()(const Scalar& scalar) {
    if (const auto found = done_.find(scalar.get()); found != done_.end()) return found->second;
    ScalarNode node = *scalar;
    if (on_index_) std::ranges::transform(node.indices, node.indices.begin(), on_index_);
    for (Scalar& operand : node.operands) operand = (*this)(operand);
    // Pieces that have moved side by side into one buffer are one piece.
    if (node.kind == ScalarKind::choice && is_same_element(*node.operands[0], *node.operands[1])) {
      return done_[scalar.get()] = node.operands[1];
    }
    Scalar result = scalar;
    if (node.kind == ScalarKind::choice && node.indices != scalar->indices) {
      result = make_choice(node.indices, node.operands[0], node.operands[1]);
      // A side that stands in for the choice has been through `on_node` already.
      if (std::ranges::find(node.operands, result) != node.operands.end()) {
        return done_[scalar.get()] = result;
      }
    } else if (node.indices != scalar->indices || node.operands != scalar->operands) {
      result = finish(std::move(node));
    }
    if (on_node_) result = on_node_(result);
    return done_[scalar.get()] = *shared_.insert(result).first;
  }

 private:
  const IndexRewrite& on_index_;
  const NodeRewrite& on_node_;
  std::unordered_map<const ScalarNode*, Scalar> done_;
  std::unordered_set<Scalar, HashOfNode, SameNode> shared_;
};

void visit_once(const Scalar& scalar, std::unordered_set<const ScalarNode*>& seen,
                const std::function<void(const Scalar&)>& visitor) {
  if (!seen.insert(scalar.get()).second) return;
  for (const Scalar& operand : scalar->operands) visit_once(operand, seen, visitor);
  visitor(scalar);
}

}  // namespace

Scalar make_literal(Literal value) {
  ScalarNode node = node_of(ScalarKind::literal, value.type);
  node.literal = value;
  return finish(std::move(node));
}

Scalar make_index(Expr value) {
  if (const auto constant = value.constant()) {
    return make_literal(Literal::from_integer(ElementType::int64, *constant));
  }
  ScalarNode node = node_of(ScalarKind::index, ElementType::int64);
  node.indices = {std::move(value)};
  return finish(std::move(node));
}

Scalar make_load(ElementType type, BufferId buffer, Coordinates coordinates, BufferId tensor) {
  ScalarNode node = node_of(ScalarKind::load, type);
  node.buffer = buffer;
  node.tensor = tensor;
  node.indices = std::move(coordinates);
  return finish(std::move(node));
}

Scalar make_operation(Operation operation, ElementType type, std::vector<Scalar> operands) {
  ScalarNode node = node_of(ScalarKind::operation, type);
  node.operation = operation;
  node.operands = std::move(operands);
  return finish(std::move(node));
}

Scalar make_choice(const Guard& guard, Scalar inside, Scalar outside) {
  auto open = simplify(guard);
  if (!open) return outside;
  if (open->empty()) return inside;
  ScalarNode node = node_of(ScalarKind::choice, inside->type);
  node.indices = *std::move(open);
  node.operands = {std::move(inside), std::move(outside)};
  return finish(std::move(node));
}

Scalar make_reduced(ElementType type) { return finish(node_of(ScalarKind::reduced, type)); }

void visit(const std::vector<Scalar>& roots, const std::function<void(const Scalar&)>& visitor) {
  std::unordered_set<const ScalarNode*> seen;
  for (const Scalar& root : roots) visit_once(root, seen, visitor);
}

std::vector<Scalar> rewrite(const std::vector<Scalar>& roots, const IndexRewrite& on_index,
                            const NodeRewrite& on_node) {
  Rewriter rewriter(on_index, on_node);
  std::vector<Scalar> results;
  results.reserve(roots.size());
  for (const Scalar& root : roots) results.push_back(rewriter(root));
  return results;
}

Scalar substitute(const Scalar& scalar, const Substitution& values) {
  return rewrite({scalar}, [&](const Expr& index) { return substitute(index, values); })[0];
}

bool are_equal(const Scalar& left, const Scalar& right) {
  // Rewriting makes equal nodes one.
  const std::vector<Scalar> both = rewrite({left, right}, {});
  return both[0] == both[1];
}

Scalar by_position(const Scalar& value, const std::vector<Expr>& variables) {
  const Coordinates axes = axis_variables(extents_of(variables));
  Substitution renaming;
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    if (!variables[axis].constant()) renaming[number_of(variables[axis])] = axes[axis];
  }
  return substitute(value, renaming);
}

bool depends_on(const Scalar& scalar, const Expr& variable) {
  bool found = false;
  plan::visit({scalar}, [&](const Scalar& node) {
    found = found || std::ranges::any_of(node->indices, [&](const Expr& index) {
              return depends_on(index, variable);
            });
  });
  return found;
}

}  // namespace sessile::plan
