#include "backend/isa/compiler/select/products.h"

#include <algorithm>

#include "backend/isa/compiler/select/factors.h"
#include "backend/isa/compiler/select/rewriting.h"
#include "ops/elementwise.h"
#include "ops/movement.h"
#include "ops/reduction.h"

namespace sessile::isa {
namespace {

using ops::Value;

constexpr ElementType kSum = ElementType::int32;
/// Two bytes less their zero points multiply to at most this.
constexpr int64_t kLargestProduct = int64_t{255} * 255;

class Rewriter {
 public:
  Rewriter(const Terms& terms, const Repertoire& repertoire, ops::Builder& builder,
           const std::vector<NodeId>& copies)
      : source_(terms.graph()),
        terms_(terms),
        repertoire_(repertoire),
        builder_(builder),
        copies_(copies) {}

  Value run(NodeId id) && {
    const graph::Node& node = source_[id];
    if (node.as<graph::Reduce>() == nullptr || terms_.is_constant(id)) return {};
    const graph::Node& product = source_[node.inputs[0]];
    if (!ops::fixed_sizes(product.type.shape) || element_count(product.type.shape) == 0) return {};
    take_shape(product.type.shape, node.type.shape.size());
    if (!is_product(source_, node)) return pooling(node);
    std::array<Element, 2> operands = {Element{product.inputs[0], variables_},
                                       Element{product.inputs[1], variables_}};
    const int64_t block = repertoire_.holds_codes() && reduced_.size() == 1
                              ? block_of(terms_, operands, reduced_[0])
                              : 0;
    if (block <= 1) return exposed(operands, node);
    // Each block is a product of its own.
    take_shape(ops::join(node.type.shape, {shape_.back() / block, block}),
               node.type.shape.size() + 1);
    for (Element& operand : operands)
      operand.at.back() = variables_.end()[-2] * block + variables_.back();
    return ops::reduce_last(Operation::add, exposed(operands, node), 1);
  }

 private:
  void take_shape(const Shape& shape, size_t kept) {
    shape_ = shape;
    result_shape_ = ops::part(shape, 0, static_cast<int>(kept));
    variables_ = axis_variables(shape_);
    reduced_ = ops::part(variables_, static_cast<int>(kept));
  }

  Value pooling(const graph::Node& node) {
    const graph::Node& windows = source_[node.inputs[0]];
    const auto* view = windows.as<graph::View>();
    if (view == nullptr || view->map.size() != 2 || !is_closed(view->map[0])) return {};
    const auto& [guard, position, at] = view->map[0];
    const std::optional<Literal>& fill = terms_.uniform(windows.inputs[view->map[1].source]);
    const NodeId image = windows.inputs[position];
    if (!fill || !ops::fixed_sizes(source_[image].type.shape)) return {};
    Coordinates axes;
    const Value padded = window(Value(builder_, copies_[image]), {image, at, guard},
                                ops::scalar(builder_, *fill), axes);
    const auto& reduce = *node.as<graph::Reduce>();
    return ops::reduce_last(reduce.operation, ops::plain_view(padded, shape_, axes), reduce.count);
  }

  /// A value with the product's result's shape.
  Value spread(const Element& element) {
    if (element.role == Element::Role::constant) return ops::scalar(builder_, element.literal);
    return ops::plain_view(Value(builder_, copies_[element.node]), result_shape_, element.at);
  }

  /// The source padded with `fill`, then viewed along the axes of the product that it varies with.
  /// `axes` gets those.
  Value window(Value value, const Element& element, const Value& fill, Coordinates& axes) {
    Substitution compact;
    Shape shape;
    for (size_t axis = 0; axis < variables_.size(); ++axis) {
      if (variables_[axis].constant() ||
          (axis < result_shape_.size() && !element.depends_on(variables_[axis])))
        continue;
      shape.push_back(shape_[axis]);
      compact[static_cast<int>(axis)] = Expr::variable(static_cast<int>(axes.size()), shape_[axis]);
      axes.push_back(variables_[axis]);
    }
    Element read = element.with(compact);
    Shape before(value.rank());
    Shape after(value.rank());
    Guard unmet = read.real;
    for (int axis = 0; axis < value.rank(); ++axis) {
      const Interval reach = read.at[axis].interval();
      if (std::erase(unmet, read.at[axis]) > 0) before[axis] = -reach.lower;
      if (std::erase(unmet, value.size(axis) - 1 - read.at[axis]) > 0)
        after[axis] = reach.upper + 1 - value.size(axis);
    }
    if (!unmet.empty()) return ops::guarded_view(value, shape, read.real, read.at, fill);
    if (!read.real.empty()) value = ops::pad(value, before, after, ops::PadMode::constant, fill);
    for (int axis = 0; axis < value.rank(); ++axis) read.at[axis] = read.at[axis] + before[axis];
    return ops::plain_view(value, shape, read.at);
  }

  Value sum_of_products(const Value& left, const Value& right) {
    graph::Graph& graph = builder_.graph();
    return {builder_, graph.reduce(Operation::add,
                                   graph.map(Operation::multiply, {left.node(), right.node()}),
                                   static_cast<int>(reduced_.size()))};
  }

  /// The signedness that an instruction multiplies, with as few changes as can be.
  std::optional<std::pair<ElementType, ElementType>> byte_types(
      const std::array<Factor, 2>& factors) const {
    std::optional<std::pair<ElementType, ElementType>> best;
    int least = INT32_MAX;
    for (const auto& [first, second] : repertoire_.factor_types()) {
      if (!is_byte(first) || !is_byte(second)) continue;
      for (const auto& pair : {std::pair(first, second), std::pair(second, first)}) {
        // A constant that changes sign gains a zero point, and the other factor must be summed.
        const auto change = [&](const Factor& factor, ElementType type) {
          if (terms_.type_of(factor.source) == type) return 0;
          return terms_.is_constant(factor.source.node) ? 2 : 1;
        };
        const int changes = change(factors[0], pair.first) + change(factors[1], pair.second);
        if (changes < least) best = pair;
        least = std::min(least, changes);
      }
    }
    return best;
  }

