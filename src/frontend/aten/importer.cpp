#include "frontend/aten/importer.h"

#include "frontend/aten/registry.h"
#include "ops/elementwise.h"
#include "ops/movement.h"

namespace sessile::aten {

using namespace ops;

Expr Importer::size(const std::string& name, Interval range) {
  Expr symbol = builder_.new_symbol(name, range);
  input(name, {ElementType::int64, {0, symbol}});
  return symbol;
}

Value Importer::input(const std::string& name, graph::TensorType type) {
  check_limits(type.shape);
  return {builder_, builder_.graph().parameter(name, std::move(type))};
}

std::vector<Value> Importer::apply(std::string_view name, const std::string& origin,
                                   const Arguments& arguments, const Expected& expected) {
  const Registry::Entry* entry = Registry::standard().find(name);
  if (entry == nullptr) fail("it has no translation");
  builder_.set_origin(origin);
  Call call(builder_, arguments, expected);
  const graph::NodeId first_new_node = builder_.graph().size();
  Values results = entry->translate(call);
  call.refuse_unread();
  results.resize(expected.size());
  for (size_t position = 0; position < results.size(); ++position) {
    Value& result = results[position];
    if (!expected[position]) continue;
    if (!result) fail("its result {} is not computed", position);
    // Translations leave axes of size one, and the final rounding, to this.
    const auto& [element, shape] = *expected[position];
    result = cast(result.rank() == std::ssize(shape) ? conform(result, shape, "the result")
                                                     : reshape(result, shape),
                  element);
    if (entry->moves_data && !result.is_known() && result.node() >= first_new_node)
      builder_.graph().mark_moved(result.node());
  }
  return results;
}

void Importer::output(const Value& value, const std::vector<int>& order) {
  const std::string name = fmt::format("result{}", builder_.graph().outputs().size());
  builder_.set_origin(fmt::format("output \"{}\"", name));
  builder_.graph().output(name, transpose(value, order).node());
}

Coordinates strided_coordinates(const Value& memory, const Shape& shape,
                                const std::vector<Expr>& strides, const Expr& offset) {
  const Coordinates point = axis_variables(shape);
  Expr position = offset;
  Expr last = offset;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    position = position + point[axis] * strides.at(axis);
    last = last + (shape[axis] - 1) * strides[axis];
  }
  memory.builder().require(maximum(element_count(memory.shape()) - 1 - last, -element_count(shape)),
                           "it reads past the end of its tensor");
  return unflatten(position, memory.shape());
}

Value strided(const Value& memory, const Shape& shape, const std::vector<Expr>& strides,
              const Expr& offset) {
  if (element_count(shape) == 0) return view(memory, shape, {});
  return view(memory, shape, strided_coordinates(memory, shape, strides, offset));
}

std::vector<std::string> supported_operators() {
  std::vector<std::string> names(kComplexOperators.begin(), kComplexOperators.end());
  for (const auto& [name, entry] : Registry::standard().entries()) names.push_back(name);
  return names;
}

}  // namespace sessile::aten
