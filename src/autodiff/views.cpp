// The gradient of a view sums, for each element of a source, the cotangent at all points that read
// it. Solving the view's coordinates for those points makes that a reduction, and so the gradient
// of a convolution a convolution. What cannot be solved is scattered.

#include <algorithm>
#include <map>

#include "autodiff/rules.h"
#include "ops/aggregation.h"
#include "ops/elementwise.h"
#include "ops/movement.h"

namespace sessile::autodiff {
namespace {

using namespace ops;

bool has_atom(const std::vector<Expr>& expressions, AtomKind kind) {
  bool found = false;
  for (const Expr& expression : expressions)
    visit_atoms(expression, [&](const Atom& atom) { found |= atom->kind == kind; });
  return found;
}

Substitution by_axis(const Coordinates& coordinates) {
  Substitution values;
  for (const Expr& coordinate : coordinates) values.emplace(values.size(), coordinate);
  return values;
}

/// The unknowns are the view's axes, which are also the first ranges, and then quotients.
class Linearizer {
 public:
  explicit Linearizer(const Shape& shape) {
    for (const Expr& extent : shape)
      system_.ranges.push_back({Affine::unknown(system_.unknowns++), extent});
  }

  std::optional<AffineSystem> system_for(const Coordinates& coordinates) && {
    for (const Expr& coordinate : coordinates) {
      const auto output = linearize(coordinate);
      if (!output) return std::nullopt;
      system_.outputs.push_back(*output);
    }
    return std::move(system_);
  }

 private:
  std::optional<Affine> linearize(const Expr& expression) {
    Affine sum{{}, expression.offset()};
    for (const Term& term : expression.terms()) {
      const Expr whole = Expr::from_terms({term});
      if (!whole.has_variables() && !has_atom({whole}, AtomKind::lookup)) {
        sum.offset = sum.offset + whole;
        continue;
      }
      const auto factor = term.factors.size() == 1 ? linearize(*term.factors[0]) : std::nullopt;
      if (!factor) return std::nullopt;
      sum = sum + *factor * term.coefficient;
    }
    return sum;
  }

  std::optional<Affine> linearize(const AtomNode& atom) {
    if (atom.kind == AtomKind::variable) return Affine::unknown(atom.number);
    const auto divisor = atom.right.constant();
    if ((atom.kind != AtomKind::quotient && atom.kind != AtomKind::modulo) || !divisor)
      return std::nullopt;
    auto known = std::ranges::find_if(divisions_, [&](const Division& division) {
      return division.dividend == atom.left && division.divisor == *divisor;
    });
    if (known == divisions_.end()) {
      const auto dividend = linearize(atom.left);
      if (!dividend) return std::nullopt;
      const Affine quotient = Affine::unknown(system_.unknowns++);
      const Affine remainder = *dividend + quotient * -*divisor;
      system_.ranges.push_back({remainder, *divisor});
      known = divisions_.insert(divisions_.end(), {atom.left, *divisor, quotient, remainder});
    }
    return atom.kind == AtomKind::quotient ? known->quotient : known->remainder;
  }

  struct Division {
    Expr dividend;
    int64_t divisor = 1;
    Affine quotient;
    Affine remainder;
  };

