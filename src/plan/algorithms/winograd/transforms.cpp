#include "plan/algorithms/winograd/transforms.h"

#include <algorithm>
#include <cmath>

#include "plan/ir/arithmetic.h"

namespace sessile::plan::winograd {
namespace {

Scalar combine(const std::vector<double>& coefficients, const std::vector<Scalar>& values) {
  const auto one = std::ranges::find(coefficients, 1.0) - coefficients.begin();
  Scalar sum = one < std::ssize(values) ? values[one] : nullptr;
  for (int position = 0; position < std::ssize(values); ++position) {
    if (position == one || coefficients[position] == 0) continue;
    if (sum && std::abs(coefficients[position]) == 1) {
      sum = make_operation(coefficients[position] > 0 ? Operation::add : Operation::subtract, kType,
                           {sum, values[position]});
      continue;
    }
    const Scalar factor = make_literal(Literal::from_double(kType, coefficients[position]));
    sum = sum ? make_operation(Operation::multiply_add, kType, {values[position], factor, sum})
              : make_operation(Operation::multiply, kType, {values[position], factor});
  }
  return sum;
}

/// The coefficients at even or at odd positions, and zeros between them.
std::vector<double> every_other(std::vector<double> coefficients, size_t first) {
  for (size_t position = 1 - first; position < coefficients.size(); position += 2)
    coefficients[position] = 0;
  return coefficients;
}

/// Zero unless the rows agree at every other position and are opposite between. Otherwise one more
/// than the first position at which they agree.
size_t mirrored(const std::vector<double>& first, const std::vector<double>& second) {
  for (size_t same = 0; same < 2; ++same) {
    std::vector<double> flipped = first;
    for (size_t position = 1 - same; position < flipped.size(); position += 2)
      flipped[position] = -flipped[position];
    if (flipped == second && flipped != first && every_other(first, 1 - same) != first)
      return same + 1;
  }
  return 0;
}

}  // namespace

Transform make_transform(int size, int taps) {
  // Of the points that binary floats hold exactly, these lose the least accuracy.
  const std::vector<double> points =
      size == 4 ? std::vector<double>{0, 1, -1} : std::vector<double>{0, 0.625, -0.625, 1.5, -1.5};
  const int outputs = size - taps + 1;
  Transform transform{Matrix(size, std::vector<double>(size)),
                      Matrix(size, std::vector<double>(taps)),
                      Matrix(outputs, std::vector<double>(size))};
  for (int row = 0; row < size; ++row) {
    std::vector<double>& polynomial = transform.data[row];
    polynomial[0] = 1;
    double scale = 1;
    for (int other = 0; other < size - 1; ++other) {
      if (other == row) continue;
      for (int power = size - 1; power >= 0; --power) {
        polynomial[power] =
            (power > 0 ? polynomial[power - 1] : 0) - (points[other] * polynomial[power]);
      }
      if (row < size - 1) scale *= points[row] - points[other];
    }
    double power = 1;
    for (int exponent = 0; row < size - 1 && exponent < std::max(taps, outputs);
         ++exponent, power *= points[row]) {
      if (exponent < taps) transform.filter[row][exponent] = power / scale;
      if (exponent < outputs) transform.back[exponent][row] = power;
    }
  }
  transform.filter.back().back() = 1;
  transform.back.back().back() = 1;
  return transform;
}

// Points come in opposite pairs, whose rows share their even and their odd part.
std::vector<Scalar> multiply(const Matrix& matrix, const std::vector<Scalar>& values) {
  std::vector<Scalar> results;
  for (size_t row = 0; row < matrix.size(); ++row) {
    const size_t same = row + 1 < matrix.size() ? mirrored(matrix[row], matrix[row + 1]) : 0;
    if (same == 0) {
      results.push_back(combine(matrix[row], values));
      continue;
    }
    std::vector<double> opposite = every_other(matrix[row], 2 - same);
    const double scale =
        *std::find_if(opposite.rbegin(), opposite.rend(), [](double each) { return each != 0; });
    for (double& each : opposite) each /= scale;
    const std::vector parts = {combine(every_other(matrix[row], same - 1), values),
                               combine(opposite, values)};
    results.push_back(combine({1, scale}, parts));
    results.push_back(combine({1, -scale}, parts));
    ++row;
  }
  return results;
}

Stage transform_stage(std::vector<Expr> variables, const Matrix& down, const Matrix& across,
                      const std::function<Scalar(int, int)>& element, BufferId buffer,
                      const std::function<Coordinates(int, int)>& place) {
  std::vector<std::vector<Scalar>> halves(down.size());
  for (int column = 0; column < std::ssize(across[0]); ++column) {
    std::vector<Scalar> values(down[0].size());
    for (int row = 0; row < std::ssize(values); ++row) values[row] = element(row, column);
    values = multiply(down, values);
    for (size_t row = 0; row < down.size(); ++row) halves[row].push_back(values[row]);
  }
  Stage stage;
  stage.variables = without_constants(std::move(variables));
  for (int row = 0; row < std::ssize(down); ++row) {
    const std::vector<Scalar> values = multiply(across, halves[row]);
    for (int column = 0; column < std::ssize(values); ++column)
      stage.stores.push_back({buffer, place(row, column), values[column]});
  }
  return stage;
}

}  // namespace sessile::plan::winograd
