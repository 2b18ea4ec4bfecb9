#pragma once

// Encoded operands. A weight is `(code - zero) * scale`, and a uint32 holds the codes of
// neighbouring terms of one column. Its four bytes hold the first four codes in their low bits, the
// next four above those, and so on, so that one shift and one mask leave four codes for a dot
// product.

#include "plan/ir/plan.h"

namespace sessile::plan {

inline constexpr int kWordBits = 32;
inline constexpr int kBytesInWord = 4;

/// The lowest bit of a code, by its position in its word.
inline Expr shift_of(const Expr& position, int bits) {
  return position % kBytesInWord * 8 + position / kBytesInWord * bits;
}

/// The parts of a right operand. All three may be loaded for whole panels, without masks.
struct Encoded {
  Scalar word;
  Scalar zero;
  Scalar scale;
  int bits = 0;
  int64_t panel_width = 0;
};

/// `meaning` is as in `Quantized`.
Scalar make_decoded(const Encoded& parts, const Expr& position, const Scalar& meaning);
std::optional<Encoded> as_encoded(const Scalar& operand, const Plan& plan);

/// The parts of a left operand that was rounded, block by block: an int8 and its block's scale. A
/// row's scales are followed, in their buffer, by the sums of its blocks' codes.
struct Rounded {
  Scalar code;
  Scalar scale;
};

Scalar make_decoded(const Rounded& parts);
std::optional<Rounded> as_rounded(const Scalar& operand, const Plan& plan);

}  // namespace sessile::plan
