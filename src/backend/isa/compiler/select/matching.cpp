#include "backend/isa/compiler/select/matching.h"

#include <algorithm>
#include <functional>
#include <ranges>
#include <utility>

namespace sessile::isa {
namespace {

using Role = Element::Role;

constexpr int kMostComparisons = 20'000;

bool commutes(Operation operation) {
  using enum Operation;
  return std::ranges::count(std::array{add, multiply, minimum, maximum, equal, bitwise_and,
                                       bitwise_or, bitwise_xor},
                            operation) != 0;
}

/// The goal's own forms, and those that it could be given to meet one of a pattern: a value is its
/// product with one, and a constant is the cast of an equal one.
std::vector<Form> forms_for(const Terms& pattern, const Form& form, bool is_root,
                            const Terms& terms, const Element& goal, std::vector<Form> own) {
  if (form.kind != Form::Kind::map) return own;
  if (form.operation == Operation::multiply && !is_root && goal.role != Role::carry &&
      std::ranges::count(own, Operation::multiply, &Form::operation) == 0)
    own.push_back({Form::Kind::map,
                   Operation::multiply,
                   {goal, Element::of(Literal::from_double(terms.type_of(goal), 1))}});
  if (form.operation == Operation::cast && !is_root && goal.role == Role::constant) {
    const Literal narrow =
        Literal::from_double(pattern.type_of(form.operands[0]), goal.literal.as_double());
    if (apply(Operation::cast, goal.literal.type, std::span(&narrow, 1)) == goal.literal)
      own.push_back({Form::Kind::map, Operation::cast, {Element::of(narrow)}});
  }
  return own;
}

/// Walks a pattern and a goal side by side, over the same index variables.
class Matcher {
 public:
  Matcher(const Terms& pattern, const Terms& terms, const Tile& goal)
      : pattern_(pattern),
        terms_(terms),
        variables_(goal.variables()),
        bound_(pattern.graph().parameters().size()) {
    const NodeId root = pattern.graph().outputs()[0].node;
    const Expr position = flatten(variables_, {goal.digits.begin(), goal.digits.end()});
    if (only_moves(pattern.graph())) {
      compare_bytes(root, position, goal.element);
    } else {
      compare({root, unflatten(position, pattern.graph()[root].type.shape)}, goal.element,
              kFirstReducedVariable, [&] { record(); });
    }
  }

  std::vector<std::vector<Tile>> ways;

 private:
  using Next = std::function<void()>;

  void record() {
    std::vector<Tile> way;
    // A parameter that does not reach the result still needs a place.
    for (const NodeId id : pattern_.graph().parameters()) {
      const graph::TensorType& type = pattern_.graph()[id].type;
      way.push_back(bound_[way.size()].value_or(
          Tile{{element_count(type.shape).offset()}, Element::of({type.element, 0}), true}));
    }
    if (std::ranges::count(ways, way) == 0) ways.push_back(std::move(way));
  }

  /// What only moves bytes serves any type whose elements it keeps whole.
  void compare_bytes(NodeId root, const Expr& position, const Element& goal) {
    const graph::Graph& graph = pattern_.graph();
    const int64_t size = size_of(terms_.type_of(goal));
    const int64_t own_size = size_of(graph[root].type.element);
    const Expr byte = Expr::variable(kFirstReducedVariable, size);
    const Expr target = position * size + byte;
    const Element own =
        pattern_.resolve({root, unflatten(target / own_size, graph[root].type.shape)});
    if (own.role == Role::constant) {
      const Element other = terms_.resolve(goal);
      if (other.role == Role::constant && other.literal.bits == own.literal.bits &&
          (size == own_size || own.literal.bits == 0))
        record();
      return;
    }
    if (graph[own.node].as<graph::Parameter>() == nullptr) return;
    const Shape& shape = graph[own.node].type.shape;
    const Expr first = flatten(own.at, shape) * own_size + target % own_size - byte;
    const std::optional<Expr> source = exact_quotient(first, size);
    const int64_t bytes = element_count(shape).offset() * own_size;
    if (source && !depends_on(first, byte) && bytes % size == 0)
      bind(own.node, invert(*source, bytes / size, goal), [&] { record(); });
  }

