#include "ops/aggregation.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "ops/contraction.h"
#include "ops/elementwise.h"
#include "ops/movement.h"
#include "ops/reduction.h"

namespace sessile::ops {
namespace {

/// Past this many kernels, phases share one, in which some run a term that they skip.
constexpr int64_t kMostSeparatePhases = 27;

Tuples tuples_at(const AffineSystem& system, const Shape& shape, const Coordinates& element) {
  const auto rank = static_cast<int>(shape.size());
  AffineSolution solution = solve(system, element, rank);
  ensure(!solution.unbounded, "an aggregation has infinitely many terms");
  return {join(shape, solution.free_extents), rank, std::move(solution.values),
          std::move(solution.guard)};
}

/// Position `period * step + phase` of each axis, where the solution divides no step.
class Phases {
 public:
  Phases(const AffineSystem& system, const Shape& shape,
         const std::function<Value(const Tuples&)>& reduce)
      : system_(system), shape_(shape), reduce_(reduce), axes_(shape.size()) {
    const Tuples whole = tuples_of(system, shape);
    if (whole.reduced_axes().empty()) return;
    for (const Expr& expression : join(whole.values, whole.guard))
      visit_atoms(expression, [&](const Atom& atom) { note_division(*atom); });
    choose_separate_phases();
  }

  Value build(size_t first_axis = 0) {
    for (size_t axis = first_axis; axis < axes_.size(); ++axis) {
      if (axes_[axis].is_separate) return interleave(axis);
    }
    const Box box = make_box();
    const Value result = reduce_(tuples_at(system_, box.shape, box.element));
    Shape shape;
    for (size_t axis = 0; axis < axes_.size(); ++axis) shape.push_back(size_in_phase(axis));
    Coordinates source;
    for (size_t axis = 0; axis < axes_.size(); ++axis) {
      const Expr position = Expr::variable(static_cast<int>(axis), shape[axis]);
      const int64_t period = axes_[axis].is_separate ? 1 : axes_[axis].period;
      source.push_back(position / period);
      if (period > 1) source.push_back(position % period);
    }
    return view(result, shape, source);
  }

 private:
  struct Axis {
    int64_t period = 1;
    bool is_separate = false;
    int64_t phase = 0;  ///< The one being built, if they are separate.
  };

  struct Box {
    Shape shape;
    Coordinates element;
    /// For each axis, the number of its phase's variable, or -1.
    std::vector<int> phases;
  };

  void note_division(const AtomNode& atom) {
    if (atom.kind != AtomKind::quotient && atom.kind != AtomKind::modulo) return;
    const int64_t divisor = atom.right.constant().value_or(1);
    const Coordinates positions = axis_variables(shape_);
    for (size_t axis = 0; axis < axes_.size(); ++axis) {
      const auto stride = stride_of(atom.left, positions[axis]).value_or(0).constant();
      const int64_t needed = divisor / std::gcd(divisor, stride.value_or(0));
      const int64_t most = shape_[axis].constant().value_or(INT32_MAX) / 2;
      int64_t& period = axes_[axis].period;
      if (needed / std::gcd(needed, period) <= most / period) period = std::lcm(period, needed);
    }
  }

  /// Phases are separate where the guard shows that they differ in their number of terms.
  void choose_separate_phases() {
    const Box box = make_box();
    const auto rank = static_cast<int>(box.shape.size());
    int64_t kernels = 1;
    for (const Expr& condition : tuples_at(system_, box.shape, box.element).guard) {
      const std::set<int> variables = variables_of({condition});
      const auto is_step = [&](int number) {
        return number < rank && std::ranges::count(box.phases, number) == 0;
      };
      if (std::ranges::any_of(variables, is_step)) continue;
      for (size_t position = 0; position < axes_.size(); ++position) {
        Axis& axis = axes_[position];
        if (axis.is_separate || !variables.contains(box.phases[position]) ||
            kernels * axis.period > kMostSeparatePhases) {
          continue;
        }
        axis.is_separate = true;
        kernels *= axis.period;
      }
    }
  }

  Expr size_in_phase(size_t position) const {
    const Axis& axis = axes_[position];
    return axis.is_separate ? ceiling_divide(shape_[position] - axis.phase, axis.period)
                            : shape_[position];
  }

