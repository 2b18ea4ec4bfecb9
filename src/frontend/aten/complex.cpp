// Calls with complex tensors. Most are a real operator applied to the parts.

#include "ops/complex.h"

#include <set>

#include "frontend/aten/registry.h"
#include "ops/elementwise.h"
#include "ops/movement.h"
#include "ops/special.h"

namespace sessile::aten {
namespace {

using namespace ops;

bool is_complex(const Argument& argument) {
  return std::holds_alternative<Complex>(argument.value) ||
         std::holds_alternative<std::complex<double>>(argument.value);
}

Argument part_of(const Argument& argument, bool is_imaginary) {
  const auto& value = argument.value;
  if (const auto* z = std::get_if<Complex>(&value)) return {is_imaginary ? z->imaginary : z->real};
  if (const auto* z = std::get_if<std::complex<double>>(&value))
    return {is_imaginary ? z->imag() : z->real()};
  if (const auto* list = std::get_if<std::vector<Argument>>(&value)) {
    std::vector<Argument> parts;
    for (const Argument& item : *list) parts.push_back(part_of(item, is_imaginary));
    return {std::move(parts)};
  }
  if (!is_imaginary) return argument;
  if (const auto* real = std::get_if<Value>(&value))
    return {broadcast_to(scalar_like(*real, 0), real->shape())};
  return {0.0};
}

/// With the imaginary part, or else the real one, of "self" and of the other operands.
Arguments with_parts(Arguments arguments, bool of_self, bool of_others) {
  static const std::set<std::string_view> kOperands = {
      "fill_value", "mat2",    "other", "s",      "self", "source", "src",
      "tensor",     "tensors", "value", "values", "vec",  "weight"};
  for (auto& [name, argument] : arguments) {
    if (kOperands.contains(name)) {
      argument = part_of(argument, name == "self" ? of_self : of_others);
    } else if (is_complex(argument)) {
      fail("its argument '{}' cannot be complex", name);
    }
  }
  return arguments;
}

Complex transform(std::string_view name, Call& call, Complex input) {
  const std::vector<int> axes = normalize_axes(call.integers("dim"), input.real.rank());
  if (axes.empty()) fail("it has no axes");
  const bool is_to_real = name == "_fft_c2r";
  Shape lengths;
  for (const int axis : axes) lengths.push_back(input.real.size(axis));
  if (is_to_real) lengths.back() = call.size("last_dim_size");
  if (name == "_fft_r2c") input.imaginary = {};
  const Complex result = fourier_transform(
      input, axes, lengths, is_to_real || (name == "_fft_c2c" && !call.flag("forward")),
      is_to_real || (name == "_fft_r2c" && call.flag("onesided")));
  const int64_t normalization = call.integer("normalization");
  if (normalization == 0) return result;
  Value divisor = cast(index_scalar(call.builder(), element_count(lengths)), result.real.element());
  if (normalization == 1) divisor = square_root(divisor);
  return {result.real / divisor, result.imaginary / divisor};
}

/// Gives nothing for an operator that has no formula.
Complex by_formula(std::string_view name, Call& real, Call& imaginary) {
  if (name == "view_as_complex") return Complex::of_pairs(real.tensor());
  if (name == "complex") return {real.tensor("real"), real.tensor("imag")};
  if (name == "polar") {
    const Value turn = real.tensor("angle");
    return {real.tensor("abs") * map(Operation::cosine, {turn}),
            real.tensor("abs") * map(Operation::sine, {turn})};
  }
  const auto number = [&](std::string_view operand = "self") {
    return Complex{real.operand(operand), imaginary.operand(operand)};
  };
  if (name == "view_as_real") return {number().pairs()};
  if (name == "_conj" || name == "_conj_physical") return {number().real, -number().imaginary};
  if (name == "abs") return {length_of(number())};
  if (name == "angle") return {angle(number().imaginary, number().real)};
  if (name == "exp") return exponential_of(number());
  if (name == "log") return logarithm_of(number());
  if (name == "sqrt") return root_of(number());
  if (name == "div") return quotient(number(), number("other"));
  if (name == "reciprocal")
    return quotient({scalar_like(number().real, 1), scalar_like(number().real, 0)}, number());
  if (name == "sgn") {
    const Value length = length_of(number());
    return {select(~equal(length, 0.0), number().real / length, 0.0),
            select(~equal(length, 0.0), number().imaginary / length, 0.0)};
  }
  return name.starts_with("_fft_") ? transform(name, real, number()) : Complex();
}

}  // namespace

std::vector<Complex> Importer::apply_complex(std::string_view overload, const std::string& origin,
                                             const Arguments& arguments, const Expected& expected,
                                             bool gives_complex) {
  static const std::set<std::string_view> kLinear = {
      "_to_copy",    "add",  "copy",  "cumsum",   "fill",      "full", "full_like",
      "masked_fill", "mean", "neg",   "new_full", "new_zeros", "rsub", "scalar_tensor",
      "sub",         "sum",  "where", "zeros",    "zeros_like"};
  static const std::set<std::string_view> kBilinear = {"bmm", "dot", "mm", "mul", "mv"};
  const std::string_view name = overload.substr(0, overload.find('.'));
  const auto on = [&](bool first, bool others) {
    return apply(overload, origin, with_parts(arguments, first, others), expected);
  };
  if (name == "eq") return {{on(false, false)[0] & on(true, true)[0]}};
  if (name == "ne") return {{on(false, false)[0] | on(true, true)[0]}};
  if (expected.empty() || !expected[0] || !is_float(expected[0]->element))
    fail("it is not supported with complex numbers");
  const Registry::Entry* entry = Registry::standard().find(overload);
  const bool only_moves = entry != nullptr && entry->moves_data && overload != "view.dtype" &&
                          !arguments.contains("reduce");
  std::vector<Complex> results;
  if (only_moves || kLinear.contains(name)) {
    const Values imaginary = gives_complex ? on(true, true) : Values(expected.size());
    for (const Value& real : on(false, false)) results.push_back({real, imaginary[results.size()]});
    return results;
  }
  if (kBilinear.contains(name))
    return {{on(false, false)[0] - on(true, true)[0], on(false, true)[0] + on(true, false)[0]}};

  builder_.set_origin(origin);
  const std::array parts = {with_parts(arguments, false, false), with_parts(arguments, true, true)};
  Call real(builder_, parts[0], expected);
  Call imaginary(builder_, parts[1], expected);
  const Complex result = by_formula(name, real, imaginary);
  if (!result.real) fail("it is not supported with complex numbers");
  real.refuse_unread();
  const auto fitted = [&](const Value& part) {
    return cast(broadcast_to(part, expected[0]->shape), expected[0]->element);
  };
  return {{fitted(result.real), gives_complex ? fitted(result.imaginary) : Value()}};
}

}  // namespace sessile::aten
