#pragma once

#include "plan/ir/stage.h"

namespace sessile::plan::winograd {

inline constexpr ElementType kType = ElementType::float32;

using Matrix = std::vector<std::vector<double>>;

/// outputs = back * ((filter * taps) . (data * inputs)), by evaluating polynomials at some points
/// and at infinity, and interpolating.
struct Transform {
  Matrix data;
  Matrix filter;
  Matrix back;
};

Transform make_transform(int size, int taps);

/// The matrix times a vector.
std::vector<Scalar> multiply(const Matrix& matrix, const std::vector<Scalar>& values);

/// A stage that stores `down * element * transpose(across)`.
Stage transform_stage(std::vector<Expr> variables, const Matrix& down, const Matrix& across,
                      const std::function<Scalar(int, int)>& element, BufferId buffer,
                      const std::function<Coordinates(int, int)>& place);

}  // namespace sessile::plan::winograd