  Box make_box() const {
    Box box;
    const auto add_axis = [&](const Expr& extent) {
      box.shape.push_back(extent);
      return Expr::variable(static_cast<int>(box.shape.size()) - 1, extent);
    };
    for (size_t position = 0; position < axes_.size(); ++position) {
      const auto [period, is_separate, phase] = axes_[position];
      const Expr start = add_axis(ceiling_divide(shape_[position] - phase, period)) * period;
      const bool has_variable = period > 1 && !is_separate;
      box.phases.push_back(has_variable ? static_cast<int>(box.shape.size()) : -1);
      box.element.push_back(start + (has_variable ? add_axis(period) : phase));
    }
    return box;
  }

  Value interleave(size_t position) {
    Axis& axis = axes_[position];
    std::vector<Value> parts;
    for (axis.phase = 0; axis.phase < axis.period; ++axis.phase)
      parts.push_back(build(position + 1));
    Shape shape = parts[0].shape();
    shape[position] = shape_[position];
    Coordinates source = axis_variables(shape);
    const Expr phase = source[position] % axis.period;
    source[position] = source[position] / axis.period;
    IndexMap map;
    for (int part = 0; part < axis.period; ++part) map.push_back({{part - phase}, part, source});
    map.back().guard.clear();
    return view(shape, std::move(map), parts);
  }