  void compare(const Element& given, const Element& goal, int variable, const Next& next) {
    const bool is_root = comparisons_ == 0;
    if (++comparisons_ > kMostComparisons || pattern_.type_of(given) != terms_.type_of(goal))
      return;
    const Element own = pattern_.resolve(given);
    if (own.role == Role::whole && pattern_.graph()[own.node].as<graph::Parameter>() != nullptr) {
      const Shape& shape = pattern_.graph()[own.node].type.shape;
      std::optional<Tile> tile =
          invert(flatten(own.at, shape), element_count(shape).offset(), goal);
      // Some view on the way down may be affine where the tensor beneath is not.
      for (std::optional<Element> each = terms_.tidy(goal); each && !tile;
           each = terms_.skip(*each))
        tile = invert_windows(own.at, shape, *each);
      return bind(own.node, std::move(tile), next);
    }
    const Element other = terms_.resolve(goal);
    if (own.role == Role::constant) {
      if (other == own) next();
      return;
    }
    if (variable == kChunkVariable) return;
    const std::vector<Form> candidates = terms_.open(other, variable);
    for (const Form& form : pattern_.open(own, variable)) {
      for (Form candidate : forms_for(pattern_, form, is_root, terms_, other, candidates)) {
        if (std::tie(form.kind, form.operation, form.extent, form.lowest, form.highest) !=
                std::tie(candidate.kind, candidate.operation, candidate.extent, candidate.lowest,
                         candidate.highest) ||
            !std::ranges::is_permutation(form.guard, candidate.guard))
          continue;
        const bool reduces = form.kind == Form::Kind::reduce;
        const Coordinates outer = variables_;
        if (reduces) variables_.push_back(Expr::variable(variable, form.extent));
        compare_from(0, form, candidate, variable + (reduces ? 1 : 0), [&] {
          const Coordinates inner = std::exchange(variables_, outer);
          next();
          variables_ = inner;
        });
        variables_ = outer;
        if (form.kind != Form::Kind::map || !commutes(form.operation)) continue;
        std::swap(candidate.operands[0], candidate.operands[1]);
        compare_from(0, form, candidate, variable, next);
      }
    }
  }

  void compare_from(size_t position, const Form& form, const Form& goal, int variable,
                    const Next& next) {
    if (position == form.operands.size()) return next();
    compare(form.operands[position], goal.operands[position], variable,
            [&] { compare_from(position + 1, form, goal, variable, next); });
  }

  /// Finds what a parameter of so many elements must hold, to have `goal` at the position.
  std::optional<Tile> invert(const Expr& position, int64_t count, const Element& goal) const {
    std::optional<Linear> linear = linearize(position, variables_);
    if (!linear || linear->digits.size() > kMostDigits) return std::nullopt;
    std::ranges::stable_sort(linear->digits, std::greater(),
                             [](const Linear::Digit& digit) { return std::abs(digit.stride); });
    Tile tile;
    Substitution values;
    Coordinates unseen;
    int64_t remaining = count;
    int number = 0;
    for (const auto& [variable, weight, extent, stride] : linear->digits) {
      const Expr digit = Expr::variable(number++, extent);
      values[variable] = values[variable] + weight * (stride < 0 ? extent - 1 - digit : digit);
      if (stride == 0) {
        unseen.push_back(digit);
        continue;
      }
      if (std::abs(stride) * extent != remaining) return std::nullopt;
      remaining /= extent;
      tile.digits.push_back(extent);
    }
    if (remaining != 1) return std::nullopt;
    tile.element = goal.with(values);
    if (unseen.empty()) return tile;
    const Element resolved = terms_.resolve(tile.element);
    Substitution zeros;
    for (const Expr& digit : unseen) {
      if (resolved.depends_on(digit)) return std::nullopt;
      std::erase_if(tile.element.wanted, [&](const Expr& each) { return depends_on(each, digit); });
      zeros[number_of(digit)] = 0;
    }
    tile.element = tile.element.with(zeros);
    return tile;
  }

