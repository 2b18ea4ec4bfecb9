#include "ops/control_flow.h"

#include "frontend/hlo/registry.h"
#include "index/messages.h"
#include "ops/bits.h"
#include "ops/elementwise.h"
#include "ops/movement.h"

namespace sessile::hlo {
namespace {

using namespace ops;

constexpr auto kElementwise = Registry::Kind::elementwise;

void append(Values& values, const Values& more) {
  values.insert(values.end(), more.begin(), more.end());
}

Operands inline_call(Call& call) {
  const Region& callee = call.region(std::max(call.region_count() - 1, 0));
  if (call.is_on_elements() && call.count() > 0)
    return as_operands(callee.on_elements(call.inputs()));
  return callee.run(call.builder(), call.operands());
}

/// The branches of an `if`, a `case` or a `conditional`. Only those of the last take an argument.
class Branches {
 public:
  explicit Branches(Call& call) : call_(call) {
    call.region(0);
    if (call.count() != 1) call.expect_count(1 + call.region_count());
    const Value selector = conform(call.input(0), {}, "the selector");
    // A boolean has its true branch first, and any index that is out of range takes the last.
    const bool is_boolean = selector.element() == ElementType::boolean;
    const Value index = cast(is_boolean ? ~selector : selector, ElementType::int64);
    tensors_ = {select(less(index, 0.0), scalar_like(index, call.region_count()), index)};
    for (int branch = 0; branch < call.region_count(); ++branch) {
      starts_.push_back(tensors_.size());
      append(tensors_, tensors_of(call.region(branch).captured));
      append(tensors_, tensors_of(arguments_of(branch)));
    }
  }

  Operands run() {
    const Values results = choose(call_.builder(), tensors_, 0, call_.region_count());
    std::span<const Value> rest = results;
    return with_tensors(structure_, rest);
  }

 private:
  Operands arguments_of(int branch) const {
    return call_.count() == 1 ? Operands() : Operands{call_.operands()[1 + branch]};
  }

  Values choose(Builder& builder, const Values& tensors, int begin, int end) {
    if (end - begin == 1) {
      std::span<const Value> rest = std::span(tensors).subspan(starts_[begin]);
      const Region region = call_.region(begin).nested(rest);
      structure_ = region.run(builder, with_tensors(arguments_of(begin), rest));
      return tensors_of(structure_);
    }
    const int middle = (begin + end) / 2;
    return branch(
        less(tensors[0], middle), tensors,
        [&](Builder& inner, const Values& given) { return choose(inner, given, begin, middle); },
        [&](Builder& inner, const Values& given) { return choose(inner, given, middle, end); });
  }