  AffineSystem system_;
  std::vector<Division> divisions_;
};

/// Whether the view reads one tensor through plain coordinates, with at most zeros around it.
bool is_transparent(const graph::Graph& graph, const graph::Node& node) {
  const auto* view = node.as<graph::View>();
  if (view == nullptr || view->map.size() > 2 ||
      has_atom(join(view->map[0].coordinates, view->map[0].guard), AtomKind::lookup)) {
    return false;
  }
  if (view->map.size() == 1) return true;
  const auto* fill = graph[node.inputs[view->map[1].source]].as<graph::Constant>();
  return fill != nullptr && fill->value.size() == 1 && fill->value.get(0).as_double() == 0;
}

/// An element, read straight from what lies behind any views. It then depends on no more variables
/// than it must, and no gradient of it is as large as the views are.
Factor element_of(const Value& tensor, const Coordinates& at) {
  const graph::Graph& graph = tensor.builder().graph();
  Factor factor{tensor, axis_variables(tensor.shape()), {}};
  while (is_transparent(graph, graph[factor.tensor.node()])) {
    const graph::Node& node = graph[factor.tensor.node()];
    const Piece& piece = node.as<graph::View>()->map[0];
    const Substitution values = by_axis(factor.coordinates);
    constexpr int64_t kMostComplex = 24;
    const Coordinates coordinates = substitute(piece.coordinates, values);
    if (std::ranges::any_of(coordinates,
                            [](const Expr& each) { return each.complexity() > kMostComplex; }))
      break;
    factor = {Value(tensor.builder(), node.inputs[piece.source]), coordinates,
              join(factor.guard, substitute(piece.guard, values))};
  }
  Guard guard;
  for (const int axis : variables_of(join(factor.coordinates, factor.guard)))
    guard = join(guard, in_bounds({at[axis]}, {tensor.size(axis)}));
  return {factor.tensor, substitute(factor.coordinates, by_axis(at)),
          join(guard, substitute(factor.guard, by_axis(at)))};
}

Value product_of(const Values& factors) {
  return factors.size() == 1 ? factors[0] : factors[0] * factors[1];
}

Value solved(const AffineSystem& system, const Piece& piece, const Shape& shape,
             const Values& factors) {
  // Padding only keeps coordinates in range, as those of a solution are.
  Guard guard = piece.guard;
  for (const Expr& bound : in_bounds(piece.coordinates, shape))
    std::erase_if(guard, [&](const Expr& condition) { return is_nonnegative(condition - bound); });
  return aggregate(system, shape, [&](Tuples tuples) {
    const Coordinates point = part(tuples.values, 0, factors[0].rank());
    tuples.guard = join(tuples.guard, substitute(guard, by_axis(point)));
    std::vector<Factor> elements;
    for (const Value& factor : factors) elements.push_back(element_of(factor, point));
    return cast(sum_of_products(tuples, std::move(elements)), factors[0].element());
  });
}

/// The inverse of a reshape, or of its first elements.
Value reshaped(const Value& cotangent, const Shape& shape) {
  if (element_count(shape) == element_count(cotangent.shape())) return reshape(cotangent, shape);
  const Expr position = flatten(axis_variables(shape), shape);
  return guarded_view(cotangent, shape, {element_count(cotangent.shape()) - 1 - position},
                      unflatten(position, cotangent.shape()), scalar_like(cotangent, 0));
}

/// Points outside the guard go to a spare element, since their coordinates may be anything.
Value scattered(const Piece& piece, const Application& node, const Value& cotangent) {
  const Shape& shape = node.inputs[piece.source].shape();
  const bool has_spare = !piece.guard.empty();
  const Shape stored = has_spare ? Shape{element_count(shape) + 1} : shape;
  Values inputs = {plain_view(scalar_like(widen(cotangent), 0), stored, {}), widen(cotangent)};
  std::map<int, int> tables;
  const Replacement renumber = [&](const AtomNode& atom) -> std::optional<Expr> {
    if (atom.kind != AtomKind::lookup) return std::nullopt;
    const Value& table = node.inputs[atom.number];
    const auto [entry, is_new] = tables.try_emplace(atom.number, inputs.size());
    if (is_new) inputs.push_back(table);
    Expr position = replace(atom.left, renumber);
    if (has_spare) position = maximum(minimum(position, element_count(table.shape()) - 1), 0);
    return Expr::lookup(entry->second, position, atom.right);
  };
  Coordinates place = piece.coordinates;
  if (has_spare) {
    Expr holds = 1;
    for (const Expr& condition : piece.guard) holds = minimum(holds, maximum(condition + 1, 0));
    place = {holds * (flatten(place, shape) + 1)};
  }
  for (Expr& coordinate : place) coordinate = replace(coordinate, renumber);
  Builder& builder = cotangent.builder();
  Value sums(builder, builder.graph().scatter({place, Operation::add}, nodes_of(inputs)));
  if (has_spare) sums = plain_view(sums, shape, {flatten(axis_variables(shape), shape) + 1});
  return cast(sums, cotangent.element());
}

Value through_piece(const Piece& piece, const Application& node, const Values& factors) {
  const Shape& shape = node.inputs[piece.source].shape();
  const Shape& viewed = node.result.shape();
  auto system = Linearizer(viewed).system_for(piece.coordinates);
  if (has_atom(piece.guard, AtomKind::lookup)) system.reset();
  const bool divides = !system || system->unknowns > std::ssize(viewed);
  if (divides && piece.guard.empty() &&
      flatten(piece.coordinates, shape) == flatten(axis_variables(viewed), viewed)) {
    return reshaped(product_of(factors), shape);
  }
  return system ? solved(*system, piece, shape, factors)
                : scattered(piece, node, product_of(factors));
}

}  // namespace

Values through_view(const IndexMap& map, const Application& node, const Values& factors) {
  Values results(node.inputs.size());
  if (element_count(node.result.shape()) == 0) return results;
  // The guards under which an earlier piece wins. Of those that grow, the last is enough.
  std::vector<Guard> earlier;
  for (const Piece& piece : map) {
    if (node.is_wanted[piece.source] && element_count(node.inputs[piece.source].shape()) != 0) {
      Piece alone = piece;
      Values masked = factors;
      for (const Guard& guard : earlier) {
        if (guard.size() == 1) {
          alone.guard.push_back(-guard[0] - 1);
          continue;
        }
        const Shape& shape = node.result.shape();
        const int count = static_cast<int>(node.inputs.size());
        Values inputs = node.inputs;
        inputs.insert(inputs.end(), {scalar_like(node.result, 0), product_of(masked)});
        masked = {plain_view(shape, {{guard, count, {}}, {{}, count + 1, axis_variables(shape)}},
                             inputs)};
      }
      const Value term = through_piece(alone, node, masked);
      Value& sum = results[piece.source];
      sum = sum ? sum + term : term;
    }
    if (!earlier.empty() && earlier.back().size() == 1 && piece.guard.size() == 1 &&
        is_nonnegative(piece.guard[0] - earlier.back()[0])) {
      earlier.pop_back();
    }
    earlier.push_back(piece.guard);
  }
  return results;
}

}  // namespace sessile::autodiff
