#include "loop/kernel_builder.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/error.h"

namespace sessile::loop {
namespace {

using plan::ScalarKind;

constexpr int64_t kCacheLine = 64;

/// The first lane alone, which is where a vector access starts.
Lanes first_of(const Lanes& lanes) { return {0, 1, lanes.mask, lanes.is_guarded}; }

bool is_uniform(const Expr& expression, const Lanes& lanes) {
  return lanes.count == 1 || !depends_on(expression, lanes.variable);
}

}  // namespace

void KernelBuilder::bind(const Expr& variable, Value value) {
  if (!variable.constant()) variables_[number_of(variable)] = value;
}

void KernelBuilder::bind_digits(const std::vector<Expr>& variables, Value position) {
  const Shape extents = extents_of(variables);
  const Expr whole = plan::fresh_variable(element_count(extents));
  bind(whole, position);
  const Coordinates digits = unflatten(whole, extents);
  for (size_t digit = 0; digit < digits.size(); ++digit)
    bind(variables[digit], index(digits[digit]));
}

void KernelBuilder::loops(std::span<const Expr> variables, const std::function<void()>& body) {
  if (variables.empty()) {
    body();
    return;
  }
  const Value end = index(extent_of(variables.front()));
  loop(integer(0), end, [&](Value value) {
    bind(variables.front(), value);
    loops(variables.subspan(1), body);
  });
}

Value KernelBuilder::reserve(ElementType element, const Expr& count) {
  const Value pointer = scratch(index(launch_.scratch_bytes), element);
  launch_.scratch_bytes =
      launch_.scratch_bytes + ceiling_divide(count * size_of(element), kCacheLine) * kCacheLine;
  return pointer;
}

plan::BufferId KernelBuilder::temporary(ElementType element, const Expr& count,
                                        int64_t panel_width) {
  const auto id = static_cast<plan::BufferId>(plan_.buffers.size() + temporaries_.size());
  temporaries_.push_back({element, {count}, plan::Storage::local, "", {}, panel_width});
  place(id, reserve(element, count));
  return id;
}

const plan::Buffer& KernelBuilder::buffer_of(plan::BufferId buffer) const {
  const size_t planned = plan_.buffers.size();
  return std::cmp_less(buffer, planned) ? plan_.buffers[buffer] : temporaries_[buffer - planned];
}

Value KernelBuilder::pointer_to(plan::BufferId id) {
  if (const auto found = pointers_.find(id); found != pointers_.end()) return found->second;
  ensure(plan_.buffers[id].storage != plan::Storage::local, "a local buffer has no place");
  const auto number = static_cast<int>(launch_.buffers.size());
  launch_.buffers.push_back(id);
  return pointers_[id] = buffer(number, plan_.buffers[id].type);
}

template <typename Make>
Value KernelBuilder::as_index(const Expr& expression, const Make& make) {
  if (!notes_indices_) return make();
  indices_.insert(expression);
  const bool was_making = std::exchange(makes_indices_, true);
  const Value value = make();
  makes_indices_ = was_making;
  return value;
}

Value KernelBuilder::address(plan::BufferId buffer, const Expr& position, const Lanes& lanes) {
  return as_index(position, [&] {
    Value pointer = pointer_to(buffer);
    for (const Value sum : partial_sums(position, first_of(lanes))) pointer = offset(pointer, sum);
    return offset(pointer, integer(position.offset()));
  });
}

int KernelBuilder::add_scalars(const std::vector<Expr>& sizes) {
  const auto first = static_cast<int>(launch_.scalars.size());
  launch_.scalars.insert(launch_.scalars.end(), sizes.begin(), sizes.end());
  scalar(static_cast<int>(launch_.scalars.size()) - 1);
  return first;
}

Value KernelBuilder::first_lanes(Value count, int lanes) {
  if (const auto known = constant_of(count); known && (*known <= 0 || *known >= lanes)) {
    return literal(Literal::from_integer(ElementType::boolean, *known > 0 ? 1 : 0), lanes);
  }
  const Value at_most = apply(Operation::minimum, {count, integer(lanes)});
  const Value limit = cast(apply(Operation::maximum, {at_most, integer(0)}), ElementType::int32);
  return less(lane_index(ElementType::int32, lanes), limit);
}

std::vector<Value> KernelBuilder::partial_sums(const Expr& expression, const Lanes& lanes) {
  const auto rank = [&](Value value) { return std::pair(type_of(value).lanes, depth_of(value)); };
  std::vector<Value> terms;
  for (const Term& term : expression.terms()) {
    std::vector<Value> factors;
    factors.reserve(term.factors.size());
    for (const Atom& factor : term.factors) {
      factors.push_back(atom(factor, lanes));
      if (makes_indices_) mark_as_index(factors.back());
    }
    std::ranges::stable_sort(factors, {}, rank);
    Value product = integer(term.coefficient);
    for (const Value factor : factors) product = multiply(factor, product);
    terms.push_back(product);
  }
  std::ranges::sort(terms, {}, [&](Value value) { return std::pair(rank(value), value); });
  std::vector<Value> sums;
  for (const Value term : terms) {
    if (!sums.empty() && rank(sums.back()) == rank(term)) {
      sums.back() = add(sums.back(), term);
    } else {
      sums.push_back(term);
    }
  }
  return sums;
}

Value KernelBuilder::index(const Expr& expression, const Lanes& lanes) {
  return as_index(expression, [&] {
    Value total = integer(expression.offset());
    for (const Value sum : partial_sums(expression, lanes)) total = add(sum, total);
    return total;
  });
}

Value KernelBuilder::atom(const Atom& atom, const Lanes& lanes) {
  // The launch works out sizes, once, and layers that differ only in them share their code.
  if (const Expr size = Expr::from_atom(atom); !size.has_variables()) {
    const auto known = std::ranges::find(launch_.scalars, size);
    const auto number = static_cast<int>(known - launch_.scalars.begin());
    if (known == launch_.scalars.end()) launch_.scalars.push_back(size);
    return scalar(number);
  }
  switch (atom->kind) {
    case AtomKind::variable: {
      const auto found = variables_.find(atom->number);
      ensure(found != variables_.end(), "a variable has no value");
      if (is_uniform(Expr::from_atom(atom), lanes)) return found->second;
      return add(found->second, lane_index(ElementType::int64, lanes.count));
    }
    case AtomKind::lookup:
      return load_from(atom->number, atom->left, lanes);
    case AtomKind::quotient:
    case AtomKind::modulo:
      return floor_divide(*atom, lanes);
    default:
      return apply(atom->kind == AtomKind::minimum ? Operation::minimum : Operation::maximum,
                   {index(atom->left, lanes), index(atom->right, lanes)});
  }
}

Value KernelBuilder::floor_divide(const AtomNode& atom, const Lanes& lanes) {
  const Value dividend = index(atom.left, lanes);
  const Value divisor = index(atom.right, lanes);
  Value quotient = kNoValue;
  if (is_nonnegative(atom.left)) {
    const bool is_narrow =
        std::max(atom.left.interval().upper, atom.right.interval().upper) <= INT32_MAX;
    const ElementType type = is_narrow ? ElementType::uint32 : ElementType::uint64;
    quotient = cast(apply(Operation::divide, {cast(dividend, type), cast(divisor, type)}),
                    ElementType::int64);
  } else {
    const Value truncated = apply(Operation::divide, {dividend, divisor});
    const Value overshoots = less(dividend, multiply(truncated, divisor));
    quotient = subtract(truncated, cast(overshoots, ElementType::int64));
  }
  return atom.kind == AtomKind::quotient ? quotient
                                         : subtract(dividend, multiply(quotient, divisor));
}

Value KernelBuilder::holds(const Guard& guard, const Lanes& lanes) {
  Value all = literal(Literal::from_integer(ElementType::boolean, 1));
  for (const Expr& condition : guard) {
    const auto stride = is_uniform(condition, lanes) ? 0 : stride_of(condition, lanes.variable);
    if (stride == -1) {
      all = both(all, first_lanes(index(condition + 1, first_of(lanes)), lanes.count));
    } else if (stride == 1) {
      const Value before = first_lanes(index(-condition, first_of(lanes)), lanes.count);
      all = both(all, apply(Operation::bitwise_not, {before}));
    } else {
      const Value value = index(condition, lanes);
      all = both(all, less(integer(-1), value));
    }
  }
  return all;
}

Value KernelBuilder::any_lane(Value mask) {
  for (int half = type_of(mask).lanes / 2; half >= 1; half /= 2) {
    std::vector<int> low(half);
    std::vector<int> high(half);
    std::iota(low.begin(), low.end(), 0);
    std::iota(high.begin(), high.end(), half);
    mask = apply(Operation::bitwise_or, {shuffle(mask, mask, low), shuffle(mask, mask, high)});
  }
  return mask;
}

Value KernelBuilder::load_from(plan::BufferId buffer, const Expr& position, const Lanes& lanes) {
  if (is_uniform(position, lanes)) {
    const bool is_safe = !lanes.is_guarded ||
                         (is_nonnegative(position) &&
                          is_nonnegative(element_count(buffer_of(buffer).shape) - 1 - position));
    const Value pointer = address(buffer, position, lanes);
    return load(pointer, 1, is_safe ? kNoValue : any_lane(lanes.mask));
  }
  if (stride_of(position, lanes.variable) == 1) {
    return load(address(buffer, position, lanes), lanes.count, lanes.mask);
  }
  if (shuffles_loads_ && stride_of(position, lanes.variable) == 2 && lanes.count >= 4 &&
      size_of(buffer_of(buffer).type) == 4)
    return load_alternate(address(buffer, position, lanes), lanes);
  const auto [pointer, offsets] = scattered_address(buffer, position, lanes);
  return gather(pointer, offsets, lanes.mask);
}

// The second vector starts one element early, so that it ends with the last one that is wanted.
Value KernelBuilder::load_alternate(Value pointer, const Lanes& lanes) {
  const int count = lanes.count;
  const auto half = [&](int start) {
    std::vector<int> owners(count);
    for (int lane = 0; lane < count; ++lane)
      owners[lane] = (start + lane) % 2 == 0 ? (start + lane) / 2 : count;
    const Value mask = lanes.mask == kNoValue
                           ? kNoValue
                           : shuffle(broadcast(lanes.mask, count),
                                     literal({ElementType::boolean, 0}, count), owners);
    return load(offset(pointer, integer(start)), count, mask);
  };
  std::vector<int> wanted(count);
  for (int lane = 0; lane < count; ++lane) wanted[lane] = 2 * lane + (2 * lane >= count ? 1 : 0);
  const Value first = half(0);
  return shuffle(first, half(count - 1), wanted);
}

std::pair<Value, Value> KernelBuilder::scattered_address(plan::BufferId buffer,
                                                         const Expr& position, const Lanes& lanes) {
  if (const auto stride = stride_of(position, lanes.variable)) {
    const Value step = index(*stride, first_of(lanes));
    return {address(buffer, position, lanes),
            multiply(lane_index(ElementType::int64, lanes.count), step)};
  }
  return {pointer_to(buffer), index(position, lanes)};
}

void KernelBuilder::store_to(plan::BufferId buffer, const Expr& position, Value value,
                             const Lanes& lanes) {
  value = broadcast(value, lanes.count);
  if (lanes.count == 1 || stride_of(position, lanes.variable) == 1) {
    const bool is_whole_line = uncached_.contains(buffer) &&
                               lanes.count * size_of(type_of(value).element) == kCacheLine &&
                               constant_of(lanes.mask).value_or(lanes.mask == kNoValue) != 0 &&
                               (position - lanes.variable) % lanes.count == 0;
    if (is_whole_line) {
      stream(address(buffer, position, lanes), value);
    } else {
      store(address(buffer, position, lanes), value, lanes.mask);
    }
    return;
  }
  const auto [pointer, offsets] = scattered_address(buffer, position, lanes);
  scatter(pointer, offsets, value, lanes.mask);
}

Value KernelBuilder::check_index(Value index, Value extent, const Lanes& lanes) {
  const Value zero = integer(0);
  const Value is_negative = less(index, zero);
  const Value counted = select(is_negative, add(index, extent), index);
  const Value is_inside =
      apply(Operation::less, {convert(Operation::bit_cast, counted, ElementType::uint64),
                              convert(Operation::bit_cast, extent, ElementType::uint64)});
  const Value is_fault = both(apply(Operation::bitwise_not, {is_inside}), lanes.mask);
  const int count = type_of(is_fault).lanes;
  branch(any_lane(is_fault), [&] {
    const auto lane_of = [&](Value value, int lane) {
      return type_of(value).lanes == 1 ? value : shuffle(value, value, {lane});
    };
    Value culprit = lane_of(index, 0);
    for (int lane = 1; lane < count; ++lane) {
      const Value is_here = lane_of(is_fault, lane);
      culprit = select(is_here, lane_of(index, lane), culprit);
    }
    fault(culprit, lane_of(extent, 0));
  });
  return select(is_inside, counted, zero);
}

Value KernelBuilder::choose(const plan::ScalarNode& choice, const Lanes& lanes, Value reduced,
                            const Known& known) {
  // What a side computes is valid only on that side, so each gets its own copy of `known`.
  const auto side = [&](int position, const Lanes& where) {
    Known copy = known;
    return evaluate(choice.operands[position], where, reduced, copy);
  };
  const Value condition = holds(choice.indices, lanes);
  if (const auto decided = constant_of(condition)) return side(*decided != 0 ? 0 : 1, lanes);
  if (type_of(condition).lanes > 1) {
    Lanes masked = lanes;
    masked.is_guarded = true;
    masked.mask = both(lanes.mask, condition);
    const Value inside = side(0, masked);
    masked.mask = both(lanes.mask, apply(Operation::bitwise_not, {condition}));
    return select(condition, inside, side(1, masked));
  }
  const Value result = variable(literal(Literal::from_integer(choice.type, 0), lanes.count));
  bool varies = false;
  const auto write_side = [&](int position) {
    const Value value = side(position, lanes);
    varies = varies || type_of(value).lanes > 1;
    write(result, value);
  };
  branch(condition, [&] { write_side(0); }, [&] { write_side(1); });
  const Value value = read(result);
  return varies || lanes.count == 1 ? value : shuffle(value, value, {0});
}

Value KernelBuilder::evaluate(const plan::Scalar& scalar, const Lanes& lanes, Value reduced,
                              Known& known) {
  if (const auto found = known.find(scalar.get()); found != known.end()) return found->second;
  const auto compute = [&] {
    switch (scalar->kind) {
      case ScalarKind::literal:
        return literal(scalar->literal);
      case ScalarKind::index:
        return index(scalar->indices[0], lanes);
      case ScalarKind::load:
        return load_from(scalar->buffer, scalar->indices[0], lanes);
      case ScalarKind::choice:
        return choose(*scalar, lanes, reduced, known);
      case ScalarKind::reduced:
        return reduced;
      case ScalarKind::operation:
        break;
    }
    std::vector<Value> operands;
    for (const plan::Scalar& operand : scalar->operands) {
      operands.push_back(evaluate(operand, lanes, reduced, known));
    }
    switch (scalar->operation) {
      case Operation::cast:
      case Operation::bit_cast:
        return convert(scalar->operation, operands[0], scalar->type);
      case Operation::checked_index:
        return check_index(operands[0], operands[1], lanes);
      default:
        return apply(scalar->operation, std::move(operands));
    }
  };
  const Value value = compute();
  known.emplace(scalar.get(), value);
  return value;
}

std::vector<Value> KernelBuilder::evaluate(const std::vector<plan::Scalar>& roots,
                                           const Lanes& lanes, Value reduced, Known known) {
  std::vector<Value> values;
  values.reserve(roots.size());
  for (const plan::Scalar& root : roots) values.push_back(evaluate(root, lanes, reduced, known));
  return values;
}

void KernelBuilder::run_stores(const std::vector<plan::Store>& stores, const Lanes& lanes,
                               Value reduced, Known known) {
  std::vector<plan::Scalar> roots;
  roots.reserve(stores.size());
  for (const plan::Store& store : stores) roots.push_back(store.value);
  const std::vector<Value> values = evaluate(roots, lanes, reduced, std::move(known));
  for (size_t position = 0; position < stores.size(); ++position) {
    store_to(stores[position].buffer, stores[position].coordinates[0], values[position], lanes);
  }
}

Launch KernelBuilder::finish(Expr tasks) && {
  launch_.function = static_cast<Builder&&>(*this).finish();
  launch_.tasks = std::move(tasks);
  return std::move(launch_);
}

}  // namespace sessile::loop