  Call& call_;
  /// The index, then what each branch reads.
  Values tensors_;
  std::vector<size_t> starts_;
  Operands structure_;
};

Operands loop(Call& call) {
  const Region& condition = call.region(0);
  const Region& body = call.region(1);
  const Computation& text = *body.computation;
  // What the body hands on untouched is no state, and stays a constant if it is one.
  const auto is_invariant = [&](size_t position) {
    return position < std::min(text.results.size(), text.parameters.size()) &&
           text.results[position] == text.parameters[position].value;
  };
  const auto tensors_where = [&](const Operands& operands, bool wants_invariants) {
    Values tensors;
    for (size_t position = 0; position < operands.size(); ++position) {
      if (is_invariant(position) == wants_invariants)
        append(tensors, tensors_of({operands[position]}));
    }
    return tensors;
  };
  const auto merged = [&](std::span<const Value> carried, std::span<const Value> invariants) {
    Operands operands;
    for (const Operand& operand : call.operands())
      operands.push_back(
          with_tensors({operand}, is_invariant(operands.size()) ? invariants : carried)[0]);
    return operands;
  };
  const auto holds = [](const Region& region, Builder& builder, const Operands& state) {
    const Values verdict = tensors_of(region.run(builder, state));
    if (verdict.size() != 1) fail("expected one result of the condition, found {}", verdict.size());
    return verdict[0];
  };

  const Values carried = tensors_where(call.operands(), false);
  const Values invariants = tensors_where(call.operands(), true);
  Values outer = tensors_of(condition.captured);
  append(outer, tensors_of(body.captured));
  append(outer, invariants);
  const auto trip = [&](Builder& builder, const Values& arguments) {
    std::span<const Value> rest = std::span(arguments).subspan(1 + carried.size());
    const Region inner_condition = condition.nested(rest);
    const Region inner_body = body.nested(rest);
    const Operands next = inner_body.run(builder, merged(std::span(arguments).subspan(1), rest));
    Values results = {holds(inner_condition, builder, next)};
    append(results, tensors_where(next, false));
    return results;
  };
  return merged(repeat({}, holds(condition, call.builder(), call.operands()), carried, outer, trip),
                invariants);
}

Operands tuple_element(Call& call) {
  call.expect_count(1);
  const Operand& operand = call.operands()[0];
  const int64_t index = call.integer("index");
  if (!operand.tuple) fail("expected a tuple");
  if (index < 0 || index >= std::ssize(*operand.tuple))
    fail("a tuple of {} has no element {}", operand.tuple->size(), index);
  return {(*operand.tuple)[index]};
}

/// What JAX's exports with open shapes check about them.
Operands shape_assertion(Call& call) {
  const Value holds = conform(call.input(0), {}, "the condition");
  if (!holds.is_known()) fail("the condition must follow from shapes alone");
  const Attribute* message = call.find("error_message");
  call.builder().require(holds.content(0) - 1,
                         message != nullptr ? message->word : "a shape is not as expected");
  return {};
}

/// What `sessile.jax` makes of `jax.debug.print`: the bytes of the operands, in order.
Operands send_message(Call& call) {
  Values parts;
  for (const Operand& operand : call.operands()) {
    if (!operand.tensor) fail("expected tensors");
    Value part = operand.imaginary ? operand.pairs() : operand.tensor;
    part = part.element() == ElementType::boolean ? cast(part, ElementType::uint8)
                                                  : reinterpret(part, ElementType::uint8);
    parts.push_back(reshape(part, {element_count(part.shape())}));
  }
  if (parts.empty()) fail("expected an operand");
  Builder& builder = call.builder();
  builder.graph().extent(builder.new_symbol(std::string(kMessage), kMessageRange),
                         concatenate(parts, 0).node());
  return {};
}

}  // namespace

void add_control_flow(Registry& registry) {
  for (const char* name : {"call", "composite", "sdy.manual_computation"})
    registry.add_general(name, inline_call, kElementwise);
  for (const char* name : {"case", "conditional", "if"})
    registry.add_general(name, [](Call& call) { return Branches(call).run(); });
  registry.add_general("while", loop);
  registry.add_general(
      "tuple", [](Call& call) { return Operands{Operand::of_tuple(call.operands())}; },
      kElementwise);
  registry.add_general("get_tuple_element", tuple_element, kElementwise);
  // Hints about order, placement and sharding change nothing on one device.
  for (const char* name :
       {"copy", "optimization_barrier", "sdy.reshard", "sdy.sharding_constraint",
        "custom_call @Sharding", "custom_call @annotate_device_placement",
        "custom_call @LayoutConstraint", "custom_call @xla.sdy.FuncResultSharding"}) {
    registry.add_general(name, [](Call& call) { return call.operands(); }, kElementwise);
  }
  for (const char* name : {"all_gather", "all_reduce", "all_to_all", "reduce_scatter"}) {
    registry.add_general(name, [](Call& call) {
      if (call.integers("replica_groups").size() != 1) fail("only one device is supported");
      return call.operands();
    });
  }
  registry.add_general("add_dependency", [](Call& call) {
    call.expect_count(2);
    return Operands{call.operands()[0]};
  });
  for (const char* name : {"after_all", "create_token"})
    registry.add_general(name, [](Call&) { return Operands(1); });
  registry.add_general("custom_call @shape_assertion", shape_assertion);
  registry.add_general("custom_call @sessile.message", send_message);
}

}  // namespace sessile::hlo