  /// The same where elements are read several times, as by overlapping windows. The goal's
  /// coordinates must be an affine function of the parameter's.
  std::optional<Tile> invert_windows(const Coordinates& given, const Shape& shape,
                                     const Element& goal) const {
    Shape spaced;
    for (const Expr& size : shape) spaced.push_back(4 * size + 1);
    const std::optional<Linear> linear = linearize(flatten(given, spaced), variables_);
    if (!linear || linear->digits.size() > kMostDigits || variables_.empty() ||
        std::ranges::none_of(variables_, [](const Expr& each) {
          return !each.constant() && number_of(each) >= kFirstReducedVariable;
        }))
      return std::nullopt;
    Substitution values;
    Substitution zeros;
    Coordinates digits;
    for (const auto& [variable, weight, extent, stride] : linear->digits) {
      zeros[static_cast<int>(digits.size())] = 0;
      digits.push_back(Expr::variable(static_cast<int>(digits.size()), extent));
      values[variable] = values[variable] + weight * digits.back();
    }
    const Coordinates at = substitute(given, values);
    const auto slope = [](const Expr& of, const Expr& digit) {
      return stride_of(of, digit).value_or(0).constant().value_or(0);
    };
    // For each axis, the digit that moves it least.
    Coordinates movers(at.size());
    for (size_t axis = 0; axis < at.size(); ++axis) {
      if (at[axis].interval().lower > 0 || at[axis].interval().upper < shape[axis].offset() - 1)
        return std::nullopt;
      for (const Expr& digit : digits) {
        const int64_t own = slope(at[axis], digit);
        if (own > 0 && (movers[axis] == 0 || own < slope(at[axis], movers[axis])))
          movers[axis] = digit;
      }
    }
    Tile tile{{}, terms_.tidy(goal.with(values))};
    if (tile.element.role != Role::whole && tile.element.role != Role::constant)
      return std::nullopt;
    for (const Expr& size : shape) tile.digits.push_back(size.offset());
    const Coordinates own = tile.variables();
    for (std::vector<Expr>* list : {&tile.element.at, &tile.element.real, &tile.element.wanted}) {
      for (Expr& expression : *list) {
        Expr rebuilt = substitute(expression, zeros);
        Expr result = rebuilt;
        for (size_t axis = 0; axis < at.size(); ++axis) {
          if (movers[axis] == 0) continue;
          const int64_t step = slope(expression, movers[axis]) / slope(at[axis], movers[axis]);
          const Expr origin = substitute(at[axis], zeros);
          rebuilt = rebuilt + step * (at[axis] - origin);
          result = result + step * (own[axis] - origin);
        }
        if (rebuilt != expression) return std::nullopt;
        expression = result;
      }
    }
    return tile;
  }

  void bind(NodeId parameter, std::optional<Tile> tile, const Next& next) {
    if (!tile) return;
    const std::vector<NodeId>& parameters = pattern_.graph().parameters();
    std::optional<Tile>& slot =
        bound_[std::ranges::find(parameters, parameter) - parameters.begin()];
    if (slot) {
      if (slot->digits == tile->digits &&
          terms_.resolve(slot->element) == terms_.resolve(tile->element))
        next();
      return;
    }
    slot = std::move(tile);
    next();
    slot.reset();
  }

  const Terms& pattern_;
  const Terms& terms_;
  /// Those of the goal, and of the reductions around the current pair.
  Coordinates variables_;
  std::vector<std::optional<Tile>> bound_;
  int comparisons_ = 0;
};

bool has_same_operations(const Terms& pattern, const Element& given, const Terms& terms,
                         const Element& goal, bool is_root, int& patience) {
  if (pattern.type_of(given) != terms.type_of(goal)) return false;
  const Element own = pattern.resolve(given);
  if (--patience < 0 ||
      (own.role == Role::whole && pattern.graph()[own.node].as<graph::Parameter>() != nullptr))
    return true;
  const Element other = terms.resolve(goal);
  if (own.role == Role::constant) return other == own;
  const auto agree = [&](const Element& left, const Element& right) {
    return has_same_operations(pattern, left, terms, right, false, patience);
  };
  const std::vector<Form> candidates = terms.open(other, kFirstReducedVariable);
  for (const Form& form : pattern.open(own, kFirstReducedVariable)) {
    // At another size, a reduction may have a single term, and a window no padding.
    if ((form.kind == Form::Kind::reduce || form.kind == Form::Kind::padding) &&
        has_same_operations(pattern, form.operands[0], terms, other, is_root, patience))
      return true;
    for (const Form& candidate : forms_for(pattern, form, is_root, terms, other, candidates)) {
      if (std::tie(form.kind, form.operation, form.lowest, form.highest) ==
              std::tie(candidate.kind, candidate.operation, candidate.lowest, candidate.highest) &&
          (std::ranges::equal(form.operands, candidate.operands, agree) ||
           (commutes(form.operation) &&
            std::ranges::equal(form.operands, std::views::reverse(candidate.operands), agree))))
        return true;
    }
  }
  return false;
}

}  // namespace

bool might_match(const Terms& pattern, const Terms& terms, const Element& goal) {
  const graph::Graph& graph = pattern.graph();
  const NodeId root = graph.outputs()[0].node;
  Element anywhere = goal;
  anywhere.at.assign(goal.at.size(), 0);
  anywhere.real.clear();
  int patience = kMostComparisons;
  return only_moves(graph) ||
         has_same_operations(pattern, {root, Coordinates(graph[root].type.shape.size())}, terms,
                             anywhere, true, patience);
}

bool only_moves(const graph::Graph& graph) {
  for (NodeId id = 0; id < graph.size(); ++id) {
    const graph::Node& node = graph[id];
    if (node.as<graph::Parameter>() == nullptr && node.as<graph::Constant>() == nullptr &&
        node.as<graph::View>() == nullptr)
      return false;
  }
  return true;
}

std::vector<std::vector<Tile>> match(const Terms& pattern, const Terms& terms, const Tile& goal) {
  return Matcher(pattern, terms, goal).ways;
}

}  // namespace sessile::isa
