// A product of quantised tensors is a sum of products of small integers, whether the model spells
// it with integer operators or dequantises first. Both operands then fit 16 bits, with their zero
// points subtracted, and a CPU multiplies and adds two such pairs in one step. Weights that fit a
// byte are kept in one.

#include <algorithm>
#include <utility>

#include "plan/analysis/access.h"
#include "plan/analysis/contraction.h"
#include "plan/analysis/dependences.h"
#include "plan/passes.h"

namespace sessile::plan {
namespace {

constexpr ElementType kWide = ElementType::int32;
constexpr ElementType kNarrow = ElementType::int16;

bool is(const Scalar& node, Operation operation) {
  return node->kind == ScalarKind::operation && node->operation == operation;
}

Scalar cast(const Scalar& value, ElementType type) {
  return make_operation(Operation::cast, type, {value});
}

/// `steps` times `scale`, which is null for an integer operand.
struct Quantized {
  Scalar steps;
  Scalar scale;
};

std::optional<Quantized> as_quantized(const Scalar& value) {
  if (value->type == kWide) return Quantized{value, nullptr};
  if (!is(value, Operation::multiply) || !is(value->operands[0], Operation::cast))
    return std::nullopt;
  const Scalar& steps = value->operands[0]->operands[0];
  return steps->type == kWide ? std::optional(Quantized{steps, value->operands[1]}) : std::nullopt;
}

struct Range {
  int64_t lowest = 0;
  int64_t highest = 0;

  template <typename Integer>
  bool fits() const {
    return std::in_range<Integer>(lowest) && std::in_range<Integer>(highest);
  }
  int64_t magnitude() const { return std::max(-lowest, highest); }
};

class Narrower {
 public:
  explicit Narrower(Plan& plan) : plan_(plan) {
    const std::vector<int> counts = count_writers(plan);
    for (Stage* stage : stages_of(plan)) {
      for (const Store& store : stage->stores) {
        if (counts[store.buffer] == 1 && !stage->is_sequential) writers_[store.buffer] = stage;
      }
    }
  }

  void narrow(Stage& stage) {
    const auto contraction = as_contraction(stage);
    if (!contraction || !is_known_before_running(contraction->right, plan_)) return;
    const Scalar& left = contraction->left;
    const bool is_padded = left->kind == ScalarKind::choice;
    const Scalar& load = is_padded ? left->operands[0] : left;
    const Store* source = store_of(load);
    const Expr& inner = stage.reduction->variables.back();
    if (source == nullptr || extent_of(inner).constant().value_or(1) % 2 != 0 ||
        stride_of(position_of(load, plan_), inner) != 1 ||
        (is_padded && !is_plain_padding(left, inner))) {
      return;
    }
    const auto first = as_quantized(source->value);
    const auto second = as_quantized(definition_of(contraction->right));
    if (!first || !second || (first->scale && first->scale->kind != ScalarKind::literal) ||
        (second->scale && !variables_in(second->scale, stage.reduction->variables).empty())) {
      return;
    }
    // Integer sums wrap by definition, but a float sum must not.
    const int64_t depth = element_count(extents_of(stage.reduction->variables)).interval().upper;
    const Range activations = range_of(first->steps);
    const Range weights = range_of(second->steps);
    const int64_t largest = activations.magnitude() * weights.magnitude();
    if (!activations.fits<int16_t>() || !weights.fits<int16_t>() ||
        (first->scale && depth > INT32_MAX / std::max<int64_t>(largest, 1))) {
      return;
    }
    Scalar narrow = make_load(kNarrow, narrow_copy(load->buffer, first->steps), load->indices);
    if (is_padded) narrow = make_choice(left->indices, narrow, make_literal({kNarrow, 0}));
    const Scalar weight = cast(second->steps, weights.fits<int8_t>() ? ElementType::int8 : kNarrow);
    stage.reduction->term =
        make_operation(Operation::multiply, kWide, {cast(narrow, kWide), cast(weight, kWide)});
    if (!first->scale) return;
    const ElementType type = first->scale->type;
    const Scalar sum =
        make_operation(Operation::multiply, type,
                       {cast(make_reduced(kWide), type),
                        make_operation(Operation::multiply, type, {first->scale, second->scale})});
    rewrite(stage, {},
            [&](const Scalar& node) { return node->kind == ScalarKind::reduced ? sum : node; });
  }

