#include "backend/isa/compiler/select/tiles.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <ranges>
#include <utility>

namespace sessile::isa {
namespace {

using Role = Element::Role;

constexpr size_t kMostDigits = 16;
constexpr int kMostComparisons = 20'000;

/// The digits of one variable, found by evaluating the position with all others at zero.
bool probe(const Expr& position, const Expr& variable, std::vector<Linear::Digit>& digits) {
  const int number = number_of(variable);
  const int64_t extent = extent_of(variable).offset();
  const Expr alone = replace(position, [&](const AtomNode& atom) {
    return atom.kind == AtomKind::variable && atom.number != number ? std::optional(Expr(0))
                                                                    : std::nullopt;
  });
  std::vector<int64_t> values(number + 1);
  const auto at = [&](int64_t value) {
    values[number] = value;
    return evaluate(alone, {}, values);
  };
  const auto first = static_cast<std::ptrdiff_t>(digits.size());
  for (int64_t weight = 1, length = 0; weight < extent; weight *= length) {
    const int64_t stride = at(weight) - at(0);
    for (length = 2; length * weight < extent && at(length * weight) == at(0) + length * stride;)
      ++length;
    if (extent % (length * weight) != 0) return false;
    digits.insert(digits.begin() + first, {number, weight, length, stride});
  }
  return true;
}

bool commutes(Operation operation) {
  using enum Operation;
  return std::ranges::count(std::array{add, multiply, minimum, maximum, equal, bitwise_and,
                                       bitwise_or, bitwise_xor},
                            operation) != 0;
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
    // A parameter that does not reach the result still needs something to read.
    for (const NodeId id : pattern_.graph().parameters()) {
      const graph::TensorType& type = pattern_.graph()[id].type;
      way.push_back(bound_[way.size()].value_or(
          Tile{{element_count(type.shape).offset()}, Element::of({type.element, 0})}));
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
    if (++comparisons_ > kMostComparisons || pattern_.type_of(given) != terms_.type_of(goal))
      return;
    const Element own = pattern_.resolve(given);
    if (own.role == Role::whole && pattern_.graph()[own.node].as<graph::Parameter>() != nullptr) {
      const Shape& shape = pattern_.graph()[own.node].type.shape;
      return bind(own.node, invert(flatten(own.at, shape), element_count(shape).offset(), goal),
                  next);
    }
    const Element other = terms_.resolve(goal);
    if (own.role == Role::constant) {
      if (other == own) next();
      return;
    }
    if (variable == kChunkVariable) return;
    const std::vector<Form> candidates = terms_.open(other, variable);
    if (candidates.empty()) return;
    for (const Form& form : pattern_.open(own, variable)) {
      for (Form candidate : candidates) {
        if (std::tie(form.kind, form.operation, form.extent, form.lowest, form.highest) !=
            std::tie(candidate.kind, candidate.operation, candidate.extent, candidate.lowest,
                     candidate.highest))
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
                         const Element& goal, int& patience) {
  if (pattern.type_of(given) != terms.type_of(goal)) return false;
  const Element own = pattern.resolve(given);
  if (--patience < 0 ||
      (own.role == Role::whole && pattern.graph()[own.node].as<graph::Parameter>() != nullptr))
    return true;
  const Element other = terms.resolve(goal);
  if (own.role == Role::constant) return other == own;
  const auto agree = [&](const Element& left, const Element& right) {
    return has_same_operations(pattern, left, terms, right, patience);
  };
  const std::vector<Form> candidates = terms.open(other, kFirstReducedVariable);
  for (const Form& form : pattern.open(own, kFirstReducedVariable)) {
    // At another size, the reduction may have a single term.
    if (form.kind == Form::Kind::reduce && agree(form.operands[0], other)) return true;
    for (const Form& candidate : candidates) {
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
                             anywhere, patience);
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

int64_t Tile::size() const {
  return std::accumulate(digits.begin(), digits.end(), int64_t{1}, std::multiplies());
}

Tile merge_digits(Tile tile) {
  const Coordinates variables = tile.variables();
  const Element& element = tile.element;
  const auto continues = [&](size_t outer, size_t inner) {
    const auto holds = [&](const Expr& expression) {
      const auto large = stride_of(expression, variables[outer]);
      const auto small = stride_of(expression, variables[inner]);
      return large && small && *large == *small * tile.digits[inner];
    };
    return std::ranges::all_of(element.at, holds) && std::ranges::all_of(element.real, holds) &&
           std::ranges::all_of(element.wanted, holds);
  };
  std::vector<int64_t> digits;
  // The innermost of the digits that each new one stands for.
  std::vector<size_t> innermost;
  Substitution values;
  for (size_t digit = 0; digit < tile.digits.size(); ++digit) {
    if (tile.digits[digit] == 1) continue;
    values[static_cast<int>(digit)] = 0;
    if (!digits.empty() && continues(innermost.back(), digit)) {
      digits.back() *= tile.digits[digit];
      innermost.back() = digit;
    } else {
      digits.push_back(tile.digits[digit]);
      innermost.push_back(digit);
    }
  }
  if (digits == tile.digits) return tile;
  for (size_t number = 0; number < digits.size(); ++number) {
    values[static_cast<int>(innermost[number])] =
        Expr::variable(static_cast<int>(number), digits[number]);
  }
  return {digits, element.with(values)};
}

std::optional<Linear> linearize(const Expr& position, const Coordinates& variables) {
  Linear linear;
  Substitution zeros;
  bool is_split = false;
  for (const Expr& variable : variables) {
    if (variable.constant()) continue;
    zeros[number_of(variable)] = 0;
    const std::optional<Expr> stride = stride_of(position, variable);
    if (stride && stride->constant()) {
      linear.digits.push_back(
          {number_of(variable), 1, extent_of(variable).offset(), stride->offset()});
    } else if (is_split = true; !probe(position, variable, linear.digits)) {
      return std::nullopt;
    }
  }
  linear.offset = substitute(position, zeros);
  if (!is_split) return linear;
  // Probing saw only one line through the space, so the whole is proved.
  if (linear.digits.size() > kMostDigits) return std::nullopt;
  Substitution values;
  Expr expected = linear.offset;
  int number = 0;
  for (const auto& [variable, weight, extent, stride] : linear.digits) {
    const Expr digit = Expr::variable(number++, extent);
    values[variable] = values[variable] + weight * digit;
    expected = expected + stride * digit;
  }
  return substitute(position, values) == expected ? std::optional(linear) : std::nullopt;
}

std::vector<std::vector<Tile>> match(const Terms& pattern, const Terms& terms, const Tile& goal) {
  return Matcher(pattern, terms, goal).ways;
}

}  // namespace sessile::isa
