#include "plan/analysis/known_values.h"

#include <algorithm>

namespace sessile::plan {
namespace {

/// Shared parts are worked out again for each use, so this bounds the time.
constexpr int kMostSteps = 256;

class Evaluator {
 public:
  explicit Evaluator(const Plan& plan) : plan_(plan) {}

  std::optional<Literal> value_of(const Scalar& node) {
    const std::vector<Expr>& indices = node->indices;
    if (++steps_ > kMostSteps ||
        !std::ranges::all_of(indices, [](const Expr& each) { return each.constant().has_value(); }))
      return std::nullopt;
    switch (node->kind) {
      case ScalarKind::literal:
        return node->literal;
      case ScalarKind::index:
        return Literal::from_integer(node->type, indices[0].offset());
      case ScalarKind::load:
        return element_of(node->buffer, indices[0].offset());
      case ScalarKind::choice:
        return value_of(node->operands[simplify(indices) ? 0 : 1]);
      default:
        break;
    }
    if (node->kind == ScalarKind::reduced || node->operation == Operation::checked_index)
      return std::nullopt;
    std::vector<Literal> operands;
    for (const Scalar& operand : node->operands) {
      const auto value = value_of(operand);
      if (!value) return std::nullopt;
      operands.push_back(*value);
    }
    return sessile::apply(node->operation, node->type, operands);
  }

 private:
  std::optional<Literal> element_of(BufferId id, int64_t position) {
    const Buffer& buffer = plan_.buffers[id];
    if (buffer.storage == Storage::constant) return buffer.constant.get(position);
    for (const Kernel& kernel : plan_.preparation) {
      for (const Stage& stage : kernel.stages) {
        const auto store = std::ranges::find(stage.stores, id, &Store::buffer);
        if (store == stage.stores.end()) continue;
        const auto place =
            stage.reduction ? std::nullopt
                            : invert(store->coordinates[0], element_count(buffer.shape), position);
        return place ? value_of(substitute(store->value, *place)) : std::nullopt;
      }
    }
    return std::nullopt;
  }

  const Plan& plan_;
  int steps_ = 0;
};

}  // namespace

std::optional<Literal> known_value(const Scalar& scalar, const Plan& plan) {
  return Evaluator(plan).value_of(scalar);
}

}  // namespace sessile::plan
