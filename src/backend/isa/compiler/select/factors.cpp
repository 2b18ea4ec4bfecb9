#include "backend/isa/compiler/select/factors.h"

#include <algorithm>
#include <deque>
#include <numeric>

#include "ops/movement.h"
#include "plan/analysis/quantized.h"
#include "plan/ir/arithmetic.h"

namespace sessile::isa {
namespace {

using plan::Scalar;

/// Looks through views, and through padding with zeros if that is allowed.
Element descend(const Terms& terms, Element element, bool may_pad) {
  const graph::Graph& graph = terms.graph();
  while (true) {
    const graph::Node& node = graph[element.node];
    const auto* view = node.as<graph::View>();
    if (view == nullptr || !ops::fixed_sizes(graph[node.inputs[0]].type.shape)) return element;
    const Piece& piece = view->map[0];
    const auto& fill = terms.uniform(node.inputs[view->map.back().source]);
    const bool is_padding = view->map.size() == 2 && may_pad && fill && fill->bits == 0;
    if (!is_closed(piece) || (view->map.size() > 1 && !is_padding)) return element;
    const Substitution values = substitution_of(element.at);
    element = {node.inputs[piece.source], substitute(piece.coordinates, values),
               ops::join(element.real, substitute(piece.guard, values))};
  }
}

/// The element, if it is the same for every term of a sum.
std::optional<Element> steady(const Terms& terms, const Element& given,
                              const Coordinates& reduced) {
  const Element element = terms.resolve({given.node, given.at});
  const auto is_reduced = [&](const Expr& variable) { return element.depends_on(variable); };
  // Where the factor is padding, coordinates that vary could be out of range.
  const bool is_safe =
      given.real.empty() || element.role == Element::Role::constant ||
      std::ranges::all_of(ops::axis_range(0, std::ssize(element.at)), [&](int axis) {
        return is_nonnegative(element.at[axis]) &&
               is_nonnegative(terms.graph()[element.node].type.shape[axis] - 1 - element.at[axis]);
      });
  return !is_safe || std::ranges::any_of(reduced, is_reduced) ? std::nullopt
                                                              : std::optional(element);
}

bool is_byte_valued(const graph::Graph& graph, const Element& element, ElementType type) {
  const auto fits = [&](const Literal& value) {
    return Literal::from_integer(type, value.as_integer()).as_integer() == value.as_integer();
  };
  if (element.role == Element::Role::constant) return fits(element.literal);
  if (const auto* constant = graph[element.node].as<graph::Constant>()) {
    int64_t position = 0;
    while (position < constant->value.size() && fits(constant->value.get(position))) ++position;
    return position == constant->value.size();
  }
  const auto* map = graph[element.node].as<graph::Map>();
  return map != nullptr && map->operation == Operation::cast &&
         graph[graph[element.node].inputs[0]].type.element == type;
}

/// Elements of nodes, as loads. Only exact types are looked through, and with `decodes` all that
/// turns a byte into a float.
class NodeSources final : public plan::Sources {
 public:
  explicit NodeSources(const Terms& terms, bool decodes = false)
      : terms_(terms), decodes_(decodes) {}

  Scalar load(const Element& element, bool may_pad, const std::string& reader) const {
    loads_.push_back({element, may_pad, reader});
    return plan::make_load(terms_.type_of(element), static_cast<int>(loads_.size()) - 1, {});
  }
  const Element& element_of(const Scalar& load) const { return loads_[load->buffer].element; }
  const std::string& reader_of(const Scalar& load) const { return loads_[load->buffer].reader; }
  /// The other operand of the operation that reads it.
  const Element& partner_of(const Scalar& load) const {
    return loads_[load->buffer + (loads_[load->buffer].is_first ? 1 : -1)].element;
  }
  Element beneath_views(const Scalar& load) const {
    return descend(terms_, element_of(load), loads_[load->buffer].may_pad);
  }

  Scalar definition_of(const Scalar& value) const override {
    if (value->kind != plan::ScalarKind::load) return value;
    Element element = beneath_views(value);
    if (const auto& number = terms_.uniform(element.node); number && decodes_)
      return plan::make_literal(*number);
    // A code is read several times as it is decoded, and must be seen to be one.
    if (decodes_ && value->type == ElementType::uint8) {
      const auto first = std::ranges::find(loads_, element_of(value), &Load::element);
      const auto number = static_cast<int>(first - loads_.begin());
      return number == value->buffer ? value : plan::make_load(value->type, number, {});
    }
    const graph::Node& node = terms_.graph()[element.node];
    const auto* map = node.as<graph::Map>();
    if (map == nullptr ||
        (value->type != ElementType::int32 && value->type != ElementType::float32 &&
         (!decodes_ || is_byte(value->type) || is_float(value->type))) ||
        (map->operation == Operation::cast &&
         is_float(terms_.graph()[node.inputs[0]].type.element)))
      return value;
    // Zeros beneath a zero point are not the zeros that pad the factor.
    const bool may_pad = loads_[value->buffer].may_pad && map->operation != Operation::subtract;
    std::vector<Scalar> operands;
    for (const NodeId input : node.inputs) {
      element.node = input;
      operands.push_back(load(element, may_pad, node.origin));
      loads_.back().is_first = operands.size() == 1;
    }
    return plan::make_operation(map->operation, value->type, std::move(operands));
  }

