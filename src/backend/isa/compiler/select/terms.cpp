#include "backend/isa/compiler/select/terms.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/hash.h"
#include "ops/value.h"

namespace sessile::isa {
namespace {

using Role = Element::Role;

constexpr int kLongestClamp = 6;
constexpr int64_t kLargestComparedConstant = 1 << 16;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

bool any_depends_on(const std::vector<Expr>& expressions, const Expr& variable) {
  return std::ranges::any_of(expressions,
                             [&](const Expr& each) { return depends_on(each, variable); });
}

bool is_plain(const graph::Node& node) {
  const auto* view = node.as<graph::View>();
  return view != nullptr && view->map.size() == 1 && is_closed(view->map[0]);
}

std::pair<double, double> range_of(ElementType type) {
  if (is_float(type)) return {-kInfinity, kInfinity};
  const double count = std::ldexp(1, 8 * size_of(type));
  return is_signed_integer(type) ? std::pair(-count / 2, count / 2 - 1) : std::pair(0.0, count - 1);
}

/// Bounds are kept as doubles, which cannot tell all 64-bit integers apart.
bool has_exact_bounds(ElementType type) {
  return is_float(type) || (is_integer(type) && size_of(type) < 8);
}

bool is_exact(double value, ElementType type) {
  return Literal::from_double(type, value).as_double() == value;
}

/// Up to this, a float holds every integer.
double largest_count(ElementType type) {
  if (is_narrow_float(type)) return type == ElementType::bfloat16 ? 256 : 2048;
  return std::ldexp(1, type == ElementType::float32 ? 24 : 53);
}

bool is_number(const Element& element, double value) {
  return element.role == Role::constant && element.literal.as_double() == value;
}

Shape reduced_shape(const graph::Graph& graph, const graph::Node& node) {
  return ops::part(graph[node.inputs[0]].type.shape, static_cast<int>(node.type.shape.size()));
}

}  // namespace

Substitution substitution_of(const Coordinates& values) {
  Substitution result;
  for (const Expr& value : values) result.emplace(static_cast<int>(result.size()), value);
  return result;
}

bool is_closed(const Piece& piece) {
  bool is_so = true;
  for (const Expr& expression : ops::join(piece.guard, piece.coordinates)) {
    visit_atoms(expression, [&](const Atom& atom) {
      is_so = is_so && atom->kind != AtomKind::lookup && atom->kind != AtomKind::symbol;
    });
  }
  return is_so;
}

bool is_product(const graph::Graph& graph, const graph::Node& reduce) {
  const auto* sum = reduce.as<graph::Reduce>();
  const auto* map = sum != nullptr ? graph[reduce.inputs[0]].as<graph::Map>() : nullptr;
  return map != nullptr && sum->operation == Operation::add &&
         map->operation == Operation::multiply;
}

Element Element::with(const Substitution& values) const {
  Element result = *this;
  result.at = substitute(at, values);
  for (Guard* guard : {&result.real, &result.wanted}) {
    *guard = substitute(*guard, values);
    std::erase_if(*guard, [](const Expr& condition) { return is_nonnegative(condition); });
  }
  return result;
}

bool Element::depends_on(const Expr& variable) const {
  return any_depends_on(at, variable) || any_depends_on(real, variable);
}

uint64_t Element::hash() const {
  uint64_t result = mix(mix(node, static_cast<uint64_t>(role)), literal.bits + chunk_size);
  for (const Expr& coordinate : at) result = mix(result, coordinate.hash());
  return mix(result, accumulator);
}

Terms::Terms(const graph::Graph& graph) : graph_(graph) {
  for (NodeId id = 0; id < graph.size(); ++id) {
    facts_.push_back(facts_of(graph[id]));
    facts_[id].may_be_skipped = skip({id, Coordinates(graph[id].type.shape.size())}).has_value();
  }
}

Terms::Facts Terms::facts_of(const graph::Node& node) const {
  const size_t rank = node.type.shape.size();
  const bool is_pure = node.as<graph::Parameter>() == nullptr && node.as<graph::If>() == nullptr &&
                       node.as<graph::While>() == nullptr && node.as<graph::Extent>() == nullptr;
  Facts facts{
      is_pure && std::ranges::all_of(node.inputs, [&](NodeId id) { return is_constant(id); }),
      {},
      std::vector(rank, true)};
  if (const auto* constant = node.as<graph::Constant>()) {
    const Tensor& tensor = constant->value;
    int64_t same = 0;
    const int64_t size = tensor.size() <= kLargestComparedConstant ? tensor.size() : 0;
    while (same < size && tensor.get(same) == tensor.get(0)) ++same;
    if (size > 0 && same == size) facts.uniform = tensor.get(0);
  } else if (is_plain(node)) {
    const Piece& piece = node.as<graph::View>()->map[0];
    const Facts& source = facts_[node.inputs[piece.source]];
    facts.uniform = source.uniform;
    const Coordinates variables = axis_variables(node.type.shape);
    for (size_t axis = 0; axis < rank; ++axis) {
      facts.varying[axis] = false;
      for (size_t inner = 0; inner < piece.coordinates.size(); ++inner) {
        if (source.varying[inner] && depends_on(piece.coordinates[inner], variables[axis]))
          facts.varying[axis] = true;
      }
    }
  } else if (const auto* map = node.as<graph::Map>()) {
    std::vector<Literal> operands;
    facts.varying.assign(rank, false);
    for (const NodeId input : node.inputs) {
      if (const auto& value = uniform(input)) operands.push_back(*value);
      for (size_t axis = 0; axis < rank; ++axis)
        facts.varying[axis] = facts.varying[axis] || facts_[input].varying[axis];
    }
    if (operands.size() == node.inputs.size() && map->operation != Operation::checked_index)
      facts.uniform = apply(map->operation, node.type.element, std::span<const Literal>(operands));
  }
  if (facts.uniform) facts.varying.assign(rank, false);
  return facts;
}

ElementType Terms::type_of(const Element& element) const {
  return element.role == Role::constant ? element.literal.type : graph_[element.node].type.element;
}

Element Terms::tidy(Element element) const {
  if (element.role != Role::whole) return element;
  const Facts& facts = facts_[element.node];
  if (facts.uniform && (element.real.empty() || facts.uniform->bits == 0))
    return Element::of(*facts.uniform);
  for (size_t axis = 0; axis < element.at.size(); ++axis) {
    if (!facts.varying[axis]) element.at[axis] = 0;
  }
  return element;
}

// Zeros pass down through an operation that gives zero for them.
std::optional<Form> Terms::plain_map(const Element& element) const {
  const auto* map = element.role == Role::whole ? graph_[element.node].as<graph::Map>() : nullptr;
  if (map == nullptr || map->operation == Operation::checked_index) return std::nullopt;
  Form form{Form::Kind::map, map->operation};
  std::vector<Literal> outside;
  for (const NodeId input : graph_[element.node].inputs) {
    const auto& value = uniform(input);
    form.operands.push_back(value ? Element::of(*value)
                                  : Element{input, element.at, element.real, element.wanted});
    outside.push_back(value.value_or(Literal{graph_[input].type.element, 0}));
  }
  const ElementType type = type_of(element);
  if (!element.real.empty() &&
      apply(map->operation, type, std::span<const Literal>(outside)).as_double() != 0)
    return std::nullopt;
  for (Element& operand : form.operands) operand = tidy(std::move(operand));
  if (map->operation != Operation::multiply || !is_integer(type)) return form;
  // One integer factor of zero is enough. A float might meet an infinity.
  for (const Expr& condition : element.real) {
    const auto carries = [&](const Element& operand) {
      bool all = operand.role != Role::constant;
      const Coordinates at = resolve({operand.node, operand.at, {}, {}, operand.role}).at;
      visit_atoms(condition, [&](const Atom& atom) {
        all =
            all && (atom->kind != AtomKind::variable || any_depends_on(at, Expr::from_atom(atom)));
      });
      return all;
    };
    const bool left = carries(form.operands[0]);
    if (left != carries(form.operands[1])) std::erase(form.operands[left ? 1 : 0].real, condition);
  }
  return form;
}

/// A value equals `operand` held within the bounds, and cut to an integer if only it is a float.
struct Terms::Clamped {
  Element operand;
  double lowest = 0;
  double highest = 0;
};

std::vector<Terms::Clamped> Terms::clamps(const Element& element, int depth) const {
  const ElementType type = type_of(element);
  if (!has_exact_bounds(type)) return {};
  const auto [least, most] = range_of(type);
  std::vector<Clamped> found = {{element, least, most}};
  const std::optional<Form> form = depth < kLongestClamp ? plain_map(element) : std::nullopt;
  if (!form) return found;
  const auto below = [&](size_t position) { return resolve(form->operands[position]); };
  if (form->operation == Operation::cast) {
    const ElementType from = type_of(form->operands[0]);
    for (Clamped inner : clamps(below(0), depth + 1)) {
      const ElementType origin = type_of(inner.operand);
      const bool is_whole =
          std::floor(inner.lowest) == inner.lowest && std::floor(inner.highest) == inner.highest;
      bool holds = false;
      if (is_float(from) && !is_float(type)) {
        inner.lowest = std::clamp(inner.lowest, least, most);
        inner.highest = std::clamp(inner.highest, least, most);
        holds = is_float(origin) || is_whole;
      } else if (!is_float(type)) {
        holds = inner.lowest >= least && inner.highest <= most;
      } else if (!is_float(origin)) {
        holds = is_whole && std::max(-inner.lowest, inner.highest) <= largest_count(type);
      } else {
        holds = is_float(from) && (origin == type || size_of(origin) < size_of(type)) &&
                is_exact(inner.lowest, type) && is_exact(inner.highest, type);
      }
      if (holds) found.push_back(std::move(inner));
    }
    return found;
  }
  const bool is_maximum = form->operation == Operation::maximum;
  if (!is_maximum && form->operation != Operation::minimum) return found;
  const size_t side = form->operands[0].role == Role::constant ? 0 : 1;
  const double bound = form->operands[side].literal.as_double();
  if (form->operands[side].role != Role::constant || std::isnan(bound)) return found;
  for (Clamped inner : clamps(below(1 - side), depth + 1)) {
    for (double* end : {&inner.lowest, &inner.highest})
      *end = is_maximum ? std::max(*end, bound) : std::min(*end, bound);
    // A NaN that was cast has become zero, which the bound must leave alone.
    const bool was_cast = is_float(type_of(inner.operand)) && !is_float(type);
    if (!was_cast || (is_maximum ? bound <= 0 : bound >= 0)) found.push_back(std::move(inner));
  }
  return found;
}

std::optional<Element> Terms::unchanged_operand(const Element& element, const Form& form) const {
  const ElementType type = type_of(element);
  const std::vector<Element>& operands = form.operands;
  const auto beside = [&](double neutral, bool commutes) -> std::optional<Element> {
    if (is_number(operands[1], neutral)) return operands[0];
    return commutes && is_number(operands[0], neutral) ? std::optional(operands[1]) : std::nullopt;
  };
  switch (form.operation) {
    case Operation::multiply:
    case Operation::divide:
      return beside(1, form.operation == Operation::multiply);
    case Operation::add:
    case Operation::bitwise_or:
    case Operation::bitwise_xor:
      return is_float(type) ? std::nullopt : beside(0, true);
    case Operation::subtract:
    case Operation::shift_left:
    case Operation::shift_right:
      return operands[1].literal.bits == 0 ? beside(0, false) : std::nullopt;
    case Operation::select:
      if (operands[0].role != Role::constant) return std::nullopt;
      return operands[operands[0].literal.bits != 0 ? 1 : 2];
    case Operation::round:
    case Operation::floor:
    case Operation::ceiling: {
      const std::optional<Form> inner = plain_map(resolve(operands[0]));
      if (inner && inner->operation == Operation::cast && is_integer(type_of(inner->operands[0])))
        return operands[0];
      return std::nullopt;
    }
    case Operation::cast:
    case Operation::minimum:
    case Operation::maximum: {
      const std::vector<Clamped> all = clamps(element, 0);
      for (size_t position = 1; position < all.size(); ++position) {
        const auto& [operand, lowest, highest] = all[position];
        if (type_of(operand) == type && std::pair(lowest, highest) == range_of(type))
          return operand;
      }
      return std::nullopt;
    }
    default:
      return std::nullopt;
  }
}

std::optional<Element> Terms::skip(const Element& element) const {
  if (element.role == Role::chunk && element.chunk_size == 1)
    return tidy({graph_[element.node].inputs[0], element.at, element.real, element.wanted});
  if (element.role != Role::whole || !facts_[element.node].may_be_skipped) return std::nullopt;
  const graph::Node& node = graph_[element.node];
  if (is_plain(node)) {
    const Piece& piece = node.as<graph::View>()->map[0];
    return tidy({node.inputs[piece.source],
                 substitute(piece.coordinates, substitution_of(element.at)), element.real,
                 element.wanted});
  }
  if (node.as<graph::Reduce>() != nullptr && element_count(reduced_shape(graph_, node)) == 1) {
    Coordinates at = element.at;
    at.resize(graph_[node.inputs[0]].type.shape.size());
    return tidy({node.inputs[0], at, element.real, element.wanted});
  }
  const std::optional<Form> form = plain_map(element);
  std::optional<Element> operand = form ? unchanged_operand(element, *form) : std::nullopt;
  // The constant that a selection gives would lose the zeros.
  if (operand && operand->role == Role::constant && !element.real.empty()) return std::nullopt;
  return operand;
}

Element Terms::resolve(Element element) const {
  element = tidy(std::move(element));
  while (std::optional<Element> next = skip(element)) element = std::move(*next);
  return element;
}

// An operation on narrow floats is defined as the one in float32, rounded.
std::optional<Form> Terms::narrowed(const Form& cast, ElementType type) const {
  if (!is_narrow_float(type) || type_of(cast.operands[0]) != ElementType::float32)
    return std::nullopt;
  std::optional<Form> form = plain_map(resolve(cast.operands[0]));
  if (!form || form->operation == Operation::cast || form->operation == Operation::bit_cast)
    return std::nullopt;
  for (Element& operand : form->operands) {
    const std::optional<Form> widened = plain_map(resolve(operand));
    if (operand.role == Role::constant && is_float(operand.literal.type) &&
        is_exact(operand.literal.as_double(), type)) {
      operand = Element::of(Literal::from_double(type, operand.literal.as_double()));
    } else if (widened && widened->operation == Operation::cast &&
               type_of(widened->operands[0]) == type) {
      operand = widened->operands[0];
    } else {
      return std::nullopt;
    }
  }
  return form;
}

std::optional<Form> Terms::padding(const Element& element) const {
  const graph::Node& node = graph_[element.node];
  const auto* view = node.as<graph::View>();
  if (view == nullptr || view->map.size() != 2 || !element.real.empty() || !is_closed(view->map[0]))
    return std::nullopt;
  const auto& [guard, source, coordinates] = view->map[0];
  const std::optional<Literal>& fill = uniform(node.inputs[view->map[1].source]);
  if (!fill) return std::nullopt;
  const Substitution values = substitution_of(element.at);
  return Form{
      .kind = Form::Kind::padding,
      .operands = {tidy({node.inputs[source], substitute(coordinates, values), {}, element.wanted}),
                   Element::of(*fill)},
      .guard = simplify(substitute(guard, values)).value_or(Guard{-1})};
}

std::vector<Form> Terms::open(const Element& element, int variable) const {
  if (element.role == Role::constant || element.role == Role::carry) return {};
  const graph::Node& node = graph_[element.node];
  if (const auto* reduce = node.as<graph::Reduce>()) {
    Element term{node.inputs[0], element.at, element.real, element.wanted};
    if (element.role == Role::step) {
      Element carry{element.node, ops::part(element.at, 0, std::ssize(node.type.shape))};
      carry.role = Role::carry;
      carry.accumulator = element.accumulator;
      Element chunk = element;
      chunk.role = Role::chunk;
      chunk.accumulator = -1;
      return {{Form::Kind::map, reduce->operation, {carry, chunk}}};
    }
    const Shape shape = reduced_shape(graph_, node);
    const bool is_chunk = element.role == Role::chunk;
    const int64_t extent =
        is_chunk ? element.chunk_size : element_count(shape).constant().value_or(0);
    if (extent == 0) return {};
    const Expr index = Expr::variable(variable, extent);
    if (is_chunk) {
      term = term.with({{kChunkVariable, index}});
    } else {
      term.at = ops::join(term.at, unflatten(index, shape));
    }
    return {{Form::Kind::reduce, reduce->operation, {tidy(term)}, extent}};
  }
  if (std::optional<Form> form = padding(element)) return {std::move(*form)};
  const std::optional<Form> plain = plain_map(element);
  if (!plain) return {};
  const ElementType type = node.type.element;
  std::vector<Form> forms = {*plain};
  const std::vector<Clamped> all = clamps(element, 0);
  for (size_t position = 1; position < all.size(); ++position) {
    const auto& [operand, lowest, highest] = all[position];
    forms.push_back({Form::Kind::clamp, Operation::cast, {operand}, 0, lowest, highest});
  }
  if (plain->operation == Operation::cast) {
    if (std::optional<Form> form = narrowed(*plain, type)) forms.push_back(std::move(*form));
  }
  for (size_t position = 0, count = forms.size(); position < count; ++position) {
    const Element& divisor = forms[position].operands.back();
    int exponent = 0;
    if (forms[position].operation != Operation::divide || divisor.role != Role::constant ||
        !is_float(type) || std::abs(std::frexp(divisor.literal.as_double(), &exponent)) != 0.5)
      continue;
    const double inverse = 1 / divisor.literal.as_double();
    if (std::isfinite(inverse) && is_exact(inverse, type)) {
      forms.push_back(
          {Form::Kind::map,
           Operation::multiply,
           {forms[position].operands[0], Element::of(Literal::from_double(type, inverse))}});
    }
  }
  return forms;
}

}  // namespace sessile::isa
