#pragma once

// Builds a graph from calls of PyTorch's ATen operators, one at a time.

#include <array>
#include <complex>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "ops/complex.h"

namespace sessile::aten {

/// A Python number that only a run knows. Unlike a tensor's, its width does not affect promotion.
struct Number {
  ops::Value value;
};

struct Argument {
  /// The first stands for None.
  std::variant<std::monostate, ops::Value, Number, bool, Expr, double, std::string,
               std::vector<Argument>, ops::Complex, std::complex<double>>
      value;
  bool is_default = false;
};

using Arguments = std::map<std::string, Argument, std::less<>>;
/// What PyTorch says each result is. One that is None has no type.
using Expected = std::vector<std::optional<graph::TensorType>>;

class Importer {
 public:
  /// A size, with an input of shape [0, size] that defines it.
  Expr size(const std::string& name, Interval range);
  ops::Value input(const std::string& name, graph::TensorType type);
  ops::Value constant(Tensor value) { return {builder_, std::move(value)}; }

  /// `name` is such as "add.Tensor". Raises `Error` if the operator or an argument is not
  /// supported.
  std::vector<ops::Value> apply(std::string_view name, const std::string& origin,
                                const Arguments& arguments, const Expected& expected);
  /// The same for a call with complex arguments or results. `expected` has the types of their
  /// parts, and a real result lacks its imaginary part.
  std::vector<ops::Complex> apply_complex(std::string_view name, const std::string& origin,
                                          const Arguments& arguments, const Expected& expected,
                                          bool gives_complex);

  /// `order` lists the axes from the outermost in memory on.
  void output(const ops::Value& value, const std::vector<int>& order);
  graph::Graph finish() { return std::move(builder_.graph()); }

 private:
  ops::Builder builder_;
};

/// The tensor that lies in `memory`, whose elements count in row-major order, at these strides.
ops::Value strided(const ops::Value& memory, const Shape& shape, const std::vector<Expr>& strides,
                   const Expr& offset);

Coordinates strided_coordinates(const ops::Value& memory, const Shape& shape,
                                const std::vector<Expr>& strides, const Expr& offset);

/// The overloads that only `apply_complex` takes.
inline constexpr std::array kComplexOperators = {
    "_conj.default",           "_conj_physical.default", "_fft_c2c.default", "_fft_c2r.default",
    "_fft_r2c.default",        "angle.default",          "complex.default",  "polar.default",
    "view_as_complex.default", "view_as_real.default"};

std::vector<std::string> supported_operators();

}  // namespace sessile::aten