  Value integer_product(const std::array<Factor, 2>& factors,
                        const std::array<ElementType, 2>& types, ElementType result_type) {
    const std::string origin = builder_.origin();
    std::array<Value, 2> spreads;
    std::array<Value, 2> sums;
    std::array<Value, 2> zero_points;
    for (const size_t side : {0, 1}) {
      const Factor& factor = factors[side];
      builder_.set_origin(factor.origin);
      Value bytes(builder_, copies_[factor.source.node]);
      Value zero_point = ops::scalar(builder_, {kSum, 0});
      if (const std::optional<Element>& given = factor.zero_point) {
        const bool is_single = given->role == Element::Role::whole &&
                               std::ranges::none_of(given->at, &Expr::has_variables);
        zero_point = is_single
                         ? ops::plain_view(Value(builder_, copies_[given->node]), {}, given->at)
                         : spread(*given);
      }
      if (zero_point.rank() > 0 && !factor.source.real.empty()) return {};
      if (bytes.element() != types[side]) {
        const Value sign = ops::scalar(builder_, {bytes.element(), 0x80});
        bytes = ops::bit_cast(ops::map(Operation::bitwise_xor, {bytes, sign}), types[side]);
        zero_point = zero_point + (is_signed_integer(types[side]) ? -128.0 : 128.0);
      }
      Coordinates axes;
      const Value fill = zero_point.rank() == 0 ? ops::cast(zero_point, types[side]) : Value();
      const Value wide = ops::cast(window(bytes, factor.source, fill, axes), kSum);
      spreads[side] = ops::plain_view(wide, shape_, axes);
      const int kept =
          wide.rank() - static_cast<int>(std::ranges::count_if(reduced_, &Expr::has_variables));
      sums[side] = ops::plain_view(ops::sum(wide, ops::axis_range(kept, wide.rank()), false),
                                   result_shape_, ops::part(axes, 0, kept));
      const auto uniform = ops::uniform_element(zero_point);
      if (!uniform || uniform->bits != 0) zero_points[side] = zero_point;
    }
    builder_.set_origin(origin);
    Value result = sum_of_products(spreads[0], spreads[1]);
    // The sum of (a - y)(b - z) is that of ab, less y times that of (b - z), less z times that of
    // a.
    const size_t first = terms_.is_constant(factors[0].source.node) ? 1 : 0;
    const size_t second = 1 - first;
    builder_.set_origin(factors[first].origin);
    Value correction;
    if (zero_points[first]) {
      const auto depth = static_cast<double>(element_count(extents_of(reduced_)).offset());
      correction =
          -zero_points[first] *
          (zero_points[second] ? sums[second] - zero_points[second] * depth : sums[second]);
    }
    if (zero_points[second]) {
      const Value term = -zero_points[second] * sums[first];
      correction = correction ? correction + term : term;
    }
    if (correction) result = result + correction;
    return scaled(ops::cast(result, result_type), factors);
  }

  Value scaled(const Value& result, const std::array<Factor, 2>& factors) {
    Value scale;
    for (const Factor& factor : factors) {
      for (const Element& each : factor.scales) scale = scale ? scale * spread(each) : spread(each);
    }
    return scale ? result * scale : result;
  }

  Value exposed(const std::array<Element, 2>& operands, const graph::Node& node) {
    const ElementType type = node.type.element;
    const auto left = as_dequantized(terms_, operands[0], reduced_);
    const auto right = as_dequantized(terms_, operands[1], reduced_);
    // Integer sums wrap by definition, but a float sum must not.
    if (left && right &&
        (type == kSum ||
         element_count(extents_of(reduced_)).offset() <= INT32_MAX / kLargestProduct)) {
      if (const auto types = byte_types({*left, *right})) {
        if (Value result = integer_product({*left, *right}, {types->first, types->second}, type))
          return result;
      }
    }
    const auto factor_of = [&](const Element& operand) {
      const std::optional<Factor> unscaled =
          repertoire_.holds_codes() ? as_unscaled(terms_, operand, reduced_) : std::nullopt;
      return unscaled.value_or(as_plain(terms_, operand));
    };
    const std::array factors = {factor_of(operands[0]), factor_of(operands[1])};
    builder_.set_origin(node.origin);
    std::array<Value, 2> spreads;
    for (const size_t side : {0, 1}) {
      const Value value(builder_, copies_[factors[side].source.node]);
      Coordinates axes;
      const Value narrow = window(value, factors[side].source, ops::scalar_like(value, 0), axes);
      spreads[side] = ops::plain_view(ops::cast(narrow, type), shape_, axes);
    }
    return scaled(sum_of_products(spreads[0], spreads[1]), factors);
  }

  const graph::Graph& source_;
  const Terms& terms_;
  const Repertoire& repertoire_;
  ops::Builder& builder_;
  const std::vector<NodeId>& copies_;
  // These describe the product that is being rewritten.
  Shape shape_;
  Shape result_shape_;
  Coordinates variables_;
  Coordinates reduced_;
};

}  // namespace

graph::Graph expose_products(const graph::Graph& graph, const Repertoire& repertoire) {
  const Terms terms(graph);
  return rewrite_nodes(graph,
                       [&](ops::Builder& builder, NodeId id, const std::vector<NodeId>& copies) {
                         return Rewriter(terms, repertoire, builder, copies).run(id);
                       });
}

}  // namespace sessile::isa
