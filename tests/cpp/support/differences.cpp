#include "support/differences.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "index/index_map.h"

namespace sessile::testing {
namespace {

using enum ElementType;

std::string difference(const Tensor& expected, const Tensor& found) {
  if (expected.type != found.type || expected.shape != found.shape) {
    const auto describe = [](const Tensor& tensor) {
      return fmt::format("{}{}", name_of(tensor.type),
                         to_string(Shape(tensor.shape.begin(), tensor.shape.end())));
    };
    return fmt::format("expected {}, found {}", describe(expected), describe(found));
  }
  const ElementType type = expected.type;
  double scale = 1;
  for (int64_t position = 0; position < expected.size(); ++position) {
    const double size = std::abs(expected.get(position).as_double());
    if (std::isfinite(size)) scale = std::max(scale, size);
  }
  // A narrow float may be one unit off, where float32's error crosses a rounding boundary.
  const double unit = type == float16 ? 0x1p-10 : type == bfloat16 ? 0x1p-7 : 0;
  int64_t count = 0;
  std::string first;
  for (int64_t position = 0; position < expected.size(); ++position) {
    const Literal wanted = expected.get(position);
    const Literal given = found.get(position);
    const double left = wanted.as_double();
    const double right = given.as_double();
    const bool is_close =
        (std::isnan(left) && std::isnan(right)) ||
        (std::isfinite(left) && std::abs(left - right) <= 2e-5 * scale + unit * std::abs(left));
    if (wanted == given || (is_float(type) && is_close) || count++ > 0) continue;
    first = fmt::format("element {} is {}, not {}", position, to_string(given), to_string(wanted));
  }
  return count == 0 ? "" : fmt::format("{} of {} differ; {}", count, expected.size(), first);
}

}  // namespace

std::string differences(const std::vector<Tensor>& expected, const std::vector<Tensor>& found) {
  if (expected.size() != found.size()) return "the counts of outputs differ";
  std::string text;
  for (size_t position = 0; position < expected.size(); ++position) {
    const std::string problem = difference(expected[position], found[position]);
    if (!problem.empty()) text += fmt::format("output {}: {}\n", position, problem);
  }
  return text;
}

}  // namespace sessile::testing