 private:
  static bool is_plain_padding(const Scalar& choice, const Expr& inner) {
    const Scalar& fill = choice->operands[1];
    return fill->kind == ScalarKind::literal && fill->literal.bits == 0 &&
           std::ranges::none_of(choice->indices, [&](const Expr& condition) {
             return depends_on(condition, inner);
           });
  }

  const Store* store_of(const Scalar& load) const {
    const auto writer =
        load->kind == ScalarKind::load ? writers_.find(load->buffer) : writers_.end();
    return writer == writers_.end()
               ? nullptr
               : &*std::ranges::find(writer->second->stores, load->buffer, &Store::buffer);
  }

  /// What a load of a prepared buffer would give, computed in place.
  Scalar definition_of(const Scalar& load) const {
    const Store* store = store_of(load);
    if (store == nullptr || writers_.at(load->buffer)->reduction) return load;
    const auto solution =
        invert(store->coordinates, plan_.buffers[load->buffer].shape, load->indices);
    return solution ? substitute(store->value, *solution) : load;
  }

  /// Bounds on an integer.
  Range range_of(const Scalar& value, int depth = 0) const {
    constexpr int kDeepest = 6;
    constexpr Range kUnknown = {INT32_MIN, INT32_MAX};
    const auto known = [&](const Range& range) { return range.fits<int16_t>() ? range : kUnknown; };
    if (value->kind == ScalarKind::literal && is_integer(value->type))
      return known({value->literal.as_integer(), value->literal.as_integer()});
    if (size_of(value->type) == 1)
      return is_signed_integer(value->type) ? Range{INT8_MIN, INT8_MAX} : Range{0, UINT8_MAX};
    if (depth == kDeepest || !is_signed_integer(value->type)) return kUnknown;
    if (value->kind == ScalarKind::load &&
        plan_.buffers[value->buffer].storage == Storage::constant) {
      const Tensor& tensor = plan_.buffers[value->buffer].constant;
      Range range;
      for (int64_t position = 0; position < tensor.size() && range.fits<int16_t>(); ++position) {
        const int64_t element = tensor.get(position).as_integer();
        range = position == 0
                    ? Range{element, element}
                    : Range{std::min(range.lowest, element), std::max(range.highest, element)};
      }
      return known(range);
    }
    if (const Store* store = store_of(value)) return range_of(store->value, depth + 1);
    if (is(value, Operation::cast)) return range_of(value->operands[0], depth + 1);
    if (!is(value, Operation::add) && !is(value, Operation::subtract)) return kUnknown;
    const Range left = range_of(value->operands[0], depth + 1);
    const Range right = range_of(value->operands[1], depth + 1);
    return known(is(value, Operation::add)
                     ? Range{left.lowest + right.lowest, left.highest + right.highest}
                     : Range{left.lowest - right.highest, left.highest - right.lowest});
  }

  BufferId narrow_copy(BufferId wide, const Scalar& steps) {
    if (const auto found = copies_.find(wide); found != copies_.end()) return found->second;
    Buffer buffer = plan_.buffers[wide];
    buffer.type = kNarrow;
    if (buffer.storage == Storage::output) buffer.storage = Storage::workspace;
    const BufferId narrow = copies_[wide] = plan_.add(std::move(buffer));
    std::vector<Store>& stores = writers_.at(wide)->stores;
    stores.push_back({narrow, std::ranges::find(stores, wide, &Store::buffer)->coordinates,
                      cast(steps, kNarrow)});
    return narrow;
  }

  Plan& plan_;
  std::map<BufferId, Stage*> writers_;
  std::map<BufferId, BufferId> copies_;
};

}  // namespace

void narrow_quantized_products(Plan& plan) {
  Narrower narrower(plan);
  for (Stage* stage : stages_of(plan)) narrower.narrow(*stage);
  remove_unread_stores(plan);
}

}  // namespace sessile::plan
