#include "frontend/aten/call.h"

#include <algorithm>
#include <cmath>

#include "ops/elementwise.h"
#include "ops/movement.h"

namespace sessile::aten {
namespace {

using List = std::vector<Argument>;

int category_of(ElementType type) { return is_float(type) ? 2 : is_integer(type) ? 1 : 0; }

ElementType promote(ElementType left, ElementType right) {
  if (left == right) return left;
  if (category_of(left) != category_of(right)) return std::max(left, right);
  if (is_narrow_float(left) && is_narrow_float(right)) return ElementType::float32;
  if (is_signed_integer(left) == is_signed_integer(right)) return std::max(left, right);
  if (std::max(left, right) != ElementType::uint8)
    fail("{} and {} have no common type", name_of(left), name_of(right));
  return std::max(std::min(left, right), ElementType::int16);
}

}  // namespace

template <typename Kind>
const Kind& Call::get(const Argument& argument, std::string_view name) const {
  const Kind* value = std::get_if<Kind>(&argument.value);
  if (value == nullptr) fail("this kind of argument is not supported for '{}'", name);
  return *value;
}

const Argument& Call::argument(std::string_view name) {
  const auto found = arguments_.find(name);
  if (found == arguments_.end()) fail("it has no argument '{}'", name);
  read_.insert(found->first);
  return found->second;
}

ElementType Call::wide_element() const {
  return is_narrow_float(element()) ? ElementType::float32 : element();
}

bool Call::has(std::string_view name) const {
  const auto found = arguments_.find(name);
  return found != arguments_.end() && !std::holds_alternative<std::monostate>(found->second.value);
}

Value Call::tensor(std::string_view name) { return get<Value>(argument(name), name); }

Value Call::ranked(std::string_view name) {
  const Value given = tensor(name);
  return given.rank() == 0 ? ops::reshape(given, {1}) : given;
}

Values Call::tensors(std::string_view name) {
  Values values;
  for (const Argument& item : get<List>(argument(name), name))
    values.push_back(std::holds_alternative<std::monostate>(item.value) ? Value()
                                                                        : get<Value>(item, name));
  return values;
}

Value Call::operand(std::string_view name, ElementType type) {
  const Argument& given = argument(name);
  if (const auto* real = std::get_if<double>(&given.value))
    return ops::scalar(builder_, Literal::from_double(type, *real));
  if (const auto* truth = std::get_if<bool>(&given.value))
    return ops::cast(ops::boolean_scalar(builder_, *truth), type);
  if (const auto* whole = std::get_if<Expr>(&given.value))
    return ops::cast(ops::index_scalar(builder_, *whole), type);
  if (const auto* number = std::get_if<Number>(&given.value)) return ops::cast(number->value, type);
  return ops::cast(get<Value>(given, name), type);
}

Value Call::operand(std::string_view name) {
  const auto* given = std::get_if<Value>(&argument(name).value);
  return given != nullptr && given->rank() > 0 ? ops::widen(operand(name, element()))
                                               : operand(name, wide_element());
}

Value Call::filling(std::string_view name) {
  expect_to_fit(name);
  return operand(name, element());
}

void Call::expect_to_fit(std::string_view name) {
  const std::optional<double> number = known_number(name);
  const ElementType type = element();
  if (!number || type == ElementType::boolean) return;
  const double largest = identity_of(Operation::minimum, type).as_double();
  // Negative numbers may wrap around an unsigned type once.
  const bool fits = is_float(type)
                        ? !std::isfinite(*number) ||
                              std::isfinite(Literal::from_double(type, *number).as_double())
                        : *number <= largest && *number >= -largest - 1;
  if (!fits) fail("{} overflows {}", *number, name_of(type));
}

bool Call::is_tensor(std::string_view name) {
  return std::holds_alternative<Value>(argument(name).value);
}

// Tensors outrank those of rank zero, and those outrank numbers, unless the category is higher.
ElementType Call::promoted(std::string_view left, std::string_view right) {
  const auto ranking = [&](std::string_view name) -> std::pair<int, ElementType> {
    const auto& given = argument(name).value;
    if (const auto* tensor = std::get_if<Value>(&given))
      return {tensor->rank() > 0 ? 2 : 1, tensor->element()};
    const auto* number = std::get_if<Number>(&given);
    if (std::holds_alternative<double>(given) ||
        (number != nullptr && is_float(number->value.element())))
      return {0, ElementType::float32};
    return {0, std::holds_alternative<bool>(given) ? ElementType::boolean : ElementType::int64};
  };
  const auto [low, high] = std::minmax({ranking(left), ranking(right)});
  if (low.first == high.first) return promote(low.second, high.second);
  return category_of(low.second) > category_of(high.second) ? low.second : high.second;
}

std::optional<double> Call::known_number(std::string_view name) {
  const auto& given = argument(name).value;
  if (const auto* number = std::get_if<double>(&given)) return *number;
  if (const auto* truth = std::get_if<bool>(&given)) return *truth ? 1 : 0;
  const auto* whole = std::get_if<Expr>(&given);
  if (whole != nullptr && whole->constant()) return static_cast<double>(whole->offset());
  return std::nullopt;
}

double Call::real(std::string_view name) {
  const auto number = known_number(name);
  if (!number) fail("'{}' must be a constant", name);
  return *number;
}

bool Call::flag(std::string_view name) { return has(name) && real(name) != 0; }

const std::string& Call::text(std::string_view name) {
  return get<std::string>(argument(name), name);
}

Expr Call::size(std::string_view name) { return get<Expr>(argument(name), name); }

std::vector<Expr> Call::sizes(std::string_view name) {
  if (!has(name)) return {};
  const auto* list = std::get_if<List>(&argument(name).value);
  if (list == nullptr) return {size(name)};
  std::vector<Expr> all;
  for (const Argument& item : *list) all.push_back(get<Expr>(item, name));
  return all;
}

int64_t Call::integer(std::string_view name) { return integers(name, 1)[0]; }

std::vector<int64_t> Call::integers(std::string_view name) {
  auto fixed = ops::fixed_sizes(sizes(name));
  if (!fixed) fail("'{}' must be constant", name);
  return std::move(*fixed);
}

std::vector<int64_t> Call::integers(std::string_view name, int count) {
  std::vector<int64_t> all = integers(name);
  if (all.size() == 1) all.resize(count, all[0]);
  if (std::ssize(all) != count)
    fail("expected {} integers for '{}', found {}", count, name, all.size());
  return all;
}

int Call::axis(int rank, std::string_view name) {
  return ops::normalize_axis(integer(name), std::max(rank, 1));
}

void Call::refuse_unread() const {
  for (const auto& [name, given] : arguments_) {
    if (!read_.contains(name) && !given.is_default && has(name))
      fail("its argument '{}' is not supported", name);
  }
}

}  // namespace sessile::aten