 private:
  struct Load {
    Element element;
    bool may_pad = false;
    std::string reader;
    bool is_first = false;
  };

  Scalar stored_in(const Scalar& load) const override {
    const Scalar definition = definition_of(load);
    return definition == load ? nullptr : definition;
  }
  const Tensor* constant_of(const Scalar& load) const override {
    const auto* constant = terms_.graph()[beneath_views(load).node].as<graph::Constant>();
    return constant != nullptr ? &constant->value : nullptr;
  }

  const Terms& terms_;
  bool decodes_;
  mutable std::deque<Load> loads_;
};

}  // namespace

std::optional<Factor> as_dequantized(const Terms& terms, const Element& operand,
                                     const Coordinates& reduced) {
  const NodeSources sources(terms);
  const auto found = plan::as_quantized(sources.load(operand, true, ""), sources);
  if (!found || found->meaning) return std::nullopt;
  Scalar code = found->code;
  while (is(code, Operation::cast) && code->type == ElementType::int32)
    code = sources.definition_of(code->operands[0]);
  if (code->kind != plan::ScalarKind::load || !is_byte(code->type)) return std::nullopt;
  Factor factor{sources.beneath_views(code), {}, {}, sources.reader_of(code)};
  if (found->zero) {
    factor.zero_point = steady(terms, sources.element_of(found->zero), reduced);
    if (found->zero->type != ElementType::int32 || !factor.zero_point ||
        !is_byte_valued(terms.graph(), *factor.zero_point, code->type))
      return std::nullopt;
  }
  if (!found->scale) return factor;
  for (const Scalar& load : plan::loads_of({found->scale})) {
    const std::optional<Element> scale = steady(terms, sources.element_of(load), reduced);
    if (!scale) return std::nullopt;
    factor.scales.push_back(*scale);
  }
  return factor;
}

std::optional<Factor> as_unscaled(const Terms& terms, const Element& operand,
                                  const Coordinates& reduced) {
  const NodeSources sources(terms, true);
  const auto found = plan::as_quantized(sources.load(operand, false, ""), sources);
  const std::vector<Scalar> scales =
      found && found->scale ? plan::loads_of({found->scale}) : std::vector<Scalar>();
  if (scales.empty()) return std::nullopt;
  // The innermost scale was reached last.
  const Scalar innermost =
      std::ranges::max(scales, {}, [](const Scalar& load) { return load->buffer; });
  Factor factor = as_plain(terms, sources.partner_of(innermost));
  for (const Scalar& load : scales) {
    const std::optional<Element> scale = steady(terms, sources.element_of(load), reduced);
    if (!scale) return std::nullopt;
    factor.scales.push_back(*scale);
  }
  return factor;
}

int64_t block_of(const Terms& terms, std::span<const Element> operands, const Expr& reduced) {
  int64_t block = 0;
  for (const Element& operand : operands) {
    const NodeSources sources(terms, true);
    const auto found = plan::as_quantized(sources.load(operand, false, ""), sources);
    if (!found || !found->scale) continue;
    for (const Scalar& load : plan::loads_of({found->scale})) {
      const Element scale = terms.resolve(sources.element_of(load));
      for (const Expr& coordinate : scale.at) {
        visit_atoms(coordinate, [&](const Atom& atom) {
          if (atom->kind == AtomKind::quotient && depends_on(atom->left, reduced))
            block = std::gcd(block, atom->right.offset());
        });
      }
    }
  }
  return block > 0 && extent_of(reduced).offset() % block == 0 ? block : 0;
}

Factor as_plain(const Terms& terms, const Element& operand) {
  Element element = descend(terms, operand, true);
  const graph::Node& node = terms.graph()[element.node];
  const auto* map = node.as<graph::Map>();
  if (map == nullptr || map->operation != Operation::cast) return {element};
  element.node = node.inputs[0];
  return {descend(terms, element, true)};
}

}  // namespace sessile::isa
