#include "frontend/hlo/call.h"

#include <algorithm>

#include "frontend/hlo/literals.h"
#include "ops/complex.h"
#include "ops/movement.h"

namespace sessile::hlo {
namespace {

void collect(const Operands& operands, Values& tensors) {
  for (const Operand& operand : operands) {
    if (operand.tensor) tensors.push_back(operand.tensor);
    if (operand.imaginary) tensors.push_back(operand.imaginary);
    if (operand.tuple) collect(*operand.tuple, tensors);
  }
}

void collect(const Attribute& attribute, std::string_view name, Integers& integers) {
  using Kind = Attribute::Kind;
  if (attribute.kind == Kind::integer) {
    integers.push_back(attribute.integer);
  } else if (attribute.kind == Kind::list) {
    for (const Attribute& item : attribute.items) collect(item, name, integers);
  } else if (attribute.kind == Kind::tensor && attribute.tensor.data &&
             !is_float(attribute.type.element)) {
    const Integers& shape = attribute.type.shape;
    const auto count = ops::foldable_size(Shape(shape.begin(), shape.end()));
    if (!count) fail("expected a short list for {}, found {}", name, to_string(attribute.type));
    for (int64_t position = 0; position < *count; ++position)
      integers.push_back(attribute.tensor.get(position % attribute.tensor.size()).as_integer());
  } else {
    fail("expected integers for {}", name);
  }
}

}  // namespace

Operand Operand::of_tuple(Operands parts) {
  Operand operand;
  operand.tuple = std::make_shared<const Operands>(std::move(parts));
  return operand;
}

Operand Operand::of_pairs(const Value& pairs) {
  const auto [real, other] = ops::Complex::of_pairs(pairs);
  return {real, other};
}

Value Operand::pairs() const { return ops::Complex{tensor, imaginary}.pairs(); }

Operands as_operands(const Values& values) { return {values.begin(), values.end()}; }

Values tensors_of(const Operands& operands) {
  Values tensors;
  collect(operands, tensors);
  return tensors;
}

Operands with_tensors(const Operands& like, std::span<const Value>& tensors) {
  Operands operands = like;
  for (Operand& operand : operands) {
    if (operand.tuple) operand = Operand::of_tuple(with_tensors(*operand.tuple, tensors));
    operand.codes = {};
    for (Value* part : {&operand.tensor, &operand.imaginary}) {
      if (!*part) continue;
      ensure(!tensors.empty(), "there are too few tensors for a tuple");
      *part = tensors.front();
      tensors = tensors.subspan(1);
    }
  }
  return operands;
}

Region Region::nested(std::span<const Value>& tensors) const {
  return {module, computation, with_tensors(captured, tensors)};
}

void Call::expect_count(int wanted) const {
  if (count() != wanted) fail("expected {} operands, found {}", wanted, count());
}

Value Call::input(int position) const {
  if (position >= count()) fail("expected at least {} operands, found {}", position + 1, count());
  if (!operands_[position].tensor) fail("expected a tensor as operand {}", position);
  if (operands_[position].imaginary) fail("complex numbers are not supported in it");
  return operands_[position].tensor;
}

Values Call::inputs(int begin, int count) const {
  Values values;
  for (int position = begin; position < (count < 0 ? this->count() : begin + count); ++position)
    values.push_back(input(position));
  return values;
}

const Region& Call::region(int position) const {
  if (position >= region_count())
    fail("expected {} computations, found {}", position + 1, region_count());
  return regions_[position];
}

const Type& Call::result_type() const {
  const std::vector<Type>* types = &instruction_.types;
  while (!types->empty() && types->front().kind == Type::Kind::tuple) types = &types->front().parts;
  if (types->empty() || types->front().kind != Type::Kind::tensor)
    fail("expected a tensor as the result");
  return types->front();
}

Shape Call::result_shape() const {
  const Integers& shape = result_type().shape;
  if (std::ranges::count(shape, Type::kOpen) != 0)
    fail("expected a fixed shape for the result, found {}", to_string(result_type()));
  return {shape.begin(), shape.end()};
}

const Attribute* Call::find(std::string_view name) const {
  const auto found = instruction_.attributes.find(name);
  return found == instruction_.attributes.end() ? nullptr : &found->second;
}

const Attribute& Call::attribute(std::string_view name) const {
  if (find(name) == nullptr) fail("the attribute {} is missing", name);
  return *find(name);
}

int64_t Call::integer(std::string_view name, std::optional<int64_t> otherwise) const {
  if (otherwise && find(name) == nullptr) return *otherwise;
  Integers one;
  collect(attribute(name), name, one);
  if (one.size() != 1) fail("expected one integer for {}, found {}", name, one.size());
  return one[0];
}

double Call::real(std::string_view name) const {
  if (attribute(name).kind == Attribute::Kind::integer) return static_cast<double>(integer(name));
  const auto literal = to_literal(word(name), ElementType::float32);
  if (!literal) fail("expected a number for {}", name);
  return literal->as_double();
}

std::string_view Call::word(std::string_view name) const { return attribute(name).word; }

Integers Call::integers(std::string_view name) const {
  Integers all;
  if (const Attribute* found = find(name)) collect(*found, name, all);
  return all;
}

Integers Call::sizes(std::string_view name, int count, int64_t least,
                     std::optional<int64_t> otherwise) const {
  Integers all = integers(name);
  if (all.empty() && otherwise) all.assign(count, *otherwise);
  if (std::ssize(all) != count)
    fail("expected {} integers for {}, found {}", count, name, all.size());
  for (const int64_t size : all) {
    if (size < least || size > kLargestTensorElements)
      fail("expected {} from {} to {}, found {}", name, least, kLargestTensorElements, size);
  }
  return all;
}

std::vector<int> Call::axes(std::string_view name, int rank) const {
  const Integers all = integers(name);
  for (const int64_t axis : all) {
    if (axis < 0 || axis >= rank) fail("{} names axis {} of a tensor of rank {}", name, axis, rank);
  }
  return ops::normalize_axes(all, rank);
}

int Call::axis(std::string_view name, int rank) const {
  integer(name);
  return axes(name, rank)[0];
}

std::vector<int> other_axes(int rank, const std::vector<int>& first,
                            const std::vector<int>& second) {
  std::vector<int> axes = ops::axis_range(0, rank);
  std::erase_if(axes, [&](int axis) {
    return std::ranges::count(first, axis) + std::ranges::count(second, axis) != 0;
  });
  if (std::ssize(axes) + std::ssize(first) + std::ssize(second) != rank)
    fail("an axis has two roles");
  return axes;
}

}  // namespace sessile::hlo
