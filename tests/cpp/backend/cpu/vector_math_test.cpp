#include <gtest/gtest.h>

#include <bit>
#include <random>

#include "support/kernel_runner.h"

namespace sessile::testing {
namespace {

constexpr ElementType kSingle = ElementType::float32;
constexpr int64_t kSamples = 1 << 20;

struct Bound {
  Operation operation;
  double ulps;  ///< As docs/numerics.md states.
};

constexpr auto kBounds = std::to_array<Bound>({
    {Operation::exponential, 3},
    {Operation::exponential_minus_one, 2.5},
    {Operation::logarithm, 1.5},
    {Operation::logarithm_one_plus, 1.5},
    {Operation::sigmoid, 4},
    {Operation::hyperbolic_tangent, 7},
    {Operation::error_function, 8},
    {Operation::sine, 2},
    {Operation::cosine, 2},
    {Operation::arc_tangent, 2.5},
    {Operation::power, 1},
});

/// Half are spread evenly over all bit patterns, and half over the ranges where functions bend.
std::vector<Tensor> samples() {
  std::vector operands(4, Tensor::zeros(kSingle, {kSamples}));
  operands[1] = Tensor::zeros(kSingle, {kSamples});
  std::mt19937_64 random(1);
  const auto within = [&](double limit) {
    return limit * (std::ldexp(static_cast<double>(random()), -63) - 1);
  };
  for (int64_t position = 0; position < kSamples; ++position) {
    const double limit = std::array{1.0, 4.0, 12.0, 110.0}[position / 2 % 4];
    const Literal x = position % 2 == 0 ? Literal{kSingle, random() >> 32}
                                        : Literal::from_double(kSingle, within(limit));
    // Exponents for which powers span the whole range.
    const double y = within(155) / std::log2(std::abs(x.as_double()));
    operands[0].set(position, x);
    operands[1].set(position, Literal::from_double(kSingle, position % 3 == 0 ? std::round(y) : y));
  }
  // The floats nearest to multiples of π / 2, and the edges of overflow.
  int64_t position = 0;
  for (double x : {0x1.f37c8ap+95, 0x1.f37c8ap+96, 0x1.47d0fep+34, 0x1.47d0fep+35, 0x1.f9cbe2p+7,
                   0x1.f9cbe2p+8, 0x1.921fb6p+0, 0x1.921fb6p+1, 0x1.62e42ep+6, 0x1.62e43p+6}) {
    operands[0].set(position++, Literal::from_double(kSingle, x));
  }
  return operands;
}

double error_in_ulps(double exact, double found) {
  const auto rounded = static_cast<float>(exact);
  if (std::isnan(exact)) return std::isnan(found) ? 0 : HUGE_VAL;
  if (!std::isfinite(rounded) || !std::isfinite(found)) return found == rounded ? 0 : HUGE_VAL;
  return std::abs(found - exact) / std::ldexp(1.0, std::max(std::ilogb(exact), -126) - 23);
}

TEST(VectorMath, ErrorsAreWithinTheDocumentedBounds) {
  const std::vector<Tensor> operands = samples();
  for (const auto [operation, bound] : kBounds) {
    std::vector<double> exact;
    for (int64_t position = 0; position < kSamples; ++position) {
      const auto wide = [&](int operand) {
        return Literal::from_double(ElementType::float64,
                                    operands[operand].get(position).as_double());
      };
      const std::array values = {wide(0), wide(1)};
      exact.push_back(
          apply(operation, ElementType::float64, std::span(values).first(arity(operation)))
              .as_double());
    }
    for (const std::string& variant : runnable_cpu_targets()) {
      const Tensor found = run_elementwise(variant, cpu_target(variant).vector_bytes / 4,
                                           {{operation, kSingle}}, operands)[0];
      double worst = 0;
      int64_t where = 0;
      for (int64_t position = 0; position < kSamples; ++position) {
        const double value = found.get(position).as_double();
        if (operation == Operation::sigmoid && exact[position] < 0x1p-126 && value == 0) continue;
        const double error = error_in_ulps(exact[position], value);
        if (error > worst) std::tie(worst, where) = std::pair(error, position);
      }
      RecordProperty(std::string(name_of(operation)) + "_" + variant, std::to_string(worst));
      EXPECT_LE(worst, bound) << name_of(operation) << " on " << variant << " at "
                              << to_string(operands[0].get(where));
    }
  }
}

TEST(VectorMath, SaturatingFunctionsEndAtExactlyTheirLimits) {
  constexpr int64_t kCount = 4096;
  Tensor large = Tensor::zeros(kSingle, {kCount});
  for (int64_t position = 0; position < kCount; ++position) {
    const double magnitude = 110 * std::pow(1.03, position);
    large.set(position, Literal::from_double(kSingle, position % 2 == 0 ? magnitude : -magnitude));
  }
  const std::vector<Use> uses = {{Operation::hyperbolic_tangent, kSingle},
                                 {Operation::error_function, kSingle},
                                 {Operation::sigmoid, kSingle}};
  for (const std::string& variant : runnable_cpu_targets()) {
    const std::vector<Tensor> found = run_elementwise(variant, 16, uses, std::vector(4, large));
    for (int64_t position = 0; position < kCount; ++position) {
      const bool is_positive = position % 2 == 0;
      ASSERT_EQ(found[0].get(position).as_double(), is_positive ? 1 : -1);
      ASSERT_EQ(found[1].get(position).as_double(), is_positive ? 1 : -1);
      ASSERT_EQ(found[2].get(position).as_double(), is_positive ? 1 : 0);
    }
  }
}

}  // namespace
}  // namespace sessile::testing
