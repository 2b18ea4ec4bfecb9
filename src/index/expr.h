#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace sessile {

/// Inclusive bounds. `kUnbounded`, with either sign, stands for infinity.
struct Interval {
  static constexpr int64_t kUnbounded = int64_t{1} << 62;
  int64_t lower = 0;
  int64_t upper = 0;
};

struct AtomNode;
using Atom = std::shared_ptr<const AtomNode>;

struct Term {
  int64_t coefficient = 1;
  std::vector<Atom> factors;  ///< Sorted, and never empty.
};

/// An immutable integer expression: a constant plus a sorted sum of products of atoms. Shapes,
/// coordinates and addresses are all written in it. Every constructor simplifies, using the range
/// that each variable and symbol carries. A coefficient that overflows raises `Error`.
class Expr {
 public:
  static constexpr int64_t kLargestSymbol = int64_t{1} << 40;
  /// Small enough that a product of eight open dimensions does not overflow.
  static constexpr int64_t kTypicalSize = 64;

  Expr(int64_t value = 0) : offset_(value) {}  // NOLINT(google-explicit-constructor)

  /// A size that is fixed for one run. Numbers are small and dense; the name is for messages.
  static Expr symbol(int number, std::string name, Interval range = {0, kLargestSymbol},
                     int64_t typical = kTypicalSize);
  /// An index in [0, extent). It is the constant zero when the extent is one.
  static Expr variable(int number, const Expr& extent);
  /// An element of a dense int64 table, which is known to lie in [0, extent).
  static Expr lookup(int table, const Expr& position, const Expr& extent);
  static Expr from_atom(Atom atom);
  static Expr from_terms(std::vector<Term> terms, int64_t offset = 0);

  std::optional<int64_t> constant() const {
    return sum_ ? std::nullopt : std::optional<int64_t>(offset_);
  }
  int64_t offset() const { return offset_; }
  std::span<const Term> terms() const;
  /// The atom, if the expression is nothing more.
  const AtomNode* atom() const;
  Interval interval() const;
  uint64_t hash() const;
  /// The number of atoms, nested ones included.
  int64_t complexity() const;
  bool has_variables() const;

  /// Structural equality, which implies equal values but is not implied by them.
  friend bool operator==(const Expr& left, const Expr& right);
  friend Expr operator+(const Expr& left, const Expr& right);

 private:
  struct Sum;
  int64_t offset_;
  std::shared_ptr<const Sum> sum_;
};

struct HashOfExpr {
  size_t operator()(const Expr& expression) const { return expression.hash(); }
};

enum class AtomKind : uint8_t { symbol, variable, lookup, quotient, modulo, minimum, maximum };

struct AtomNode {
  AtomKind kind = AtomKind::symbol;
  int number = 0;  ///< Of a symbol, a variable or a lookup's table.
  Expr left;       ///< The first operand, or a lookup's position.
  Expr right;      ///< The second operand, or the extent of a variable or a lookup.
  std::string name;
  Interval interval;
  uint64_t hash = 0;
  int64_t typical = Expr::kTypicalSize;  ///< Of a symbol, for `estimate`. Equality ignores it.
};

bool same_atom(const Atom& left, const Atom& right);

Expr operator-(const Expr& left, const Expr& right);
Expr operator-(const Expr& operand);
Expr operator*(const Expr& left, const Expr& right);
/// Floor division. The divisor must be positive wherever the result matters; elsewhere the result
/// is unspecified, and evaluating it does not trap.
Expr operator/(const Expr& left, const Expr& right);
/// The remainder of floor division, in [0, right).
Expr operator%(const Expr& left, const Expr& right);
Expr minimum(const Expr& left, const Expr& right);
Expr maximum(const Expr& left, const Expr& right);
Expr ceiling_divide(const Expr& left, const Expr& right);

/// The quotient, if `divisor` divides `dividend` as polynomials.
std::optional<Expr> exact_quotient(const Expr& dividend, const Expr& divisor);

/// True only if it holds for all values of the variables and symbols. False means "unknown".
bool is_nonnegative(const Expr& expression);

/// Rebuilds the expression with each symbol, variable or lookup for which `replacement` answers.
/// All are replaced at once: a replacement is not visited again.
using Replacement = std::function<std::optional<Expr>(const AtomNode&)>;
Expr replace(const Expr& expression, const Replacement& replacement);

/// Calls `visitor` on every atom that the value depends on, nested ones included.
void visit_atoms(const Expr& expression, const std::function<void(const Atom&)>& visitor);

/// The value, given that of each symbol and variable by number, and a reader of lookup tables.
using TableReader = std::function<int64_t(int table, int64_t position)>;
int64_t evaluate(const Expr& expression, std::span<const int64_t> symbols,
                 std::span<const int64_t> variables = {}, const TableReader& tables = {});

/// The value with a typical size for each symbol, for cost models.
int64_t estimate(const Expr& expression);
/// The same, but for the symbols whose sizes are known.
using KnownSizes = std::function<std::optional<int64_t>(const AtomNode& symbol)>;
int64_t estimate(const Expr& expression, const KnownSizes& known);

/// One where the condition is at least zero, and zero elsewhere.
inline Expr indicator(const Expr& condition) { return minimum(maximum(condition + 1, 0), 1); }

std::string to_string(const Expr& expression);

}  // namespace sessile