  const AffineSystem& system_;
  const Shape& shape_;
  const std::function<Value(const Tuples&)>& reduce_;
  std::vector<Axis> axes_;
};

bool contains(const Guard& guard, const Expr& condition) {
  return std::ranges::find(guard, condition) != guard.end();
}

/// Gives the condition to a factor that already has its variables, so that rows stay apart from
/// columns.
bool hand_over(const Expr& condition, std::vector<Factor>& factors) {
  Factor* best = nullptr;
  for (Factor& factor : factors) {
    if (contains(factor.guard, condition)) return true;
    const bool fits = factors.size() == 1 ||
                      std::ranges::includes(variables_of(join(factor.coordinates, factor.guard)),
                                            variables_of({condition}));
    if (fits && (best == nullptr || factor.guard.size() > best->guard.size())) best = &factor;
  }
  if (best != nullptr) best->guard.push_back(condition);
  return best != nullptr;
}

Value zero_outside(const Value& value, const Guard& guard) {
  return guarded_view(value, value.shape(), guard, axis_variables(value.shape()),
                      scalar_like(value, 0));
}

/// The sum as a scan, if each element's terms are a prefix or a suffix along one of the tensor's
/// axes. Otherwise nothing.
Value as_running_sum(const Tuples& tuples, const Factor& factor, const Guard& guard) {
  if (tuples.reduced_axes().size() != 1) return {};
  const Expr term = axis_variables(tuples.shape).back();
  const auto moves = [&](const Expr& each) { return depends_on(each, term); };
  if (std::ranges::count_if(factor.coordinates, moves) != 1) return {};
  const auto axis = static_cast<int>(std::ranges::find_if(factor.coordinates, moves) -
                                     factor.coordinates.begin());
  const Expr& position = factor.coordinates[axis];
  const Expr last = factor.tensor.size(axis) - 1;
  const Expr step = stride_of(position, term).value_or(0);
  if (step != 1 && step != -1) return {};
  Guard on_results;
  Expr lowest = 0;
  Expr highest = last;
  for (const Expr& condition :
       join(join(guard, factor.guard), {term, extent_of(term) - 1 - term})) {
    const Expr slope = stride_of(condition, term).value_or(2) * step;
    const Expr rest = condition - slope * position;
    if (slope == 0) {
      on_results.push_back(condition);
    } else if (slope == 1) {
      if (!is_nonnegative(rest)) lowest = maximum(lowest, -rest);
    } else if (slope != -1) {
      return {};
    } else if (!is_nonnegative(rest - last)) {
      highest = minimum(highest, rest);
    }
  }
  const bool is_prefix = lowest == 0;
  const Expr reach = is_prefix ? highest : last - lowest;
  if ((!is_prefix && highest != last) || !reach.has_variables()) return {};
  Coordinates coordinates = factor.coordinates;
  coordinates[axis] = reach;
  const Value sums =
      scan(Operation::add, is_prefix ? factor.tensor : reverse(factor.tensor, axis), axis);
  return guarded_view(sums, tuples.result_shape(), join(on_results, {reach}), coordinates,
                      scalar_like(sums, 0));
}

}  // namespace

Tuples tuples_of(const AffineSystem& system, const Shape& shape) {
  return tuples_at(system, shape, axis_variables(shape));
}

Value aggregate(const AffineSystem& system, const Shape& shape,
                const std::function<Value(const Tuples&)>& reduce) {
  check_limits(shape);
  return Phases(system, shape, reduce).build();
}

Guard in_bounds(const Coordinates& coordinates, const Shape& shape) {
  Guard guard;
  for (size_t axis = 0; axis < shape.size(); ++axis)
    guard.insert(guard.end(), {coordinates[axis], shape[axis] - 1 - coordinates[axis]});
  return guard;
}

Value sum_of_products(const Tuples& tuples, std::vector<Factor> factors,
                      std::vector<Value>* assumed_finite) {
  for (Factor& factor : factors) {
    factor.tensor = to_accumulator(factor.tensor);
    factor.guard = simplify(factor.guard).value_or(Guard{-1});
  }
  const Value zero = scalar_like(factors[0].tensor, 0);
  const auto guard = simplify(tuples.guard);
  if (!guard) return plain_view(zero, tuples.result_shape(), {});
  if (const Value sums = factors.size() == 1 ? as_running_sum(tuples, factors[0], *guard) : Value())
    return sums;
  Guard on_results;
  Guard on_products;
  for (const Expr& condition : *guard) {
    const std::set<int> variables = variables_of({condition});
    if (variables.lower_bound(tuples.result_rank) == variables.end()) {
      on_results.push_back(condition);
    } else if (!hand_over(condition, factors)) {
      on_products.push_back(condition);
    }
  }
  std::vector<Value> views;
  for (const Factor& factor : factors) {
    views.push_back(
        guarded_view(factor.tensor, tuples.shape, factor.guard, factor.coordinates, zero));
    const auto is_settled = [&](const Expr& condition) { return contains(on_results, condition); };
    if (assumed_finite != nullptr && factors.size() == 2 && is_float(zero.element()) &&
        !std::ranges::all_of(factor.guard, is_settled)) {
      assumed_finite->push_back(factors[2 - views.size()].tensor);
    }
  }
  Builder& builder = zero.builder();
  graph::Graph& graph = builder.graph();
  const Value terms = views.size() == 1
                          ? views[0]
                          : Value(builder, graph.map(Operation::multiply, nodes_of(views)));
  return zero_outside(reduce_last(Operation::add, zero_outside(terms, on_products),
                                  terms.rank() - tuples.result_rank),
                      on_results);
}

std::set<int> variables_of(const std::vector<Expr>& expressions) {
  std::set<int> numbers;
  for (const Expr& expression : expressions) {
    visit_atoms(expression, [&](const Atom& atom) {
      if (atom->kind == AtomKind::variable) numbers.insert(atom->number);
    });
  }
  return numbers;
}

std::vector<Guard> independent_parts(const Guard& guard) {
  std::vector<Guard> parts;
  for (const Expr& condition : guard) {
    const std::set<int> own = variables_of({condition});
    Guard joined = {condition};
    std::erase_if(parts, [&](const Guard& other) {
      if (std::ranges::none_of(variables_of(other), [&](int each) { return own.contains(each); }))
        return false;
      joined = join(joined, other);
      return true;
    });
    parts.push_back(std::move(joined));
  }
  return parts;
}

Value has_tuples(Builder& builder, const Tuples& tuples) {
  Value all;
  for (const Guard& guard : independent_parts(tuples.guard)) {
    Shape shape(tuples.shape.size(), 1);
    for (const int axis : variables_of(guard)) shape[axis] = tuples.shape[axis];
    const Value holds = guarded_view(boolean_scalar(builder, true), shape, guard, {},
                                     boolean_scalar(builder, false));
    const Value any = reduce_last(Operation::bitwise_or, holds, holds.rank() - tuples.result_rank);
    const auto always = evaluate(reduce_last(Operation::bitwise_and, any, any.rank()));
    if (!always || always->get(0).as_integer() == 0) all = all ? all & any : any;
  }
  return all;
}

}  // namespace sessile::ops
