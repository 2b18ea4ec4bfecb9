#pragma once

#include <initializer_list>
#include <type_traits>

#include "loop/builder.h"

namespace sessile::cpu {

/// A value of the loop IR with C++'s operators, so that formulas read as formulas. A C++ number
/// beside one becomes a literal of its type.
class Number {
 public:
  Number(loop::Builder& builder, loop::Value value) : builder_(&builder), value_(value) {}

  loop::Builder& builder() const { return *builder_; }
  loop::Value value() const { return value_; }
  loop::Type type() const { return builder_->type_of(value_); }

  Number like(Number other) const { return other; }
  template <typename Constant>
    requires std::is_arithmetic_v<Constant>
  Number like(Constant constant) const {
    const Literal literal = std::is_integral_v<Constant>
                                ? Literal::from_integer(type().element, constant)
                                : Literal::from_double(type().element, constant);
    return {*builder_, builder_->literal(literal, type().lanes)};
  }

  Number apply(Operation operation, auto... others) const {
    return {*builder_, builder_->apply(operation, {value_, like(others).value_...})};
  }
  Number cast(ElementType element) const { return {*builder_, builder_->cast(value_, element)}; }
  Number bit_cast(ElementType element) const {
    return {*builder_, builder_->convert(Operation::bit_cast, value_, element)};
  }

  Number operator+(auto other) const { return apply(Operation::add, other); }
  Number operator-(auto other) const { return apply(Operation::subtract, other); }
  Number operator*(auto other) const { return apply(Operation::multiply, other); }
  Number operator/(auto other) const { return apply(Operation::divide, other); }
  Number operator&(auto other) const { return apply(Operation::bitwise_and, other); }
  Number operator|(auto other) const { return apply(Operation::bitwise_or, other); }
  Number operator^(auto other) const { return apply(Operation::bitwise_xor, other); }
  Number operator<<(auto other) const { return apply(Operation::shift_left, other); }
  Number operator>>(auto other) const { return apply(Operation::shift_right, other); }
  Number operator<(auto other) const { return apply(Operation::less, other); }
  Number operator>(auto other) const { return like(other) < *this; }
  Number operator-() const { return apply(Operation::negate); }
  Number operator~() const { return apply(Operation::bitwise_not); }

  Number equals(auto other) const { return apply(Operation::equal, other); }
  Number is_nan() const { return ~equals(*this); }
  Number absolute() const { return apply(Operation::absolute); }
  Number at_most(auto limit) const { return apply(Operation::minimum, limit); }
  Number at_least(auto limit) const { return apply(Operation::maximum, limit); }
  Number multiply_add(auto factor, auto addend) const {
    return apply(Operation::multiply_add, factor, addend);
  }
  /// This value, except where the condition holds.
  Number unless(Number condition, auto replacement) const {
    return {*builder_, builder_->select(condition.value_, like(replacement).value_, value_)};
  }

  /// The bits of a float32 or float64, as a signed integer.
  Number bits() const {
    return bit_cast(size_of(type().element) == 4 ? ElementType::int32 : ElementType::int64);
  }
  /// Negated where the sign bit of `other` is set.
  Number times_sign_of(Number other) const {
    return (bits() ^ (other.bits() & other.like(-0.0).bits())).bit_cast(type().element);
  }
  /// The polynomial with these coefficients, the constant first.
  Number polynomial(std::initializer_list<double> coefficients) const {
    auto coefficient = std::rbegin(coefficients);
    Number sum = like(*coefficient);
    while (++coefficient != std::rend(coefficients)) sum = sum.multiply_add(*this, *coefficient);
    return sum;
  }

 private:
  loop::Builder* builder_;
  loop::Value value_;
};

}  // namespace sessile::cpu
